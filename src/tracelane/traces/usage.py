"""Aggregates model calls by period, by model and by key, with the rejected calls and the failed attempts."""

import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from sqlalchemy import Connection, Row

from tracelane.store.usage import (
    DAY_SECONDS,
    HOUR_SECONDS,
    LATENCY_BINS_PER_OCTAVE,
    MINUTE_SECONDS,
    StoredSource,
    get_failure_totals,
    get_usage_totals,
    list_bucket_bounds,
)
from tracelane.traces.serializers import format_timestamp
from tracelens.core.record import Record
from tracelens.llm.pricing import NANO_USD_PER_USD

TimeWindow = Literal["1h", "24h", "7d", "30d"]
CallSource = Literal["all", "gateway", "otlp"]

# The number of periods in each window, and the length of one.
_PERIODS_BY_WINDOW: dict[TimeWindow, tuple[int, int]] = {
    "1h": (60, MINUTE_SECONDS),
    "24h": (24, HOUR_SECONDS),
    "7d": (7, DAY_SECONDS),
    "30d": (30, DAY_SECONDS),
}
_STORED_SOURCES: dict[CallSource, tuple[StoredSource, ...]] = {
    "all": ("gateway", "otlp"),
    "gateway": ("gateway",),
    "otlp": ("otlp", "otlp_proxied"),
}


class UsageQuery(Record):
    last: TimeWindow | None = None
    source: CallSource = "all"
    """A proxied call that the application also reports is in `gateway` and in `otlp`, and once in `all`."""
    model: str | None = None
    key: str | None = None


@dataclass
class UsageTotals:
    call_count: int = 0
    error_count: int = 0
    rejection_count: int = 0
    """Not included in `call_count`."""
    input_tokens: int = 0
    output_tokens: int = 0
    cost_nano_usd: int = 0
    priced_call_count: int = 0
    latency_histogram: Counter[int] = field(default_factory=Counter)

    @property
    def request_count(self) -> int:
        return self.call_count + self.rejection_count

    @property
    def unpriced_call_count(self) -> int:
        """A lower bound on the successful calls without a cost, because a failed call may have one."""
        return max(self.call_count - self.priced_call_count - self.error_count, 0)

    @property
    def cost_usd(self) -> float | None:
        return self.cost_nano_usd / NANO_USD_PER_USD if self.priced_call_count else None

    def add_row(self, row: Row[Any]) -> None:
        """Add a row from `get_usage_totals`, whose columns after the grouping keys are a latency bin and its sums."""
        latency_bin, call_count, error_count, input_tokens, output_tokens, cost_nano_usd, priced_call_count = map(
            int, row[-7:]
        )
        self.latency_histogram[latency_bin] += call_count
        self.call_count += call_count
        self.error_count += error_count
        self.input_tokens += input_tokens
        self.output_tokens += output_tokens
        self.cost_nano_usd += cost_nano_usd
        self.priced_call_count += priced_call_count

    def estimate_latency_us(self, percentile: float) -> float | None:
        """Return the latency at `percentile` (0 to 100), interpolated within a bin whose bounds are 19% apart."""
        rank = self.call_count * percentile / 100
        for latency_bin, call_count in sorted(self.latency_histogram.items()):
            if rank <= call_count:
                return float(2 ** ((latency_bin + rank / call_count) / LATENCY_BINS_PER_OCTAVE))
            rank -= call_count
        return None


@dataclass
class UsageReport:
    window: TimeWindow
    source: CallSource
    sources: list[CallSource]
    """The sources from which the tenant has any calls."""
    periods: dict[int, UsageTotals]
    """Keyed by the period's start, in seconds since the epoch."""
    total: UsageTotals = field(default_factory=UsageTotals)
    models: dict[str, UsageTotals] = field(default_factory=lambda: defaultdict(UsageTotals))
    keys: dict[str, UsageTotals] = field(default_factory=lambda: defaultdict(UsageTotals))
    rejections: Counter[tuple[str, str]] = field(default_factory=Counter)
    """By key id and error code."""
    failed_attempts: Counter[tuple[str, str]] = field(default_factory=Counter)
    """By deployment, and error code or HTTP status."""

    def add_failure_row(self, row: Row[Any]) -> None:
        failure_count = int(row.failures)
        if row.deployment:
            self.failed_attempts[row.deployment, row.reason] += failure_count
            return
        self.rejections[row.key_id, row.reason] += failure_count
        for totals in (self.total, self.periods[row.period], self.keys[row.key_id]):
            totals.rejection_count += failure_count


def build_usage_report(connection: Connection, tenant_id: str, query: UsageQuery) -> UsageReport:
    """Return the usage for `query`. Its window defaults to one that contains calls."""
    bounds_by_source = _list_bounds_by_source(connection, tenant_id)
    sources = [source for source, bounds in bounds_by_source.items() if bounds]
    window = query.last or _select_default_window(bounds_by_source[query.source])
    period_starts = _compute_period_starts(window)
    filters = {column: value for column, value in (("model", query.model), ("key_id", query.key)) if value}
    report = UsageReport(window, query.source, sources, {start: UsageTotals() for start in period_starts})
    stored_sources = _STORED_SOURCES[query.source]
    for row in get_usage_totals(connection, tenant_id, stored_sources, period_starts, filters, "period"):
        report.periods[row.period].add_row(row)
    for row in get_usage_totals(connection, tenant_id, stored_sources, period_starts, filters, "model_and_key"):
        report.total.add_row(row)
        report.models[row.model].add_row(row)
        report.keys[row.key_id].add_row(row)
    if "gateway" in stored_sources:
        for row in get_failure_totals(connection, tenant_id, period_starts, filters):
            report.add_failure_row(row)
    return report


def serialize_usage_report(report: UsageReport, key_names: Mapping[str, str]) -> dict[str, Any]:
    """Return `report` as the API's JSON. Each list has its largest count first."""
    return {
        "last": report.window,
        "source": report.source,
        "since": format_timestamp(min(report.periods) * 10**6),
        "total": _serialize_totals(report.total),
        "models": [{"model": model, **_serialize_totals(totals)} for model, totals in _sort_totals(report.models)],
        "keys": [
            {"key_id": key_id, "key_name": key_names.get(key_id), **_serialize_totals(totals)}
            for key_id, totals in _sort_totals(report.keys)
        ],
        "rejections": [
            {"key_id": key_id, "key_name": key_names.get(key_id), "reason": reason, "count": count}
            for (key_id, reason), count in report.rejections.most_common()
        ],
        "failed_attempts": [
            {"deployment": deployment, "reason": reason, "count": count}
            for (deployment, reason), count in report.failed_attempts.most_common()
        ],
    }


def _sort_totals(totals_by_name: dict[str, UsageTotals]) -> list[tuple[str, UsageTotals]]:
    return sorted(totals_by_name.items(), key=lambda item: (-item[1].request_count, item[0]))


def _serialize_totals(totals: UsageTotals) -> dict[str, Any]:
    return {
        "calls": totals.call_count,
        "errors": totals.error_count,
        "rejected": totals.rejection_count,
        "input_tokens": totals.input_tokens,
        "output_tokens": totals.output_tokens,
        "cost_usd": totals.cost_usd,
        "priced_calls": totals.priced_call_count,
    }


def _list_bounds_by_source(connection: Connection, tenant_id: str) -> dict[CallSource, list[int]]:
    bounds = {source: list_bucket_bounds(connection, tenant_id, source) for source in get_args(StoredSource.__value__)}
    return {
        source: [bound for stored_source in stored_sources for bound in bounds[stored_source]]
        for source, stored_sources in _STORED_SOURCES.items()
    }


def _compute_period_starts(window: TimeWindow) -> range:
    period_count, period_seconds = _PERIODS_BY_WINDOW[window]
    end = (int(time.time()) // period_seconds + 1) * period_seconds
    return range(end - period_count * period_seconds, end, period_seconds)


def _select_default_window(bucket_bounds: list[int]) -> TimeWindow:
    # In a fixed 24-hour window, a new gateway's traffic would be a single bar, and an idle gateway's would be absent.
    if not bucket_bounds or min(bucket_bounds) >= _compute_period_starts("1h").start:
        return "1h"
    return "24h" if max(bucket_bounds) >= _compute_period_starts("24h").start else "30d"
