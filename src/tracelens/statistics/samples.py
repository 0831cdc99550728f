"""The baseline and candidate samples of one metric of one task: the input of the permutation test."""

from dataclasses import dataclass
from functools import lru_cache
from math import dist, inf

from tracelens.statistics.descriptive import FLOAT_TOLERANCE, compute_mean, is_binary

Observations = tuple[float | None, ...]
"""One value per round, or None for an excluded trial."""

# The lower bound on the standard deviation of summary statistics, as a fraction of their mean.
_MIN_COEFFICIENT_OF_VARIATION = 0.02


@dataclass(frozen=True, slots=True)
class EffectThreshold:
    """The smallest effect size that can block: the lesser of `relative` and `absolute`, but at least `minimum`."""

    relative: float | None = 0.0
    absolute: float = inf
    minimum: float = 0.0

    def to_absolute(self, baseline_mean: float) -> float:
        """Return the threshold in the metric's unit."""
        scaled_relative = inf if self.relative is None else self.relative * abs(baseline_mean)
        return max(min(scaled_relative, self.absolute), self.minimum)


def meets_threshold(effect_size: float, threshold: float) -> bool:
    """Return whether `effect_size` is positive and at least `threshold`, within floating-point tolerance."""
    return effect_size > FLOAT_TOLERANCE and effect_size >= threshold - FLOAT_TOLERANCE


# A decision builds several of these for each task and metric, and frozen instances are slower to build.
@dataclass(slots=True)
class Sample:
    """The summary statistics of some trials, and their values in `rounds` if those are available.

    Instances are cached and shared, so never modify one.
    """

    mean: float
    variance: float
    size: int
    is_rate: bool = False
    """Whether the trials are Bernoulli trials, so that `mean` is a proportion."""
    rounds: Observations | None = None

    @staticmethod
    @lru_cache(maxsize=2**17)
    def from_rounds(rounds: Observations) -> Sample:
        values = [value for value in rounds if value is not None]
        size = len(values)
        mean = compute_mean(values)
        if values.count(values[0]) == size:
            return Sample(mean, 0.0, size, values[0] in (0, 1), rounds)
        variance = dist(values, [mean] * size) ** 2 / (size - 1)  # faster than `compute_variance`, and less precise
        return Sample(mean, variance, size, values[0] in (0, 1) and is_binary(values), rounds)

    @staticmethod
    def from_counts(pass_count: int, size: int) -> Sample:
        variance = pass_count * (size - pass_count) / size / max(size - 1, 1)
        return Sample(pass_count / size, variance, size, is_rate=True)

    def invert_direction(self, as_rate: bool) -> Sample:
        """Return the sample with each value `x` replaced by `1 - x` if `as_rate`, and by `-x` otherwise."""
        offset = float(as_rate)
        rounds = self.rounds
        if rounds:
            rounds = tuple([None if value is None else offset - value for value in rounds])
        return Sample(offset - self.mean, self.variance, self.size, as_rate, rounds)


@dataclass(slots=True)
class SamplePair:
    """Two samples of a metric for which higher is better."""

    baseline: Sample
    candidate: Sample
    threshold: EffectThreshold = EffectThreshold()
    uses_block_permutation: bool = False
    """Whether each permutation of the rounds is shared with the other pairs that set this."""

    @property
    def effect_size(self) -> float:
        """The difference of the means. It is positive for a regression."""
        return self.baseline.mean - self.candidate.mean

    @property
    def has_variation(self) -> bool:
        """Whether any two values differ. A constant pair can cause neither a true nor a false positive."""
        return bool(self.baseline.variance or self.candidate.variance) or abs(self.effect_size) > FLOAT_TOLERANCE

    @property
    def has_rounds(self) -> bool:
        return bool(self.baseline.rounds and self.candidate.rounds)

    @property
    def is_rate(self) -> bool:
        return self.baseline.is_rate and self.candidate.is_rate

    @property
    def total_size(self) -> int:
        return self.baseline.size + self.candidate.size

    @property
    def candidate_fraction(self) -> float:
        return self.candidate.size / self.total_size

    @property
    def pooled_mean(self) -> float:
        return self.baseline.mean - self.effect_size * self.candidate_fraction

    @property
    def total_variance(self) -> float:
        """The variance of the two samples combined into one."""
        baseline, candidate = self.baseline, self.candidate
        baseline_variance = baseline.variance
        if not baseline.rounds and not self.is_rate:
            # Summary statistics often omit the standard deviation, or give a standard error instead.
            min_variance = (_MIN_COEFFICIENT_OF_VARIATION * baseline.mean) ** 2
            baseline_variance = max(baseline_variance, candidate.variance, min_variance)
        total_size = self.total_size
        within_sum_of_squares = (baseline.size - 1) * baseline_variance + (candidate.size - 1) * candidate.variance
        between_sum_of_squares = self.effect_size**2 * baseline.size * candidate.size / total_size
        return (within_sum_of_squares + between_sum_of_squares) / (total_size - 1)

    @property
    def variance_factor(self) -> float:
        """The ratio of the variance of `effect_size` to the variance of one trial."""
        return 1 / self.baseline.size + 1 / self.candidate.size

    @property
    def effect_variance(self) -> float:
        """The variance of `effect_size` under the null hypothesis."""
        return self.total_variance * self.variance_factor
