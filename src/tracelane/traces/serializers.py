"""The JSON representations of spans and traces in the API."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec

from tracelane.store.spans import STATUS_ERROR, SpanRow

_EPOCH = datetime.fromtimestamp(0, UTC)
_INTERNAL_FIELDS = ("tenant_id", "details", "start_us", "is_tool_call")


def format_timestamp(time_us: int) -> str:
    """Return `time_us`, in microseconds since the epoch, in ISO 8601."""
    return f"{_EPOCH + timedelta(microseconds=time_us):%Y-%m-%dT%H:%M:%S.%fZ}"


def format_prompt_label(name: str, version: str | None) -> str:
    return f"{name}@{version}" if version else name


def serialize_span(row: SpanRow) -> dict[str, Any]:
    fields = row._asdict()
    if row.details:
        fields |= msgspec.json.decode(row.details)
    for name in _INTERNAL_FIELDS:
        del fields[name]
    return fields | {
        "start_time_us": row.start_us,
        "start_time": format_timestamp(row.start_us),
        "end_time": format_timestamp(row.start_us + row.duration_us),
    }


def serialize_trace(spans: Sequence[Any]) -> dict[str, Any]:
    """Return the summary of a trace. `cost_usd` is None if none of its calls has a price."""
    roots_first = sorted(spans, key=lambda span: (span.parent_span_id is not None, span.start_us))
    start_us = min(span.start_us for span in spans)
    end_us = max(span.start_us + span.duration_us for span in spans)
    calls = _select_distinct_calls(spans)
    costs_usd = [call.cost_usd for call in calls if call.cost_usd is not None]
    return {
        "trace_id": roots_first[0].trace_id,
        "name": roots_first[0].name,
        "start_time": format_timestamp(start_us),
        "duration_us": end_us - start_us,
        "spans": len(spans),
        "errors": sum(span.status_code == STATUS_ERROR for span in spans),
        "models": sorted({span.model for span in spans if span.model}),
        "service": next((span.service for span in roots_first if span.service), None),
        "session_id": next((span.session_id for span in roots_first if span.session_id), None),
        "user_id": next((span.user_id for span in roots_first if span.user_id), None),
        "tokens": sum((call.input_tokens or 0) + (call.output_tokens or 0) for call in calls),
        "prompts": sorted({format_prompt_label(span.prompt, span.prompt_version) for span in spans if span.prompt}),
        "cost_usd": round(sum(costs_usd), 9) if costs_usd else None,
    }


def _select_distinct_calls(spans: Sequence[Any]) -> list[Any]:
    """Return one span for each model call of a trace."""
    calls = [span for span in spans if span.call_source and span.duplicate_of != "otlp"]
    if any(call.call_source == "gateway" for call in calls):
        return [call for call in calls if not call.duplicate_of]
    # If the application sent no trace context, the gateway's spans of its calls are in other traces.
    return calls
