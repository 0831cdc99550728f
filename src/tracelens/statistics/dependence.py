"""Dependence between tasks: those with a common cause of failure, such as a slow provider, fail in the same rounds.

Block permutation preserves that dependence, and is the default when there are enough rounds. Other tasks are permuted
independently, unless their rounds show dependence. Summary statistics have no rounds to permute, so they then get
imputed rounds with the maximum positive dependence.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from math import comb, sqrt
from statistics import NormalDist

import numpy as np

from tracelens.statistics.samples import Sample, SamplePair

# With fewer distinct permutations, even a large regression could hardly reach a p-value of 0.05.
_MIN_BLOCK_PERMUTATIONS = 50
# The false positive rate of the dependence test. A false positive only costs power.
_DEPENDENCE_ALPHA = 0.05
_MAX_ROUND_COUNT = 200


def detect_task_dependence(pairs_per_metric: Collection[Sequence[SamplePair]]) -> bool:
    """Return whether any metric shows dependence, with a Bonferroni correction.

    All metrics come from the same trials, so a common cause that shows in one affects the others too.
    """
    return any(_has_dependence(pairs, _DEPENDENCE_ALPHA / len(pairs_per_metric)) for pairs in pairs_per_metric)


def impute_comonotonic_rounds(pairs: Sequence[SamplePair]) -> list[SamplePair]:
    """Give ascending rounds to each baseline that has only summary statistics.

    That is conservative for a sum over tasks, but not for a maximum.
    """
    return [replace(pair, baseline=_impute_baseline_rounds(pair)) for pair in pairs]


def assign_block_permutation(pairs: Sequence[SamplePair], is_dependent: bool = False) -> list[SamplePair]:
    """Set `uses_block_permutation` on the `pairs` that have rounds, if `is_dependent` or there are enough rounds."""
    if not is_dependent and not _uses_blocks_by_default(pairs):
        return list(pairs)
    # One permutation must apply to all pairs, so missing rounds count as excluded trials.
    baseline_count = max(len(pair.baseline.rounds or ()) for pair in pairs)
    candidate_count = max(len(pair.candidate.rounds or ()) for pair in pairs)

    def convert_pair(pair: SamplePair) -> SamplePair:
        baseline = _pad_rounds(pair.baseline, baseline_count)
        candidate = _pad_rounds(pair.candidate, candidate_count)
        return SamplePair(baseline, candidate, pair.threshold, uses_block_permutation=True)

    return [convert_pair(pair) if pair.has_rounds else pair for pair in pairs]


def has_enough_permutations(pairs: Sequence[SamplePair]) -> bool:
    """Return whether most of `pairs` have sample sizes that allow enough distinct permutations."""
    size_counts = Counter((pair.baseline.size, pair.candidate.size) for pair in pairs)
    sufficient_count = sum(
        count for sizes, count in size_counts.items() if comb(sum(sizes), sizes[1]) >= _MIN_BLOCK_PERMUTATIONS
    )
    return 2 * sufficient_count > len(pairs)


def has_few_rounds(pairs: Sequence[SamplePair]) -> bool:
    """Return whether most of `pairs` have several rounds on each side, but too few for block permutation."""
    replicated_count = sum(pair.has_rounds and min(pair.baseline.size, pair.candidate.size) > 1 for pair in pairs)
    return 2 * replicated_count > len(pairs) and not has_enough_permutations(pairs)


def _uses_blocks_by_default(pairs: Sequence[SamplePair]) -> bool:
    return has_enough_permutations([pair for pair in pairs if pair.has_rounds])


def _pad_rounds(sample: Sample, round_count: int) -> Sample:
    rounds = sample.rounds or ()
    if len(rounds) == round_count:
        return sample
    return replace(sample, rounds=rounds + (None,) * (round_count - len(rounds)))


def _has_dependence(pairs: Sequence[SamplePair], alpha: float) -> bool:
    """Test the `pairs` that have a non-constant baseline and would otherwise be permuted independently."""
    if not any(pair.baseline.variance for pair in pairs):
        return False
    tested_pairs = [pair for pair in pairs if pair.baseline.variance or pair.baseline.rounds]
    if _uses_blocks_by_default(pairs):
        tested_pairs = [pair for pair in tested_pairs if not pair.baseline.rounds]
    dispersion_ratio, degrees_of_freedom = estimate_dispersion(tested_pairs)
    if not degrees_of_freedom:
        return False
    # The Wilson-Hilferty approximation of the chi-squared quantile, divided by the degrees of freedom.
    variance = 2 / (9 * degrees_of_freedom)
    return dispersion_ratio > (1 - variance + NormalDist().inv_cdf(1 - alpha) * sqrt(variance)) ** 3


def estimate_dispersion(pairs: Sequence[SamplePair]) -> tuple[float, int]:
    """Return the variance of the rounds' totals as a multiple of that of independent tasks, and its degrees of freedom.

    Each side is centered on its own means, so a regression does not count.
    """
    round_sum_of_squares = 0.0
    task_sum_of_squares = 0.0
    degrees_of_freedom = 0
    for samples in ([pair.candidate for pair in pairs], [pair.baseline for pair in pairs]):
        if len(samples) < 2:
            continue
        rounds_per_task = [sample.rounds or () for sample in samples]
        modal_round_count = Counter(map(len, rounds_per_task)).most_common(1)[0][0]
        if modal_round_count < 2:
            continue
        degrees_of_freedom += modal_round_count - 1
        varying = [sample for sample in samples if sample.variance and len(sample.rounds or ()) == modal_round_count]
        if varying:
            residuals = np.array([sample.rounds for sample in varying], dtype=float)
            residuals -= np.array([[sample.mean] for sample in varying])
            residuals[np.isnan(residuals)] = 0
            round_sum_of_squares += float((residuals.sum(axis=0) ** 2).sum())
            task_sum_of_squares += float((residuals**2).sum())
    return round_sum_of_squares / task_sum_of_squares if task_sum_of_squares else 0.0, degrees_of_freedom


def _impute_baseline_rounds(pair: SamplePair) -> Sample:
    """Return a sample of ascending values with the baseline's mean, variance and size."""
    baseline = pair.baseline
    if baseline.rounds or baseline.size > _MAX_ROUND_COUNT:
        return baseline
    if pair.is_rate:
        pass_count = round(baseline.mean * baseline.size)
        return Sample.from_rounds((0.0,) * (baseline.size - pass_count) + (1.0,) * pass_count)
    centered_ranks = np.arange(baseline.size) - (baseline.size - 1) / 2
    scale = sqrt(baseline.variance * (baseline.size - 1) / ((centered_ranks**2).sum() or 1))
    return Sample.from_rounds(tuple((baseline.mean + scale * centered_ranks).tolist()))
