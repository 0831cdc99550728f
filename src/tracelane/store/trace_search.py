"""Lists a tenant's traces, newest first, by filters on their spans."""

import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import batched
from typing import Any

from sqlalchemy import ColumnElement, Connection, Integer, Row, Select, and_, bindparam, literal_column, select, tuple_

from tracelane.store.bulk import split_into_batches
from tracelane.store.schema import spans
from tracelane.store.spans import STATUS_ERROR, get_span_summaries
from tracelane.store.text_search import TextSearch

_SEARCH_TIMEOUT_SECONDS = 0.15
_INITIAL_CHUNK_SIZE = 256
_TEXT_BATCH_SIZE = 128
_MIN_COMMON_TEXT_FRACTION = 0.01
_MIN_TRACE_ID = "0" * 32

type _Condition = ColumnElement[bool]
type TraceCursor = tuple[int, str]
"""The `start_us` of a trace's newest matching span, and its `trace_id`."""
type _Position = Row[*tuple[Any, ...]]
"""A span's `start_us`, `trace_id` and `id`."""
type _Chunk = tuple[Iterable[_Position], int | None]
"""Positions, newest first, and the minimum `start_us` that they cover, or None if a page may not end there."""


@dataclass(frozen=True)
class TraceFilter:
    """A trace matches if one of its spans meets every condition."""

    since_us: int | None = None
    until_us: int | None = None
    errors_only: bool = False
    model: str | None = None
    session_ids: Sequence[str] = ()
    """The stored forms of one session's id."""
    user_ids: Sequence[str] = ()
    service: str | None = None
    prompt: str | None = None
    prompt_version: str | None = None
    text: str | None = None

    def build_conditions(self, tenant_id: str) -> tuple[list[_Condition], list[_Condition]]:
        """Return the conditions that one index covers, and the residual conditions except for `text`."""
        indexed_conditions = [spans.c.tenant_id == tenant_id]
        if self.since_us is not None:
            indexed_conditions.append(spans.c.start_us >= self.since_us)
        if self.until_us is not None:
            indexed_conditions.append(spans.c.start_us < self.until_us)
        equalities = self._list_equalities()
        if equalities:
            indexed_conditions.append(_build_equality(*equalities.pop(0)))
        return indexed_conditions, [_build_equality(_disable_index(column), values) for column, values in equalities]

    def _list_equalities(self) -> list[tuple[ColumnElement[Any], Sequence[object]]]:
        """Return the (column, permitted values) pairs, most selective first."""
        # The partial index applies to a literal, but not to a bound parameter.
        status_code = literal_column(str(STATUS_ERROR), Integer) if self.errors_only else None
        single_values = {
            "status_code": status_code,
            "prompt": self.prompt,
            "model": self.model,
            "service": self.service,
            "prompt_version": self.prompt_version,
        }
        values_by_name: dict[str, Sequence[object]] = {"session_id": self.session_ids, "user_id": self.user_ids}
        values_by_name |= {name: [value] for name, value in single_values.items() if value is not None}
        return [(spans.c[name], values) for name, values in values_by_name.items() if values]


@dataclass(frozen=True)
class TracePage:
    traces: list[list[Row[Any]]]
    """The span summaries of each trace."""
    next_cursor: TraceCursor | None


def search_traces(
    connection: Connection, tenant_id: str, trace_filter: TraceFilter, limit: int, cursor: TraceCursor | None
) -> TracePage:
    """Return up to `limit` matching traces that are older than `cursor`, newest first.

    A search that no index covers stops after `_SEARCH_TIMEOUT_SECONDS`, and returns a short page with a cursor.
    """
    trace_ids, next_cursor = _TraceSearch(connection, tenant_id, trace_filter, cursor).find_page(limit)
    summaries = get_span_summaries(connection, tenant_id, trace_ids)
    return TracePage([summaries[trace_id] for trace_id in trace_ids], next_cursor)


class _TraceSearch:
    def __init__(
        self, connection: Connection, tenant_id: str, trace_filter: TraceFilter, cursor: TraceCursor | None
    ) -> None:
        self._connection = connection
        self._cursor = cursor
        self._indexed_conditions, self._residual_conditions = trace_filter.build_conditions(tenant_id)
        # In a WHERE clause beside a more selective condition, these would make the planner scan the spans by time.
        is_match = and_(*self._indexed_conditions, *self._residual_conditions).label("is_match")
        select_checked = _select_positions().add_columns(is_match)
        self._select_by_ids = select_checked.where(spans.c.id.in_(bindparam("row_ids", expanding=True)))
        self._select_by_trace = select_checked.where(spans.c.trace_id == bindparam("trace"))
        self._text_search = TextSearch(connection, tenant_id, trace_filter.text) if trace_filter.text else None
        self._has_few_spans = bool(trace_filter.session_ids or trace_filter.user_ids)
        # An id has two stored forms. To avoid sorting their spans, the planner would scan the whole tenant by time.
        self._sort_column = _disable_index(spans.c.start_us) if self._has_few_spans else spans.c.start_us
        self._text_read_count = 0
        self._text_match_count = 0

    def find_page(self, limit: int) -> tuple[list[str], TraceCursor | None]:
        deadline = time.monotonic() + _SEARCH_TIMEOUT_SECONDS
        visited_ids: set[str] = set()
        trace_ids: list[str] = []
        with closing(self._iter_chunks()) as chunks:
            for rows, chunk_min_start_us in chunks:
                for start_us, trace_id, *_ in self._filter_by_text(rows):
                    if trace_id in visited_ids:
                        continue
                    visited_ids.add(trace_id)
                    if self._cursor and self._has_newer_match(trace_id, start_us):
                        continue  # an earlier page listed this trace
                    trace_ids.append(trace_id)
                    if len(trace_ids) == limit:
                        return trace_ids, (start_us, trace_id)
                if chunk_min_start_us is not None and time.monotonic() > deadline:
                    return trace_ids, (chunk_min_start_us, _MIN_TRACE_ID)
        return trace_ids, None

    def _iter_chunks(self) -> Generator[_Chunk]:
        """Read the newest spans. If they rarely have the text, continue with the text index's candidates."""
        unused_index = None if self._has_few_spans else self._text_search
        is_chunked = bool(self._residual_conditions or self._text_search)
        index_chunks = _iter_index_chunks(
            self._connection, self._indexed_conditions, self._sort_column, self._cursor, is_chunked
        )
        for chunk_index, (conditions, min_start_us) in enumerate(index_chunks):
            query = _select_positions(*conditions, *self._residual_conditions)
            query = query.order_by(self._sort_column.desc(), spans.c.trace_id.desc())
            with self._connection.execute(query, execution_options={"yield_per": 256}) as rows:
                # A page that ended here would never reach the text index.
                yield rows, None if unused_index and chunk_index == 0 else min_start_us
            is_rare = self._text_match_count <= self._text_read_count * _MIN_COMMON_TEXT_FRACTION
            if unused_index and is_rare and min_start_us is not None:
                if (candidate_ids := unused_index.find_candidates()) is not None:
                    yield self._sort_candidates(candidate_ids), None
                    return
                unused_index = None

    def _sort_candidates(self, row_ids: set[int]) -> list[_Position]:
        rows: list[_Position] = []
        for batch in split_into_batches(list(row_ids)):
            rows += self._list_matches(self._select_by_ids, row_ids=batch)
        unlisted_rows = [row for row in rows if not self._cursor or row[:2] < self._cursor]
        return sorted(unlisted_rows, key=tuple, reverse=True)

    def _has_newer_match(self, trace_id: str, start_us: int) -> bool:
        """Return whether a span of `trace_id` that started after `start_us` matches."""
        rows = self._list_matches(self._select_by_trace, trace=trace_id)
        return any(self._filter_by_text(row for row in rows if row.start_us > start_us))

    def _list_matches(self, query: Select[*tuple[Any, ...]], **parameters: object) -> list[_Position]:
        """Return the rows of `query` that meet every filter but the text."""
        return [row for row in self._connection.execute(query, parameters).all() if row[-1]]

    def _filter_by_text(self, rows: Iterable[_Position]) -> Iterator[_Position]:
        if not self._text_search:
            yield from rows
            return
        for batch in batched(rows, _TEXT_BATCH_SIZE, strict=False):
            matching_ids = self._text_search.filter_matches([row.id for row in batch])
            self._text_read_count += len(batch)
            self._text_match_count += len(matching_ids)
            yield from (row for row in batch if row.id in matching_ids)


def _select_positions(*conditions: _Condition) -> Select[*tuple[Any, ...]]:
    return select(spans.c.start_us, spans.c.trace_id, spans.c.id).where(*conditions)


def _iter_index_chunks(
    connection: Connection,
    indexed_conditions: list[_Condition],
    start_us: ColumnElement[Any],
    cursor: TraceCursor | None,
    is_chunked: bool,
) -> Iterator[tuple[list[_Condition], int | None]]:
    """Yield the conditions and the minimum `start_us` of each range of the index, newest first.

    The last range has no minimum, and is the only one unless `is_chunked`. Chunks double in size while scans are fast.
    """
    chunk_size = _INITIAL_CHUNK_SIZE
    unscanned_conditions = indexed_conditions
    if cursor:
        unscanned_conditions = [start_us <= cursor[0], tuple_(start_us, spans.c.trace_id) < cursor, *indexed_conditions]
    while is_chunked:
        scan_start_time = time.monotonic()
        query = select(start_us).where(*unscanned_conditions).order_by(start_us.desc()).offset(chunk_size).limit(1)
        min_start_us = connection.scalar(query)
        if min_start_us is None:
            break
        # SQLite seeks by the first of two bounds on a column, so the tighter bound comes first.
        yield [start_us >= min_start_us, *unscanned_conditions], min_start_us
        unscanned_conditions = [start_us < min_start_us, *indexed_conditions]
        if time.monotonic() - scan_start_time < _SEARCH_TIMEOUT_SECONDS / 10:
            chunk_size *= 2
    yield unscanned_conditions, None


def _build_equality(column: ColumnElement[Any], values: Sequence[object]) -> _Condition:
    return column == values[0] if len(values) == 1 else column.in_(values)


def _disable_index(column: ColumnElement[Any]) -> ColumnElement[Any]:
    """Return `column` with a no-op, which stops the planner from using its index."""
    return column + (0 if isinstance(column.type, Integer) else "")
