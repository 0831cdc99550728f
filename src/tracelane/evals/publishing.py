"""Registers the results of a `tracelens` run as an eval of the prompt version whose hash they record."""

from typing import Any, NamedTuple
from uuid import uuid4

from sqlalchemy import Connection

from tracelane.datasets.service import find_latest_snapshot
from tracelane.errors import GatewayError
from tracelane.evals.case_results import EVAL_STATUS_BY_GATE_STATUS, summarize_comparison
from tracelane.evals.model_pins import get_model_pin_warnings
from tracelane.prompts.versions import get_version, require_prompt
from tracelane.providers.routing import Router
from tracelane.store.datasets import DatasetSnapshot, dataset_repository, find_snapshots_by_hash, list_cases
from tracelane.store.evals import CaseResult, EvalRun
from tracelane.store.keys import ApiKey
from tracelane.store.prompts import PromptVersion, version_repository
from tracelane.store.repository import get_time_us
from tracelane.traces.redaction import encode_redacted_json, sanitize_text
from tracelens.core.decision_spec import DecisionSpec
from tracelens.core.provenance import Measurement
from tracelens.core.record import canonical_json, compute_sha256
from tracelens.core.task import Task
from tracelens.gate.thresholds import is_below_min_score
from tracelens.gate.verdict import GateStatus, GateVerdict
from tracelens.results.models import TaskSummary, parse_results
from tracelens.support.errors import InputError
from tracelens.support.formatting import format_list


class PublishedRun(NamedTuple):
    run: EvalRun
    case_results: list[CaseResult]
    warnings: list[str]


def build_published_run(
    connection: Connection,
    router: Router,
    api_key: ApiKey,
    prompt: str,
    results_json: Any,
    version_reference: str | None,
) -> PublishedRun:
    """Return the records for the content of a results file."""
    results = parse_results(results_json, "the results")
    gate = results.gate
    provenance = results.provenance
    score = results.overall_mean_score
    if not (gate and provenance and _has_verdict(gate)):
        raise InputError("These results contain no verdict. Run `tracelens run` with --baseline-check or --min-score.")
    if gate.status is GateStatus.PASSED and (score is None or is_below_min_score([score], gate.min_score or 0)):
        raise InputError("These results have the status `passed`, but overall_mean_score is below gate.min_score.")

    spec = provenance.candidate.decision_spec
    measurement = provenance.measurement
    version = _find_tested_version(connection, api_key.tenant_id, prompt, spec, version_reference)
    snapshot = _find_snapshot(connection, api_key.tenant_id, measurement)
    if gate.status is GateStatus.PASSED:
        _validate_coverage(gate, measurement, matches_snapshot=snapshot is not None)
    model = provenance.candidate.adapter.model or (spec.model.model_id if spec and spec.model else None)
    graders = [{"kind": "grader", **grader.model_dump()} for grader in measurement.graders]
    run = EvalRun(
        id=str(uuid4()),
        tenant_id=api_key.tenant_id,
        prompt=prompt,
        version_id=version.id,
        version_number=version.number,
        source="tracelens",
        suite_name=sanitize_text(measurement.eval_set_name[:256]),
        model=sanitize_text(model[:256]) if model else None,
        threshold=gate.min_score,
        max_error_rate=gate.max_error_rate,
        assertions=graders,
        assertions_sha256=compute_sha256(canonical_json(graders)),
        cases_sha256=snapshot.sha256 if snapshot else sanitize_text(measurement.eval_set_hash[:64]),
        dataset_id=snapshot.dataset_id if snapshot else None,
        snapshot_id=snapshot.id if snapshot else None,
        against_env=None,
        against_version_id=None,
        requested_cases=len(results.task_summaries),
        planned_trials=results.total_trials,
        finished_trials=results.total_trials,
        actor=api_key.id,
        started_us=get_time_us(),
        status=EVAL_STATUS_BY_GATE_STATUS[gate.status],
        score=score,
        error_rate=results.infra_error_rate + results.grader_error_rate,
        reasons=[sanitize_text(reason) for reason in gate.reasons],
        comparison=summarize_comparison(gate, "the baselines", None) if gate.checked else None,
    )
    case_results = [_build_case_result(run.id, position, task) for position, task in enumerate(results.task_summaries)]
    return PublishedRun(run, case_results, get_model_pin_warnings(router, run.model, version.model_pin))


def _find_snapshot(connection: Connection, tenant_id: str, measurement: Measurement) -> DatasetSnapshot | None:
    """Return the snapshot with the run's tasks, or else a dataset's newest one if only their labels differ."""
    if snapshots := find_snapshots_by_hash(connection, tenant_id, measurement.eval_set_hash):
        return snapshots[0]
    query = dataset_repository.build_query(tenant_id=tenant_id, deleted_us=None)
    for dataset in dataset_repository.fetch_all(connection, query):
        snapshot = find_latest_snapshot(connection, dataset)
        if snapshot is None or snapshot.erased_cases or snapshot.cases != len(measurement.task_hashes):
            continue
        tasks = (Task.model_validate_json(case.task) for case in list_cases(connection, dataset.id, snapshot))
        if all(measurement.has_task(task) for task in tasks):
            return snapshot
    return None


def _validate_coverage(gate: GateVerdict, measurement: Measurement, matches_snapshot: bool) -> None:
    """Raise `InputError` if a run that passed did not check every task of its eval set, or of a dataset snapshot."""
    task_count = len(measurement.task_hashes)
    if measurement.grader_hashes == {} and not measurement.has_deciding_assertions:
        raise InputError("These results have only advisory graders. Remove the policy warn or track from one.")
    if measurement.unselected_task_ids and not matches_snapshot:
        total_count = task_count + len(measurement.unselected_task_ids)
        raise InputError(
            f"These results cover {task_count:,} of the eval set's {total_count:,} tasks. "
            "Run `tracelens run` without a task selection."
        )
    if not gate.min_score and gate.checked < task_count:
        raise InputError(
            f"These results compare {gate.checked:,} of {task_count:,} tasks with a baseline, and nothing checked "
            "the others. Save their baselines, or run `tracelens run` with --min-score."
        )


def _has_verdict(gate: GateVerdict) -> bool:
    if gate.status is GateStatus.PASSED:  # a limit on the error rate alone passes any output
        return gate.min_score is not None or gate.checked != 0
    return gate.status is not GateStatus.NOT_REQUESTED


def _find_tested_version(
    connection: Connection, tenant_id: str, prompt: str, spec: DecisionSpec | None, version_reference: str | None
) -> PromptVersion:
    """Return the newest version of `prompt`, or the referenced one, whose hash is recorded in `spec`."""
    require_prompt(connection, tenant_id, prompt)
    prompt_hashes = _get_prompt_hashes(spec)
    if not prompt_hashes:
        raise InputError(
            "These results record no prompt's hash. In the adapter, set "
            "`provenance_prompts = PromptSpec.from_prompts(system_prompt=TEXT)`, and run again."
        )
    filters = {"tenant_id": tenant_id, "prompt": prompt}
    if version_reference:
        filters["id"] = get_version(connection, tenant_id, prompt, version_reference).id
    for prompt_hash in prompt_hashes:
        matches = version_repository.list_descending(connection, "number", None, sha256=prompt_hash, **filters)
        if len({version.model_pin for version in matches}) > 1:
            numbers = format_list([str(version.number) for version in matches])
            raise InputError(f"The versions {numbers} have that text, for different models. Pass --version.")
        if matches:
            return matches[0]
    mismatch = f"is not that of version {version_reference}" if version_reference else "is that of no version"
    raise GatewayError(
        "version_not_found",
        f"The hash that the run recorded, {prompt_hashes[0][:12]}, {mismatch} of {prompt}. "
        "Whitespace and a trailing newline are part of the hash.",
    )


def _get_prompt_hashes(spec: DecisionSpec | None) -> list[str]:
    if not spec or not spec.prompts:
        return []
    return list(filter(None, (spec.prompts.system_prompt_hash, spec.prompts.prompt_template_hash)))


def _build_case_result(run_id: str, position: int, task: TaskSummary) -> CaseResult:
    if task.pass_rate is None:
        status = "errored"
    elif task.pass_rate == 1:
        status = "passed"
    else:
        status = "failed"
    task_id = sanitize_text(task.task_id)
    run_count = task.gradable_trials or 0
    result: dict[str, Any] = {
        "name": task_id,
        "task_id": task_id,
        "status": status,
        "score": task.mean_score,
        "assertions": [],
        "runs": run_count,
        "passes": round(run_count * (task.pass_rate or 0)),
        "error": task.problem,
    }
    return CaseResult(run_id, position, task_id, status, task.mean_score, encode_redacted_json(result))
