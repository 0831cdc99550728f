"""The data that only the HTML report has: its plots, its table of all tasks, and their filters."""

from functools import cached_property
from typing import NamedTuple

from tracelens.core.metrics import COST, MEAN_SCORE, PASS_RATE
from tracelens.gate.verdict import MetricChange, TaskOutcome, TaskVerdict
from tracelens.reporting.change_tables import select_distinct_changes
from tracelens.reporting.metric_formatting import format_metric_value
from tracelens.reporting.plots import Axis, HistoryPlot, build_delta_axis, build_history_plots
from tracelens.reporting.task_changes import RegressionRow
from tracelens.reporting.view_models import ReportViewModel
from tracelens.results.models import GroupSummary, TaskSummary
from tracelens.results.ranking import is_blocked_individually
from tracelens.support.formatting import format_count

_MAX_PLOTTED_TASKS = 12
# The report lists tasks in the order of these statuses.
_CSS_CLASS_BY_TASK_STATUS = {
    "blocks": "failure",
    "part of a regression": "warning",
    "not compared": "warning",
    "improved": "success",
    "unconfirmed fall": "advisory",
    "unconfirmed rise": "advisory",
    "has failures": "",
    "passes": "",
}


class TaskTableRow(NamedTuple):
    task: TaskSummary
    status: str
    css_class: str
    baseline_pass_rate: float | None
    facets: str
    """The space-separated filter values that match the row."""
    example_number: int | None


class PlottedChange(NamedTuple):
    label: str
    change: MetricChange
    is_blocking: bool


class HtmlReportViewModel(ReportViewModel):
    @cached_property
    def history_plots(self) -> list[HistoryPlot]:
        return build_history_plots(self.gate)

    @cached_property
    def slice_axis(self) -> Axis:
        return build_delta_axis(self.gate.slices)

    def describe_slice(self, name: str) -> str:
        """Return the slice's figures that its row lacks: a mean score other than its pass rate, and its cost."""
        summary = self.slices.summaries.get(name)
        if summary is None:
            return ""
        parts = []
        if summary.mean_score != summary.pass_rate:
            parts.append(f"mean score {format_metric_value(MEAN_SCORE, summary.mean_score)}")
        if COST in summary.metrics:
            parts.append(f"{format_metric_value(COST, summary.metrics[COST])} per trial")
        return ", ".join(parts)

    @cached_property
    def _plottable_rows(self) -> list[RegressionRow]:
        rows = (row for section in self.task_changes.sections for row in section.rows)
        return [row for row in rows if row.regression.metric_name in (PASS_RATE, MEAN_SCORE)]

    @property
    def plotted_changes(self) -> list[PlottedChange]:
        """The suite's changes, and then those of the first tasks that the summary lists."""
        changes = [
            PlottedChange(f"All {format_count(change.tasks, 'tested task')}", change, change.blocking)
            for change in select_distinct_changes(self.gate.suite)
        ]
        rows = self._plottable_rows[:_MAX_PLOTTED_TASKS]
        return changes + [PlottedChange(row.task_id, row.regression, row.is_established) for row in rows]

    @property
    def plot_omission(self) -> str | None:
        task_count = len(self._plottable_rows)
        if task_count <= _MAX_PLOTTED_TASKS:
            return None
        return f"The plot shows the first {_MAX_PLOTTED_TASKS} of {task_count:,} tasks that fell."

    @property
    def graders_by_pass_rate(self) -> list[GroupSummary]:
        """In ascending order of pass rate, after the graders that have none. Advisory graders come last."""
        return sorted(
            self.results.graders, key=lambda group: (group.advisory, group.pass_rate is not None, group.pass_rate or 0)
        )

    @cached_property
    def task_rows(self) -> list[TaskTableRow]:
        verdicts = {verdict.task_id: verdict for verdict in self.gate.tasks}
        example_numbers = {example.failing.task_id: number for number, example in enumerate(self.results.examples, 1)}
        facet_by_slice = {name: facet for facet, name in self.slice_filter_options}
        rows = []
        for task in self.tasks_by_pass_rate:
            verdict = verdicts.get(task.task_id)
            status = _get_task_status(task, verdict)
            slice_facets = [facet_by_slice.get(name, "") for name in task.slice_names]
            rows.append(
                TaskTableRow(
                    task=task,
                    status=status,
                    css_class=_CSS_CLASS_BY_TASK_STATUS[status],
                    baseline_pass_rate=verdict.baseline.get(PASS_RATE) if verdict else None,
                    facets=" ".join([_get_status_facet(status), *slice_facets]),
                    example_number=example_numbers.get(task.task_id),
                )
            )
        status_order = list(_CSS_CLASS_BY_TASK_STATUS)
        return sorted(rows, key=lambda row: status_order.index(row.status))

    @property
    def status_filter_options(self) -> list[tuple[str, str]]:
        """The facet and the label of each status that occurs."""
        statuses = dict.fromkeys(row.status for row in self.task_rows)
        return [(_get_status_facet(status), status) for status in statuses]

    @cached_property
    def slice_filter_options(self) -> list[tuple[str, str]]:
        """The facet and the label of each slice."""
        return [(f"slice-{index}", name) for index, name in enumerate(self.slices.summaries)]


def _get_task_status(task: TaskSummary, verdict: TaskVerdict | None) -> str:
    if verdict:
        if verdict.blocking:
            return "blocks" if is_blocked_individually(verdict) else "part of a regression"
        if verdict.outcome is not TaskOutcome.CHECKED:
            return "not compared"
        if any(change.is_established for change in verdict.improvements):
            return "improved"
        if verdict.regressions:
            return "unconfirmed fall"
        if verdict.improvements:
            return "unconfirmed rise"
    return "passes" if task.pass_rate == 1 else "has failures"


def _get_status_facet(status: str) -> str:
    return status.replace(" ", "-")
