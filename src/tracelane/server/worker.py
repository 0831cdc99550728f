"""One server process: its event loop, logging, interpreter tuning and shutdown."""

import asyncio
import gc
import logging
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress

import uvicorn

from tracelane.providers.routing import Router
from tracelane.server.app import GatewayApp
from tracelane.server.services import start_services
from tracelane.server.settings import ServerSettings, StartupInfo
from tracelane.store.database import Database
from tracelens.support.redaction import redact_text

_SHUTDOWN_TIMEOUT_SECONDS = 30
# Longer than the idle timeouts of clients and load balancers, so that they close a connection first.
_KEEP_ALIVE_TIMEOUT_SECONDS = 75
# Lets the calls that the shutdown canceled queue their records before the store closes.
_RECORDING_GRACE_SECONDS = 0.1


def run_worker(settings: ServerSettings, sockets: list[socket.socket], on_ready: Callable[[StartupInfo], None]) -> None:
    """Serve on `sockets` until SIGINT or SIGTERM."""
    router = Router(settings.config)
    database = Database(settings.data_directory, settings.database_url)

    async def serve_requests() -> None:
        async with start_services(settings.config, router, database, settings.master_key, settings.signing) as services:
            server = _create_server(GatewayApp(services))
            _configure_logging()
            _install_signal_handlers(server)
            _tune_interpreter()
            _raise_open_file_limit()
            ports = [listener.getsockname()[1] for listener in sockets]
            on_ready(StartupInfo(ports, services.new_master_key, _list_missing_variables(router)))
            await server.serve(sockets)
            await asyncio.sleep(_RECORDING_GRACE_SECONDS)

    with asyncio.Runner(loop_factory=_create_event_loop) as runner:
        runner.run(serve_requests())


def _list_missing_variables(router: Router) -> list[str]:
    deployments = [deployment for pool in router.deployments_by_name.values() for deployment in pool]
    return sorted({deployment.missing_variable for deployment in deployments if deployment.missing_variable})


def _create_server(app: GatewayApp) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_TIMEOUT_SECONDS,
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
    )
    return uvicorn.Server(config)


def _create_event_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        return asyncio.new_event_loop()
    import uvloop

    return uvloop.new_event_loop()


class _RedactingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return redact_text(super().format(record))


def _configure_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_RedactingFormatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])


def _install_signal_handlers(server: uvicorn.Server) -> None:
    # Uvicorn raises the signal again after it stops. The default handler would then exit before the store is closed.
    def request_exit(*_signal_arguments: object) -> None:
        server.should_exit = True

    signal.signal(signal.SIGINT, request_exit)
    signal.signal(signal.SIGTERM, request_exit)


def _tune_interpreter() -> None:
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000, 20, 100)
    # The writer thread needs the GIL briefly between statements, and every response waits for the writer.
    sys.setswitchinterval(0.0005)


def _raise_open_file_limit() -> None:
    """Raise the soft limit to the hard limit, because each proxied stream uses two file descriptors."""
    if sys.platform != "win32":
        import resource

        with suppress(ValueError, OSError):
            _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
