"""Spans and export requests in OTLP's JSON encoding."""

import time

STATUS_ERROR = 2


def format_trace_id(number):
    return f"{number:032x}"


def format_span_id(number):
    return f"{number:016x}"


def get_trace_numbers(traces):
    """Return the `trace_number` of each of the gateway's trace summaries."""
    return [int(trace["trace_id"], 16) for trace in traces]


def build_span(trace_number, span_number=1, *, age_seconds=0.0, attributes=None, **fields):
    """Return a span of 1 ms that started `age_seconds` ago. An attribute is a string or an OTLP `AnyValue`."""
    start_ns = int((time.time() - age_seconds) * 1e9)
    key_values = [
        {"key": key, "value": value if isinstance(value, dict) else {"stringValue": value}}
        for key, value in (attributes or {}).items()
    ]
    return {
        "traceId": format_trace_id(trace_number),
        "spanId": format_span_id(span_number),
        "name": "work",
        "attributes": key_values,
        # The encoding permits a 64-bit integer as a string or as a number.
        "startTimeUnixNano": str(start_ns),
        "endTimeUnixNano": start_ns + 10**6,
        **fields,
    }


def build_export_request(*spans):
    return {"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}


def ingest_spans(gateway, *spans, key=None):
    return gateway.request("POST", "/v1/traces", build_export_request(*spans), key=key)


def encode_value(value):
    """Return the JSON value `value` as an OTLP `AnyValue`."""
    if isinstance(value, dict):
        return {"kvlistValue": {"values": [{"key": key, "value": encode_value(item)} for key, item in value.items()]}}
    if isinstance(value, list):
        return {"arrayValue": {"values": [encode_value(item) for item in value]}}
    return {"intValue": value} if isinstance(value, int) else {"stringValue": value}


def encode_attributes(attributes):
    return encode_value(attributes)["kvlistValue"]["values"]


def build_log_record(trace_number, event_name, body, *, time_ns=1):
    """Return an event of the first span of a trace."""
    ids = {"traceId": format_trace_id(trace_number), "spanId": format_span_id(1)}
    return {**ids, "eventName": event_name, "timeUnixNano": time_ns, "body": encode_value(body)}


def build_logs_request(*records):
    return {"resourceLogs": [{"scopeLogs": [{"logRecords": records}]}]}
