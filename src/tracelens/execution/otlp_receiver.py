"""A loopback OTLP/HTTP server, through which the spans of a child process reach its trial."""

import asyncio
import os
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import Context
from dataclasses import dataclass, field

from aiohttp import web

from tracelens.core.otlp import LogRecord, attach_log_records, decode_log_records, decode_span_data
from tracelens.core.spans import SpanData

_HOST = "127.0.0.1"
_MAX_BYTES_PER_CALL = 64 * 2**20
_SIGNALS = ("TRACES", "LOGS")
# An inherited setting could send the spans elsewhere, or drop or truncate the ones that a grader must see.
_REMOVED_VARIABLE_PREFIXES = ("OTEL_EXPORTER_OTLP_", "OTEL_TRACES_SAMPLER", "OTEL_SDK_DISABLED")
_EXPORTER_VARIABLES = {
    "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
    "OTEL_TRACES_EXPORTER": "otlp",
    "OTEL_METRICS_EXPORTER": "none",
    "OTEL_TRACES_SAMPLER": "always_on",
    # The default of 5 s would lose the last spans of a program that crashes or times out.
    "OTEL_BSP_SCHEDULE_DELAY": "100",
}


@dataclass
class CallTelemetry:
    """What one call of a program has exported to `base_url`."""

    base_url: str
    spans: list[SpanData] = field(default_factory=list)
    log_records: list[LogRecord] = field(default_factory=list)
    size_bytes: int = 0
    error_message: str | None = None
    """Why an export was rejected, in which case the spans are incomplete."""

    def build_environment(self) -> dict[str, str]:
        """Return this process's environment, with the standard variables that direct an SDK to `base_url`."""
        environment = {
            name: value for name, value in os.environ.items() if not name.startswith(_REMOVED_VARIABLE_PREFIXES)
        }
        environment |= _EXPORTER_VARIABLES
        environment["OTEL_EXPORTER_OTLP_ENDPOINT"] = self.base_url
        for signal in _SIGNALS:
            environment[f"OTEL_EXPORTER_OTLP_{signal}_ENDPOINT"] = f"{self.base_url}/v1/{signal.lower()}"
        direct_hosts = environment.get("no_proxy") or environment.get("NO_PROXY")
        if direct_hosts != "*":
            environment["no_proxy"] = environment["NO_PROXY"] = f"{direct_hosts},{_HOST}" if direct_hosts else _HOST
        return environment

    def add_export(self, signal: str, body: bytes, is_json: bool) -> None:
        """Raise `ValueError` if `body` is invalid or exceeds the call's limit."""
        self.size_bytes += len(body)
        if self.size_bytes > _MAX_BYTES_PER_CALL:
            raise ValueError(f"one call exported more than {_MAX_BYTES_PER_CALL // 2**20} MiB")
        if signal == "traces":
            self.spans += decode_span_data(body, is_json)
        elif signal == "logs":
            self.log_records += decode_log_records(body, is_json)

    def list_spans(self) -> list[SpanData]:
        return attach_log_records(self.spans, self.log_records)


class OtlpReceiver:
    """One server for all calls. Each call has an unguessable path, which is valid only while the call runs."""

    def __init__(self) -> None:
        self._calls_by_token: dict[str, CallTelemetry] = {}
        self._start_task: asyncio.Task[web.AppRunner] | None = None

    @asynccontextmanager
    async def open_endpoint(self) -> AsyncIterator[CallTelemetry]:
        if self._start_task is None:
            # In an empty context, or every request would count as work of the trial that happened to start it.
            self._start_task = asyncio.Task(self._start_server(), context=Context())
        runner = await asyncio.shield(self._start_task)
        _, port = runner.addresses[0]
        token = secrets.token_hex(16)
        self._calls_by_token[token] = CallTelemetry(f"http://{_HOST}:{port}/{token}")
        try:
            yield self._calls_by_token[token]
        finally:
            del self._calls_by_token[token]

    async def close(self) -> None:
        if start_task := self._start_task:
            self._start_task = None
            await (await start_task).cleanup()

    async def _start_server(self) -> web.AppRunner:
        application = web.Application(client_max_size=_MAX_BYTES_PER_CALL)
        application.router.add_post("/{token}/v1/{signal}", self._handle_export)
        runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, _HOST, port=0).start()
        return runner

    async def _handle_export(self, request: web.Request) -> web.Response:
        call = self._calls_by_token.get(request.match_info["token"])
        if call is None:
            raise web.HTTPNotFound
        is_json = request.content_type == "application/json"
        try:
            body = await request.read()  # aiohttp decompresses it, up to `client_max_size`
            call.add_export(request.match_info["signal"], body, is_json)
        except (ValueError, ConnectionError, web.RequestPayloadError, web.HTTPRequestEntityTooLarge) as error:
            call.error_message = " ".join((getattr(error, "text", None) or str(error)).split())
            return web.Response(status=400, text=call.error_message)
        return web.json_response({}) if is_json else web.Response(content_type="application/x-protobuf")
