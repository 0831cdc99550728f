"""Checks that two runs used the same graders, and matches their tasks."""

from typing import Any, Literal

from pydantic import Field

from tracelens.comparison.metric_values import RunValues
from tracelens.core.metrics import MetricSpec
from tracelens.core.provenance import SIMULATED_USER_KEY, Measurement, RunProvenance
from tracelens.core.record import Record
from tracelens.support.errors import InputError
from tracelens.support.formatting import format_list


class CompatibilityReport(Record):
    status: Literal["compatible", "unknown"]
    notes: list[str] = Field(default_factory=list)
    adapter_changed: bool = False
    candidate_diff: dict[str, Any] = Field(default_factory=dict)


class TaskAlignment(Record):
    aligned_by: Literal["content", "id"]
    compared: int
    excluded_changed: list[str]
    excluded_only_baseline: list[str]
    excluded_only_candidate: list[str]
    excluded_no_value_baseline: list[str]
    excluded_no_value_candidate: list[str]


def align_runs(
    baseline: RunValues, candidate: RunValues, spec: MetricSpec, exclude_unmatched: bool, require_provenance: bool
) -> tuple[list[str], TaskAlignment, CompatibilityReport]:
    """Return the ids of the tasks that have a value in both runs, the excluded tasks, and the compatibility report.

    Raise `InputError` if the runs are incompatible, or if any task is unmatched and `exclude_unmatched` is false.
    """
    report = _check_compatibility(baseline.provenance, candidate.provenance, spec, require_provenance)
    has_task_hashes = report.status == "compatible"
    baseline_tasks = baseline.run_metrics.tasks
    candidate_tasks = candidate.run_metrics.tasks
    common_ids = baseline_tasks.keys() & candidate_tasks.keys()
    changed_ids = {
        task_id
        for task_id in common_ids
        if has_task_hashes and baseline_tasks[task_id].identity.differs_from(candidate_tasks[task_id].identity)
    }
    unchanged_ids = common_ids - changed_ids
    task_ids = sorted(unchanged_ids & baseline.rounds_by_task.keys() & candidate.rounds_by_task.keys())
    alignment = TaskAlignment(
        aligned_by="content" if has_task_hashes else "id",
        compared=len(task_ids),
        excluded_changed=sorted(changed_ids),
        excluded_only_baseline=sorted(baseline_tasks.keys() - common_ids),
        excluded_only_candidate=sorted(candidate_tasks.keys() - common_ids),
        excluded_no_value_baseline=sorted(unchanged_ids - baseline.rounds_by_task.keys()),
        excluded_no_value_candidate=sorted(unchanged_ids - candidate.rounds_by_task.keys()),
    )
    if not exclude_unmatched:
        _reject_unmatched_tasks(alignment)
    if not task_ids:
        raise InputError("The runs have no task in common with a value in both.")
    for description, excluded_ids in _list_exclusions(alignment):
        report.notes.append(f"Excluded, as they {description}: {format_list(excluded_ids)}")
    return task_ids, alignment, report


def _list_exclusions(alignment: TaskAlignment) -> list[tuple[str, list[str]]]:
    """Return a description and the task ids of each kind of exclusion that occurred."""
    exclusions = [
        ("changed between the runs", alignment.excluded_changed),
        ("are only in the baseline", alignment.excluded_only_baseline),
        ("are only in the candidate", alignment.excluded_only_candidate),
        ("have no value in the baseline", alignment.excluded_no_value_baseline),
        ("have no value in the candidate", alignment.excluded_no_value_candidate),
    ]
    return [(description, task_ids) for description, task_ids in exclusions if task_ids]


def _reject_unmatched_tasks(alignment: TaskAlignment) -> None:
    # A value that is missing from the baseline cannot hide a regression. One that is missing from the candidate can.
    unmatched = alignment.model_copy(update={"excluded_no_value_baseline": []})
    errors = [f"These tasks {description}: {format_list(ids)}." for description, ids in _list_exclusions(unmatched)]
    if errors:
        raise InputError(" ".join([*errors, "--unmatched-tasks exclude compares the other tasks."]))


def _check_compatibility(
    baseline: RunProvenance | None, candidate: RunProvenance | None, spec: MetricSpec, require_provenance: bool
) -> CompatibilityReport:
    if baseline is None or candidate is None:
        if require_provenance:
            raise InputError("A run has no provenance, so its tasks and graders cannot be checked.")
        return CompatibilityReport(
            status="unknown", notes=["A run has no provenance, so tasks are matched by id alone."]
        )
    _reject_changed_models(baseline.measurement, candidate.measurement)
    notes = []
    if edited_graders := _find_edited_graders(baseline, candidate, spec):
        notes.append(f"The source of these graders changed between the runs: {format_list(edited_graders)}")
    baseline_spec = baseline.candidate.decision_spec
    candidate_spec = candidate.candidate.decision_spec
    return CompatibilityReport(
        status="compatible",
        notes=notes,
        adapter_changed=baseline.candidate.adapter != candidate.candidate.adapter,
        candidate_diff=baseline_spec.diff(candidate_spec) if baseline_spec and candidate_spec else {},
    )


def _find_edited_graders(baseline: RunProvenance, candidate: RunProvenance, spec: MetricSpec) -> list[str]:
    """Return the names of the graders whose source changed. Raise `InputError` if the runs had different graders.

    Identity hashes replace the source hashes, unless a run has none or `spec` reads an advisory grader.
    """
    baseline_identities = baseline.measurement.grader_hashes
    candidate_identities = candidate.measurement.grader_hashes
    graders = baseline.measurement.graders + candidate.measurement.graders
    reads_advisory = any(grader.advisory and spec.reads_grader(str(grader.name)) for grader in graders)
    if baseline_identities is not None and candidate_identities is not None and not reads_advisory:
        _reject_graders({name for name, _ in baseline_identities.items() ^ candidate_identities.items()})
        return []

    baseline_hashes = _get_grader_hashes(baseline)
    candidate_hashes = _get_grader_hashes(candidate)
    unmatched_graders = baseline_hashes.keys() ^ candidate_hashes.keys()
    _reject_graders({str(name or class_path) for class_path, name, _ in unmatched_graders})
    return [
        str(name)
        for (class_path, name, version), source_hash in baseline_hashes.items()
        if source_hash != candidate_hashes[class_path, name, version]
    ]


def _reject_changed_models(baseline: Measurement, candidate: Measurement) -> None:
    """Raise `InputError` if a task that is the same in both runs had another judge or simulated user."""
    changed_keys = {
        key
        for task_id, hashes in baseline.model_hashes.items()
        if task_id in candidate.task_hashes
        and not baseline.get_task_identity(task_id).differs_from(candidate.get_task_identity(task_id))
        for key, _ in hashes.items() ^ candidate.model_hashes.get(task_id, {}).items()
    }
    if SIMULATED_USER_KEY in changed_keys:
        raise InputError("The runs had different simulated_user settings. Run one of them again with the other's.")
    _reject_graders(changed_keys)


def _reject_graders(unmatched_names: set[str]) -> None:
    if unmatched_names:
        names = format_list(sorted(unmatched_names))
        raise InputError(f"The runs had different graders ({names}). Grade one of them again with `tracelens regrade`.")


def _get_grader_hashes(provenance: RunProvenance) -> dict[tuple[str, str | None, str | None], str | None]:
    """Return the source hash of each grader, by class path, name and version."""
    graders = provenance.measurement.graders
    return {(grader.class_path, grader.name, grader.version): grader.user_source_hash for grader in graders}
