"""Terminal output of the commands. Results go to stdout and notices to stderr, both with secrets redacted."""

import os
import shlex
import sys
from collections.abc import Sequence

from tracelens.support.formatting import escape_control_characters
from tracelens.support.redaction import redact_text

_MAX_PADDED_COLUMN_WIDTH = 60

program_name = "tracelens"
"""The running program, which `Program.run` sets."""


def print_notice(message: str) -> None:
    print(f"[{program_name}] {escape_control_characters(redact_text(message))}", file=sys.stderr, flush=True)


def print_stdout(text: str) -> None:
    """Print `text`, in which the caller has escaped the control characters of any untrusted part."""
    try:
        print(redact_text(text), flush=True)
    except BrokenPipeError:  # the reader, such as `head`, has closed the pipe, but the exit code still matters
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def print_escaped(*lines: str) -> None:
    """Print `lines` to stdout, with their control characters escaped."""
    print_stdout("\n".join(map(escape_control_characters, lines)))


def should_use_color() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def format_command(*arguments: object) -> str:
    """Return the shell command that runs this program with `arguments`."""
    return escape_control_characters(shlex.join([program_name, *map(str, arguments)]))


def format_table(rows: Sequence[Sequence[object]]) -> str:
    """Return `rows`, including the heading row, as escaped and left-aligned columns."""
    text_rows = [[escape_control_characters(str(cell)) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), _MAX_PADDED_COLUMN_WIDTH) for column in zip(*text_rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in text_rows)
