"""Anthropic's Messages API, and its token counting API, which takes the same requests."""

import re
from collections import defaultdict
from dataclasses import replace
from typing import Any, ClassVar

from tracelens.llm import anthropic_messages_encoder as encoder, openai_chat
from tracelens.llm.codec import (
    Codec,
    ProtocolDecoder,
    StreamDecoder,
    decode_content,
    decode_content_block,
    decode_error_event,
    decode_tool_call,
    decode_tool_result,
    set_cache_control,
)
from tracelens.llm.error_bodies import encode_anthropic_error
from tracelens.llm.json_values import JsonObject, as_count, as_dict, as_dict_list, as_str, drop_none_values
from tracelens.llm.messages import (
    CONTENT_EVENT,
    END_EVENT,
    ChatRequest,
    ChatResponse,
    Choice,
    FinishReason,
    MediaPart,
    Message,
    OpaquePart,
    Part,
    ReasoningPart,
    RequestParameters,
    StreamEvent,
    TextPart,
    ToolCallPart,
    ToolResultPart,
)
from tracelens.llm.provider_errors import ProviderError
from tracelens.llm.settings import GenerationSettings, Tool
from tracelens.llm.usage import decode_messages_usage

ANTHROPIC_VERSION_HEADERS = {"anthropic-version": "2023-06-01"}

_COMPLETE_STOP_REASONS = (None, "end_turn", "stop_sequence")
_BLOCK_FIELDS_BY_DELTA_FIELD = {"text": "text", "thinking": "thinking", "partial_json": "input"}


class _MessagesStreamDecoder(StreamDecoder):
    control_event_pattern = re.compile(rb'"error"|"message_stop"|\[DONE]')

    def __init__(self, parameters: RequestParameters) -> None:
        super().__init__(parameters)
        self._message: JsonObject = {}
        self._blocks: dict[int, JsonObject] = defaultdict(dict)
        self._fragments: dict[tuple[int, str], list[str]] = defaultdict(list)
        """Keyed by the block's index and field name."""

    def build_response(self) -> ChatResponse:
        for (index, block_field), fragments in self._fragments.items():
            block = self._blocks[index]
            block[block_field] = "".join(fragments) or block.get(block_field)
        content = [block for _, block in sorted(self._blocks.items())]
        response = _decode_response(self._message | {"content": content})
        if self.deltas is not None:
            response.choices[0].stop_sequence = self._message.get("stop_sequence")
        return response

    def _decode_payload(self, payload: JsonObject) -> StreamEvent:
        if self.deltas is not None:
            self.deltas += [(as_count(payload.get("index", -1)), part) for part in _decode_fragments(payload)]
        match payload.get("type"):
            case "content_block_delta":
                index = as_count(payload.get("index"))
                for delta_field, fragment in as_dict(payload.get("delta")).items():
                    if block_field := _BLOCK_FIELDS_BY_DELTA_FIELD.get(delta_field):
                        self._fragments[index, block_field].append(as_str(fragment))
            case "content_block_start":
                self._blocks[as_count(payload.get("index"))] = as_dict(payload.get("content_block"))
            case "message_start":
                self._message = as_dict(payload.get("message"))
            case "message_delta":
                self._add_message_delta(payload)
            case "message_stop":
                return END_EVENT
            case "error":
                return decode_error_event(payload)
        return CONTENT_EVENT

    def _add_message_delta(self, payload: JsonObject) -> None:
        # These counts are cumulative, so they replace those of `message_start`.
        usage = as_dict(self._message.get("usage")) | drop_none_values(as_dict(payload.get("usage")))
        self._message |= as_dict(payload.get("delta")) | {"usage": usage}
        self.has_final_usage = True


class AnthropicMessagesCodec(Codec):
    path = "/messages"
    stream_decoder_type = _MessagesStreamDecoder
    stream_encoder_type = encoder.MessagesStreamEncoder
    response_id_prefix = "msg_"
    finish_reasons: ClassVar = {
        "end_turn": FinishReason.END,
        "stop_sequence": FinishReason.STOP_SEQUENCE,
        "tool_use": FinishReason.TOOL_CALLS,
        "max_tokens": FinishReason.TOKEN_LIMIT,
        "model_context_window_exceeded": FinishReason.TOKEN_LIMIT,
        "refusal": FinishReason.FILTERED,
    }

    def decode_request(self, body: JsonObject, parameters: RequestParameters | None = None) -> ChatRequest:
        return _decode_request(body, parameters or self.decode_parameters(body))

    def decode_complete_request(self, body: JsonObject) -> ChatRequest:
        request = self.decode_request(body | {"messages": []})
        messages = body["messages"]
        last_user_index = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=0)
        request.system = _decode_complete_blocks(body.get("system"))
        request.messages = [
            Message(message["role"], _decode_complete_blocks(message.get("content")))
            for index, message in enumerate(messages)
            if index > last_user_index or message.get("clear_at") != "next_user_message"
        ]
        request.settings = _decode_settings(body)
        return request

    def encode_request(self, request: ChatRequest) -> JsonObject:
        """Verbatim messages and `request.tools` may also be in the chat completions format, as an eval set's are."""
        request = replace(request, messages=[_decode_if_chat_message(message) for message in request.messages])
        if request.tools and not request.settings.tools:
            request.tools = [
                encoder.encode_tool(openai_chat.decode_tool(tool)) if "function" in tool else tool
                for tool in request.tools
            ]
        return encoder.encode_request(request)

    def decode_response(self, body: JsonObject) -> ChatResponse:
        return _decode_response(body)

    def decode_complete_response(self, body: JsonObject) -> ChatResponse:
        response = _decode_response(body)
        (choice,) = response.choices
        choice.message.parts = _decode_complete_blocks(body.get("content")) + _decode_refusal(body)
        choice.stop_sequence = body.get("stop_sequence")
        return response

    def encode_response(self, response: ChatResponse) -> JsonObject:
        return encoder.encode_response(response)

    def encode_provider_error(self, status: int, error: ProviderError) -> tuple[int, JsonObject]:
        return encode_anthropic_error(status, error)

    def has_response_message(self, body: JsonObject) -> bool:
        return isinstance(body.get("content"), list)


class AnthropicTokenCountDecoder(ProtocolDecoder):
    path = "/messages/count_tokens"

    def decode_request(self, body: JsonObject, parameters: RequestParameters | None = None) -> ChatRequest:
        return _decode_request(body, parameters or self.decode_parameters(body))

    def decode_response(self, body: JsonObject) -> ChatResponse:
        """Return an empty response, because the counted tokens are not usage."""
        return ChatResponse()


def _decode_request(body: JsonObject, parameters: RequestParameters) -> ChatRequest:
    messages = [
        Message(message.get("role"), _decode_blocks(message.get("content")))
        for message in as_dict_list(body.get("messages"))
    ]
    request = ChatRequest(parameters, messages, decode_content(body.get("system")), body.get("tools"))
    if "output_config" in body:
        request.response_schema = as_dict(as_dict(body["output_config"]).get("format")).get("schema")
    return request


def _decode_response(body: JsonObject) -> ChatResponse:
    stop_reason = body.get("stop_reason")
    message = Message("assistant", _decode_blocks(body.get("content")))
    usage = decode_messages_usage(body)
    return ChatResponse(
        as_str(body.get("id")),
        as_str(body.get("model")),
        [Choice(message, stop_reason, stop_reason in _COMPLETE_STOP_REASONS)],
        usage,
        (usage.input_tokens if usage else None, as_dict(body.get("usage")).get("output_tokens")),
    )


def _decode_blocks(content: Any) -> list[Part]:
    if isinstance(content, str):
        return [TextPart(content)] if content else []
    parts: list[Part] = []
    for block in as_dict_list(content):
        match block.get("type"):
            case "text" if type(text := block.get("text")) is str:  # the common case, without a function call
                parts.append(TextPart(text))
            case "tool_use" | "server_tool_use":
                parts.append(decode_tool_call(block.get("id"), block.get("name"), block.get("input")))
            case "tool_result":
                parts.append(decode_tool_result(block.get("tool_use_id"), block.get("content")))
            case "thinking":
                parts.append(ReasoningPart(block.get("thinking"), block.get("signature")))
            case _:
                parts.append(decode_content_block(block))
    return parts


def _decode_complete_blocks(content: Any) -> list[Part]:
    if not isinstance(content, list):
        return decode_content(content)
    parts: list[Part] = []
    for block in as_dict_list(content):
        if block_parts := _decode_complete_block(block):
            set_cache_control(block_parts[-1], block)
            parts += block_parts
    return parts


def _decode_complete_block(block: JsonObject) -> list[Part]:
    match block.get("type"):
        case "image":
            return [MediaPart("image", _decode_source_url(block), source=block)]
        case "document":
            return _decode_document(block)
        case "search_result":
            header = TextPart(f"{block.get('title')} ({block.get('source')})")
            return [header, *_decode_complete_blocks(block.get("content"))]
        case "tool_result":
            content = block.get("content")
            content = _decode_complete_blocks(content) if isinstance(content, list) else content
            is_error = bool(block.get("is_error")) or block.get("status") == "failed"
            return [ToolResultPart(block.get("tool_use_id"), content, is_error)]
        case "redacted_thinking":
            return [ReasoningPart(None, as_str(block.get("data")), is_redacted=True)]
        case "thinking":
            return [ReasoningPart(as_str(block.get("thinking")), as_str(block.get("signature")))]
        case "server_tool_use":  # which the client must not run
            return [OpaquePart("server_tool_use", block)]
        case "tool_reference":
            return [TextPart(f"The tool {block.get('tool_name')} is now available.")]
        case "tool_addition" | "tool_removal":  # applied by `_decode_tools`
            return []
    return _decode_blocks([block])


def _decode_source_url(block: JsonObject) -> str:
    source = as_dict(block.get("source"))
    return as_str(source.get("url")) or f"data:{source.get('media_type')};base64,{source.get('data')}"


def _decode_document(block: JsonObject) -> list[Part]:
    source = as_dict(block.get("source"))
    context = decode_content(block.get("context"))
    if source.get("type") in ("text", "content"):
        content = _decode_complete_blocks(source.get("data") or source.get("content"))
        return decode_content(block.get("title")) + context + content
    return [*context, MediaPart("file", _decode_source_url(block), block.get("title"), source=block)]


def _decode_refusal(message: JsonObject) -> list[Part]:
    explanation = as_str(as_dict(message.get("stop_details")).get("explanation"))
    return [TextPart(explanation, is_refusal=True)] if explanation else []


def _decode_fragments(payload: JsonObject) -> list[Part]:
    """Return the output that the stream event `payload` adds."""
    match payload:
        case {"delta": {"text": str(text)}}:
            return [TextPart(text)]
        case {"delta": {"partial_json": str(arguments)}}:
            return [ToolCallPart(None, None, arguments)]
        case {"delta": {"thinking": str(text)}}:
            return [ReasoningPart(text)]
        case {"delta": {"signature": str(signature)}}:
            return [ReasoningPart("", signature)]
        case {"type": "content_block_start", "content_block": dict(block)}:
            return _decode_complete_block(block)
        case {"type": "content_block_delta", "delta": dict(delta)}:
            return [OpaquePart(as_str(delta.get("type")), delta)]
        case {"type": "message_delta", "delta": dict(delta)}:
            return _decode_refusal(delta)
    return []


def _decode_settings(body: JsonObject) -> GenerationSettings:
    messages = body["messages"]
    tool_choice = as_dict(body.get("tool_choice"))
    mode = tool_choice.get("type")
    efforts = [as_dict(fields.get("output_config")).get("effort") for fields in (body, *messages)]
    return GenerationSettings(
        tools=_decode_tools(body),
        tool_choice="required" if mode in ("any", "tool") else mode,
        required_tool=tool_choice.get("name"),
        allows_parallel_calls=not tool_choice.get("disable_parallel_tool_use"),
        stop_sequences=body.get("stop_sequences") or [],
        reasoning_effort=next(filter(None, reversed(efforts)), None),
        thinking=body.get("thinking"),
        cache_control=body.get("cache_control"),
        omitted_names=["thread"] if body.get("thread") else [],
        has_prefill=bool(messages) and messages[-1]["role"] == "assistant" and bool(messages[-1].get("content")),
    )


def _decode_tools(body: JsonObject) -> list[Tool]:
    """Return the tools that the model can call after the last message. A deferred one needs a reference to it."""
    definitions = {tool["name"]: tool for tool in body.get("tools") or ()}
    is_loaded = {name: not tool.get("defer_loading") for name, tool in definitions.items()}
    is_static = all(is_loaded.values())
    for message in body["messages"]:
        if is_static and message["role"] != "system":
            continue
        for block in as_dict_list(message.get("content")):
            match block:
                case {"type": "tool_result", "content": list(content)}:
                    is_loaded |= {item["tool_name"]: True for item in content if "tool_name" in item}
                case {"type": "tool_addition", "tool": {"definition": {"name": name} as definition}}:
                    definitions[name] = definition
                    is_loaded[name] = True
                case {"type": "tool_addition" | "tool_removal" as change, "tool": {"name": name}}:
                    is_loaded[name] = change == "tool_addition"
    return [_decode_tool(tool) for name, tool in definitions.items() if is_loaded[name]]


def _decode_tool(tool: JsonObject) -> Tool:
    schema = tool["input_schema"]
    if examples := tool.get("input_examples"):
        schema = schema | {"examples": examples}
    return Tool(tool["name"], tool.get("description"), schema, bool(tool.get("strict")), tool.get("cache_control"))


def _decode_if_chat_message(message: Message) -> Message:
    fields = message.verbatim
    if fields is None:
        return message
    block_types = {as_str(block.get("type")) for block in as_dict_list(fields.get("content"))}
    if message.role in ("tool", "developer") or "tool_calls" in fields or block_types & {"image_url", "file"}:
        return openai_chat.decode_complete_message(fields)
    return message
