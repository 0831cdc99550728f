"""Reads the messages that an instrumentor reports as GenAI events, in a span or as log records, and not as attributes.

An event is a mapping with `name` and `attributes`. A log record also has `body`, `time_ns` and `index`.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from tracelens.core.span_messages import SpanMessage, decode_json_attribute, normalize_message, parse_messages

type SpanEvent = Mapping[str, Any]

_MESSAGE_EVENT = re.compile(r"gen_ai\.(?P<role>\w+)\.message")
_CHOICE_EVENT = "gen_ai.choice"
_DETAILS_EVENT = "gen_ai.client.inference.operation.details"
_DETAILS_ATTRIBUTES = (
    "gen_ai.system_instructions",
    "gen_ai.input.messages",
    "gen_ai.output.messages",
    "gen_ai.tool.definitions",
)


def is_message_event(name: str) -> bool:
    return name in (_CHOICE_EVENT, _DETAILS_EVENT) or bool(_MESSAGE_EVENT.fullmatch(name))


def merge_event_messages(attributes: Mapping[str, Any], events: Iterable[SpanEvent]) -> dict[str, Any]:
    """Return `attributes` with the messages of `events` as GenAI attributes. Messages in `attributes` take priority."""
    details: dict[str, Any] = {}
    input_messages = []
    output_messages = []
    # Some clocks count milliseconds, so the index of a record in its export breaks ties.
    for event in sorted(events, key=lambda event: (event.get("time_ns", 0), event.get("index", 0))):
        if event["name"] == _DETAILS_EVENT:
            details |= {name: value for name, value in event["attributes"].items() if name in _DETAILS_ATTRIBUTES}
        elif event["name"] == _CHOICE_EVENT:
            output_messages.append(_parse_choice(_get_body(event)))
        elif match := _MESSAGE_EVENT.fullmatch(event["name"]):
            input_messages.append(_parse_input_message(match["role"], _get_body(event)))
    # Without content capture, instrumentors still send each event, with an empty body.
    if any(message["parts"] for message in input_messages):
        details.setdefault("gen_ai.input.messages", input_messages)
    if output_messages:
        details.setdefault("gen_ai.output.messages", output_messages)
    for direction in ("input", "output"):
        name = f"gen_ai.{direction}.messages"
        if name in details and any(message["role"] != "system" for message in parse_messages(attributes, direction)):
            del details[name]
    return details | dict(attributes)


def _get_body(event: SpanEvent) -> Mapping[str, Any]:
    """Return the fields of `event`. A span event has no body, so they are in its attributes."""
    attributes: Mapping[str, Any] = event["attributes"]
    raw_body = event.get("body") or attributes.get("gen_ai.event.content")
    body = decode_json_attribute(raw_body)
    if isinstance(body, Mapping):
        return body
    return {"content": raw_body} if raw_body else attributes


def _parse_input_message(role: str, body: Mapping[str, Any]) -> SpanMessage:
    message = {"role": role, **body}
    if role == "tool" and "id" in body:
        message["tool_call_id"] = body["id"]
    return normalize_message(message)


def _parse_choice(body: Mapping[str, Any]) -> SpanMessage:
    message = decode_json_attribute(body.get("message"))
    fields = message if isinstance(message, Mapping) else {"content": body.get("message")}
    # Instrumentors put `tool_calls` either inside the message or beside it.
    parts = normalize_message({"tool_calls": body.get("tool_calls"), **fields})["parts"]
    return {"role": "assistant", "parts": parts, "finish_reason": body.get("finish_reason")}
