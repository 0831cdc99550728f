"""Estimators and significance tests, checked against exhaustive enumeration and against SciPy."""

from itertools import combinations

import numpy as np
import pytest
from hypothesis import assume, given, settings, strategies as st
from scipy import stats

from tracelens import bootstrap_ci, pass_at_k, pass_at_k_estimator, pass_to_k, pass_to_k_estimator
from tracelens.statistics.permutation_test import PermutationTest, RegressionScope
from tracelens.statistics.samples import Sample, SamplePair

DETERMINISTIC_SETTINGS = settings(max_examples=80, derandomize=True, deadline=None)
SCORE_LISTS = st.lists(st.sampled_from([0.0, 0.25, 0.9, 1.0]), min_size=1, max_size=6)


def build_sample(values):
    return Sample.from_rounds(tuple(values))


def compute_p_value(baseline_sample, candidate_values):
    """Return the unadjusted p-value of one task and one metric."""
    pair = SamplePair(baseline_sample, build_sample(candidate_values))
    return PermutationTest({"metric": [pair]}).pair_results["metric"][0].p_value


@DETERMINISTIC_SETTINGS
@given(results=st.lists(st.booleans(), max_size=8), k=st.integers(1, 5))
def test_pass_k_any_results_equals_fraction_of_subsets(results, k):
    subsets = list(combinations(results, k))
    actual_pass_at_k = pass_at_k(len(results), sum(results), k)
    actual_pass_to_k = pass_to_k([None, *results], k)
    if subsets:
        assert actual_pass_at_k == pytest.approx(np.mean([any(subset) for subset in subsets]))
        assert actual_pass_to_k == pytest.approx(np.mean([all(subset) for subset in subsets]))
    else:
        assert actual_pass_at_k is None
        assert actual_pass_to_k is None


def test_pass_k_estimators_unequal_run_counts_average_tasks_with_k_runs():
    results = {"a": [True, False, True], "b": [True], "c": [False, False]}
    assert pass_at_k_estimator(results, 2) == 0.5
    assert pass_to_k_estimator(results, 2) == pytest.approx(1 / 6)
    assert pass_at_k_estimator(results, 4) is None


def test_bootstrap_ci_normal_samples_has_nominal_coverage():
    samples = np.random.default_rng(0).normal(5, 1, (300, 50))
    intervals = [bootstrap_ci(sample, n_bootstrap=500, seed=1) for sample in samples]
    coverage = np.mean([lower <= 5 <= upper for _, lower, upper in intervals])
    assert 0.9 <= coverage <= 0.98


def test_bootstrap_ci_median_statistic_estimates_median():
    estimate, _, _ = bootstrap_ci([1, 2, 9], statistic="median", seed=3)
    assert estimate == 2


def test_bootstrap_ci_empty_sample_raises():
    with pytest.raises(ValueError, match="at least one value"):
        bootstrap_ci([])


def test_bootstrap_ci_binary_sample_matches_binomial_quantiles():
    expected_bounds = stats.binom.ppf([0.025, 0.975], 1000, 0.3) / 1000
    assert bootstrap_ci([1] * 300 + [0] * 700, seed=1) == pytest.approx((0.3, *expected_bounds), abs=0.0015)


@DETERMINISTIC_SETTINGS
@given(
    pass_count=st.integers(0, 30),
    failure_count=st.integers(0, 30),
    candidate=st.lists(st.sampled_from([0.0, 1.0]), min_size=1, max_size=8),
)
def test_p_value_baseline_counts_matches_fisher_exact_test(pass_count, failure_count, candidate):
    assume(pass_count + failure_count > 0)
    table = [[pass_count, failure_count], [candidate.count(1), candidate.count(0)]]
    expected = stats.fisher_exact(table, alternative="greater").pvalue
    baseline_sample = Sample.from_counts(pass_count, pass_count + failure_count)
    assert compute_p_value(baseline_sample, candidate) == pytest.approx(expected, abs=0.0005)


@DETERMINISTIC_SETTINGS
@given(baseline=SCORE_LISTS, candidate=SCORE_LISTS)
def test_p_value_baseline_trial_values_matches_exact_permutation_test(baseline, candidate):
    permuted_sums = np.array([sum(subset) for subset in combinations(baseline + candidate, len(candidate))])
    expected = np.mean(permuted_sums <= sum(candidate) + 1e-9)
    assert compute_p_value(build_sample(baseline), candidate) == pytest.approx(expected, abs=0.001)


@pytest.mark.parametrize("shift", [-0.05, 0, 0.05, 0.1, 0.15])
def test_p_value_baseline_summary_statistics_matches_student_t_test(shift):
    candidate = np.array([0.68, 0.7, 0.72, 0.75, 0.65]) - shift
    expected = stats.ttest_ind_from_stats(
        0.7, 0.1, 12, candidate.mean(), candidate.std(ddof=1), 5, alternative="greater"
    ).pvalue
    assert compute_p_value(Sample(0.7, 0.01, 12), candidate) == pytest.approx(expected, abs=0.001)


def split_rounds(values, candidate_rounds):
    """Return one sample pair for each row of `values`, whose columns in `candidate_rounds` are the candidate's."""
    return [
        SamplePair(build_sample(np.delete(row, candidate_rounds)), build_sample(row[candidate_rounds]))
        for row in values
    ]


@pytest.mark.parametrize("seed", range(4))
def test_adjusted_p_value_all_block_permutations_bounds_rejection_rate_by_alpha(seed):
    """Check the family-wise error rate exactly, with dependent tasks and two metrics."""
    rng = np.random.default_rng(seed)
    task_effects = rng.random((12, 1))
    round_effects = rng.normal(0, 0.3, 9)
    scores = np.clip(task_effects + round_effects + rng.normal(0, 0.2, (12, 9)), 0, 1)
    pass_indicators = (scores > 0.5).astype(float)

    rejections = []
    for candidate_rounds in map(list, combinations(range(9), 4)):
        pairs = {
            "score": split_rounds(scores, candidate_rounds),
            "rate": split_rounds(pass_indicators, candidate_rounds),
        }
        permutation_test = PermutationTest(pairs)
        min_p_value = min(
            permutation_test.compute_adjusted_p_value(metric, scope) for metric in pairs for scope in RegressionScope
        )
        rejections.append(min_p_value <= 0.05)
    assert 0.02 <= np.mean(rejections) <= 0.05


def test_added_task_p_value_suite_with_broken_task_is_that_of_the_added_task():
    baseline = build_sample([1.0] * 10)
    permutation_test = PermutationTest({"rate": [SamplePair(baseline, build_sample([0.0] * 5))]})

    assert (
        permutation_test.compute_added_task_p_value("rate", SamplePair(baseline, build_sample([0, 1, 1, 1, 1]))) > 0.3
    )
