"""The interface of a provider protocol, and the JSON shapes that all protocols share."""

import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cache
from itertools import groupby
from typing import Any, ClassVar

from tracelens.llm.json_values import JsonObject, as_count, as_dict, as_dict_list, as_str, try_parse_json
from tracelens.llm.messages import (
    END_EVENT,
    ChatRequest,
    ChatResponse,
    FinishReason,
    MediaPart,
    Message,
    OpaquePart,
    Part,
    PartDelta,
    ReasoningPart,
    RequestParameters,
    StreamEvent,
    StreamEventKind,
    TextPart,
    ToolCallPart,
    ToolResultPart,
)
from tracelens.llm.provider_errors import ProviderError
from tracelens.llm.sse import encode_event

STRUCTURED_OUTPUT_NAME = "reply"
SYSTEM_ROLES = ("system", "developer")
NO_FALLBACK_HEADER = "x-tracelane-no-fallback"
"""With this request header, the Traceward gateway uses only the requested model. Other servers ignore it."""

CHAT_SIGNATURE_PREFIX = "traceward-chat:"
"""Starts the signature of reasoning from a chat completion, which only that protocol accepts back."""

_encode_json = json.JSONEncoder(ensure_ascii=False).encode

_DONE_MARKER = b"[DONE]"
_MAX_ERROR_MESSAGE_LENGTH = 2000
_SAMPLING_FIELDS = ("temperature", "top_p", "top_k", "seed", "frequency_penalty", "presence_penalty")
_EXTERNAL_INPUT = re.compile(
    rb'"(previous_response_id|previous_message_id|conversation|prompt|file_id|file_url|image_url|url|mcp_servers'
    rb'|web_search_options)"\s*:'
    rb'|"(item_reference|mcp|web_search|web_fetch|file_search|code_interpreter|code_execution)\w*"'
)


class UntranslatableError(ValueError):
    """A request has a value that the provider's protocol cannot express."""

    def __init__(self, field: str, reason: str, source: JsonObject | None = None) -> None:
        super().__init__(field, reason)
        self.field = field
        """A JSON path in the request. An encoder sets the name of a neutral setting, or `source`, instead."""
        self.reason = reason
        self.source = source

    def __str__(self) -> str:
        return f"{self.field}: {self.reason}"


class UntranslatableResponseError(ValueError):
    """A provider's response has output that the client's protocol cannot express."""


class StreamDecoder(ABC):
    """Decodes the events of one stream, and assembles the response from them."""

    control_event_pattern: ClassVar[re.Pattern[bytes]]
    """Matches in every event that is not of the kind `CONTENT`, so a caller can defer decoding the others."""

    def __init__(self, parameters: RequestParameters) -> None:
        self.parameters = parameters
        self.is_finished = False
        """Whether the output is complete, even if no `END` event follows."""
        self.has_final_usage = False
        self.omitted_character_count = 0
        """The length of the output that was streamed and billed, but that `build_response` omits."""
        self.deltas: list[PartDelta] | None = None
        """If a caller sets a list, the decoder appends the output of each event to it."""

    def decode_event(self, data: bytes) -> StreamEvent:
        """Add the event with the SSE data `data` to the response, and return its meaning for the stream."""
        if data == _DONE_MARKER:
            return END_EVENT
        payload = try_parse_json(data)
        return self._decode_payload(payload if isinstance(payload, dict) else {})

    @abstractmethod
    def build_response(self) -> ChatResponse:
        """Return the response that the events so far amount to."""

    @abstractmethod
    def _decode_payload(self, payload: JsonObject) -> StreamEvent: ...


class StreamEncoder(ABC):
    """Encodes one stream, whose parts do not overlap. Each method returns server-sent events."""

    def __init__(self, parameters: RequestParameters, response: ChatResponse, echoed_fields: JsonObject) -> None:
        """`response` supplies the id and the model, and `echoed_fields` come from `Codec.get_echoed_fields`."""
        self.parameters = parameters
        self.response = response
        self.echoed_fields = echoed_fields

    @abstractmethod
    def start_stream(self) -> bytes: ...

    @abstractmethod
    def start_part(self, part: Part) -> bytes:
        """Open `part`, which has no text or arguments yet."""

    @abstractmethod
    def add_fragment(self, part: Part, fragment: str) -> bytes:
        """Extend the text or the arguments of the open `part`."""

    @abstractmethod
    def end_part(self, part: Part) -> bytes:
        """Close `part`, which is now complete."""

    @abstractmethod
    def end_stream(self, response: ChatResponse) -> bytes: ...

    @abstractmethod
    def fail_stream(self, error_body: JsonObject) -> bytes:
        """End the stream with `error_body`, which is in the protocol's format."""

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"


class ProtocolDecoder(ABC):
    """Decodes the requests and responses of one API. Its methods accept any JSON object."""

    path: ClassVar[str]
    """Relative to a base URL that ends in the API version."""
    stream_decoder_type: ClassVar[type[StreamDecoder] | None] = None
    """None if the API does not stream."""
    max_tokens_field: str = "max_tokens"

    def decode_parameters(self, body: JsonObject) -> RequestParameters:
        """Return the parameters of the request `body`, at a cost that does not depend on its messages."""
        sampling = {
            name: body[name] for name in _SAMPLING_FIELDS if name in body and isinstance(body[name], (int, float))
        }
        return RequestParameters(
            as_str(body.get("model")),
            as_count(body.get(self.max_tokens_field)) or None,
            sampling,
            body.get("stream") is True and self.stream_decoder_type is not None,
            bool(body.get("background")),
        )

    @abstractmethod
    def decode_request(self, body: JsonObject, parameters: RequestParameters | None = None) -> ChatRequest:
        """Return the whole request. Pass `parameters` if they are already decoded."""

    @abstractmethod
    def decode_response(self, body: JsonObject) -> ChatResponse: ...

    def encode_error_event(self, error_body: JsonObject, sequence_number: int = 0) -> bytes:
        """Return the server-sent event that ends a stream with `error_body`."""
        return encode_event(error_body, "error")


class Codec(ProtocolDecoder):
    """Decodes and encodes the requests and responses of one chat protocol."""

    stream_encoder_type: ClassVar[type[StreamEncoder]]
    response_id_prefix: ClassVar[str]
    finish_reasons: ClassVar[Mapping[str, FinishReason]]
    """The meaning of each finish reason. Of those with one meaning, the first is the one to encode."""

    @abstractmethod
    def decode_complete_request(self, body: JsonObject) -> ChatRequest:
        """Return the request with the details that a record omits. `body` must have passed its request schema."""

    def decode_complete_response(self, body: JsonObject) -> ChatResponse:
        """Return the response with the details that a record omits."""
        return self.decode_response(body)

    def encode_finish_reason(self, reason: FinishReason) -> str:
        """Return the protocol's value for `reason`, or for a normal end if it does not distinguish the two."""
        names = {meaning: name for name, meaning in reversed(list(self.finish_reasons.items()))}
        return names.get(reason) or names[FinishReason.END]

    def get_echoed_fields(self, request_body: JsonObject) -> JsonObject:
        """Return the fields of `request_body` that the protocol repeats in a response."""
        return {}

    @abstractmethod
    def encode_provider_error(self, status: int, error: ProviderError) -> tuple[int, JsonObject]:
        """Return the status and the body with which the protocol's own servers report `error`."""

    @abstractmethod
    def encode_request(self, request: ChatRequest) -> JsonObject:
        """Return the request's body. Raise `ValueError` for a part that the protocol cannot express."""

    @abstractmethod
    def encode_response(self, response: ChatResponse) -> JsonObject:
        """Return the response's body. Raise `ValueError` for a part that the protocol cannot express."""

    @abstractmethod
    def has_response_message(self, body: JsonObject) -> bool:
        """Return whether `body` contains the model's message, which `decode_response` does not require."""


def decode_content(content: Any) -> list[Part]:
    """Return the parts of `content`, which is a string or a list of content blocks."""
    if isinstance(content, str):
        return [TextPart(content)] if content else []
    return [decode_content_block(block) for block in as_dict_list(content)]


def decode_text(content: Any) -> str:
    """Return the joined text of `content`, which is a string or a list of content blocks."""
    return "".join(part.text for part in decode_content(content) if isinstance(part, TextPart))


def decode_content_block(block: JsonObject) -> Part:
    text = block.get("text")
    return TextPart(text) if isinstance(text, str) else OpaquePart(as_str(block.get("type")), block)


def decode_tool_call(call_id: Any, name: Any, arguments: Any) -> ToolCallPart:
    parsed_arguments = try_parse_json(arguments) if isinstance(arguments, str) else None
    return ToolCallPart(call_id, name, parsed_arguments if isinstance(parsed_arguments, dict) else arguments)


def decode_tool_result(call_id: Any, content: Any) -> ToolResultPart:
    return ToolResultPart(call_id, decode_content(content) if isinstance(content, list) else content)


def decode_cache_control(block: JsonObject) -> JsonObject | None:
    """Return the prompt cache breakpoint of `block`, which has Anthropic's or OpenAI's field for it."""
    if block.get("prompt_cache_breakpoint"):
        return {"type": "ephemeral"}
    return block.get("cache_control")


def set_cache_control(part: Part, block: JsonObject) -> Part:
    """Give `part` the breakpoint of `block`, if that has one, and return it."""
    if not isinstance(part, (ReasoningPart, OpaquePart)):
        part.cache_control = decode_cache_control(block) or part.cache_control
    return part


def decode_file(fields: JsonObject, source: JsonObject) -> MediaPart:
    """Return the file that `fields` describe in either of OpenAI's protocols."""
    url = as_str(fields.get("file_url") or fields.get("file_data"))
    if not fields.get("file_url") and not url.startswith("data:"):
        url = f"data:application/pdf;base64,{url}"
    return MediaPart("file", url, fields.get("filename"), source=source)


def merge_consecutive_messages(messages: list[Message]) -> list[Message]:
    """Return `messages` with one message for each run of a role.

    Tool results come first, in the order of their calls, because many chat templates match the two by position.
    """
    merged_messages: list[Message] = []
    call_positions: dict[str, int] = {}

    def get_position(part: Part) -> float:
        return call_positions.get(as_str(part.call_id), 0) if isinstance(part, ToolResultPart) else math.inf

    for (role, is_verbatim), run in groupby(messages, _get_merge_key):
        if is_verbatim:
            merged_messages += run
            continue
        merged = Message(role, [part for message in run for part in message.parts])
        if role == "assistant":
            call_positions |= {as_str(call.id): position for position, call in enumerate(merged.tool_calls)}
        else:
            merged.parts.sort(key=get_position)
        merged_messages.append(merged)
    return merged_messages


def _get_merge_key(message: Message) -> tuple[str | None, bool]:
    return "user" if message.role == "tool" else message.role, message.verbatim is not None


def encode_content(parts: list[Part], encode_part: Callable[[Part], JsonObject]) -> str | list[JsonObject]:
    """Return `parts` as a string if they are at most one text, and otherwise as a list of content blocks."""
    match parts:
        case []:
            return ""
        case [TextPart(text)]:
            return text
    return [encode_part(part) for part in parts]


def encode_content_block(part: Part, text_type: str = "text") -> JsonObject:
    if isinstance(part, TextPart):
        return {"type": text_type, "text": part.text}
    if isinstance(part, OpaquePart):
        return part.data
    raise ValueError(f"Expected a TextPart or an OpaquePart as message content, got a {type(part).__name__}.")


def encode_tool_arguments(call: ToolCallPart) -> str:
    if isinstance(call.arguments, str):
        return call.arguments
    return _encode_json({} if call.arguments is None else call.arguments)


def encode_sampling(parameters: RequestParameters, supported_names: tuple[str, ...]) -> dict[str, float]:
    """Return the sampling fields among `supported_names`. Raise `UntranslatableError` if another has an effect."""
    for name, value in parameters.sampling.items():
        is_default = name.endswith("_penalty") and value == 0
        if name not in supported_names and not is_default:
            raise UntranslatableError(name, "the provider's protocol has no such parameter. Remove it.")
    return {name: value for name, value in parameters.sampling.items() if name in supported_names}


def encode_tool_result_content(
    result: ToolResultPart, encode_part: Callable[[Part], JsonObject]
) -> str | list[JsonObject]:
    if isinstance(result.content, list):
        return [encode_part(part) for part in result.content]
    return result.content or ""


def encode_error(code: str, message: str, details: Mapping[str, object]) -> JsonObject:
    """Return an error body that both OpenAI's and Anthropic's clients can read."""
    return {"type": "error", "error": {"type": code, "code": code, "message": message, **details}}


def decode_error_message(body: JsonObject) -> str:
    """Return the first 2,000 characters of the message of an error response or event, or "" if it has none."""
    error = body.get("error") or as_dict(body.get("response")).get("error") or body
    message = as_str(error) or as_str(as_dict(error).get("message"))
    return message[:_MAX_ERROR_MESSAGE_LENGTH]


def decode_error_event(payload: JsonObject) -> StreamEvent:
    return StreamEvent(StreamEventKind.ERROR, decode_error_message(payload))


def is_complete_event_data(data: bytes) -> bool:
    """Return whether `data`, from an event without a terminator, arrived in full."""
    return data == _DONE_MARKER or bool(try_parse_json(data))


def references_external_input(raw_body: bytes) -> bool:
    """Return whether a request may use input that is not in it: earlier turns, files, linked images or hosted tools."""
    return _EXTERNAL_INPUT.search(raw_body) is not None


def override_fields(raw_body: bytes, overrides: JsonObject) -> bytes:
    """Return `raw_body` with the top-level fields `overrides` set.

    The other fields are copied as bytes, so no number or escape sequence changes its representation.
    """
    try:
        return _create_field_overrider()(raw_body, overrides)
    except ValueError:  # a lone surrogate, which only the standard library accepts
        return json.dumps(json.loads(raw_body) | overrides).encode()


@cache
def _create_field_overrider() -> Callable[[bytes, JsonObject], bytes]:
    import msgspec

    split_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
    return lambda raw_body, overrides: msgspec.json.encode(split_fields(raw_body) | overrides)
