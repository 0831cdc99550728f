"""`tracelens report`"""

import argparse
from pathlib import Path

from tracelens.cli.console import print_stdout
from tracelens.reporting.formats import FORMATS, render_results
from tracelens.results.models import read_results


def configure_parser(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--results", type=Path, required=True, metavar="PATH", help="a file from `run --output`")
    parser.add_argument("--format", choices=FORMATS, default="markdown", help="default: markdown")
    parser.set_defaults(execute=print_report)


def print_report(arguments: argparse.Namespace) -> int:
    results = read_results(arguments.results)
    print_stdout(render_results(results, arguments.format).rstrip("\n"))
    return 0
