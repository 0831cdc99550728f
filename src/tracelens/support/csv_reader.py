"""A CSV reader that detects the separator and the header row, for files from spreadsheets or typed by hand."""

import csv
import io
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import dropwhile, islice
from pathlib import Path
from typing import NamedTuple

from tracelens.support.conflict_markers import reject_conflict_markers
from tracelens.support.errors import InputError, suggest_closest
from tracelens.support.files import MAX_FILE_BYTES, read_text
from tracelens.support.formatting import format_list, normalize_field_name

MAX_HEADER_SEARCH_ROWS = 30

_SEPARATORS = ",;\t|"
_MARKDOWN_FENCE = r"\s*```\w*\s*"

type CellRow = tuple[int, list[str]]
"""A row's line number and its cells."""
type HeaderTest = Callable[[list[str]], bool]
"""Returns whether a row with these cells can be the header."""


class CsvTable(NamedTuple):
    separator: str
    rows: list[tuple[int, dict[str, str]]]
    """Each row's line number, and its cells by column name."""


def read_csv(path: Path, key_column: str | None = None, hint: str = "") -> CsvTable:
    """Read the rows below the first row that contains `key_column`, or else below the first row of several cells.

    Empty rows are skipped. `hint` is appended to the error for a file without `key_column`.
    """
    return parse_csv(read_text(path), path, key_column, hint)


def parse_csv(
    text: str, path: Path, key_column: str | None, hint: str, fallback_tests: Sequence[HeaderTest] = ()
) -> CsvTable:
    """Parse `text` as `read_csv` does. If no row has `key_column`, try each of `fallback_tests` for the header."""
    csv.field_size_limit(MAX_FILE_BYTES)
    _reject_marker_rows(text, path)
    first_rows_by_separator = {
        separator: list(islice(_parse_rows(text, separator, path, strict=False), MAX_HEADER_SEARCH_ROWS))
        for separator in _SEPARATORS
    }
    header = find_header(first_rows_by_separator.values(), key_column, fallback_tests)
    if header is None:
        probable_headers = [cells for rows in first_rows_by_separator.values() for _, cells in rows[:3]]
        raise build_header_error(str(path), probable_headers, key_column, hint)
    separator = next(separator for separator, rows in first_rows_by_separator.items() if header in rows)
    header_line_number, header_cells = header
    skip_initial_space = len(header_cells) > 1 and all(cell.startswith(" ") for cell in header_cells[1:])
    rows = _parse_rows(text, separator, path, skip_initial_space=skip_initial_space)
    if "```" in text:
        rows = _remove_markdown(rows, header_line_number)
    table_rows = dropwhile(lambda row: row[0] < header_line_number, rows)
    overflow_hint = f"Put quotes around text that contains {separator!r}."
    return CsvTable(separator, map_cells_to_columns(table_rows, f"{path}, line", overflow_hint))


def find_header(
    readings: Collection[list[CellRow]], key_column: str | None, fallback_tests: Sequence[HeaderTest] = ()
) -> CellRow | None:
    """Return the best of the rows that have `key_column`, or else of those that pass the first of `fallback_tests`.

    `readings` are alternative parses of a table's first rows, such as one for each separator.
    """

    def has_key_column(cells: list[str]) -> bool:
        return key_column is None or normalize_field_name(key_column) in map(normalize_field_name, cells)

    all_rows = [row for rows in readings for row in rows]
    # A data row can pass a fallback test, and the rows above it would be lost.
    possible_headers = [row for rows in readings for row in _select_widening_rows(rows)]
    for is_header, rows in [(has_key_column, all_rows), *((test, possible_headers) for test in fallback_tests)]:
        if candidates := [row for row in rows if is_header([cell.strip(' "') for cell in row[1]])]:
            return min(candidates, key=_rank_header)
    return None


def build_header_error(source: str, first_rows: Iterable[list[str]], key_column: str | None, hint: str) -> InputError:
    columns = max(first_rows, key=len, default=[])
    if not columns or key_column is None:
        return InputError(f"{source} is empty.")
    details = f"The columns are {format_list(columns, 12)}.{suggest_closest(key_column, columns)}"
    return InputError(f"{source} has no column {key_column!r}. {details} {hint}".rstrip())


def map_cells_to_columns(
    rows: Iterator[CellRow], location_prefix: str, overflow_hint: str = ""
) -> list[tuple[int, dict[str, str]]]:
    """Return the cells of `rows` by column name. The first row is the header, and unnamed columns are dropped."""
    header_line_number, header_cells = next(rows)
    columns = [cell.strip() for cell in header_cells]
    _require_unique_columns(columns, f"{location_prefix} {header_line_number}")
    mapped_rows = []
    for line_number, cells in rows:
        if cells[0].strip() == columns[0] and [cell.strip() for cell in cells] == columns:
            continue  # concatenated exports repeat the header
        if len(cells) != len(columns):
            if any(cell.strip() for cell in cells[len(columns) :]):
                counts = f"{len(cells)} cells, but the header has {len(columns)}"
                raise InputError(f"{location_prefix} {line_number}: {counts}. {overflow_hint}")
            cells += [""] * (len(columns) - len(cells))
        cells_by_column = dict(zip(columns, cells, strict=False))
        cells_by_column.pop("", None)
        mapped_rows.append((line_number, cells_by_column))
    return mapped_rows


def _require_unique_columns(columns: list[str], source_location: str) -> None:
    previous_columns = set()
    for column in filter(None, columns):
        if column in previous_columns:
            raise InputError(f"{source_location}: the column {column!r} appears twice. Rename one.")
        previous_columns.add(column)


def _select_widening_rows(rows: list[CellRow]) -> Iterator[CellRow]:
    """Yield the rows that have more non-empty cells than every row above them."""
    max_cell_count = 0
    for row in rows:
        cell_count = sum(bool(cell.strip()) for cell in row[1])
        if cell_count > max_cell_count:
            max_cell_count = cell_count
            yield row


def _rank_header(row: CellRow) -> tuple[bool, int, int]:
    """Return a sort key that prefers rows of several cells to titles, then earlier rows, then wider ones."""
    line_number, cells = row
    has_single_cell = sum(bool(cell.strip()) for cell in cells) == 1
    return has_single_cell, line_number, -len(cells)


def _remove_markdown(rows: Iterable[CellRow], header_line_number: int) -> Iterator[CellRow]:
    """Skip code fences and, if the header is inside a code block, the prose outside code blocks."""
    is_fenced = False
    is_prose = False
    for line_number, cells in rows:
        if not re.fullmatch(_MARKDOWN_FENCE, "".join(cells)):
            if not is_prose:
                yield line_number, cells
        elif line_number < header_line_number:
            is_fenced = not is_fenced
        elif is_fenced:
            is_prose = not is_prose


def _reject_marker_rows(text: str, path: Path) -> None:
    """Conflict markers would be read as rows. Those inside a quoted cell, after an odd number of quotes, are data."""
    if "<<<<<<< " not in text:
        return
    quote_count = 0
    for line_number, line in enumerate(text.split("\n"), 1):
        if quote_count % 2 == 0 and line.startswith("<<<<<<< "):
            reject_conflict_markers(line, path, line_number)
        quote_count += line.count('"')


def _parse_rows(
    text: str, separator: str, path: Path, strict: bool = True, skip_initial_space: bool = False
) -> Iterator[CellRow]:
    lines = io.StringIO(text, newline="")
    reader = csv.reader(lines, delimiter=separator, strict=strict, skipinitialspace=skip_initial_space)
    line_number = 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield line_number, cells
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f'{path}, line {line_number}: a quote is unclosed or misplaced ({error}). Inside quotes, write " as "".'
        ) from error
