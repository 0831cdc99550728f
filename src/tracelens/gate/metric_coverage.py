"""Finds the tasks for which a metric cannot be compared, because one side or both have no value."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import zip_longest
from math import sqrt
from typing import Any

from tracelens.baselines.records import TaskBaseline
from tracelens.core.metrics import COST, PASS_RATE, TOKENS
from tracelens.core.run_metrics import RoundValues, TaskMetrics
from tracelens.gate.reasons import MetricGap
from tracelens.gate.task_comparison import BaselinesByTask

# An agent may lack a value in some trials by chance, as when it answers without a model call. The run's fraction of
# such trials must then exceed the baseline's by this many standard errors.
_MISSING_VALUES_Z_SCORE = 3
_MIN_CHANCE_PROBABILITY = 0.001


@dataclass(frozen=True)
class CoverageGap:
    metric_name: str
    kind: MetricGap
    task_ids: list[str]

    @property
    def is_missing_from_run(self) -> bool:
        return self.kind is MetricGap.RUN

    @property
    def is_one_sided(self) -> bool:
        return self.kind in (MetricGap.RUN, MetricGap.BASELINE, MetricGap.BASELINE_TRIALS)

    @property
    def values(self) -> dict[str, Any]:
        return {"metric_name": self.metric_name, "gap": self.kind, "task_ids": self.task_ids}


@dataclass
class _TrialCounts:
    total: int = 0
    missing: int = 0


def find_coverage_gap(
    metric_name: str, tasks: Mapping[str, TaskMetrics], baselines: BaselinesByTask
) -> CoverageGap | None:
    """Return the most serious gap in the values of `metric_name`, or None if it has none."""
    stored_tasks = {task_id: task for task_id, task in tasks.items() if _has_values(baselines[task_id], metric_name)}
    if task_ids := _find_missing_run_values(metric_name, stored_tasks, baselines):
        return CoverageGap(metric_name, MetricGap.RUN, task_ids)

    unstored_tasks = {task_id: task for task_id, task in tasks.items() if task_id not in stored_tasks}
    baseline_counts = _count_baseline_trials(metric_name, [baselines[task_id] for task_id in stored_tasks])
    task_ids = [
        task_id
        for task_id, task in unstored_tasks.items()
        # An agent that raised in every baseline trial left no value to store.
        if metric_name in task.values
        and not (stored_tasks and _never_passed(baselines[task_id]))
        and not _may_lack_values_by_chance(metric_name, baselines[task_id], baseline_counts, len(tasks))
    ]
    if task_ids:
        return CoverageGap(metric_name, MetricGap.BASELINE, task_ids)
    if baseline_counts.missing and (task_ids := _find_more_frequent_values(metric_name, tasks, baselines)):
        return CoverageGap(metric_name, MetricGap.BASELINE_TRIALS, task_ids)

    if metric_name == COST and (task_ids := [key for key, task in unstored_tasks.items() if _is_unpriced(task)]):
        return CoverageGap(metric_name, MetricGap.PRICE, task_ids)
    return None if stored_tasks else CoverageGap(metric_name, MetricGap.BOTH, list(tasks))


def has_more_agent_errors(metric_name: str, tasks: Mapping[str, TaskMetrics], baselines: BaselinesByTask) -> bool:
    """Return whether the agent raised in significantly more trials than those in which `baselines` lack a value."""
    counts, baseline_counts = _TrialCounts(), _TrialCounts()
    for task_id, task in tasks.items():
        metrics = baselines[task_id].metrics
        if metric_name not in metrics:
            continue
        counts.total += task.gradable_count
        counts.missing += sum(run_index in task.kinds for run_index in task.partial_values)
        value_count = metrics[metric_name].sample_size
        trial_count = max(metrics.get(PASS_RATE, metrics[metric_name]).sample_size, value_count)
        baseline_counts.total += trial_count
        baseline_counts.missing += trial_count - value_count
    return counts.missing > 0 and _has_more_missing_values(counts, baseline_counts)


def _has_values(baseline: TaskBaseline, metric_name: str) -> bool:
    return metric_name in baseline.metrics


def _never_passed(baseline: TaskBaseline) -> bool:
    return PASS_RATE in baseline.metrics and not baseline.metrics[PASS_RATE].baseline_value


def _is_unpriced(task: TaskMetrics) -> bool:
    return TOKENS in task.values and COST not in task.values


def _count_passed_trials(passes: RoundValues | None, values: RoundValues | None) -> _TrialCounts:
    """Count only the trials that passed, because a baseline does not record which of the others raised."""
    passed_values = [value for passed, value in zip_longest(passes or (), values or ()) if passed]
    return _TrialCounts(len(passed_values), passed_values.count(None))


def _count_passed_baseline_trials(metric_name: str, baseline: TaskBaseline) -> _TrialCounts:
    pass_rate = baseline.get_metric(PASS_RATE)
    metric = baseline.get_metric(metric_name)
    if pass_rate is None or (metric and metric.rounds is None):
        return _TrialCounts()
    return _count_passed_trials(pass_rate.rounds, metric.rounds if metric else None)


def _may_lack_values_by_chance(
    metric_name: str, baseline: TaskBaseline, suite_counts: _TrialCounts, task_count: int
) -> bool:
    """Return whether values are missing so often that one of `task_count` baselines may have none, like `baseline`."""
    if not suite_counts.missing:
        return False
    trial_count = _count_passed_baseline_trials(metric_name, baseline).total
    return task_count * pow(suite_counts.missing / suite_counts.total, trial_count) >= _MIN_CHANCE_PROBABILITY


def _find_more_frequent_values(
    metric_name: str, tasks: Mapping[str, TaskMetrics], baselines: BaselinesByTask
) -> list[str]:
    """Return the `tasks` that have a value more often than their baselines, if that is significant for the suite.

    A cache that stops answering raises the total, but not the mean of the trials that have a value. The test is
    Cochran-Mantel-Haenszel, by task, because an adaptive run repeats some tasks more than others.
    """
    task_ids = []
    excess_count = variance = 0.0
    for task_id, task in tasks.items():
        baseline = _count_passed_baseline_trials(metric_name, baselines[task_id])
        candidate = _count_passed_trials(task.passes, task.get_rounds(metric_name))
        if not baseline.total or not candidate.total:
            continue
        total = baseline.total + candidate.total
        missing_fraction = (baseline.missing + candidate.missing) / total
        excess_count += baseline.missing - missing_fraction * baseline.total
        variance += missing_fraction * (1 - missing_fraction) * baseline.total * candidate.total / (total - 1)
        if baseline.missing / baseline.total > candidate.missing / candidate.total:
            task_ids.append(task_id)
    return task_ids if excess_count > _MISSING_VALUES_Z_SCORE * sqrt(variance) else []


def _find_missing_run_values(
    metric_name: str, tasks: Mapping[str, TaskMetrics], baselines: BaselinesByTask
) -> list[str]:
    """Return the `tasks` with a completed trial that has no value, unless the baselines lack values as often."""
    counts = _TrialCounts()
    task_ids = []
    has_task_without_values = False
    for task_id, task in tasks.items():
        rounds = task.get_rounds(metric_name)
        values = [
            value
            for run_index, value in enumerate(rounds)
            if task.passes[run_index] is not None and run_index not in task.agent_errors
        ]
        counts.total += len(values)
        if missing_count := values.count(None):
            counts.missing += missing_count
            task_ids.append(task_id)
            has_task_without_values |= missing_count == len(values)
    if not task_ids:
        return []
    baseline_counts = _count_baseline_trials(metric_name, [baselines[task_id] for task_id in tasks])
    if counts.missing == counts.total or (has_task_without_values and not baseline_counts.missing):
        return task_ids
    return task_ids if _has_more_missing_values(counts, baseline_counts) else []


def _count_baseline_trials(metric_name: str, baselines: list[TaskBaseline]) -> _TrialCounts:
    """Count the trials that have a value, or that passed without one. A failed trial without one may have raised."""
    counts = _TrialCounts()
    for baseline in baselines:
        missing_count = _count_passed_baseline_trials(metric_name, baseline).missing
        counts.missing += missing_count
        counts.total += baseline.metrics[metric_name].sample_size + missing_count
    return counts


def _has_more_missing_values(candidate: _TrialCounts, baseline: _TrialCounts) -> bool:
    if not baseline.total:
        return True
    pooled_fraction = (candidate.missing + baseline.missing) / (candidate.total + baseline.total)
    standard_error = sqrt(pooled_fraction * (1 - pooled_fraction) * (1 / candidate.total + 1 / baseline.total))
    difference = candidate.missing / candidate.total - baseline.missing / baseline.total
    return difference > _MISSING_VALUES_Z_SCORE * standard_error
