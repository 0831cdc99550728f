"""`tlane eval`. Exit codes: 0 PASS, 1 FAIL, 2 invalid input, 3 no verdict for any other reason."""

import argparse
import math
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from http import HTTPStatus
from pathlib import Path
from typing import Any, NoReturn

from tracelane.cli.dataset import get_dataset
from tracelane.cli.eval_report import RUN_HEADINGS, build_run_row, format_run_report
from tracelane.cli.options import (
    CommandHandler,
    add_client_subcommand,
    add_version_arguments,
    create_client,
    parse_fraction,
    parse_uuid,
    print_records,
)
from tracelane.client.api import GatewayClient, GatewayClientError, JsonObject, build_api_path
from tracelane.evals.schemas import Suite, read_suite
from tracelane.prompts.names import ENVIRONMENTS
from tracelens.cli.console import format_command, print_escaped, print_notice, print_stdout
from tracelens.cli.progress import ProgressDisplay
from tracelens.support.errors import InputError
from tracelens.support.formatting import format_count, format_escaped_json

_EXIT_CODE_BY_STATUS = {"passed": 0, "failed": 1}
_NO_VERDICT_EXIT_CODE = 3
_ANY_PROMPT = "_"
_MAX_REPORTED_CASES = 10
_POLL_INTERVAL_SECONDS = 1.0
_POLL_FAILURE_TIMEOUT_SECONDS = 15.0
_MIN_DEFAULT_TIMEOUT_SECONDS = 1800
_DEFAULT_TIMEOUT_SECONDS_PER_CALL = 3
_FORWARDED_OPTIONS = ("threshold", "max_error_rate", "against", "deterministic", "runs", "concurrency", "case_timeout")


class EvalTimeoutError(Exception):
    """The run did not finish within `--timeout`."""


def configure_parser(parser: argparse.ArgumentParser) -> None:
    subparsers = parser.add_subparsers(metavar="ACTION", required=True)

    run_parser = add_client_subcommand(
        subparsers, "run", "run cases on a version, and gate on its mean score", run_eval, has_json_output=True
    )
    _add_run_arguments(run_parser)

    list_parser = add_client_subcommand(subparsers, "list", "list recent runs", list_runs, has_json_output=True)
    list_parser.add_argument("--prompt", metavar="NAME", default=_ANY_PROMPT, help="default: all prompts")
    list_parser.add_argument("--limit", type=int, default=20, metavar="N", help="default: 20; at most 200")

    show_parser = add_client_subcommand(
        subparsers, "show", "show a run, and exit with its exit code", show_run, has_json_output=True
    )
    show_parser.add_argument("run_id", type=parse_uuid, metavar="ID")

    publish_parser = add_client_subcommand(
        subparsers, "publish", "register the results of `tracelens run`", publish_results, has_json_output=True
    )
    publish_parser.add_argument("results", type=Path, metavar="FILE")
    publish_parser.add_argument("--prompt", required=True, metavar="NAME")
    add_version_arguments(publish_parser, is_required=False)


def _add_run_arguments(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument("--suite", action=_RemovedSuiteOption, nargs="?", help=argparse.SUPPRESS)
    add_argument("--prompt", required=True, metavar="NAME")
    add_argument("--suite-file", type=Path, required=True, metavar="PATH", help="JSON: assertions, and optional cases")
    add_argument("--threshold", type=parse_fraction, required=True, metavar="SCORE", help="minimum mean score, 0 to 1")
    add_argument("--dataset", metavar="NAME", help="use this dataset instead of the suite's cases")
    add_argument("--snapshot", metavar="ID", help="a snapshot's id or number (default: the newest)")
    add_argument("--env", choices=ENVIRONMENTS, help="test this environment's version (default: staging)")
    add_version_arguments(parser, is_required=False)
    add_argument("--model", help="default: the suite's, else the version's")
    add_argument("--max-error-rate", type=parse_fraction, default=0.1, metavar="RATE", help="default: 0.1")
    add_argument("--against", choices=ENVIRONMENTS, metavar="ENV", help="also fail on a regression from ENV's version")
    add_argument("--runs", type=int, metavar="N", help="runs per case (default: 1, or up to 5 with --against)")
    add_argument("--deterministic", action="store_true", help="with --against, skip the significance test")
    add_argument("--concurrency", type=int, metavar="N", help="maximum concurrent model calls (default: 8)")
    add_argument("--case-timeout", type=_parse_seconds, metavar="SECONDS", help="timeout per model call (default: 120)")
    add_argument(
        "--timeout",
        type=_parse_seconds,
        metavar="SECONDS",
        help="cancel the run after this time (default: 1800, or 3 per model call if that is more)",
    )


class _RemovedSuiteOption(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        parser.error("--suite is retired: pass --suite-file. Tracelane's own conformance suite is `pnpm eval:run`.")


def _parse_seconds(text: str) -> float:
    seconds = float(text)
    if not 0 < seconds < math.inf:
        raise argparse.ArgumentTypeError(f"must be finite and > 0, got {text!r}")
    return seconds


def _report_errors_as_no_verdict(handler: CommandHandler) -> CommandHandler:
    """Make `handler` exit with 3 on a gateway error or a timeout, because exit code 1 means that the prompt failed."""

    @wraps(handler)
    def wrapper(arguments: argparse.Namespace) -> int:
        try:
            return handler(arguments)
        except (GatewayClientError, EvalTimeoutError) as error:
            if isinstance(error, GatewayClientError) and error.status == HTTPStatus.BAD_REQUEST:
                raise
            print_notice(f"CANNOT-EVALUATE: {error}")
            return _NO_VERDICT_EXIT_CODE

    return wrapper


@_report_errors_as_no_verdict
def run_eval(arguments: argparse.Namespace) -> int:
    suite = read_suite(arguments.suite_file)
    client = create_client(arguments)
    if arguments.snapshot and not arguments.dataset:
        raise InputError("--snapshot needs --dataset.")
    if arguments.env and arguments.version_id:
        raise InputError("--env and --version both select the version to test. Pass only one.")
    if not (arguments.dataset or suite.cases):
        raise InputError(f"{arguments.suite_file} has no cases. Add some, or pass --dataset.")
    request = _build_run_request(client, arguments, suite)
    run = _submit_run(client, build_api_path("prompts", arguments.prompt, "evals"), request)
    run_id = run["eval_run_id"]
    call_count = run["provider_calls"]
    print_notice(f"started the run {run_id}, which makes {format_count(call_count, 'model call')}")
    _print_warnings(run)
    default_timeout_seconds = max(_MIN_DEFAULT_TIMEOUT_SECONDS, _DEFAULT_TIMEOUT_SECONDS_PER_CALL * call_count)
    with _cancel_run_on_error(client, run_id):
        if arguments.owns_process:
            signal.signal(signal.SIGTERM, _raise_keyboard_interrupt)
        _wait_for_run(client, run, arguments.timeout or default_timeout_seconds)
    return _report_run(client, run_id, arguments.json)


@_report_errors_as_no_verdict
def list_runs(arguments: argparse.Namespace) -> int:
    path = build_api_path("prompts", arguments.prompt, "evals")
    runs = create_client(arguments).request_json("GET", path, limit=arguments.limit)
    print_records(runs, RUN_HEADINGS, build_run_row, as_json=arguments.json, empty_message="No runs yet.")
    return 0


@_report_errors_as_no_verdict
def show_run(arguments: argparse.Namespace) -> int:
    return _report_run(create_client(arguments), arguments.run_id, arguments.json)


@_report_errors_as_no_verdict
def publish_results(arguments: argparse.Namespace) -> int:
    from tracelens.results.models import read_results  # only this subcommand needs the gate's models

    # The gateway does not use these fields, and the examples contain transcripts.
    excluded_fields: dict[str, Any] = {
        "examples": True,
        "task_summaries": {"__all__": {"rounds", "pass_at_k", "reliability"}},
    }
    results = read_results(arguments.results).model_dump(mode="json", exclude=excluded_fields, exclude_defaults=True)
    client = create_client(arguments)
    path = build_api_path("prompts", arguments.prompt, "evals", "publish")
    run = _submit_run(client, path, {"results": results, "prompt_version_id": arguments.version_id})
    _print_warnings(run)
    return _report_run(client, run["eval_run_id"], arguments.json)


def _print_warnings(run: JsonObject) -> None:
    for warning in run["warnings"]:
        print_notice(f"warning: {warning}")


def _build_run_request(client: GatewayClient, arguments: argparse.Namespace, suite: Suite) -> JsonObject:
    options = {name: getattr(arguments, name) for name in _FORWARDED_OPTIONS}
    return {
        **{name: value for name, value in options.items() if value is not None},
        **suite.model_dump(include={"assertions", "suite_name"}),
        "prompt_version_id": arguments.version_id or _fetch_served_version_id(client, arguments.prompt, arguments.env),
        "model": arguments.model or suite.model,
        "cases": _build_case_source(client, arguments, suite),
    }


def _fetch_served_version_id(client: GatewayClient, prompt_name: str, env: str | None) -> str:
    prompt_path = build_api_path("prompts", prompt_name)
    if env is None:
        _validate_staging_serves_newest(client, prompt_path)
    return str(client.request_json("GET", f"{prompt_path}/configuration", env=env or "staging")["prompt_version_id"])


def _validate_staging_serves_newest(client: GatewayClient, prompt_path: str) -> None:
    """Without `--env` or `--version` the user means the newest version, and a verdict on an older one would mislead."""
    environments = client.request_json("GET", f"{prompt_path}/environments")
    staging = next(environment for environment in environments if environment["env"] == "staging")
    [newest_version] = client.request_json("GET", f"{prompt_path}/versions", limit=1)
    if staging["policy"] and "staging" not in newest_version["environments"]:
        number = newest_version["version_number"]
        raise InputError(f"Staging's policy keeps version {number} out. Pass --version {number}, or --env staging.")


def _build_case_source(client: GatewayClient, arguments: argparse.Namespace, suite: Suite) -> JsonObject:
    if not arguments.dataset:
        return {"source": "inline", "items": suite.model_dump(include={"cases"})["cases"]}
    dataset = get_dataset(client, arguments.dataset)
    if dataset["newest_snapshot"] and dataset["has_unfrozen_changes"] and not arguments.snapshot:
        freeze_command = format_command("dataset", "freeze", arguments.dataset)
        print_notice(
            f"warning: this runs the newest snapshot, and the dataset has changed since. Next: {freeze_command}"
        )
    return {"source": "dataset", "dataset_id": dataset["dataset_id"], "snapshot_id": arguments.snapshot}


def _submit_run(client: GatewayClient, path: str, request: JsonObject) -> JsonObject:
    """Return the created run. An unknown resource or an oversized request raises `InputError`."""
    try:
        run: JsonObject = client.request_json("POST", path, request)
    except GatewayClientError as error:
        if error.status in (HTTPStatus.NOT_FOUND, HTTPStatus.CONTENT_TOO_LARGE):
            raise InputError(str(error)) from None
        raise
    return run


def _raise_keyboard_interrupt(signal_number: int, _frame: object) -> NoReturn:
    raise KeyboardInterrupt(signal_number)


@contextmanager
def _cancel_run_on_error(client: GatewayClient, run_id: str) -> Iterator[None]:
    """Cancel the run after an error or an interrupt, because it would continue to make paid model calls."""
    try:
        yield
    except BaseException:
        with suppress(GatewayClientError):
            client.request_json("DELETE", _build_run_path(run_id))
        raise


def _wait_for_run(client: GatewayClient, run: JsonObject, timeout_seconds: float) -> None:
    """Long-poll until `run` ends. Brief gateway failures are tolerated, because its model calls are already paid."""
    run_path = _build_run_path(run["eval_run_id"])
    last_response_at = time.monotonic()
    deadline = last_response_at + timeout_seconds
    with ProgressDisplay(None, run["planned_trials"]) as progress:
        while run["status"] == "running":
            remaining_seconds = deadline - time.monotonic()
            if remaining_seconds <= 0:
                raise EvalTimeoutError(f"The run took over {timeout_seconds:g} s, and was cancelled. See --timeout.")
            try:
                run = client.request_json("GET", run_path, wait=min(remaining_seconds, _POLL_INTERVAL_SECONDS), limit=0)
                last_response_at = time.monotonic()
            except GatewayClientError as error:
                is_client_error = 400 <= error.status < 500
                if is_client_error or time.monotonic() - last_response_at > _POLL_FAILURE_TIMEOUT_SECONDS:
                    raise
                time.sleep(_POLL_INTERVAL_SECONDS)
            progress.update(run["finished_trials"])


def _report_run(client: GatewayClient, run_id: str, as_json: bool) -> int:
    """Print the run, and return the exit code for its status."""
    if as_json:
        run = client.request_json("GET", _build_run_path(run_id))
        print_stdout(format_escaped_json(run))
    else:
        run = client.request_json("GET", _build_run_path(run_id), cases="failing", limit=_MAX_REPORTED_CASES)
        print_escaped(*format_run_report(run, client.url))
    return _EXIT_CODE_BY_STATUS.get(run["status"], _NO_VERDICT_EXIT_CODE)


def _build_run_path(run_id: str) -> str:
    return build_api_path("prompts", _ANY_PROMPT, "evals", run_id)
