"""Decodes OTLP's JSON encoding into objects with the interface of its protobuf messages.

Protobuf's own JSON parser is unsuitable: it reads ids as base64, and OTLP writes them in hex.
"""

from collections.abc import Callable
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct, field

from tracelens.support.json_reader import replace_lone_surrogates

_VALUE_FIELDS = (
    "string_value",
    "int_value",
    "double_value",
    "bool_value",
    "array_value",
    "kvlist_value",
    "bytes_value",
)

_EnumValue = Annotated[int, Meta(ge=0, lt=2**31)]


class _OtlpMessage(Struct, rename="camel", gc=False):
    pass


class _ArrayValue(_OtlpMessage):
    values: list[_AnyValue] = field(default_factory=list)


class _KeyValueList(_OtlpMessage):
    values: list[_KeyValue] = field(default_factory=list)


class _AnyValue(_OtlpMessage):
    string_value: str | None = None
    int_value: int | None = None
    double_value: float | None = None
    bool_value: bool | None = None
    array_value: _ArrayValue | None = None
    kvlist_value: _KeyValueList | None = None
    bytes_value: str | None = None

    def WhichOneof(self, _group_name: str) -> str | None:
        """Return the name of the field that is set, as protobuf's method does."""
        return next((name for name in _VALUE_FIELDS if getattr(self, name) is not None), None)


class _KeyValue(_OtlpMessage):
    key: str = ""
    value: _AnyValue = field(default_factory=_AnyValue)


class _MessageWithAttributes(_OtlpMessage):
    attributes: list[_KeyValue] = field(default_factory=list)


class _SpanEvent(_MessageWithAttributes):
    name: str = ""
    time_unix_nano: int = 0


class _SpanLink(_MessageWithAttributes):
    trace_id: str = ""
    span_id: str = ""


class _SpanStatus(_OtlpMessage):
    code: _EnumValue = 0
    message: str = ""


class _OtlpSpan(_MessageWithAttributes):
    trace_id: str = ""
    span_id: str = ""
    parent_span_id: str = ""
    name: str = ""
    kind: _EnumValue = 0
    start_time_unix_nano: int = 0
    end_time_unix_nano: int = 0
    events: list[_SpanEvent] = field(default_factory=list)
    links: list[_SpanLink] = field(default_factory=list)
    status: _SpanStatus = field(default_factory=_SpanStatus)


class _InstrumentationScope(_OtlpMessage):
    name: str = ""
    version: str = ""


class _LogRecord(_MessageWithAttributes):
    trace_id: str = ""
    span_id: str = ""
    event_name: str = ""
    time_unix_nano: int = 0
    observed_time_unix_nano: int = 0
    body: _AnyValue = field(default_factory=_AnyValue)


class _ScopeItems(_OtlpMessage):
    scope: _InstrumentationScope = field(default_factory=_InstrumentationScope)
    spans: list[Raw] = field(default_factory=list)
    log_records: list[Raw] = field(default_factory=list)
    # If a snake_case name were ignored as an unknown field, its items would be acknowledged and dropped.
    snake_case_logs: None = field(default=None, name="log_records")


class _ResourceItems(_OtlpMessage):
    resource: _MessageWithAttributes = field(default_factory=_MessageWithAttributes)
    scope_spans: list[_ScopeItems] = field(default_factory=list)
    scope_logs: list[_ScopeItems] = field(default_factory=list)
    snake_case_spans: None = field(default=None, name="scope_spans")
    snake_case_logs: None = field(default=None, name="scope_logs")


class _ExportRequest(_OtlpMessage):
    resource_spans: list[_ResourceItems] = field(default_factory=list)
    resource_logs: list[_ResourceItems] = field(default_factory=list)
    snake_case_spans: None = field(default=None, name="resource_spans")
    snake_case_logs: None = field(default=None, name="resource_logs")


def _build_decoder(message_class: type[_OtlpMessage]) -> Callable[[bytes], Any]:
    """Return a function that decodes one `message_class`, or raises `ValueError`."""
    # Not strict, because OTLP writes 64-bit integers as strings.
    decode = msgspec.json.Decoder(message_class, strict=False).decode

    def decode_message(data: bytes) -> Any:
        try:
            try:
                return decode(data)
            except msgspec.ValidationError as error:
                if "got `null`" not in str(error):
                    raise
            # A null means the field's default. Few exporters write one, so only they pay for the second pass.
            return decode(msgspec.json.encode(_remove_nulls(msgspec.json.decode(data))))
        except msgspec.MsgspecError as error:
            raise ValueError(str(error)) from None
        except RecursionError:
            raise ValueError("it is nested too deeply") from None

    return decode_message


def _remove_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _remove_nulls(item) for name, item in value.items() if item is not None}
    if isinstance(value, list):
        return [{} if item is None else _remove_nulls(item) for item in value]
    return value


_decode_request = _build_decoder(_ExportRequest)
decode_span = _build_decoder(_OtlpSpan)
decode_log_record = _build_decoder(_LogRecord)


def decode_request(body: bytes) -> Any:
    """Return the request in `body`, whose items still need `decode_span` or `decode_log_record`."""
    return _decode_request(replace_lone_surrogates(body))
