"""The closed forms of Student's t-distribution, checked against SciPy."""

import numpy as np
import pytest
from scipy import stats

from tracelens.statistics.student_t import (
    compute_correlation_quantiles,
    compute_upper_tail_probability,
    convert_to_t_statistic,
)


@pytest.mark.parametrize("degrees_of_freedom", [1, 2, 3, 4, 13, 50, 1000, 1001, 10**6])
def test_quantiles_any_degrees_of_freedom_match_scipy(degrees_of_freedom):
    t_quantiles = stats.t.ppf((np.arange(2520) + 0.5) / 2520, degrees_of_freedom)
    expected = t_quantiles / np.sqrt(t_quantiles**2 + degrees_of_freedom)

    assert compute_correlation_quantiles(degrees_of_freedom, 2520) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("degrees_of_freedom", [1, 2, 7, 50, 1000])
@pytest.mark.parametrize("correlation", [0, 0.05, 0.149, 0.15, 0.5, 0.99])
def test_tail_probability_exact_range_matches_scipy(correlation, degrees_of_freedom):
    expected = stats.t.sf(convert_to_t_statistic(correlation, degrees_of_freedom), degrees_of_freedom)

    assert compute_upper_tail_probability(correlation, degrees_of_freedom) == pytest.approx(expected, rel=1e-7, abs=0)


@pytest.mark.parametrize("degrees_of_freedom", [1001, 10**6])
@pytest.mark.parametrize("t_statistic", [1, 3, 8])
def test_tail_probability_large_sample_approximates_scipy(t_statistic, degrees_of_freedom):
    correlation = t_statistic / np.sqrt(t_statistic**2 + degrees_of_freedom)
    expected = stats.t.sf(t_statistic, degrees_of_freedom)

    assert compute_upper_tail_probability(correlation, degrees_of_freedom) == pytest.approx(expected, rel=1e-3, abs=0)


def test_tail_probability_perfect_correlation_is_zero():
    assert compute_upper_tail_probability(1.0, 10) == 0
