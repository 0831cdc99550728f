"""The adjusted p-values of one analysis: those of every task, slice, group, suite and limit."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

from tracelens.core.metrics import MEAN_SCORE, PASS_RATE
from tracelens.gate.alpha_spending import compute_reserve_fraction
from tracelens.gate.limits import LimitComparison
from tracelens.gate.policy import GatePolicy, MetricLimit
from tracelens.gate.task_comparison import MetricComparison, TaskComparison, group_indexes_by_slice
from tracelens.statistics.dependence import has_enough_permutations, has_few_rounds
from tracelens.statistics.descriptive import FLOAT_TOLERANCE
from tracelens.statistics.permutation_test import PairTestResult, PermutationTest, RegressionScope
from tracelens.statistics.samples import SamplePair, meets_threshold
from tracelens.statistics.tied_permutations import (
    can_test_separation,
    compute_failed_rounds_p_value,
    compute_separation_p_value,
    has_perfect_round,
)

MetricKey = tuple[str, str]
"""A task id and a metric name."""

_LIKELIHOOD_RATIO_RELATIVE_TOLERANCE = 1e-6


class SignificanceTest:
    """The permutation test of `tasks` and `limits`. Every adjusted p-value is to be compared with `policy.alpha`.

    With `screening_only`, each task is tested alone at a Bonferroni level, as in an adaptive run that stopped early.
    """

    def __init__(
        self,
        tasks: Sequence[TaskComparison],
        policy: GatePolicy,
        limits: Sequence[LimitComparison] = (),
        *,
        screening_only: bool = False,
        tests_slices: bool = True,
    ) -> None:
        self.tasks = tasks
        self._policy = policy
        self._screening_only = screening_only
        self._has_limits = bool(limits)
        tests_totals = policy.suite_blocking and not screening_only
        self.scopes = tuple(RegressionScope) if tests_totals else (RegressionScope.TASK,)

        self.families: dict[str, dict[MetricKey, MetricComparison]] = defaultdict(dict)
        """The comparisons of each metric name."""
        for task in tasks:
            for metric_name, metric in task.metrics.items():
                self.families[metric_name][task.task_id, metric_name] = metric
        self._pairs = {name: [metric.pair for metric in family.values()] for name, family in self.families.items()}

        self.slices: dict[str, dict[str, list[int]]] = {}
        """By metric name and slice name, the indexes of each tested slice's tasks in the metric's family."""
        if tests_totals and tests_slices:
            self.slices = {name: self._select_slices(name) for name in (PASS_RATE, MEAN_SCORE) if name in self._pairs}

        self._reserve_fraction = self._compute_reserve_fraction()
        self._screened_task_count = policy.screened_task_count if next(iter(self._pairs), None) == PASS_RATE else 0
        screening_alpha = policy.alpha / self._screened_task_count if self._screened_task_count else 0.0
        self.permutation_test = PermutationTest(
            self._pairs,
            self.scopes,
            screening_alpha,
            slices_by_metric={name: list(slices.values()) for name, slices in self.slices.items()},
            limits={comparison.limit: comparison.build_test_input() for comparison in limits},
        )

        self.pair_results: dict[MetricKey, PairTestResult] = {}
        for metric_name, family in self.families.items():
            self.pair_results.update(zip(family, self.permutation_test.pair_results[metric_name], strict=True))

    @property
    def permutation_alpha(self) -> float:
        """The significance level for the p-values of `permutation_test` itself."""
        return self._policy.alpha * (1 - self._reserve_fraction)

    def get_pairs(self, metric_name: str) -> list[SamplePair]:
        return self._pairs[metric_name]

    def is_significant(self, p_value: float) -> bool:
        return p_value <= self._policy.alpha + FLOAT_TOLERANCE

    def find_regressions(self, scope: RegressionScope) -> list[MetricKey]:
        """Return the metrics that meet their effect threshold, and that the test of `scope` identifies."""
        return [key for metric_name in self.families for key in self._find_metric_regressions(metric_name, scope)]

    def compute_task_p_value(self, key: MetricKey) -> float:
        """Return the p-value of one metric of one task, adjusted unless the policy's `multiplicity` is "none"."""
        _, metric_name = key
        result = self.pair_results[key]
        if self._policy.multiplicity == "none":
            return result.p_value
        p_value = 1.0
        if result.likelihood_ratio and not self._screening_only:
            p_value = self._compute_p_value(metric_name, RegressionScope.TASK, result.likelihood_ratio)
        if self._screened_task_count and metric_name == PASS_RATE:
            # The permutation test counts the permutations that screening rejects, so the two share one level.
            p_value = min(p_value, result.p_value * self._screened_task_count)
        if self._separation_test_count:
            separation_p_value = compute_separation_p_value(self.families[metric_name][key].pair)
            p_value = min(p_value, separation_p_value * self._separation_test_count / self._reserve_fraction)
        return p_value

    @cached_property
    def slice_p_values(self) -> dict[str, dict[str, float]]:
        """The adjusted p-value of each tested slice, by metric name and slice name."""
        return {
            metric_name: {
                slice_name: self._compute_p_value(metric_name, RegressionScope.SLICE, z_score)
                for slice_name, z_score in zip(slices, self.permutation_test.slice_z_scores[metric_name], strict=True)
            }
            for metric_name, slices in self.slices.items()
        }

    def find_significant_slices(self, metric_name: str) -> list[str]:
        """Return the slices with a significant regression that meets the effect threshold, most extreme first."""
        slices = self.slices.get(metric_name)
        if not slices or not self.is_significant(self._compute_p_value(metric_name, RegressionScope.SLICE)):
            return []
        metrics = list(self.families[metric_name].values())
        z_scores = dict(zip(slices, self.permutation_test.slice_z_scores[metric_name], strict=True))
        names = [
            name
            for name, p_value in self.slice_p_values[metric_name].items()
            if self.is_significant(p_value) and meets_total_threshold([metrics[index] for index in slices[name]])
        ]
        return sorted(names, key=lambda name: -z_scores[name])

    def list_slice_regressions(self, metric_name: str, slice_names: Sequence[str]) -> list[MetricKey]:
        """Return the metrics in the slices `slice_names` that meet their effect threshold."""
        entries = list(self.families[metric_name].items())
        members = (entries[index] for name in slice_names for index in self.slices[metric_name][name])
        return [key for key, metric in members if metric.exceeds_threshold]

    def compute_limit_p_value(self, limit: MetricLimit) -> float:
        return self._scale_p_value(self.permutation_test.compute_limit_p_value(limit))

    def compute_suite_p_value(self, metric_name: str) -> float:
        """Return the adjusted p-value of the total effect size."""
        p_value = self._compute_p_value(metric_name, RegressionScope.SUITE)
        if metric_name == PASS_RATE and not self.is_significant(p_value) and self._can_test_failed_rounds():
            return min(p_value, compute_failed_rounds_p_value(self._pairs[PASS_RATE], self.permutation_alpha))
        return p_value

    def has_suite_regression(self, metric_name: str) -> bool:
        if not meets_total_threshold(list(self.families[metric_name].values())):
            return False
        return self.is_significant(self.compute_suite_p_value(metric_name))

    def _compute_p_value(self, metric_name: str, scope: RegressionScope, observed_value: float | None = None) -> float:
        return self._scale_p_value(self.permutation_test.compute_adjusted_p_value(metric_name, scope, observed_value))

    def _scale_p_value(self, p_value: float) -> float:
        return min(p_value / (1 - self._reserve_fraction), 1.0)

    def _select_slices(self, metric_name: str) -> dict[str, list[int]]:
        """Omit the slices that the suite's test or a single task's covers. No permutation changes which those are."""
        pairs = self._pairs[metric_name]
        slices = group_indexes_by_slice([task for task in self.tasks if metric_name in task.metrics])
        return {
            name: indexes
            for name, indexes in slices.items()
            if len(indexes) < len(pairs) and sum(pairs[index].has_variation for index in indexes) > 1
        }

    @cached_property
    def _all_pairs(self) -> list[SamplePair]:
        return [pair for pairs in self._pairs.values() for pair in pairs]

    @cached_property
    def _separation_test_count(self) -> int:
        """The number of separation tests that share the reserve, including those of the tasks yet to be screened."""
        task_count = max(self._policy.screened_task_count, len(self.tasks))
        if task_count < 2:
            return 0
        return task_count * sum(any(map(can_test_separation, pairs)) for pairs in self._pairs.values())

    def _compute_reserve_fraction(self) -> float:
        pairs = self._all_pairs
        can_have_ties = len(self.tasks) > 1 and not self._has_limits and RegressionScope.SUITE in self.scopes
        has_perfect_rounds = can_have_ties and has_enough_permutations(pairs) and has_perfect_round(pairs)
        # The test of a single task is exact, however its trials depend on those of constant tasks.
        varying_count = sum(any(metric.pair.has_variation for metric in task.metrics.values()) for task in self.tasks)
        return compute_reserve_fraction(
            has_tie_test=bool(self._separation_test_count) or has_perfect_rounds,
            needs_margin=varying_count > 1 and not self._policy.adaptive_runs,
            has_few_rounds=varying_count > 1 and RegressionScope.SUITE in self.scopes and has_few_rounds(pairs),
        )

    def _can_test_failed_rounds(self) -> bool:
        if RegressionScope.SUITE not in self.scopes or not self._reserve_fraction or self._has_limits:
            return False
        return all(pair.baseline.mean == 1 and pair.baseline.rounds for pair in self._all_pairs)

    def _find_metric_regressions(self, metric_name: str, scope: RegressionScope) -> list[MetricKey]:
        if scope is RegressionScope.SLICE:
            return self.list_slice_regressions(metric_name, self.find_significant_slices(metric_name))
        keys = [key for key, metric in self.families[metric_name].items() if metric.exceeds_threshold]
        if scope is RegressionScope.TASK:
            return [key for key in keys if self.is_significant(self.compute_task_p_value(key))]
        if scope is RegressionScope.GROUP:
            return self._find_regressed_group(metric_name, keys)
        return keys if self.has_suite_regression(metric_name) else []

    def _find_regressed_group(self, metric_name: str, keys: list[MetricKey]) -> list[MetricKey]:
        """If the group test is significant, return the probable members among `keys`, or else the most likely."""
        test = self.permutation_test
        if not keys or not self.is_significant(self._compute_p_value(metric_name, RegressionScope.GROUP)):
            return []
        if members := [key for key in keys if test.is_probable_group_member(metric_name, self.pair_results[key])]:
            return members
        max_ratio = max(self.pair_results[key].likelihood_ratio for key in keys)
        min_tied_ratio = max_ratio * (1 - _LIKELIHOOD_RATIO_RELATIVE_TOLERANCE)
        return [key for key in keys if self.pair_results[key].likelihood_ratio >= min_tied_ratio]


def meets_total_threshold(metrics: Sequence[MetricComparison]) -> bool:
    return meets_threshold(sum(metric.effect_size for metric in metrics), sum(metric.threshold for metric in metrics))
