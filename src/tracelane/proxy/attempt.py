"""One request to one deployment, from its first byte to its immutable result."""

import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import aiohttp
import msgspec

from tracelane.errors import GatewayError
from tracelane.proxy.context import AttemptResult, CallError, ProxyRequest, RawHeaders
from tracelane.proxy.streaming import EventFilter, PassthroughFilter, UpstreamStream
from tracelane.proxy.upstream import (
    TRANSPORT_ERRORS,
    UpstreamClient,
    convert_transport_error,
    read_body,
    select_client_headers,
)
from tracelane.proxy.upstream_request import UpstreamRequest, remember_success, revise_upstream_request
from tracelens.core.outages import infer_error_status, is_provider_outage_status
from tracelens.llm.codec import UntranslatableResponseError, encode_tool_arguments
from tracelens.llm.json_values import JsonObject, as_dict, try_parse_json
from tracelens.llm.messages import ChatResponse, Message, Part, ReasoningPart, TextPart, ToolCallPart
from tracelens.llm.provider_errors import decode_provider_error, find_error_object, get_request_id, may_report_error
from tracelens.support.redaction import redact_bytes

if TYPE_CHECKING:
    from tracelens.llm.translation.translator import Translation

# Recording copies a response several times, so only the start of a longer text is recorded.
_MAX_RECORDED_CHARACTERS = 4 * 2**20
_JSON_CONTENT_TYPE = (b"content-type", b"application/json")
_ESTIMATE_HEADER = (b"x-tracelane-token-count", b"estimated")
_ADJUSTED_HEADER = b"x-tracelane-adjusted"


class ClientResponse(NamedTuple):
    status: int
    headers: RawHeaders
    raw_body: bytes
    body: JsonObject
    """The parsed `raw_body` of a success."""


class Attempt:
    """Its state is private and valid at every `await`, so `finish` returns a result after any cancellation."""

    def __init__(self, request: ProxyRequest, upstream_request: UpstreamRequest) -> None:
        self._request = request
        self._upstream_request = upstream_request
        self._deployment = upstream_request.deployment
        self._start_time = time.perf_counter()
        self._time_to_first_chunk_seconds: float | None = None
        self._may_be_billed = False
        self._error: CallError | None = None
        self._http_response: aiohttp.ClientResponse | None = None
        self._raw_body = b""
        self._body: JsonObject = {}
        self._response = ChatResponse()
        self._stream: UpstreamStream | None = None

    @property
    def is_stream(self) -> bool:
        return self._stream is not None

    @property
    def error(self) -> CallError | None:
        """The error that the provider has reported so far."""
        return self._error

    @property
    def response_headers(self) -> Mapping[str, str]:
        return self._http_response.headers if self._http_response else {}

    async def send(self, upstream: UpstreamClient, on_stream_accepted: Callable[[], None]) -> None:
        """Send the request, and read the whole response, or a stream up to its first content.

        Raise `GatewayError` if the provider sends neither that nor an error.
        """
        deployment = self._deployment
        original_request = self._upstream_request
        try:
            while not self._upstream_request.is_local:
                await self._exchange(upstream, on_stream_accepted)
                if not (self._error and self._revise_request(self._error)):
                    break
        except TRANSPORT_ERRORS as transport_error:
            error = convert_transport_error(transport_error, deployment)
            self._may_be_billed = self._may_be_billed and error.code != "provider_unavailable"
            raise error from None
        if self._error is None:
            remember_success(self._request, original_request, self._upstream_request)

    def build_client_response(self) -> ClientResponse:
        """Return the client's response, or raise `untranslatable_response`. A stream has no body."""
        if self._upstream_request.is_local:
            from tracelens.llm.translation.token_count import estimate_token_count

            body = estimate_token_count(self._request.body)
            return ClientResponse(200, [_JSON_CONTENT_TYPE, _ESTIMATE_HEADER], msgspec.json.encode(body), body)
        assert self._http_response is not None, "`send` has returned"
        status = self._http_response.status
        headers = select_client_headers(self._http_response)
        if adjusted_settings := self._upstream_request.adjusted_settings:
            headers.append((_ADJUSTED_HEADER, ", ".join(adjusted_settings).encode()))
        translation = self._upstream_request.translation
        if translation is None or self._stream:
            return ClientResponse(status, headers, self._raw_body, self._body)
        status, body = self._translate_body(translation, status)
        headers = [header for header in headers if header[0] != b"content-type"]
        return ClientResponse(status, [*headers, _JSON_CONTENT_TYPE], msgspec.json.encode(body), body)

    async def relay_stream(self, send: Callable[[bytes], Awaitable[None]]) -> bytes:
        """Pass the client's events to `send`, except for the final ones, which are returned.

        Raise `GatewayError` if the stream fails or ends prematurely.
        """
        stream = self._stream
        assert stream is not None, "`is_stream` is true"
        event_filter = stream.event_filter
        try:
            await stream.relay(send)
            if error_data := stream.find_error_data():
                self._read_error_event(error_data)
            if event_filter.is_ended or event_filter.decoder.is_finished:
                return event_filter.finish()
        except TRANSPORT_ERRORS as error:
            raise convert_transport_error(error, self._deployment) from None
        except UntranslatableResponseError as error:
            raise self._build_untranslatable_error(str(error)) from None
        raise GatewayError("stream_cut", f"{self._deployment} ended the stream before the response was complete.")

    def finish(self, error: CallError | None = None) -> AttemptResult:
        """Release the connection, and return the result. `error` is the cause, if the gateway ended the attempt."""
        http_response = self._http_response
        if http_response:
            http_response.release()  # closes the connection unless the response was read to its end
        response, has_final_usage, omitted_output_size = self._build_recorded_response()
        error = error or self._error
        if error is None and response.provider_error:
            error = CallError("provider_error", response.provider_error)
        return AttemptResult(
            self._deployment,
            self._upstream_request.endpoint.decoder,
            self._upstream_request.body,
            time.perf_counter() - self._start_time,
            self._time_to_first_chunk_seconds,
            http_response.status if http_response else None,
            get_request_id(http_response.headers) if http_response else None,
            self._may_be_billed or has_final_usage,
            response,
            has_final_usage,
            omitted_output_size,
            error,
            self._upstream_request.adjusted_settings,
        )

    async def _exchange(self, upstream: UpstreamClient, on_stream_accepted: Callable[[], None]) -> None:
        self._may_be_billed = True
        response = self._http_response = await upstream.send(self._request, self._upstream_request)
        self._may_be_billed = response.status < 300
        decoder = self._upstream_request.endpoint.decoder
        if response.status >= 300:
            self._raw_body = redact_bytes(await read_body(response))
            self._error = self._decode_error(self._raw_body)
        elif decoder.stream_decoder_type and response.content_type == "text/event-stream":
            self._stream = UpstreamStream(response, self._create_event_filter())
            on_stream_accepted()
            if error_data := await self._stream.read_leading_events():
                self._read_error_event(error_data)
                self._may_be_billed = False
            self._time_to_first_chunk_seconds = round(time.perf_counter() - self._request.start_perf_counter, 6)
        else:
            self._raw_body = redact_bytes(await read_body(response))
            self._body = as_dict(try_parse_json(self._raw_body))
            self._response = decoder.decode_response(self._body)
            # A stored response that failed is the correct result of a request to read it.
            is_error = may_report_error(self._raw_body) and find_error_object(self._body) is not None
            if is_error and self._request.resource is None:
                self._error = self._decode_error(self._raw_body)
                self._may_be_billed = bool(self._body.get("choices") or self._body.get("output"))

    def _revise_request(self, error: CallError) -> bool:
        """Replace the upstream request if another form avoids `error`, and return whether it was replaced."""
        provider_error = error.provider_error
        if self._stream or provider_error is None:
            return False
        revised_request = revise_upstream_request(self._request, self._upstream_request, provider_error, self._raw_body)
        if revised_request is None:
            return False
        self._upstream_request = revised_request
        self._error = None
        self._raw_body = b""
        return True

    def _create_event_filter(self) -> EventFilter:
        upstream_request = self._upstream_request
        if upstream_request.translation:
            return upstream_request.translation.create_stream_translator()
        decoder_type = upstream_request.endpoint.decoder.stream_decoder_type
        assert decoder_type is not None, "only an endpoint with a stream decoder is read as a stream"
        return PassthroughFilter(decoder_type(self._request.parameters), upstream_request.adds_stream_usage)

    def _read_error_event(self, data: bytes) -> None:
        self._error = self._decode_error(redact_bytes(data))
        self._response = self._upstream_request.endpoint.decoder.decode_response(as_dict(try_parse_json(data)))

    def _decode_error(self, raw_body: bytes) -> CallError:
        """Return the provider's error. Inside a success, its code is the status with which it is usually sent."""
        assert self._http_response is not None, "the provider has responded"
        status = self._http_response.status
        error = decode_provider_error(raw_body, status, self._http_response.headers)
        if status >= 300:
            return CallError(str(status), error.message, error)
        inferred_status = infer_error_status(error.code, error.type)
        if inferred_status is None:
            is_outage = bool(self._stream or self._response.provider_error)
        else:
            is_outage = is_provider_outage_status(inferred_status)
        return CallError("provider_error" if is_outage else str(inferred_status or status), error.message, error)

    def _translate_body(self, translation: Translation, status: int) -> tuple[int, JsonObject]:
        if self._error:
            provider_error = self._error.provider_error
            assert provider_error is not None, "only the provider's errors are stored in `_error`"
            if status < 300:
                status = infer_error_status(provider_error.code, provider_error.type) or 502
            return translation.translate_error(status, self._raw_body)
        try:
            return status, translation.translate_response(self._body)
        except UntranslatableResponseError as error:
            raise self._build_untranslatable_error(str(error)) from None

    def _build_untranslatable_error(self, reason: str) -> GatewayError:
        message = f"The response of {self._deployment} cannot be translated to the client's protocol. {reason}"
        return GatewayError("untranslatable_response", message)

    def _build_recorded_response(self) -> tuple[ChatResponse, bool, int]:
        """Return the values of `AttemptResult.response`, `has_final_usage` and `omitted_output_size`."""
        if self._stream is None:
            is_unparsed = not (self._body or self._error)
            return self._response, self._response.usage is not None, len(self._raw_body) if is_unparsed else 0
        decoder = self._stream.finish_decoding()
        response = decoder.build_response()
        has_final_usage = decoder.has_final_usage and response.usage is not None
        if self._response.usage:  # from an error event, which the stream's decoder does not read
            response.usage = self._response.usage
            has_final_usage = True
        omitted_size = decoder.omitted_character_count
        if self._stream.byte_count > _MAX_RECORDED_CHARACTERS:
            response, truncated_size = _truncate_response(response)
            omitted_size += truncated_size
        return response, has_final_usage, omitted_size


def _truncate_response(response: ChatResponse) -> tuple[ChatResponse, int]:
    """Return `response` with at most `_MAX_RECORDED_CHARACTERS` of text and arguments, and the number removed."""
    total_size = 0
    choices = []
    for choice in response.choices:
        parts: list[Part] = []
        for part in choice.message.parts:
            remaining_size = max(_MAX_RECORDED_CHARACTERS - total_size, 0)
            if isinstance(part, TextPart | ReasoningPart) and part.text:
                total_size += len(part.text)
                parts.append(replace(part, text=part.text[:remaining_size]))
            elif isinstance(part, ToolCallPart):
                arguments = encode_tool_arguments(part)
                total_size += len(arguments)
                is_truncated = len(arguments) > remaining_size
                parts.append(replace(part, arguments=arguments[:remaining_size]) if is_truncated else part)
            else:
                parts.append(part)
        choices.append(replace(choice, message=Message(choice.message.role, parts)))
    return replace(response, choices=choices), max(total_size - _MAX_RECORDED_CHARACTERS, 0)
