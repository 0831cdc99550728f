"""Converts decoded messages to OpenTelemetry's GenAI format, in which a span stores them.

The types are msgspec structs, which are faster than dicts to build and to encode.
"""

from typing import Any

import msgspec
from msgspec import Struct

from tracelens.llm.json_values import JsonObject
from tracelens.llm.messages import (
    ChatRequest,
    ChatResponse,
    Part,
    ReasoningPart,
    TextPart,
    ToolCallPart,
    ToolResultPart,
)


class _GenAiText(Struct, tag="text", gc=False):
    content: str


class _GenAiReasoning(Struct, tag="reasoning", gc=False):
    content: str | None


class _GenAiToolCall(Struct, tag="tool_call", gc=False):
    id: str | None
    name: str | None
    arguments: Any


class _GenAiToolResponse(Struct, tag="tool_call_response", gc=False):
    id: str | None
    response: Any


class _GenAiOmittedPart(Struct, gc=False):
    """An image, audio or a file, of which only the type is stored."""

    type: str


class _GenAiMessage(Struct, gc=False):
    role: str | None
    parts: list[Struct]


class _GenAiOutputMessage(_GenAiMessage):
    finish_reason: str | None


def add_content_attributes(attributes: JsonObject, request: ChatRequest, response: ChatResponse) -> None:
    """Add the system instructions, messages and tool definitions to the span's `attributes`."""
    if request.system:
        attributes["gen_ai.system_instructions"] = _convert_parts(request.system)
    attributes["gen_ai.input.messages"] = [
        _GenAiMessage(message.role, _convert_parts(message.parts)) for message in request.messages
    ]
    if response.choices:
        attributes["gen_ai.output.messages"] = [
            _GenAiOutputMessage(choice.message.role, _convert_parts(choice.message.parts), choice.finish_reason)
            for choice in response.choices
        ]
    if request.tools is not None:
        attributes["gen_ai.tool.definitions"] = request.tools


def count_output_bytes(response: ChatResponse) -> int:
    """Return the size in JSON of the response's texts and its other parts."""
    byte_count = 0
    for choice in response.choices:
        for part in _convert_parts(choice.message.parts):
            content = part.content if isinstance(part, (_GenAiText, _GenAiReasoning)) else part
            byte_count += len(msgspec.json.encode(content))
    return byte_count


def _convert_parts(parts: list[Part]) -> list[Struct]:
    converted: list[Struct] = []
    for part in parts:
        # `type(...) is` costs less than a failing `isinstance`, and this runs for every part of every message.
        if type(part) is TextPart:
            converted.append(_GenAiText(part.text))
        elif type(part) is ToolCallPart:
            converted.append(_GenAiToolCall(part.id, part.name, part.arguments))
        elif type(part) is ToolResultPart:
            content = _convert_parts(part.content) if isinstance(part.content, list) else part.content
            converted.append(_GenAiToolResponse(part.call_id, content))
        elif type(part) is ReasoningPart:
            converted.append(_GenAiReasoning(part.text))
        else:
            converted.append(_GenAiOmittedPart(part.type))
    return converted
