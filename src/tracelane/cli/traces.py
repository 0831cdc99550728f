"""`tlane traces`"""

import argparse

from tracelane.cli.options import add_connection_arguments, create_client, parse_past_time
from tracelane.cli.traces_delete import add_delete_subcommand
from tracelane.client.api import JsonObject
from tracelane.formatting import format_usd
from tracelens.cli.console import format_table, print_notice, print_stdout
from tracelens.support.formatting import format_escaped_json, truncate_text

_FILTER_NAMES = ("since", "until", "status", "model", "session", "user", "service", "prompt", "text")
_TRACE_HEADINGS = ("Trace", "Started (UTC)", "Name", "Spans", "ms", "Status", "Cost")


def configure_parser(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument("--since", type=parse_past_time, metavar="TIME", help="like 30m, 7d or 2027-03-01")
    add_argument("--until", type=parse_past_time, metavar="TIME", help="in the same format as --since")
    add_argument("--status", choices=["error"], help="only traces with a failed span")
    add_argument("--model", help="the provider's name for the model")
    add_argument("--session", metavar="ID")
    add_argument("--user", metavar="ID", help="the application's end user")
    add_argument("--service", metavar="NAME")
    add_argument("--prompt", metavar="NAME[@VERSION]")
    add_argument("--text", help="a substring of a span's name, messages, attributes, error or events")
    add_argument("--limit", type=int, default=20, metavar="N", help="default: 20; at most 500")
    add_argument("--cursor", help="continue from an earlier page")
    add_argument("--format", choices=("table", "json"), default="table")
    add_connection_arguments(parser)
    parser.set_defaults(execute=list_traces)
    add_delete_subcommand(parser.add_subparsers(metavar="[COMMAND]"))


def list_traces(arguments: argparse.Namespace) -> int:
    traces, next_cursor = _fetch_traces(arguments)
    if arguments.format == "json":
        print_stdout(format_escaped_json({"traces": traces, "next_cursor": next_cursor}))
        return 0
    if traces:
        print_stdout(_format_traces(traces))
    else:
        print_stdout("No traces match.")
    if next_cursor:
        print_notice(f"for older ones, add --cursor {next_cursor}")
    return 0


def _fetch_traces(arguments: argparse.Namespace) -> tuple[list[JsonObject], str | None]:
    """Return up to `--limit` traces and the next cursor. A slow search returns partial pages, so this may repeat."""
    client = create_client(arguments)
    filters = {name: getattr(arguments, name) for name in _FILTER_NAMES}
    traces: list[JsonObject] = []
    cursor = arguments.cursor
    while True:
        page = client.request_json("GET", "/v1/traces", limit=arguments.limit - len(traces), cursor=cursor, **filters)
        traces += page["traces"]
        cursor = page["next_cursor"]
        if not cursor or len(traces) == arguments.limit:
            return traces, cursor


def _format_traces(traces: list[JsonObject]) -> str:
    if not any(trace.get("user_id") for trace in traces):
        return format_table([_TRACE_HEADINGS, *map(_build_trace_row, traces)])
    rows = [[*_build_trace_row(trace), truncate_text(trace["user_id"] or "-", 48)] for trace in traces]
    return format_table([(*_TRACE_HEADINGS, "User"), *rows])


def _build_trace_row(trace: JsonObject) -> list[object]:
    return [
        trace["trace_id"],
        trace["start_time"][: len("YYYY-MM-DDThh:mm:ss")].replace("T", " "),
        truncate_text(trace["name"], 48),
        trace["spans"],
        f"{trace['duration_us'] / 1000:,.1f}",
        "error" if trace["errors"] else "ok",
        "-" if trace["cost_usd"] is None else format_usd(trace["cost_usd"]),
    ]
