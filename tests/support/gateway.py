"""A gateway in front of a `MockProvider`, in a thread of the test process or as a `tlane serve` process.

A test that uses one of these fixtures runs once on SQLite and once on PostgreSQL, unless it is marked
`@pytest.mark.database("sqlite", reason="...")` or `@pytest.mark.database("postgresql", reason="...")`.
"""

import asyncio
import http.client
import json
import logging
import re
import sqlite3
import subprocess
import threading
from compression import zstd
from concurrent.futures import Future
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from typing import NamedTuple

import psycopg
import pytest
import uvicorn
import yaml

from support.commands import build_command, run_in_process, run_subprocess
from support.isolation import merge_environment
from support.paths import FIXTURES_DIRECTORY
from tracelane.audit.signing_seed import SigningConfig
from tracelane.providers.config import GatewayConfig
from tracelane.providers.routing import Router
from tracelane.server.app import GatewayApp
from tracelane.server.services import start_services
from tracelane.store.database import Database

MASTER_KEY = "master-key-for-tests-0123456789"
PROVIDER_KEY = "provider-secret-0123456789"
SIGNING_SEED = "a-seed-for-tests-0123456789abcdefghij"
HELLO_MESSAGES = [{"role": "user", "content": "Hello"}]
DATABASE_BACKENDS = {"sqlite": "sqlite", "postgresql": pytest.param("postgresql", marks=pytest.mark.postgresql)}

_SERVE_COMMAND = build_command("tlane", "serve", "--port=0", "--otlp-port=0")
_TIMEOUT_SECONDS = 60
_STOP_TIMEOUT_SECONDS = 10


def restore_sqlite_store(data_directory, dump_name):
    """Create `data_directory` with the database that fixtures/formats/`dump_name` contains."""
    data_directory.mkdir()
    with closing(sqlite3.connect(data_directory / "tracelane.db")) as connection:
        connection.executescript((FIXTURES_DIRECTORY / "formats" / dump_name).read_text())


class GatewayResponse(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def trace_id(self):
        return self.headers["x-trace-id"]


class Gateway:
    """Access to a gateway's HTTP API, CLI, log and database. A subclass implements `start` and `stop`.

    `database_url` is None for SQLite. Requests use `self.key` unless they are passed a `key`.
    """

    def __init__(self, directory, provider, database_url=None):
        self.directory = directory
        self.data_directory = directory / ".tracelane"
        self.provider = provider
        self.database_url = database_url
        self.key = MASTER_KEY
        self.url = None
        self._log_path = directory / "log"

    def __enter__(self):
        return self

    def __exit__(self, *exception_info):
        self.stop()
        assert "Traceback" not in self.log

    @property
    def log(self):
        return self._log_path.read_text() if self._log_path.exists() else ""

    def build_deployment(self, path_prefix="", **fields):
        """Return the config of a deployment that the mock provider serves under `path_prefix`."""
        return {
            "provider": "openai",
            "model": "gpt-4o-mini",
            "api_base": f"{self.provider.url}{path_prefix}/v1",
            "api_key_env": "PROVIDER_KEY",
            **fields,
        }

    def _build_config(self, overrides):
        models = {
            "fast": self.build_deployment(),
            "claude": self.build_deployment(provider="anthropic", model="claude-sonnet-4-5"),
        }
        return {"models": models, "retries": 0} | overrides

    def open_request(self, method, path, body=None, key=None, headers=None):
        """Send a request, and return its connection without reading the response. A dict `body` is sent as JSON."""
        bearer_token = self.key if key is None else key
        default_headers = {"Authorization": f"Bearer {bearer_token}", "Content-Type": "application/json"}
        content = json.dumps(body) if isinstance(body, dict) else body
        connection = http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=_TIMEOUT_SECONDS)
        connection.request(method, path, content, default_headers | (headers or {}))
        return connection

    def request(self, method, path, body=None, key=None, headers=None):
        with closing(self.open_request(method, path, body, key, headers)) as connection:
            response = connection.getresponse()
            return GatewayResponse(response.status, response.headers, response.read())

    def send_chat(self, key=None, headers=None, **fields):
        body = {"model": "fast", "messages": HELLO_MESSAGES} | fields
        return self.request("POST", "/v1/chat/completions", body, key, headers)

    def create_key(self, **fields):
        """Create an API key, and return its secret."""
        body = {"name": "test", "scope": ["chat", "read", "ingest"]} | fields
        return self.request("POST", "/v1/keys", body).json["rawKey"]

    def get_tenant_id(self):
        return self.request("GET", "/v1/auth/whoami").json["tenant_id"]

    def list_traces(self, query="", key=None):
        return self.request("GET", f"/v1/traces?{query}", key=key).json["traces"]

    def get_spans(self, trace_id=None):
        """Return the spans of `trace_id`, or of the newest trace, with their attributes decoded."""
        trace_id = trace_id or self.list_traces()[0]["trace_id"]
        spans = self.request("GET", f"/v1/traces/{trace_id}/spans").json
        return [span | {"attributes": json.loads(span["attributes"])} for span in spans]

    def run_tlane(self, *arguments, expected_exit_code=0):
        """Run `tlane` in this process, with this gateway's URL and key in the environment."""
        __tracebackhide__ = True
        env = {"TRACELANE_GATEWAY_URL": self.url, "TRACELANE_TOKEN": self.key}
        return run_in_process("tlane", *arguments, env=env, expected_exit_code=expected_exit_code)

    def connect_database(self):
        """Return a context manager for a DB-API connection in autocommit mode."""
        if self.database_url:
            return psycopg.connect(self.database_url, autocommit=True)
        return closing(sqlite3.connect(self.data_directory / "tracelane.db", isolation_level=None))

    def execute_sql(self, statement):
        """Execute `statement`, and return its rows, if it has any."""
        with self.connect_database() as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else []

    def read_stored_bytes(self):
        """Return the content of the data directory on SQLite, and of every table on PostgreSQL."""
        if not self.database_url:
            return b"".join(path.read_bytes() for path in self.data_directory.iterdir())
        with self.connect_database() as connection:
            tables = connection.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'public'").fetchall()
            return str([connection.execute(f"SELECT * FROM {name}").fetchall() for (name,) in tables]).encode()

    def read_stored_text(self):
        """Return `read_stored_bytes`, followed by the shared content without compression."""
        contents = [zstd.decompress(data) for (data,) in self.execute_sql("SELECT data FROM span_contents")]
        return b"".join([self.read_stored_bytes(), *contents])


class GatewayProcess(Gateway):
    """A `tlane serve` process. `startup_output` is its stdout up to the line with its URL."""

    process = None

    def start(self, *arguments, master_key=MASTER_KEY, seed="", **config):
        (self.directory / "tracelane.yaml").write_text(yaml.safe_dump(self._build_config(config)))
        environment = merge_environment(self._build_variables(master_key, seed))
        command = [*_SERVE_COMMAND, *map(str, arguments)]
        with self._log_path.open("a") as log_file:
            self.process = subprocess.Popen(
                command, cwd=self.directory, env=environment, stdout=subprocess.PIPE, stderr=log_file, text=True
            )
        self.startup_output = ""
        while "Listening" not in self.startup_output:
            line = self.process.stdout.readline()
            assert line, self.log
            self.startup_output += line
        self.url = re.search(r"Listening on (\S+:\d+)", self.startup_output)[1]
        return self

    def run_failing_serve(self, *arguments, master_key=MASTER_KEY, seed=""):
        """Run another `tlane serve` process on this gateway's store, assert that it exits with 2, and return stderr."""
        command = [*_SERVE_COMMAND, *arguments]
        variables = self._build_variables(master_key, seed)
        return run_subprocess(command, cwd=self.directory, env=variables, expected_exit_code=2).stderr

    def stop(self):
        if not self.process:
            return
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_STOP_TIMEOUT_SECONDS)
        self.kill()

    def kill(self):
        """Send SIGKILL, and wait for the process to exit."""
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()

    def _build_variables(self, master_key, seed):
        return {
            "PROVIDER_KEY": PROVIDER_KEY,
            "TRACELANE_MASTER_KEY": master_key,
            "TRACELANE_SIGNING_SEED": seed,
            "TRACELANE_DATABASE_URL": self.database_url or "",
        }


class InProcessGateway(Gateway):
    """The real ASGI app, served on loopback from a thread. It reads provider keys from `os.environ`."""

    _thread = None

    def start(self, *, port=0, seed=None, rekor_url=None, **config):
        """Start the gateway, or raise the error that prevents it from starting."""
        app_context = self._open_app(self._build_config(config), seed, rekor_url)
        startup = Future()
        thread = threading.Thread(target=self._run_event_loop, args=(app_context, port, startup), daemon=True)
        thread.start()
        self.url = f"http://127.0.0.1:{startup.result(_TIMEOUT_SECONDS)}"
        self._thread = thread
        return self

    def stop(self):
        if not self._thread:
            return
        self._loop.call_soon_threadsafe(self._stop_requested.set)
        self._thread.join(_TIMEOUT_SECONDS)
        assert not self._thread.is_alive(), f"the gateway did not stop within {_TIMEOUT_SECONDS} s"
        self._thread = None

    def run_coroutine(self, coroutine):
        """Run `coroutine`, typically a method of `self.services`, on the gateway's event loop."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(_TIMEOUT_SECONDS)

    @asynccontextmanager
    async def _open_app(self, raw_config, seed, rekor_url):
        config = GatewayConfig.model_validate(raw_config)
        database = Database(self.data_directory, self.database_url)
        signing = SigningConfig(self.data_directory, seed, rekor_url=rekor_url)
        async with start_services(config, Router(config), database, MASTER_KEY, signing) as self.services:
            yield GatewayApp(self.services)

    def _run_event_loop(self, app_context, port, startup):
        log_handler = logging.FileHandler(self._log_path)
        log_handler.setLevel(logging.WARNING)
        # An SDK client that another test left open closes itself on whichever loop collects it. The gateway has none.
        log_handler.addFilter(lambda record: "coro=<AsyncClient.aclose()" not in record.getMessage())
        logging.root.addHandler(log_handler)
        try:
            asyncio.run(self._serve(app_context, port, startup), loop_factory=lambda: _EventLoop(log_handler.stream))
        except Exception as error:
            if startup.done():
                logging.exception("The gateway's thread failed")
            else:
                startup.set_exception(error)
        finally:
            logging.root.removeHandler(log_handler)
            log_handler.close()

    async def _serve(self, app_context, port, startup):
        """Run uvicorn without `Server.serve`, whose polling would add 0.2 s to each test."""
        self._loop = asyncio.get_running_loop()
        self._stop_requested = asyncio.Event()
        async with app_context as app:
            config = uvicorn.Config(
                app, port=port, interface="asgi3", lifespan="off", ws="none", log_config=None, access_log=False
            )
            config.load()
            server = uvicorn.Server(config)
            server.lifespan = config.lifespan_class(config)
            await server.startup()
            [listener] = server.servers
            startup.set_result(listener.sockets[0].getsockname()[1])
            await self._stop_requested.wait()
            listener.close()
            listener.abort_clients()
            await asyncio.gather(*server.server_state.tasks)


class _EventLoop(asyncio.SelectorEventLoop):
    """Sends the stderr of eval workers to the gateway's log, as a `tlane serve` process does by inheritance."""

    def __init__(self, log_file):
        super().__init__()
        self._log_file = log_file

    async def subprocess_exec(self, *arguments, **options):
        return await super().subprocess_exec(*arguments, **options | {"stderr": self._log_file})


def pytest_configure(config):
    config.addinivalue_line("markers", "database(name, reason): runs only on 'sqlite' or only on 'postgresql'")


def pytest_generate_tests(metafunc):
    if "database_backend" not in metafunc.fixturenames:
        return
    marker = metafunc.definition.get_closest_marker("database")
    if marker:
        assert marker.kwargs.get("reason"), "the `database` marker requires a `reason`"
    backends = marker.args if marker else DATABASE_BACKENDS
    metafunc.parametrize("database_backend", [DATABASE_BACKENDS[backend] for backend in backends])


@pytest.fixture(scope="session")
def template_database_url(postgresql, tmp_path_factory):
    """A PostgreSQL database with the current schema and no data."""
    url = postgresql.create_database()
    Database(tmp_path_factory.mktemp("template"), url).engine.dispose()
    return url


@contextmanager
def create_database(request, backend):
    """Yield the URL of a temporary PostgreSQL database, or None if `backend` is "sqlite"."""
    if backend == "sqlite":
        yield None
        return
    server = request.getfixturevalue("postgresql")
    url = server.create_database(request.getfixturevalue("template_database_url"))
    try:
        yield url
    finally:
        server.drop_database(url)


@pytest.fixture
def database_url(request, database_backend):
    with create_database(request, database_backend) as url:
        yield url


@pytest.fixture
def stopped_gateway(tmp_path, provider, database_url, monkeypatch):
    monkeypatch.setenv("PROVIDER_KEY", PROVIDER_KEY)
    with InProcessGateway(tmp_path, provider, database_url) as gateway:
        yield gateway


@pytest.fixture
def gateway(stopped_gateway):
    return stopped_gateway.start()


@pytest.fixture
def stopped_gateway_process(tmp_path, provider, database_url):
    with GatewayProcess(tmp_path, provider, database_url) as gateway:
        yield gateway


@pytest.fixture
def gateway_process(stopped_gateway_process):
    return stopped_gateway_process.start()
