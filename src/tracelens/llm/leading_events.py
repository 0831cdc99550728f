"""Classifies the events at the start of a stream, in any protocol, to find its first generated content."""

from tracelens.llm.json_values import JsonObject, as_dict, as_dict_list, try_parse_json
from tracelens.llm.messages import StreamEventKind
from tracelens.llm.provider_errors import find_error_object

_PREAMBLE_EVENT_TYPES = (
    "content_block_stop",
    "keepalive",
    "message_start",
    "ping",
    "response.created",
    "response.in_progress",
    "response.queued",
)
_PART_FIELDS_BY_EVENT_TYPE = {
    "content_block_start": "content_block",
    "response.content_part.added": "part",
    "response.output_item.added": "item",
    "response.reasoning_summary_part.added": "part",
}
_TEXT_PART_TYPES = ("message", "output_text", "reasoning", "reasoning_text", "summary_text", "text", "thinking")
_TEXT_FIELDS = ("content", "summary", "text", "thinking")


def classify_leading_event(data: bytes) -> StreamEventKind:
    """Return the kind of the event with the SSE data `data`, which is `PREAMBLE` if it has no model output."""
    if data == b"[DONE]":
        return StreamEventKind.END
    payload = as_dict(try_parse_json(data))
    if find_error_object(payload) is not None:
        return StreamEventKind.ERROR
    return StreamEventKind.PREAMBLE if _is_preamble(payload) else StreamEventKind.CONTENT


def _is_preamble(payload: JsonObject) -> bool:
    event_type = payload.get("type")
    if not isinstance(event_type, str):
        return "choices" in payload and all(map(_is_empty_choice, as_dict_list(payload["choices"])))
    if event_type in _PART_FIELDS_BY_EVENT_TYPE:
        part = as_dict(payload.get(_PART_FIELDS_BY_EVENT_TYPE[event_type]))
        return part.get("type") in _TEXT_PART_TYPES and not any(part.get(name) for name in _TEXT_FIELDS)
    if event_type == "content_block_delta":
        return _is_empty_delta(as_dict(payload.get("delta")))
    return event_type in _PREAMBLE_EVENT_TYPES or payload.get("delta") == ""


def _is_empty_choice(choice: JsonObject) -> bool:
    return not choice.get("finish_reason") and _is_empty_delta(as_dict(choice.get("delta")))


def _is_empty_delta(delta: JsonObject) -> bool:
    return not any(value for name, value in delta.items() if name not in ("role", "type"))
