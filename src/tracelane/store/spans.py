"""Inserting, reading and deleting spans and their log records."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import msgspec
from sqlalchemy import Connection, Row, Select, delete, func, select

from tracelane.store.bulk import insert_many, split_into_batches
from tracelane.store.schema import span_logs, spans, tenants
from tracelane.store.searchable_text import CONTENT_TEXT, LOG_TEXT, SPAN_TEXT
from tracelane.store.span_contents import (
    MAX_INLINE_LENGTH,
    delete_references,
    delete_unreferenced_nodes,
    insert_references,
    pack_attributes,
    restore_attributes,
)
from tracelane.store.text_index import mark_segments_stale
from tracelens.core.span_events import merge_event_messages

# OpenTelemetry's status codes.
STATUS_UNSET = 0
STATUS_ERROR = 2

_MAX_BATCHED_ATTRIBUTES_LENGTH = 2**15
_ROW_COLUMNS = [column for column in spans.c if column is not spans.c.id]
_SUMMARY_COLUMNS = [column for column in _ROW_COLUMNS if column.name not in ("attributes", "details", "status_message")]
_SPAN_LOCK_KEY = 8390876143526063471
# The idle timeout disconnects a replica that hangs while it holds the lock. Inserts queue behind a waiting exclusive
# lock, so that one gives up early.
_LOCK_SQL = "SELECT set_config('idle_in_transaction_session_timeout', '10s', true), "
_SHARED_LOCK_SQL = f"{_LOCK_SQL} pg_advisory_xact_lock_shared({_SPAN_LOCK_KEY})"
_EXCLUSIVE_LOCK_SQL = f"{_LOCK_SQL} set_config('lock_timeout', '2s', true), pg_advisory_xact_lock({_SPAN_LOCK_KEY})"

type _SpanKey = tuple[str, str, str]
"""A tenant id, a trace id and a span id."""


class SpanRow(NamedTuple):
    tenant_id: str
    trace_id: str
    span_id: str
    parent_span_id: str | None
    name: str
    kind: int
    start_us: int
    duration_us: int
    status_code: int
    status_message: str | None
    service: str | None
    model: str | None
    session_id: str | None
    cost_usd: float | None
    attributes: str
    details: str | None
    """JSON with the span's resource, scope, events and links."""
    key_id: str | None
    call_source: Literal["gateway", "otlp"] | None
    """How the model call was recorded, or None if the span is not a model call."""
    input_tokens: int | None
    output_tokens: int | None
    prompt: str | None
    prompt_version: str | None
    user_id: str | None = None
    """The application's end user."""
    is_tool_call: bool | None = None
    duplicate_of: Literal["gateway", "otlp"] | None = None
    """The source of another span that records the same model call."""


class SpanLogRow(NamedTuple):
    tenant_id: str
    trace_id: str
    span_id: str
    record_id: str
    """A hash of the record, so that a resent one is stored once."""
    time_us: int
    record: str


def lock_spans(connection: Connection, *, is_exclusive: bool = False) -> None:
    """Acquire the span lock until the transaction ends, before any other lock. SQLite has only one writer.

    Inserts share it, and deletions hold it exclusively, so content is never deleted while a new span comes to need it.
    """
    if connection.dialect.name == "postgresql":
        connection.exec_driver_sql(_EXCLUSIVE_LOCK_SQL if is_exclusive else _SHARED_LOCK_SQL)


def select_distinct_spans(rows: Iterable[SpanRow]) -> list[SpanRow]:
    """Return the first of `rows` with each id, which is the one that would be stored if they arrived separately."""
    rows_by_key: dict[_SpanKey, SpanRow] = {}
    for row in rows:
        rows_by_key.setdefault(row[:3], row)
    return list(rows_by_key.values())


def insert_spans(connection: Connection, rows: Sequence[SpanRow]) -> Collection[SpanRow]:
    """Insert `rows`, skipping spans that are already stored. Return the inserted spans that are model calls.

    The caller holds `lock_spans`, and has removed repeated spans with `select_distinct_spans`.
    """
    calls_by_key = {row[:3]: row for row in rows if row.call_source}
    # Only an OTLP exporter resends spans, so gateway calls need no RETURNING clause.
    are_all_calls_new = all(call.call_source == "gateway" for call in calls_by_key.values())
    if any(len(row.attributes) > MAX_INLINE_LENGTH for row in rows):
        inserted_keys = _insert_with_contents(connection, rows)
    else:
        returning_sql = "" if are_all_calls_new else "RETURNING tenant_id, trace_id, span_id"
        inserted_keys = list(
            map(tuple, insert_many(connection, spans, rows, f"ON CONFLICT DO NOTHING {returning_sql}"))
        )
    if are_all_calls_new:
        return calls_by_key.values()
    return [calls_by_key[key] for key in inserted_keys if key in calls_by_key]


def _insert_with_contents(connection: Connection, rows: Sequence[SpanRow]) -> list[Any]:
    """Insert `rows` with their large attributes as shared content, and return the keys of the inserted spans."""
    rows_by_key = {row[:3]: row for row in rows}
    large_rows = [row for row in rows if len(row.attributes) > MAX_INLINE_LENGTH]
    packed = pack_attributes(connection, [(row.tenant_id, row.attributes) for row in large_rows])
    for row, stored_text in zip(large_rows, packed.stored_texts, strict=True):
        rows_by_key[row[:3]] = row._replace(attributes=stored_text)

    inserted_rows: list[Any] = []
    sql_suffix = "ON CONFLICT DO NOTHING RETURNING tenant_id, trace_id, span_id, id"
    for batch in _split_for_insert(connection, list(rows_by_key.values())):
        inserted_rows += insert_many(connection, spans, batch, sql_suffix)
    insert_references(connection, {row[3]: rows_by_key[row[:3]].attributes for row in inserted_rows})
    if packed.has_conflicts or len(inserted_rows) < len(rows_by_key):
        # No other transaction can see the new nodes yet, so deleting them needs no exclusive lock.
        delete_unreferenced_nodes(connection, packed.new_digests, include_ancestors=False)
    return [row[:3] for row in inserted_rows]


def _split_for_insert(connection: Connection, rows: Sequence[SpanRow]) -> list[Sequence[SpanRow]]:
    """On SQLite, put each large span in a batch of its own.

    SQLite caches a prepared statement for each row count, and each statement retains its last bound values.
    """
    if connection.dialect.name != "sqlite":
        return [rows]
    small_spans = [row for row in rows if len(row.attributes) <= _MAX_BATCHED_ATTRIBUTES_LENGTH]
    large_span_batches = [[row] for row in rows if len(row.attributes) > _MAX_BATCHED_ATTRIBUTES_LENGTH]
    return [small_spans, *large_span_batches]


def is_any_span_stored(connection: Connection, rows: Sequence[SpanRow]) -> bool:
    query = select(1).select_from(spans)
    return any(connection.scalar(query.filter_by(trace_id=row.trace_id, span_id=row.span_id)) for row in rows)


def insert_span_logs(connection: Connection, rows: Sequence[SpanLogRow]) -> None:
    """Insert `rows`, skipping records that are already stored. The caller holds `lock_spans`."""
    insert_many(connection, span_logs, rows, "ON CONFLICT DO NOTHING")


def list_expired_ids(connection: Connection, before_us: int, limit: int) -> tuple[Sequence[int], Sequence[int]]:
    """Return the row ids of up to `limit` spans, and as many log records, from before `before_us`."""
    span_query = select(spans.c.id).where(spans.c.tenant_id.in_(select(tenants.c.id)), spans.c.start_us < before_us)
    log_query = select(span_logs.c.id).where(span_logs.c.time_us < before_us)
    return connection.scalars(span_query.limit(limit)).all(), connection.scalars(log_query.limit(limit)).all()


def delete_spans(connection: Connection, row_ids: Sequence[int]) -> int:
    """Delete spans and the content that only they refer to, and return their number.

    The caller holds `lock_spans` exclusively.
    """
    statement = delete(spans).where(spans.c.id.in_(row_ids)).returning(spans.c.id, spans.c.attributes)
    stored_texts_by_id = dict(connection.execute(statement).all())
    mark_segments_stale(connection, SPAN_TEXT, stored_texts_by_id)
    mark_segments_stale(connection, CONTENT_TEXT, delete_references(connection, stored_texts_by_id))
    return len(stored_texts_by_id)


def delete_span_logs(connection: Connection, row_ids: Sequence[int]) -> int:
    """Delete log records, and return their number. The caller holds `lock_spans` exclusively."""
    mark_segments_stale(connection, LOG_TEXT, row_ids)
    return connection.execute(delete(span_logs).where(span_logs.c.id.in_(row_ids))).rowcount


def get_trace_spans(connection: Connection, tenant_id: str, trace_id: str) -> list[SpanRow]:
    """Return the spans of a trace by ascending start time, then descending duration."""
    tenant_spans = _read_spans(connection, tenant_id, select(*_ROW_COLUMNS).filter_by(trace_id=trace_id))
    return sorted(tenant_spans, key=lambda span: (span.start_us, -span.duration_us))


def find_span(connection: Connection, tenant_id: str, trace_id: str, span_id: str) -> SpanRow | None:
    query = select(*_ROW_COLUMNS).filter_by(tenant_id=tenant_id, trace_id=trace_id, span_id=span_id)
    return next(iter(_read_spans(connection, tenant_id, query)), None)


def list_recent_model_calls(
    connection: Connection, tenant_id: str, since_us: int, model: str | None, excluded_session_prefix: str, limit: int
) -> list[SpanRow]:
    """Return up to `limit` model calls, newest first, except those whose session id has `excluded_session_prefix`."""
    is_excluded = func.coalesce(spans.c.session_id, "").startswith(excluded_session_prefix)
    query = (
        select(*_ROW_COLUMNS)
        .where(spans.c.tenant_id == tenant_id, spans.c.start_us >= since_us)
        .where(~is_excluded, spans.c.call_source.is_not(None))
        .order_by(spans.c.start_us.desc())
        .limit(limit)
    )
    return _read_spans(connection, tenant_id, query if model is None else query.where(spans.c.model == model))


def get_span_summaries(connection: Connection, tenant_id: str, trace_ids: list[str]) -> dict[str, list[Row[Any]]]:
    """Return the spans of each trace by trace id, without `attributes`, `details` and `status_message`."""
    summaries = defaultdict(list)
    for row in connection.execute(select(*_SUMMARY_COLUMNS).where(spans.c.trace_id.in_(trace_ids))).all():
        if row.tenant_id == tenant_id:
            summaries[row.trace_id].append(row)
    return summaries


def get_span_attributes(connection: Connection, tenant_id: str, span_keys: list[tuple[str, str]]) -> dict[str, str]:
    """Return the attribute JSON of one span per trace, by trace id. `span_keys` has (trace id, span id) pairs."""
    trace_ids = [trace_id for trace_id, _ in span_keys]
    span_ids = [span_id for _, span_id in span_keys]
    query = select(*_ROW_COLUMNS).where(spans.c.trace_id.in_(trace_ids), (spans.c.span_id + "").in_(span_ids))
    rows = _read_spans(connection, tenant_id, query)
    return {row.trace_id: row.attributes for row in rows if (row.trace_id, row.span_id) in span_keys}


def _read_spans(connection: Connection, tenant_id: str, query: Select[*tuple[Any, ...]]) -> list[SpanRow]:
    """Return the tenant's spans among the rows of `query`, with their shared content and their logged messages."""
    # As a condition beside a trace id, the tenant could make the planner scan all of its spans.
    rows = [SpanRow(*row) for row in connection.execute(query).all() if row[0] == tenant_id]
    attribute_texts = restore_attributes(connection, [row.attributes for row in rows])
    records_by_key = _read_log_records(connection, {row.trace_id for row in rows if row.call_source != "gateway"})
    for index, (row, attributes) in enumerate(zip(rows, attribute_texts, strict=True)):
        if records := records_by_key.get(row[:3]):
            attributes = msgspec.json.encode(merge_event_messages(msgspec.json.decode(attributes), records)).decode()
        if attributes is not row.attributes:
            rows[index] = row._replace(attributes=attributes)
    return rows


def _read_log_records(connection: Connection, trace_ids: Collection[str]) -> dict[_SpanKey, list[Any]]:
    columns = span_logs.c
    query = select(columns.tenant_id, columns.trace_id, columns.span_id, columns.time_us, columns.id, columns.record)
    records_by_key = defaultdict(list)
    for batch in split_into_batches(list(trace_ids)):
        for row in sorted(connection.execute(query.where(columns.trace_id.in_(batch))).all()):
            records_by_key[row[:3]].append(msgspec.json.decode(row.record))
    return records_by_key
