"""Markdown tables, in the format that the docs use."""

from collections.abc import Sequence


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print a table whose first column holds labels, and whose other columns are right-aligned."""
    alignments = ["---", *("--:" for _ in header[1:])]
    for cells in [header, alignments, *rows]:
        print(f"| {' | '.join(cells)} |")
    print(flush=True)
