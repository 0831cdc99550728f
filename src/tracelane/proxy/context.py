"""The immutable data that the proxy's stages exchange: the request, each attempt's result, and the finished call."""

import re
import time
from collections.abc import Mapping, Sequence
from random import getrandbits
from typing import NamedTuple, Protocol

from tracelane.conventions import TRACE_ID_HEADER, TRACEPARENT_HEADER
from tracelane.providers.deployments import Deployment
from tracelane.providers.endpoints import ApiEndpoint
from tracelane.store.keys import ApiKey
from tracelens.core.outages import is_outage_code
from tracelens.llm.codec import NO_FALLBACK_HEADER, ProtocolDecoder
from tracelens.llm.json_values import JsonObject
from tracelens.llm.messages import ChatResponse, RequestParameters
from tracelens.llm.provider_errors import ProviderError

type RawHeaders = list[tuple[bytes, bytes]]

_TRACEPARENT = re.compile(r"(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-[0-9a-f]{2}(?:-.*)?")
_TRACE_ID = re.compile(r"(?!0{32})[0-9a-f]{32}")


class ResourceTarget(NamedTuple):
    """The target of a request to a stored response or a conversation."""

    method: str
    path: str
    """Relative to the provider's base URL, and percent-encoded."""
    query: tuple[tuple[str, str], ...]
    id: str | None
    """That of the response or conversation, or None if the request creates a conversation."""


class ProxyRequest(NamedTuple):
    endpoint: ApiEndpoint
    api_key: ApiKey
    raw_body: bytes
    body: JsonObject
    """Only `endpoint.decoder` reads it."""
    parameters: RequestParameters
    headers: Mapping[str, str]
    is_beta: bool
    allow_fallbacks: bool
    """If false, only the deployments of the requested model are tried."""
    trace_id: str
    parent_span_id: str | None
    span_id: str
    start_time_ns: int
    start_perf_counter: float
    resource: ResourceTarget | None = None


class CallError(NamedTuple):
    code: str
    """A gateway error code, or the provider's HTTP status."""
    message: str
    provider_error: ProviderError | None = None
    """Set if the provider reported the error. Secrets are redacted from it."""

    @property
    def is_outage(self) -> bool:
        return is_outage_code(self.code)


class AttemptResult(NamedTuple):
    """The result of one request to one deployment, however it ended."""

    deployment: Deployment
    decoder: ProtocolDecoder
    """The provider's protocol, which differs from `request.endpoint.decoder` after a translation."""
    request_body: JsonObject
    """The request in the provider's protocol. Its `model` can be an alias of `deployment.model`."""
    duration_seconds: float
    time_to_first_chunk_seconds: float | None
    """From the start of the call."""
    status: int | None
    """The HTTP status from the provider, or None if it sent none."""
    request_id: str | None
    """The provider's id for the request."""
    may_be_billed: bool
    """Whether the provider may have started to generate a response."""
    response: ChatResponse
    """What `decoder` read of the response, which is empty or partial after an error."""
    has_final_usage: bool
    """Whether `response.usage` is the provider's count for the whole response."""
    omitted_output_size: int
    """The length of the output that was received, but that `response` omits."""
    error: CallError | None
    adjusted_settings: Sequence[str] = ()
    """The names of the request's settings that the gateway changed or omitted for this deployment."""


class FinishedCall(NamedTuple):
    """An admitted call that has ended. The record is built from this."""

    request: ProxyRequest
    reservation_id: str | None
    attempts: tuple[AttemptResult, ...]
    """At least one. Each but the last has an `error`."""
    error: CallError | None
    """The last attempt's error, unless the call ended between two attempts."""


class ResponseSink(Protocol):
    """Receives the response: an HTTP client, or an eval run."""

    async def start(self, status: int, headers: RawHeaders) -> None: ...

    async def send(self, body: bytes, is_last: bool) -> None: ...

    def on_record(self, call: FinishedCall, cost_usd: float | None) -> None:
        """Receive the call's result when its record is queued, which also happens after a cancellation."""


def create_request(
    endpoint: ApiEndpoint,
    api_key: ApiKey,
    raw_body: bytes,
    body: JsonObject,
    headers: Mapping[str, str],
    is_beta: bool = False,
    allow_fallbacks: bool = True,
) -> ProxyRequest:
    """Return a request that starts now. `body` is the parsed `raw_body`, and `headers` has lowercase names."""
    parameters = endpoint.decoder.decode_parameters(body)
    trace_id, parent_span_id = parse_trace_context(headers)
    span_id = f"{getrandbits(64) or 1:016x}"
    if NO_FALLBACK_HEADER in headers and headers[NO_FALLBACK_HEADER].lower() not in ("false", "0"):
        allow_fallbacks = False
    return ProxyRequest(
        endpoint,
        api_key,
        raw_body,
        body,
        parameters,
        headers,
        is_beta,
        allow_fallbacks,
        trace_id,
        parent_span_id,
        span_id,
        time.time_ns(),
        time.perf_counter(),
    )


def parse_trace_context(headers: Mapping[str, str]) -> tuple[str, str | None]:
    """Return the trace id and parent span id in `headers`, or a new trace id if they have no valid one."""
    if TRACEPARENT_HEADER in headers and (match := _TRACEPARENT.fullmatch(headers[TRACEPARENT_HEADER])):
        return match[1], match[2]
    if TRACE_ID_HEADER in headers:
        trace_id = headers[TRACE_ID_HEADER].replace("-", "").lower()
        if _TRACE_ID.fullmatch(trace_id):
            return trace_id, None
    # Ids with a timestamp prefix are adjacent in the index, so a commit writes one index page instead of many.
    return f"{time.time_ns() // 1_000_000:012x}{getrandbits(80):020x}", None
