"""`tlane audit export` and `pubkey`"""

import argparse
from collections.abc import Iterator
from http.client import HTTPException, HTTPResponse
from pathlib import Path

from tracelane.cli.options import add_client_subcommand, create_client, parse_past_time
from tracelane.conventions import LEDGER_FIRST_SEQ_HEADER, LEDGER_LAST_SEQ_HEADER
from tracelens.cli.console import format_command, print_escaped, print_notice, print_stdout
from tracelens.support.errors import ReportedError
from tracelens.support.files import ensure_writable, open_atomic
from tracelens.support.formatting import format_escaped_json
from tracelens.support.redaction import register_public_names

_UNIX_EPOCH = "1970-01-01T00:00:00Z"
_CHUNK_BYTES = 2**20


class LedgerDownloadError(ReportedError):
    exit_code = 1


def configure_parser(parser: argparse.ArgumentParser) -> None:
    subparsers = parser.add_subparsers(metavar="ACTION", required=True)
    export_parser = add_client_subcommand(
        subparsers, "export", "download the ledger, signed up to its last row", export_ledger
    )
    add_argument = export_parser.add_argument
    add_argument("--output", type=Path, default=Path("ledger.ndjson"), metavar="FILE", help="default: ledger.ndjson")
    add_argument(
        "--since",
        type=parse_past_time,
        default=_UNIX_EPOCH,
        metavar="TIME",
        help="like 7d or 2027-03-01 (default: all)",
    )
    add_argument("--until", type=parse_past_time, metavar="TIME", help="in the same format as --since")
    add_argument("--limit", type=int, metavar="N", help="the first N rows; a range is extended to complete batches")
    add_client_subcommand(
        subparsers, "pubkey", "print the public key that `tlane verify` needs", print_public_key, has_json_output=True
    )


def export_ledger(arguments: argparse.Namespace) -> int:
    ensure_writable(arguments.output)
    with create_client(arguments).open_response(
        "GET", "/v1/audit/export", since=arguments.since, until=arguments.until, limit=arguments.limit
    ) as response:
        first_seq = response.headers[LEDGER_FIRST_SEQ_HEADER]
        last_seq = response.headers[LEDGER_LAST_SEQ_HEADER]
        if last_seq is None:
            raise LedgerDownloadError("The ledger has no rows in that time range, so nothing was written.")
        with open_atomic(arguments.output) as file:
            file.writelines(_read_complete_export(response, last_seq))
    verify_command = format_command("verify", arguments.output)
    print_notice(f"wrote rows {first_seq} to {last_seq}. Next: {verify_command} --tenant-pubkey KEY")
    return 0


def print_public_key(arguments: argparse.Namespace) -> int:
    response = create_client(arguments).request_json("GET", "/v1/audit/pubkey")
    public_key = response["ed25519_pubkey_b64"]
    register_public_names([public_key])  # an environment variable with a secret-like name may contain it
    if arguments.json:
        print_stdout(format_escaped_json(response))
    else:
        print_escaped(public_key)
    return 0


def _read_complete_export(response: HTTPResponse, last_seq: str) -> Iterator[bytes]:
    """Yield the body in chunks. Raise `LedgerDownloadError` unless it ends with the anchor of row `last_seq`.

    An intermediate proxy can make a truncated body look complete at the HTTP level.
    """
    tail = b""
    try:
        while chunk := response.read(_CHUNK_BYTES):
            tail = tail[-_CHUNK_BYTES:] + chunk
            yield chunk
    except OSError, HTTPException:
        tail = b""
    last_line = tail[tail.rfind(b"\n", 0, -1) + 1 :]
    if not (last_line.endswith(b"\n") and f'"batch_end_seq":{last_seq},'.encode() in last_line):
        raise LedgerDownloadError("The download was truncated, so nothing was saved. Try again.")
