"""Recognizes the markers that an unresolved merge leaves in a file."""

import re
from pathlib import Path

from tracelens.support.errors import InputError

_MARKER_PATTERN = re.compile(r"^(?:<{7}|>{7}|\|{7}|={7}(?=\r?$))(?= |\r?$)", re.MULTILINE)


class MergeConflictError(InputError):
    """A file has the markers of an unresolved merge."""


def reject_conflict_markers(text: str, path: Path, first_line_number: int = 1) -> None:
    """Raise `MergeConflictError` if a line of `text`, which starts at `first_line_number` of `path`, is a marker.

    Data can contain such a line, so call this only where `text` is otherwise invalid or meaningless.
    """
    if match := _MARKER_PATTERN.search(text):
        line_number = first_line_number + text.count("\n", 0, match.start())
        raise MergeConflictError(
            f"{path}, line {line_number}: this is a merge conflict marker ({match[0]}). "
            "Resolve the conflict, and remove the lines that start with <<<<<<<, ======= and >>>>>>>."
        )
