"""Translates one call: its request for the provider, and the response, stream or error for the client."""

import json
import secrets
from dataclasses import replace
from functools import cache
from itertools import takewhile

from tracelens.core.outages import infer_error_status
from tracelens.llm.anthropic_messages import AnthropicMessagesCodec
from tracelens.llm.codec import (
    SYSTEM_ROLES,
    Codec,
    UntranslatableError,
    UntranslatableResponseError,
    decode_tool_call,
    merge_consecutive_messages,
)
from tracelens.llm.json_values import JsonObject, as_list, as_str
from tracelens.llm.messages import (
    ChatRequest,
    ChatResponse,
    Choice,
    FinishReason,
    Message,
    Part,
    PartDelta,
    ReasoningPart,
    StreamEventKind,
    TextPart,
    ToolCallPart,
)
from tracelens.llm.openai_chat import OpenAIChatCodec
from tracelens.llm.provider_errors import decode_provider_error
from tracelens.llm.sse import get_event_data, split_events
from tracelens.llm.translation.adjustments import TranslationOptions, adjust_request, list_unencoded_settings
from tracelens.llm.translation.part_sequencer import PartSequencer, check_output_part
from tracelens.llm.translation.request_schemas import SCHEMAS_BY_PATH
from tracelens.llm.translation.tools import ToolMapping, restore_arguments
from tracelens.llm.translation.validation import Rule, find_path, require_object


class Translation:
    def __init__(
        self, client_codec: Codec, provider_codec: Codec, body: JsonObject, options: TranslationOptions
    ) -> None:
        self.client_codec = client_codec
        self.provider_codec = provider_codec
        self.options = options
        self.tool_mapping = ToolMapping(options.requires_short_call_ids)
        self.echoed_fields = client_codec.get_echoed_fields(body)
        request = client_codec.decode_complete_request(body)
        self.client_parameters = request.parameters
        self.adjusted_settings: set[str] = set()
        """The names of the settings that the provider does not get as the client sent them."""
        self.provider_body = self._encode_request(request)
        self.settings = request.settings
        self._messages = request.messages

    @property
    def has_reasoning(self) -> bool:
        return any(isinstance(part, ReasoningPart) for message in self._messages for part in message.parts)

    def translate_response(self, body: JsonObject) -> JsonObject:
        """Return the client's form of a successful response. Raise `UntranslatableResponseError` if it has none."""
        if not self.provider_codec.has_response_message(body):
            raise UntranslatableResponseError("The provider's response contains no message.")
        response = self.provider_codec.decode_complete_response(body)
        parts = [self._restore_part(part) for part in response.choices[0].message.parts if part != TextPart("")]
        client_response = self.convert_response(response, parts, self.create_response_id())
        return self.client_codec.encode_response(client_response) | self.echoed_fields

    def translate_error(self, status: int, body: JsonObject | bytes) -> tuple[int, JsonObject]:
        """Return the status and the body with which the client's protocol reports the provider's error."""
        raw_body = body if isinstance(body, bytes) else json.dumps(body).encode()
        return self.client_codec.encode_provider_error(status, decode_provider_error(raw_body, status, {}))

    def create_stream_translator(self) -> StreamTranslator:
        return StreamTranslator(self)

    def create_response_id(self) -> str:
        """Return a new id. Some providers repeat theirs, and clients merge messages that share one."""
        return self.client_codec.response_id_prefix + secrets.token_hex(16)

    def convert_response(self, response: ChatResponse, parts: list[Part], response_id: str) -> ChatResponse:
        """Return the provider's `response` with the translated `parts`, and the client's finish reason."""
        if len(response.choices) != 1:
            raise UntranslatableResponseError(f"Expected 1 choice from the provider, got {len(response.choices)}.")
        (choice,) = response.choices
        message = Message("assistant", parts)
        reason = self._decode_finish_reason(choice, message)
        stop_sequence = choice.stop_sequence if reason is FinishReason.STOP_SEQUENCE else None
        client_choice = Choice(message, self.client_codec.encode_finish_reason(reason), stop_sequence=stop_sequence)
        return ChatResponse(response_id, response.model or self.options.model, [client_choice], response.usage)

    def _encode_request(self, request: ChatRequest) -> JsonObject:
        options = self.options
        request.parameters = replace(
            request.parameters, model=options.model, include_stream_usage=options.accepts_stream_options
        )
        self.tool_mapping.convert_request(request)
        _normalize_messages(request)
        self.adjusted_settings = adjust_request(request, self.provider_codec, options)
        body = self.provider_codec.encode_request(request)
        self.adjusted_settings |= list_unencoded_settings(request, self.provider_codec, body)
        return body

    def _restore_part(self, part: Part) -> Part:
        if not isinstance(part, ToolCallPart):
            return check_output_part(part)
        call = self.tool_mapping.restore_call(part)
        arguments = restore_arguments(call)
        call.arguments = arguments if call.is_freeform else decode_tool_call(None, None, arguments).arguments
        return call

    def _decode_finish_reason(self, choice: Choice, message: Message) -> FinishReason:
        if choice.provider_error:
            raise UntranslatableResponseError(choice.provider_error)
        name = as_str(choice.finish_reason).lower()
        reason = self.provider_codec.finish_reasons.get(name) if name else FinishReason.END
        if reason is None:
            raise UntranslatableResponseError(f"The provider ended its output for the reason {name[:100]!r}.")
        if reason in (FinishReason.TOKEN_LIMIT, FinishReason.FILTERED):
            return reason
        # The content decides, because many servers report "stop" after tool calls.
        if message.tool_calls:
            return FinishReason.TOOL_CALLS
        if message.refusal and isinstance(self.client_codec, AnthropicMessagesCodec):
            return FinishReason.FILTERED  # that protocol marks a refusal only by its stop reason
        is_requested_stop = choice.stop_sequence in as_list(self.provider_body.get("stop"))
        return FinishReason.STOP_SEQUENCE if is_requested_stop else FinishReason.END


class StreamTranslator:
    """Translates a provider's events as they arrive. Only `finish` returns terminal events."""

    def __init__(self, translation: Translation) -> None:
        decoder_type = translation.provider_codec.stream_decoder_type
        assert decoder_type is not None, "every chat protocol streams"
        self.decoder = decoder_type(translation.provider_codec.decode_parameters(translation.provider_body))
        """Has decoded every event so far, so it can also build the call's record."""
        self.is_ended = False
        """Whether the provider's end event or error event has arrived."""
        self._translation = translation
        self._deltas: list[PartDelta] = []
        self.decoder.deltas = self._deltas
        self._error_data: bytes | None = None
        self._is_started = False
        header = ChatResponse(translation.create_response_id(), translation.options.model)
        encoder_type = translation.client_codec.stream_encoder_type
        self._encoder = encoder_type(translation.client_parameters, header, translation.echoed_fields)
        self._sequencer = PartSequencer(self._encoder, translation.tool_mapping)

    def feed(self, events: bytes) -> bytes:
        """Return the client's events for the complete `events`, or a keep-alive if they add no output.

        Raise `UntranslatableResponseError` for output that the client's protocol cannot express.
        """
        for event in split_events(events):
            if not self.is_ended:
                self._decode_event(get_event_data(event))
        output = self._start_stream() + b"".join([self._sequencer.add_delta(*delta) for delta in self._deltas])
        self._deltas.clear()
        return output if output or self.is_ended else self._encoder.keep_alive()

    def finish(self) -> bytes:
        """Return the terminal events, once the provider's output is complete or its stream has an error."""
        if self._error_data is not None:
            error = decode_provider_error(self._error_data, 200, {})
            return self._encode_error(infer_error_status(error.code, error.type) or 500, self._error_data)
        response = self.decoder.build_response()
        if response.provider_error:
            return self._encode_error(500, {"error": {"message": response.provider_error}})
        events = self._start_stream() + self._sequencer.close_parts()
        response = self._translation.convert_response(response, self._sequencer.closed_parts, self._encoder.response.id)
        return events + self._encoder.end_stream(response)

    def _encode_error(self, status: int, error_body: JsonObject | bytes) -> bytes:
        _, client_body = self._translation.translate_error(status, error_body)
        return self._start_stream() + self._encoder.fail_stream(client_body)

    def _decode_event(self, data: bytes) -> None:
        event = self.decoder.decode_event(data)
        if event.kind is StreamEventKind.END:
            self.is_ended = True
        elif event.kind is StreamEventKind.ERROR:
            self.is_ended = True
            self._error_data = data

    def _start_stream(self) -> bytes:
        if self._is_started:
            return b""
        self._is_started = True
        return self._encoder.start_stream()


def create_translation(
    client_codec: Codec, provider_codec: Codec, body: JsonObject, options: TranslationOptions
) -> Translation:
    """Translate the request `body` without changing it. Raise `UntranslatableError` with the path of a field."""
    _build_request_rule(client_codec.path)(body)
    if isinstance(provider_codec, OpenAIChatCodec):
        provider_codec = OpenAIChatCodec(use_max_completion_tokens=options.use_max_completion_tokens)
    try:
        return Translation(client_codec, provider_codec, body, options)
    except UntranslatableError as error:
        raise UntranslatableError(_locate_error(error, client_codec, body), error.reason) from None


@cache
def _build_request_rule(path: str) -> Rule:
    schema = SCHEMAS_BY_PATH[path]
    return require_object(*schema.required_names, **schema.fields)


def _locate_error(error: UntranslatableError, client_codec: Codec, body: JsonObject) -> str:
    """Return the path in `body` of the part or the setting that an encoder rejected."""
    if error.source is not None:
        return find_path(body, error.source) or error.field
    path = SCHEMAS_BY_PATH[client_codec.path].setting_paths.get(error.field, error.field)
    return path.format(last_index=len(as_list(body.get("messages"))) - 1)


def _normalize_messages(request: ChatRequest) -> None:
    """Leave one system prompt and alternating roles, which is all that many chat templates accept."""
    leading_messages = list(takewhile(lambda message: message.role in SYSTEM_ROLES, request.messages))
    request.system += [part for message in leading_messages for part in message.parts]
    messages = [
        _convert_system_message(message) if message.role in SYSTEM_ROLES else message
        for message in request.messages[len(leading_messages) :]
    ]
    request.messages = merge_consecutive_messages([message for message in messages if message.parts])


def _convert_system_message(message: Message) -> Message:
    """Return a later system message as user text. Moving it to the system prompt would invalidate the prompt cache."""
    parts = [part for part in message.parts if isinstance(part, TextPart) and part.text]
    return Message("user", [replace(part, text=f"<system>\n{part.text}\n</system>") for part in parts])
