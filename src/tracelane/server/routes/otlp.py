"""Ingestion by OTLP over HTTP. Protobuf needs 3 MB of memory, so it is imported only when a request needs it."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tracelane.errors import GatewayError
from tracelane.server.requests import authenticate_request, decompress_body, get_services, read_body
from tracelane.server.responses import build_error_headers, build_json_response, get_http_status
from tracelane.store.keys import ApiKey
from tracelane.store.writer import WriteRequest
from tracelane.traces.otlp import DecodedExport, decode_logs, decode_spans
from tracelane.traces.reported_calls import ReportedCallPricing
from tracelens.core.otlp import Signal, encode_export_response

_PROTOBUF_MEDIA_TYPE = "application/x-protobuf"
_MAX_BUFFERED_BYTES_PER_TENANT = 32 * 2**20
_MAX_BUFFERED_BYTES = 128 * 2**20
# One batch is decoded while another is written, which bounds the memory of decoded spans.
_MAX_CONCURRENT_BATCHES = 2


def build_routes() -> list[Route]:
    receiver = _OtlpReceiver()
    return [
        Route("/v1/traces", receiver.handle_traces, methods=["POST"]),
        Route("/v1/logs", receiver.handle_logs, methods=["POST"]),
    ]


class _OtlpReceiver:
    def __init__(self) -> None:
        self._batch_semaphore = asyncio.Semaphore(_MAX_CONCURRENT_BATCHES)
        self._decode_lock = asyncio.Lock()
        self._buffered_bytes_by_tenant: Counter[str] = Counter()
        self._pricing: ReportedCallPricing | None = None

    async def handle_traces(self, request: Request) -> Response:
        return await self._handle_export(request, "traces")

    async def handle_logs(self, request: Request) -> Response:
        return await self._handle_export(request, "logs")

    async def _handle_export(self, request: Request, signal: Signal) -> Response:
        media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        is_protobuf = media_type in (_PROTOBUF_MEDIA_TYPE, "application/protobuf")
        try:
            api_key = authenticate_request(request, "ingest")
            if not is_protobuf and media_type != "application/json":
                raise GatewayError("unsupported_media_type", f"Send {_PROTOBUF_MEDIA_TYPE} or application/json.")
            export = await self._store_export(request, api_key, signal, is_json=not is_protobuf)
        except GatewayError as error:
            return _build_error_response(error, is_protobuf)
        body = encode_export_response(signal, not is_protobuf, export.rejected_count, export.error_message)
        return Response(body, media_type=_PROTOBUF_MEDIA_TYPE if is_protobuf else "application/json")

    async def _store_export(self, request: Request, api_key: ApiKey, signal: Signal, is_json: bool) -> DecodedExport:
        services = get_services(request)
        if api_key.rate_limit_rpm:
            services.limiter.check_cached_rate_limit(api_key)
            await services.limiter.admit(api_key)
        with self._track_buffered_bytes(api_key.tenant_id) as add_buffered_bytes:
            body = await read_body(request.headers, request.receive, add_buffered_bytes)
            async with self._batch_semaphore:
                async with self._decode_lock:
                    export = await asyncio.to_thread(self._decode_body, request, body, signal, is_json, api_key)
                await services.writer.write(WriteRequest(spans=export.spans, span_logs=export.span_logs))
        services.metrics.record_ingested_spans(len(export.spans))
        return export

    def _decode_body(
        self, request: Request, body: bytes, signal: Signal, is_json: bool, api_key: ApiKey
    ) -> DecodedExport:
        services = get_services(request)
        body = decompress_body(body, request.headers)
        policy = services.content_policy.copy_for_batch()
        if signal == "logs":
            return decode_logs(body, is_json, api_key, policy)
        self._pricing = self._pricing or ReportedCallPricing(services.config)
        return decode_spans(body, is_json, api_key, policy, self._pricing)

    @contextmanager
    def _track_buffered_bytes(self, tenant_id: str) -> Iterator[Callable[[int], None]]:
        """Yield a callback that counts one request's bytes until exit. Both raise `overloaded` above the limits."""
        buffered_bytes = self._buffered_bytes_by_tenant
        if buffered_bytes[tenant_id] >= _MAX_BUFFERED_BYTES_PER_TENANT or buffered_bytes.total() >= _MAX_BUFFERED_BYTES:
            message = "Spans arrive faster than they can be stored. Send these again."
            raise GatewayError("overloaded", message, retry_after=1)
        request_bytes = 0

        def add_buffered_bytes(byte_count: int) -> None:
            nonlocal request_bytes
            request_bytes += byte_count
            buffered_bytes[tenant_id] += byte_count
            if buffered_bytes.total() > 2 * _MAX_BUFFERED_BYTES:  # many large bodies passed the first check together
                message = "Too many large requests are arriving. Send this again."
                raise GatewayError("overloaded", message, retry_after=1)

        try:
            yield add_buffered_bytes
        finally:
            buffered_bytes[tenant_id] -= request_bytes


def _build_error_response(error: GatewayError, is_protobuf: bool) -> Response:
    status = get_http_status(error)
    headers = build_error_headers(error)
    if is_protobuf:
        from google.rpc.status_pb2 import Status  # type: ignore[import-untyped]

        return Response(Status(message=str(error)).SerializeToString(), status, headers, _PROTOBUF_MEDIA_TYPE)
    return build_json_response({"message": str(error), "error": {"type": error.code, **error.details}}, status, headers)
