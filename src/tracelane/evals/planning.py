"""Converts an eval request to a run record and a worker's job, and rejects invalid input before any model call."""

from collections import Counter
from contextlib import suppress
from math import ceil
from typing import NamedTuple
from uuid import uuid4

import msgspec
from sqlalchemy import Connection

from tracelane.datasets.case_encoding import encode_case
from tracelane.datasets.from_traces import build_task_from_span
from tracelane.datasets.jsonl import build_conversation_task
from tracelane.datasets.service import get_dataset, get_snapshot
from tracelane.errors import GatewayError
from tracelane.evals.ipc import EVAL_SESSION_PREFIX, EvalJob, PromptVariant
from tracelane.evals.model_pins import get_model_pin_warnings
from tracelane.evals.schemas import (
    DatasetCases,
    EvalRequest,
    InlineCases,
    JudgeAssertion,
    StoredRubric,
    TraceCases,
    hash_assertions,
)
from tracelane.prompts.versions import get_served_version, get_version
from tracelane.providers.routing import Router
from tracelane.store.datasets import DatasetSnapshot, list_cases
from tracelane.store.evals import EvalRun
from tracelane.store.keys import ApiKey
from tracelane.store.prompts import PromptVersion, version_repository
from tracelane.store.repository import get_time_us
from tracelane.store.spans import list_recent_model_calls
from tracelane.traces.serializers import format_prompt_label
from tracelens.core.provenance import hash_tasks
from tracelens.core.task import Task
from tracelens.gate.policy import DEFAULT_MAX_ERROR_RATE
from tracelens.support.errors import InputError

_MAX_TRIALS = 1_000_000
# A comparison needs repeated runs for power, but fewer of them as the number of cases grows.
_MAX_DEFAULT_COMPARISON_RUNS = 5
_TARGET_COMPARISON_TRIALS = 1000


class EvalPlan(NamedTuple):
    run: EvalRun
    job: EvalJob
    warnings: list[str]
    grader_call_count: int = 0
    """The model calls that graders make for one round of one variant. The worker reports it."""

    @property
    def provider_call_count(self) -> int:
        return (len(self.job.tasks) + self.grader_call_count) * self.job.run_count * len(self.job.variants)


class _LoadedCases(NamedTuple):
    encoded_tasks: list[str]
    sha256: str
    snapshot: DatasetSnapshot | None = None


def plan_eval(connection: Connection, router: Router, api_key: ApiKey, prompt: str, request: EvalRequest) -> EvalPlan:
    tenant_id = api_key.tenant_id
    version = get_version(connection, tenant_id, prompt, request.prompt_version_id)
    model = request.model or version.model_pin
    if not model:
        raise InputError("No model is named. Pass --model, put one in the suite file, or pin one on the version.")
    served_version = get_served_version(connection, tenant_id, prompt, request.against) if request.against else None
    candidate = _build_variant(version, model)
    baseline = _build_variant(served_version, served_version.model_pin or model) if served_version else None

    warnings = get_model_pin_warnings(router, model, version.model_pin)
    if baseline == candidate:
        baseline = None
        warnings.append(f"{request.against} already serves this version, so only the threshold is checked")

    cases = _load_cases(connection, tenant_id, request.cases)
    case_count = len(cases.encoded_tasks)
    job = EvalJob(
        candidate=candidate,
        baseline=baseline,
        tasks=[msgspec.Raw(task) for task in cases.encoded_tasks],
        assertions=[assertion.model_dump() for assertion in request.assertions],
        run_count=_resolve_run_count(request, case_count, has_baseline=baseline is not None),
        stored_rubric=_load_stored_rubric(connection, tenant_id, request),
        threshold=request.threshold,
        max_error_rate=_resolve_max_error_rate(request),
        deterministic=request.deterministic,
        concurrency=request.concurrency,
    )
    run = EvalRun(
        id=str(uuid4()),
        tenant_id=tenant_id,
        prompt=prompt,
        version_id=version.id,
        version_number=version.number,
        source="gateway",
        suite_name=request.suite_name,
        model=model,
        threshold=job.threshold,
        max_error_rate=job.max_error_rate,
        assertions=job.assertions,
        assertions_sha256=hash_assertions(request.assertions),
        cases_sha256=cases.sha256,
        dataset_id=cases.snapshot.dataset_id if cases.snapshot else None,
        snapshot_id=cases.snapshot.id if cases.snapshot else None,
        against_env=request.against,
        against_version_id=served_version.id if served_version else None,
        requested_cases=case_count,
        planned_trials=case_count * job.run_count,
        actor=api_key.id,
        started_us=get_time_us(),
    )
    return EvalPlan(run, job, warnings)


def _build_variant(version: PromptVersion, model: str) -> PromptVariant:
    label = format_prompt_label(version.prompt, str(version.number))
    return PromptVariant(label, version.content, version.template_variables, model)


def _resolve_run_count(request: EvalRequest, case_count: int, has_baseline: bool) -> int:
    if request.runs:
        run_count = request.runs
    elif has_baseline and not request.deterministic:
        run_count = min(_MAX_DEFAULT_COMPARISON_RUNS, ceil(_TARGET_COMPARISON_TRIALS / case_count))
    else:
        run_count = 1
    if case_count * run_count > _MAX_TRIALS:
        raise InputError(
            f"A run may have {_MAX_TRIALS:,} trials, got {case_count:,} cases x {run_count} runs. Use fewer of either."
        )
    return run_count


def _resolve_max_error_rate(request: EvalRequest) -> float:
    if request.max_error_rate is not None:
        return request.max_error_rate
    return 0.0 if request.threshold is None else DEFAULT_MAX_ERROR_RATE


def _load_cases(
    connection: Connection, tenant_id: str, source: InlineCases | DatasetCases | TraceCases
) -> _LoadedCases:
    if isinstance(source, DatasetCases):
        dataset = get_dataset(connection, tenant_id, source.dataset_id)
        snapshot = get_snapshot(connection, dataset, source.snapshot_id)
        encoded_tasks = [case.task for case in list_cases(connection, dataset.id, snapshot)]
        return _LoadedCases(encoded_tasks, snapshot.sha256, snapshot)
    if isinstance(source, InlineCases):
        tasks = _build_inline_tasks(source)
    else:
        tasks = _build_trace_tasks(connection, tenant_id, source)
    eval_set_hash, _ = hash_tasks(tasks)
    return _LoadedCases([encoded_task for _, encoded_task in map(encode_case, tasks)], eval_set_hash)


def _build_inline_tasks(source: InlineCases) -> list[Task]:
    duplicate_counts: Counter[str] = Counter()
    tasks = []
    for case in source.items:
        task = build_conversation_task(case.name, case.messages, case.expected, case.metadata or {}, duplicate_counts)
        task.assertions = case.assertions
        tasks.append(task)
    return tasks


def _build_trace_tasks(connection: Connection, tenant_id: str, source: TraceCases) -> list[Task]:
    since_us = get_time_us() - round(source.since_hours * 3.6e9)
    spans = list_recent_model_calls(connection, tenant_id, since_us, source.model, EVAL_SESSION_PREFIX, source.limit)
    tasks_by_id = {}
    for span in spans:
        with suppress(GatewayError):  # the span has no recorded messages
            task = build_task_from_span(connection, span)
            tasks_by_id[task.task_id] = task
    if not tasks_by_id:
        raise InputError(f"No call with recorded messages matches in the last {source.since_hours:g} hours.")
    return list(tasks_by_id.values())


def _load_stored_rubric(connection: Connection, tenant_id: str, request: EvalRequest) -> str | None:
    for assertion in request.assertions:
        if isinstance(assertion, JudgeAssertion) and isinstance(assertion.rubric, StoredRubric):
            version_id = assertion.rubric.prompt_version_id
            if version := version_repository.find_one(connection, tenant_id=tenant_id, id=version_id):
                return version.content
            raise InputError(f"The judge's rubric.prompt_version_id, {version_id}, matches no prompt version.")
    return None
