"""The rules that a run has the tasks and the deciding graders with which its baselines were saved."""

from collections.abc import Collection, Mapping

from tracelens.baselines.records import TaskBaseline
from tracelens.core.provenance import ModelHashes
from tracelens.core.run_metrics import TaskMetrics
from tracelens.core.task_hashes import TaskIdentity
from tracelens.gate.reasons import Reason, ReasonCode


def check_missing_tasks(missing_task_ids: Collection[str]) -> list[Reason]:
    return [Reason(ReasonCode.TASKS_MISSING, {"task_ids": sorted(missing_task_ids)})] if missing_task_ids else []


def check_graders(
    tasks: Mapping[str, TaskMetrics],
    baselines: Mapping[str, TaskBaseline],
    grader_hashes: Mapping[str, str] | None,
    model_hashes: ModelHashes | None = None,
) -> list[Reason]:
    """Report the graders and models that differ from those of a baseline of `tasks`. An unknown identity is skipped."""
    if grader_hashes is None:
        return []
    change_by_grader: dict[str, str] = {}
    changed_task_ids = []
    for task_id, task in tasks.items():
        baseline = baselines.get(task_id)
        if baseline is None or baseline.graders is None:
            continue
        changes = _diff_graders(baseline.graders, grader_hashes) if baseline.graders != grader_hashes else {}
        if baseline.model_hashes and model_hashes is not None:
            changed_ids = find_changed_models(baseline, task.identity, model_hashes)
            changes |= dict.fromkeys(changed_ids, "model settings changed")
        if changes:
            change_by_grader |= changes
            changed_task_ids.append(task_id)
    if not changed_task_ids:
        return []
    values = {"task_ids": sorted(changed_task_ids), "change_by_grader": dict(sorted(change_by_grader.items()))}
    return [Reason(ReasonCode.GRADERS_CHANGED, values)]


def find_changed_models(baseline: TaskBaseline, identity: TaskIdentity, model_hashes: ModelHashes) -> list[str]:
    """Return the keys of `baseline.model_hashes` that changed. An edited task is reported as such instead."""
    if baseline.identity.differs_from(identity):
        return []
    task_hashes = model_hashes.get(baseline.task_id, {})
    return [key for key, model_hash in (baseline.model_hashes or {}).items() if task_hashes.get(key) != model_hash]


def _diff_graders(baseline_hashes: Mapping[str, str], candidate_hashes: Mapping[str, str]) -> dict[str, str]:
    change_by_grader = dict.fromkeys(baseline_hashes.keys() - candidate_hashes.keys(), "removed")
    for grader_id, candidate_hash in candidate_hashes.items():
        if grader_id not in baseline_hashes:
            change_by_grader[grader_id] = "added"
        elif baseline_hashes[grader_id] != candidate_hash:
            change_by_grader[grader_id] = "changed"
    return change_by_grader
