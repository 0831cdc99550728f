"""Searches a tenant's traces, one page at a time."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, Literal

import msgspec
from pydantic import Field
from sqlalchemy import Connection

from tracelane.store.spans import get_span_attributes
from tracelane.store.trace_search import TraceFilter, search_traces
from tracelane.traces.pseudonyms import list_stored_ids
from tracelane.traces.serializers import serialize_trace
from tracelens.core.record import Record
from tracelens.core.span_messages import parse_message_parts


class TraceQuery(Record):
    limit: int = Field(default=50, ge=1, le=500)
    cursor: str | None = Field(default=None, pattern=r"^[0-9]{1,17}-[0-9a-f]{32}$")
    """The start time in microseconds and the trace id at which the previous page ended."""
    since: datetime | None = None
    until: datetime | None = None
    status: Literal["error"] | None = None
    model: str | None = None
    session: str | None = None
    user: str | None = None
    service: str | None = None
    prompt: str | None = None
    """A name, or `name@version`."""
    text: str | None = Field(default=None, max_length=500)

    def fetch_page(self, connection: Connection, tenant_id: str, include_inputs: bool = False) -> dict[str, Any]:
        """Return `traces` and `next_cursor`. With `include_inputs`, each trace also has the text of its `input`."""
        trace_filter = self._build_filter(connection, tenant_id)
        page = search_traces(connection, tenant_id, trace_filter, self.limit, _parse_cursor(self.cursor))
        traces = [serialize_trace(spans) for spans in page.traces]
        if include_inputs:
            input_spans = [_select_input_span(spans) for spans in page.traces]
            span_keys = [(span.trace_id, span.span_id) for span in input_spans]
            attributes_by_trace_id = get_span_attributes(connection, tenant_id, span_keys)
            for trace in traces:
                trace["input"] = _get_input_text(msgspec.json.decode(attributes_by_trace_id[trace["trace_id"]]))
        return {"traces": traces, "next_cursor": _format_cursor(page.next_cursor)}

    def _build_filter(self, connection: Connection, tenant_id: str) -> TraceFilter:
        prompt_name, _, prompt_version = (self.prompt or "").partition("@")
        return TraceFilter(
            since_us=_convert_to_microseconds(self.since),
            until_us=_convert_to_microseconds(self.until),
            errors_only=bool(self.status),
            model=self.model,
            session_ids=list_stored_ids(connection, tenant_id, self.session) if self.session else (),
            user_ids=list_stored_ids(connection, tenant_id, self.user) if self.user else (),
            service=self.service,
            prompt=prompt_name or None,
            prompt_version=prompt_version or None,
            text=self.text,
        )


def _parse_cursor(cursor: str | None) -> tuple[int, str] | None:
    if not cursor:
        return None
    start_us, _, trace_id = cursor.partition("-")
    return int(start_us), trace_id


def _format_cursor(position: tuple[int, str] | None) -> str | None:
    if position is None:
        return None
    start_us, trace_id = position
    return f"{start_us}-{trace_id}"


def _select_input_span(spans: Sequence[Any]) -> Any:
    """Return the first model call among `spans`, or else the first span. An embedding has no output tokens."""
    return min(spans, key=lambda span: (not span.call_source, span.output_tokens == 0, span.start_us))


def _get_input_text(attributes: dict[str, Any]) -> str:
    texts = [part.get("content") for part in parse_message_parts(attributes, "input", "text")]
    return str(texts[-1] if texts else attributes.get("input.value", ""))


def _convert_to_microseconds(timestamp: datetime | None) -> int | None:
    """Return microseconds since the epoch. A `timestamp` without a time zone is in UTC."""
    if timestamp is None:
        return None
    return round(timestamp.replace(tzinfo=timestamp.tzinfo or UTC).timestamp() * 1e6)
