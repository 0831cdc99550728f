"""Selects the trials of an adaptive run that a run with a fixed number of rounds would also have."""

from dataclasses import replace

from tracelens.baselines.records import TaskBaseline
from tracelens.core.run_metrics import RunMetrics, TaskMetrics
from tracelens.gate.task_comparison import BaselinesByTask, uses_significance_test


def select_planned_rounds(run_metrics: RunMetrics, run_count: int) -> RunMetrics:
    """Return `run_metrics` without its confirmation trials, whose run indexes are `run_count` or more."""
    repeated_tasks = {
        task_id: task.select_first_rounds(run_count)
        for task_id, task in run_metrics.tasks.items()
        if len(task.passes) > run_count
    }
    return replace(run_metrics, tasks=run_metrics.tasks | repeated_tasks) if repeated_tasks else run_metrics


def select_final_rounds(run_metrics: RunMetrics, baselines: BaselinesByTask, run_count: int) -> RunMetrics | None:
    """Return the `run_count` rounds of the final analysis, or None if the run stopped without them."""
    is_budget_spent = sum(len(task.kinds) for task in run_metrics.tasks.values()) >= run_count * len(run_metrics.tasks)
    padded_tasks = {}
    for task_id, task in run_metrics.tasks.items():
        missing_count = run_count - task.contiguous_run_count
        if missing_count <= 0 or not uses_significance_test(baselines.get(task_id), task):
            continue
        if missing_count > 1 or not is_budget_spent or not is_last_trial_omittable(baselines[task_id], task):
            return None
        padded_tasks[task_id] = _append_missing_round(task.select_first_rounds(run_count - 1))
    return select_planned_rounds(replace(run_metrics, tasks=run_metrics.tasks | padded_tasks), run_count)


def is_last_trial_omittable(baseline: TaskBaseline, task: TaskMetrics) -> bool:
    """Return whether every trial so far, in `baseline` and in `task`, passed with a score of 1.

    Such a task is the same in every permutation, so omitting its last trial equals assuming the best result for it.
    That lets a run pay for confirmation trials and still have a final analysis.
    """
    for metric_name, rounds in task.metrics.items():
        metric = baseline.metrics.get(metric_name)
        if metric and (metric.baseline_value < 1 or not metric.higher_is_better or rounds.count(1) < len(task.kinds)):
            return False
    return not task.has_errors


def _append_missing_round(task: TaskMetrics) -> TaskMetrics:
    """Tasks share their permutations only if they have the same number of rounds."""
    values = {name: [*rounds, None] for name, rounds in task.values.items()}
    return replace(task, passes=[*task.passes, None], scores=[*task.scores, None], values=values)
