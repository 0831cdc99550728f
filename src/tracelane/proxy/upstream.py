"""The HTTP exchange with a deployment: the request's URL, headers and body, and the reading of the response."""

import re
from collections.abc import Awaitable, Sequence
from functools import lru_cache
from urllib.request import getproxies

import aiohttp
import msgspec
from yarl import URL

from tracelane.errors import GatewayError
from tracelane.providers.deployments import Deployment
from tracelane.proxy.context import ProxyRequest, RawHeaders
from tracelane.proxy.upstream_request import UpstreamRequest
from tracelens.llm.anthropic_messages import ANTHROPIC_VERSION_HEADERS
from tracelens.llm.codec import override_fields
from tracelens.llm.json_values import JsonObject
from tracelens.llm.openai_chat import build_stream_usage_override
from tracelens.llm.sse import EventTooLargeError
from tracelens.support.redaction import redact_bytes
from tracelens.support.version import __version__

TRANSPORT_ERRORS = (aiohttp.ClientError, TimeoutError, EventTooLargeError)

_MAX_RESPONSE_BYTES = 256 * 2**20
_CONNECT_TIMEOUT_SECONDS = 10
_CREDENTIAL_HEADER_NAME = re.compile(r"auth|cookie|credential|key|secret|token")
_FORWARDED_RESPONSE_HEADER_PREFIXES = (
    b"content-type",
    b"retry-after",
    b"request-id",
    b"x-request-id",
    b"x-should-retry",
    b"x-ratelimit-",
    b"anthropic-ratelimit-",
)


class UpstreamClient:
    def __init__(self) -> None:
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ttl_dns_cache=60),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"User-Agent": f"traceward/{__version__}", "Content-Type": "application/json"},
            # The proxy lookup costs more than the rest of a request, so it is enabled only if a proxy is set.
            trust_env=bool(getproxies().keys() & {"http", "https"}),
        )

    def send(self, request: ProxyRequest, upstream_request: UpstreamRequest) -> Awaitable[aiohttp.ClientResponse]:
        """Send `upstream_request`, and return once the response headers have arrived."""
        deployment = upstream_request.deployment
        endpoint = upstream_request.endpoint
        resource = request.resource
        query: Sequence[tuple[str, str]] | None = None
        if resource:
            query = resource.query
        elif request.is_beta and not upstream_request.translation:
            query = (("beta", "true"),)
        body = _build_body(request, upstream_request)
        return self.session.request(
            resource.method if resource else "POST",
            _parse_url(deployment.build_url(resource.path if resource else endpoint.decoder.path, endpoint.protocol)),
            data=aiohttp.BytesPayload(body, content_type="application/json") if body else None,
            headers=_build_headers(request, upstream_request),
            params=query,
            timeout=_build_timeout(deployment.timeout_seconds),
            allow_redirects=False,  # a redirect could send the provider's key to another host
        )


def select_client_headers(response: aiohttp.ClientResponse) -> RawHeaders:
    """Return the provider's headers that the client receives, redacted."""
    headers = []
    for raw_name, value in response.raw_headers:
        name = raw_name.lower()
        if name.startswith(_FORWARDED_RESPONSE_HEADER_PREFIXES):
            headers.append((name, redact_bytes(value)))
    return headers


def convert_transport_error(error: Exception, deployment: Deployment) -> GatewayError:
    """Return `error` as a coded error. Its message omits the deployment's URL, because a tenant reads it."""
    if isinstance(error, EventTooLargeError):
        return GatewayError("response_too_large", f"The gateway stopped reading from {deployment}: {error}.")
    if isinstance(error, TimeoutError) and not isinstance(error, aiohttp.ConnectionTimeoutError):
        message = f"{deployment} sent no data within the timeout of {deployment.timeout_seconds:g} s."
        return GatewayError("provider_timeout", message)
    return GatewayError("provider_unavailable", f"The connection to {deployment} failed ({type(error).__name__}).")


def _build_headers(request: ProxyRequest, upstream_request: UpstreamRequest) -> dict[str, str]:
    is_messages_api = upstream_request.endpoint.protocol == "messages"
    headers = upstream_request.deployment.build_auth_headers(is_messages_api)
    if is_messages_api:
        headers |= ANTHROPIC_VERSION_HEADERS
    forwarded_prefixes: tuple[str, ...] = ("anthropic-", "openai-beta")
    if upstream_request.translation:
        forwarded_prefixes = ("anthropic-",) if is_messages_api else ()
    for name in request.headers:
        if name.startswith(forwarded_prefixes) and not _CREDENTIAL_HEADER_NAME.search(name):
            headers[name] = request.headers[name]
    return headers


def _build_body(request: ProxyRequest, upstream_request: UpstreamRequest) -> bytes:
    if upstream_request.translation:
        return msgspec.json.encode(upstream_request.body)
    deployment = upstream_request.deployment
    overrides: JsonObject = {**upstream_request.overrides} if upstream_request.overrides else {}
    if request.parameters.model not in (deployment.model, ""):
        overrides["model"] = deployment.model
    if upstream_request.adds_stream_usage:
        overrides |= build_stream_usage_override(request.body)
    return override_fields(request.raw_body, overrides) if overrides else request.raw_body


@lru_cache(maxsize=1024)
def _parse_url(url: str) -> URL:
    return URL(url, encoded=True)


@lru_cache(maxsize=64)
def _build_timeout(timeout_seconds: float) -> aiohttp.ClientTimeout:
    """Return a timeout for each read and none for the total, so that a long stream that is active never times out."""
    connect_timeout_seconds = min(timeout_seconds, _CONNECT_TIMEOUT_SECONDS)
    return aiohttp.ClientTimeout(total=None, sock_connect=connect_timeout_seconds, sock_read=timeout_seconds)


async def read_body(response: aiohttp.ClientResponse) -> bytes:
    chunks = []
    byte_count = 0
    while not response.content.at_eof():
        chunk = await response.content.readany()
        chunks.append(chunk)
        byte_count += len(chunk)
        if byte_count > _MAX_RESPONSE_BYTES:
            raise EventTooLargeError("the response exceeds the limit of 256 MiB")
    return b"".join(chunks)
