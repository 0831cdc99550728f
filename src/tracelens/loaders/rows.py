"""The loaders for JSON Lines and CSV, and the decoding of a table's cells."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tracelens.core.task import Task
from tracelens.loaders.base import FileLoader, StrPath, serialize_task
from tracelens.loaders.columns import (
    INPUT_DATA,
    INPUT_FIELD_HINT,
    TEXT_FIELDS,
    ColumnOptions,
    get_header_tests,
    resolve_layout,
)
from tracelens.loaders.formats import FORMATS
from tracelens.loaders.json_tasks import may_overflow, parse_finite_json, reject_non_finite_numbers
from tracelens.loaders.row_parser import RowTable
from tracelens.support.csv_reader import parse_csv
from tracelens.support.errors import InputError
from tracelens.support.files import decode_text, write_atomically
from tracelens.support.formatting import truncate_text
from tracelens.support.json_reader import has_non_finite_number, parse_json_source, parse_lossless_number

_CONSTANTS = {"true": True, "false": False, "null": None}
_DECIMAL_COMMA_PATTERN = re.compile(r"-?\d+,\d+")
_THOUSANDS_SEPARATOR_PATTERN = re.compile(r"-?[1-9]\d{0,2},\d{3}")
_ABSENT = object()


class _RowLoader(FileLoader):
    def _serialize_row(self, task: Task) -> dict[str, Any]:
        fields = serialize_task(task)
        return {self.input_field if name == INPUT_DATA else name: value for name, value in fields.items()}


class JSONLTaskLoader(_RowLoader):
    suffixes = FORMATS["jsonl"].suffixes

    def read_tables(self, data: bytes, path: Path) -> Iterable[RowTable]:
        text = decode_text(data, path)
        is_finite = not may_overflow(text)
        rows = []
        line_numbers = []
        # splitlines() would also split at a U+2028 inside a string.
        for line_number, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
            if not line or line.isspace():
                continue
            row = parse_finite_json(line)
            if row is None:
                is_finite = False
                row = parse_json_source(line, path, line_number)
            if not isinstance(row, dict):
                actual = truncate_text(line.strip(), 60)
                raise InputError(f"{path}, line {line_number}: expected one JSON object per line, got {actual}.")
            rows.append(row)
            line_numbers.append(line_number)
        table = RowTable(str(path), rows, lambda index: f"{path}, line {line_numbers[index]}")
        if not is_finite:
            reject_non_finite_numbers(table)
        return [table]

    def save(self, tasks: Sequence[Task], destination: StrPath) -> None:
        write_atomically(Path(destination), "".join(json.dumps(self._serialize_row(task)) + "\n" for task in tasks))


class CSVTaskLoader(_RowLoader):
    suffixes = FORMATS["csv"].suffixes

    def read_tables(self, data: bytes, path: Path) -> Iterable[RowTable]:
        text = decode_text(data, path)
        table = parse_csv(text, path, self.input_field, INPUT_FIELD_HINT, get_header_tests(self.options))
        # Spreadsheets use a semicolon separator in exactly the locales that use a decimal comma.
        return [decode_table(table.rows, str(path), "line", self.options, has_decimal_comma=table.separator == ";")]

    def save(self, tasks: Sequence[Task], destination: StrPath) -> None:
        rows = [self._serialize_row(task) for task in tasks]
        columns = [self.input_field if name == INPUT_DATA else name for name in Task.model_fields]
        buffer = io.StringIO()
        writer = csv.DictWriter(buffer, columns)
        writer.writeheader()
        writer.writerows({column: _encode_cell(column, value) for column, value in row.items()} for row in rows)
        write_atomically(Path(destination), buffer.getvalue())


def decode_table(
    cell_rows: Sequence[tuple[int, dict[str, str]]],
    name: str,
    row_noun: str,
    options: ColumnOptions,
    has_decimal_comma: bool = False,
) -> RowTable:
    """Decode the cells of a CSV file or a sheet in place. A location is `name`, `row_noun` and the row's number."""
    row_numbers = [row_number for row_number, _ in cell_rows]
    rows: list[dict[str, Any]] = [cells for _, cells in cell_rows]
    table = RowTable(name, rows, lambda index: f"{name}, {row_noun} {row_numbers[index]}")
    layout = resolve_layout(list(rows[0]) if rows else [], options, name)
    for column in layout.columns:
        is_input = column in layout.input_columns
        decode_cell = _select_decoder(layout.fields_by_column.get(column), is_input, has_decimal_comma)
        for index, row in enumerate(rows):
            try:
                value = decode_cell(row[column])
            except InputError as error:
                raise InputError(f"{table.get_location(index)}, column {column!r}: {error}") from error
            if value is _ABSENT:
                del row[column]
            else:
                row[column] = value
    return table


def parse_json_cell(cell: str) -> Any:
    """Return the JSON object or array in `cell`, or else its text."""
    if not cell.lstrip().startswith(("{", "[")):
        return cell
    try:
        value = json.loads(cell)
        return cell if has_non_finite_number(value) else value
    except ValueError, RecursionError:
        return cell


def _select_decoder(field_name: str | None, is_input: bool, has_decimal_comma: bool) -> Callable[[str], Any]:
    if is_input:
        return _decode_input
    if field_name == "task_id":
        return lambda cell: cell.strip() or None
    if field_name in TEXT_FIELDS:
        return lambda cell: cell or None
    if field_name == "tags":
        return lambda cell: parse_json_cell(cell) if cell else _ABSENT
    return partial(_decode_value, has_decimal_comma=has_decimal_comma)


def _decode_input(cell: str) -> Any:
    if cell in ("true", "false"):
        return _CONSTANTS[cell]
    number = parse_lossless_number(cell)
    return parse_json_cell(cell) if number is None else number


def _decode_value(cell: str, has_decimal_comma: bool) -> Any:
    """Return the JSON value of `cell` if that preserves its text, and otherwise the text."""
    if not cell:
        return _ABSENT
    text = cell.strip()
    if text in _CONSTANTS:
        return _CONSTANTS[text]
    if has_decimal_comma and _DECIMAL_COMMA_PATTERN.fullmatch(text):
        if _THOUSANDS_SEPARATOR_PATTERN.fullmatch(text):
            raise InputError(
                f"{text} could mean {text.replace(',', '.')} or {text.replace(',', '')}. Write one of those."
            )
        text = text.replace(",", ".")
    number = parse_lossless_number(text)
    return parse_json_cell(cell) if number is None else number


def _encode_cell(column: str, value: Any) -> Any:
    return value if value is None or column in TEXT_FIELDS else json.dumps(value, ensure_ascii=False)
