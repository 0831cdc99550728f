"""Atomic transfer of a SQLite store to PostgreSQL, for `tlane move-store`."""

from collections.abc import Sequence
from pathlib import Path

from sqlalchemy import Connection, Table, func, select
from sqlalchemy.exc import DatabaseError

from tracelane.store.bulk import insert_many, reset_id_sequence
from tracelane.store.database import Database, acquire_write_lock, describe_error
from tracelane.store.schema import api_keys, metadata, text_index_segments
from tracelane.store.sqlite import DATABASE_FILE_NAME, MOVED_DATABASE_FILE_NAME, lock_data_directory
from tracelens.support.errors import InputError

_MAX_BATCH_ROWS = 2000
_MAX_BATCH_CHARACTERS = 2**24


def transfer_store(data_directory: Path, url: str) -> tuple[dict[str, int], Path]:
    """Copy the store in `data_directory` to the empty database at `url`, then rename the SQLite file.

    Return the row count of each table, and the file's new path.
    """
    database_path = data_directory / DATABASE_FILE_NAME
    moved_path = data_directory / MOVED_DATABASE_FILE_NAME
    if moved_path.exists():
        raise InputError(f"{data_directory} has been moved before.")
    if not database_path.is_file():
        raise InputError(f"{data_directory} has no store. See --data-dir.")
    with lock_data_directory(data_directory):
        source = Database(data_directory)
        target = Database(data_directory, url)
        try:
            row_counts = _copy_database(source, target)
        except DatabaseError as error:
            raise InputError(f"Nothing was moved: {describe_error(error)}.") from error
        source.engine.dispose()
        # A gateway started on the old file would fork the hash chain under the same signing key.
        _rename_database_files(database_path, moved_path)
    return row_counts, moved_path


def _copy_database(source: Database, target: Database) -> dict[str, int]:
    with (
        source.engine.connect() as source_connection,
        target.open_write_connection() as target_connection,
        target_connection.begin(),
    ):
        acquire_write_lock(target_connection)
        target_connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
        if _has_rows(target_connection):
            raise InputError(f"A gateway has used {target.location}, so nothing was moved. Specify an empty database.")
        row_counts = {
            name: _copy_table(source_connection, target_connection, table) for name, table in metadata.tables.items()
        }
        target_connection.exec_driver_sql(f"ANALYZE {', '.join(metadata.tables)}")
    return row_counts


def _has_rows(connection: Connection) -> bool:
    return any(connection.scalar(select(func.count()).select_from(table)) for table in metadata.tables.values())


def _copy_table(source_connection: Connection, target_connection: Connection, table: Table) -> int:
    batch: list[Sequence[object]] = []
    batch_characters = 0
    row_count = 0
    for row in source_connection.execute(select(table)):
        # SQLite may store a NUL in a key's name, which PostgreSQL rejects.
        batch.append(_remove_nul_characters(row) if table is api_keys else row)
        batch_characters += sum(len(value) for value in row if isinstance(value, str | bytes))
        row_count += 1
        if len(batch) == _MAX_BATCH_ROWS or batch_characters > _MAX_BATCH_CHARACTERS:
            insert_many(target_connection, table, batch)
            batch = []
            batch_characters = 0
    insert_many(target_connection, table, batch)
    # The newest rows may have been deleted. A new row with one of their ids would be taken for an indexed one.
    last_indexed_id = select(func.max(text_index_segments.c.last_id)).filter_by(source=table.name)
    reset_id_sequence(target_connection, table, source_connection.scalar(last_indexed_id) or 0)
    return row_count


def _remove_nul_characters(row: Sequence[object]) -> list[object]:
    return [value.replace("\0", "") if isinstance(value, str) else value for value in row]


def _rename_database_files(database_path: Path, new_path: Path) -> None:
    for suffix in ("-wal", "-shm", ""):
        path = database_path.with_name(database_path.name + suffix)
        if path.exists():
            path.rename(new_path.with_name(new_path.name + suffix))
