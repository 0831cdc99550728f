"""One-sided exact tests of one task, for p-values far below those that a sample of permutations can resolve."""

from functools import lru_cache
from math import comb

from tracelens.statistics.descriptive import FLOAT_TOLERANCE
from tracelens.statistics.samples import SamplePair


def count_successes(pair: SamplePair) -> tuple[int, list[bool]] | None:
    """Return the baseline's number of successes, and whether each gradable trial of the candidate is one.

    For a rate, a success is a pass. For other scores, it is a value of at least the baseline's minimum, which turns
    Fisher's test into the precedence test. Return None for summary statistics of such scores, which have no minimum.
    """
    baseline = pair.baseline
    if pair.is_rate:
        baseline_count, min_success = round(baseline.mean * baseline.size), 1.0
    elif baseline.rounds:
        baseline_count, min_success = baseline.size, min(value for value in baseline.rounds if value is not None)
    else:
        return None
    values = pair.candidate.rounds or ()
    return baseline_count, [value >= min_success - FLOAT_TOLERANCE for value in values if value is not None]


@lru_cache(maxsize=1024)
def compute_fisher_p_value(baseline_count: int, baseline_size: int, candidate_count: int, candidate_size: int) -> float:
    """Return the probability of at most `candidate_count` successes in the candidate, given the total of both."""
    success_count = baseline_count + candidate_count
    failure_count = baseline_size + candidate_size - success_count
    counts = range(max(candidate_size - failure_count, 0), candidate_count + 1)
    tail_count = sum(comb(success_count, count) * comb(failure_count, candidate_size - count) for count in counts)
    return tail_count / comb(baseline_size + candidate_size, candidate_size)
