"""Descriptive statistics, without NumPy: importing it would take a third of a small run's time."""

from collections.abc import Iterable, Sequence
from math import fsum, sqrt

# Smaller differences are floating-point error, and count as ties.
FLOAT_TOLERANCE = 1e-9


def compute_mean(values: Sequence[float]) -> float:
    return fsum(values) / len(values)


def compute_non_null_mean(values: Iterable[float | None]) -> float | None:
    """Return the mean of the `values` that are not None, or None if there are none."""
    non_null_values = [value for value in values if value is not None]
    return compute_mean(non_null_values) if non_null_values else None


def compute_variance(values: Sequence[float]) -> float:
    """Return the sample variance of `values`, or 0 for a single value."""
    if len(values) < 2 or min(values) == max(values):
        return 0.0
    mean = compute_mean(values)
    return fsum([(value - mean) ** 2 for value in values]) / (len(values) - 1)


def compute_std(values: Sequence[float]) -> float:
    """Return the sample standard deviation of `values`, or 0 for a single value."""
    return sqrt(compute_variance(values))


def is_binary(values: Sequence[float]) -> bool:
    return values.count(0) + values.count(1) == len(values)
