"""Totals of model calls and of failures, in time buckets that widen with age from a minute to an hour to a day."""

import time
from collections.abc import Iterable, Mapping, Sequence
from math import log2
from operator import add, neg
from typing import Any, Literal, NamedTuple

from sqlalchemy import ColumnElement, Connection, Row, Table, delete, func, select

from tracelane.store.bulk import build_increment_clause, insert_many
from tracelane.store.schema import failure_totals, usage_totals
from tracelane.store.spans import STATUS_ERROR, SpanRow

type StoredSource = Literal["gateway", "otlp", "otlp_proxied"]
"""`otlp_proxied` has the calls that an application reported, and that `gateway` also has."""

MINUTE_SECONDS = 60
HOUR_SECONDS = 3600
DAY_SECONDS = 86_400
LATENCY_BINS_PER_OCTAVE = 4

_MAX_MINUTE_BUCKET_AGE_SECONDS = 65 * MINUTE_SECONDS
_MAX_HOUR_BUCKET_AGE_SECONDS = 25 * HOUR_SECONDS
_SOURCES_BY_DUPLICATE_OF: dict[str | None, StoredSource] = {None: "otlp", "gateway": "otlp_proxied"}


class FailureKey(NamedTuple):
    """The primary key of `failure_totals`. `model` and `deployment` are empty for a rejected call."""

    tenant_id: str
    start_s: int
    key_id: str
    model: str
    deployment: str
    reason: str


def add_usage(connection: Connection, calls: Iterable[SpanRow]) -> None:
    rows = (_build_usage_key(call, call.call_source) + _build_usage_amounts(call) for call in calls)
    _add_to_buckets(connection, usage_totals, rows)


def reassign_usage(connection: Connection, duplicates: Mapping[Row[Any], str]) -> None:
    """Move the usage of each reported call in `duplicates` from its stored `duplicate_of` to the new value."""
    rows = []
    for call, duplicate_of in duplicates.items():
        amounts = _build_usage_amounts(call)
        rows.append(_build_usage_key(call, _SOURCES_BY_DUPLICATE_OF[call.duplicate_of]) + tuple(map(neg, amounts)))
        if new_source := _SOURCES_BY_DUPLICATE_OF.get(duplicate_of):
            rows.append(_build_usage_key(call, new_source) + amounts)
    _add_to_buckets(connection, usage_totals, rows)


def add_failures(connection: Connection, counts: Mapping[FailureKey, int]) -> None:
    _add_to_buckets(connection, failure_totals, ((*key, count) for key, count in counts.items()))


def roll_up_usage(connection: Connection) -> None:
    """Merge old minute buckets into hour buckets, and old hour buckets into day buckets."""
    now_s = int(time.time())
    for table in (usage_totals, failure_totals):
        start_s = table.c.start_s
        needs_hour_bucket = (start_s < now_s - _MAX_MINUTE_BUCKET_AGE_SECONDS) & (start_s % HOUR_SECONDS != 0)
        needs_day_bucket = (start_s < now_s - _MAX_HOUR_BUCKET_AGE_SECONDS) & (start_s % DAY_SECONDS != 0)
        statement = delete(table).where(needs_hour_bucket | needs_day_bucket).returning(*table.c)
        _add_to_buckets(connection, table, connection.execute(statement).all())


def get_usage_totals(
    connection: Connection,
    tenant_id: str,
    sources: Sequence[StoredSource],
    periods: range,
    filters: dict[str, str],
    group_by: Literal["period", "model_and_key"],
) -> Sequence[Row[Any]]:
    """Return the summed amounts for each latency bin of each group.

    `periods` contains the start of each period in Unix seconds. `filters` maps column names to required values.
    """
    columns = usage_totals.c
    group_columns: list[ColumnElement[Any]]
    if group_by == "period":
        group_columns = [_build_period_column(usage_totals, periods), columns.latency_bin]
    else:
        group_columns = [columns.model, columns.key_id, columns.latency_bin]
    sums = [func.sum(column).label(column.name) for column in columns if not column.primary_key]
    query = (
        select(*group_columns, *sums)
        .filter_by(tenant_id=tenant_id, **filters)
        .where(columns.call_source.in_(sources), _build_period_condition(usage_totals, periods))
        .group_by(*group_columns)
        .having(func.sum(columns.calls) > 0)  # `reassign_usage` can empty a group
    )
    return connection.execute(query).all()


def get_failure_totals(
    connection: Connection, tenant_id: str, periods: range, filters: dict[str, str]
) -> Sequence[Row[Any]]:
    """Return the `failures` for each `period`, `key_id`, `deployment` and `reason`."""
    columns = failure_totals.c
    group_columns: list[ColumnElement[Any]]
    group_columns = [_build_period_column(failure_totals, periods), columns.key_id, columns.deployment, columns.reason]
    sums = [func.sum(columns.failures).label("failures")]
    query = (
        select(*group_columns, *sums)
        .filter_by(tenant_id=tenant_id, **filters)
        .where(_build_period_condition(failure_totals, periods))
        .group_by(*group_columns)
    )
    return connection.execute(query).all()


def list_bucket_bounds(connection: Connection, tenant_id: str, source: StoredSource) -> list[int]:
    """Return the starts of the first and last buckets in Unix seconds, or nothing if there are none.

    For the source `gateway`, also return those of the failures.
    """
    bounds = _select_bucket_bounds(connection, usage_totals, tenant_id=tenant_id, call_source=source)
    if source == "gateway":
        bounds += _select_bucket_bounds(connection, failure_totals, tenant_id=tenant_id)
    return bounds


def list_gateway_models(connection: Connection, tenant_id: str, min_time_s: int, max_time_s: int) -> Sequence[str]:
    """Return the models of the proxied calls in the buckets that overlap a range of Unix times."""
    min_start_s = min_time_s - min_time_s % _get_bucket_seconds(time.time() - min_time_s)
    query = (
        select(usage_totals.c.model)
        .distinct()
        .filter_by(tenant_id=tenant_id, call_source="gateway")
        .where(usage_totals.c.start_s.between(min_start_s, max_time_s))
    )
    return connection.scalars(query).all()


def _select_bucket_bounds(connection: Connection, table: Table, **filters: str) -> list[int]:
    # Separate queries, because SQLite reads only one end of an index per query.
    queries = (select(aggregate(table.c.start_s)).filter_by(**filters) for aggregate in (func.min, func.max))
    return [start_s for start_s in map(connection.scalar, queries) if start_s is not None]


def _build_period_column(table: Table, periods: range) -> ColumnElement[int]:
    return (table.c.start_s - table.c.start_s % periods.step).label("period")


def _build_period_condition(table: Table, periods: range) -> ColumnElement[bool]:
    return table.c.start_s.between(periods.start, periods[-1] + periods.step - 1)


def _build_usage_key(call: SpanRow | Row[Any], source: str | None) -> tuple[object, ...]:
    latency_bin = int(log2(call.duration_us or 1) * LATENCY_BINS_PER_OCTAVE)
    return (call.tenant_id, source, call.start_us // 10**6, call.model or "", call.key_id or "", latency_bin)


def _build_usage_amounts(call: SpanRow | Row[Any]) -> tuple[int, ...]:
    return (
        1,  # calls
        int(call.status_code == STATUS_ERROR),  # errors
        call.input_tokens or 0,
        call.output_tokens or 0,
        round((call.cost_usd or 0) * 1e9),  # nano_usd
        int(call.cost_usd is not None),  # priced_calls
    )


def _add_to_buckets(connection: Connection, table: Table, rows: Iterable[Sequence[Any]]) -> None:
    """Add `rows`, whose values are in the column order of `table`, to the buckets that contain their `start_s`."""
    now_s = time.time()
    key_length = len(table.primary_key)
    time_index = table.columns.keys().index("start_s")
    totals: dict[tuple[Any, ...], Sequence[int]] = {}
    for row in rows:
        start_s = row[time_index]
        bucket_start_s = start_s - start_s % _get_bucket_seconds(now_s - start_s)
        key = (*row[:time_index], bucket_start_s, *row[time_index + 1 : key_length])
        amounts = row[key_length:]
        if key in totals:
            amounts = tuple(map(add, totals[key], amounts, strict=True))
        totals[key] = amounts
    bucket_rows = [(*key, *amounts) for key, amounts in totals.items()]
    insert_many(connection, table, bucket_rows, build_increment_clause(table))


def _get_bucket_seconds(age_seconds: float) -> int:
    if age_seconds <= _MAX_MINUTE_BUCKET_AGE_SECONDS:
        return MINUTE_SECONDS
    if age_seconds <= _MAX_HOUR_BUCKET_AGE_SECONDS:
        return HOUR_SECONDS
    return DAY_SECONDS
