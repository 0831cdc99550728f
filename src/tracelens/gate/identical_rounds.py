"""Retests a regression with identical rounds as one observation, which is all that a caching agent provides."""

from collections.abc import Sequence
from dataclasses import replace

from tracelens.gate.reasons import Reason, ReasonCode
from tracelens.gate.significance import SuiteComparison
from tracelens.gate.task_comparison import MetricComparison, TaskComparison
from tracelens.statistics.descriptive import FLOAT_TOLERANCE
from tracelens.statistics.identical_rounds import IdenticalRounds, find_identical_rounds
from tracelens.statistics.samples import meets_threshold

# The remainder of alpha is a margin for the runs that `find_identical_rounds` exempts.
_RETEST_ALPHA_FRACTION = 0.5


def retest_identical_rounds(comparison: SuiteComparison) -> SuiteComparison:
    """Return `comparison` or, if it blocks and has identical rounds, the comparison with those as one observation.

    That one is inconclusive if it does not block, unless the tasks changed as they do between runs of a caching agent.
    """
    if comparison.policy.deterministic or not comparison.is_blocking or not comparison.has_task_regression:
        return comparison
    metrics_by_name = _group_tested_metrics(comparison.tasks)
    pairs_by_metric = {name: [metric.pair for metric in metrics] for name, metrics in metrics_by_name.items()}
    identical_rounds = find_identical_rounds(pairs_by_metric, comparison.policy.adaptive_runs)
    if identical_rounds is None:
        return comparison

    collapsed_tasks = [_collapse_task(task, identical_rounds) for task in comparison.tasks]
    retest_policy = replace(comparison.policy, alpha=comparison.policy.alpha * _RETEST_ALPHA_FRACTION)
    retest = SuiteComparison(collapsed_tasks, retest_policy, comparison.completed_task_ids)
    if not retest.is_blocking and (retest.stopped_early or not _has_offsetting_changes(retest)):
        values = {
            "task_ids": sorted({task_id for task_id, _ in comparison.blocking_reasons}),
            "sample_label": _get_sample_label(identical_rounds),
        }
        retest.inconclusive_reason = Reason(ReasonCode.IDENTICAL_ROUNDS, values)
    return retest


def _group_tested_metrics(tasks: Sequence[TaskComparison]) -> dict[str, list[MetricComparison]]:
    metrics_by_name: dict[str, list[MetricComparison]] = {}
    for task in tasks:
        if task.baseline.is_canary:
            continue
        for metric_name, metric in task.metrics.items():
            metrics_by_name.setdefault(metric_name, []).append(metric)
    return metrics_by_name


def _collapse_task(task: TaskComparison, identical_rounds: IdenticalRounds) -> TaskComparison:
    if task.baseline.is_canary:
        return task
    metrics = {
        metric_name: replace(metric, pair=identical_rounds.collapse_pair(metric.pair))
        for metric_name, metric in task.metrics.items()
    }
    return replace(task, metrics=metrics)


def _has_offsetting_changes(comparison: SuiteComparison) -> bool:
    """Return whether each task has one observation on both sides, and improvements offset every metric's regressions.

    The changes must be numerous enough for a sign test to be significant if all were regressions. Fewer are more
    typical of an edit to a deterministic agent, which fixes one task and breaks another.
    """
    max_change_count = 0
    for metrics in _group_tested_metrics(comparison.tasks).values():
        if any(metric.pair.total_size > 2 for metric in metrics):
            return False
        regression_count = sum(metric.exceeds_threshold for metric in metrics)
        improvement_count = sum(meets_threshold(-metric.effect_size, metric.threshold) for metric in metrics)
        total_effect = sum(metric.effect_size for metric in metrics)
        if regression_count > improvement_count or total_effect > FLOAT_TOLERANCE:
            return False
        max_change_count = max(max_change_count, regression_count + improvement_count)
    return 0.5**max_change_count <= comparison.policy.alpha


def _get_sample_label(identical_rounds: IdenticalRounds) -> str:
    if identical_rounds.in_baseline and identical_rounds.in_candidate:
        return "most tasks, in both this run and the baseline,"
    return "the baseline" if identical_rounds.in_baseline else "this run"
