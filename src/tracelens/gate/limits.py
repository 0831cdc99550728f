"""The limits on a metric's total, and the samples that each one is tested on."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from math import comb, sqrt
from typing import Any

import numpy as np

from tracelens.gate.policy import GatePolicy, MetricLimit
from tracelens.gate.task_comparison import TaskComparison, pair_values
from tracelens.statistics.descriptive import FLOAT_TOLERANCE, compute_mean
from tracelens.statistics.identical_rounds import find_identical_rounds
from tracelens.statistics.permutation_statistics import LimitedPairs
from tracelens.statistics.samples import Sample, SamplePair
from tracelens.statistics.student_t import FloatArray

# Below this, testing a limit is too quick to be worth skipping.
_MIN_TASKS_FOR_RANGE_CHECK = 1000


@dataclass(frozen=True)
class LimitComparison:
    limit: MetricLimit
    value_pairs: Sequence[SamplePair]
    """The samples as they were measured."""

    @cached_property
    def pairs(self) -> Sequence[SamplePair]:
        """The samples, oriented so that a positive effect size is a change toward the limit."""
        return [_negate_pair(pair) for pair in self.value_pairs] if self.limit.is_increase else self.value_pairs

    @cached_property
    def is_past_limit(self) -> bool:
        return self._exceeds_limit(self._total_effect)

    @property
    def is_past_limit_with_margin(self) -> bool:
        """Whether the change exceeds the limit by one standard error.

        An outlier adds as much to the standard error as to the total, so it cannot carry a real change that is within
        the limit past it.
        """
        standard_error = sqrt(sum(map(_estimate_effect_variance, self.value_pairs)))
        return self._exceeds_limit(self._total_effect - standard_error)

    @property
    def is_every_round_past_limit(self) -> bool:
        """Whether the candidate has several rounds, and each is past the limit from every round of the baseline."""
        if not all(pair.has_rounds for pair in self.value_pairs):
            return False
        baseline_totals, candidate_totals = self._round_totals
        if len(candidate_totals) < 2:
            return False
        if self.limit.is_increase:
            return self._exceeds_limit(min(candidate_totals) - max(baseline_totals))
        return self._exceeds_limit(min(baseline_totals) - max(candidate_totals))

    @property
    def reason_values(self) -> dict[str, Any]:
        baseline_mean = compute_mean([pair.baseline.mean for pair in self.value_pairs])
        candidate_mean = compute_mean([pair.candidate.mean for pair in self.value_pairs])
        return {"limit": self.limit, "baseline_mean": baseline_mean, "candidate_mean": candidate_mean}

    def build_test_input(self) -> LimitedPairs:
        """Return the pairs to test, in which identical rounds that suggest a cache are one observation."""
        if self._is_limit_unattainable():
            return LimitedPairs([], self.limit.max_fraction)
        pairs = self.pairs
        if identical_rounds := find_identical_rounds({self.limit.metric_name: pairs}):
            pairs = [identical_rounds.collapse_pair(pair) for pair in pairs]
        return LimitedPairs(pairs, self.limit.max_fraction)

    def can_be_significant(self, alpha: float) -> bool:
        """Return whether the samples have enough permutations for a p-value of `alpha`."""
        permutation_count = 1
        for pair in self.build_test_input().pairs:
            if pair.has_variation:
                permutation_count *= comb(pair.total_size, pair.candidate.size)
            if permutation_count * alpha >= 1 - FLOAT_TOLERANCE:
                return True
        return False

    @cached_property
    def _total_effect(self) -> float:
        total_decrease = sum(pair.effect_size for pair in self.value_pairs)
        return -total_decrease if self.limit.is_increase else total_decrease

    def _is_limit_unattainable(self) -> bool:
        """Return whether a large suite's rounds are so alike that no permutation is past the limit."""
        pairs = self.value_pairs
        if len(pairs) < _MIN_TASKS_FOR_RANGE_CHECK or self.is_past_limit or not all(pair.has_rounds for pair in pairs):
            return False
        baseline_totals, candidate_totals = self._round_totals
        totals = baseline_totals + candidate_totals
        return max(totals) - min(totals) <= self.limit.max_fraction * min(totals)

    @cached_property
    def _round_totals(self) -> tuple[list[float], list[float]]:
        """The total of each round of the baseline and of the candidate, with a task's pooled mean where it has none."""
        pairs = self.value_pairs
        pooled_means = np.array([pair.pooled_mean for pair in pairs])
        baseline_totals = _sum_rounds([pair.baseline for pair in pairs], pooled_means)
        return baseline_totals, _sum_rounds([pair.candidate for pair in pairs], pooled_means)

    def _exceeds_limit(self, total_effect: float) -> bool:
        baseline_total = abs(sum(pair.baseline.mean for pair in self.value_pairs))
        return total_effect > (self.limit.max_fraction + FLOAT_TOLERANCE) * baseline_total


def compare_limits(tasks: Sequence[TaskComparison], policy: GatePolicy) -> list[LimitComparison]:
    """Return a comparison for each limit whose metric some task has on both sides."""
    trials = [(task.baseline, task.task_metrics) for task in tasks if task.task_metrics] if policy.limits else []
    comparisons = (LimitComparison(limit, pair_values(trials, limit.metric_name)) for limit in policy.limits)
    return [comparison for comparison in comparisons if comparison.value_pairs]


def _sum_rounds(samples: Sequence[Sample], default_values: FloatArray) -> list[float]:
    """Return the total of each round in which any of `samples` has a value."""
    rounds = np.array(list(zip_longest(*(sample.rounds or () for sample in samples))), dtype=float)
    rounds = rounds[~np.isnan(rounds).all(axis=1)]
    totals: list[float] = np.where(np.isnan(rounds), default_values, rounds).sum(axis=1).tolist()
    return totals


def _negate_pair(pair: SamplePair) -> SamplePair:
    return SamplePair(pair.baseline.invert_direction(as_rate=False), pair.candidate.invert_direction(as_rate=False))


def _estimate_effect_variance(pair: SamplePair) -> float:
    if pair.candidate.size == 1:
        return pair.effect_size**2  # an upper bound, since one trial has no variance
    return pair.baseline.variance / pair.baseline.size + pair.candidate.variance / pair.candidate.size
