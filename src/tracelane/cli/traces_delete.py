"""`tlane traces delete`"""

import argparse
import sys

from tracelane.cli.options import Subparsers, add_connection_arguments
from tracelane.client.api import GatewayClient, JsonObject
from tracelens.cli.console import format_command, format_table, print_escaped, print_notice, print_stdout
from tracelens.support.errors import InputError
from tracelens.support.formatting import format_count, format_escaped_json, format_list

_PATH = "/v1/traces/delete"
_TIMEOUT_SECONDS = 3600
_SELECTOR_HELP = {
    "trace": "one trace",
    "session": "every trace with a span of this session",
    "user": "every trace with a span of this end user",
}
_SEARCH_FLAG_NAMES = ("since", "until", "status", "model", "session", "user", "service", "prompt", "text", "cursor")


def add_delete_subcommand(subparsers: Subparsers) -> None:
    summary = "erase the traces of one id, session or end user"
    # Without SUPPRESS, these defaults would replace a --gateway or --token that precedes `delete`.
    parser = subparsers.add_parser(
        "delete", help=summary, description=summary, allow_abbrev=False, argument_default=argparse.SUPPRESS
    )
    add_connection_arguments(parser)
    selector_group = parser.add_mutually_exclusive_group(required=True)
    for name, help_text in _SELECTOR_HELP.items():
        selector_group.add_argument(f"--{name}", dest=f"{name}_ids", action="append", metavar="ID", help=help_text)
    flag_help = {
        "--cases": "also erase the dataset cases made from them, their eval results, and those eval runs' traces",
        "--dry-run": "only show what would be erased",
        "--yes": "do not ask for confirmation",
        "--json": "print JSON",
    }
    for flag, help_text in flag_help.items():
        parser.add_argument(flag, action="store_true", default=False, help=help_text)
    parser.set_defaults(execute=delete_traces)


def delete_traces(arguments: argparse.Namespace) -> int:
    body = _build_selector(arguments) | {"delete_cases": arguments.cases}
    is_interactive = not (arguments.yes or arguments.dry_run)
    if is_interactive and (arguments.json or not sys.stdin or not sys.stdin.isatty()):
        raise InputError("Erasure needs a confirmation in a terminal. Pass --yes to erase, or --dry-run to preview.")
    client = GatewayClient(arguments.gateway, arguments.token, _TIMEOUT_SECONDS)
    if is_interactive:
        preview = client.request_json("POST", _PATH, body | {"dry_run": True})
        _print_report(preview, arguments.cases)
        if not preview["traces"] and not _has_derived_data(preview):
            return 0
        if _has_derived_data(preview) and not arguments.cases:
            body["delete_cases"] = _confirm("Erase those cases and eval results too?")
        if not _confirm("This cannot be undone. Erase?"):
            print_notice("nothing was erased")
            return 1
    report = client.request_json("POST", _PATH, body | {"dry_run": arguments.dry_run})
    if arguments.json:
        print_stdout(format_escaped_json(report))
    else:
        _print_report(report, body["delete_cases"])
    if report.get("purge_pending"):
        print_notice("a long read of the database keeps the text in its files. The gateway purges it once that ends")
    return 0


def _build_selector(arguments: argparse.Namespace) -> JsonObject:
    # Ignoring one of these would erase more, or less, than the command line says.
    for name in _SEARCH_FLAG_NAMES:
        if getattr(arguments, name) is not None:
            raise InputError(f"--{name} before `delete` does not apply to it. Nothing was erased.")
    name = next(name for name in _SELECTOR_HELP if hasattr(arguments, f"{name}_ids"))
    ids = getattr(arguments, f"{name}_ids")
    if len(ids) > 1:
        raise InputError(f"--{name} takes one id, got {len(ids)}. Run the command once for each.")
    if not ids[0].strip():
        raise InputError(f"--{name} is empty. Is a variable unset?")
    return {name: ids[0]}


def _confirm(question: str) -> bool:
    try:
        return input(f"{question} [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        return False


def _has_derived_data(report: JsonObject) -> bool:
    return bool(report["cases"] or report["eval_results"])


def _print_report(report: JsonObject, includes_cases: bool) -> None:
    verb = "Would erase" if report["dry_run"] else "Erased"
    if report["traces"]:
        print_stdout(f"{verb} {format_count(report['traces'], 'trace')}, with {format_count(report['spans'], 'span')}.")
    else:
        print_stdout("No traces match.")
    if report["shared_traces"]:
        print_stdout(f"That includes the spans of other users in {format_count(report['shared_traces'], 'trace')}.")
    if report["remaining_sessions"]:
        session_list = format_list(report["remaining_sessions"], max_count=20)
        print_escaped(f"Traces that do not name this user remain in these sessions (see --session): {session_list}")
    if _has_derived_data(report):
        _print_derived_data(report, verb if includes_cases else None)


def _print_derived_data(report: JsonObject, verb: str | None) -> None:
    """`verb` is None if the cases are retained."""
    cases = report["cases"]
    case_count = format_count(len(cases), "dataset case")
    result_count = format_count(report["eval_results"], "eval result")
    counts = f"{case_count}, {result_count} and {format_count(report['eval_traces'], 'eval trace')}"
    print_stdout(f"{verb} {counts}." if verb else f"Their text is also in {counts}, which only --cases erases.")
    if cases:
        rows = [(case["dataset_name"], case["task_id"], case["trace_id"]) for case in cases]
        print_stdout(format_table([("Dataset", "Case", "From trace"), *rows]))
    if cases and verb:
        print_stdout("A snapshot that had one of these cases cannot be used again. Freeze a new one.")
    elif cases and not report["dry_run"]:
        print_notice(f"for each: {format_command('traces', 'delete', '--trace', cases[0]['trace_id'], '--cases')}")
