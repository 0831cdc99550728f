"""The bookkeeping of an adaptive run: which trials have started, which can follow, and how much budget is left."""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from itertools import count

from tracelens.core.run_metrics import RunMetrics
from tracelens.core.trial import TrialKey

# A task stops being omittable at its first failure, so confirmation may rely on only this fraction of them.
_USABLE_OMITTABLE_FRACTION = 0.75


class TrialPlan:
    """The trials of `run_count` rounds. Their number is also the budget, which confirmation trials share.

    The first round is required, and so are all runs of the tasks that are not in `optional_task_ids`. The other trials
    are optional. Among those, the last trials of `omittable_task_ids` start last: the final analysis does not need
    them, so they can pay for confirmation trials.
    """

    def __init__(
        self,
        run_metrics: RunMetrics,
        run_count: int,
        optional_task_ids: Sequence[str],
        omittable_task_ids: Collection[str],
    ) -> None:
        self.remaining_budget = run_count * len(run_metrics.tasks)
        self._tasks = run_metrics.tasks
        self._run_count = run_count
        self._started_runs: dict[str, set[int]] = {task_id: set() for task_id in self._tasks}
        self._confirmation_trial_count = 0
        self._required_trials = deque(self._generate_required_trials(set(optional_task_ids)))
        self._optional_trials = self._generate_optional_trials(optional_task_ids)
        self._omittable_task_ids = dict.fromkeys(omittable_task_ids)
        """Those whose last trial has not started, as an ordered set."""
        self._deferred_task_ids: set[str] = set()
        """The `_omittable_task_ids` that the last round has skipped."""

    @property
    def spare_trial_count(self) -> int:
        """The number of further confirmation trials that leave enough budget for the final analysis."""
        return int(_USABLE_OMITTABLE_FRACTION * len(self._omittable_task_ids)) - self._confirmation_trial_count

    @property
    def has_confirmation_trials(self) -> bool:
        return self._confirmation_trial_count > 0

    def record_start(self, trial_key: TrialKey) -> None:
        if self._is_started(trial_key):
            return
        task_id, run_index = trial_key
        self._started_runs[task_id].add(run_index)
        self.remaining_budget -= 1
        self._confirmation_trial_count += run_index >= self._run_count
        if run_index == self._run_count - 1:
            self._omittable_task_ids.pop(task_id, None)

    def require_trial(self, trial_key: TrialKey) -> None:
        self._required_trials.append(trial_key)

    def revoke_omission(self, task_id: str) -> None:
        """Record that the final analysis needs the last trial of `task_id`."""
        self._omittable_task_ids.pop(task_id, None)
        if task_id in self._deferred_task_ids:
            self._deferred_task_ids.remove(task_id)
            self.require_trial((task_id, self._run_count - 1))

    def count_started_runs(self, task_id: str) -> int:
        return len(self._started_runs[task_id])

    def is_running(self, task_id: str) -> bool:
        return self.count_started_runs(task_id) > len(self._tasks[task_id].kinds)

    def get_next_run(self, task_id: str) -> TrialKey:
        return task_id, next(run_index for run_index in count() if run_index not in self._started_runs[task_id])

    def get_required_trial(self) -> TrialKey | None:
        while self._required_trials and self._is_started(self._required_trials[0]):
            self._required_trials.popleft()
        return self._required_trials[0] if self._required_trials else None

    def pop_optional_trial(self) -> TrialKey | None:
        """Return the next trial of the rounds that is not omittable."""
        return next((trial_key for trial_key in self._optional_trials if not self._is_started(trial_key)), None)

    def get_omittable_trial(self) -> TrialKey | None:
        task_id = next(reversed(self._omittable_task_ids), None)
        return None if task_id is None else (task_id, self._run_count - 1)

    def _is_started(self, trial_key: TrialKey) -> bool:
        task_id, run_index = trial_key
        return run_index in self._started_runs[task_id]

    def _generate_required_trials(self, optional_task_ids: Collection[str]) -> Iterator[TrialKey]:
        for run_index in range(self._run_count):
            for task_id in self._tasks:
                if run_index == 0 or task_id not in optional_task_ids:
                    yield task_id, run_index

    def _generate_optional_trials(self, task_ids: Sequence[str]) -> Iterator[TrialKey]:
        for run_index in range(1, self._run_count):
            for task_id in task_ids:
                if run_index == self._run_count - 1 and task_id in self._omittable_task_ids:
                    self._deferred_task_ids.add(task_id)
                else:
                    yield task_id, run_index


class ControlTrials:
    """Tracks whether the agent has worked since each task's last trial, so that no outage contains two repeats.

    A task's control trial is any trial that starts after the task's last one finished. Events are ordered by the number
    of trials that have started. A trial from a checkpoint is never a control trial.
    """

    def __init__(self) -> None:
        self._start_count = 0
        self._start_index_by_running_trial: dict[TrialKey, int] = {}
        self._last_passed_start_index = -1
        self._start_count_at_finish: dict[str, int] = {}

    @property
    def running_count(self) -> int:
        return len(self._start_index_by_running_trial)

    def list_running_task_ids(self) -> list[str]:
        return [task_id for task_id, _ in self._start_index_by_running_trial]

    def record_start(self, trial_key: TrialKey) -> None:
        self._start_index_by_running_trial[trial_key] = self._start_count
        self._start_count += 1

    def record_finish(self, trial_key: TrialKey, has_passed: bool) -> None:
        task_id, _ = trial_key
        start_index = self._start_index_by_running_trial.pop(trial_key, -1)
        if has_passed:
            self._last_passed_start_index = max(self._last_passed_start_index, start_index)
        self._start_count_at_finish[task_id] = self._start_count

    def has_passed_since(self, task_id: str) -> bool:
        """Return whether a control trial of `task_id` has passed."""
        return self._last_passed_start_index >= self._start_count_at_finish[task_id]

    def is_running_since(self, task_id: str) -> bool:
        """Return whether a control trial of `task_id` is running."""
        newest_start_index = next(reversed(self._start_index_by_running_trial.values()), -1)
        return newest_start_index >= self._start_count_at_finish[task_id]
