"""Authenticates requests, and reads their bodies and queries within size and time limits."""

import asyncio
import zlib
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import BaseModel
from starlette.requests import ClientDisconnect, Request
from starlette.types import Message, Receive, Scope

from tracelane.conventions import API_KEY_HEADER
from tracelane.errors import GatewayError
from tracelane.keys.keyring import KeyScope
from tracelane.server.services import GatewayServices
from tracelane.store.keys import ApiKey
from tracelens.support.json_reader import parse_strict_json
from tracelens.support.validation import validate_model

MAX_BODY_BYTES = 32 * 2**20
CLIENT_IDLE_TIMEOUT_SECONDS = 60

# Above `_RATIO_EXEMPT_BYTES`, a body with a higher compression ratio is treated as a decompression bomb.
_MAX_COMPRESSION_RATIO = 100
_RATIO_EXEMPT_BYTES = 4 * 2**20
_MAX_JSON_CONTAINERS = 500_000


def get_services(request: Request) -> GatewayServices:
    services: GatewayServices = request.app.state.services
    return services


def decode_headers(scope: Scope) -> dict[str, str]:
    return {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}


def get_api_secret(headers: Mapping[str, str]) -> str:
    """Return the gateway key in `headers`, or "" if there is none."""
    if API_KEY_HEADER in headers:
        return headers[API_KEY_HEADER]
    scheme, _, token = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return token.strip()
    return headers.get("x-api-key") or headers.get("api-key", "")


def authenticate_request(request: Request, scope: KeyScope | None) -> ApiKey:
    """Return the request's key, which must be active and have `scope`, unless that is None."""
    return get_services(request).keyring.authenticate(get_api_secret(request.headers), scope)


async def read_body(
    headers: Mapping[str, str],
    receive: Receive,
    on_chunk: Callable[[int], None] | None = None,
    max_bytes: int = MAX_BODY_BYTES,
) -> bytes:
    """Return the body without decompressing it, and call `on_chunk` with each chunk's size.

    Authenticate the request first, so that an anonymous client cannot make the server buffer a large body.
    """
    if int(headers.get("content-length", 0)) > max_bytes:
        raise _build_too_large_error(max_bytes)
    chunks = []
    byte_count = 0
    has_more_body = True
    while has_more_body:
        message = await _receive_with_timeout(receive)
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        chunk = message["body"]
        chunks.append(chunk)
        byte_count += len(chunk)
        if byte_count > max_bytes:
            raise _build_too_large_error(max_bytes)
        if on_chunk:
            on_chunk(len(chunk))
        has_more_body = message.get("more_body", False)
    return b"".join(chunks)


def decompress_body(body: bytes, headers: Mapping[str, str]) -> bytes:
    encoding = headers.get("content-encoding", "identity").lower()
    if encoding == "identity":
        return body
    if encoding not in ("gzip", "deflate"):
        raise GatewayError("unsupported_encoding", "Content-Encoding must be identity, gzip or deflate.")
    decompressor = zlib.decompressobj(zlib.MAX_WBITS | 32)  # 32 detects a gzip or zlib header
    max_bytes = min(max(_MAX_COMPRESSION_RATIO * len(body), _RATIO_EXEMPT_BYTES), MAX_BODY_BYTES)
    try:
        content = decompressor.decompress(body, max_bytes + 1)
    except zlib.error:
        content = b""
    if len(content) > max_bytes:
        message = "A body may decompress to 32 MiB, and above 4 MiB to at most 100 times its compressed size."
        raise GatewayError("body_too_large", message)
    if not decompressor.eof or decompressor.unused_data:
        raise GatewayError("invalid_request", f"The body is not exactly one complete {encoding} stream.")
    return content


def parse_json_object(body: bytes) -> dict[str, Any]:
    """Return the JSON object `body`.

    Duplicate keys are rejected, because the gateway could route and charge by one value while the provider uses
    the other.
    """
    if len(body) > 2 * _MAX_JSON_CONTAINERS and body.count(b"{") + body.count(b"[") > _MAX_JSON_CONTAINERS:
        raise GatewayError("body_too_large", f"A body may have {_MAX_JSON_CONTAINERS:,} opening braces and brackets.")
    try:
        content = parse_strict_json(body)
    except ValueError as error:
        raise GatewayError("invalid_json", f"The body is not JSON within 200 levels: {error}.") from None
    if not isinstance(content, dict):
        raise GatewayError("invalid_json", "The body should be a JSON object.")
    return content


async def parse_body[ModelT: BaseModel](model_type: type[ModelT], request: Request) -> ModelT:
    """Return the JSON body as a `model_type`. It is parsed in a thread, because it can contain thousands of cases."""
    body = await read_body(request.headers, request.receive)
    return await asyncio.to_thread(lambda: validate_model(model_type, parse_json_object(body), "the request"))


def parse_query[ModelT: BaseModel](model_type: type[ModelT], request: Request) -> ModelT:
    """Return the nonempty query parameters as a `model_type`."""
    parameters = {name: value for name, value in request.query_params.items() if value}
    return validate_model(model_type, parameters, "the query")


async def _receive_with_timeout(receive: Receive) -> Message:
    # A small body arrives with its headers. An eager task then ends at once, which costs less than a timer.
    task = asyncio.eager_task_factory(asyncio.get_running_loop(), _await_message(receive))
    if task.done():
        return task.result()
    try:
        return await asyncio.wait_for(task, CLIENT_IDLE_TIMEOUT_SECONDS)
    except TimeoutError:
        error_message = f"No part of the request body arrived for {CLIENT_IDLE_TIMEOUT_SECONDS} s."
        raise GatewayError("request_timeout", error_message) from None


async def _await_message(receive: Receive) -> Message:
    return await receive()


def _build_too_large_error(max_bytes: int) -> GatewayError:
    return GatewayError("body_too_large", f"The body exceeds the limit of {max_bytes / 2**20:.3g} MiB.")
