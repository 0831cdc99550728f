"""Likelihood ratios of a regression, which adaptive sampling uses to allocate trials.

They never reject the null hypothesis, so a misspecified model can cost trials or power, but adds no false positive.
"""

from collections import Counter
from collections.abc import Sequence
from functools import cache
from math import exp, lgamma, log, sqrt
from typing import NamedTuple

import numpy as np

from tracelens.statistics.descriptive import compute_mean
from tracelens.statistics.permutation_statistics import ALTERNATIVE_COHENS_D
from tracelens.statistics.samples import Sample
from tracelens.statistics.student_t import FloatArray

PARTIAL_EFFECT = 0.5
"""The fraction of its pass rate that a task loses in a partial regression."""

# Denser near 0 and 1, where small differences in a pass rate change the likelihood most.
_PASS_RATE_GRID = np.sin(np.linspace(0.02, np.pi / 2 - 0.02, 40)) ** 2
_EM_ITERATION_COUNT = 60
_MAX_SAMPLE_SIZE = 200
_MAX_LOG_RATIO = 50.0
_LARGE_REGRESSION_Z_SCORE = 4


class LikelihoodRatios(NamedTuple):
    """The support that one task's trials give to each alternative hypothesis, relative to no change."""

    log_suite_regression: float
    """The log ratio for a small regression that all tasks share."""
    partial_regression: float
    total_regression: float


class PassRateModel:
    """A binomial model, with an empirical Bayes prior on the pass rate that is fitted to the suite's `baselines`.

    The alternatives reduce a task's pass rate by the fraction `suite_effect`, by half, and to 0.
    """

    def __init__(self, baselines: Sequence[Sample], suite_effect: float) -> None:
        self._prior = _fit_prior(baselines)
        self._rates_by_hypothesis = np.outer([1, 1 - suite_effect, 1 - PARTIAL_EFFECT, 0], _PASS_RATE_GRID)
        self._compute_cached_ratios = cache(self._compute_ratios_from_counts)

    def compute_ratios(self, baseline: Sample, pass_count: int, trial_count: int) -> LikelihoodRatios:
        return self._compute_cached_ratios(*_get_capped_counts(baseline), pass_count, trial_count)

    def _compute_ratios_from_counts(
        self, baseline_pass_count: int, baseline_size: int, pass_count: int, trial_count: int
    ) -> LikelihoodRatios:
        rates = np.maximum(self._rates_by_hypothesis, 1e-30)
        posterior = self._prior * _compute_grid_likelihood(baseline_pass_count, baseline_size)
        marginal_likelihoods = _compute_binomial_likelihood(rates, pass_count, trial_count) @ posterior + 1e-200
        suite_ratio, partial_ratio, total_ratio = (marginal_likelihoods[1:] / marginal_likelihoods[0]).tolist()
        return LikelihoodRatios(log(suite_ratio), partial_ratio, total_ratio)


class ScoreModel:
    """A normal model, in which each task's variance is at least the mean variance of the suite's `baselines`.

    `detectable_z_score` is the suite's effect size, in standard errors, that `run_count` rounds are to detect.
    """

    def __init__(self, baselines: Sequence[Sample], run_count: int, detectable_z_score: float) -> None:
        self._mean_variance = compute_mean([baseline.variance for baseline in baselines]) if baselines else 0.0
        total_variance = sum(baseline.variance * (1 / baseline.size + 1 / run_count) for baseline in baselines)
        self._suite_effect = detectable_z_score * sqrt(total_variance) / max(len(baselines), 1)

    def is_large_regression(self, baseline: Sample, candidate: Sample, threshold: float) -> bool:
        """Return whether the effect size meets `threshold` and is several standard errors."""
        trial_variance = self._estimate_trial_variance(baseline, candidate, threshold)
        standard_error = sqrt(trial_variance * (1 / baseline.size + 1 / candidate.size))
        return baseline.mean - candidate.mean >= max(threshold, _LARGE_REGRESSION_Z_SCORE * standard_error)

    def compute_ratios(self, baseline: Sample, candidate: Sample, threshold: float) -> LikelihoodRatios:
        trial_variance = self._estimate_trial_variance(baseline, candidate, threshold)
        effect_variance = trial_variance * (1 / baseline.size + 1 / candidate.size)
        observed_effect = baseline.mean - candidate.mean
        # An outlier is no stronger evidence than the most extreme permutation of the trials.
        log_permutation_count = (
            lgamma(baseline.size + candidate.size + 1) - lgamma(baseline.size + 1) - lgamma(candidate.size + 1)
        )
        max_log_ratio = min(log_permutation_count, _MAX_LOG_RATIO)

        def compute_log_ratio(alternative_effect: float) -> float:
            log_ratio = alternative_effect * (observed_effect - alternative_effect / 2) / effect_variance
            return max(min(log_ratio, max_log_ratio), -_MAX_LOG_RATIO)

        partial_effect = max(threshold, ALTERNATIVE_COHENS_D * sqrt(trial_variance))
        return LikelihoodRatios(
            log_suite_regression=compute_log_ratio(max(threshold, self._suite_effect, 1e-5)),
            partial_regression=exp(compute_log_ratio(partial_effect)),
            total_regression=exp(compute_log_ratio(2 * partial_effect)),
        )

    def _estimate_trial_variance(self, baseline: Sample, candidate: Sample, threshold: float) -> float:
        return max(baseline.variance, candidate.variance, self._mean_variance, (threshold / 2) ** 2, 1e-12)


def _fit_prior(baselines: Sequence[Sample]) -> FloatArray:
    """Return the distribution of the tasks' pass rates over the grid, fitted by expectation-maximization."""
    frequencies = Counter(map(_get_capped_counts, baselines))
    likelihoods = np.array([_compute_grid_likelihood(*counts) for counts in frequencies])
    likelihoods = likelihoods.reshape(-1, len(_PASS_RATE_GRID))
    weights = np.array(list(frequencies.values()), dtype=float)
    uniform_prior = np.full(len(_PASS_RATE_GRID), 1 / len(_PASS_RATE_GRID))
    prior: FloatArray = uniform_prior
    for _ in range(_EM_ITERATION_COUNT):
        # One uniform pseudo-observation keeps the probability of every rate above 0.
        expected_counts = prior * (weights / (likelihoods @ prior) @ likelihoods) + uniform_prior
        prior = expected_counts / expected_counts.sum()
    return prior


def _get_capped_counts(sample: Sample) -> tuple[int, int]:
    """Return the pass count and size of `sample`, scaled down to at most `_MAX_SAMPLE_SIZE` trials."""
    size = min(sample.size, _MAX_SAMPLE_SIZE)
    return round(sample.mean * size), size


@cache
def _compute_grid_likelihood(pass_count: int, trial_count: int) -> FloatArray:
    return _compute_binomial_likelihood(_PASS_RATE_GRID, pass_count, trial_count)


def _compute_binomial_likelihood(rates: FloatArray, pass_count: int, trial_count: int) -> FloatArray:
    """Return the likelihood of each of `rates`, scaled to a maximum of 1."""
    log_likelihoods = pass_count * np.log(rates) + (trial_count - pass_count) * np.log1p(-rates)
    likelihoods: FloatArray = np.exp(log_likelihoods - log_likelihoods.max())
    return likelihoods
