"""Runs a server process on loopback, sends requests to it, and reads its resource usage. Requires Linux."""

import contextlib
import json
import os
import signal
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, NamedTuple, Self

import installs

HOST = "127.0.0.1"
TIMEOUT_SECONDS = 180


class BenchmarkError(Exception):
    """A server failed or returned an incorrect result, so the measurement is invalid."""


class Latency(NamedTuple):
    median_ms: float
    max_ms: float

    @classmethod
    def from_seconds(cls, samples: list[float]) -> Self:
        return cls(statistics.median(samples) * 1000, max(samples) * 1000)


@dataclass
class Server:
    pid: int
    port: int
    headers: dict[str, str] = field(default_factory=dict)
    """Sent with every request."""

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"

    def connect(self) -> contextlib.closing[HTTPConnection]:
        return contextlib.closing(HTTPConnection(HOST, self.port, timeout=TIMEOUT_SECONDS))

    def send_request(
        self,
        connection: HTTPConnection,
        path: str,
        body: bytes | None = None,
        content_type: str = "application/json",
        expected_statuses: tuple[int, ...] = (200,),
        method: str | None = None,
    ) -> bytes:
        """Return the response body. `method` defaults to POST if there is a `body`, and otherwise to GET."""
        if method is None:
            method = "POST" if body else "GET"
        connection.request(method, path, body, self.headers | {"Content-Type": content_type})
        response = connection.getresponse()
        response_body = response.read()
        if response.status not in expected_statuses:
            raise BenchmarkError(
                f"{method} {path} returned status {response.status}, expected one of {expected_statuses}: "
                f"{response_body[:300]!r}"
            )
        return response_body

    def call_api(self, path: str, body: object = None, method: str | None = None) -> Any:
        """Send one request on a new connection. Return the decoded response, or its bytes if it is not JSON."""
        if body is not None and not isinstance(body, bytes):
            body = json.dumps(body).encode()
        with self.connect() as connection:
            response_body = self.send_request(
                connection, path, body, expected_statuses=(200, 201, 202, 204), method=method
            )
        try:
            return json.loads(response_body)
        except ValueError:
            return response_body

    def read_rss_megabytes(self) -> float:
        """Return the resident memory of the server and its descendants."""
        page_count = 0
        for pid in _walk_process_tree(self.pid):
            page_count += int(Path(f"/proc/{pid}/statm").read_text().split()[1])
        return page_count * os.sysconf("SC_PAGE_SIZE") / 1e6

    def read_cpu_seconds(self) -> float:
        """Return the CPU time of the server and its descendants."""
        # /proc has a resolution of 10 ms, which is the CPU time of about ten streams.
        return sum(time.clock_gettime(_get_cpu_clock_id(pid)) for pid in _walk_process_tree(self.pid))


def find_free_port() -> int:
    with socket.create_server((HOST, 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def create_temp_directory() -> Iterator[Path]:
    """Yield a directory inside the checkout, because the system's may be a tmpfs, where fsync has no cost."""
    installs.INSTALL_DIRECTORY.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=installs.INSTALL_DIRECTORY) as directory:
        yield Path(directory)


@contextlib.contextmanager
def run_server(
    command: list[object],
    port: int,
    health_path: str,
    *,
    env: dict[str, str] | None = None,
    files: dict[str, str] | None = None,
) -> Iterator[Server]:
    """Run `command` in a temporary directory that contains `files`, and yield once `health_path` returns 200."""
    with create_temp_directory() as directory:
        for file_name, content in (files or {}).items():
            (directory / file_name).write_text(content)
        # Only PATH is inherited, so that no server sees real provider keys or a proxy setting.
        base_env = {"PATH": os.environ["PATH"], "HOME": str(directory), "DO_NOT_TRACK": "1"}
        log_path = directory / "server.log"
        with log_path.open("wb") as log_file:
            process = subprocess.Popen(
                [str(argument) for argument in command],
                cwd=directory,
                env=base_env | (env or {}),
                stdout=log_file,
                stderr=log_file,
                process_group=0,
            )
        try:
            server = Server(process.pid, port)
            _wait_until_healthy(process, server, health_path)
            yield server
        except Exception as error:
            if log_text := log_path.read_text(errors="replace"):
                error.add_note(f"The log of {command[0]} ends with:\n{log_text[-2000:]}")
            raise
        finally:
            # The server's data is discarded, so a graceful shutdown is unnecessary.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _wait_until_healthy(process: subprocess.Popen[bytes], server: Server, health_path: str) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        if process.poll() is not None:
            raise BenchmarkError(f"the server exited with code {process.returncode} during startup")
        with contextlib.suppress(ConnectionError), server.connect() as connection:
            server.send_request(connection, health_path)
            return
        time.sleep(0.1)
    raise BenchmarkError(f"the server did not respond to {health_path} within {TIMEOUT_SECONDS} s")


def _get_cpu_clock_id(pid: int) -> int:
    """Return the id that clock_getcpuclockid(3) returns on Linux."""
    return ~pid << 3 | 2


def _walk_process_tree(pid: int) -> Iterator[int]:
    yield pid
    for children_path in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # The thread may have exited.
            for child_pid in children_path.read_text().split():
                yield from _walk_process_tree(int(child_pid))
