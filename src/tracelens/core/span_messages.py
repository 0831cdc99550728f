"""Normalizes a span's messages to the format of the GenAI conventions: each message has a `role` and `parts`.

It reads the GenAI conventions, OpenInference, OpenLLMetry and the Vercel AI SDK.
"""

import json
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, Literal

from tracelens.core.span_attributes import get_first_attribute

SpanMessage = Mapping[str, Any]
MessagePart = Mapping[str, Any]
MessageDirection = Literal["input", "output"]

# The finish reasons of an output that reached a token limit, from OpenAI, Anthropic and Google.
TRUNCATION_FINISH_REASONS = ("length", "max_output_tokens", "max_tokens", "model_context_window_exceeded", "MAX_TOKENS")

_OPENLLMETRY_PREFIXES = {"input": "gen_ai.prompt.", "output": "gen_ai.completion."}
_MESSAGE_ATTRIBUTE = re.compile(
    r"gen_ai\.((input|output)\.messages|system_instructions|(prompt|completion)\.\d)|llm\.(input|output)_messages"
    r"|ai\.(prompt\.messages|response\.(text|object|reasoning|toolCalls))"
)
_TEXT_BLOCK_TYPES = ("text", "input_text", "output_text")
_TOOL_CALL_BLOCK_TYPES = ("tool-call", "tool_use")
_TOOL_RESULT_BLOCK_TYPES = ("tool-result", "tool_result")
_BLOCK_TYPES = (*_TEXT_BLOCK_TYPES, *_TOOL_CALL_BLOCK_TYPES, *_TOOL_RESULT_BLOCK_TYPES, "image", "image_url")
_MAX_INDEX_DIGITS = 9


def parse_messages(attributes: Mapping[str, Any], direction: MessageDirection) -> list[SpanMessage]:
    """Return the input or output messages, from the first convention under which `attributes` has any."""
    messages = (
        _parse_message_list(attributes.get(f"gen_ai.{direction}.messages"))
        or _parse_openinference_messages(attributes, direction)
        or _parse_openllmetry_messages(attributes, direction)
        or _parse_vercel_messages(attributes, direction)
    )
    if direction == "output":
        return messages
    instructions = decode_json_attribute(attributes.get("gen_ai.system_instructions"))
    if not instructions or (messages and messages[0]["role"] == "system" and "gen_ai.input.messages" not in attributes):
        return messages
    return [{"role": "system", "parts": filter_mappings(instructions) or [_build_text_part(instructions)]}, *messages]


def parse_message_parts(
    attributes: Mapping[str, Any], direction: MessageDirection, *part_types: str
) -> list[MessagePart]:
    """Return the parts of all input or output messages whose `type` is in `part_types`."""
    parts = []
    for message in parse_messages(attributes, direction):
        parts += [part for part in message["parts"] if part.get("type") in part_types]
    return parts


def is_message_attribute(name: str) -> bool:
    """Return whether `parse_messages` reads the attribute `name`."""
    return bool(_MESSAGE_ATTRIBUTE.match(name))


def normalize_message(message: Mapping[str, Any]) -> SpanMessage:
    """Return `message`, which has either `parts` or a provider's `content` and `tool_calls`, with `parts`."""
    content = message.get("content")
    if "parts" in message:
        parts = [_join_text_blocks(part) for part in filter_mappings(message["parts"])]
    elif message.get("tool_call_id"):
        parts = [_build_tool_result_part(message["tool_call_id"], content)]
    else:
        parts = [_convert_block(block) for block in filter_mappings(content)]
        if content and not parts:
            parts.append(_build_text_part(content))
        parts += map(_build_tool_call_part, filter_mappings(decode_json_attribute(message.get("tool_calls"))))
    return {"role": message.get("role"), "parts": parts}


def parse_tool_definitions(attributes: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Return the tools that were offered to the model, each in its provider's or instrumentor's format."""
    definitions = decode_json_attribute(get_first_attribute(attributes, ("gen_ai.tool.definitions", "ai.prompt.tools")))
    if not definitions or not isinstance(definitions, list | tuple):
        definitions = [value for name, value in attributes.items() if name.endswith(".tool.json_schema")]
    return filter_mappings([decode_json_attribute(definition) for definition in definitions]) or [
        fields | {"parameters": decode_json_attribute(fields.get("parameters") or fields.get("input_schema"))}
        for fields in unflatten_list(attributes, "llm.request.functions.")
    ]


def get_finish_reasons(attributes: Mapping[str, Any]) -> list[Any]:
    finish_reasons = attributes.get("gen_ai.response.finish_reasons") or attributes.get("llm.finish_reason")
    if finish_reasons:
        finish_reasons = decode_json_attribute(finish_reasons)
        return list(finish_reasons) if isinstance(finish_reasons, list | tuple) else [finish_reasons]
    messages = filter_mappings(decode_json_attribute(attributes.get("gen_ai.output.messages")))
    messages = messages or [*unflatten_list(attributes, _OPENLLMETRY_PREFIXES["output"])]
    return [message.get("finish_reason") for message in messages]


def get_tool_result(part: MessagePart) -> Any:
    return part.get("response", part.get("result"))


def filter_mappings(value: Any) -> list[Mapping[str, Any]]:
    """Return the items of `value` that are mappings, or an empty list if `value` is not a list or tuple."""
    if not isinstance(value, list | tuple):
        return []
    return [item for item in value if isinstance(item, Mapping)]


def decode_json_attribute(value: Any) -> Any:
    """Return the parsed `value` if it is a JSON string, and otherwise `value` itself."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError, RecursionError:
        return value


def unflatten_list(attributes: Mapping[str, Any], prefix: str, item_prefix: str = "") -> list[dict[str, Any]]:
    """Return the fields of each item of a list that is flattened into names like `{prefix}0.{item_prefix}{field}`."""
    fields_by_index: dict[int, dict[str, Any]] = defaultdict(dict)
    for name, value in attributes.items():
        if name.startswith(prefix):
            index, _, field_name = name.removeprefix(prefix).partition(".")
            if index.isdecimal() and len(index) <= _MAX_INDEX_DIGITS:
                fields_by_index[int(index)][field_name.removeprefix(item_prefix)] = value
    return [fields_by_index[index] for index in sorted(fields_by_index)]


def _parse_message_list(value: Any) -> list[SpanMessage]:
    return [normalize_message(message) for message in filter_mappings(decode_json_attribute(value))]


def _parse_openinference_messages(attributes: Mapping[str, Any], direction: MessageDirection) -> list[SpanMessage]:
    messages: list[SpanMessage] = []
    for fields in unflatten_list(attributes, f"llm.{direction}_messages.", "message."):
        parts: list[MessagePart] = []
        if "tool_call_id" in fields:
            parts.append(_build_tool_result_part(fields["tool_call_id"], fields.get("content")))
        elif "content" in fields:
            parts.append(_build_text_part(fields["content"]))
        for block in unflatten_list(fields, "contents.", "message_content."):
            parts.append(_build_text_part(block["text"]) if "text" in block else {"type": block.get("type")})
        tool_calls = unflatten_list(fields, "tool_calls.", "tool_call.")
        parts += [_build_tool_call_part(tool_call) for tool_call in tool_calls if "function.name" in tool_call]
        messages.append({"role": fields.get("role"), "parts": parts})
    return messages


def _parse_openllmetry_messages(attributes: Mapping[str, Any], direction: MessageDirection) -> list[SpanMessage]:
    messages = []
    for fields in unflatten_list(attributes, _OPENLLMETRY_PREFIXES[direction]):
        fields.setdefault("role", "user" if direction == "input" else "assistant")
        fields["tool_calls"] = unflatten_list(fields, "tool_calls.")
        # A list of content blocks is encoded as JSON. Any other JSON is the text of the message.
        blocks = filter_mappings(decode_json_attribute(fields.get("content")))
        if direction == "input" and any(block.get("type") in _BLOCK_TYPES for block in blocks):
            is_duplicated = bool(fields["tool_calls"])
            fields["content"] = [block for block in blocks if not (is_duplicated and block.get("type") == "tool_use")]
        messages.append(normalize_message(fields))
    return messages


def _parse_vercel_messages(attributes: Mapping[str, Any], direction: MessageDirection) -> list[SpanMessage]:
    if direction == "input":
        return _parse_message_list(attributes.get("ai.prompt.messages"))
    text = attributes.get("ai.response.text") or attributes.get("ai.response.object")
    message = normalize_message({"content": text, "tool_calls": attributes.get("ai.response.toolCalls")})
    reasoning = attributes.get("ai.response.reasoning")
    parts = [{"type": "reasoning", "content": reasoning}, *message["parts"]] if reasoning else message["parts"]
    return [{"role": "assistant", "parts": parts}] if parts else []


def _convert_block(block: Mapping[str, Any]) -> MessagePart:
    """Convert a content block of OpenAI, Anthropic or the Vercel AI SDK. Of an image or file, only the type remains."""
    block_type = block.get("type")
    if block_type in _TEXT_BLOCK_TYPES or (block_type is None and "text" in block):
        return _build_text_part(get_first_attribute(block, ("text", "content")))
    if block_type in ("reasoning", "thinking"):
        return {"type": "reasoning", "content": get_first_attribute(block, ("text", "thinking"))}
    if block_type in _TOOL_CALL_BLOCK_TYPES:
        return _build_tool_call_part(block)
    if block_type in _TOOL_RESULT_BLOCK_TYPES:
        result = get_first_attribute(block, ("output", "result", "content"))
        if isinstance(result, Mapping) and "output" in block:  # the Vercel AI SDK's `{"type": "json", "value": ...}`
            result = result.get("value", result)
        return _build_tool_result_part(get_first_attribute(block, ("toolCallId", "tool_use_id")), result)
    return {"type": block_type}


def _build_tool_call_part(tool_call: Mapping[str, Any]) -> MessagePart:
    function = tool_call.get("function")
    fields = function if isinstance(function, Mapping) else tool_call
    return {
        "type": "tool_call",
        "id": get_first_attribute(tool_call, ("id", "toolCallId")),
        "name": get_first_attribute(fields, ("name", "function.name", "toolName")),
        "arguments": get_first_attribute(fields, ("arguments", "function.arguments", "input", "args")),
    }


def _build_tool_result_part(call_id: Any, result: Any) -> MessagePart:
    return {"type": "tool_call_response", "id": call_id, "response": _join_block_texts(result)}


def _build_text_part(content: Any) -> MessagePart:
    return {"type": "text", "content": _join_block_texts(content)}


def _join_text_blocks(part: MessagePart) -> MessagePart:
    """Return `part` with a string as its content, if it is a text part into which a list of blocks was copied."""
    content = part.get("content")
    if part.get("type") != "text" or not isinstance(content, list | tuple):
        return part
    return {**part, "content": _join_block_texts(content)}


def _join_block_texts(content: Any) -> Any:
    """Return the text of `content` if it is a list with text blocks, and otherwise `content` itself."""
    texts = [block["text"] for block in filter_mappings(content) if isinstance(block.get("text"), str)]
    return "".join(texts) if texts else content
