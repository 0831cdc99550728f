"""Finds the regressions that block: those that meet their effect threshold and are statistically significant."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import sqrt

from tracelens.core.metrics import LATENCY
from tracelens.gate.adjusted_tests import MetricKey as MetricKey, SignificanceTest as SignificanceTest
from tracelens.gate.limits import LimitComparison, compare_limits
from tracelens.gate.policy import GatePolicy, MetricLimit, RegressionSeverity
from tracelens.gate.reasons import Reason
from tracelens.gate.slice_attribution import find_regressed_slices
from tracelens.gate.task_comparison import MetricComparison, TaskComparison
from tracelens.gate.verdict import BlockingReason
from tracelens.statistics.descriptive import FLOAT_TOLERANCE
from tracelens.statistics.permutation_test import PermutationTest, RegressionScope
from tracelens.statistics.samples import meets_threshold

_SEVERE_RELATIVE_EFFECT = RegressionSeverity.SEVERE.least_drop
_CLUSTERED_FAILURES_ALPHA = 0.001
_SKIP_RETEST_Z_SCORE = 3


@dataclass
class _Attribution:
    reasons: dict[MetricKey, BlockingReason]
    slices: list[tuple[str, str]] = field(default_factory=list)

    def add_reasons(self, keys: Collection[MetricKey], reason: BlockingReason) -> None:
        self.reasons = dict.fromkeys(keys, reason) | self.reasons

    def add_slices(self, test: SignificanceTest, metric_name: str, slice_names: Sequence[str]) -> None:
        self.slices += [(slice_name, metric_name) for slice_name in slice_names]
        self.add_reasons(test.list_slice_regressions(metric_name, slice_names), BlockingReason.SLICE)

    @property
    def task_ids(self) -> set[str]:
        return {task_id for task_id, _ in self.reasons}


class SuiteComparison:
    """The comparisons of all `tasks`, and the regressions among them that block.

    If an adaptive run stopped early, `completed_task_ids` lists the tasks that had all their runs, and only those
    can block. Otherwise it is None. `confirmed` has the regressions that additional trials confirmed, each with its
    adjusted p-value.
    """

    def __init__(
        self,
        tasks: Sequence[TaskComparison],
        policy: GatePolicy,
        completed_task_ids: Collection[str] | None = None,
        confirmed: Mapping[MetricKey, float] | None = None,
    ) -> None:
        self.tasks = tasks
        self.policy = policy
        self.completed_task_ids = completed_task_ids
        self.confirmed = confirmed or {}
        self.inconclusive_reason: Reason | None = None
        """Set if a regression would block, but the trials that show it may not be independent."""
        self.limits = compare_limits(tasks, policy) if policy.deterministic or not self.stopped_early else []
        tested_limits = [comparison for comparison in self.limits if self._needs_test(comparison)]

        self.significance_test: SignificanceTest | None = None
        if not policy.deterministic:
            if completed_task_ids is not None:
                tasks = [task for task in tasks if task.task_id in completed_task_ids]
            if tested_tasks := [task for task in tasks if not task.baseline.is_canary]:
                self.significance_test = SignificanceTest(
                    tested_tasks, policy, tested_limits, screening_only=self.stopped_early
                )
        self.limit_p_values: dict[MetricLimit, float] = {}
        if tested_limits:
            test = self.significance_test or SignificanceTest([], policy, tested_limits)
            self.limit_p_values = {tested.limit: test.compute_limit_p_value(tested.limit) for tested in tested_limits}
        self._untested_regressions = dict.fromkeys(self.confirmed, BlockingReason.TASK)
        self._untested_regressions |= _find_threshold_violations(tasks, policy)

    @property
    def stopped_early(self) -> bool:
        return self.completed_task_ids is not None

    @property
    def is_blocking(self) -> bool:
        return self.inconclusive_reason is None and (self.has_task_regression or bool(self._exceeded_limits))

    @cached_property
    def has_task_regression(self) -> bool:
        """Whether anything other than a limit would block."""
        if self._untested_regressions:
            return True
        test = self.significance_test
        return test is not None and any(test.find_regressions(scope) for scope in test.scopes)

    @property
    def blocking_reasons(self) -> dict[MetricKey, BlockingReason]:
        return {} if self.inconclusive_reason else self._attribution.reasons

    @property
    def blocking_slices(self) -> list[tuple[str, str]]:
        """The slice name and the metric name of each slice that is a cause of the regression."""
        return [] if self.inconclusive_reason else self._attribution.slices

    @property
    def blocking_limits(self) -> list[MetricLimit]:
        return [] if self.inconclusive_reason else self._exceeded_limits

    def has_clustered_failures(self) -> bool:
        """Return whether a severe suite regression would be highly significant if the tasks were independent."""
        test = self.significance_test
        if test is None or RegressionScope.SUITE not in test.scopes:
            return False
        return any(
            _is_severe_under_independence(metric_name, family.values()) for metric_name, family in test.families.items()
        )

    def _needs_test(self, comparison: LimitComparison) -> bool:
        """Even a deterministic agent's latency varies."""
        return not self.policy.deterministic or comparison.limit.metric_name == LATENCY

    @cached_property
    def _exceeded_limits(self) -> list[MetricLimit]:
        return [comparison.limit for comparison in self.limits if self._is_limit_exceeded(comparison)]

    def _is_limit_exceeded(self, comparison: LimitComparison) -> bool:
        if not self._needs_test(comparison):
            return comparison.is_past_limit
        is_significant = self.limit_p_values[comparison.limit] <= self.policy.alpha + FLOAT_TOLERANCE
        return is_significant and comparison.is_past_limit_with_margin

    @cached_property
    def _attribution(self) -> _Attribution:
        """The regressions that would block, found by a step-down procedure.

        The tasks that one scope identifies are removed before the next scope is tested. Otherwise a large regression
        in one task would make every flaky task with a lower mean part of a significant suite regression.
        """
        attribution = _Attribution(dict(self._untested_regressions))
        test = self.significance_test
        if test is None or not self.has_task_regression:
            return attribution
        attribution.add_reasons(test.find_regressions(RegressionScope.TASK), BlockingReason.TASK)
        regressed_task_ids = attribution.task_ids
        for metric_name in test.slices:
            slice_names = find_regressed_slices(test, metric_name, regressed_task_ids, self.policy.alpha)
            attribution.add_slices(test, metric_name, slice_names)
        if RegressionScope.SUITE in test.scopes:
            self._attribute_totals(test, attribution)
        if not attribution.reasons:  # only a slice is significant, although the other tasks also decreased
            for metric_name in test.slices:
                attribution.add_slices(test, metric_name, test.find_significant_slices(metric_name)[:1])
        return attribution

    def _attribute_totals(self, test: SignificanceTest, attribution: _Attribution) -> None:
        for scope in (RegressionScope.GROUP, RegressionScope.SUITE):
            removed_task_ids = attribution.task_ids | _list_slice_task_ids(test, attribution)
            remaining_tasks = [task for task in test.tasks if task.task_id not in removed_task_ids]
            if all(task_id in removed_task_ids for task_id, _ in test.find_regressions(scope)):
                continue
            # A retest is slow for a large suite, and cannot change the result if the z-score is large.
            if len(remaining_tasks) < len(test.tasks) and not _has_large_z_score(remaining_tasks):
                test = SignificanceTest(remaining_tasks, self.policy, tests_slices=False)
            attribution.add_reasons(test.find_regressions(scope), BlockingReason(scope))


def _list_slice_task_ids(test: SignificanceTest, attribution: _Attribution) -> set[str]:
    slice_names = {slice_name for slice_name, _ in attribution.slices}
    return {task.task_id for task in test.tasks if not slice_names.isdisjoint(task.slices)}


def _find_threshold_violations(tasks: Sequence[TaskComparison], policy: GatePolicy) -> dict[MetricKey, BlockingReason]:
    """Return the regressions that block without a test: those of a canary baseline or a deterministic agent."""
    violations = {}
    for task in tasks:
        if not task.baseline.is_canary and not policy.deterministic:
            continue
        reason = BlockingReason.CANARY if task.baseline.is_canary else BlockingReason.DETERMINISTIC
        for metric_name, metric in task.metrics.items():
            if metric.exceeds_threshold:
                violations[task.task_id, metric_name] = reason
    return violations


def _is_severe_under_independence(metric_name: str, metrics: Collection[MetricComparison]) -> bool:
    severe_threshold = sum(
        max(metric.threshold, _SEVERE_RELATIVE_EFFECT * abs(metric.baseline_mean)) for metric in metrics
    )
    if not meets_threshold(sum(metric.effect_size for metric in metrics), severe_threshold):
        return False
    test = PermutationTest({metric_name: [metric.pair for metric in metrics]}, assume_independence=True)
    return test.compute_suite_p_value(metric_name) <= _CLUSTERED_FAILURES_ALPHA


def _has_large_z_score(tasks: Sequence[TaskComparison]) -> bool:
    """Return whether any metric's total effect size exceeds its total threshold by several standard errors."""
    for metric_name in {name for task in tasks for name in task.metrics}:
        metrics = [task.metrics[metric_name] for task in tasks if metric_name in task.metrics]
        standard_error = sqrt(sum(metric.pair.effect_variance for metric in metrics))
        if sum(metric.effect_size - metric.threshold for metric in metrics) > _SKIP_RETEST_Z_SCORE * standard_error:
            return True
    return False
