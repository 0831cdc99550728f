"""Connects to a running Ray cluster, and determines the files and variables that its workers receive.

No cluster is ever started: even with usage statistics disabled, a new head node queries the cloud's metadata service
and reports to Ray's vendor. Ray is imported only inside `connect_to_cluster`.
"""

import asyncio
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

from tracelens.execution.config import RunnerConfig
from tracelens.support.errors import InputError, ReportedError
from tracelens.support.formatting import format_list
from tracelens.support.threads import run_in_thread

_CONNECT_TIMEOUT_SECONDS = 10
_HEAD_POLL_INTERVAL_SECONDS = 1.0
_HEAD_PROBE_TIMEOUT_SECONDS = 2.0
_RECONNECT_TIMEOUT_VARIABLE = "RAY_gcs_rpc_server_reconnect_timeout_s"
_DEFAULT_RECONNECT_TIMEOUT_SECONDS = 60
_ADDRESS_HINT = (
    "Set --ray-address or RAY_ADDRESS to the HOST:PORT of a running cluster's head node. "
    "On one machine, --executor process needs no cluster."
)


class HeadLostError(ReportedError):
    """The cluster's head node stopped accepting connections during a run."""


def disable_ray_external_requests(config: RunnerConfig) -> None:
    """Set variables that Ray reads at import time, so call this before importing it."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if _get_address(config).startswith(("127.0.0.1:", "localhost:", "[::1]:")):
        # Otherwise Ray replaces a loopback address with that of the interface that routes to 8.8.8.8.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")


def connect_to_cluster(config: RunnerConfig) -> bool:
    """Connect and return True, or return False if the calling program already has a connection, which is reused."""
    import ray
    from ray.exceptions import RayError

    if ray.is_initialized():
        return False
    working_directory = Path(config.ray_working_dir)
    if not working_directory.is_dir():
        raise InputError(f"The Ray working directory {working_directory} is not a directory.")
    address = _get_address(config)
    _require_reachable_address(address)
    excludes = [f"/{path}" for path in _select_relative_paths(config.ray_excludes, working_directory)]
    runtime_env = {"working_dir": str(working_directory), "excludes": excludes}
    try:
        with _preserve_sigterm_handler():
            ray.init(address, runtime_env=runtime_env, logging_level=logging.ERROR)
    except (RayError, OSError, RuntimeError, ValueError) as error:
        ray.shutdown()
        raise InputError(f"Cannot use the Ray cluster at {address}: {error}") from error
    return True


async def wait_for_head_loss(address: str) -> HeadLostError:
    """Return an error once the head at `address` has been unreachable for half of Ray's reconnect timeout.

    At the full timeout, Ray ends this process with exit code 1, which would mean that the gate blocked.
    """
    timeout_seconds = int(os.environ.get(_RECONNECT_TIMEOUT_VARIABLE, _DEFAULT_RECONNECT_TIMEOUT_SECONDS)) / 2
    last_contact_time = time.monotonic()
    while time.monotonic() - last_contact_time < timeout_seconds:
        await asyncio.sleep(_HEAD_POLL_INTERVAL_SECONDS)
        if await run_in_thread(_is_reachable, address, _HEAD_PROBE_TIMEOUT_SECONDS):
            last_contact_time = time.monotonic()
    return HeadLostError(
        f"The head of the Ray cluster at {address} has been unreachable for {timeout_seconds:g} s. "
        "Restart the cluster and run again. With --checkpoint, the run resumes."
    )


def get_import_paths(config: RunnerConfig) -> list[str]:
    """Return the entries of `sys.path` that are inside the working directory, such as `src`, relative to it."""
    return _select_relative_paths(sys.path, Path(config.ray_working_dir))


def get_forwarded_environment(config: RunnerConfig) -> dict[str, str]:
    # The value of a mistaken NAME=VALUE entry may be a secret, so the message omits it.
    unset_names = [name.partition("=")[0] for name in config.ray_env if name not in os.environ]
    if unset_names:
        raise InputError(
            f"--ray-env takes only names, of variables that are set here. Check {format_list(unset_names)}."
        )
    return {name: os.environ[name] for name in config.ray_env}


def _get_address(config: RunnerConfig) -> str:
    return config.ray_address or os.environ.get("RAY_ADDRESS", "")


def _select_relative_paths(paths: Iterable[str | PathLike[str]], directory: Path) -> list[str]:
    """Return the `paths` that are inside `directory`, as POSIX paths relative to it."""
    root = directory.resolve()
    resolved_paths = [Path(path).resolve() for path in paths]
    return [path.relative_to(root).as_posix() for path in resolved_paths if path.is_relative_to(root)]


def _require_reachable_address(address: str) -> None:
    """Fail early, because Ray would retry a wrong address for many minutes."""
    if not address:
        raise InputError(f"No Ray cluster is named. {_ADDRESS_HINT}")
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal():
        raise InputError(f"Cannot use {address!r} as a Ray address. {_ADDRESS_HINT}")
    if not _is_reachable(address, _CONNECT_TIMEOUT_SECONDS):
        raise InputError(f"No Ray cluster is reachable at {address}. {_ADDRESS_HINT}")


def _is_reachable(address: str, timeout_seconds: float) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout_seconds).close()
    except OSError, OverflowError:
        return False
    return True


@contextmanager
def _preserve_sigterm_handler() -> Iterator[None]:
    """Undo Ray's SIGTERM handler, which would exit without shutting down the run."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
