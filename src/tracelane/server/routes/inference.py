"""The inference routes, which authenticate and parse a request and pass it to `proxy.handler`, and the model list.

The inference routes are raw ASGI, because they are the hot path and must detect a client disconnect.
"""

import asyncio
import re
from http import HTTPStatus
from urllib.parse import parse_qsl, quote

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from tracelane.conventions import TRACE_ID_HEADER
from tracelane.errors import GatewayError
from tracelane.providers.endpoints import CONVERSATION, ENDPOINTS, INPUT_TOKENS, STORED_RESPONSE, ApiEndpoint
from tracelane.proxy.context import FinishedCall, ProxyRequest, RawHeaders, ResourceTarget, create_request
from tracelane.proxy.recording import is_rejected
from tracelane.server.requests import (
    CLIENT_IDLE_TIMEOUT_SECONDS,
    authenticate_request,
    decode_headers,
    decompress_body,
    get_api_secret,
    get_services,
    parse_json_object,
    read_body,
)
from tracelane.server.responses import build_error_headers, build_json_response, get_http_status
from tracelane.server.services import GatewayServices
from tracelane.store.keys import ApiKey
from tracelens.llm.codec import encode_error
from tracelens.llm.model_list import encode_model, encode_model_list

ENDPOINTS_BY_PATH = {f"/v1{endpoint.decoder.path}": endpoint for endpoint in ENDPOINTS}

_RESOURCE_ROUTES = (
    (STORED_RESPONSE, "/v1/responses/{id}", ["GET", "DELETE"]),
    (STORED_RESPONSE, "/v1/responses/{id}/cancel", ["POST"]),
    (STORED_RESPONSE, "/v1/responses/{id}/input_items", ["GET"]),
    (CONVERSATION, "/v1/conversations", ["POST"]),
    (CONVERSATION, "/v1/conversations/{id}", ["GET", "POST", "DELETE"]),
    (CONVERSATION, "/v1/conversations/{id}/items", ["GET", "POST"]),
    (CONVERSATION, "/v1/conversations/{id}/items/{item_id}", ["GET", "DELETE"]),
)
# An id becomes a segment of the provider's URL, so it cannot be "..", or contain an escape that is decoded again.
_RESOURCE_ID = re.compile(r"\w[\w.:=+-]*", re.ASCII)
_MAX_MODEL_NAME_LENGTH = 256
# Watching for a disconnect needs a task. A call that ends within this delay avoids that cost.
_DISCONNECT_WATCH_DELAY_SECONDS = 0.05


async def handle_inference(
    services: GatewayServices, endpoint: ApiEndpoint, scope: Scope, receive: Receive, send: Send
) -> None:
    api_key = None
    connection = None
    try:
        headers = decode_headers(scope)
        if services.keyring.is_stale:
            await services.keyring.refresh()
        api_key = services.keyring.authenticate(get_api_secret(headers), "chat")
        services.limiter.check_cached_rate_limit(api_key)
        request = await _read_request(endpoint, api_key, headers, scope, receive)
        connection = _ClientConnection(receive, send, request.trace_id)
        try:
            await services.proxy.handle_request(request, connection)
        except asyncio.CancelledError:
            if not connection.is_disconnected:
                raise
        finally:
            connection.stop_watching()
    except GatewayError as error:
        trace_id = connection.recorded_trace_id if connection else None
        if api_key is None:  # it has no tenant to count it for
            services.metrics.record_rejection(error.code)
        elif trace_id is None:
            services.failures.count_rejection(api_key, error.code)
        response = _build_error_response(error, trace_id)
        await response(scope, receive, send)


async def _read_request(
    endpoint: ApiEndpoint, api_key: ApiKey, headers: dict[str, str], scope: Scope, receive: Receive
) -> ProxyRequest:
    raw_body = decompress_body(await read_body(headers, receive), headers)
    if endpoint is STORED_RESPONSE or endpoint is CONVERSATION:
        request = create_request(endpoint, api_key, raw_body, parse_json_object(raw_body or b"{}"), headers)
        return request._replace(resource=_parse_resource_target(scope))
    is_beta = b"beta=true" in scope["query_string"]
    request = create_request(endpoint, api_key, raw_body, parse_json_object(raw_body), headers, is_beta)
    model = request.parameters.model
    if len(model) > _MAX_MODEL_NAME_LENGTH or not (model or endpoint is INPUT_TOKENS):
        message = f"The request needs a `model`, of at most {_MAX_MODEL_NAME_LENGTH} characters."
        raise GatewayError("invalid_request", message)
    return request


def _parse_resource_target(scope: Scope) -> ResourceTarget:
    path_parameters = scope["path_params"]
    if not all(map(_RESOURCE_ID.fullmatch, path_parameters.values())):
        raise GatewayError("resource_not_found", "An id in the URL has characters that no provider's id has.")
    query = parse_qsl(scope["query_string"].decode("latin-1"))
    return ResourceTarget(
        scope["method"],
        quote(scope["route"].path.format_map(path_parameters).removeprefix("/v1")),
        tuple((name, value) for name, value in query if name != "api-version"),  # the deployment sets its own
        path_parameters.get("id"),
    )


def _build_error_response(error: GatewayError, trace_id: str | None) -> Response:
    headers = build_error_headers(error)
    if trace_id:  # only a call that was admitted has a trace
        headers[TRACE_ID_HEADER] = trace_id
    return build_json_response(encode_error(error.code, str(error), error.details), get_http_status(error), headers)


class _ClientConnection:
    """The `ResponseSink` of an HTTP client. It cancels the task that created it if the client disconnects."""

    def __init__(self, receive: Receive, send: Send, trace_id: str) -> None:
        self.is_disconnected = False
        self.recorded_trace_id: str | None = None
        self._receive = receive
        self._send = send
        self._trace_id = trace_id
        self._request_task = asyncio.current_task()
        self._started_send_count = 0
        self._finished_send_count = 0
        self._watcher: asyncio.TimerHandle | asyncio.Task[None] = asyncio.get_running_loop().call_later(
            _DISCONNECT_WATCH_DELAY_SECONDS, self._start_watching
        )

    async def start(self, status: int, headers: RawHeaders) -> None:
        headers.append((TRACE_ID_HEADER.encode(), self._trace_id.encode()))
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def send(self, body: bytes, is_last: bool) -> None:
        self._started_send_count += 1
        await self._send({"type": "http.response.body", "body": body, "more_body": not is_last})
        self._finished_send_count += 1

    def on_record(self, call: FinishedCall, cost_usd: float | None) -> None:
        if not is_rejected(call):
            self.recorded_trace_id = self._trace_id

    def stop_watching(self) -> None:
        self._watcher.cancel()

    def _start_watching(self) -> None:
        self._watcher = asyncio.create_task(self._cancel_on_disconnect())

    async def _cancel_on_disconnect(self) -> None:
        await self._wait_for_disconnect()
        if self._request_task:
            self.is_disconnected = self._request_task.cancel()

    async def _wait_for_disconnect(self) -> None:
        """Return when the client disconnects, or when one send has been blocked for a whole idle timeout."""
        while True:
            started_send_count = self._started_send_count
            try:
                async with asyncio.timeout(CLIENT_IDLE_TIMEOUT_SECONDS):
                    await self._receive()  # the body has been read, so the next message is the disconnect
                return
            except TimeoutError:
                if self._finished_send_count < started_send_count:
                    return


class _ResourceApp:
    """The ASGI application of a route in `_RESOURCE_ROUTES`."""

    def __init__(self, endpoint: ApiEndpoint) -> None:
        self._endpoint = endpoint

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await handle_inference(get_services(Request(scope)), self._endpoint, scope, receive, send)


async def _reject_websocket(request: Request) -> Response:
    """Respond with 426, on which Codex falls back to HTTP at once."""
    if request.headers.get("upgrade", "").lower() != "websocket":
        raise HTTPException(HTTPStatus.METHOD_NOT_ALLOWED)
    error = GatewayError("websocket_not_supported", "The gateway has no WebSocket API. Use POST /v1/responses.")
    return _build_error_response(error, None)


async def _list_models(request: Request) -> Response:
    authenticate_request(request, "chat")
    return build_json_response(encode_model_list(await get_services(request).model_list.list_models()))


async def _get_model(request: Request) -> Response:
    authenticate_request(request, "chat")
    name = request.path_params["name"]
    providers_by_model = await get_services(request).model_list.list_models()
    if name not in providers_by_model:
        raise GatewayError("model_not_found", f"The gateway lists no model {name!r}.")
    return build_json_response(encode_model(name, providers_by_model[name]))


ROUTES = [
    Route("/v1/models", _list_models),
    Route("/v1/models/{name:path}", _get_model),
    Route("/v1/responses", _reject_websocket),
    *(Route(path, _ResourceApp(endpoint), methods=methods) for endpoint, path, methods in _RESOURCE_ROUTES),
]
