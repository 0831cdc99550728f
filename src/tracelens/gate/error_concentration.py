"""Tests whether infrastructure errors depend on the task. Import this module on use, because it imports NumPy.

An outage affects consecutive trials, so two outages often affect the same tasks by coincidence. The null distribution
therefore shifts each round's errors cyclically, in the order in which its trials started. That preserves every burst,
and removes any relation between a task and its errors in different rounds.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from math import sqrt

import numpy as np

from tracelens.core.run_metrics import TaskMetrics
from tracelens.statistics.descriptive import FLOAT_TOLERANCE

_PERMUTATION_COUNT = 999
_SEED = 0


@dataclass(frozen=True)
class _Round:
    task_indexes: np.ndarray
    """The task of each trial, in the order in which the trials started."""
    error_indexes: np.ndarray
    """The indexes in `task_indexes` of the trials with an error."""
    error_weights: np.ndarray


def compute_concentration_p_value(tasks: Sequence[TaskMetrics]) -> float:
    """Return the p-value of the weighted number of error pairs that share a task. Ambiguous errors do not count."""
    rounds = _build_rounds(tasks)
    min_statistic = _compute_statistic(rounds, [0] * len(rounds)) * (1 - FLOAT_TOLERANCE)
    round_sizes = [len(error_round.task_indexes) for error_round in rounds]
    permutations = np.random.default_rng(_SEED).integers(round_sizes, size=(_PERMUTATION_COUNT, len(rounds)))
    extreme_count = sum(_compute_statistic(rounds, shifts) >= min_statistic for shifts in permutations.tolist())
    return (extreme_count + 1) / (_PERMUTATION_COUNT + 1)


def _build_rounds(tasks: Sequence[TaskMetrics]) -> list[_Round]:
    """Return the rounds that have an error."""
    trials_by_round: dict[int, list[tuple[float, int, bool]]] = defaultdict(list)
    for task_index, task in enumerate(tasks):
        infra_errors = task.error_indexes - task.ambiguous_errors
        for run_index in task.kinds:
            start_time = task.start_times.get(run_index, 0.0)
            trials_by_round[run_index].append((start_time, task_index, run_index in infra_errors))

    rounds = []
    for _, trials in sorted(trials_by_round.items()):
        _, task_indexes, error_flags = zip(*sorted(trials), strict=True)
        if any(error_flags):
            rounds.append(_Round(np.array(task_indexes), np.flatnonzero(error_flags), _compute_weights(error_flags)))
    return rounds


def _compute_weights(error_flags: Sequence[bool]) -> np.ndarray:
    """Return the weight of each error, which is lower in a long burst, so that an outage cannot mask other errors."""
    weights = []
    for is_error, burst in groupby(error_flags):
        if is_error:
            burst_length = len(list(burst))
            weights += [1 / sqrt(burst_length)] * burst_length
    return np.array(weights)


def _compute_statistic(rounds: Sequence[_Round], shifts: Sequence[int]) -> float:
    """Return the sum of the squared error weight of each task, with each round shifted by its entry in `shifts`."""
    task_indexes = [
        error_round.task_indexes.take(error_round.error_indexes + shift, mode="wrap")
        for error_round, shift in zip(rounds, shifts, strict=True)
    ]
    weights = [error_round.error_weights for error_round in rounds]
    task_weights = np.bincount(np.concatenate(task_indexes), np.concatenate(weights))
    return float(np.square(task_weights).sum())
