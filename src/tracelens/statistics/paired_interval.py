"""A confidence interval for the mean of paired differences."""

from collections.abc import Sequence
from math import fsum, sqrt
from statistics import NormalDist

from tracelens.statistics.descriptive import compute_mean


def compute_paired_interval(differences: Sequence[float], alpha: float) -> tuple[float, float] | None:
    """Return the means that a sign-flip test does not reject at `alpha`, or None if it can reject none.

    The test's statistic is sum(d) / sqrt(sum(d^2)), with its normal approximation. Unlike Student's t, it is at most
    the square root of the number of nonzero differences, so a few equal differences are never significant.
    """
    critical_value = NormalDist().inv_cdf(1 - alpha / 2)
    count = len(differences)
    if count <= critical_value**2:
        return None
    mean = compute_mean(differences)
    variance = fsum((difference - mean) ** 2 for difference in differences) / count
    half_width = critical_value * sqrt(variance / (count - critical_value**2))
    return mean - half_width, mean + half_width
