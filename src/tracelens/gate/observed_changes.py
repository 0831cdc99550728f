"""The changes of the suite and of its slices, as a verdict records them."""

from collections.abc import Sequence
from typing import Any

from tracelens.core.metrics import MEAN_SCORE, PASS_RATE
from tracelens.core.run_metrics import RunMetrics
from tracelens.gate.metric_changes import build_interval_fields, build_mean_effect_fields
from tracelens.gate.significance import SignificanceTest, SuiteComparison
from tracelens.gate.task_comparison import (
    BaselinesByTask,
    MetricComparison,
    TaskComparison,
    compare_tasks,
    group_indexes_by_slice,
)
from tracelens.gate.verdict import SliceChange, SuiteChange
from tracelens.statistics.change_intervals import ChangeEstimate, ChangeEstimator
from tracelens.statistics.descriptive import FLOAT_TOLERANCE
from tracelens.statistics.permutation_test import RegressionScope


def select_unbiased_rounds(run_metrics: RunMetrics, comparison: SuiteComparison) -> RunMetrics:
    """Return the trials to average. An adaptive run repeats tasks because they failed, which would bias any mean."""
    run_count = comparison.policy.adaptive_runs
    return run_metrics.select_common_rounds(run_count) if run_count else run_metrics


def build_observed_changes(
    run_metrics: RunMetrics, baselines: BaselinesByTask, comparison: SuiteComparison
) -> tuple[list[SuiteChange], list[SliceChange]]:
    """Return the changes in the pass rate and the score. Those of a run without a suite-wide test have no p-value."""
    test = None if comparison.stopped_early else comparison.significance_test
    tasks = comparison.tasks
    if test is None and comparison.policy.adaptive_runs:
        tasks = compare_tasks(select_unbiased_rounds(run_metrics, comparison), baselines, comparison.policy)

    suite_changes = []
    slice_changes = []
    previous_pairs = None
    for metric_name in (PASS_RATE, MEAN_SCORE):
        metric_tasks = [task for task in tasks if metric_name in task.metrics and not task.baseline.is_canary]
        if not metric_tasks:
            continue
        builder = _ChangeBuilder(metric_name, metric_tasks, comparison, test)
        suite_changes.append(builder.build_suite_change())
        if builder.pairs != previous_pairs:
            slice_changes += builder.build_slice_changes()
        previous_pairs = builder.pairs
    return suite_changes, sorted(slice_changes, key=lambda change: change.name)


class _ChangeBuilder:
    def __init__(
        self,
        metric_name: str,
        tasks: Sequence[TaskComparison],
        comparison: SuiteComparison,
        test: SignificanceTest | None,
    ) -> None:
        self._metric_name = metric_name
        self._tasks = tasks
        self._comparison = comparison
        self._test = test
        self._metrics = [task.metrics[metric_name] for task in tasks]
        self.pairs = [metric.pair for metric in self._metrics]
        self._estimator = ChangeEstimator(self.pairs)

    def build_suite_change(self) -> SuiteChange:
        comparison, test = self._comparison, self._test
        estimate = self._estimator.estimate_change()
        change = SuiteChange(**self._build_fields(self._metrics, estimate), **build_interval_fields(self._metrics))
        change.established = self._is_established_without_test(self._metrics, estimate, comparison_count=1)
        if any(task.infra_diff for task in self._tasks):
            change.within_noise_band = abs(change.delta) < comparison.policy.noise_band
        if test is None:
            return change
        change.p_value = test.permutation_test.compute_suite_p_value(self._metric_name)
        if RegressionScope.SUITE in test.scopes:
            change.p_value_adjusted = test.compute_suite_p_value(self._metric_name)
            change.is_significant = test.is_significant(change.p_value_adjusted)
            change.blocking = comparison.is_blocking and test.has_suite_regression(self._metric_name)
            change.established |= change.is_significant and comparison.inconclusive_reason is None
        return change

    def build_slice_changes(self) -> list[SliceChange]:
        test = self._test
        p_values = test.slice_p_values.get(self._metric_name, {}) if test else {}
        blocking_slices = set(self._comparison.blocking_slices)
        slices = group_indexes_by_slice(self._tasks)
        changes = []
        for name, indexes in slices.items():
            metrics = [self._metrics[index] for index in indexes]
            estimate = self._estimator.estimate_change(indexes)
            p_value = p_values.get(name)
            is_blocking = (name, self._metric_name) in blocking_slices
            change = SliceChange(
                **self._build_fields(metrics, estimate),
                name=name,
                p_value_adjusted=p_value,
                is_significant=test is not None and p_value is not None and test.is_significant(p_value),
                blocking=is_blocking,
                established=is_blocking or self._is_established_without_test(metrics, estimate, len(slices)),
            )
            changes.append(change)
        return changes

    def _build_fields(self, metrics: Sequence[MetricComparison], estimate: ChangeEstimate | None) -> dict[str, Any]:
        fields = build_mean_effect_fields(self._metric_name, metrics)
        if estimate:
            # The stored baseline value, which `delta` uses, can differ from the mean of a rounded pass count.
            lower, upper = fields["delta"] - estimate.half_width, fields["delta"] + estimate.half_width
            if lower > -1 or upper < 1:
                fields["delta_interval"] = (max(lower, -1.0), min(upper, 1.0))
        return fields

    def _is_established_without_test(
        self, metrics: Sequence[MetricComparison], estimate: ChangeEstimate | None, comparison_count: int
    ) -> bool:
        """Return whether the change is a deterministic agent's, or an improvement by the Bonferroni t-test."""
        policy = self._comparison.policy
        if policy.deterministic:
            return abs(sum(metric.effect_size for metric in metrics)) > FLOAT_TOLERANCE
        return estimate is not None and estimate.delta > 0 and estimate.is_significant(policy.alpha / comparison_count)
