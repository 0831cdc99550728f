"""Unbiased estimators of pass@k, the probability that any of k trials passes, and pass^k, that all of them do."""

from collections.abc import Mapping, Sequence
from math import comb

from tracelens.statistics.descriptive import compute_non_null_mean

PassResults = Sequence[bool | None]
"""Whether each trial passed, or None for an excluded trial."""


def pass_at_k(n: int, c: int, k: int) -> float | None:
    """Return pass@k from `c` passes in `n` trials, or None if `n` is less than `k`."""
    _validate_counts(n, c, k)
    all_fail_probability = compute_all_pass_probability(n, n - c, k)
    return None if all_fail_probability is None else 1 - all_fail_probability


def pass_to_k(results: PassResults, k: int) -> float | None:
    """Return pass^k, or None if `results` has fewer than `k` values that are not None."""
    return compute_all_pass_probability(*_count_trials_and_passes(results), k)


def compute_all_pass_probability(n: int, c: int, k: int) -> float | None:
    """Return pass^k from `c` passes in `n` trials, or None if `n` is less than `k`."""
    _validate_counts(n, c, k)
    return None if n < k else comb(c, k) / comb(n, k)


def pass_at_k_estimator(results_per_task: Mapping[str, PassResults], k: int) -> float | None:
    """Return the mean pass@k of the tasks that have at least `k` trials, or None if there are none."""
    return compute_non_null_mean(
        pass_at_k(*_count_trials_and_passes(results), k) for results in results_per_task.values()
    )


def pass_to_k_estimator(results_per_task: Mapping[str, PassResults], k: int) -> float | None:
    """Return the mean pass^k of the tasks that have at least `k` trials, or None if there are none."""
    return compute_non_null_mean(pass_to_k(results, k) for results in results_per_task.values())


class PassAtKAnalyzer:
    def __init__(self, k_values: Sequence[int] | None = None) -> None:
        self.k_values = k_values or (1, 5, 10)

    def analyze(self, results_per_task: Mapping[str, PassResults]) -> dict[str, float | None]:
        return {f"pass@{k}": pass_at_k_estimator(results_per_task, k) for k in self.k_values}


class ConsistencyAnalyzer:
    def __init__(self, k_values: Sequence[int] | None = None) -> None:
        self.k_values = k_values or (2, 3, 5)

    def analyze(self, results_per_task: Mapping[str, PassResults]) -> dict[str, float | None]:
        return {f"pass^{k}": pass_to_k_estimator(results_per_task, k) for k in self.k_values}


def _validate_counts(n: int, c: int, k: int) -> None:
    if k < 1 or not 0 <= c <= n:
        raise ValueError(f"`k` must be at least 1, and `c` from 0 to `n`; got n={n}, c={c}, k={k}.")


def _count_trials_and_passes(results: PassResults) -> tuple[int, int]:
    non_null_results = [bool(result) for result in results if result is not None]
    return len(non_null_results), sum(non_null_results)
