"""Opening and migrating the store: SQLite in the data directory, or a PostgreSQL database that replicas share."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Concatenate

from sqlalchemy import Column, Connection, MetaData, String, Table, event, insert, inspect, select
from sqlalchemy.exc import DatabaseError, OperationalError

from tracelane.errors import GatewayError
from tracelane.store import postgresql, schema, sqlite
from tracelane.store.sqlite_scrub import FileScrubber
from tracelens.support.errors import InputError

_logger = logging.getLogger("tracelane")
_alembic_version = Table("alembic_version", MetaData(), Column("version_num", String(32), primary_key=True))


class Database:
    """The store at the current schema revision: PostgreSQL at `url`, or SQLite in `data_directory` if `url` is None.

    Reads go through `read`, and writes through `StoreWriter`.
    """

    def __init__(self, data_directory: Path, url: str | None = None) -> None:
        self.is_shared = url is not None
        self.scrubber: FileScrubber | None = None
        if url:
            self.engine = postgresql.build_engine(url)
            self.location = postgresql.format_location(self.engine.url)
        else:
            self.engine = sqlite.build_engine(data_directory)
            self.location = str(self.engine.url.database)
            self.scrubber = scrubber = FileScrubber(Path(self.location))
            event.listen(self.engine, "engine_disposed", lambda _: scrubber.close())
        try:
            with self.open_write_connection() as connection, connection.begin():
                acquire_write_lock(connection)
                upgrade_schema(connection, self.location)
        except DatabaseError as error:
            raise InputError(f"Cannot open {self.location}: {describe_error(error)}.") from error
        if not url:
            sqlite.vacuum_if_pending(self.engine)

    def open_write_connection(self) -> Connection:
        return self.engine.connect().execution_options(is_writer=True)

    async def read[**Params, Result](
        self, query: Callable[Concatenate[Connection, Params], Result], *args: Params.args, **kwargs: Params.kwargs
    ) -> Result:
        """Return `query(connection, *args, **kwargs)`, run in one read transaction on a worker thread."""

        def run_query() -> Result:
            with self.engine.connect() as connection:
                return query(connection, *args, **kwargs)

        try:
            return await asyncio.to_thread(run_query)
        except OperationalError as error:
            _logger.error("A read from the store failed: %s", describe_error(error))
            raise build_unavailable_error() from error


def acquire_write_lock(connection: Connection) -> None:
    """Acquire the store-wide write lock until the transaction ends. On SQLite, BEGIN IMMEDIATE already holds it."""
    if connection.dialect.name == "postgresql":
        connection.exec_driver_sql(postgresql.ACQUIRE_WRITE_LOCK_SQL)


def build_unavailable_error() -> GatewayError:
    return GatewayError("audit_unavailable", "The gateway cannot use its store. Try again shortly.", retry_after=1)


def describe_error(error: Exception) -> str:
    """Return the first line of the driver's message. PostgreSQL's later lines quote row data."""
    driver_error = getattr(error, "orig", error)
    return str(driver_error).partition("\n")[0].rstrip(".")


def upgrade_schema(connection: Connection, location: str) -> None:
    """Create the schema in an empty database, or migrate an older one. `location` names it in error messages."""
    if connection.dialect.name == "postgresql":
        schema.enable_postgresql_partial_indexes()
    if not inspect(connection).has_table(_alembic_version.name):
        schema.metadata.create_all(connection, checkfirst=False)
        _alembic_version.create(connection)
        connection.execute(insert(_alembic_version).values(version_num=schema.REVISION))
    elif connection.scalar(select(_alembic_version.c.version_num)) != schema.REVISION:
        _run_migrations(connection, location)


def _run_migrations(connection: Connection, location: str) -> None:
    # Alembic takes 11 MB, so only a migration imports it.
    from alembic import command
    from alembic.config import Config
    from alembic.util import CommandError

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", "tracelane.store:migrations")
    try:
        command.upgrade(config, schema.REVISION)
    except CommandError as error:
        raise InputError(f"{location} was written by a newer Traceward. Upgrade to open it.") from error
