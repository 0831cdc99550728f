"""The SQLite backend, for a single gateway, and its data directory."""

import os
import sqlite3
from contextlib import AbstractContextManager, closing
from pathlib import Path

from sqlalchemy import URL, Connection, Engine, create_engine, event

from tracelens.support.errors import InputError
from tracelens.support.files import lock_file

DATABASE_FILE_NAME = "tracelane.db"
MOVED_DATABASE_FILE_NAME = "tracelane.db.moved"
VACUUM_SETTING = "vacuum_pending"

_PRAGMAS = (
    "journal_mode = WAL",
    "synchronous = FULL",
    # A checkpoint delays one commit. At this interval, fewer than 1% of calls see one.
    "wal_autocheckpoint = 10000",
    "journal_size_limit = 67108864",
    "cache_size = -4000",
    "secure_delete = ON",
)
_ALLOWED_FILE_PREFIXES = (
    ".gitignore",
    "lost+found",
    "signing-seed",
    ".signing-seed",
    DATABASE_FILE_NAME,
    f".{DATABASE_FILE_NAME}.lock",
)


def prepare_data_directory(directory: Path) -> None:
    """Create `directory` with mode 0700 and a .gitignore. Raise `InputError` if it has unrelated files and no store."""
    directory.mkdir(parents=True, exist_ok=True)
    if not (directory / DATABASE_FILE_NAME).exists() and _has_unrelated_files(directory):
        raise InputError(
            f"{directory} contains other files, and a data directory is made inaccessible to other users. "
            "Choose a new or empty directory."
        )
    directory.chmod(0o700)
    gitignore_path = directory / ".gitignore"
    if not gitignore_path.exists():
        gitignore_path.write_text("*\n")


def lock_data_directory(directory: Path) -> AbstractContextManager[None]:
    """Return an exclusive, non-blocking lock on the store in `directory`.

    The lock file is in `directory`, so that it also excludes a container or service with a private /tmp.
    """
    if not (directory / MOVED_DATABASE_FILE_NAME).exists():
        prepare_data_directory(directory)
    return lock_file(directory / DATABASE_FILE_NAME, timeout_seconds=0, in_same_directory=True)


def build_engine(directory: Path) -> Engine:
    """Return an engine for the database file in `directory`, creating both if they do not exist."""
    path = directory / DATABASE_FILE_NAME
    if (directory / MOVED_DATABASE_FILE_NAME).exists() and not path.exists():
        raise InputError(f"The store in {directory} has moved to PostgreSQL. Set TRACELANE_DATABASE_URL.")
    prepare_data_directory(directory)
    os.close(os.open(path, os.O_CREAT, 0o600))  # SQLite gives its WAL and shared-memory files the same mode
    # Bound parameters contain users' messages, which must not reach error messages or logs.
    engine = create_engine(URL.create("sqlite", database=str(path)), hide_parameters=True, max_overflow=32)
    event.listen(engine, "connect", _configure_connection)
    event.listen(engine, "begin", _begin_transaction)
    return engine


def vacuum_if_pending(engine: Engine) -> None:
    """Rebuild the file without its free pages, if a migration has asked for that and it has not yet succeeded."""
    with closing(engine.raw_connection()) as connection:
        cursor = connection.cursor()
        cursor.execute("SELECT 1 FROM settings WHERE name = ?", (VACUUM_SETTING,))
        if not cursor.fetchall():
            return
        cursor.execute("PRAGMA secure_delete = ON")
        try:
            cursor.execute("VACUUM")
            cursor.execute("DELETE FROM settings WHERE name = ?", (VACUUM_SETTING,))
            cursor.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        except sqlite3.OperationalError as error:
            raise InputError(
                f"Cannot compact {engine.url.database} after its migration: {error}. No data is lost. "
                "It needs as much free space as the file takes, both beside it and in $SQLITE_TMPDIR or /var/tmp."
            ) from error
        finally:
            cursor.close()


def _has_unrelated_files(directory: Path) -> bool:
    return any(not path.name.startswith(_ALLOWED_FILE_PREFIXES) for path in directory.iterdir())


def _configure_connection(driver_connection: sqlite3.Connection, _pool_entry: object) -> None:
    driver_connection.isolation_level = None
    for pragma in _PRAGMAS:
        driver_connection.execute(f"PRAGMA {pragma}")


def _begin_transaction(connection: Connection) -> None:
    # A writer reads the head of a hash chain before it appends, so it must acquire the write lock first.
    is_writer = connection.get_execution_options().get("is_writer")
    connection.exec_driver_sql("BEGIN IMMEDIATE" if is_writer else "BEGIN")
