"""Confidence intervals."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import sqrt
from typing import Any

import numpy as np

from tracelens.statistics.descriptive import compute_std
from tracelens.statistics.samples import Sample
from tracelens.statistics.student_t import FloatArray, compute_t_critical_value

_STATISTICS: dict[str, Callable[..., Any]] = {"mean": np.mean, "median": np.median, "std": np.std}
_DRAW_BATCH_SIZE = 15_000  # small enough for the CPU cache
_MULTINOMIAL_COST_IN_DRAWS = 30  # per distinct value
_Z_95 = 1.96


@dataclass(frozen=True)
class MetricEstimate:
    mean: float
    std: float
    n: int
    ci_lower: float
    ci_upper: float
    confidence: float

    @property
    def se(self) -> float:
        """The standard error of the mean."""
        return self.std / sqrt(self.n)

    @property
    def ci_width(self) -> float:
        return self.ci_upper - self.ci_lower


def estimate_metric(
    values: Sequence[float], confidence: float = 0.95, n_bootstrap: int = 10_000, seed: int | None = None
) -> MetricEstimate:
    """Return the mean of `values`, with its percentile bootstrap interval."""
    mean, lower_bound, upper_bound = bootstrap_ci(values, confidence, n_bootstrap, seed=seed)
    return MetricEstimate(mean, compute_std(values), len(values), lower_bound, upper_bound, confidence)


def bootstrap_ci(
    values: Sequence[float],
    confidence: float = 0.95,
    n_bootstrap: int = 10_000,
    statistic: str = "mean",
    seed: int | None = None,
) -> tuple[float, float, float]:
    """Return the `statistic` of `values`, and the lower and upper bounds of its percentile bootstrap interval."""
    sample = np.asarray(values, dtype=float)
    if not sample.size or not np.isfinite(sample).all():
        raise ValueError("`values` must contain at least one value, and no NaN or infinity.")
    if statistic not in _STATISTICS:
        raise ValueError(f"`statistic` must be one of {', '.join(_STATISTICS)}, got {statistic!r}.")
    if not 0 < confidence < 1:
        raise ValueError(f"`confidence` must be between 0 and 1, got {confidence}.")
    if n_bootstrap < 1:
        raise ValueError(f"`n_bootstrap` must be at least 1, got {n_bootstrap}.")
    replicates = _draw_bootstrap_replicates(sample, statistic, n_bootstrap, np.random.default_rng(seed))
    lower_bound, upper_bound = np.quantile(replicates, [(1 - confidence) / 2, (1 + confidence) / 2])
    return float(_STATISTICS[statistic](sample)), float(lower_bound), float(upper_bound)


def compute_mean_interval(mean: float, samples: Sequence[Sample]) -> tuple[float, float] | None:
    """Return a 95% confidence interval for `mean`, the unweighted mean of the means of `samples`.

    Rates get Wilson's interval, and scores get Student's. Return None if a sample of scores has only one value.
    """
    if all(sample.is_rate for sample in samples):
        effective_size = len(samples) ** 2 / sum(1 / sample.size for sample in samples)
        return _compute_wilson_interval(mean, effective_size)
    if any(sample.size < 2 for sample in samples):
        return None
    standard_error = sqrt(sum(sample.variance / sample.size for sample in samples)) / len(samples)
    half_width = compute_t_critical_value(sum(sample.size - 1 for sample in samples)) * standard_error
    if 0 <= mean <= 1:
        return max(mean - half_width, 0.0), min(mean + half_width, 1.0)
    return mean - half_width, mean + half_width


def _draw_bootstrap_replicates(
    sample: FloatArray, statistic: str, replicate_count: int, rng: np.random.Generator
) -> FloatArray:
    distinct_values, frequencies = np.unique(sample, return_counts=True)
    # Scores often have few distinct values. Drawing their frequencies is then equivalent, and much faster.
    use_multinomial = statistic == "mean" and _MULTINOMIAL_COST_IN_DRAWS * distinct_values.size < sample.size
    draws_per_replicate = distinct_values.size if use_multinomial else sample.size
    max_batch_size = max(_DRAW_BATCH_SIZE // draws_per_replicate, 1)
    batches = []
    for start in range(0, replicate_count, max_batch_size):
        batch_size = min(max_batch_size, replicate_count - start)
        if use_multinomial:
            resampled_frequencies = rng.multinomial(sample.size, frequencies / sample.size, batch_size)
            batches.append(resampled_frequencies @ distinct_values / sample.size)
        else:
            resamples = sample.take(rng.integers(sample.size, size=(batch_size, sample.size)))
            batches.append(_STATISTICS[statistic](resamples, axis=1))
    return np.concatenate(batches)


def _compute_wilson_interval(rate: float, sample_size: float) -> tuple[float, float]:
    shrinkage = _Z_95**2 / sample_size
    center = rate + shrinkage / 2
    half_width = sqrt(shrinkage * max(rate * (1 - rate), 0) + shrinkage**2 / 4)
    return max((center - half_width) / (1 + shrinkage), 0.0), min((center + half_width) / (1 + shrinkage), 1.0)
