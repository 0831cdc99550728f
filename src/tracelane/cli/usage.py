"""`tlane usage`"""

import argparse

from tracelane.cli.options import add_connection_arguments, create_client
from tracelane.client.api import JsonObject
from tracelane.formatting import format_usd
from tracelens.cli.console import format_table, print_stdout
from tracelens.support.formatting import format_escaped_json

_TOTAL_HEADINGS = ("Calls", "Errors", "Rejected", "Input tokens", "Output tokens", "Cost")
_COUNT_FIELDS = ("calls", "errors", "rejected", "input_tokens", "output_tokens")


def configure_parser(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument("--last", choices=("1h", "24h", "7d", "30d"), default="24h", help="default: 24h")
    add_argument("--source", choices=("all", "gateway", "otlp"), help="proxied or reported calls; default: all")
    add_argument("--model", help="the provider's name for the model")
    add_argument("--key-id", metavar="ID", help="as `tlane key list` shows it")
    add_argument("--format", choices=("table", "json"), default="table")
    add_connection_arguments(parser)
    parser.set_defaults(execute=show_usage)


def show_usage(arguments: argparse.Namespace) -> int:
    report = create_client(arguments).request_json(
        "GET", "/v1/usage", last=arguments.last, source=arguments.source, model=arguments.model, key=arguments.key_id
    )
    if arguments.format == "json":
        print_stdout(format_escaped_json(report))
        return 0
    if not report["keys"]:
        print_stdout(f"No model calls in the last {report['last']}.")
        return 0
    for index, table in enumerate(_build_tables(report)):
        if index:
            print_stdout("")
        print_stdout(format_table(table))
    return 0


def _build_tables(report: JsonObject) -> list[list[list[object]]]:
    model_rows = [[row["model"] or "unknown", *_format_totals(row)] for row in report["models"]]
    model_rows.append(["Total", *_format_totals(report["total"])])
    key_rows = [[_get_key_label(row), *_format_totals(row)] for row in report["keys"]]
    rejection_rows = [[_get_key_label(row), row["reason"], f"{row['count']:,}"] for row in report["rejections"]]
    attempt_rows = [[row["deployment"], row["reason"], f"{row['count']:,}"] for row in report["failed_attempts"]]
    rows_by_headings = {
        ("Model", *_TOTAL_HEADINGS): model_rows,
        ("Key", *_TOTAL_HEADINGS): key_rows,
        ("Key", "Reason", "Rejected"): rejection_rows,
        ("Deployment", "Reason", "Failed attempts"): attempt_rows,
    }
    return [[list(headings), *rows] for headings, rows in rows_by_headings.items() if rows]


def _get_key_label(row: JsonObject) -> object:
    return row["key_name"] or row["key_id"] or "unknown"


def _format_totals(totals: JsonObject) -> list[str]:
    cost = format_usd(totals["cost_usd"]) if totals["calls"] else "-"
    if totals["priced_calls"] and totals["priced_calls"] + totals["errors"] < totals["calls"]:
        cost += " and some unpriced"
    return [*(f"{totals[name]:,}" for name in _COUNT_FIELDS), cost]
