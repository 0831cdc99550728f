"""Schedules choose the next trial of a run. The adaptive one is in `gate.adaptive_sampling`."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from tracelens.core.trial import TrialKey


class Schedule(Protocol):
    def get_next_trial(self) -> TrialKey | None:
        """Return a trial to start now. The run ends when this returns None and no trial is running."""

    def mark_finished(self, trial_key: TrialKey, /) -> None:
        """Called after the sink has received the trial. A resumed run first calls it for each checkpointed trial."""


class FixedSchedule:
    """Runs `trial_keys` in order, except those that have already finished."""

    def __init__(self, trial_keys: Iterable[TrialKey]) -> None:
        self._pending_keys = iter(trial_keys)
        self._finished_keys: set[TrialKey] = set()

    def get_next_trial(self) -> TrialKey | None:
        for trial_key in self._pending_keys:
            if trial_key not in self._finished_keys:
                return trial_key
        return None

    def mark_finished(self, trial_key: TrialKey) -> None:
        self._finished_keys.add(trial_key)


class RoundRobinSchedule(FixedSchedule):
    """Runs every task once per round, so that a transient provider failure affects one round instead of one task."""

    def __init__(self, task_ids: Sequence[str], num_runs: int) -> None:
        super().__init__((task_id, run_index) for run_index in range(num_runs) for task_id in task_ids)
