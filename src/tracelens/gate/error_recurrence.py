"""Decides whether an adaptive run may disregard its infrastructure errors when it stops for futility.

Errors that concentrate on particular tasks can hide a regression, and the gate's test for that needs all rounds. Such
errors recur in a task that already had one. So errors count as failures until the repeats of those tasks show that
they recur no more often than they occur.
"""

from math import log

from tracelens.core.run_metrics import TaskMetrics

# The alternative hypothesis: in a task that had an error, this fraction of the remaining trials have one too.
_EXCESS_RECURRENCE_RATE = 0.3
# By Ville's inequality, the likelihood ratio of a true alternative falls to this with at most this probability.
_INDEPENDENCE_BOUND = 0.01
# The errors of a task count as failures in any case if they are more than this fraction of its trials.
_MAX_TASK_ERROR_FRACTION = 2 / 3


class ErrorRecurrence:
    """A sequential probability ratio test. Errors that the agent may have caused always count as failures."""

    def __init__(self) -> None:
        self.is_independent = False
        """Whether the errors appear not to depend on the task."""
        self.counts_by_task: dict[str, tuple[int, int]] = {}
        """For each task with an error, the number of its trials after the first error, and of errors among those."""
        self._trial_counts: dict[str, int] = {}
        self._trial_count = 0
        self._repeat_count = 0
        self._recurrence_count = 0

    def update_task(self, task_id: str, task: TaskMetrics) -> None:
        self._trial_count += len(task.kinds) - self._trial_counts.get(task_id, 0)
        self._trial_counts[task_id] = len(task.kinds)
        if error_indexes := task.error_indexes - task.ambiguous_errors:
            first_error_index = min(error_indexes)
            repeat_count = sum(run_index > first_error_index for run_index in task.kinds)
            recurrence_count = len(error_indexes) - 1
            previous_repeat_count, previous_recurrence_count = self.counts_by_task.get(task_id, (0, 0))
            self.counts_by_task[task_id] = repeat_count, recurrence_count
            self._repeat_count += repeat_count - previous_repeat_count
            self._recurrence_count += recurrence_count - previous_recurrence_count
        if self._repeat_count:
            self.is_independent = self._compute_log_ratio() <= log(_INDEPENDENCE_BOUND)

    def build_worst_case(self, task: TaskMetrics) -> TaskMetrics:
        """Return `task` with the errors that could hide a regression as failures."""
        if self.is_independent and len(task.error_indexes) <= _MAX_TASK_ERROR_FRACTION * len(task.kinds):
            return task.treat_ambiguous_errors_as_failures()
        return task.treat_errors_as_failures()

    def _compute_log_ratio(self) -> float:
        # Laplace's estimate, from each task's trials up to its first error.
        error_rate = (len(self.counts_by_task) + 1) / (self._trial_count - self._repeat_count + 2)
        recurrence_rate = error_rate + (1 - error_rate) * _EXCESS_RECURRENCE_RATE
        error_free_count = self._repeat_count - self._recurrence_count
        error_term = self._recurrence_count * log(recurrence_rate / error_rate)
        return error_term + error_free_count * log(1 - _EXCESS_RECURRENCE_RATE)
