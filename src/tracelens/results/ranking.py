"""The order in which a run's tasks deserve attention, shared by the results file's examples and by all reports."""

from collections.abc import Iterable
from typing import NamedTuple

from tracelens.core.metrics import PASS_RATE
from tracelens.gate.verdict import BlockingReason, GateVerdict, MetricRegression, TaskVerdict
from tracelens.results.models import TaskSummary

_MULTI_TASK_SCOPES = {BlockingReason.SLICE, BlockingReason.GROUP, BlockingReason.SUITE}

type RankedRegressions = list[tuple[TaskVerdict, MetricRegression]]
"""Tasks with their primary regression: those that block individually first, then by p-value and by effect size."""


class RegressionGroups(NamedTuple):
    blocking: RankedRegressions
    unconfirmed: RankedRegressions
    within_noise_band: RankedRegressions


def group_regressions(gate: GateVerdict) -> RegressionGroups:
    """Group the regressed tasks of `gate` by their effect on the verdict. A task is in at most one group."""
    blocking_tasks = []
    unconfirmed_tasks = []
    noise_band_tasks = []
    for task in gate.tasks:
        if not task.regressions:
            continue
        if task.blocking:
            blocking_tasks.append(task)
        elif task.unconfirmed:
            unconfirmed_tasks.append(task)
        elif any(regression.within_noise_band for regression in task.regressions):
            noise_band_tasks.append(task)
    return RegressionGroups(_rank_tasks(blocking_tasks), _rank_tasks(unconfirmed_tasks), _rank_tasks(noise_band_tasks))


def is_blocked_individually(task: TaskVerdict) -> bool:
    """Return whether `task` blocks, and not merely as a part of a slice, a group or the suite.

    The results of TraceLens record no scope, and only test single tasks.
    """
    if not task.blocking:
        return False
    scopes = {regression.grounds for regression in task.regressions if regression.blocking}
    return not scopes or not scopes <= _MULTI_TASK_SCOPES


def select_tasks_below_floors(gate: GateVerdict, summaries: Iterable[TaskSummary]) -> list[TaskSummary]:
    """Return the tasks in the slices whose floors block."""
    names = {floor.name for floor in gate.slice_floors if floor.blocking}
    return [summary for summary in summaries if names.intersection(summary.slice_names)] if names else []


def sort_by_pass_rate(summaries: Iterable[TaskSummary]) -> list[TaskSummary]:
    """Sort in ascending order of pass rate, and then of mean score. A missing value counts as 0."""
    return sorted(summaries, key=lambda summary: (summary.pass_rate or 0, summary.mean_score or 0))


def _rank_tasks(tasks: list[TaskVerdict]) -> RankedRegressions:
    def get_sort_key(entry: tuple[TaskVerdict, MetricRegression]) -> tuple[bool, float, float]:
        task, regression = entry
        return not is_blocked_individually(task), regression.p_value or 0, -abs(regression.delta)

    return sorted(((task, _select_primary_regression(task)) for task in tasks), key=get_sort_key)


def _select_primary_regression(task: TaskVerdict) -> MetricRegression:
    """Prefer one that blocks, best on its own, then one past the threshold, the lowest p-value and the pass rate's."""
    return min(
        task.regressions,
        key=lambda regression: (
            not regression.blocking,
            regression.grounds in _MULTI_TASK_SCOPES,
            not regression.past_threshold,
            round(regression.p_value or 0, 2),
            regression.metric_name != PASS_RATE,
        ),
    )
