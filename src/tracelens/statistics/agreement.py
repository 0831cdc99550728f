"""Measures of inter-rater agreement."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from math import atanh, sqrt, tanh
from statistics import NormalDist, correlation

from tracelens.statistics.descriptive import FLOAT_TOLERANCE, compute_mean

_MAX_CORRELATION = 1 - 1e-15  # atanh(1) is infinite


def compute_pearson_r(x: Sequence[float], y: Sequence[float]) -> float | None:
    """Return Pearson's correlation coefficient, or None if `x` or `y` is constant."""
    if len(x) < 2 or is_constant(x) or is_constant(y):
        return None
    return max(min(correlation(x, y), 1.0), -1.0)


def compute_spearman_rho(x: Sequence[float], y: Sequence[float]) -> float | None:
    """Return Spearman's rank correlation coefficient, or None if `x` or `y` is constant."""
    return compute_pearson_r(_compute_midranks(x), _compute_midranks(y))


def compute_correlation_interval(r: float, sample_size: int, confidence: float = 0.95) -> tuple[float, float]:
    """Return a confidence interval for Pearson's `r`, by Fisher's z-transformation."""
    if sample_size <= 3:
        return -1.0, 1.0
    center = atanh(max(min(r, _MAX_CORRELATION), -_MAX_CORRELATION))
    half_width = NormalDist().inv_cdf((1 + confidence) / 2) / sqrt(sample_size - 3)
    return tanh(center - half_width), tanh(center + half_width)


def compute_cohens_kappa(x: Sequence[bool], y: Sequence[bool]) -> float | None:
    """Return Cohen's kappa, or None if there are no ratings or all ratings of both raters are the same."""
    if not x:
        return None
    x_rate = compute_mean(x)
    y_rate = compute_mean(y)
    expected_agreement = x_rate * y_rate + (1 - x_rate) * (1 - y_rate)
    observed_agreement = compute_mean([x_rating == y_rating for x_rating, y_rating in zip(x, y, strict=True)])
    if expected_agreement == 1:
        return None
    return (observed_agreement - expected_agreement) / (1 - expected_agreement)


def is_constant(values: Sequence[float]) -> bool:
    return max(values) - min(values) <= FLOAT_TOLERANCE


def _compute_midranks(values: Sequence[float]) -> list[float]:
    sorted_values = sorted(values)
    return [(bisect_left(sorted_values, value) + bisect_right(sorted_values, value)) / 2 for value in values]
