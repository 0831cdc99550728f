"""The null distribution of each sample pair's effect size, under permutations of baseline and candidate trials."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations, groupby
from math import comb, exp, lgamma, sqrt

import numpy as np
from numpy.typing import NDArray

from tracelens.statistics.samples import Observations, SamplePair
from tracelens.statistics.student_t import FloatArray, compute_correlation_quantiles

# Divisible by the number of distinct permutations of most small designs, which makes their p-values exact.
DEFAULT_PERMUTATION_COUNT = 2520
_MAX_PERMUTATION_COUNT = 2 * DEFAULT_PERMUTATION_COUNT
MIN_P_VALUE = 1 / _MAX_PERMUTATION_COUNT
# With this many non-constant pairs, the adjustment for them limits power long before the permutations do.
_LARGE_SUITE_PAIR_COUNT = 8000
_LARGE_SUITE_PERMUTATION_COUNT = 840
_PAIR_BATCH_SIZE = 64
_MAX_INSERTION_SORT_ROWS = 12

# The test methods, as results files name them.
BLOCK_PERMUTATION = "round_permutation"
TASK_PERMUTATION = "task_permutation"
FISHER_EXACT = "fisher_exact"
T_TEST = "t_test"


@dataclass(frozen=True)
class NullSamples:
    """A batch of sample pairs, one per row. Column 0 is the observed value, and the others are permutations."""

    pair_indexes: list[int]
    method: str
    effect_sizes: FloatArray
    standardized_effects: FloatArray
    """The effect sizes as point-biserial correlations between score and group, from -1 to 1."""
    variances: list[float]
    """The null variance of each pair's effect size."""


class PermutationSampler:
    """Draws seeded permutations, so that the same trials always give the same verdict."""

    def __init__(self, pairs: Sequence[SamplePair]) -> None:
        self.permutation_count = _choose_permutation_count(pairs)
        if len(pairs) > _LARGE_SUITE_PAIR_COUNT and sum(pair.has_variation for pair in pairs) > _LARGE_SUITE_PAIR_COUNT:
            self.permutation_count = min(self.permutation_count, _LARGE_SUITE_PERMUTATION_COUNT)

    def draw_null_samples(self, pairs: Sequence[SamplePair], seed: int = 0) -> Iterator[NullSamples]:
        """Yield the null samples of the non-constant `pairs`. Calls that differ in `seed` are independent."""
        rng = np.random.default_rng(seed)
        for group in _group_by_design(pairs):
            for start in range(0, len(group), _PAIR_BATCH_SIZE):
                indexes = group[start : start + _PAIR_BATCH_SIZE]
                yield self._draw_batch(indexes, [pairs[index] for index in indexes], rng)

    def _draw_batch(self, indexes: list[int], pairs: list[SamplePair], rng: np.random.Generator) -> NullSamples:
        method = select_method(pairs[0])
        permutation_count = self.permutation_count
        variances = [pair.effect_variance for pair in pairs]
        max_effects = np.sqrt(
            [[variance * (pair.total_size - 1)] for variance, pair in zip(variances, pairs, strict=True)]
        )
        if method == T_TEST:
            null_effects = max_effects * np.array([_compute_t_test_null(pair, permutation_count) for pair in pairs])
        elif method == FISHER_EXACT:
            null_effects = np.array([_compute_fisher_null(pair, permutation_count) for pair in pairs])
        else:
            null_effects = _compute_permutation_null(pairs, permutation_count)
        if method != BLOCK_PERMUTATION:
            # Shuffling each row separately makes the tasks independent.
            rng.permuted(null_effects, axis=1, out=null_effects)
        observed_effects = [[pair.effect_size] for pair in pairs]
        effect_sizes = np.hstack([observed_effects, null_effects])
        standardized_effects = effect_sizes * (1 / max_effects)
        if method == T_TEST:
            limits = np.array([[_compute_correlation_limit(pair, permutation_count)] for pair in pairs])
            np.clip(standardized_effects, -limits, limits, out=standardized_effects)
        return NullSamples(indexes, method, effect_sizes, standardized_effects, variances)


def select_method(pair: SamplePair) -> str:
    if pair.uses_block_permutation:
        return BLOCK_PERMUTATION
    if pair.is_rate:
        return FISHER_EXACT
    return TASK_PERMUTATION if pair.has_rounds else T_TEST


def _choose_permutation_count(pairs: Sequence[SamplePair]) -> int:
    """Return the number of distinct permutations if all `pairs` share one small block design, or else the default."""
    if not all(pair.uses_block_permutation for pair in pairs):
        return DEFAULT_PERMUTATION_COUNT
    designs = {_count_rounds(pair) for pair in pairs}
    if len(designs) != 1:
        return DEFAULT_PERMUTATION_COUNT
    baseline_count, candidate_count = designs.pop()
    distinct_count = comb(baseline_count + candidate_count, candidate_count)
    return distinct_count if distinct_count <= _MAX_PERMUTATION_COUNT else DEFAULT_PERMUTATION_COUNT


def _group_by_design(pairs: Sequence[SamplePair]) -> list[list[int]]:
    """Return the indexes of the non-constant `pairs`, in groups that can be computed as one matrix."""
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for index, pair in enumerate(pairs):
        if not pair.has_variation:
            continue
        method = select_method(pair)
        if method in (BLOCK_PERMUTATION, TASK_PERMUTATION):
            groups[method, _count_rounds(pair)].append(index)
        else:
            groups[method].append(index)
    # Pairs with the same excluded rounds share their contrasts, so they must be adjacent.
    return [sorted(group, key=lambda index: _find_excluded_rounds(pairs[index])) for group in groups.values()]


def _count_rounds(pair: SamplePair) -> tuple[int, int]:
    return len(pair.baseline.rounds or ()), len(pair.candidate.rounds or ())


def _concatenate_rounds(pair: SamplePair) -> Observations:
    return (pair.candidate.rounds or ()) + (pair.baseline.rounds or ())


def _find_excluded_rounds(pair: SamplePair) -> tuple[int, ...]:
    rounds = _concatenate_rounds(pair)
    if len(rounds) == pair.total_size:
        return ()
    return tuple([index for index, value in enumerate(rounds) if value is None])


def compute_max_effect_size(pair: SamplePair) -> float:
    """Return the effect size at which the group would explain all of the variance."""
    return sqrt(pair.effect_variance * (pair.total_size - 1))


def _compute_permutation_null(pairs: list[SamplePair], permutation_count: int) -> FloatArray:
    """Apply each permutation of the rounds to all `pairs`, which preserves the dependence between tasks."""
    values = np.nan_to_num(np.array([_concatenate_rounds(pair) for pair in pairs], dtype=float))
    baseline_count, candidate_count = _count_rounds(pairs[0])
    null_effects = np.empty((len(pairs), permutation_count))
    start = 0
    for excluded_rounds, group in groupby(pairs, _find_excluded_rounds):
        rows = slice(start, start + len(list(group)))
        is_candidate = _assign_rounds(baseline_count, candidate_count, excluded_rounds, permutation_count)
        np.matmul(values[rows], is_candidate, out=null_effects[rows])
        start = rows.stop
    # Each row has the candidate's sums so far, and the effect size is linear in them.
    null_effects *= np.array([[-pair.variance_factor] for pair in pairs])
    null_effects += values.sum(axis=1, keepdims=True) / np.array([[pair.baseline.size] for pair in pairs])
    return null_effects


@lru_cache(maxsize=16)
def _assign_rounds(
    baseline_count: int, candidate_count: int, excluded_rounds: tuple[int, ...], permutation_count: int
) -> FloatArray:
    """Return 1 for each round (row) that a permutation (column) assigns to the candidate, and 0 for the others.

    With excluded trials, the candidate gets as many included rounds as it has, in the order of the permutation.
    """
    positions = _generate_positions(baseline_count, candidate_count, permutation_count)
    last_positions = np.full(permutation_count, candidate_count - 1, dtype=positions.dtype)
    last_positions -= sum(index < candidate_count for index in excluded_rounds)
    for excluded_positions in _sort_columns(positions[list(excluded_rounds)]):
        last_positions += excluded_positions <= last_positions
    is_candidate: FloatArray = (positions <= last_positions).astype(float)
    return is_candidate


def _sort_columns(matrix: NDArray[np.int32]) -> list[NDArray[np.int32]]:
    """Return the rows of `matrix` with each column sorted. For a few rows, this is far faster than `np.sort`."""
    if len(matrix) > _MAX_INSERTION_SORT_ROWS:
        return list(np.sort(matrix, axis=0))
    rows = list(matrix)
    for end in range(1, len(rows)):
        for index in range(end, 0, -1):
            upper, lower = rows[index - 1], rows[index]
            rows[index - 1], rows[index] = np.minimum(upper, lower), np.maximum(upper, lower)
    return rows


@lru_cache(maxsize=16)
def _generate_positions(baseline_count: int, candidate_count: int, permutation_count: int) -> NDArray[np.int32]:
    """Return the position of each round (row) in each permutation (column). The candidate gets the first positions.

    The assignments are exhaustive if there are at most `permutation_count`, and a random sample otherwise.
    """
    round_count = baseline_count + candidate_count
    sort_keys = np.random.default_rng([baseline_count, candidate_count]).random((permutation_count, round_count))
    if comb(round_count, candidate_count) <= permutation_count:
        assignments = np.array(list(combinations(range(round_count), candidate_count)))
        candidate_rounds = np.resize(assignments, (permutation_count, candidate_count))
        sort_keys[np.arange(permutation_count)[:, None], candidate_rounds] -= 1
    else:
        sort_keys[0, :candidate_count] -= 1  # a sampled test is exact only if it includes the observed assignment
    return np.ascontiguousarray(sort_keys.argsort(axis=1).argsort(axis=1).T, dtype=np.int32)


def _compute_fisher_null(pair: SamplePair, permutation_count: int) -> FloatArray:
    baseline, candidate = pair.baseline, pair.candidate
    pass_count = round(baseline.mean * baseline.size + candidate.mean * candidate.size)
    return _compute_hypergeometric_effects(baseline.size, candidate.size, pass_count, permutation_count)


@lru_cache(maxsize=256)
def _compute_hypergeometric_effects(
    baseline_size: int, candidate_size: int, pass_count: int, permutation_count: int
) -> FloatArray:
    """Return the effect size of each split of `pass_count` passes, repeated in proportion to its probability."""
    support = np.arange(max(pass_count - baseline_size, 0), min(pass_count, candidate_size) + 1)
    log_weights = np.array(
        [
            _compute_log_binomial(candidate_size, count) + _compute_log_binomial(baseline_size, pass_count - count)
            for count in support.tolist()
        ]
    )
    cumulative_weights = np.cumsum(np.exp(log_weights - log_weights.max()))
    probabilities = (np.arange(permutation_count) + 0.5) / permutation_count
    candidate_passes = support[np.searchsorted(cumulative_weights / cumulative_weights[-1], probabilities)]
    return (pass_count - candidate_passes) / baseline_size - candidate_passes / candidate_size


def _compute_log_binomial(n: int, k: int) -> float:
    return lgamma(n + 1) - lgamma(k + 1) - lgamma(n - k + 1)


def _compute_t_test_null(pair: SamplePair, permutation_count: int) -> FloatArray:
    """Return the null correlations of Student's t-test, which applies to summary statistics of scores.

    Scores are rarely normal, so the tails are widened: no p-value may be smaller than the probability of the most
    extreme permutation of real trials.
    """
    correlations = compute_correlation_quantiles(get_degrees_of_freedom(pair), permutation_count).copy()
    if extreme_count := _count_extreme_permutations(pair, permutation_count):
        correlations[:extreme_count] = -1
        correlations[-extreme_count:] = 1
    return correlations


def _compute_correlation_limit(pair: SamplePair, permutation_count: int) -> float:
    """Return the correlation whose p-value equals the probability of the most extreme permutation."""
    correlations = compute_correlation_quantiles(get_degrees_of_freedom(pair), permutation_count)
    return float(correlations[-max(_count_extreme_permutations(pair, permutation_count), 1)])


def _count_extreme_permutations(pair: SamplePair, permutation_count: int) -> int:
    """Return how many of `permutation_count` random permutations are expected to be the most extreme one."""
    return round(permutation_count * exp(-_compute_log_binomial(pair.total_size, pair.candidate.size)))


def get_degrees_of_freedom(pair: SamplePair) -> int:
    return max(pair.total_size - 2, 1)
