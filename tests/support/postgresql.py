"""A temporary PostgreSQL server on loopback, for the tests and the benchmarks.

With the pytest option `--pgbouncer`, every test reaches it through PgBouncer in transaction mode.
"""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

import psycopg
import pytest

DATABASE_PASSWORD = "database-password-0123"
# PostgreSQL does not run as root.
_SYSTEM_USER = "nobody" if os.geteuid() == 0 else None
_PGBOUNCER_CONFIG = """
[databases]
* = host=127.0.0.1 port={server_port}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = plain
auth_file = users.txt
pool_mode = transaction
; Each transaction gets another server connection, without the state that an earlier one left.
server_round_robin = 1
server_reset_query_always = 1
server_login_retry = 0.1
query_wait_timeout = 5
log_connections = 0
log_disconnections = 0
logfile = log
"""


def find_pgbouncer() -> str | None:
    return shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")


def find_bin_directory() -> Path | None:
    """Return the directory of `initdb` and `pg_ctl`, or None if PostgreSQL is not installed."""
    initdb_path = max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None) or shutil.which("initdb")
    return Path(initdb_path).resolve().parent if initdb_path else None


class PostgreSQLServer:
    def __init__(self, bin_directory: Path, directory: Path, fsync: bool) -> None:
        self._bin_directory = bin_directory
        self._directory = directory
        self._fsync = fsync
        self._database_numbers = count()
        self.port = _find_free_port()
        self.client_port = self.port
        """The port in the URLs that `create_database` returns."""
        (directory / "password").write_text(DATABASE_PASSWORD)
        self._run_program(
            "initdb", "--username=owner", "--pwfile=password", "--auth=password", "--encoding=UTF8", "--no-sync"
        )

    @property
    def pid(self) -> int:
        return int((self._directory / "data/postmaster.pid").read_text().partition("\n")[0])

    def start(self) -> None:
        options = f"-p {self.port} -c listen_addresses=127.0.0.1 -c unix_socket_directories='' -c fsync={self._fsync}"
        self._run_program("pg_ctl", "start", "--log=log", f"--options={options}")

    def crash(self) -> None:
        """Stop without a checkpoint, so that the next start recovers from the write-ahead log."""
        self._run_program("pg_ctl", "stop", "--mode=immediate")

    def create_database(self, template_url: str | None = None) -> str:
        """Create an empty database, or a copy of the one at `template_url`, and return its URL."""
        name = f"store_{next(self._database_numbers)}"
        template_name = _get_database_name(template_url) if template_url else "template1"
        self.close_pooled_connections(template_name)  # a template must have no connections
        self._execute_sql(f"CREATE DATABASE {name} TEMPLATE {template_name}")
        return _build_url(self.client_port, name)

    def close_pooled_connections(self, database_name: str) -> None:
        """With `--pgbouncer`, end the server connections, which outlive their clients and retain old defaults."""
        if self.client_port != self.port:
            backends = f"pg_stat_activity WHERE datname = '{database_name}'"
            self._execute_sql(f"SELECT pg_terminate_backend(pid) FROM {backends}")

    def connect_directly(self, name_or_url: str) -> psycopg.Connection:
        """Return a session of its own in autocommit mode, even with `--pgbouncer`."""
        return psycopg.connect(_build_url(self.port, _get_database_name(name_or_url)), autocommit=True)

    def drop_database(self, url: str) -> None:
        self._execute_sql(f"DROP DATABASE {_get_database_name(url)} WITH (FORCE)")

    def _execute_sql(self, statement: str) -> None:
        with self.connect_directly("postgres") as connection:
            connection.execute(statement)

    def _run_program(self, program: str, *arguments: str) -> None:
        command = [self._bin_directory / program, *arguments, "--pgdata=data"]
        subprocess.run(command, cwd=self._directory, user=_SYSTEM_USER, check=True, stdout=subprocess.DEVNULL)


def _find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _build_url(port: int, database_name: str) -> str:
    return f"postgresql://owner:{DATABASE_PASSWORD}@127.0.0.1:{port}/{database_name}"


def _get_database_name(url: str) -> str:
    return url.rpartition("/")[2]


@contextmanager
def run_postgresql(bin_directory: Path, *, fsync: bool = True) -> Iterator[PostgreSQLServer]:
    """Run a server in a temporary directory. Without `fsync`, its data survives `crash` but not a power failure."""
    with tempfile.TemporaryDirectory() as directory:
        if _SYSTEM_USER:
            shutil.chown(directory, _SYSTEM_USER)
        server = PostgreSQLServer(bin_directory, Path(directory), fsync)
        server.start()
        try:
            yield server
        finally:
            server.crash()


@contextmanager
def run_pgbouncer(program: str, server_port: int) -> Iterator[int]:
    """Run PgBouncer in transaction mode in front of `server_port`, and yield its port."""
    port = _find_free_port()
    with tempfile.TemporaryDirectory() as directory:
        if _SYSTEM_USER:
            shutil.chown(directory, _SYSTEM_USER)
        Path(directory, "users.txt").write_text(f'"owner" "{DATABASE_PASSWORD}"\n')
        Path(directory, "pgbouncer.ini").write_text(_PGBOUNCER_CONFIG.format(port=port, server_port=server_port))
        with subprocess.Popen([program, "--quiet", "pgbouncer.ini"], cwd=directory, user=_SYSTEM_USER) as process:
            try:
                _wait_until_listening(process, port)
                yield port
            finally:
                process.kill()


def _wait_until_listening(process: subprocess.Popen, port: int) -> None:
    while process.poll() is None:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.01)
    raise RuntimeError(f"{process.args[0]} exited with code {process.returncode} before it listened on port {port}")


def pytest_addoption(parser):
    parser.addoption("--pgbouncer", action="store_true", help="reach PostgreSQL through PgBouncer in transaction mode")


@pytest.fixture(scope="session")
def postgresql(request) -> Iterator[PostgreSQLServer]:
    bin_directory = find_bin_directory()
    if not bin_directory:
        pytest.skip("needs PostgreSQL")
    with run_postgresql(bin_directory, fsync=False) as server, ExitStack() as stack:
        if request.config.getoption("pgbouncer"):
            program = find_pgbouncer() or pytest.fail("--pgbouncer needs the program pgbouncer")
            server.client_port = stack.enter_context(run_pgbouncer(program, server.port))
        yield server
