"""Minimum detectable effects of the permutation test."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from statistics import NormalDist

import numpy as np

from tracelens.statistics.descriptive import FLOAT_TOLERANCE
from tracelens.statistics.permutation_test import PermutationTest, RegressionScope
from tracelens.statistics.samples import Sample, SamplePair, meets_threshold

DEFAULT_POWER = 0.8


def compute_minimum_detectable_effect(
    pairs: Sequence[SamplePair], null_variance: float, alpha: float, power: float = DEFAULT_POWER
) -> float | None:
    """Return the smallest suite-wide regression that is detected with `power`, or None if there is none.

    The result is the fraction of all trials that newly fail, in steps of 0.01, by the normal approximation.
    `null_variance` is that of the total effect size, and includes the covariance between tasks.
    """
    means = np.array([pair.pooled_mean for pair in pairs])
    variances = np.array([pair.total_variance if pair.has_variation else 0.0 for pair in pairs])
    baseline_sizes = np.array([pair.baseline.size for pair in pairs], dtype=float)
    candidate_sizes = np.array([pair.candidate.size for pair in pairs], dtype=float)
    total_threshold = np.sum([pair.threshold.to_absolute(pair.baseline.mean) for pair in pairs])
    total_sizes = baseline_sizes + candidate_sizes
    variance_factors = 1 / baseline_sizes + 1 / candidate_sizes
    covariance = max(null_variance - (variances * variance_factors).sum(), 0.0)
    z_alpha = NormalDist().inv_cdf(1 - alpha / 2)
    z_power = NormalDist().inv_cdf(power)

    def is_detected(failure_percent: int) -> bool:
        fraction = failure_percent / 100
        effects = fraction * means
        candidate_variances = (1 - fraction) * variances + fraction * (1 - fraction) * (variances + means**2)
        effect_variances = variances / baseline_sizes + candidate_variances / candidate_sizes
        standard_error = np.sqrt(effect_variances.sum() + covariance)
        within_variances = (baseline_sizes * variances + candidate_sizes * candidate_variances) / total_sizes
        between_variances = effects**2 * baseline_sizes * candidate_sizes / (total_sizes * (total_sizes - 1))
        null_standard_error = np.sqrt(((within_variances + between_variances) * variance_factors).sum() + covariance)
        critical_value = max(z_alpha * null_standard_error, total_threshold)
        return meets_threshold(float(effects.sum() - z_power * standard_error), critical_value)

    min_percent = bisect_left(range(101), True, key=is_detected)
    return min_percent / 100 if min_percent <= 100 else None


def compute_critical_pass_count(
    suite_test: PermutationTest | None, metric: str, reference_pair: SamplePair, alpha: float
) -> int | None:
    """Return the largest pass count that is significant for a task with a baseline pass rate of 1, or None.

    The task has the sample sizes of `reference_pair`. It is tested as part of `suite_test`, or alone if that is None.
    """
    test = suite_test or PermutationTest({metric: []}, [RegressionScope.TASK])
    run_count = len(reference_pair.candidate.rounds or ())
    if reference_pair.baseline.rounds:
        baseline = Sample.from_rounds((1.0,) * len(reference_pair.baseline.rounds))
    else:
        baseline = Sample.from_counts(reference_pair.baseline.size, reference_pair.baseline.size)

    def is_nonsignificant(pass_count: int) -> bool:
        candidate = Sample.from_rounds((1.0,) * pass_count + (0.0,) * (run_count - pass_count))
        pair = replace(reference_pair, baseline=baseline, candidate=candidate)
        return test.compute_added_task_p_value(metric, pair) > alpha + FLOAT_TOLERANCE

    min_nonsignificant_count = bisect_left(range(run_count), True, key=is_nonsignificant)
    return min_nonsignificant_count - 1 if min_nonsignificant_count else None
