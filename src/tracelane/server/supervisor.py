"""Opens the listening sockets, and runs one worker in this process or supervises several child processes."""

import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from tracelane.server.settings import METRICS_DIRECTORY_ENV_VAR, ServerSettings, StartupInfo
from tracelane.store.sqlite import lock_data_directory
from tracelens.cli.console import print_notice
from tracelens.support.errors import InputError, ReportedError

_LISTEN_BACKLOG = 2048
_RESTART_DELAY_SECONDS = 1

type _Sockets = list[socket.socket]


def serve(
    settings: ServerSettings,
    host: str,
    ports: tuple[int, int],
    worker_count: int,
    on_ready: Callable[[StartupInfo], None],
) -> None:
    """Serve until SIGINT or SIGTERM.

    `ports` are the main port and the OTLP port. The second is used only if it is free and not 0.
    """
    if worker_count > 1 and not (settings.database_url and sys.platform == "linux"):
        raise InputError("--workers needs Linux, and a --database-url: SQLite has one writer.")
    with nullcontext() if settings.database_url else lock_data_directory(settings.data_directory):
        sockets = _open_sockets(host, *ports)
        if worker_count == 1:
            _run_worker(settings, sockets, on_ready)
            return
        # On a shared socket, the first worker to wake accepts most connections. SO_REUSEPORT balances them.
        bound_ports = [listener.getsockname()[1] for listener in sockets]
        _close_sockets(sockets)
        with tempfile.TemporaryDirectory() as metrics_directory:
            os.environ[METRICS_DIRECTORY_ENV_VAR] = metrics_directory
            sockets_by_worker = [_open_sockets(host, *bound_ports, reuse_port=True) for _ in range(worker_count)]
            _WorkerSupervisor(settings, sockets_by_worker).run(on_ready)


def _open_sockets(host: str, port: int, otlp_port: int = 0, *, reuse_port: bool = False) -> _Sockets:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        sockets = [socket.create_server((host, port), family=family, backlog=_LISTEN_BACKLOG, reuse_port=reuse_port)]
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen on {host}:{port}: {error}. Choose another --port or --host.") from error
    if otlp_port:
        with suppress(OSError, OverflowError):
            sockets.append(socket.create_server((host, otlp_port), family=family, reuse_port=reuse_port))
    return sockets


def _close_sockets(sockets: Iterable[socket.socket]) -> None:
    for listener in sockets:
        listener.close()


def _run_worker(settings: ServerSettings, sockets: _Sockets, on_ready: Callable[[StartupInfo], None]) -> None:
    # Imported late, because prometheus_client reads METRICS_DIRECTORY_ENV_VAR on import.
    from tracelane.server.worker import run_worker

    run_worker(settings, sockets, on_ready)


class _WorkerSupervisor:
    """Restarts workers that exit. It keeps each worker's sockets open, so connections queue for the replacement."""

    def __init__(self, settings: ServerSettings, sockets_by_worker: list[_Sockets]) -> None:
        self._settings = settings
        self._sockets_by_worker = sockets_by_worker
        self._processes: dict[int, BaseProcess] = {}

    def run(self, on_ready: Callable[[StartupInfo], None]) -> None:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            # Started sequentially, because the first worker may have to generate the signing seed and the master key.
            startup_infos = [self._start_worker(index) for index in range(len(self._sockets_by_worker))]
            on_ready(startup_infos[0])
            while True:
                wait([process.sentinel for process in self._processes.values()])
                self._restart_exited_workers()
        except KeyboardInterrupt:
            pass
        finally:
            self._stop_workers()

    def _stop_workers(self) -> None:
        for sockets in self._sockets_by_worker:
            _close_sockets(sockets)
        for process in self._processes.values():
            process.terminate()
        for process in self._processes.values():
            process.join()

    def _restart_exited_workers(self) -> None:
        exited_indexes = [index for index, process in self._processes.items() if not process.is_alive()]
        for index in exited_indexes:
            exit_code = self._processes[index].exitcode
            print_notice(f"warning: a worker ended with the code {exit_code}, and is being replaced")
            try:
                self._start_worker(index)
            except InputError as error:
                print_notice(f"error: {error}")
                time.sleep(_RESTART_DELAY_SECONDS)

    def _start_worker(self, index: int) -> StartupInfo:
        """Fork a worker, and wait until it is ready. Raise `InputError` if it fails to start."""
        context = multiprocessing.get_context("fork")
        receiver, sender = context.Pipe(duplex=False)
        with receiver:
            with sender:
                process = context.Process(target=self._run_child, args=(index, sender))
                self._processes[index] = process
                process.start()
            try:
                message = receiver.recv()
            except EOFError:
                raise InputError("A worker ended before it was ready.") from None
        if not isinstance(message, StartupInfo):
            raise InputError(message)
        return message

    def _run_child(self, index: int, parent_pipe: Connection) -> None:
        for other_index, sockets in enumerate(self._sockets_by_worker):
            if other_index != index:
                _close_sockets(sockets)
        # In the parent's process group, Ctrl-C and the parent's SIGTERM would both arrive, which forces an exit.
        os.setpgid(0, 0)
        threading.Thread(target=_terminate_when_parent_exits, daemon=True).start()
        try:
            _run_worker(self._settings, self._sockets_by_worker[index], parent_pipe.send)
        except ReportedError as error:
            parent_pipe.send(str(error))


def _terminate_when_parent_exits() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
