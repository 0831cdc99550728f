"""Finds outages that raised unclassified errors, from the order in which a run's trials started."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby
from math import comb, prod

from tracelens.core.run_metrics import RunMetrics, TaskMetrics
from tracelens.core.trial import GRADABLE, TrialKey, TrialKind


def find_outage_trials(run_metrics: RunMetrics, alpha: float) -> list[TrialKey]:
    """Return the trials of each burst of agent errors that is significant at `alpha`, after a Bonferroni correction.

    Under the null hypothesis, each task's errors fall on its trials at random. So neither a task that always raises
    nor an agent that raises on a fraction of its calls looks like an outage.
    """
    if not any(task.agent_errors for task in run_metrics.tasks.values()):
        return []
    bursts = _find_error_bursts(run_metrics)
    outages = [burst for burst in bursts if _compute_burst_probability(burst, run_metrics) * len(bursts) <= alpha]
    return [trial_key for outage in outages for trial_key in outage]


def exclude_trials(run_metrics: RunMetrics, trial_keys: Iterable[TrialKey]) -> RunMetrics:
    """Return a copy of `run_metrics` in which the trials of `trial_keys` are infrastructure errors."""
    tasks = {task_id: _copy_task(task) for task_id, task in run_metrics.tasks.items()}
    for task_id, run_index in trial_keys:
        task = tasks[task_id]
        task.kinds[run_index] = TrialKind.INFRA
        task.passes[run_index] = None
        task.scores[run_index] = None
    return replace(run_metrics, tasks=tasks)


def _copy_task(task: TaskMetrics) -> TaskMetrics:
    return replace(task, passes=list(task.passes), scores=list(task.scores), kinds=dict(task.kinds))


def _find_error_bursts(run_metrics: RunMetrics) -> list[list[TrialKey]]:
    """Return each maximal sequence of gradable trials that started consecutively, and ended in an agent error."""
    start_times = {
        (task_id, run_index): start_time
        for task_id, task in run_metrics.tasks.items()
        for run_index, start_time in task.start_times.items()
        if task.kinds.get(run_index) in GRADABLE
    }

    def is_agent_error(trial_key: TrialKey) -> bool:
        task_id, run_index = trial_key
        return run_index in run_metrics.tasks[task_id].agent_errors

    # A coarse clock gives equal start times, and trials start in rounds.
    trial_keys = sorted(start_times, key=lambda trial_key: (start_times[trial_key], trial_key[1]))
    return [list(burst) for is_error, burst in groupby(trial_keys, is_agent_error) if is_error]


def _compute_burst_probability(burst: Sequence[TrialKey], run_metrics: RunMetrics) -> float:
    """Return the hypergeometric probability that all trials of `burst` are errors, given each task's error count."""
    probabilities = []
    for task_id, burst_trial_count in Counter(task_id for task_id, _ in burst).items():
        task = run_metrics.tasks[task_id]
        error_count = len(task.agent_errors.intersection(task.kinds))
        probabilities.append(comb(error_count, burst_trial_count) / comb(task.gradable_count, burst_trial_count))
    return prod(probabilities)
