"""The tables of the suite's metrics and of its slices. Every number and every finding in them is a stored one."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from tracelens.core.metrics import COST, MEAN_SCORE, PASS_RATE, TOKENS, get_metric_spec, sort_metric_names
from tracelens.core.slices import TAG_PREFIX
from tracelens.gate.policy import RegressionSeverity
from tracelens.gate.verdict import GateVerdict, MetricChange, MetricVerdict, SliceFloor, SuiteChange
from tracelens.reporting.metric_formatting import format_delta, format_metric_value, format_relative_change
from tracelens.results.models import ReportData, SliceSummary
from tracelens.statistics.descriptive import FLOAT_TOLERANCE
from tracelens.support.formatting import format_count, format_list, format_score

_MAX_UNCONFIRMED_SLICE_ROWS = 6


@dataclass(frozen=True)
class ChangeRow:
    """One metric of the suite or of a slice. A cell that does not apply is empty."""

    label: str
    metric_name: str
    candidate: str
    metric_label: str = ""
    task_count: str = ""
    baseline: str = ""
    delta: str = ""
    interval: str = ""
    limit: str = ""
    finding: str = ""
    note: str = ""
    """Why the metric is unknown, or was not compared."""
    css_class: str = ""
    is_blocking: bool = False
    is_established: bool = False
    change: MetricChange | None = None

    @property
    def description(self) -> str:
        """The row as one phrase, for the formats that have no tables."""
        subject = f"{self.label} {self.metric_label}".rstrip()
        values = f"{self.baseline} -> {self.candidate}" if self.baseline else self.candidate
        change = f"{self.delta}, 95% interval {self.interval}" if self.interval else self.delta
        details = ", ".join(filter(None, (change, self.limit and f"limit {self.limit}", self.finding)))
        return f"{subject} {values} ({details})" if details else f"{subject} {values}"


class Column(NamedTuple):
    heading: str
    field_name: str
    is_numeric: bool = True


_VALUE_COLUMNS = (
    Column("Metric", "metric_label", is_numeric=False),
    Column("Tasks", "task_count"),
    Column("Baseline", "baseline"),
    Column("Now", "candidate"),
    Column("Change", "delta"),
    Column("95% interval", "interval"),
    Column("Limit", "limit"),
    Column("Finding", "finding", is_numeric=False),
)


@dataclass(frozen=True)
class ChangeTable:
    label_heading: str
    rows: Sequence[ChangeRow]

    @cached_property
    def columns(self) -> list[Column]:
        """The label's column, and those in which some row has a value."""
        columns = [column for column in _VALUE_COLUMNS if any(getattr(row, column.field_name) for row in self.rows)]
        return [Column(self.label_heading, "label", is_numeric=False), *columns]

    @property
    def notes(self) -> list[str]:
        return list(dict.fromkeys(row.note for row in self.rows if row.note))

    def list_cells(self, row: ChangeRow) -> list[str]:
        return [getattr(row, column.field_name) for column in self.columns]

    def select_first_rows(self, max_count: int) -> ChangeTable:
        return replace(self, rows=self.rows[:max_count])


def was_stopped_by_block(gate: GateVerdict, results: ReportData | None) -> bool:
    """Return whether blocking tasks ended an adaptive run before the suite and its slices were tested."""
    return results is not None and results.stopped_early and gate.blocking_regressions > 0


def select_distinct_changes(changes: Iterable[SuiteChange]) -> list[SuiteChange]:
    """Omit a mean score that only repeats the pass rate, as it does with pass/fail graders."""
    changes_by_values: dict[tuple[float, float], SuiteChange] = {}
    for change in sorted(changes, key=lambda change: (not change.blocking, change.metric_name != PASS_RATE)):
        changes_by_values.setdefault((round(change.baseline_mean, 9), round(change.current_mean, 9)), change)
    return sorted(changes_by_values.values(), key=lambda change: change.metric_name != PASS_RATE)


def build_metric_table(gate: GateVerdict, results: ReportData | None = None) -> ChangeTable:
    """Return the suite's pass rate and score, their drift, and then cost and the other metrics.

    `results` supplies the values of the metrics that `gate` has not compared.
    """
    is_cut_short = was_stopped_by_block(gate, results)
    rows = [_build_change_row(change, is_cut_short) for change in select_distinct_changes(gate.suite)]
    if results and not rows:
        rows = _build_overall_rows(results)
    for change in select_distinct_changes(gate.drift):
        row = _build_change_row(change)
        rows.append(replace(row, label=f"{row.label} against the reference"))

    verdicts = {verdict.metric_name: verdict for verdict in gate.metrics}
    names = {*verdicts, *(results.metrics if results else ())}
    if TOKENS in names:
        names.add(COST)  # an unknown cost is not to be mistaken for none
    for name in sort_metric_names(names):
        rows.append(_build_metric_row(verdicts.get(name) or MetricVerdict(metric_name=name), results))
    return ChangeTable("Per trial", rows)


def _build_overall_rows(results: ReportData) -> list[ChangeRow]:
    """Return the rows of a run that was compared with no baseline."""
    values = {PASS_RATE: results.overall_pass_rate}
    if results.overall_mean_score != results.overall_pass_rate:
        values[MEAN_SCORE] = results.overall_mean_score
    return [
        ChangeRow(get_metric_spec(name).label, name, format_metric_value(name, value)) for name, value in values.items()
    ]


def _build_metric_row(verdict: MetricVerdict, results: ReportData | None) -> ChangeRow:
    name = verdict.metric_name
    limits = []
    if verdict.max_decrease is not None:
        limits.append(f"-{100 * verdict.max_decrease:g}%")
    if verdict.max_increase is not None:
        limits.append(f"+{100 * verdict.max_increase:g}%")

    if change := verdict.change:
        row = _build_change_row(change)
        if change.delta_percent is not None and (verdict.delta_percent_interval or not change.delta_interval):
            interval = " to ".join(map(format_relative_change, verdict.delta_percent_interval or ()))
            row = replace(row, delta=format_relative_change(change.delta_percent), interval=interval)
    else:
        summary = results.metrics.get(name) if results else None
        candidate = format_metric_value(name, summary.mean) if summary else "unknown"
        finding = "not compared" if verdict.reason else ""
        row = ChangeRow(get_metric_spec(name).label, name, candidate, finding=finding)
    return replace(row, limit=" / ".join(limits), note=_explain_missing_values(verdict, results))


def _explain_missing_values(verdict: MetricVerdict, results: ReportData | None) -> str:
    if results and verdict.metric_name == COST:
        if results.unpriced_models:
            return f"the cost of calls to {format_list(results.unpriced_models)} is unknown: add a price to `prices`"
        if COST not in results.metrics and not verdict.reason:
            return f"the cost is unknown. {get_metric_spec(COST).requirement.removesuffix('.')}"
    return verdict.reason or ""


def _build_change_row(change: MetricChange, is_cut_short: bool = False) -> ChangeRow:
    name = change.metric_name
    unit = " pts" if name == PASS_RATE else ""
    return ChangeRow(
        label=get_metric_spec(name).label,
        metric_name=name,
        baseline=format_metric_value(name, change.baseline_mean),
        candidate=format_metric_value(name, change.current_mean),
        delta=format_delta(name, change.delta) + unit,
        interval=" to ".join(format_delta(name, bound) for bound in change.delta_interval or ()),
        finding=_describe_finding(change, is_cut_short),
        css_class=_get_css_class(change),
        is_blocking=change.blocking,
        is_established=change.blocking or change.is_established,
        change=change,
    )


def _describe_finding(change: MetricChange, is_cut_short: bool) -> str:
    if change.blocking:
        return "blocks"
    if change.is_established:
        return "confirmed fall" if change.delta < 0 else "confirmed rise"
    if abs(change.delta) <= FLOAT_TOLERANCE:
        return "unchanged"
    if is_cut_short and change.delta < 0 and change.p_value is None:
        return "stopped before its test"
    return "not confirmed"


def _get_css_class(change: MetricChange) -> str:
    if change.blocking:
        return "failure"
    if not change.is_established:
        return "advisory"
    if change.severity is not RegressionSeverity.NONE:
        return "warning"
    return "" if get_metric_spec(change.metric_name).higher_is_better is None else "success"


class SliceReport:
    """A run's slices: those with a finding or a floor first, and then the others, the largest decrease first."""

    def __init__(self, gate: GateVerdict, results: ReportData | None = None) -> None:
        self._is_cut_short = was_stopped_by_block(gate, results)
        self.summaries = _index_slice_summaries(results) if results else {}
        changes = sorted(gate.slices, key=lambda change: (not change.blocking, not change.is_established, change.delta))
        rows = [self._build_compared_row(change.name, change) for change in changes]
        self._compared_names = {change.name for change in changes}
        self._primary_rows = [_build_floor_row(floor) for floor in gate.slice_floors]
        self._primary_rows += [row for row in rows if row.is_established]
        self._primary_rows.sort(key=lambda row: (not row.is_blocking, not row.is_established))

        # One row is enough for a slice without a finding.
        listed_names = {row.label for row in rows if row.is_established}
        self._other_rows = []
        for row in sorted(rows, key=lambda row: row.metric_name != PASS_RATE):
            if row.label not in listed_names:
                listed_names.add(row.label)
                self._other_rows.append(row)
        self._other_rows += _build_uncompared_rows(self.summaries, listed_names)

    @property
    def full_table(self) -> ChangeTable:
        return ChangeTable("Slice", self._primary_rows + self._other_rows)

    @property
    def unconfirmed_table(self) -> ChangeTable:
        return ChangeTable("Slice", self._other_rows)

    @property
    def summary_table(self) -> ChangeTable:
        """The largest of many unconfirmed decreases would look like findings, so `omission_summary` counts those."""
        if self._counts_other_rows:
            return ChangeTable("Slice", self._primary_rows)
        return self.full_table

    @property
    def omission_summary(self) -> str | None:
        """Describes the slices that `summary_table` lacks."""
        if not self._counts_other_rows:
            return None
        deltas = [row.change.delta for row in self._other_rows if row.change]
        fall_count = sum(delta < -FLOAT_TOLERANCE for delta in deltas)
        rise_count = sum(delta > FLOAT_TOLERANCE for delta in deltas)
        counts = {
            "fell": fall_count,
            "rose": rise_count,
            "unchanged": len(deltas) - fall_count - rise_count,
            "not compared": len(self._other_rows) - len(deltas),
        }
        counts_text = ", ".join(f"{count:,} {label}" for label, count in counts.items() if count)
        return f"{format_count(len(self._other_rows), 'slice')} with no confirmed change: {counts_text}."

    @property
    def _counts_other_rows(self) -> bool:
        return bool(self._compared_names) and len(self._other_rows) > _MAX_UNCONFIRMED_SLICE_ROWS

    def _build_compared_row(self, name: str, change: SuiteChange) -> ChangeRow:
        row = _build_change_row(change, self._is_cut_short)
        finding = row.finding
        if change.is_significant and not row.is_established:
            finding = "not a separate cause"
        return replace(row, label=name, metric_label=row.label, task_count=f"{change.tasks:,}", finding=finding)


def _index_slice_summaries(results: ReportData) -> dict[str, SliceSummary]:
    """Older results have only tags."""
    summaries = results.slices or [
        SliceSummary(
            name=TAG_PREFIX + tag.name, task_count=tag.count, pass_rate=tag.pass_rate, mean_score=tag.mean_score
        )
        for tag in results.tags
    ]
    return {summary.name: summary for summary in summaries}


def _build_uncompared_rows(summaries: Mapping[str, SliceSummary], excluded_names: set[str]) -> list[ChangeRow]:
    """Return the pass rates, lowest first."""
    return [
        ChangeRow(
            label=summary.name,
            metric_name=PASS_RATE,
            metric_label=get_metric_spec(PASS_RATE).label,
            task_count=f"{summary.task_count:,}",
            candidate=format_metric_value(PASS_RATE, summary.pass_rate),
        )
        for summary in sorted(summaries.values(), key=lambda summary: summary.pass_rate or 0)
        if summary.name not in excluded_names
    ]


def _build_floor_row(floor: SliceFloor) -> ChangeRow:
    finding = "meets its floor"
    css_class = "success"
    if floor.blocking:
        finding = "blocks"
        css_class = "failure"
    elif floor.mean_score is None or floor.mean_score < floor.floor - FLOAT_TOLERANCE:
        finding = "inconclusive"
        css_class = "warning"
    return ChangeRow(
        label=floor.name,
        metric_name=MEAN_SCORE,
        metric_label=get_metric_spec(MEAN_SCORE).label,
        task_count=f"{floor.tasks:,}",
        candidate="unknown" if floor.mean_score is None else format_score(floor.mean_score, floor.floor),
        limit=f"min {floor.floor:g}",
        finding=finding,
        css_class=css_class,
        is_blocking=floor.blocking,
        is_established=floor.blocking,
    )
