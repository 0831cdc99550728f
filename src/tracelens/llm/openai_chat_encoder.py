"""Encodes the requests, responses and streams of OpenAI's Chat Completions API."""

import time

from tracelens.llm.anthropic_messages_encoder import encode_reasoning
from tracelens.llm.codec import (
    CHAT_SIGNATURE_PREFIX,
    STRUCTURED_OUTPUT_NAME,
    StreamEncoder,
    UntranslatableError,
    decode_content,
    encode_content_block,
    encode_sampling,
    encode_tool_arguments,
)
from tracelens.llm.json_values import JsonObject, as_dict, as_list, drop_none_values, try_parse_json
from tracelens.llm.messages import (
    ChatRequest,
    ChatResponse,
    MediaPart,
    Message,
    Part,
    ReasoningPart,
    TextPart,
    ToolCallPart,
    ToolResultPart,
)
from tracelens.llm.settings import GenerationSettings, Tool, iterate_subschemas
from tracelens.llm.sse import encode_event
from tracelens.llm.usage import encode_chat_usage

REASONING_FIELDS = ("reasoning_content", "reasoning")
CALL_STATE_PREFIX = f"{CHAT_SIGNATURE_PREFIX}extra_content:"
"""Starts a signature that is the `extra_content` of the next tool call."""

_SAMPLING_FIELDS = ("temperature", "top_p", "seed", "frequency_penalty", "presence_penalty")


class ChatStreamEncoder(StreamEncoder):
    _created_at = 0
    _call_index = -1

    def start_stream(self) -> bytes:
        self._created_at = int(time.time())
        return self._encode_delta({"role": "assistant", "content": ""})

    def start_part(self, part: Part) -> bytes:
        if not isinstance(part, ToolCallPart):
            return b""
        self._call_index += 1
        return self._encode_delta({"tool_calls": [{"index": self._call_index, **_encode_tool_call(part)}]})

    def add_fragment(self, part: Part, fragment: str) -> bytes:
        if isinstance(part, TextPart):
            return self._encode_delta({"refusal" if part.is_refusal else "content": fragment})
        if isinstance(part, ReasoningPart):
            return self._encode_delta({"reasoning_content": fragment})
        return self._encode_delta({"tool_calls": [{"index": self._call_index, "function": {"arguments": fragment}}]})

    def end_part(self, part: Part) -> bytes:
        return b""

    def end_stream(self, response: ChatResponse) -> bytes:
        (choice,) = response.choices
        # In one delta, because OpenAI's SDK can join only lists whose items have an index.
        events = self._encode_delta(_encode_thinking_blocks(choice.message), choice.finish_reason)
        if self.parameters.include_stream_usage and response.usage:
            events += encode_event(self._build_chunk([]) | {"usage": encode_chat_usage(response.usage)})
        return events + b"data: [DONE]\n\n"

    def fail_stream(self, error_body: JsonObject) -> bytes:
        return encode_event(error_body)

    def _encode_delta(self, delta: JsonObject, finish_reason: str | None = None) -> bytes:
        return encode_event(self._build_chunk([{"index": 0, "delta": delta, "finish_reason": finish_reason}]))

    def _build_chunk(self, choices: list[JsonObject]) -> JsonObject:
        return {
            "id": self.response.id,
            "object": "chat.completion.chunk",
            "created": self._created_at,
            "model": self.response.model,
            "choices": choices,
        }


def encode_request(request: ChatRequest, token_limit_field: str) -> JsonObject:
    parameters = request.parameters
    settings = request.settings
    if settings.has_prefill:
        reason = "chat completions cannot continue an assistant message. End the request with a user message."
        raise UntranslatableError("prefill", reason)
    messages = [Message("system", request.system), *request.messages] if request.system else request.messages
    body: JsonObject = {
        "model": parameters.model,
        **encode_sampling(parameters, _SAMPLING_FIELDS),
        "messages": [encoded for message in messages for encoded in _encode_message(message)],
        token_limit_field: parameters.max_output_tokens,
        "tools": request.tools,
        **_encode_tool_settings(settings),
        "response_format": _encode_response_format(request),
        "stop": list(settings.stop_sequences) or None,
        "reasoning_effort": settings.effective_effort,
        "verbosity": settings.verbosity,
        "n": parameters.choice_count if parameters.choice_count > 1 else None,
        "stream": parameters.stream or None,
    }
    return drop_none_values(body)


def encode_response(response: ChatResponse) -> JsonObject:
    choices = [
        {"index": index, "message": _encode_response_message(choice.message), "finish_reason": choice.finish_reason}
        for index, choice in enumerate(response.choices)
    ]
    return {
        "id": response.id,
        "object": "chat.completion",
        "created": int(time.time()),
        "model": response.model,
        "choices": choices,
        "usage": encode_chat_usage(response.usage) if response.usage else None,
    }


def _encode_tool_settings(settings: GenerationSettings) -> JsonObject:
    if not settings.tools:
        return {}
    required_tool = settings.required_tool and {"type": "function", "function": {"name": settings.required_tool}}
    return {
        "tools": [_encode_tool(tool) for tool in settings.tools],
        "tool_choice": required_tool or settings.tool_choice,
        "parallel_tool_calls": None if settings.allows_parallel_calls else False,
    }


def _encode_tool(tool: Tool) -> JsonObject:
    is_strict = tool.is_strict and _meets_strict_mode(tool.parameters)
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": drop_none_values(function | {"strict": is_strict or None})}


def _encode_response_format(request: ChatRequest) -> JsonObject | None:
    settings = request.settings
    if request.response_schema is None:
        return {"type": "json_object"} if settings.is_json_mode else None
    json_schema = {
        "name": settings.schema_name or STRUCTURED_OUTPUT_NAME,
        "description": settings.schema_description,
        "strict": settings.is_schema_strict and _meets_strict_mode(request.response_schema),
        "schema": request.response_schema,
    }
    return {"type": "json_schema", "json_schema": drop_none_values(json_schema)}


def _meets_strict_mode(schema: JsonObject | None) -> bool:
    """Return whether every property is required. OpenAI's strict mode rejects a schema with an optional one."""
    return all(
        all(name in as_list(subschema.get("required")) for name in as_dict(subschema.get("properties")))
        for subschema in iterate_subschemas(schema)
    )


def _encode_message(message: Message) -> list[JsonObject]:
    """Return one `tool` message for each tool result in `message`, and one message for its other parts."""
    if message.verbatim is not None:
        return [message.verbatim]
    if message.role == "assistant":
        return [_encode_assistant_message(message)]
    encoded_messages: list[JsonObject] = []
    content_parts: list[Part] = []
    for part in message.parts:
        if isinstance(part, ToolResultPart):
            text, attachments = _split_tool_result(part)
            encoded_messages.append({"role": "tool", "tool_call_id": part.call_id, "content": text})
            content_parts += attachments
        else:
            content_parts.append(part)
    if content_parts or not encoded_messages:
        role = "user" if message.role == "tool" else message.role
        encoded_messages.append({"role": role, "content": _encode_content(content_parts)})
    return encoded_messages


def _split_tool_result(result: ToolResultPart) -> tuple[str, list[Part]]:
    """Return the text of `result`, and its other parts for a user message, since a tool message has only text."""
    parts = result.content if isinstance(result.content, list) else decode_content(result.content)
    texts = [part.text for part in parts if isinstance(part, TextPart)]
    attachments: list[Part] = [part for part in parts if not isinstance(part, TextPart)]
    if attachments:
        texts.append("The attachments of this result are in the next user message.")
        attachments.insert(0, TextPart(f"Attachments of the tool result {result.call_id}:"))
    text = "\n\n".join(texts)
    return f"Error: {text}" if result.is_error else text, attachments


def _encode_assistant_message(message: Message) -> JsonObject:
    encoded: JsonObject = {"role": "assistant"}
    content_parts: list[Part] = []
    call_state: JsonObject = {}
    for part in message.parts:
        if isinstance(part, ToolCallPart):
            encoded.setdefault("tool_calls", []).append(_encode_tool_call(part) | call_state)
            call_state = {}
        elif not isinstance(part, ReasoningPart):
            content_parts.append(part)
        elif (signature := part.signature or "").startswith(CALL_STATE_PREFIX):
            call_state = {"extra_content": try_parse_json(signature.removeprefix(CALL_STATE_PREFIX))}
        elif (name := signature.removeprefix(CHAT_SIGNATURE_PREFIX)) in REASONING_FIELDS:
            encoded[name] = encoded.get(name, "") + (part.text or "")
    encoded["content"] = _encode_content(content_parts) or (None if "tool_calls" in encoded else "")
    return encoded


def _encode_content(parts: list[Part]) -> str | list[JsonObject]:
    """Return text alone as one string, because many compatible servers reject a list of text parts."""
    texts = [part.text for part in parts if isinstance(part, TextPart)]
    if len(texts) == len(parts):
        return "\n\n".join(texts)
    return [_encode_media(part) if isinstance(part, MediaPart) else encode_content_block(part) for part in parts]


def _encode_media(part: MediaPart) -> JsonObject:
    if part.type == "image":
        return {"type": "image_url", "image_url": drop_none_values({"url": part.url, "detail": part.resolution})}
    if not part.url.startswith("data:"):
        reason = "chat completions cannot fetch a file from a URL. Send its content in base64."
        raise UntranslatableError("file", reason, part.source)
    return {"type": "file", "file": {"filename": part.filename or "document.pdf", "file_data": part.url}}


def _encode_response_message(message: Message) -> JsonObject:
    for part in message.parts:
        if not isinstance(part, (TextPart, ToolCallPart, ReasoningPart)):
            raise ValueError(f"Expected text, reasoning or a tool call in a completion, got a {type(part).__name__}.")
    encoded: JsonObject = {"role": "assistant", "content": message.text or None, "refusal": message.refusal or None}
    if reasoning := "".join(part.text or "" for part in message.parts if isinstance(part, ReasoningPart)):
        encoded["reasoning_content"] = reasoning
    if message.tool_calls:
        encoded["tool_calls"] = [_encode_tool_call(call) for call in message.tool_calls]
    return encoded | _encode_thinking_blocks(message)


def _encode_thinking_blocks(message: Message) -> JsonObject:
    """Return the field in which a client can send signed reasoning back."""
    blocks = [encode_reasoning(part) for part in message.parts if isinstance(part, ReasoningPart) and part.signature]
    return {"thinking_blocks": blocks} if blocks else {}


def _encode_tool_call(call: ToolCallPart) -> JsonObject:
    function = {"name": call.name, "arguments": encode_tool_arguments(call)}
    return {"id": call.id, "type": "function", "function": function}
