"""Confidence intervals for the change in a metric's mean over a fixed set of tasks.

The variance comes from the totals of whole rounds, so it includes any dependence between tasks, and the interval is
Welch's. If a side has one round, or copies of one, the differences between tasks give an upper bound instead.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import exp, sqrt

import numpy as np

from tracelens.statistics.descriptive import FLOAT_TOLERANCE
from tracelens.statistics.identical_rounds import find_identical_rounds
from tracelens.statistics.samples import Sample, SamplePair
from tracelens.statistics.student_t import FloatArray, compute_t_critical_value, compute_upper_tail_probability

Interval = tuple[float, float]

# Wilson's term z^2 / 2 at 95%. It keeps the interval of a rate with few or no failures from collapsing.
_RATE_CORRECTION = 1.92


@dataclass(frozen=True, slots=True)
class ChangeEstimate:
    delta: float
    """The candidate's mean minus the baseline's."""
    standard_error: float
    degrees_of_freedom: int
    min_half_width: float = 0.0

    @property
    def half_width(self) -> float:
        t_half_width = compute_t_critical_value(self.degrees_of_freedom) * self.standard_error
        return sqrt(t_half_width**2 + self.min_half_width**2)

    @property
    def interval(self) -> Interval:
        """The 95% confidence interval of `delta`."""
        return self.delta - self.half_width, self.delta + self.half_width

    def is_significant(self, alpha: float) -> bool:
        """Return whether `interval` excludes 0, and the two-sided t-test is significant at `alpha`."""
        if abs(self.delta) <= self.half_width + FLOAT_TOLERANCE * self.standard_error:
            return False
        correlation = abs(self.delta) / sqrt(self.delta**2 + self.degrees_of_freedom * self.standard_error**2)
        return 2 * compute_upper_tail_probability(correlation, self.degrees_of_freedom) <= alpha


@dataclass(frozen=True, slots=True)
class _TotalVariance:
    """The variance of the sum of the tasks' means on one side."""

    variance: float
    degrees_of_freedom: float


class _SampleMatrix:
    """One side's samples, as one row per task of terms that sum over any subset of the tasks."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        self.means = np.array([sample.mean for sample in samples])
        sizes = np.array([sample.size for sample in samples], dtype=float)
        round_count = max(len(sample.rounds or ()) for sample in samples)
        padded_rounds = [
            (sample.rounds or ()) + (None,) * (round_count - len(sample.rounds or ())) for sample in samples
        ]
        residuals = np.array(padded_rounds, dtype=float) - self.means[:, None]
        residuals[[not sample.variance for sample in samples]] *= 0  # a rounded mean must not look like variance
        scaled_residuals = np.nan_to_num(residuals) / np.sqrt(sizes * np.maximum(sizes - 1, 1))[:, None]
        is_summary = np.array([not sample.rounds for sample in samples])
        summary_variances = is_summary * np.array([sample.variance for sample in samples]) / sizes
        columns = [
            sizes,
            sizes > 1,
            summary_variances,
            is_summary * (sizes - 1),
            ~is_summary * (sizes - 1),
            ~is_summary,
        ]
        self._terms = np.column_stack([*columns, scaled_residuals])

    def sum_tasks(self, indexes: Sequence[int]) -> tuple[_TotalVariance, float]:
        """Return the variance of the total of `indexes`, and their number of trials."""
        sums = self._terms.take(indexes, axis=0).sum(axis=0).tolist()
        trial_count, repeated_count, summary_variance, summary_dof, round_dof, count_with_rounds, *round_totals = sums
        if 2 * repeated_count < len(indexes):
            return _TotalVariance(0.0, 1), trial_count
        variance = _combine_variances(
            _TotalVariance(summary_variance, summary_dof),
            _TotalVariance(sum(total**2 for total in round_totals), round_dof / max(count_with_rounds, 1)),
        )
        # A task with one trial has no residuals, so the others stand in for it.
        scaled_variance = variance.variance * len(indexes) / repeated_count
        return _TotalVariance(scaled_variance, variance.degrees_of_freedom), trial_count


class ChangeEstimator:
    """Estimates the change in the unweighted mean of `pairs`, or of any subset of them.

    `may_be_rate` is false for a count or an amount, whose values can all be 0 or 1 without being Bernoulli trials.
    """

    def __init__(self, pairs: Sequence[SamplePair], may_be_rate: bool = True) -> None:
        self._baseline = _SampleMatrix([pair.baseline for pair in pairs])
        self._candidate = _SampleMatrix([pair.candidate for pair in pairs])
        self._is_rate = may_be_rate and all(pair.is_rate for pair in pairs)
        self._may_be_cached = find_identical_rounds({"": pairs}) is not None
        self._all_indexes = range(len(pairs))

    def estimate_change(
        self, indexes: Sequence[int] | None = None, baseline_scale: float = 1.0
    ) -> ChangeEstimate | None:
        """Return the candidate's mean minus `baseline_scale` times the baseline's, or None without a variance."""
        indexes = self._all_indexes if indexes is None else indexes
        task_count = len(indexes)
        differences = self._candidate.means.take(indexes) - baseline_scale * self._baseline.means.take(indexes)
        baseline, baseline_trial_count = self._baseline.sum_tasks(indexes)
        candidate, candidate_trial_count = self._candidate.sum_tasks(indexes)
        baseline = _TotalVariance(baseline.variance * baseline_scale**2, baseline.degrees_of_freedom)

        estimates = [_combine_variances(baseline, candidate)]
        if not baseline.variance or not candidate.variance:
            is_unreplicated = 2 * min(baseline_trial_count, candidate_trial_count) < 3 * task_count
            if is_unreplicated:
                # The side with one trial per task is taken to vary as much as the other.
                factor = 1 + max(baseline_trial_count, candidate_trial_count) / task_count
                estimates = [_TotalVariance(estimates[0].variance * factor, estimates[0].degrees_of_freedom)]
            if task_count > 1 and (is_unreplicated or self._may_be_cached):
                estimates.append(_estimate_between_tasks(differences))
            elif is_unreplicated and not estimates[0].variance:
                return None
        total = max(estimates, key=lambda estimate: estimate.variance)

        min_half_width = 0.0
        if self._is_rate:
            min_half_width = _RATE_CORRECTION / min(baseline_trial_count, candidate_trial_count)
        standard_error = sqrt(total.variance) / task_count
        degrees_of_freedom = max(round(total.degrees_of_freedom), 1)
        return ChangeEstimate(float(differences.sum()) / task_count, standard_error, degrees_of_freedom, min_half_width)

    def compute_relative_interval(self) -> Interval | None:
        """Return the 95% interval of the change as a fraction of the baseline, by the delta method on the log ratio.

        Return None unless both means have the same sign, and the half-width is below the candidate's mean, as the
        delta method requires.
        """
        baseline_mean = float(self._baseline.means.mean())
        candidate_mean = float(self._candidate.means.mean())
        if baseline_mean * candidate_mean <= 0:
            return None
        ratio = candidate_mean / baseline_mean
        estimate = self.estimate_change(baseline_scale=ratio)
        if estimate is None or estimate.half_width >= abs(candidate_mean):
            return None
        factor = exp(estimate.half_width / abs(candidate_mean))
        lower, upper = ratio / factor - 1, ratio * factor - 1
        return (lower, upper) if baseline_mean > 0 else (-upper, -lower)


def compute_change_interval(pairs: Sequence[SamplePair], may_be_rate: bool = True) -> Interval | None:
    """Return the 95% confidence interval of the candidate's mean minus the baseline's, over all `pairs`."""
    estimate = ChangeEstimator(pairs, may_be_rate).estimate_change()
    return estimate.interval if estimate else None


def _estimate_between_tasks(differences: FloatArray) -> _TotalVariance:
    residuals = differences - differences.mean()
    task_count = len(differences)
    return _TotalVariance(float(residuals @ residuals) * task_count / (task_count - 1), task_count - 1)


def _combine_variances(*parts: _TotalVariance) -> _TotalVariance:
    """Return the sum of independent `parts`, with the Welch-Satterthwaite degrees of freedom."""
    variance = sum(part.variance for part in parts)
    if not variance:
        return _TotalVariance(0.0, 1)
    weight = sum((part.variance / variance) ** 2 / max(part.degrees_of_freedom, 1) for part in parts)
    return _TotalVariance(variance, 1 / weight)
