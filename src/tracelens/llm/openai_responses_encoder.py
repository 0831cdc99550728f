"""Encodes the requests, responses and streams of OpenAI's Responses API."""

import os
import re
import time
from dataclasses import replace
from functools import partial
from hashlib import blake2b
from itertools import count, groupby

from tracelens.llm.codec import (
    STRUCTURED_OUTPUT_NAME,
    StreamEncoder,
    encode_content,
    encode_content_block,
    encode_tool_arguments,
    encode_tool_result_content,
)
from tracelens.llm.json_values import JsonObject, as_dict, as_str, drop_none_values, try_parse_json
from tracelens.llm.messages import (
    ChatRequest,
    ChatResponse,
    Choice,
    Message,
    OpaquePart,
    Part,
    ReasoningPart,
    RequestParameters,
    TextPart,
    ToolCallPart,
    ToolResultPart,
)
from tracelens.llm.sse import encode_typed_event
from tracelens.llm.usage import encode_responses_usage

TRANSLATED_ID_PREFIX = "resp_traceward"
"""Starts the id of a response that no provider stores."""
# The `encrypted_content` of a reasoning item is one of these, a colon, and another provider's signature.
SIGNATURE_PREFIX = "traceward"
REDACTED_PREFIX = "traceward-redacted"

_STATUSES = ("completed", "failed", "in_progress", "cancelled", "queued", "incomplete")
# An opaque part of any other type, such as `reasoning`, is an item beside the messages.
_OPAQUE_CONTENT_TYPES = ("input_image", "input_file", "input_audio", "refusal")
_ITEM_ID_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "custom_tool_call": "ctc",
    "tool_search_call": "tsc",
}
# A stored item is encrypted under its id, which must not follow from the response id that traces record.
_ITEM_ID_KEY = os.urandom(16)
_TRANSLATED_ITEM_ID = re.compile(rf"[a-z]+_{SIGNATURE_PREFIX}[0-9a-f]{{32}}_")

_encode_input_block = partial(encode_content_block, text_type="input_text")


class ResponsesStreamEncoder(StreamEncoder):
    """Streams each part as one output item."""

    def __init__(self, parameters: RequestParameters, response: ChatResponse, echoed_fields: JsonObject) -> None:
        super().__init__(parameters, response, echoed_fields)
        self._sequence_numbers = count()
        self._index = -1
        self._location: JsonObject = {}
        """The fields that identify the open part in an event."""
        self._event_prefix = ""
        self._has_summary = False

    def start_stream(self) -> bytes:
        snapshot = self._build_snapshot("in_progress")
        return self._encode("response.created", snapshot) + self._encode("response.in_progress", snapshot)

    def start_part(self, part: Part) -> bytes:
        self._index += 1
        self._has_summary = False
        item = _encode_output_item(part, self.response.id, self._index, "in_progress")
        self._location = {"item_id": item["id"], "output_index": self._index}
        self._event_prefix = f"response.{_get_event_name(part)}"
        if not isinstance(part, TextPart):
            return self._encode_item_event("added", item)
        self._location["content_index"] = 0
        events = self._encode_item_event("added", item | {"content": []})
        return events + self._encode("response.content_part.added", self._location | {"part": item["content"][0]})

    def add_fragment(self, part: Part, fragment: str) -> bytes:
        events = b""
        if isinstance(part, ToolCallPart) and part.is_search:  # it has no delta event
            return events
        if isinstance(part, ReasoningPart) and not self._has_summary:
            self._has_summary = True
            self._location["summary_index"] = 0
            summary = {"part": {"type": "summary_text", "text": ""}}
            events = self._encode("response.reasoning_summary_part.added", self._location | summary)
        fields = self._location | {"delta": fragment}
        if isinstance(part, TextPart) and not part.is_refusal:
            fields["logprobs"] = []
        return events + self._encode(f"{self._event_prefix}.delta", fields)

    def end_part(self, part: Part) -> bytes:
        item = _encode_output_item(part, self.response.id, self._index, "completed")
        events = b"".join(self._encode(name, self._location | fields) for name, fields in self._list_done_events(item))
        return events + self._encode_item_event("done", item)

    def end_stream(self, response: ChatResponse) -> bytes:
        body = encode_response(response) | self.echoed_fields
        return self._encode(f"response.{body['status']}", {"response": body})

    def fail_stream(self, error_body: JsonObject) -> bytes:
        """Return two events, because OpenAI's SDKs raise at the first and Codex reads only the second."""
        error = error_body["error"]
        snapshot = self._build_snapshot("failed")
        snapshot["response"]["error"] = {"code": error["code"] or "server_error", "message": error["message"]}
        return self._encode("error", encode_error_fields(error_body)) + self._encode("response.failed", snapshot)

    def _list_done_events(self, item: JsonObject) -> list[tuple[str, JsonObject]]:
        name = f"{self._event_prefix}.done"
        match item:
            case {"content": [block]}:
                fields = {"text": block["text"], "logprobs": []} if "text" in block else {"refusal": block["refusal"]}
                return [(name, fields), ("response.content_part.done", {"part": block})]
            case {"summary": [block]}:
                return [(name, {"text": block["text"]}), ("response.reasoning_summary_part.done", {"part": block})]
            case {"arguments": str(arguments)}:
                return [(name, {"arguments": arguments, "name": item["name"]})]
            case {"input": text}:
                return [(name, {"input": text})]
        return []

    def _build_snapshot(self, status: str) -> JsonObject:
        response = replace(self.response, choices=[Choice(Message("assistant", []), status)], usage=None)
        return {"response": encode_response(response) | self.echoed_fields}

    def _encode_item_event(self, stage: str, item: JsonObject) -> bytes:
        return self._encode(f"response.output_item.{stage}", {"output_index": self._index, "item": item})

    def _encode(self, event_type: str, fields: JsonObject) -> bytes:
        return encode_typed_event(event_type, fields | {"sequence_number": next(self._sequence_numbers)})


def encode_request(request: ChatRequest) -> JsonObject:
    """No request is translated to this protocol, so `request.settings` and media are not encoded."""
    parameters = request.parameters
    body: JsonObject = {
        "model": parameters.model,
        **parameters.sampling,
        "instructions": Message("system", request.system).text or None,
        "input": [item for message in request.messages for item in _encode_input_items(message)],
        "max_output_tokens": parameters.max_output_tokens,
        "tools": request.tools,
        "stream": parameters.stream or None,
        "background": parameters.background or None,
    }
    if request.response_schema:
        json_schema = {"name": STRUCTURED_OUTPUT_NAME, "strict": True, "schema": request.response_schema}
        body["text"] = {"format": {"type": "json_schema", **json_schema}}
    return drop_none_values(body)


def encode_response(response: ChatResponse) -> JsonObject:
    (choice,) = response.choices
    is_status = choice.finish_reason is None or choice.finish_reason in _STATUSES
    parts = choice.message.parts
    output = [
        _encode_output_item(
            part, response.id, index, "completed" if is_status or index < len(parts) - 1 else "incomplete"
        )
        for index, part in enumerate(parts)
    ]
    return {
        "id": response.id,
        "object": "response",
        "created_at": int(time.time()),
        "model": response.model,
        "status": choice.finish_reason if is_status else "incomplete",
        "error": None,
        "incomplete_details": None if is_status else {"reason": choice.finish_reason},
        "output": output,
        "usage": encode_responses_usage(response.usage) if response.usage else None,
        # The schema requires these request settings, so they have the API's defaults.
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
    }


def encode_error_fields(error_body: JsonObject) -> JsonObject:
    """Return the fields of an `error` event. The schema has no `error`, but OpenAI's SDKs raise only at that."""
    error = error_body["error"]
    return {"code": error.get("code"), "message": error["message"], "param": error.get("param"), "error": error}


def is_translated_item(item: JsonObject) -> bool:
    """Return whether the input item `item` is from a translated response, so that no provider knows it."""
    has_signature = as_str(item.get("encrypted_content")).startswith(SIGNATURE_PREFIX)
    return has_signature or _TRANSLATED_ITEM_ID.match(as_str(item.get("id"))) is not None


def _get_event_name(part: Part) -> str:
    if isinstance(part, TextPart):
        return "refusal" if part.is_refusal else "output_text"
    if isinstance(part, ToolCallPart):
        return "custom_tool_call_input" if part.is_freeform else "function_call_arguments"
    return "reasoning_summary_text"


def _is_message_content(part: Part) -> bool:
    return isinstance(part, TextPart) or (isinstance(part, OpaquePart) and part.type in _OPAQUE_CONTENT_TYPES)


def _encode_input_items(message: Message) -> list[JsonObject]:
    if message.verbatim is not None:
        return [message.verbatim]
    if not message.parts:
        return [{"role": message.role, "content": ""}]
    encode_block = _encode_output_block if message.role == "assistant" else _encode_input_block
    items: list[JsonObject] = []
    for is_content, parts in groupby(message.parts, _is_message_content):
        if is_content:
            items.append({"role": message.role, "content": encode_content(list(parts), encode_block)})
        else:
            items += [_encode_item(part) for part in parts]
    return items


def _encode_output_item(part: Part, response_id: str, index: int, status: str) -> JsonObject:
    if _is_message_content(part):
        item = {"type": "message", "role": "assistant", "content": [_encode_output_block(part)]}
    elif isinstance(part, OpaquePart):
        return part.data
    else:
        item = _encode_item(part)
    digest = blake2b(response_id.encode(errors="replace"), digest_size=16, key=_ITEM_ID_KEY).hexdigest()
    item_id = f"{_ITEM_ID_PREFIXES[str(item['type'])]}_{SIGNATURE_PREFIX}{digest}_{index}"
    return item | {"id": item_id, "status": status}


def _encode_output_block(part: Part) -> JsonObject:
    if not isinstance(part, TextPart):
        return encode_content_block(part)
    if part.is_refusal:
        return {"type": "refusal", "refusal": part.text}
    return {"type": "output_text", "text": part.text, "annotations": []}


def _encode_item(part: Part) -> JsonObject:
    if isinstance(part, ToolCallPart):
        return _encode_tool_call(part)
    if isinstance(part, ToolResultPart):
        output = encode_tool_result_content(part, _encode_input_block)
        return {"type": "function_call_output", "call_id": part.call_id, "output": output}
    if isinstance(part, ReasoningPart):
        prefix = REDACTED_PREFIX if part.is_redacted else SIGNATURE_PREFIX
        return {
            "type": "reasoning",
            "summary": [{"type": "summary_text", "text": part.text}] if part.text else [],
            "encrypted_content": f"{prefix}:{part.signature}" if part.signature else None,
        }
    return encode_content_block(part)


def _encode_tool_call(call: ToolCallPart) -> JsonObject:
    if call.is_search:
        arguments = as_dict(try_parse_json(encode_tool_arguments(call)))
        return {"type": "tool_search_call", "call_id": call.id, "execution": "client", "arguments": arguments}
    item: JsonObject = {"call_id": call.id, "name": call.name}
    if call.details and call.details.namespace:
        item["namespace"] = call.details.namespace
    if call.is_freeform:
        return item | {"type": "custom_tool_call", "input": call.arguments}
    return item | {"type": "function_call", "arguments": encode_tool_arguments(call)}
