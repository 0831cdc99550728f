"""Decides whether a metric with a limit could still pass it, from the trials that an adaptive run has so far."""

from collections.abc import Iterable
from math import sqrt
from statistics import NormalDist

from tracelens.baselines.records import MetricBaseline, TaskBaseline
from tracelens.core.run_metrics import TaskMetrics, drop_missing_values
from tracelens.gate.futility import FULL_RUN_POWER, TaskSums
from tracelens.gate.policy import MetricLimit
from tracelens.statistics.descriptive import FLOAT_TOLERANCE, compute_mean

_Z_SCORE = NormalDist().inv_cdf(FULL_RUN_POWER)


class LimitEvidence:
    """The running estimate of one metric's total change from `baselines`, in the direction of `limit`.

    The alternative is the change whose estimate from `run_count` rounds is past the limit with `FULL_RUN_POWER`.
    A task counts as unchanged until its first trial finishes.
    """

    def __init__(self, limit: MetricLimit, baselines: Iterable[TaskBaseline], run_count: int) -> None:
        self._limit = limit
        self._run_count = run_count
        self._baselines: dict[str, MetricBaseline] = {
            baseline.task_id: metric for baseline in baselines if (metric := baseline.metrics.get(limit.metric_name))
        }
        self._sums = TaskSums(term_count=5)
        for task_id, baseline in self._baselines.items():
            self._sums.replace_terms(task_id, (baseline.baseline_value, 0.0, 0.0, 0.0, 0.0))

    @property
    def is_inconclusive(self) -> bool:
        """Whether the upper confidence bound of the change exceeds the alternative."""
        baseline_total, change, squared_changes, variance, full_run_variance = self._sums.totals
        # The squared changes cover a candidate that varies more than its baseline, and a baseline of one trial.
        upper_bound = change + _Z_SCORE * sqrt(max(variance, squared_changes, 0.0))
        alternative = self._limit.max_fraction * abs(baseline_total) + _Z_SCORE * sqrt(max(full_run_variance, 0.0))
        return upper_bound > alternative + FLOAT_TOLERANCE

    def update_task(self, task_id: str, task: TaskMetrics) -> None:
        """Replace the terms of `task_id` with those of all trials of `task`."""
        baseline = self._baselines.get(task_id)
        if baseline is None:
            return
        values = drop_missing_values(task.get_rounds(self._limit.metric_name)[: self._run_count])
        if not values:
            self._sums.replace_terms(task_id, (0.0,) * len(self._sums.totals))
            return
        increase = compute_mean(values) - baseline.baseline_value
        change = increase if self._limit.is_increase else -increase
        variances = (_compute_change_variance(baseline, size) for size in (len(values), self._run_count))
        self._sums.replace_terms(task_id, (baseline.baseline_value, change, change**2, *variances))


def _compute_change_variance(baseline: MetricBaseline, candidate_size: int) -> float:
    return baseline.std_deviation**2 * (1 / max(baseline.sample_size, 1) + 1 / candidate_size)
