"""Encodes the requests, responses and streams of Anthropic's Messages API."""

import base64
import re
from copy import deepcopy
from dataclasses import replace

from tracelens.llm.codec import (
    CHAT_SIGNATURE_PREFIX,
    SYSTEM_ROLES,
    StreamEncoder,
    UntranslatableError,
    decode_text,
    encode_content_block,
    encode_sampling,
    merge_consecutive_messages,
)
from tracelens.llm.json_values import JsonObject, as_dict_list, as_list, as_str, drop_none_values
from tracelens.llm.messages import (
    ChatRequest,
    ChatResponse,
    Choice,
    MediaPart,
    Message,
    OpaquePart,
    Part,
    ReasoningPart,
    TextPart,
    ToolCallPart,
    ToolResultPart,
)
from tracelens.llm.settings import THINKING_BUDGETS, GenerationSettings, Tool, iterate_subschemas
from tracelens.llm.sse import encode_typed_event
from tracelens.llm.usage import Usage, encode_messages_usage

# The API requires `max_tokens`.
_DEFAULT_MAX_TOKENS = 4096
_MIN_THINKING_BUDGET = 1024
_MIN_THINKING_TOP_P = 0.95
_MAX_CACHE_BREAKPOINTS = 4
_SAMPLING_FIELDS = ("temperature", "top_p", "top_k")
# Claude 4.6 and later take an effort. Earlier models, and other vendors' servers, take a token budget.
_ADAPTIVE_MODEL_PATTERN = r"claude-(?!3|4-|\w+-4(?![-.][6-9]\b))"


class MessagesStreamEncoder(StreamEncoder):
    _index = -1
    _is_started = False

    def start_stream(self) -> bytes:
        self._is_started = True
        message = encode_response(replace(self.response, choices=[Choice(Message("assistant", []))]))
        return encode_typed_event("message_start", {"message": message})

    def start_part(self, part: Part) -> bytes:
        self._index += 1
        if isinstance(part, ReasoningPart) and not part.is_redacted:
            part = ReasoningPart("")
        return encode_typed_event("content_block_start", {"index": self._index, "content_block": _encode_block(part)})

    def add_fragment(self, part: Part, fragment: str) -> bytes:
        if isinstance(part, TextPart):
            return self._encode_delta({"type": "text_delta", "text": fragment})
        if isinstance(part, ReasoningPart):
            return self._encode_delta({"type": "thinking_delta", "thinking": fragment})
        return self._encode_delta({"type": "input_json_delta", "partial_json": fragment})

    def end_part(self, part: Part) -> bytes:
        stop_event = encode_typed_event("content_block_stop", {"index": self._index})
        if isinstance(part, ReasoningPart) and part.signature and not part.is_redacted:
            return self._encode_delta({"type": "signature_delta", "signature": part.signature}) + stop_event
        return stop_event

    def end_stream(self, response: ChatResponse) -> bytes:
        (choice,) = response.choices
        delta = {"stop_reason": choice.finish_reason, "stop_sequence": choice.stop_sequence}
        usage = encode_messages_usage(response.usage or Usage())
        delta_event = encode_typed_event("message_delta", {"delta": delta, "usage": usage})
        return delta_event + encode_typed_event("message_stop", {})

    def fail_stream(self, error_body: JsonObject) -> bytes:
        return encode_typed_event("error", error_body)

    def keep_alive(self) -> bytes:
        return encode_typed_event("ping", {}) if self._is_started else super().keep_alive()

    def _encode_delta(self, delta: JsonObject) -> bytes:
        return encode_typed_event("content_block_delta", {"index": self._index, "delta": delta})


def encode_request(request: ChatRequest) -> JsonObject:
    parameters = request.parameters
    settings = request.settings
    if not all(sequence.strip() for sequence in settings.stop_sequences):
        raise UntranslatableError("stop", "Anthropic's API rejects a stop sequence of only whitespace. Remove it.")
    messages = _encode_messages(request.messages)
    max_tokens = parameters.max_output_tokens or _DEFAULT_MAX_TOKENS
    thinking, effort = _encode_thinking(request, max_tokens)
    if thinking and thinking["type"] == "enabled" and continues_turn_without_thinking(messages):
        thinking = None  # the API rejects a token budget unless the turn's signed thinking is sent back
    sampling = encode_sampling(parameters, _SAMPLING_FIELDS)
    body: JsonObject = {
        "model": parameters.model,
        # 1 is the default of both, and many models reject these fields.
        **{name: value for name, value in sampling.items() if value != 1 or name == "top_k"},
        "system": _encode_system(request) or None,
        "messages": messages,
        "max_tokens": max_tokens,
        "tools": request.tools,
        **_encode_tool_settings(settings),
        "stop_sequences": list(settings.stop_sequences) or None,
        "thinking": thinking,
        "output_config": drop_none_values({"effort": effort, "format": _encode_output_format(request)}) or None,
        "stream": parameters.stream or None,
    }
    if settings.cache_control and _count_cache_breakpoints(body) < _MAX_CACHE_BREAKPOINTS:
        body["cache_control"] = settings.cache_control
    return drop_none_values(body)


def encode_response(response: ChatResponse) -> JsonObject:
    (choice,) = response.choices
    return {
        "id": response.id,
        "type": "message",
        "role": "assistant",
        "model": response.model,
        "content": [_encode_block(part) for part in choice.message.parts],
        "stop_reason": choice.finish_reason,
        "stop_sequence": choice.stop_sequence,
        "usage": encode_messages_usage(response.usage or Usage()),
    }


def encode_tool(tool: Tool) -> JsonObject:
    schema: JsonObject = {"type": "object"} | (tool.parameters or {"properties": {}})
    fields = {
        "name": tool.name,
        "description": tool.description,
        "input_schema": _forbid_additional_properties(schema) if tool.is_strict else schema,
        "strict": tool.is_strict or None,
        "cache_control": tool.cache_control,
    }
    return drop_none_values(fields)


def encode_reasoning(part: ReasoningPart) -> JsonObject:
    if part.is_redacted:
        return {"type": "redacted_thinking", "data": part.signature}
    return {"type": "thinking", "thinking": part.text or "", "signature": part.signature or ""}


def _encode_thinking(request: ChatRequest, max_tokens: int) -> tuple[JsonObject | None, str | None]:
    """Return the values of `thinking` and `output_config.effort`."""
    thinking = request.settings.thinking
    effort = request.settings.reasoning_effort
    if effort is None:
        return thinking, None
    if effort == "none":
        return thinking or {"type": "disabled"}, None
    sampling = request.parameters.sampling
    # The API rejects thinking together with a setting that restricts the output, and that setting takes precedence.
    can_think = sampling.get("temperature", 1) == 1 and sampling.get("top_p", 1) >= _MIN_THINKING_TOP_P
    can_think = can_think and "top_k" not in sampling
    if re.search(_ADAPTIVE_MODEL_PATTERN, request.parameters.model):
        adaptive_thinking = {"type": "adaptive", "display": "summarized"} if can_think else None
        return thinking or adaptive_thinking, "low" if effort == "minimal" else effort
    is_output_forced = request.settings.tool_choice == "required" or request.messages[-1].role == "assistant"
    if thinking or is_output_forced or not can_think or max_tokens <= _MIN_THINKING_BUDGET:
        return thinking, None
    # The budget counts toward `max_tokens`, so a quarter of that is left for the response.
    budget = max(min(THINKING_BUDGETS[effort], max_tokens * 3 // 4), _MIN_THINKING_BUDGET)
    return {"type": "enabled", "budget_tokens": budget}, None


def continues_turn_without_thinking(messages: list[JsonObject]) -> bool:
    """Return whether `messages` end inside an assistant turn that does not start with a thinking block."""
    lacks_thinking = False
    for message in reversed(messages):
        first_type = next((block.get("type") for block in as_dict_list(message.get("content"))), None)
        if message.get("role") == "assistant":
            lacks_thinking = first_type not in ("thinking", "redacted_thinking")
        elif first_type != "tool_result":
            break
    return lacks_thinking


def _encode_tool_settings(settings: GenerationSettings) -> JsonObject:
    if not settings.tools:
        return {}
    tool_choice: JsonObject = {"type": "any" if settings.tool_choice == "required" else settings.tool_choice or "auto"}
    if settings.required_tool:
        tool_choice = {"type": "tool", "name": settings.required_tool}
    if not settings.allows_parallel_calls and settings.tool_choice != "none":
        tool_choice["disable_parallel_tool_use"] = True
    return {"tools": [encode_tool(tool) for tool in settings.tools], "tool_choice": tool_choice}


def _encode_output_format(request: ChatRequest) -> JsonObject | None:
    if request.response_schema is None:
        return None
    schema = _forbid_additional_properties(request.response_schema)
    if description := request.settings.schema_description:
        schema["description"] = "\n\n".join(filter(None, (description, as_str(schema.get("description")))))
    return {"type": "json_schema", "schema": schema}


def _forbid_additional_properties(schema: JsonObject) -> JsonObject:
    """Return a copy of `schema` in which objects are closed, as the API requires of a schema that it enforces."""
    closed_schema = deepcopy(schema)
    for subschema in iterate_subschemas(closed_schema):
        if "properties" in subschema:
            subschema.setdefault("additionalProperties", False)
    return closed_schema


def _count_cache_breakpoints(body: JsonObject) -> int:
    blocks = [*as_list(body["tools"]), *as_list(body["system"])]
    blocks += [block for message in body["messages"] for block in as_list(message["content"])]
    return sum("cache_control" in block for block in blocks)


def _encode_system(request: ChatRequest) -> str | list[JsonObject]:
    """Return the system prompt with the text of all system messages appended, since few models have such a role."""
    system_messages = [message for message in request.messages if message.role in SYSTEM_ROLES]
    if not system_messages:
        return _encode_content([part for part in request.system if _is_accepted(part)])
    texts = [
        message.text if message.verbatim is None else decode_text(message.verbatim.get("content"))
        for message in (Message("system", request.system), *system_messages)
    ]
    return "\n\n".join(text for text in texts if text)


def _encode_messages(messages: list[Message]) -> list[JsonObject]:
    accepted_messages = []
    for message in messages:
        parts = [part for part in message.parts if _is_accepted(part)]
        if message.role not in SYSTEM_ROLES and (parts or message.verbatim is not None):
            accepted_messages.append(Message(message.role, parts, message.verbatim))
    merged_messages = merge_consecutive_messages(accepted_messages)
    match merged_messages:
        case []:
            raise UntranslatableError("messages", "Anthropic's API needs a user message that is not empty. Add one.")
        case [*_, Message("assistant", [*_, TextPart() as prefill] as parts)]:
            parts[-1] = replace(prefill, text=prefill.text.rstrip())  # the API rejects trailing whitespace
    return [
        message.verbatim or {"role": message.role, "content": _encode_content(message.parts)}
        for message in merged_messages
    ]


def _is_accepted(part: Part) -> bool:
    """Return False for blank text, and for reasoning that Anthropic did not sign. The API rejects both."""
    if isinstance(part, ReasoningPart):
        return bool(part.signature and not part.signature.startswith(CHAT_SIGNATURE_PREFIX))
    return not isinstance(part, TextPart) or bool(part.text and not part.text.isspace())


def _encode_content(parts: list[Part]) -> str | list[JsonObject]:
    match parts:
        case [TextPart(text, cache_control=None)]:
            return text
    return [_encode_block(part) for part in parts]


def _encode_block(part: Part) -> JsonObject:
    match part:
        case ReasoningPart():
            return encode_reasoning(part)
        case OpaquePart():
            return part.data
        case TextPart():
            block = encode_content_block(part)
        case ToolCallPart():
            block = {"type": "tool_use", "id": part.id, "name": part.name, "input": _encode_tool_input(part)}
        case ToolResultPart():
            block = _encode_tool_result(part)
        case MediaPart():
            block = _encode_media(part)
    if part.cache_control:
        block["cache_control"] = part.cache_control
    return block


def _encode_tool_input(call: ToolCallPart) -> JsonObject:
    """Return the arguments as an object, which is the only form that the API has for them."""
    if isinstance(call.arguments, dict):
        return call.arguments
    return {"INVALID_JSON": call.arguments} if call.arguments else {}


def _encode_tool_result(result: ToolResultPart) -> JsonObject:
    block: JsonObject = {"type": "tool_result", "tool_use_id": result.call_id, "content": result.content or ""}
    if isinstance(result.content, list):
        block["content"] = [_encode_block(part) for part in result.content if _is_accepted(part)]
        for inner_block in block["content"]:  # the API takes a breakpoint only on the result itself
            if "cache_control" in inner_block:
                block["cache_control"] = inner_block.pop("cache_control")
    if result.is_error:
        block["is_error"] = True
    return block


def _encode_media(part: MediaPart) -> JsonObject:
    if part.type == "image":
        return {"type": "image", "source": _encode_source(part)}
    return drop_none_values({"type": "document", "source": _encode_source(part), "title": part.filename})


def _encode_source(part: MediaPart) -> JsonObject:
    if not part.url.startswith("data:"):
        return {"type": "url", "url": part.url}
    header, _, data = part.url.partition(",")
    media_type = header.removeprefix("data:").partition(";")[0].lower().replace("image/jpg", "image/jpeg")
    if not header.endswith(";base64"):
        raise UntranslatableError(part.type, "expected a data URL of the form data:TYPE;base64,DATA.", part.source)
    if part.type == "image" or media_type == "application/pdf":
        return {"type": "base64", "media_type": media_type, "data": data}
    try:
        return {"type": "text", "media_type": "text/plain", "data": base64.b64decode(data).decode()}
    except ValueError:
        reason = f"Anthropic's API reads only PDF and UTF-8 text files, got {media_type[:100]}. Convert the file."
        raise UntranslatableError(part.type, reason, part.source) from None
