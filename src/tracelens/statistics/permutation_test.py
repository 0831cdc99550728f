"""A one-sided permutation test for a regression in a suite of tasks.

Each metric has a test statistic for a regression in one task, in one slice, in a group of tasks, and in the whole
suite. A metric with a limit has two for its total instead. The same permutations give the null distribution of their
minimum p-value, which controls the family-wise error rate over all of them.
"""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tracelens.statistics.dependence import assign_block_permutation, detect_task_dependence, impute_comonotonic_rounds
from tracelens.statistics.descriptive import FLOAT_TOLERANCE
from tracelens.statistics.min_p import MinPAdjustment
from tracelens.statistics.null_distribution import NullSamples, PermutationSampler
from tracelens.statistics.permutation_statistics import (
    LimitedPairs,
    MetricStatistics,
    RegressionScope as RegressionScope,
    SliceIndexes,
    SliceTotals,
    compute_likelihood_ratios,
    compute_limit_statistics,
)
from tracelens.statistics.samples import SamplePair
from tracelens.statistics.student_t import FloatArray

# Slices are hypotheses that the user stated, and one statistic covers them all, while three overlapping ones cover the
# unlabeled alternatives. The weight affects only power.
_SLICE_WEIGHT = 2.0

PairsByMetric = Mapping[str, Sequence[SamplePair]]
"""For each metric, one sample pair per task."""


@dataclass(frozen=True, slots=True)
class PairTestResult:
    """The unadjusted, one-sided test of one sample pair. The defaults describe a constant pair."""

    method: str | None = None
    p_value: float = 1.0
    improvement_p_value: float = 1.0
    likelihood_ratio: float = 0.0
    """The support for a regression over no change, or 0 if the effect size is below its threshold."""


@dataclass(frozen=True)
class _MetricTest:
    statistics: MetricStatistics
    pair_results: list[PairTestResult]
    slice_z_scores: list[float]


class PermutationTest:
    """Tests the `scopes` of every metric in `pairs_by_metric`, and the `limits`, as one family of hypotheses.

    `screening_alpha` is for a caller that also rejects whenever a pair of the first metric has an unadjusted p-value
    of at most that. The permutations in which it would do so count toward every adjusted p-value.
    `assume_independence` permutes each task separately, whatever dependence the rounds show.
    """

    def __init__(
        self,
        pairs_by_metric: PairsByMetric,
        scopes: Collection[RegressionScope] = tuple(RegressionScope),
        screening_alpha: float = 0.0,
        assume_independence: bool = False,
        *,
        slices_by_metric: Mapping[str, SliceIndexes] | None = None,
        limits: Mapping[Hashable, LimitedPairs] | None = None,
    ) -> None:
        slices = {metric: (slices_by_metric or {}).get(metric, ()) for metric in pairs_by_metric}
        canonical_metrics = _find_canonical_metrics(pairs_by_metric, slices)
        distinct_pairs = {metric: pairs_by_metric[metric] for metric in canonical_metrics.values()}
        imputed_pairs: dict[str, Sequence[SamplePair]] = {}
        if not assume_independence:
            distinct_pairs, imputed_pairs = _model_dependence(distinct_pairs)
        limits = {key: _model_limit_dependence(limited) for key, limited in (limits or {}).items()}

        self._scopes = scopes
        families = [*(distinct_pairs | imputed_pairs).values(), *(limited.pairs for limited in limits.values())]
        self._sampler = PermutationSampler([pair for pairs in families for pair in pairs])
        self._is_rejected_by_screening = np.zeros(self._sampler.permutation_count, dtype=bool)

        tests: dict[str, _MetricTest] = {}
        for index, (metric, pairs) in enumerate(distinct_pairs.items()):
            test = self._test_metric(pairs, slices[metric], screening_alpha if index == 0 else 0.0)
            if metric in imputed_pairs:
                imputed = self._test_metric(imputed_pairs[metric], slices[metric], screening_alpha=0.0).statistics
                test = _MetricTest(test.statistics.replace_sums(imputed), test.pair_results, test.slice_z_scores)
            tests[metric] = test

        self.pair_results = {metric: tests[canonical].pair_results for metric, canonical in canonical_metrics.items()}
        self.slice_z_scores = {metric: tests[name].slice_z_scores for metric, name in canonical_metrics.items()}
        self._statistics = {metric: tests[canonical].statistics for metric, canonical in canonical_metrics.items()}
        self._limit_statistics = {
            key: compute_limit_statistics(limited, self._sampler) for key, limited in limits.items()
        }
        self._adjustment = self._build_adjustment(self._statistics.values())

    def compute_adjusted_p_value(
        self, metric: str, scope: RegressionScope, observed_value: float | None = None
    ) -> float:
        """Return the p-value of `scope`, adjusted for all tasks, slices, metrics and scopes.

        The task and slice scopes test the most extreme one, unless `observed_value` gives the likelihood ratio of
        another task, or the z-score of another slice.
        """
        statistic = self._statistics[metric].by_scope.get(scope)
        if statistic is None or scope not in self._scopes:
            return 1.0
        return self._adjustment.compute_p_value(statistic, statistic[0] if observed_value is None else observed_value)

    def compute_limit_p_value(self, key: Hashable) -> float:
        """Return the adjusted p-value of `limits[key]`, which is 1 if its total is within the limit."""
        statistics = self._limit_statistics[key]
        return min(self._adjustment.compute_p_value(statistic, statistic[0]) for statistic in statistics)

    def compute_suite_p_value(self, metric: str, for_improvement: bool = False) -> float:
        """Return the unadjusted, one-sided p-value of the total effect size."""
        sign = -1 if for_improvement else 1
        statistic = self._statistics[metric].by_scope[RegressionScope.SUITE][None, :] * sign
        return _compute_tail_fractions(statistic[:, 1:] >= statistic[:, :1] - FLOAT_TOLERANCE)[0]

    def compute_null_variance(self, metric: str) -> float:
        """Return the variance of the total effect size under the null hypothesis."""
        return float(self._statistics[metric].by_scope[RegressionScope.SUITE][1:].var())

    def compute_added_task_p_value(self, metric: str, pair: SamplePair) -> float:
        """Return the adjusted p-value that `pair` would have in the task scope if the suite also contained it."""
        original = self._statistics[metric]
        extended = original
        observed_ratio = 0.0
        for null_samples in self._sampler.draw_null_samples(assign_block_permutation([pair]), seed=1):
            likelihood_ratios = compute_likelihood_ratios(null_samples, [pair])
            extended = extended.add_tasks(null_samples.effect_sizes, likelihood_ratios)
            observed_ratio = float(likelihood_ratios[0, 0])
        family = [extended if statistics is original else statistics for statistics in self._statistics.values()]
        task_statistic = extended.by_scope[RegressionScope.TASK]
        return self._build_adjustment(family).compute_p_value(task_statistic, observed_ratio)

    def is_probable_group_member(self, metric: str, result: PairTestResult) -> bool:
        """Return whether the posterior probability that a task belongs to the regressed group is at least 1/2."""
        prior_probability = self._statistics[metric].group_fraction
        return prior_probability * result.likelihood_ratio >= 1 - prior_probability

    def _test_metric(self, pairs: Sequence[SamplePair], slices: SliceIndexes, screening_alpha: float) -> _MetricTest:
        permutation_count = self._sampler.permutation_count
        statistics = MetricStatistics.create_empty(permutation_count, sum(pair.has_variation for pair in pairs))
        slice_totals = SliceTotals(pairs, slices, permutation_count) if slices else None
        results = [PairTestResult()] * len(pairs)
        for null_samples in self._sampler.draw_null_samples(pairs):
            indexes = null_samples.pair_indexes
            likelihood_ratios = compute_likelihood_ratios(null_samples, [pairs[index] for index in indexes])
            statistics = statistics.add_tasks(null_samples.effect_sizes, likelihood_ratios)
            if slice_totals:
                slice_totals.add_tasks(null_samples)
            self._record_screening_rejections(null_samples, screening_alpha)
            for index, result in zip(indexes, _build_pair_results(null_samples, likelihood_ratios), strict=True):
                results[index] = result
        z_scores: list[float] = []
        if slice_totals:
            z_scores, statistics.by_scope[RegressionScope.SLICE] = slice_totals.compute_z_scores()
        return _MetricTest(statistics, results, z_scores)

    def _record_screening_rejections(self, null_samples: NullSamples, screening_alpha: float) -> None:
        tail_count = int(screening_alpha * self._sampler.permutation_count + FLOAT_TOLERANCE)
        if not tail_count:
            return
        null_effects = null_samples.standardized_effects[:, 1:]
        critical_index = -tail_count - 1
        critical_values = np.partition(null_effects, critical_index, axis=1)[:, [critical_index]]
        self._is_rejected_by_screening |= (null_effects > critical_values + FLOAT_TOLERANCE).any(axis=0)

    def _build_adjustment(self, family: Iterable[MetricStatistics]) -> MinPAdjustment:
        weighted_statistics = [
            (statistic, _SLICE_WEIGHT if scope is RegressionScope.SLICE else 1.0)
            for member in family
            for scope, statistic in member.by_scope.items()
            if scope in self._scopes
        ]
        weighted_statistics += [(statistic, 1.0) for pair in self._limit_statistics.values() for statistic in pair]
        return MinPAdjustment(weighted_statistics, self._is_rejected_by_screening)


def _find_canonical_metrics(pairs_by_metric: PairsByMetric, slices: Mapping[str, SliceIndexes]) -> dict[str, str]:
    """Map each metric to the first that has the same samples and slices.

    With a pass/fail grader, the mean score duplicates the pass rate and is no additional evidence.
    """
    inputs = {metric: (pairs, slices[metric]) for metric, pairs in pairs_by_metric.items()}
    return {metric: next(other for other in inputs if inputs[other] == inputs[metric]) for metric in inputs}


def _model_dependence(
    pairs_by_metric: PairsByMetric,
) -> tuple[dict[str, Sequence[SamplePair]], dict[str, Sequence[SamplePair]]]:
    """Return the pairs with block permutation assigned, and imputed pairs for the metrics that need them."""
    is_dependent = detect_task_dependence(pairs_by_metric.values())
    assigned_pairs: dict[str, Sequence[SamplePair]] = {}
    imputed_pairs: dict[str, Sequence[SamplePair]] = {}
    for metric, pairs in pairs_by_metric.items():
        assigned_pairs[metric] = assign_block_permutation(pairs, is_dependent)
        if is_dependent and not all(pair.baseline.rounds for pair in pairs):
            imputed_pairs[metric] = assign_block_permutation(impute_comonotonic_rounds(pairs), is_dependent)
    return assigned_pairs, imputed_pairs


def _model_limit_dependence(limited: LimitedPairs) -> LimitedPairs:
    """Model a limited metric separately: a slow provider makes latencies dependent, and says nothing of the scores."""
    assigned_pairs, imputed_pairs = _model_dependence({"": limited.pairs})
    return LimitedPairs((assigned_pairs | imputed_pairs)[""], limited.max_fraction)


def _build_pair_results(null_samples: NullSamples, likelihood_ratios: FloatArray) -> list[PairTestResult]:
    observed_effects = null_samples.standardized_effects[:, :1]
    null_effects = null_samples.standardized_effects[:, 1:]
    p_values = _compute_tail_fractions(null_effects >= observed_effects - FLOAT_TOLERANCE)
    improvement_p_values = _compute_tail_fractions(null_effects <= observed_effects + FLOAT_TOLERANCE)
    rows = zip(p_values, improvement_p_values, likelihood_ratios[:, 0].tolist(), strict=True)
    return [PairTestResult(null_samples.method, *row) for row in rows]


def _compute_tail_fractions(is_in_tail: NDArray[np.bool_]) -> list[float]:
    """Return the fraction of true values in each row, counting at least one."""
    return [max(int(np.count_nonzero(row)), 1) / len(row) for row in is_in_tail]
