"""OpenAI's Chat Completions API, and its Embeddings API, which reports usage in the same way."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, ClassVar

from tracelens.core.outages import ERROR_FINISH_REASON
from tracelens.llm import openai_chat_encoder as encoder
from tracelens.llm.codec import (
    CHAT_SIGNATURE_PREFIX,
    Codec,
    ProtocolDecoder,
    StreamDecoder,
    decode_cache_control,
    decode_content,
    decode_content_block,
    decode_error_event,
    decode_error_message,
    decode_file,
    decode_text,
    decode_tool_call,
    decode_tool_result,
    set_cache_control,
)
from tracelens.llm.error_bodies import encode_openai_error
from tracelens.llm.json_values import (
    JsonObject,
    as_count,
    as_dict,
    as_dict_list,
    as_str,
    drop_none_values,
    is_json_object,
)
from tracelens.llm.messages import (
    CONTENT_EVENT,
    USAGE_EVENT,
    ChatRequest,
    ChatResponse,
    Choice,
    FinishReason,
    MediaPart,
    Message,
    OpaquePart,
    Part,
    PartDelta,
    ReasoningPart,
    RequestParameters,
    StreamEvent,
    TextPart,
    ToolCallPart,
)
from tracelens.llm.provider_errors import ProviderError, find_error_object
from tracelens.llm.settings import GenerationSettings, Tool, decode_openai_settings, decode_openai_tool
from tracelens.llm.sse import encode_event
from tracelens.llm.usage import decode_chat_usage

_UNTYPED_OUTPUT_FIELDS = ("audio", "images", "function_call")
_MAX_TOKENS_REJECTION = re.compile(r"(?i)\b(?:use|send|pass|specify) \W{0,2}max_completion_tokens")
_INCOMPLETE_FINISH_REASONS = ("length", "content_filter")


@dataclass(slots=True)
class _ToolCallBuffer:
    index: Any
    id: Any
    position: int
    name: Any = None
    argument_fragments: list[str] = field(default_factory=list)


@dataclass(slots=True)
class _ChoiceBuffer:
    text_fragments: list[str] = field(default_factory=list)
    tool_calls: list[_ToolCallBuffer] = field(default_factory=list)
    finish_reason: Any = None
    error: Any = None
    stop_sequence: str | None = None

    def add_tool_call_delta(self, delta: JsonObject, deltas: list[PartDelta] | None) -> None:
        function = as_dict(delta.get("function"))
        call = self._find_tool_call(delta, function)
        if call is None:
            call = _ToolCallBuffer(delta.get("index"), None, len(self.tool_calls))
            self.tool_calls.append(call)
        call.id = call.id or delta.get("id")
        call.name = call.name or function.get("name")
        arguments = function.get("arguments")
        fragment = json.dumps(arguments) if arguments and isinstance(arguments, dict) else as_str(arguments)
        if fragment:
            call.argument_fragments.append(fragment)
        if deltas is not None:
            deltas += [(f"state {call.position}", part) for part in _decode_call_state(delta)]
            deltas.append((call.position, ToolCallPart(call.id, call.name, fragment)))

    def _find_tool_call(self, delta: JsonObject, function: JsonObject) -> _ToolCallBuffer | None:
        """Return the call that `delta` continues. Some providers give every call one index, or no index or id."""
        index = delta.get("index")
        call_id = delta.get("id")
        for call in reversed(self.tool_calls):
            if call.index != index or (call_id and call.id and call_id != call.id):
                continue
            if not function.get("name") or not call.name or (call_id and call.id):
                return call
            # Some providers repeat the name in every delta, so it starts a call only after complete arguments.
            is_repeated = function["name"] == call.name and not function.get("arguments") and index is not None
            return call if is_repeated or not is_json_object(call.argument_fragments) else None
        return None

    def build_choice_body(self) -> JsonObject:
        tool_calls = [
            {"id": call.id, "function": {"name": call.name, "arguments": "".join(call.argument_fragments)}}
            for call in self.tool_calls
        ]
        message = {"role": "assistant", "content": "".join(self.text_fragments), "tool_calls": tool_calls}
        return {"message": message, "finish_reason": self.finish_reason, "error": self.error}


class _ChatStreamDecoder(StreamDecoder):
    control_event_pattern = re.compile(rb'\[DONE]|"error"|"usage"(?!:\s?null)')

    def __init__(self, parameters: RequestParameters) -> None:
        super().__init__(parameters)
        self._first_chunk: JsonObject = {}
        self._usage_fields: JsonObject = {}
        self._choices: dict[int, _ChoiceBuffer] = defaultdict(_ChoiceBuffer)

    def build_response(self) -> ChatResponse:
        choices = [buffer.build_choice_body() for _, buffer in sorted(self._choices.items())]
        response = _decode_response(self._first_chunk | self._usage_fields | {"choices": choices})
        if self.deltas is not None and 0 in self._choices:
            response.choices[0].stop_sequence = self._choices[0].stop_sequence
        return response

    def _decode_payload(self, payload: JsonObject) -> StreamEvent:
        if payload.get("error"):
            return decode_error_event(payload)
        if ("message" in payload or "x_groq" in payload) and (error := find_error_object(payload)):
            return decode_error_event(error)  # vLLM's, Mistral's or Groq's
        if not self._first_chunk.get("id"):
            self._first_chunk = payload
        choices = as_dict_list(payload.get("choices"))
        for choice in choices:
            self._add_choice_delta(choice)
        usage = payload.get("usage")
        if not usage and "x_groq" in payload:
            usage = as_dict(payload["x_groq"]).get("usage")
        if not usage:
            return CONTENT_EVENT
        self._usage_fields = drop_none_values({"usage": usage, "service_tier": payload.get("service_tier")})
        self.has_final_usage = self.is_finished
        return CONTENT_EVENT if choices else USAGE_EVENT

    def _add_choice_delta(self, choice: JsonObject) -> None:
        buffer = self._choices[as_count(choice.get("index"))]
        delta = as_dict(choice.get("delta"))
        content = delta.get("content") or delta.get("refusal")
        if isinstance(content, list):
            self._add_content_blocks(buffer, content)
        else:
            buffer.text_fragments.append(as_str(content))
        if reasoning := delta.get("reasoning_content") or delta.get("reasoning"):
            self.omitted_character_count += len(as_str(reasoning))
        if self.deltas is not None:
            self.deltas += [(type(part).__name__, part) for part in _decode_output(delta)]
            buffer.stop_sequence = _decode_stop_sequence(choice) or buffer.stop_sequence
        if "tool_calls" in delta:
            for call_delta in as_dict_list(delta["tool_calls"]):
                buffer.add_tool_call_delta(call_delta, self.deltas)
        buffer.finish_reason = choice.get("finish_reason") or buffer.finish_reason
        if buffer.finish_reason:
            buffer.error = choice.get("error") or buffer.error
            finished_count = sum(1 for other in self._choices.values() if other.finish_reason)
            self.is_finished = finished_count >= max(self.parameters.choice_count, len(self._choices))

    def _add_content_blocks(self, buffer: _ChoiceBuffer, blocks: list[Any]) -> None:
        for block in as_dict_list(blocks):
            buffer.text_fragments.append(as_str(block.get("text")))
            self.omitted_character_count += len(decode_text(block.get("thinking")))


class OpenAIChatCodec(Codec):
    path = "/chat/completions"
    stream_decoder_type = _ChatStreamDecoder
    stream_encoder_type = encoder.ChatStreamEncoder
    response_id_prefix = "chatcmpl-"
    finish_reasons: ClassVar = {
        "stop": FinishReason.END,
        "tool_calls": FinishReason.TOOL_CALLS,
        "length": FinishReason.TOKEN_LIMIT,
        "content_filter": FinishReason.FILTERED,
        # Those of compatible servers
        **dict.fromkeys(("eos", "eos_token", "end_turn", "stop_sequence", "function_call"), FinishReason.END),
        **dict.fromkeys(("model_length", "max_tokens"), FinishReason.TOKEN_LIMIT),
    }

    def __init__(self, *, use_max_completion_tokens: bool = False) -> None:
        """OpenAI's newer models accept only `max_completion_tokens`, and many compatible servers only `max_tokens`."""
        self._encoded_limit_field = "max_completion_tokens" if use_max_completion_tokens else "max_tokens"

    def decode_parameters(self, body: JsonObject) -> RequestParameters:
        parameters = super().decode_parameters(body)
        if "max_completion_tokens" in body:
            token_limit = max(parameters.max_output_tokens or 0, as_count(body["max_completion_tokens"]))
            parameters.max_output_tokens = token_limit or None
        if "n" in body:
            parameters.choice_count = max(as_count(body["n"]), 1)
        if parameters.stream:
            parameters.include_stream_usage = bool(as_dict(body.get("stream_options")).get("include_usage"))
        return parameters

    def decode_request(self, body: JsonObject, parameters: RequestParameters | None = None) -> ChatRequest:
        messages = [_decode_message(message) for message in as_dict_list(body.get("messages"))]
        request = ChatRequest(parameters or self.decode_parameters(body), messages, [], body.get("tools"))
        if "response_format" in body:
            request.response_schema = as_dict(as_dict(body["response_format"]).get("json_schema")).get("schema")
        return request

    def decode_complete_request(self, body: JsonObject) -> ChatRequest:
        request = self.decode_request(body | {"messages": []})
        request.messages = [decode_complete_message(message) for message in body["messages"]]
        request.settings = _decode_settings(body)
        return request

    def encode_request(self, request: ChatRequest) -> JsonObject:
        body = encoder.encode_request(request, self._encoded_limit_field)
        if request.parameters.stream and request.parameters.include_stream_usage:
            body |= build_stream_usage_override(body)
        return body

    def decode_response(self, body: JsonObject) -> ChatResponse:
        return _decode_response(body)

    def decode_complete_response(self, body: JsonObject) -> ChatResponse:
        response = _decode_response(body)
        for choice, fields in zip(response.choices, as_dict_list(body.get("choices")), strict=True):
            message = as_dict(fields.get("message"))
            parts = _decode_output(message)
            for call in as_dict_list(message.get("tool_calls")):
                parts += [*_decode_call_state(call), _decode_tool_call(call)]
            choice.message = Message("assistant", parts)
            choice.stop_sequence = _decode_stop_sequence(fields)
        return response

    def encode_response(self, response: ChatResponse) -> JsonObject:
        return encoder.encode_response(response)

    def encode_provider_error(self, status: int, error: ProviderError) -> tuple[int, JsonObject]:
        return encode_openai_error(status, error)

    def has_response_message(self, body: JsonObject) -> bool:
        choices = as_dict_list(body.get("choices"))
        return bool(choices) and isinstance(choices[0].get("message"), dict)

    def encode_error_event(self, error_body: JsonObject, sequence_number: int = 0) -> bytes:
        return encode_event(error_body)


class OpenAIEmbeddingsDecoder(ProtocolDecoder):
    """Reads each input text as a user message. The vectors of a response are not decoded."""

    path = "/embeddings"

    def decode_parameters(self, body: JsonObject) -> RequestParameters:
        parameters = super().decode_parameters(body)
        parameters.max_output_tokens = 0
        return parameters

    def decode_request(self, body: JsonObject, parameters: RequestParameters | None = None) -> ChatRequest:
        inputs = body.get("input")
        texts = [text for text in inputs if isinstance(text, str)] if isinstance(inputs, list) else [as_str(inputs)]
        messages = [Message("user", decode_content(text)) for text in texts]
        return ChatRequest(parameters or self.decode_parameters(body), messages, tools=body.get("tools"))

    def decode_response(self, body: JsonObject) -> ChatResponse:
        return ChatResponse(model=as_str(body.get("model")), usage=decode_chat_usage(body))


def build_stream_usage_override(body: JsonObject) -> JsonObject:
    """Return the fields that make the stream of the request `body` end with its token usage."""
    return {"stream_options": as_dict(body.get("stream_options")) | {"include_usage": True}}


def is_stream_usage_rejection(status: int, raw_body: bytes) -> bool:
    """Return whether a response rejects the field that `build_stream_usage_override` sets."""
    return status in (400, 422) and b"stream_options" in raw_body


def is_max_tokens_rejection(status: int, error_message: str) -> bool:
    """Return whether a response rejects `max_tokens` because the model requires `max_completion_tokens`."""
    # A server that only names both fields may ignore the second, and would then generate without a limit.
    return status in (400, 422) and _MAX_TOKENS_REJECTION.search(error_message) is not None


def _decode_response(body: JsonObject) -> ChatResponse:
    usage = as_dict(body.get("usage"))
    return ChatResponse(
        as_str(body.get("id")),
        as_str(body.get("model")),
        [_decode_choice(choice) for choice in as_dict_list(body.get("choices"))],
        decode_chat_usage(body),
        (usage.get("prompt_tokens"), usage.get("completion_tokens")),
    )


def _decode_choice(choice: JsonObject) -> Choice:
    message = as_dict(choice.get("message"))
    finish_reason = choice.get("finish_reason")
    if finish_reason == ERROR_FINISH_REASON:
        error_message = decode_error_message(choice) or 'The provider ended the response with finish_reason "error".'
        return Choice(_decode_message(message), finish_reason, is_complete=False, provider_error=error_message)
    is_complete = finish_reason not in _INCOMPLETE_FINISH_REASONS and not message.get("refusal")
    return Choice(_decode_message(message), finish_reason, is_complete)


def _decode_message(message: JsonObject) -> Message:
    role = message.get("role")
    content = message.get("content")
    if role == "tool":
        return Message(role, [decode_tool_result(message.get("tool_call_id"), content)])
    if type(content) is str and content:  # the common case, without a function call
        parts: list[Part] = [TextPart(content)]
    elif content:
        parts = decode_content(content)
    else:
        parts = _decode_refusal(message["refusal"]) if "refusal" in message else []
    if "tool_calls" in message:
        for call in as_dict_list(message["tool_calls"]):
            parts.append(_decode_tool_call(call))
    return Message(role, parts)


def _decode_refusal(refusal: Any) -> list[Part]:
    if refusal and isinstance(refusal, str):
        return [TextPart(refusal, is_refusal=True)]
    return decode_content(refusal)


def _decode_tool_call(call: JsonObject) -> ToolCallPart:
    function = call.get("function")
    if type(function) is not dict:
        function = as_dict(call.get("custom"))
    arguments = function["arguments"] if "arguments" in function else function.get("input")
    return decode_tool_call(call.get("id"), function.get("name"), arguments)


def decode_complete_message(message: JsonObject) -> Message:
    """Return a message of a request with its media, cache breakpoints, reasoning and participant name."""
    role = message.get("role")
    content = message.get("content")
    if isinstance(content, list):
        parts = [set_cache_control(_decode_complete_block(block), block) for block in as_dict_list(content)]
    else:
        parts = decode_content(content)
    if role == "tool":
        result = decode_tool_result(message.get("tool_call_id"), as_str(content))
        if isinstance(content, list):
            result.content = parts
        return Message(role, [set_cache_control(result, message)])
    if (name := message.get("name")) and parts:
        if isinstance(parts[0], TextPart):
            parts[0].text = f"{name}: {parts[0].text}"
        else:
            parts.insert(0, TextPart(f"{name}:"))
    parts = [*_decode_thinking_blocks(message), *parts, *_decode_refusal(message.get("refusal"))]
    parts += [set_cache_control(_decode_tool_call(call), call) for call in as_dict_list(message.get("tool_calls"))]
    if parts:
        set_cache_control(parts[-1], message)
    return Message(role, parts)


def decode_tool(tool: JsonObject) -> Tool:
    fields = as_dict(tool.get("function") or tool.get("custom"))
    cache_control = decode_cache_control(tool) or decode_cache_control(fields)
    return decode_openai_tool(fields, is_freeform="custom" in tool)._replace(cache_control=cache_control)


def _decode_settings(body: JsonObject) -> GenerationSettings:
    response_format = as_dict(body.get("response_format"))
    stop = body.get("stop") or ()
    return decode_openai_settings(body, response_format | as_dict(response_format.get("json_schema")))._replace(
        tools=[decode_tool(tool) for tool in body.get("tools") or ()],
        stop_sequences=[stop] if isinstance(stop, str) else list(stop),
        reasoning_effort=body.get("reasoning_effort"),
        thinking=body.get("thinking"),
        verbosity=body.get("verbosity"),
    )


def _decode_complete_block(block: JsonObject) -> Part:
    match block.get("type"):
        case "image_url":
            image = as_dict(block.get("image_url"))
            url = as_str(image.get("url") or block.get("image_url"))
            return MediaPart("image", url, resolution=image.get("detail"), source=block)
        case "file":
            return decode_file(as_dict(block.get("file")), block)
        case "refusal":
            return TextPart(as_str(block.get("refusal")), is_refusal=True)
        case "thinking":  # Mistral's, which is not sent back
            return ReasoningPart(decode_text(block.get("thinking")), CHAT_SIGNATURE_PREFIX)
    return decode_content_block(block)


def _decode_thinking_blocks(message: JsonObject) -> list[Part]:
    return [
        ReasoningPart(block.get("thinking"), block.get("signature") or block.get("data"), "data" in block)
        for block in as_dict_list(message.get("thinking_blocks"))
    ]


def _decode_output(message: JsonObject) -> list[Part]:
    """Return the parts of a response's message, or of a delta of it, other than its tool calls."""
    parts: list[Part] = []
    for name in encoder.REASONING_FIELDS:
        if reasoning := as_str(message.get(name)):
            # The signature names the field, because a provider accepts its reasoning back only in that one.
            parts.append(ReasoningPart(reasoning, CHAT_SIGNATURE_PREFIX + name))
            break
    content = message.get("content")
    parts += (
        map(_decode_complete_block, as_dict_list(content)) if isinstance(content, list) else decode_content(content)
    )
    if refusal := message.get("refusal"):
        parts += _decode_refusal(refusal)
    for annotation in as_dict_list(message.get("annotations")):
        citation = as_dict(annotation.get("url_citation"))
        if citation:
            parts.append(TextPart(f"\n[{as_str(citation.get('title'))}]({as_str(citation.get('url'))})"))
        else:
            parts.append(OpaquePart("annotations", annotation))
    parts += [OpaquePart(name, message) for name in _UNTYPED_OUTPUT_FIELDS if message.get(name)]
    return parts


def _decode_call_state(call: JsonObject) -> list[Part]:
    """Return Gemini's thought signature, which it requires back on the same call, as reasoning without text."""
    if extra_content := as_dict(call.get("extra_content")):
        return [ReasoningPart("", encoder.CALL_STATE_PREFIX + json.dumps(extra_content))]
    return []


def _decode_stop_sequence(choice: JsonObject) -> str | None:
    """Return the matched sequence, which vLLM and SGLang report and OpenAI does not."""
    return as_str(choice.get("stop_reason") or choice.get("matched_stop")) or None
