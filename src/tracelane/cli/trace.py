"""`tlane trace`, and the lookup of a trace's spans that `replay` shares with it."""

import argparse
import json
from math import ceil

from tracelane.cli.options import add_connection_arguments, create_client
from tracelane.client.api import JsonObject, build_api_path, resolve_gateway_url
from tracelane.traces.failures import get_error_details, list_failed_attempts
from tracelane.traces.tree import walk_span_tree
from tracelens.cli.console import format_table, print_escaped, print_notice, print_stdout
from tracelens.support.formatting import format_escaped_json, format_list, truncate_text

_OTLP_STATUS_ERROR = 2
_TIMELINE_WIDTH = 30
_MAX_INDENT_DEPTH = 12
_MAX_DETAIL_LENGTH = 500


def configure_parser(parser: argparse.ArgumentParser) -> None:
    add_trace_arguments(parser, ("table", "json", "timeline"))
    parser.set_defaults(execute=show_trace)


def add_trace_arguments(parser: argparse.ArgumentParser, formats: tuple[str, ...]) -> None:
    parser.add_argument("trace_id", metavar="ID", help="from a response's x-trace-id header, or from `tlane traces`")
    parser.add_argument("--format", choices=formats, default="table")
    add_connection_arguments(parser)


def show_trace(arguments: argparse.Namespace) -> int:
    spans = fetch_spans(arguments)
    if arguments.format == "json":
        print_stdout(format_escaped_json({"spans": spans}))
        return 0
    trace_start_us = min(span["start_time_us"] for span in spans)
    trace_end_us = max(span["start_time_us"] + span["duration_us"] for span in spans)
    rows = [["Span", "Name", "ms", "Status", ""]]
    for depth, span in walk_span_tree(spans):
        indented_name = "  " * min(depth, _MAX_INDENT_DEPTH) + truncate_text(span["name"], 60)
        if arguments.format == "timeline":
            details = _format_timeline_bar(span, trace_start_us, trace_end_us)
        else:
            details = truncate_text(span["status_message"] or "", 100)
        duration_ms = span["duration_us"] / 1000
        rows.append([span["span_id"], indented_name, f"{duration_ms:,.1f}", get_span_status(span), details])
    if user_ids := sorted({span["user_id"] for span in spans if span.get("user_id")}):
        print_escaped(f"User: {format_list(user_ids)}")
    print_stdout(format_table(rows))
    for span in spans:
        if failure_lines := _format_failures(span):
            print_escaped("", f"{span['span_id']}  {truncate_text(span['name'], 60)}", *failure_lines)
    print_notice(f"in the console: {resolve_gateway_url(arguments.gateway)}/traces/{spans[0]['trace_id']}")
    return 0


def fetch_spans(arguments: argparse.Namespace) -> list[JsonObject]:
    path = build_api_path("traces", arguments.trace_id, "spans")
    spans: list[JsonObject] = create_client(arguments).request_json("GET", path)
    return spans


def get_span_status(span: JsonObject) -> str:
    return "error" if span["status_code"] == _OTLP_STATUS_ERROR else "ok"


def _format_failures(span: JsonObject) -> list[str]:
    attributes = json.loads(span["attributes"])
    lines = []
    for number, attempt in enumerate(list_failed_attempts(attributes), 1):
        lines.append(f"  Attempt {number} failed: {attempt.deployment}: {attempt.summary}")
        if attempt.message:
            lines.append(f"    {truncate_text(attempt.message, _MAX_DETAIL_LENGTH)}")
    if get_span_status(span) == "error":
        details = get_error_details(attributes)
        lines += [f"  {label}: {truncate_text(value, _MAX_DETAIL_LENGTH)}" for label, value in details.items()]
    return lines


def _format_timeline_bar(span: JsonObject, trace_start_us: int, trace_end_us: int) -> str:
    trace_duration_us = (trace_end_us - trace_start_us) or 1
    offset_us = span["start_time_us"] - trace_start_us
    start_column = min(offset_us * _TIMELINE_WIDTH // trace_duration_us, _TIMELINE_WIDTH - 1)
    end_column = ceil((offset_us + span["duration_us"]) * _TIMELINE_WIDTH / trace_duration_us)
    bar = " " * start_column + "█" * max(end_column - start_column, 1)
    return f"|{bar:{_TIMELINE_WIDTH}}|"
