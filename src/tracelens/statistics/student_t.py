"""Student's t-distribution, on the scale of the correlation r = t / sqrt(t^2 + degrees of freedom).

The degrees of freedom are always an integer here, so the distribution function has a closed form. `scipy.special`
has the general case, but takes 0.3 s to import, and every gated run with non-binary scores uses this module.
"""

from functools import lru_cache
from math import asin, erfc, exp, lgamma, log, log1p, sqrt
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float64]

# The closed form has one term per two degrees of freedom. Above this limit, sqrt(-(df - 1/2) log(1 - r^2)) is
# used as a standard normal variable instead, which changes a quantile by less than one part in a million.
_MAX_EXACT_DEGREES_OF_FREEDOM = 1000
# The terms of the tail series decrease by a factor of 1 - r^2 or faster, so these give a relative error under 1e-8.
_MIN_TAIL_SERIES_CORRELATION = 0.15
_TAIL_SERIES_TERM_COUNT = 1000
_INTERPOLATION_POINT_COUNT = 4001
_INTERPOLATION_RANGE_IN_STDS = 8
_UPPER_QUANTILE = 0.975
# Above this, the expansion of the critical value has a relative error under 1e-5.
_MAX_INTERPOLATED_DEGREES_OF_FREEDOM = 60


def compute_upper_tail_probability(correlation: float, degrees_of_freedom: int) -> float:
    """Return the one-sided p-value of a `correlation` from 0 to 1."""
    if correlation >= 1:
        return 0.0
    if degrees_of_freedom > _MAX_EXACT_DEGREES_OF_FREEDOM:
        z_squared = -(degrees_of_freedom - 0.5) * log1p(-(correlation**2))
        return erfc(sqrt(z_squared / 2)) / 2
    if correlation < _MIN_TAIL_SERIES_CORRELATION:
        return 1 - float(_compute_cdf(np.array([asin(correlation)]), degrees_of_freedom)[0])
    # That subtraction would round a small p-value to 0, so use the series of the incomplete beta function
    # I_x(a, 1/2), which is twice the p-value (DLMF 8.17.8).
    x = 1 - correlation**2
    a = degrees_of_freedom / 2
    indexes = np.arange(_TAIL_SERIES_TERM_COUNT)
    series = 1 + float(np.cumprod(x * (a + 0.5 + indexes) / (a + 1 + indexes)).sum())
    log_prefactor = a * log(x) + log(correlation) + lgamma(a + 0.5) - lgamma(a + 1) - lgamma(0.5)
    return exp(log_prefactor) * series / 2


@lru_cache(maxsize=64)
def compute_correlation_quantiles(degrees_of_freedom: int, quantile_count: int) -> FloatArray:
    """Return the null quantiles of r at the midpoints of `quantile_count` intervals of equal probability."""
    probabilities = (np.arange(quantile_count) + 0.5) / quantile_count
    if degrees_of_freedom > _MAX_EXACT_DEGREES_OF_FREEDOM:
        z_scores = np.array(list(map(NormalDist().inv_cdf, probabilities.tolist())))
        magnitudes = np.sqrt(-np.expm1(-(z_scores**2) / (degrees_of_freedom - 0.5)))
        correlations: FloatArray = np.copysign(magnitudes, z_scores)
        return correlations
    return _interpolate_quantiles(probabilities, degrees_of_freedom)


@lru_cache(maxsize=1024)
def compute_t_critical_value(degrees_of_freedom: int) -> float:
    """Return the 0.975 quantile of t, which a two-sided 95% interval uses."""
    if degrees_of_freedom <= _MAX_INTERPOLATED_DEGREES_OF_FREEDOM:
        correlation = float(_interpolate_quantiles(np.array([_UPPER_QUANTILE]), degrees_of_freedom)[0])
        return convert_to_t_statistic(correlation, degrees_of_freedom)
    z = NormalDist().inv_cdf(_UPPER_QUANTILE)  # the Cornish-Fisher expansion (Abramowitz and Stegun, 26.7.5)
    first_term = (z**3 + z) / (4 * degrees_of_freedom)
    return z + first_term + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * degrees_of_freedom**2)


def _interpolate_quantiles(probabilities: FloatArray, degrees_of_freedom: int) -> FloatArray:
    max_angle = min(np.pi / 2, _INTERPOLATION_RANGE_IN_STDS / sqrt(degrees_of_freedom + 2))
    angles = np.linspace(-max_angle, max_angle, _INTERPOLATION_POINT_COUNT)
    quantile_angles: FloatArray = np.interp(probabilities, _compute_cdf(angles, degrees_of_freedom), angles)
    return np.sin(quantile_angles)


def convert_to_t_statistic(correlation: float, degrees_of_freedom: int) -> float:
    return correlation * sqrt(degrees_of_freedom / (1 - correlation**2))


def _compute_cdf(angles: FloatArray, degrees_of_freedom: int) -> FloatArray:
    """Return P(r <= sin(angle)) for each of `angles` (Abramowitz and Stegun, 26.7.3 and 26.7.4)."""
    cosines = np.cos(angles)
    squared_cosines = cosines**2
    cosine_series = np.zeros_like(angles)
    for exponent in range(degrees_of_freedom - 2, -1, -2):  # Horner's method
        cosine_series = 1 + (exponent + 1) / (exponent + 2) * squared_cosines * cosine_series
    probabilities: FloatArray
    if degrees_of_freedom % 2:
        probabilities = 0.5 + (angles + np.sin(angles) * cosines * cosine_series) / np.pi
    else:
        probabilities = 0.5 + np.sin(angles) * cosine_series / 2
    return probabilities
