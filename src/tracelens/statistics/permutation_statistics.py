"""The test statistics of the permutation test. In each array, index 0 is observed, and the others are permutations."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from math import inf, sqrt

import numpy as np

from tracelens.statistics.dependence import estimate_dispersion
from tracelens.statistics.descriptive import FLOAT_TOLERANCE
from tracelens.statistics.null_distribution import NullSamples, PermutationSampler
from tracelens.statistics.samples import SamplePair
from tracelens.statistics.student_t import FloatArray

# The effect size of the alternative hypothesis in the likelihood ratios, in standard deviations of one trial.
# It affects only power: the false positive rate is controlled for any value.
ALTERNATIVE_COHENS_D = 1.5
_LIMIT_SEED = 2

SliceIndexes = Sequence[Sequence[int]]
"""For each slice, the indexes of its pairs."""


class RegressionScope(StrEnum):
    TASK = "task"
    SLICE = "slice"
    GROUP = "group"
    SUITE = "suite"


@dataclass(frozen=True)
class LimitedPairs:
    """A metric whose total may become worse by `max_fraction` of its baseline."""

    pairs: Sequence[SamplePair]
    max_fraction: float


@dataclass(frozen=True)
class MetricStatistics:
    """One metric's test statistic for each scope."""

    by_scope: dict[RegressionScope, FloatArray]
    group_fraction: float
    """The prior probability that a task belongs to a group that regressed."""

    @classmethod
    def create_empty(cls, permutation_count: int, task_count: int) -> MetricStatistics:
        # The group's size is the geometric mean of 1 and `task_count`, since the other scopes cover those extremes.
        group_fraction = 1 / sqrt(max(task_count, 4))
        scopes = (RegressionScope.TASK, RegressionScope.GROUP, RegressionScope.SUITE)
        return cls({scope: np.zeros(1 + permutation_count) for scope in scopes}, group_fraction)

    def add_tasks(self, effect_sizes: FloatArray, likelihood_ratios: FloatArray) -> MetricStatistics:
        """Return the statistics with one more task for each row of the arguments."""
        prior_odds = self.group_fraction / (1 - self.group_fraction)
        # A ratio is at most the number of permutations, so the product of one batch cannot overflow.
        group_ratio = (1 + prior_odds * likelihood_ratios).prod(axis=0)
        updated = {
            RegressionScope.TASK: np.maximum(self.by_scope[RegressionScope.TASK], likelihood_ratios.max(axis=0)),
            RegressionScope.GROUP: self.by_scope[RegressionScope.GROUP] + np.log(group_ratio),
            RegressionScope.SUITE: self.by_scope[RegressionScope.SUITE] + effect_sizes.sum(axis=0),
        }
        return replace(self, by_scope=self.by_scope | updated)

    def replace_sums(self, imputed: MetricStatistics) -> MetricStatistics:
        """Return the group and suite statistics of `imputed`, with these statistics for the other scopes.

        Imputed dependence understates the null distribution of a maximum, and independence that of a sum. The slice
        statistic is a maximum of sums, so it takes the larger value of each permutation.
        """
        by_scope = imputed.by_scope | {RegressionScope.TASK: self.by_scope[RegressionScope.TASK]}
        if (slice_statistic := self.by_scope.get(RegressionScope.SLICE)) is not None:
            by_scope[RegressionScope.SLICE] = np.maximum(slice_statistic, imputed.by_scope[RegressionScope.SLICE])
        return replace(imputed, by_scope=by_scope)


class SliceTotals:
    """Sums the effect sizes of each slice, in units of the standard error that independent tasks would give it.

    That unit is the same in every permutation. It is more precise than one estimated from the few rounds, and the
    block permutations account for any dependence. Without them, a slice's observed z-score is divided by the
    overdispersion of its rounds: the test for dependence in the whole suite can miss that within one slice.
    """

    def __init__(self, pairs: Sequence[SamplePair], slices: SliceIndexes, permutation_count: int) -> None:
        self._totals = np.zeros((len(slices), 1 + permutation_count))
        self._slices_by_pair: list[list[int]] = [[] for _ in pairs]
        for slice_index, pair_indexes in enumerate(slices):
            for pair_index in pair_indexes:
                self._slices_by_pair[pair_index].append(slice_index)
        self._variances = np.zeros(len(slices))
        self._dispersion_ratios = [
            _estimate_unmodeled_dispersion([pairs[index] for index in indexes]) for indexes in slices
        ]

    def add_tasks(self, null_samples: NullSamples) -> None:
        memberships = [
            (slice_index, row)
            for row, pair_index in enumerate(null_samples.pair_indexes)
            for slice_index in self._slices_by_pair[pair_index]
        ]
        for slice_index, row in memberships:
            self._totals[slice_index] += null_samples.effect_sizes[row]
            self._variances[slice_index] += null_samples.variances[row]

    def compute_z_scores(self) -> tuple[list[float], FloatArray]:
        """Return the observed z-score of each slice, and the statistic: the largest z-score of each permutation."""
        self._totals /= np.sqrt(np.maximum(self._variances, FLOAT_TOLERANCE**2))[:, None]
        self._totals[:, 0] /= np.sqrt(self._dispersion_ratios)
        return self._totals[:, 0].tolist(), self._totals.max(axis=0)


def _estimate_unmodeled_dispersion(pairs: Sequence[SamplePair]) -> float:
    if all(pair.uses_block_permutation for pair in pairs):
        return 1.0
    dispersion_ratio, _ = estimate_dispersion(pairs)
    return max(dispersion_ratio, 1.0)


def compute_limit_statistics(limited: LimitedPairs, sampler: PermutationSampler) -> list[FloatArray]:
    """Return two statistics, which are 0 in the permutations in which the total is within its limit.

    The sum of standardized effects detects a change in most tasks. Each term is at most 1, so no outlier can mask it.
    The relative change of the total detects one that is concentrated in a few tasks or trials.
    """
    pairs = limited.pairs
    total_effects, standardized_totals = np.zeros((2, 1 + sampler.permutation_count))
    baseline_totals = np.full_like(total_effects, sum(pair.pooled_mean for pair in pairs))
    for null_samples in sampler.draw_null_samples(pairs, _LIMIT_SEED):
        candidate_fractions = np.array([pairs[index].candidate_fraction for index in null_samples.pair_indexes])
        total_effects += null_samples.effect_sizes.sum(axis=0)
        standardized_totals += null_samples.standardized_effects.sum(axis=0)
        baseline_totals += candidate_fractions @ null_samples.effect_sizes
    is_past_limit = total_effects > (limited.max_fraction + FLOAT_TOLERANCE) * np.abs(baseline_totals)
    # The offset makes the first statistic positive, and the scale makes ties in the second independent of its unit.
    scale = max(float(np.abs(total_effects).max()), FLOAT_TOLERANCE**2)
    return [is_past_limit * (standardized_totals + len(pairs) + 1), is_past_limit * total_effects / scale]


def compute_likelihood_ratios(null_samples: NullSamples, pairs: Sequence[SamplePair]) -> FloatArray:
    """Return the likelihood ratio of each effect size, by exponential tilting of its null distribution.

    An effect size below its pair's threshold gets 0.
    """
    tilts = np.array([[ALTERNATIVE_COHENS_D * sqrt(pair.baseline.size * pair.candidate.size)] for pair in pairs])
    ratios: FloatArray = tilts * null_samples.standardized_effects
    ratios -= ratios.max(axis=1, keepdims=True)
    np.exp(ratios, out=ratios)
    # A null expectation of 1 keeps a task with few trials from dominating one with many.
    ratios *= 1 / np.maximum(ratios[:, 1:].mean(axis=1, keepdims=True), ratios[:, :1] / ratios.shape[1])
    ratios *= null_samples.effect_sizes >= np.array([[_compute_min_effect_size(pair)] for pair in pairs])
    return ratios


def _compute_min_effect_size(pair: SamplePair) -> float:
    """Return the smallest effect size of a permutation that meets the threshold of `pair`."""
    threshold = pair.threshold
    scaled_relative = inf
    if threshold.relative is not None:
        # A relative threshold applies to the permutation's baseline mean, `pooled_mean + candidate_fraction * effect`.
        slope = threshold.relative * pair.candidate_fraction
        denominator = 1 - slope if pair.pooled_mean >= 0 else 1 + slope
        if 0 < denominator < inf:
            scaled_relative = threshold.relative * abs(pair.pooled_mean) / denominator
    return max(min(scaled_relative, threshold.absolute), threshold.minimum, 2 * FLOAT_TOLERANCE) - FLOAT_TOLERANCE
