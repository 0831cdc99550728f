"""Finds the spans that report a model call which another span also records, so that totals count the call once.

The spans of one call can arrive in any order and in different batches. Each batch is therefore compared with the
stored spans, and a call that was counted can become a duplicate later.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import batched
from typing import Any, Literal

from sqlalchemy import Connection, Row, Select, Text, bindparam, select, update

from tracelane.store.bulk import split_into_batches
from tracelane.store.schema import spans
from tracelane.store.spans import SpanRow
from tracelane.store.usage import MINUTE_SECONDS, list_gateway_models, reassign_usage
from tracelens.core.spans import find_wrapper_ids
from tracelens.core.transcript import StepType

type _Span = SpanRow | Row[Any]
type _SpanKey = tuple[str, str, str | None]
"""A tenant id, a trace id and a span id."""
type _Source = Literal["gateway", "otlp"]

_SOURCES: tuple[_Source, ...] = ("otlp", "gateway")
# The number of stored spans that may lie between two spans of one call. Each takes a query.
_MAX_DEPTH = 32
# Between an application's span of a call and the gateway's, for a match without a trace context.
_MAX_START_DIFFERENCE_US = 2 * 10**6
# The index is probed for every combination of a batch's trace ids and span ids.
_ID_BATCH_SIZE = 24

_COLUMN_NAMES = (
    *("tenant_id", "trace_id", "span_id", "parent_span_id", "call_source", "is_tool_call", "duplicate_of"),
    *("start_us", "duration_us", "status_code", "model", "key_id", "input_tokens", "output_tokens", "cost_usd"),
)
_SELECT_SPANS = select(*(spans.c[name] for name in _COLUMN_NAMES))
_IS_IN_TRACES = spans.c.trace_id.in_(bindparam("trace_ids", type_=Text(), expanding=True))
_SPAN_IDS = bindparam("span_ids", type_=Text(), expanding=True)
_SELECT_BY_ID = _SELECT_SPANS.where(_IS_IN_TRACES, spans.c.span_id.in_(_SPAN_IDS))
_SELECT_BY_PARENT_ID = _SELECT_SPANS.where(_IS_IN_TRACES, spans.c.parent_span_id.in_(_SPAN_IDS))
_MARK_SPAN = (
    update(spans)
    .where(*(spans.c[name] == bindparam(f"marked_{name}") for name in ("trace_id", "span_id", "tenant_id")))
    .values(duplicate_of=bindparam("source"))
)


def mark_duplicate_calls(connection: Connection, new_spans: Sequence[SpanRow]) -> None:
    """Set `duplicate_of` for the calls that `new_spans` make duplicates, and correct the usage totals.

    Call it under the write lock, after the spans are inserted and their usage is added.
    """
    spans_by_key: dict[_SpanKey, _Span] = {
        _get_key(span): span for span in new_spans if span.call_source != "gateway" or span.parent_span_id
    }
    if not spans_by_key:
        return
    ancestors = _select_ancestors(connection, spans_by_key)
    spans_by_key |= ancestors
    _add_descendants(connection, spans_by_key, ancestors.keys())
    sources = _find_wrappers(spans_by_key)
    innermost_calls = [span for span in new_spans if span.call_source == "otlp" and _get_key(span) not in sources]
    sources |= dict.fromkeys(map(_get_key, _find_proxied_calls(connection, innermost_calls)), "gateway")
    _store_duplicates(connection, sources)


def _get_key(span: _Span) -> _SpanKey:
    return span.tenant_id, span.trace_id, span.span_id


def _get_parent_key(span: _Span) -> _SpanKey:
    return span.tenant_id, span.trace_id, span.parent_span_id


def _is_step(span: _Span) -> bool:
    return bool(span.call_source or span.is_tool_call)


def _select_batch(connection: Connection, query: Select[Any], keys: Sequence[_SpanKey]) -> Sequence[Row[Any]]:
    """Return the rows for any combination of the trace ids and span ids of `keys`, in any tenant."""
    parameters = {"trace_ids": list({key[1] for key in keys}), "span_ids": list({key[2] for key in keys})}
    return connection.execute(query, parameters).all()


def _select_spans(connection: Connection, keys: Collection[_SpanKey]) -> dict[_SpanKey, Row[Any]]:
    batches = batched(keys, _ID_BATCH_SIZE, strict=False)
    rows = (row for batch in batches for row in _select_batch(connection, _SELECT_BY_ID, batch))
    return {key: row for row in rows if (key := _get_key(row)) in keys}


def _select_ancestors(connection: Connection, new_spans: dict[_SpanKey, _Span]) -> dict[_SpanKey, _Span]:
    """Return the stored ancestors of `new_spans`, up to the nearest model call or tool call of each."""
    ancestors: dict[_SpanKey, _Span] = {}
    children = list(new_spans.values())
    for _ in range(_MAX_DEPTH):
        parent_keys = {_get_parent_key(span) for span in children if span.parent_span_id}
        parents = _select_spans(connection, parent_keys - new_spans.keys() - ancestors.keys())
        ancestors |= parents
        children = [span for span in parents.values() if not _is_step(span)]
        if not children:
            break
    return ancestors


def _add_descendants(
    connection: Connection, spans_by_key: dict[_SpanKey, _Span], ancestor_keys: Collection[_SpanKey]
) -> None:
    """Add the stored descendants of the reported calls, down to the nearest model calls and tool calls.

    The stored children of `ancestor_keys` are omitted, because an earlier batch has compared them.
    """
    children_by_key = defaultdict(list)
    for span in spans_by_key.values():
        children_by_key[_get_parent_key(span)].append(span)
    parent_keys = [key for key, span in spans_by_key.items() if span.call_source == "otlp"]
    for _ in range(_MAX_DEPTH):
        for batch in split_into_batches([key for key in parent_keys if key not in ancestor_keys]):
            for row in _select_batch(connection, _SELECT_BY_PARENT_ID, batch):
                if spans_by_key.setdefault(_get_key(row), row) is row:
                    children_by_key[_get_parent_key(row)].append(row)
        parent_keys = [_get_key(span) for key in parent_keys for span in children_by_key[key] if not _is_step(span)]
        if not parent_keys:
            break


def _find_wrappers(spans_by_key: dict[_SpanKey, _Span]) -> dict[_SpanKey, _Source]:
    """Return the calls that enclose another span of the same call, with the source of that span."""
    parent_keys = {key: _get_parent_key(span) for key, span in spans_by_key.items()}
    call_types = {key: StepType.TOOL_CALL for key, span in spans_by_key.items() if span.is_tool_call}
    sources: dict[_SpanKey, _Source] = {}
    for source in _SOURCES:
        if calls := {key: StepType.LLM_CALL for key, span in spans_by_key.items() if span.call_source == source}:
            call_types |= calls
            sources = dict.fromkeys(_find_wrapper_keys(spans_by_key, parent_keys, call_types), source) | sources
    return sources


def _find_wrapper_keys(
    spans_by_key: dict[_SpanKey, _Span], parent_keys: dict[_SpanKey, _SpanKey], call_types: dict[_SpanKey, StepType]
) -> set[_SpanKey]:
    """Return the calls that enclose another, except those that generated output and enclose only embeddings."""
    wrapper_keys = find_wrapper_ids(parent_keys, call_types)
    if not wrapper_keys:
        return wrapper_keys
    generation_types = {key: call_types[key] for key in call_types if spans_by_key[key].output_tokens != 0}
    keys_without_output = {key for key in wrapper_keys if not spans_by_key[key].output_tokens}
    return keys_without_output | find_wrapper_ids(parent_keys, generation_types)


def _find_proxied_calls(connection: Connection, calls: list[SpanRow]) -> Iterator[SpanRow]:
    """Yield the reported `calls` during which the gateway recorded a call with the same token counts.

    Most instrumentors send no trace context, so the gateway's span is not a descendant of theirs.
    """
    calls_by_minute = defaultdict(list)
    for call in calls:
        if call.input_tokens:
            calls_by_minute[call.tenant_id, call.start_us // (MINUTE_SECONDS * 10**6)].append(call)
    for (tenant_id, _), minute_calls in calls_by_minute.items():
        candidates_by_tokens = defaultdict(list)
        for candidate in _select_gateway_calls(connection, tenant_id, minute_calls):
            candidates_by_tokens[candidate.input_tokens, candidate.output_tokens].append(candidate)
        for call in minute_calls:
            candidates = candidates_by_tokens.get((call.input_tokens, call.output_tokens or 0))
            if candidates and any(_is_during(candidate, call) for candidate in candidates):
                yield call


def _select_gateway_calls(connection: Connection, tenant_id: str, calls: list[SpanRow]) -> Iterator[Row[Any]]:
    """Yield the proxied calls that started at about the time of `calls`, with the input tokens of one of them."""
    min_start_us = min(call.start_us for call in calls) - _MAX_START_DIFFERENCE_US
    max_start_us = max(call.start_us for call in calls) + _MAX_START_DIFFERENCE_US
    # The application knows a model by its alias, so the names for the index come from the totals.
    models = list_gateway_models(connection, tenant_id, min_start_us // 10**6, max_start_us // 10**6)
    if not models:
        return
    query = _SELECT_SPANS.where(
        spans.c.tenant_id == tenant_id,
        spans.c.model.in_(models),
        spans.c.start_us.between(min_start_us, max_start_us),
        spans.c.call_source == "gateway",
    )
    for token_counts in split_into_batches(list({call.input_tokens for call in calls})):
        yield from connection.execute(query.where(spans.c.input_tokens.in_(token_counts))).all()


def _is_during(inner: _Span, outer: _Span) -> bool:
    """Return whether the middle of `inner` is within `outer`, which tolerates a small difference between clocks."""
    offset_us: int = inner.start_us + inner.duration_us // 2 - outer.start_us
    return bool(0 <= offset_us <= outer.duration_us)


def _store_duplicates(connection: Connection, sources: dict[_SpanKey, _Source]) -> None:
    # A resent span is already marked. A duplicate of the gateway's span can still become one of another reported span.
    duplicates = {
        call: sources[key]
        for key, call in _select_spans(connection, sources).items()
        if call.call_source == "otlp" and call.duplicate_of not in ("otlp", sources[key])
    }
    if not duplicates:
        return
    parameters = [
        {"marked_tenant_id": call.tenant_id, "marked_trace_id": call.trace_id, "marked_span_id": call.span_id}
        | {"source": source}
        for call, source in duplicates.items()
    ]
    connection.execute(_MARK_SPAN, parameters)
    reassign_usage(connection, duplicates)
