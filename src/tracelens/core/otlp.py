"""Decodes OTLP export requests of spans and of log records, for both the gate and the gateway.

The protobuf decoder and `otlp_json` return objects with the same field names, so one conversion serves both.
Every function raises `ValueError` for invalid input.
"""

import base64
import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from tracelens.core import otlp_json
from tracelens.core.span_events import SpanEvent, is_message_event, merge_event_messages
from tracelens.core.spans import SpanData

type Signal = Literal["traces", "logs"]

_STATUS_ERROR = 2
_MAX_VALUE_DEPTH = 32
_MAX_TIME_NS = 2**63 - 1
_ROOT_PARENT_IDS = (b"\0" * 8, "0" * 16)


class ExportRequest(NamedTuple):
    resources: list[tuple[Any, list[tuple[Any, Sequence[Any]]]]]
    """Each resource with its instrumentation scopes, and each scope with its items: spans or log records."""
    decode_item: Callable[[Any], Any]
    """Returns the message of one item. Items are decoded separately, so that an invalid one does not lose the rest."""

    def count_items(self) -> int:
        return sum(len(items) for _, scopes in self.resources for _, items in scopes)

    def iterate_items(self) -> Iterator[Any]:
        for _, scopes in self.resources:
            for _, items in scopes:
                yield from items


class LogRecord(NamedTuple):
    """A GenAI event with messages, and the ids of its span."""

    trace_id: str
    span_id: str
    event: SpanEvent


def decode_span_data(body: bytes, is_json: bool) -> list[SpanData]:
    request = parse_export_request(body, is_json, "traces")
    return [_convert_span(request.decode_item(item)) for item in request.iterate_items()]


def decode_log_records(body: bytes, is_json: bool) -> list[LogRecord]:
    """Return the GenAI events in `body` that belong to a span. Other log records are ignored."""
    request = parse_export_request(body, is_json, "logs")
    records = (
        convert_log_record(request.decode_item(item), index) for index, item in enumerate(request.iterate_items())
    )
    return [record for record in records if record]


def attach_log_records(spans: Iterable[SpanData], records: Iterable[LogRecord]) -> list[SpanData]:
    """Return `spans`, with the messages of `records` in their attributes."""
    events_by_span_id = defaultdict(list)
    for record in records:
        events_by_span_id[int(record.span_id, 16)].append(record.event)
    return [
        replace(span, attributes=merge_event_messages(span.attributes, events_by_span_id[span.span_id]))
        for span in spans
    ]


def parse_export_request(body: bytes, is_json: bool, signal: Signal) -> ExportRequest:
    if is_json:
        request = otlp_json.decode_request(body)
        decode_item = otlp_json.decode_span if signal == "traces" else otlp_json.decode_log_record
    else:
        request = _parse_protobuf(body, signal)
        decode_item = _return_message
    if signal == "traces":
        resources = [
            (group.resource, [(scope.scope, scope.spans) for scope in group.scope_spans])
            for group in request.resource_spans
        ]
    else:
        resources = [
            (group.resource, [(scope.scope, scope.log_records) for scope in group.scope_logs])
            for group in request.resource_logs
        ]
    return ExportRequest(resources, decode_item)


def encode_export_response(signal: Signal, is_json: bool, rejected_count: int, error_message: str) -> bytes:
    """Return an empty response, or one with `partial_success` if `rejected_count` items were rejected."""
    if not rejected_count:
        return b"{}" if is_json else b""
    if is_json:
        count_field = "rejectedSpans" if signal == "traces" else "rejectedLogRecords"
        return json.dumps(
            {"partialSuccess": {count_field: str(rejected_count), "errorMessage": error_message}}
        ).encode()
    from opentelemetry.proto.collector.trace.v1 import trace_service_pb2

    # The response for log records has the same field numbers and types.
    partial_success = trace_service_pb2.ExportTracePartialSuccess(
        rejected_spans=rejected_count, error_message=error_message
    )
    return trace_service_pb2.ExportTraceServiceResponse(partial_success=partial_success).SerializeToString()


def convert_log_record(record: Any, index: int) -> LogRecord | None:
    """Return the `index`th `record` of a request, or None unless it is a GenAI event that belongs to a span."""
    attributes = decode_attributes(record.attributes)
    name = str(record.event_name or attributes.get("event.name"))
    if not is_message_event(name) or not format_hex(record.span_id).strip("0"):
        return None
    event = {
        "name": name,
        "time_ns": validate_time(record.time_unix_nano or record.observed_time_unix_nano),
        "index": index,
        "attributes": attributes,
        "body": _decode_value(record.body, depth=0),
    }
    return LogRecord(parse_trace_id(record.trace_id), parse_span_id(record.span_id), event)


def decode_attributes(key_values: Iterable[Any]) -> dict[str, Any]:
    attributes = {}
    for key_value in key_values:
        value = key_value.value
        # Most values are strings or integers, and reading those fields first saves a function call.
        attributes[key_value.key] = value.string_value or value.int_value or _decode_value(value, depth=0)
    return attributes


def decode_events(events: Iterable[Any]) -> list[dict[str, Any]]:
    return [
        {"name": event.name, "time_us": event.time_unix_nano // 1000, "attributes": decode_attributes(event.attributes)}
        for event in events
    ]


def validate_time(time_ns: int) -> int:
    if not 0 <= time_ns <= _MAX_TIME_NS:
        raise ValueError(f"a time should be from 0 to 2**63 - 1 ns; found {time_ns}")
    return time_ns


def format_hex(raw_id: bytes | str) -> str:
    return raw_id.hex() if isinstance(raw_id, bytes) else raw_id.lower()


def parse_trace_id(raw_id: bytes | str) -> str:
    return _parse_id(raw_id, 32, "traceId")


def parse_span_id(raw_id: bytes | str) -> str:
    return _parse_id(raw_id, 16, "spanId")


def parse_parent_span_id(raw_id: bytes | str) -> str | None:
    """Return None for a root span, whose parent id is absent or all zeros."""
    if not raw_id or raw_id in _ROOT_PARENT_IDS:
        return None
    return _parse_id(raw_id, 16, "parentSpanId")


def _parse_protobuf(body: bytes, signal: Signal) -> Any:
    # Imported on use, because protobuf needs 3 MB of memory.
    from google.protobuf.message import DecodeError
    from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

    message_class = ExportTraceServiceRequest if signal == "traces" else ExportLogsServiceRequest
    try:
        return message_class.FromString(body)
    except DecodeError as error:
        raise ValueError(str(error)) from None


def _return_message(message: Any) -> Any:
    return message


def _convert_span(span: Any) -> SpanData:
    parent_id = parse_parent_span_id(span.parent_span_id)
    return SpanData(
        span_id=int(parse_span_id(span.span_id), 16),
        parent_id=int(parent_id, 16) if parent_id else None,
        name=span.name,
        start_ns=validate_time(span.start_time_unix_nano),
        end_ns=validate_time(span.end_time_unix_nano),
        attributes=merge_event_messages(decode_attributes(span.attributes), decode_events(span.events)),
        error=(span.status.message or "error") if span.status.code == _STATUS_ERROR else None,
    )


def _decode_value(value: Any, depth: int) -> Any:
    field_name = value.WhichOneof("value")
    if field_name is None:
        return None
    if depth > _MAX_VALUE_DEPTH:
        raise ValueError(f"an attribute is nested more than {_MAX_VALUE_DEPTH} levels deep")
    content = getattr(value, field_name)
    if field_name == "array_value":
        return [_decode_value(item, depth + 1) for item in content.values]
    if field_name == "kvlist_value":
        return {key_value.key: _decode_value(key_value.value, depth + 1) for key_value in content.values}
    if field_name == "double_value" and not math.isfinite(content):
        return str(content)
    return base64.b64encode(content).decode() if isinstance(content, bytes) else content


def _parse_id(raw_id: bytes | str, digit_count: int, field_name: str) -> str:
    if type(raw_id) is bytes and len(raw_id) * 2 == digit_count and any(raw_id):  # protobuf needs no other check
        return raw_id.hex()
    hex_id = format_hex(raw_id)
    if len(hex_id) != digit_count or hex_id.strip("0123456789abcdef") or not hex_id.strip("0"):
        raise ValueError(f"a {field_name} should be {digit_count} hex digits, not all 0; found {hex_id[:40]!r}")
    return hex_id
