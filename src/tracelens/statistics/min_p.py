"""Westfall and Young's single-step minP adjustment, which tests several statistics at one significance level."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from tracelens.statistics.descriptive import FLOAT_TOLERANCE
from tracelens.statistics.student_t import FloatArray


class MinPAdjustment:
    """The null distribution of the minimum p-value of `statistics`, with p-values held as ranks.

    Index 0 of each statistic is its observed value, and the others are the same permutations in all of them.
    Each comes with a weight that divides its p-values, and so multiplies its share of the significance level.
    The permutations in `is_rejected_by_screening` rank before all others.
    """

    def __init__(
        self, statistics: Iterable[tuple[FloatArray, float]], is_rejected_by_screening: NDArray[np.bool_]
    ) -> None:
        # Duplicate metrics share their arrays, and count once.
        entries = {id(statistic): (statistic, weight) for statistic, weight in statistics}
        self._nulls = {key: (np.sort(statistic[1:]), weight) for key, (statistic, weight) in entries.items()}
        ranks = np.array([self._compute_ranks(statistic, statistic) for statistic, _ in entries.values()])
        self._min_ranks = np.where(is_rejected_by_screening, 0, ranks.min(axis=0)[1:])
        # Several permutations can each rank first in one statistic. Fisher's combination of all ranks breaks the tie.
        log_rank_sums = np.log(ranks).sum(axis=0)
        self._is_jointly_as_extreme = log_rank_sums[1:] <= log_rank_sums[0] + FLOAT_TOLERANCE
        self._p_values_by_rank: dict[float, float] = {}

    def compute_p_value(self, statistic: FloatArray, observed_value: float) -> float:
        """Return the adjusted p-value of `observed_value`. `statistic` must be one of the constructor's arrays."""
        rank = float(self._compute_ranks(statistic, np.float64(observed_value)))
        if rank not in self._p_values_by_rank:
            is_as_extreme = (self._min_ranks < rank) | ((self._min_ranks == rank) & self._is_jointly_as_extreme)
            self._p_values_by_rank[rank] = max(int(np.count_nonzero(is_as_extreme)), rank) / len(self._min_ranks)
        return self._p_values_by_rank[rank]

    def _compute_ranks(self, statistic: FloatArray, values: FloatArray | np.float64) -> FloatArray:
        """Return the number of permutations of `statistic` that are at least as extreme as each of `values`.

        It is divided by the weight, but is at least 1: a weight must not displace another statistic's best result.
        """
        sorted_null, weight = self._nulls[id(statistic)]
        smaller_counts = sorted_null.searchsorted(values - FLOAT_TOLERANCE * (1 + np.abs(values)))
        return np.asarray(np.maximum((len(sorted_null) - smaller_counts) / weight, 1.0))
