"""The arguments, argument parsers and `--json` output that several `tlane` commands share."""

import argparse
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from uuid import UUID

from tracelane.client.api import DEFAULT_URL, GatewayClient, JsonObject
from tracelane.prompts.names import PROMPT_NAME_PATTERN, PROMPT_NAME_RULE
from tracelens.cli.console import format_table, print_stdout
from tracelens.support.formatting import format_escaped_json

type CommandHandler = Callable[[argparse.Namespace], int]
type Subparsers = argparse._SubParsersAction[argparse.ArgumentParser]

_DURATION_UNITS = {"m": "minutes", "h": "hours", "d": "days"}


def add_client_subcommand(
    subparsers: Subparsers, name: str, summary: str, execute: CommandHandler, *, has_json_output: bool = False
) -> argparse.ArgumentParser:
    """Add a subcommand that sends requests to the gateway, and return its parser."""
    parser = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    add_connection_arguments(parser)
    if has_json_output:
        parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(execute=execute)
    return parser


def add_prompt_subcommand(
    subparsers: Subparsers, name: str, summary: str, execute: CommandHandler, *, has_json_output: bool = False
) -> argparse.ArgumentParser:
    """Add a client subcommand whose first argument is a prompt's name, and return its parser."""
    parser = add_client_subcommand(subparsers, name, summary, execute, has_json_output=has_json_output)
    parser.add_argument("name", type=parse_prompt_name, metavar="NAME")
    return parser


def add_connection_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--gateway", "--endpoint", metavar="URL", help=f"default: $TRACELANE_GATEWAY_URL, else {DEFAULT_URL}"
    )
    parser.add_argument(
        "--token", "--api-key", metavar="KEY", help="default: $TRACELANE_TOKEN, else $TRACELANE_API_KEY"
    )


def add_version_arguments(parser: argparse.ArgumentParser, *, is_required: bool) -> None:
    """Add `--version-id` and `--version`. Both set `version_id`, because the API accepts an id or a number."""
    group = parser.add_mutually_exclusive_group(required=is_required)
    group.add_argument("--version-id", type=parse_uuid, metavar="UUID", help="select the version by id")
    group.add_argument(
        "--version", dest="version_id", type=_parse_version_number, metavar="N", help="select the version by number"
    )


def add_store_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data-dir", type=Path, default=Path(".tracelane"), metavar="PATH", help="default: .tracelane")
    parser.add_argument(
        "--database-url",
        type=_parse_non_empty,
        default=os.environ.get("TRACELANE_DATABASE_URL") or None,
        metavar="URL",
        help="postgresql://... (default: $TRACELANE_DATABASE_URL)",
    )


def create_client(arguments: argparse.Namespace) -> GatewayClient:
    return GatewayClient(arguments.gateway, arguments.token)


def print_records(
    records: list[JsonObject],
    headings: Sequence[str],
    build_row: Callable[[JsonObject], Sequence[object]],
    *,
    as_json: bool,
    empty_message: str = "None yet.",
) -> None:
    """Print `records` as JSON, or as a table with one row each."""
    if as_json:
        print_stdout(format_escaped_json(records))
    elif records:
        print_stdout(format_table([headings, *map(build_row, records)]))
    else:
        print_stdout(empty_message)


def parse_past_time(text: str) -> str:
    """Return the ISO 8601 form of a timestamp, or of a duration before now, such as `7d`."""
    return _parse_time(text, duration_sign=-1)


def parse_future_time(text: str) -> str:
    """Return the ISO 8601 form of a timestamp, or of a duration after now, such as `90d`."""
    return _parse_time(text, duration_sign=1)


def parse_fraction(text: str) -> float:
    with suppress(ValueError):
        value = float(text)
        if 0 <= value <= 1:
            return value
    raise argparse.ArgumentTypeError(f"must be a fraction from 0 to 1, like 0.8 for 80%, got {text!r}")


def parse_prompt_name(text: str) -> str:
    if not PROMPT_NAME_PATTERN.fullmatch(text):
        raise argparse.ArgumentTypeError(f"{PROMPT_NAME_RULE} Got {text!r}")
    return text


def parse_uuid(text: str) -> str:
    try:
        return str(UUID(text.strip()))
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be a UUID, got {text!r}") from None


def _parse_time(text: str, duration_sign: int) -> str:
    if match := re.fullmatch(r"(\d{1,5})([mhd])", text):
        amount, unit = match.groups()
        duration = timedelta(**{_DURATION_UNITS[unit]: int(amount)})
        return (datetime.now(UTC) + duration_sign * duration).isoformat()
    try:
        return datetime.fromisoformat(text).isoformat()
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"must be a duration or a UTC date, like 30m, 12h, 7d or 2027-03-01, got {text!r}"
        ) from None


def _parse_non_empty(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("is empty. Is a variable unset?")
    return text


def _parse_version_number(text: str) -> str:
    match = re.fullmatch("v?([0-9]{1,9})", text)
    if not match:
        raise argparse.ArgumentTypeError(f"must be a version number, like 3, got {text!r}")
    return match[1]
