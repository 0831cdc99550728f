"""OpenAI's Responses API."""

import re
from typing import Any, ClassVar

from tracelens.llm import openai_responses_encoder as encoder
from tracelens.llm.codec import (
    Codec,
    StreamDecoder,
    decode_content,
    decode_content_block,
    decode_error_event,
    decode_file,
    decode_tool_call,
    decode_tool_result,
    set_cache_control,
)
from tracelens.llm.error_bodies import encode_openai_error
from tracelens.llm.json_values import JsonObject, as_dict, as_dict_list, as_list, as_str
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
    ToolCallDetails,
    ToolCallPart,
    ToolResultPart,
)
from tracelens.llm.provider_errors import ProviderError
from tracelens.llm.settings import GenerationSettings, Tool, decode_openai_settings, decode_openai_tool
from tracelens.llm.sse import encode_typed_event
from tracelens.llm.usage import decode_responses_usage

_FINAL_EVENT_TYPES = ("response.completed", "response.incomplete", "response.failed")
_SEARCH_TOOL_NAME = "tool_search"
_ECHOED_FIELDS = (
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "reasoning",
    "temperature",
    "text",
    "tool_choice",
    "tools",
    "top_p",
)


class _ResponsesStreamDecoder(StreamDecoder):
    control_event_pattern = re.compile(rb'"error"|"response\.(completed|incomplete|failed)"|\[DONE]')

    def __init__(self, parameters: RequestParameters) -> None:
        super().__init__(parameters)
        self._snapshot: JsonObject = {}
        self._finished_items: list[JsonObject] = []
        self._text_fragments: list[str] = []

    def build_response(self) -> ChatResponse:
        unfinished_message = {"role": "assistant", "content": "".join(self._text_fragments)}
        output = self._snapshot.get("output") or [*self._finished_items, unfinished_message]
        return _decode_response(self._snapshot | {"output": output})

    def _decode_payload(self, payload: JsonObject) -> StreamEvent:
        event_type = payload.get("type")
        if "response" in payload:
            self._snapshot = as_dict(payload["response"]) or self._snapshot
        if event_type == "response.output_text.delta":
            self._text_fragments.append(as_str(payload.get("delta")))
        elif "delta" in payload:
            self.omitted_character_count += len(as_str(payload["delta"]))
        elif event_type == "response.output_item.done":
            self._add_finished_item(as_dict(payload.get("item")))
        elif event_type in _FINAL_EVENT_TYPES:
            self.is_finished = True
            self.has_final_usage = True
            return decode_error_event(payload) if event_type == "response.failed" else END_EVENT
        return decode_error_event(payload) if event_type == "error" else CONTENT_EVENT

    def _add_finished_item(self, item: JsonObject) -> None:
        self._finished_items.append(item)
        self._text_fragments.clear()
        if item.get("type") in ("function_call", "custom_tool_call"):
            # Its argument deltas were counted as omitted, and are now part of the response.
            arguments = as_str(item.get("arguments", item.get("input")))
            self.omitted_character_count -= min(len(arguments), self.omitted_character_count)


class OpenAIResponsesCodec(Codec):
    path = "/responses"
    stream_decoder_type = _ResponsesStreamDecoder
    stream_encoder_type = encoder.ResponsesStreamEncoder
    max_tokens_field = "max_output_tokens"
    response_id_prefix = encoder.TRANSLATED_ID_PREFIX
    finish_reasons: ClassVar = {
        "completed": FinishReason.END,
        "max_output_tokens": FinishReason.TOKEN_LIMIT,
        "content_filter": FinishReason.FILTERED,
    }

    def decode_request(self, body: JsonObject, parameters: RequestParameters | None = None) -> ChatRequest:
        request_input = body.get("input")
        if isinstance(request_input, str):
            messages = [Message("user", decode_content(request_input))]
        else:
            messages = [_decode_item(item) for item in as_dict_list(request_input)]
        system = decode_content(body.get("instructions"))
        request = ChatRequest(parameters or self.decode_parameters(body), messages, system, body.get("tools"))
        if "text" in body:
            request.response_schema = as_dict(as_dict(body["text"]).get("format")).get("schema")
        return request

    def decode_complete_request(self, body: JsonObject) -> ChatRequest:
        if isinstance(body["input"], str):
            request = self.decode_request(body)
        else:
            request = self.decode_request(body | {"input": []})
            request.messages = [_decode_complete_item(item) for item in body["input"]]
        request.settings = _decode_settings(body)
        return request

    def encode_request(self, request: ChatRequest) -> JsonObject:
        return encoder.encode_request(request)

    def decode_response(self, body: JsonObject) -> ChatResponse:
        return _decode_response(body)

    def encode_response(self, response: ChatResponse) -> JsonObject:
        return encoder.encode_response(response)

    def encode_error_event(self, error_body: JsonObject, sequence_number: int = 0) -> bytes:
        return encode_typed_event(
            "error", encoder.encode_error_fields(error_body) | {"sequence_number": sequence_number}
        )

    def get_echoed_fields(self, request_body: JsonObject) -> JsonObject:
        return {name: request_body[name] for name in _ECHOED_FIELDS if request_body.get(name) is not None}

    def encode_provider_error(self, status: int, error: ProviderError) -> tuple[int, JsonObject]:
        return encode_openai_error(status, error)

    def has_response_message(self, body: JsonObject) -> bool:
        return isinstance(body.get("output"), list)


def _decode_response(body: JsonObject) -> ChatResponse:
    parts = [part for item in as_dict_list(body.get("output")) for part in _decode_item(item).parts]
    finish_reason = as_dict(body.get("incomplete_details")).get("reason") or body.get("status")
    choice = Choice(Message("assistant", parts), finish_reason, finish_reason in (None, "completed"))
    usage = as_dict(body.get("usage"))
    return ChatResponse(
        as_str(body.get("id")),
        as_str(body.get("model")),
        [choice],
        decode_responses_usage(body),
        (usage.get("input_tokens"), usage.get("output_tokens")),
    )


def _decode_item(item: JsonObject) -> Message:
    item_type = item.get("type")
    if item_type in ("function_call", "custom_tool_call"):
        arguments = item["arguments"] if "arguments" in item else item.get("input")
        return Message("assistant", [decode_tool_call(item.get("call_id"), item.get("name"), arguments)])
    if item_type in ("function_call_output", "custom_tool_call_output"):
        return Message("tool", [decode_tool_result(item.get("call_id"), item.get("output"))])
    if "role" in item:
        content = item.get("content")
        if type(content) is str and content:  # the common case, without a function call
            return Message(item["role"], [TextPart(content)])
        return Message(item["role"], decode_content(content))
    return Message("assistant", [OpaquePart(as_str(item_type), item)])


def _decode_complete_item(item: JsonObject) -> Message:
    if item.get("type") == "reasoning":
        return Message("assistant", [_decode_reasoning(item)])
    if item.get("type") == "tool_search_call":
        return Message("assistant", [ToolCallPart(item["call_id"], _SEARCH_TOOL_NAME, item.get("arguments"))])
    if item.get("type") == "tool_search_output":
        names = ", ".join(tool.name for fields in item["tools"] for tool in _decode_tools(fields))
        text = f"These tools are now available: {names}" if names else "No tool matches."
        return Message("tool", [ToolResultPart(item["call_id"], text)])
    if item.get("role"):
        return Message(item["role"], _decode_complete_content(item.get("content")))
    message = _decode_item(item)
    match message.parts:
        case [ToolResultPart(content=list()) as result]:
            result.content = _decode_complete_content(item["output"])
        case [ToolCallPart() as call] if item["type"] == "custom_tool_call":
            call.arguments = item["input"]
            call.details = ToolCallDetails(item.get("namespace"), is_freeform=True)
        case [ToolCallPart() as call] if item.get("namespace"):
            call.details = ToolCallDetails(item["namespace"])
    return message


def _decode_complete_content(content: Any) -> list[Part]:
    if not isinstance(content, list):
        return decode_content(content)
    return [set_cache_control(_decode_complete_block(block), block) for block in content]


def _decode_complete_block(block: JsonObject) -> Part:
    match block["type"]:
        case "input_image":
            return MediaPart("image", block["image_url"], resolution=block.get("detail"), source=block)
        case "input_file":
            return decode_file(block, block)
        case "refusal":
            return TextPart(block["refusal"], is_refusal=True)
    return decode_content_block(block)


def _decode_reasoning(item: JsonObject) -> ReasoningPart:
    """Return the reasoning of `item`. It has no signature if OpenAI encrypted it, which only OpenAI reads."""
    text = "".join(block["text"] for block in item.get("summary") or item.get("content") or ())
    prefix, _, signature = as_str(item.get("encrypted_content")).partition(":")
    if prefix == encoder.REDACTED_PREFIX:
        return ReasoningPart(None, signature, is_redacted=True)
    return ReasoningPart(text, signature if prefix == encoder.SIGNATURE_PREFIX else None)


def _decode_settings(body: JsonObject) -> GenerationSettings:
    text = as_dict(body.get("text"))
    declarations = as_list(body.get("tools"))
    added_declarations = [fields for item in as_list(body["input"]) for fields in item.get("tools") or ()]
    # An item can add a tool again, and its last declaration applies.
    added_tools = {(tool.namespace, tool.name): tool for fields in added_declarations for tool in _decode_tools(fields)}
    tools = [tool for fields in declarations for tool in _decode_tools(fields)]
    has_web_search = any(fields["type"] == "web_search" for fields in declarations + added_declarations)
    return decode_openai_settings(body, as_dict(text.get("format")))._replace(
        tools=[*(tool for tool in tools if (tool.namespace, tool.name) not in added_tools), *added_tools.values()],
        omitted_names=["web_search"] if has_web_search else [],
        reasoning_effort=as_dict(body.get("reasoning")).get("effort"),
        verbosity=text.get("verbosity"),
    )


def _decode_tools(fields: JsonObject) -> list[Tool]:
    if fields["type"] == "web_search":
        return []
    if fields["type"] == "tool_search":
        return [Tool(_SEARCH_TOOL_NAME, fields.get("description"), fields.get("parameters"), is_search=True)]
    if fields["type"] != "namespace":
        return [decode_openai_tool(fields, is_freeform=fields["type"] == "custom")]
    tools = [tool for member in fields["tools"] for tool in _decode_tools(member)]
    return [tool.add_description(fields.get("description"))._replace(namespace=fields["name"]) for tool in tools]
