"""Multi-row INSERT statements for the hot write path."""

import itertools
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import msgspec
from sqlalchemy import Connection, CursorResult, LargeBinary, Row, Table, func, select

_STATEMENT_BATCH_SIZE = 512


def split_into_batches[Item](items: Sequence[Item]) -> Iterator[Sequence[Item]]:
    """Split `items` into batches that each fit in one statement."""
    return itertools.batched(items, _STATEMENT_BATCH_SIZE, strict=False)


def insert_many(
    connection: Connection, table: Table, rows: Sequence[Sequence[object]], sql_suffix: str = ""
) -> Sequence[Row[Any]]:
    """Insert `rows`, whose values are in column order, and return the rows of any RETURNING clause in `sql_suffix`.

    The rows may omit a generated `id`. This avoids `executemany`, which releases and reacquires the GIL for every row.
    """
    if not rows:
        return ()
    if connection.dialect.name == "postgresql":
        return _insert_as_json(connection, table, rows, sql_suffix)
    returned_rows: list[Row[Any]] = []
    for batch in split_into_batches(rows):
        statement = _build_insert_sql(table, len(rows[0]), len(batch), sql_suffix)
        result = connection.exec_driver_sql(statement, tuple(itertools.chain(*batch)))
        returned_rows += _fetch_returned_rows(result)
    return returned_rows


def reset_id_sequence(connection: Connection, table: Table, last_used_id: int = 0) -> None:
    """Make the generated ids of `table` continue after those that were inserted explicitly, and `last_used_id`."""
    if connection.dialect.name == "postgresql" and table.autoincrement_column is not None:
        sequence = func.pg_get_serial_sequence(table.name, table.autoincrement_column.name)
        last_id = func.greatest(func.max(table.autoincrement_column), last_used_id or None)
        connection.execute(select(func.setval(sequence, last_id)))


@lru_cache
def build_increment_clause(table: Table) -> str:
    """Return an ON CONFLICT clause that adds each non-key value to the stored row with the same primary key."""
    key_columns = ",".join(table.primary_key.columns.keys())
    amount_columns = [column.name for column in table.columns if not column.primary_key]
    assignments = ",".join(f"{name} = {table.name}.{name} + excluded.{name}" for name in amount_columns)
    return f"ON CONFLICT ({key_columns}) DO UPDATE SET {assignments}"


def _insert_as_json(
    connection: Connection, table: Table, rows: Sequence[Sequence[object]], sql_suffix: str
) -> Sequence[Row[Any]]:
    """Send `rows` as one JSON parameter, because psycopg would parse thousands of placeholders in Python."""
    column_names = table.columns.keys()[-len(rows[0]) :]
    records = [dict(zip(column_names, row, strict=True)) for row in rows]
    for name in _list_binary_columns(table):
        for record in records:
            if isinstance(value := record[name], bytes):
                record[name] = rf"\x{value.hex()}"
    column_list = ",".join(column_names)
    source = f"SELECT {column_list} FROM json_populate_recordset(NULL::{table.name}, %s::json)"
    statement = f"INSERT INTO {table.name} ({column_list}) {source} {sql_suffix}"
    result = connection.exec_driver_sql(statement, (msgspec.json.encode(records).decode(),))
    return _fetch_returned_rows(result)


@lru_cache
def _list_binary_columns(table: Table) -> list[str]:
    return [column.name for column in table.columns if isinstance(column.type, LargeBinary)]


def _fetch_returned_rows(result: CursorResult[Any]) -> Sequence[Row[Any]]:
    return result.all() if result.returns_rows else ()


@lru_cache(maxsize=256)
def _build_insert_sql(table: Table, column_count: int, row_count: int, sql_suffix: str) -> str:
    column_names = ",".join(table.columns.keys()[-column_count:])
    row_placeholders = ",".join("?" * column_count)
    values = ",".join([f"({row_placeholders})"] * row_count)
    return f"INSERT INTO {table.name} ({column_names}) VALUES {values} {sql_suffix}"
