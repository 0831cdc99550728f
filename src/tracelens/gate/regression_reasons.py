"""The reasons of a run that regressed. Each names only what was established: a task, a slice, a group or the suite."""

from collections.abc import Sequence
from typing import Any

from tracelens.gate.reasons import Reason, ReasonCode
from tracelens.gate.significance import SuiteComparison
from tracelens.gate.verdict import BlockingReason, SliceChange, SuiteChange, TaskVerdict

_MAX_SLICE_REASONS = 5


def build_regression_reasons(
    verdicts: Sequence[TaskVerdict],
    suite_changes: Sequence[SuiteChange],
    slice_changes: Sequence[SliceChange],
    comparison: SuiteComparison,
) -> list[Reason]:
    reasons = []
    if severities := {task.task_id: task.overall_severity for task in verdicts if task.has_established_regression}:
        values = {"severity_by_task": severities, "threshold": comparison.policy.threshold}
        reasons.append(Reason(ReasonCode.TASKS_REGRESSED, values))
    reasons += _build_slice_reasons(slice_changes)

    total_reasons = (BlockingReason.GROUP, BlockingReason.SUITE)
    keys = [key for key, reason in comparison.blocking_reasons.items() if reason in total_reasons]
    metric_names = {metric_name for _, metric_name in keys}
    # If the whole suite regressed, every task that decreased looks like a member of a group.
    if changes := [change for change in suite_changes if change.blocking and change.metric_name in metric_names]:
        reasons.append(Reason(ReasonCode.SUITE_REGRESSED, _get_change_values(changes[0])))
    elif keys:
        reasons.append(Reason(ReasonCode.GROUP_REGRESSED, {"task_ids": sorted({task_id for task_id, _ in keys})}))
    return reasons


def _build_slice_reasons(slice_changes: Sequence[SliceChange]) -> list[Reason]:
    """Return a reason for each of the slices that lost most. The last also names any others."""
    changes_by_name: dict[str, SliceChange] = {}
    for change in slice_changes:
        if change.blocking:
            changes_by_name.setdefault(change.name, change)
    changes = sorted(changes_by_name.values(), key=lambda change: change.delta * change.tasks)
    omitted_names = [change.name for change in changes[_MAX_SLICE_REASONS:]]
    reasons = []
    for count, change in enumerate(changes[:_MAX_SLICE_REASONS], start=1):
        values = _get_change_values(change) | {"slice_name": change.name, "task_count": change.tasks}
        values["other_slice_names"] = omitted_names if count == _MAX_SLICE_REASONS else []
        reasons.append(Reason(ReasonCode.SLICE_REGRESSED, values))
    return reasons


def _get_change_values(change: SuiteChange) -> dict[str, Any]:
    return {
        "metric_name": change.metric_name,
        "baseline_mean": change.baseline_mean,
        "candidate_mean": change.current_mean,
    }
