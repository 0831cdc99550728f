"""Two tests for obvious regressions that the permutation test cannot confirm, because its most extreme results tie.

They use the reserve of `gate/alpha_spending.py`. One needs summary statistics and the other rounds, so at most one
of them applies to a suite.
"""

from collections.abc import Sequence
from itertools import zip_longest
from math import comb, sqrt

import numpy as np

from tracelens.statistics.descriptive import compute_non_null_mean
from tracelens.statistics.null_distribution import (
    T_TEST,
    compute_max_effect_size,
    get_degrees_of_freedom,
    select_method,
)
from tracelens.statistics.samples import SamplePair, meets_threshold
from tracelens.statistics.student_t import compute_upper_tail_probability

_MIN_PERMUTATIONS_FOR_SEPARATION = 250
# A round counts as failed if at least this fraction of its trials fail.
_FAILED_ROUND_FRACTION = 0.5
_MAX_ROUND_COUNT = 200


def can_test_separation(pair: SamplePair) -> bool:
    if select_method(pair) != T_TEST or not pair.baseline.variance or not pair.candidate.rounds:
        return False
    return comb(pair.total_size, pair.candidate.size) >= _MIN_PERMUTATIONS_FOR_SEPARATION


def compute_separation_p_value(pair: SamplePair) -> float:
    """Return the t-test's p-value if the samples of `pair` are completely separated, and 1 otherwise.

    They are if every candidate value is below the minimum that the baseline's summary statistics allow. Permutations
    cannot distinguish that from the most extreme null outcome, which some task of a large suite will have.
    """
    if not can_test_separation(pair):
        return 1.0
    baseline_lower_bound = pair.baseline.mean - sqrt(pair.baseline.variance * pair.baseline.size)
    if not all(value is None or value < baseline_lower_bound for value in pair.candidate.rounds or ()):
        return 1.0
    correlation = pair.effect_size / compute_max_effect_size(pair)
    return compute_upper_tail_probability(correlation, get_degrees_of_freedom(pair))


def has_perfect_round(pairs: Sequence[SamplePair]) -> bool:
    """Return whether all `pairs` have rounds, and every value is 1 in some round. No permutation changes that."""
    if not all(pair.has_rounds for pair in pairs):
        return False
    for samples in ([pair.baseline for pair in pairs], [pair.candidate for pair in pairs]):
        rounds = zip_longest(*(sample.rounds or () for sample in samples))
        if any(1 in values and all(value in (1, None) for value in values) for values in rounds):
            return True
    return False


def compute_failed_rounds_p_value(pairs: Sequence[SamplePair], permutation_alpha: float) -> float:
    """Return the p-value of the candidate's failed rounds, for `pairs` whose baseline rounds are all perfect.

    Perfect rounds are interchangeable, so with few imperfect ones no permutation p-value reaches `permutation_alpha`,
    and that test spends nothing. The result is the probability that either test rejects, given that some round is
    perfect, maximized over the unknown rate of imperfect rounds as in Barnard's test.
    """
    candidate_rounds = zip_longest(*(pair.candidate.rounds or () for pair in pairs))
    pass_rates = [rate for rate in map(compute_non_null_mean, candidate_rounds) if rate is not None]
    failed_count = sum(meets_threshold(1 - rate, _FAILED_ROUND_FRACTION) for rate in pass_rates)
    candidate_count = len(pass_rates)
    round_count = candidate_count + min(pair.baseline.size for pair in pairs)
    if not failed_count or round_count > _MAX_ROUND_COUNT:
        return 1.0

    def compute_rejection_rate(imperfect_count: int) -> float:
        min_p_value = comb(candidate_count, imperfect_count) / comb(round_count, imperfect_count)
        if min_p_value <= permutation_alpha:
            return permutation_alpha
        return min_p_value if imperfect_count >= failed_count else 0.0

    counts = np.arange(round_count)
    rates = np.linspace(0, 1, 201)[1:-1, None]
    coefficients = np.array([float(comb(round_count, count)) for count in range(round_count)])
    probabilities = coefficients * rates**counts * (1 - rates) ** (round_count - counts)
    rejection_rates = np.array([compute_rejection_rate(count) for count in range(round_count)])
    return float((probabilities @ rejection_rates / probabilities.sum(axis=1)).max())
