"""The confidence intervals of changes, checked against SciPy and by their coverage."""

import numpy as np
import pytest
from scipy import stats

from tracelens.statistics.change_intervals import ChangeEstimator, compute_change_interval
from tracelens.statistics.samples import Sample, SamplePair
from tracelens.statistics.student_t import compute_t_critical_value


def build_pairs(values, baseline_count):
    return [
        SamplePair(Sample.from_rounds(tuple(row[:baseline_count])), Sample.from_rounds(tuple(row[baseline_count:])))
        for row in values.tolist()
    ]


@pytest.mark.parametrize("degrees_of_freedom", [1, 2, 13, 60, 61, 1001, 10**6])
def test_t_critical_value_matches_scipy(degrees_of_freedom):
    expected = stats.t.ppf(0.975, degrees_of_freedom)

    assert compute_t_critical_value(degrees_of_freedom) == pytest.approx(expected, rel=1e-5)


def test_change_interval_scores_matches_welch_interval_of_round_means():
    values = np.random.default_rng(0).random((7, 40))
    round_means = values.mean(axis=0)
    expected = stats.ttest_ind(round_means[25:], round_means[:25], equal_var=False).confidence_interval()

    assert compute_change_interval(build_pairs(values, 25)) == pytest.approx(tuple(expected), abs=1e-4)


def test_change_interval_one_trial_on_each_side_is_none():
    assert compute_change_interval(build_pairs(np.array([[0.2, 0.7]]), 1)) is None


@pytest.mark.parametrize(
    ("baseline_count", "candidate_count", "dependent_count"), [(10, 5, 0), (10, 5, 10), (10, 1, 0), (1, 1, 0)]
)
def test_change_interval_pass_rates_has_nominal_coverage(baseline_count, candidate_count, dependent_count):
    rng = np.random.default_rng(0)
    pass_rates = rng.uniform(0.3, 1, (25, 1))
    factors = np.repeat([1, 0.9], [baseline_count, candidate_count])
    covered_count = 0
    for _ in range(300):
        noise = rng.random((25, len(factors)))
        noise[:dependent_count] = noise[0]
        lower, upper = compute_change_interval(build_pairs(1.0 * (noise < pass_rates * factors), baseline_count))
        covered_count += lower <= -0.1 * pass_rates.mean() <= upper

    assert 0.92 <= covered_count / 300 <= 0.995


def test_relative_interval_lognormal_values_has_nominal_coverage():
    rng = np.random.default_rng(0)
    scales = rng.lognormal(7, 0.4, (25, 1)) * np.repeat([1, 1.5], [10, 5])
    estimators = (ChangeEstimator(build_pairs(scales * rng.lognormal(0, 0.4, (25, 15)), 10)) for _ in range(300))
    intervals = [estimator.compute_relative_interval() for estimator in estimators]

    assert 0.92 <= np.mean([lower <= 0.5 <= upper for lower, upper in intervals]) <= 0.98


def test_change_interval_reliable_agent_with_one_broken_task_excludes_zero():
    values = np.ones((3, 10))
    values[0, 5:] = 0

    assert compute_change_interval(build_pairs(values, 5))[1] < 0
