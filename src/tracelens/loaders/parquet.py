"""The loader for Parquet files, which needs the `parquet` extra."""

from collections.abc import Iterable
from datetime import date, time
from pathlib import Path
from typing import Any

from tracelens.loaders.base import FileLoader
from tracelens.loaders.formats import FORMATS
from tracelens.loaders.json_tasks import reject_non_finite_numbers
from tracelens.loaders.row_parser import RowTable
from tracelens.loaders.rows import parse_json_cell
from tracelens.support.errors import InputError, require_extra
from tracelens.support.files import MAX_FILE_BYTES

with require_extra("parquet"):
    import pyarrow
    import pyarrow.parquet

_MAX_VALUES = 20_000_000
_BATCH_ROW_COUNT = 256
# A column has one type, so these fields, whose items vary, are often stored as JSON text.
_STRUCTURED_COLUMNS = ("assertions", "turns", "user", "metadata", "expectation", "tags", "tools")
_PANDAS_INDEX_PREFIX = "__index_level_"


class ParquetTaskLoader(FileLoader):
    suffixes = FORMATS["parquet"].suffixes

    def read_tables(self, data: bytes, path: Path) -> Iterable[RowTable]:
        try:
            rows = _read_rows(pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data)), path)
        except (pyarrow.ArrowException, OSError) as error:
            raise InputError(f"{path} is not a valid Parquet file: {error}") from error
        table = RowTable(str(path), rows, lambda index: f"{path}, row {index + 1}")
        reject_non_finite_numbers(table)
        return [table]


def _read_rows(file: Any, path: Path) -> list[dict[str, Any]]:
    size_error = InputError(f"{path} is over the limit of 1 GiB or {_MAX_VALUES:,} values when decoded. Split it.")
    row_groups = [file.metadata.row_group(index) for index in range(file.metadata.num_row_groups)]
    value_count = sum(group.column(index).num_values for group in row_groups for index in range(group.num_columns))
    if value_count > _MAX_VALUES or sum(group.total_byte_size for group in row_groups) > MAX_FILE_BYTES:
        raise size_error
    columns = [name for name in file.schema_arrow.names if not name.startswith(_PANDAS_INDEX_PREFIX)]
    rows = []
    byte_count = 0
    # Dictionary encoding can expand far beyond the declared size, so that is measured in small batches.
    for batch in file.iter_batches(_BATCH_ROW_COUNT, columns=columns, use_threads=False):
        byte_count += batch.nbytes
        if byte_count > MAX_FILE_BYTES:
            raise size_error
        for values in batch.to_pylist(maps_as_pydicts="strict"):
            try:
                rows.append(_convert_row(values))
            except UnicodeDecodeError:
                raise InputError(f"{path}, row {len(rows) + 1}: a column has binary data. Remove it.") from None
    return rows


def _convert_row(values: dict[str, Any]) -> dict[str, Any]:
    row: dict[str, Any] = _convert_value(values)
    for column in _STRUCTURED_COLUMNS:
        if isinstance(row.get(column), str):
            row[column] = parse_json_cell(row[column])
    return row


def _convert_value(value: Any) -> Any:
    """Convert `value` to JSON values. A null field is omitted, since a schema gives every row every field."""
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, dict):
        return {str(key): _convert_value(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_convert_value(item) for item in value]
    if isinstance(value, bytes):
        return value.decode()
    return value.isoformat() if isinstance(value, date | time) else str(value)
