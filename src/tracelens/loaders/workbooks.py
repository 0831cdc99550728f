"""The loader for Excel workbooks. A sheet gives the same tasks as the CSV file of its values."""

import io
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from datetime import date, time
from decimal import Decimal
from itertools import dropwhile
from pathlib import Path
from typing import IO

from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from tracelens.loaders.base import FileLoader
from tracelens.loaders.columns import INPUT_FIELD_HINT, EvalSetWarning, get_header_tests
from tracelens.loaders.formats import FORMATS
from tracelens.loaders.row_parser import RowTable
from tracelens.loaders.rows import decode_table
from tracelens.support.csv_reader import (
    MAX_HEADER_SEARCH_ROWS,
    CellRow,
    HeaderTest,
    build_header_error,
    find_header,
    map_cells_to_columns,
)
from tracelens.support.errors import InputError

_MAX_UNCOMPRESSED_BYTES = 2**29
_MAX_SHEET_CELLS = 20_000_000
_CHUNK_BYTES = 2**22
# The column letters and the row number of a cell that has content.
_CELL_REFERENCE = re.compile(rb'c r="([A-Z]{1,3})(\d{1,10})"[^<>/]*>')
# An error such as #N/A, or a formula that no spreadsheet program has calculated. The parser reads both as empty.
_CELL_WITHOUT_VALUE = re.compile(rb'c r="(\w+)"(?:[^<>]* t="e"|(?: s="\d+")?><f>[^<]*</f><v(?: ?/|></v)>)')
_EXCEL_PRECISION = 15


class XLSXTaskLoader(FileLoader):
    suffixes = FORMATS["xlsx"].suffixes

    def read_tables(self, data: bytes, path: Path) -> Iterable[RowTable]:
        rows_by_sheet = {sheet: rows for sheet, rows in read_workbook(data, path).items() if rows}
        if not rows_by_sheet:
            return []
        # A sheet of notes can resemble a table, so the least certain test applies only if no sheet has a known column.
        header_tests = get_header_tests(self.options)
        headers = self._find_headers(rows_by_sheet, header_tests[:1]) or self._find_headers(rows_by_sheet, header_tests)
        if not headers:
            first_rows = [cells for rows in rows_by_sheet.values() for _, cells in rows[:3]]
            raise build_header_error(str(path), first_rows, self.input_field, INPUT_FIELD_HINT)
        for sheet in sorted(rows_by_sheet.keys() - headers.keys()):
            message = f"{path}: the sheet {sheet!r} has no input column, so it is skipped."
            warnings.warn(message, EvalSetWarning, stacklevel=1)
        return [
            self._build_table(f"{path}, sheet {sheet!r}", rows_by_sheet[sheet], headers[sheet]) for sheet in headers
        ]

    def _find_headers(self, rows_by_sheet: dict[str, list[CellRow]], tests: list[HeaderTest]) -> dict[str, CellRow]:
        return {
            sheet: header
            for sheet, rows in rows_by_sheet.items()
            if (header := find_header([rows[:MAX_HEADER_SEARCH_ROWS]], self.input_field, tests))
        }

    def _build_table(self, name: str, rows: list[CellRow], header: CellRow) -> RowTable:
        table_rows = dropwhile(lambda row: row is not header, rows)
        return decode_table(map_cells_to_columns(table_rows, f"{name}, row"), name, "row", self.options)


def read_workbook(data: bytes, path: Path) -> dict[str, list[CellRow]]:
    """Return the non-empty rows of every sheet, by its name. A hidden sheet has none."""
    try:
        _validate_archive(data, path)
        return dict(_read_sheets(data))
    except (zipfile.BadZipFile, zlib.error, NotImplementedError, EOFError, CalamineError) as error:
        raise InputError(
            f"{path} is not a valid workbook ({error}). Save it as .xlsx without a password, or as 'CSV UTF-8'."
        ) from error


def _read_sheets(data: bytes) -> Iterator[tuple[str, list[CellRow]]]:
    workbook = CalamineWorkbook.from_filelike(io.BytesIO(data))
    for sheet in workbook.sheets_metadata:
        is_readable = sheet.typ == SheetTypeEnum.WorkSheet and sheet.visible == SheetVisibleEnum.Visible
        yield sheet.name, _read_rows(workbook, sheet.name) if is_readable else []


def _read_rows(workbook: CalamineWorkbook, sheet_name: str) -> list[CellRow]:
    content = workbook.get_sheet_by_name(sheet_name, load_merged_cells=False)
    if content.start is None:
        return []
    rows = []
    for row_number, values in enumerate(content.to_python(), content.start[0] + 1):
        cells = [value if isinstance(value, str) else _format_cell(value) for value in values]
        if "".join(cells).strip():
            rows.append((row_number, cells))
    return rows


def _format_cell(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():  # a workbook stores every number as a float
        return str(int(Decimal(repr(value))))
    if isinstance(value, float):  # a spreadsheet program shows 0.1 + 0.2 as 0.3
        return f"{value:.{_EXCEL_PRECISION}g}"
    return value.isoformat() if isinstance(value, date | time) else str(value)


def _validate_archive(data: bytes, path: Path) -> None:
    """Raise `InputError` for a cell that the parser would misread, or a small file that would exhaust memory."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if sum(member.file_size for member in archive.infolist()) > _MAX_UNCOMPRESSED_BYTES:
            raise InputError(f"{path} is over the limit of 512 MiB when uncompressed. Split it into smaller files.")
        # Reading a member also verifies its declared size.
        for member in archive.infolist():
            with archive.open(member) as file:
                cell_count = _scan_cells(file, path)
            if cell_count > _MAX_SHEET_CELLS:
                raise InputError(
                    f"{path}: a sheet spans {cell_count:,} cells, and the limit is {_MAX_SHEET_CELLS:,}. "
                    "Delete the cells that are far below or to the right of the table."
                )


def _scan_cells(file: IO[bytes], path: Path) -> int:
    """Return the size of the rectangle from A1 that contains every cell, all of which the parser allocates."""
    max_column = 0
    max_row = 0
    while chunk := file.read(_CHUNK_BYTES):
        if match := _CELL_WITHOUT_VALUE.search(chunk):
            raise InputError(
                f"{path}, cell {match[1].decode()} of {Path(file.name).stem}: this is an error or a formula without "
                "a saved value. Correct or clear it, and save the workbook in a spreadsheet program."
            )
        references = _CELL_REFERENCE.findall(chunk)
        for letters in {letters for letters, _ in references}:
            column = sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(letters)))
            max_column = max(max_column, column)
        max_row = max(max_row, max((int(row) for _, row in references), default=0))
    return max_column * max_row
