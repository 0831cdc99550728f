"""The PostgreSQL backend, which several gateway replicas can share.

Nothing here outlives a transaction, neither a setting nor a prepared statement. A pooler such as PgBouncer can
therefore run each transaction on another server connection.
"""

from typing import Any

from sqlalchemy import URL, Connection, Engine, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError

from tracelens.support.errors import InputError, require_extra

# The idle timeout disconnects a replica that hangs while it holds the lock, so that the others can continue.
# Every write transaction runs this, so each is flushed to disk, whatever the server's default is.
ACQUIRE_WRITE_LOCK_SQL = (
    "SELECT set_config('idle_in_transaction_session_timeout', '10s', true), set_config('jit', 'off', true),"
    " CASE current_setting('synchronous_commit') WHEN 'off' THEN set_config('synchronous_commit', 'on', true) END,"
    " pg_advisory_xact_lock(8390876143526063470)"
)
# The URL's query overrides these. The timeouts detect an unreachable server within seconds.
_DEFAULT_CONNECTION_PARAMETERS = {
    "connect_timeout": "5",
    "tcp_user_timeout": "15000",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "application_name": "traceward",
    "client_encoding": "utf8",
}
# JIT compilation takes longer than any of the gateway's queries.
_DISABLE_JIT_SQL = "SET LOCAL jit = off"


def build_engine(database_url: str) -> Engine:
    url = _parse_url(database_url)
    with require_extra("postgres"):
        engine = create_engine(
            url,
            connect_args={"prepare_threshold": None},
            hide_parameters=True,
            pool_size=4,
            max_overflow=6,
            pool_pre_ping=True,
        )

    @event.listens_for(engine, "connect")
    def validate_encoding(driver_connection: Any, _pool_entry: object) -> None:
        encoding = driver_connection.info.parameter_status("server_encoding")
        if encoding not in ("UTF8", "SQL_ASCII"):
            raise InputError(
                f"Cannot use {format_location(url)}: its encoding is {encoding}. Create one with ENCODING 'UTF8'."
            )

    event.listen(engine, "begin", _configure_transaction)
    return engine


def format_location(url: URL) -> str:
    """Return a description of the database for messages, without the password."""
    return f"the database {url.database or url.username} at {url.host or 'localhost'}:{url.port or 5432}"


def _parse_url(database_url: str) -> URL:
    """Return `database_url` with the driver and default parameters. Errors omit it, because it has a password."""
    try:
        url = make_url(database_url)
    except ArgumentError, ValueError:
        url = None
    if url is None or url.get_backend_name() not in ("postgresql", "postgres"):
        raise InputError("The database URL must have the form postgresql://USER:PASSWORD@HOST:5432/NAME.")
    if "@" in (url.host or ""):  # part of the password was parsed as the host, which messages would print
        raise InputError("The database URL has more than one @. In a password, write it as %40.")
    return url.set(drivername="postgresql+psycopg", query=_DEFAULT_CONNECTION_PARAMETERS | dict(url.query))


def _configure_transaction(connection: Connection) -> None:
    from psycopg import IsolationLevel

    driver_connection = connection.connection.driver_connection
    assert driver_connection
    # A reader sees one snapshot, as in SQLite. A writer must see what was committed before it acquired the lock.
    is_writer = connection.get_execution_options().get("is_writer")
    driver_connection.isolation_level = IsolationLevel.READ_COMMITTED if is_writer else IsolationLevel.REPEATABLE_READ
    if not is_writer:  # a writer does this with its lock, which saves a round trip
        connection.exec_driver_sql(_DISABLE_JIT_SQL)
