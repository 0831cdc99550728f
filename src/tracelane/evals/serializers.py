"""Eval runs as JSON, for the API and the console."""

from collections import Counter
from collections.abc import Sequence
from enum import IntEnum
from operator import itemgetter
from typing import Any, Literal
from uuid import UUID, uuid5

import msgspec
from sqlalchemy import Connection

from tracelane.evals.lifecycle import VERDICT_BY_STATUS, get_run
from tracelane.store.datasets import dataset_repository, snapshot_repository
from tracelane.store.evals import EvalRun, get_results_by_position, get_task_scores, list_results, run_repository
from tracelens.statistics.descriptive import FLOAT_TOLERANCE

SerializedRun = dict[str, Any]
CaseFilter = Literal["all", "failing", "passing"]

_STATUSES_BY_FILTER = {"all": (), "failing": ("failed", "errored"), "passing": ("passed",)}
_SUMMARY_FIELDS = (
    "prompt",
    "version_number",
    "source",
    "suite_name",
    "status",
    "threshold",
    "max_error_rate",
    "score",
    "pass_count",
    "fail_count",
    "error_count",
    "finished_trials",
    "planned_trials",
    "cost_usd",
    "against_env",
)
_DETAIL_FIELDS = ("reasons", "comparison", "assertions", "assertions_sha256")


class _ScoreChange(IntEnum):
    """In display order."""

    WORSE = 0
    BETTER = 1
    NOT_COMPARABLE = 2
    UNCHANGED = 3


_CHANGE_LABELS = {
    _ScoreChange.WORSE: "worse",
    _ScoreChange.BETTER: "better",
    _ScoreChange.NOT_COMPARABLE: "not comparable",
    _ScoreChange.UNCHANGED: "the same",
}


def serialize_run(run: EvalRun) -> SerializedRun:
    return {
        "eval_run_id": run.id,
        "eval_suite_id": str(uuid5(UUID(run.tenant_id), f"{run.prompt}/{run.suite_name}")),
        "prompt_version_id": run.version_id,
        "verdict": VERDICT_BY_STATUS.get(run.status),
        "started_at_ms": run.started_us // 1000,
        "duration_ms": run.finished_us and (run.finished_us - run.started_us) // 1000,
        **{name: getattr(run, name) for name in _SUMMARY_FIELDS},
    }


def list_recent_runs(connection: Connection, /, tenant_id: str, limit: int, **filters: str) -> list[SerializedRun]:
    runs = run_repository.list_descending(connection, "started_us", limit, tenant_id=tenant_id, **filters)
    return [serialize_run(run) for run in runs]


def get_run_details(
    connection: Connection,
    tenant_id: str,
    run_id: str,
    case_filter: CaseFilter = "all",
    offset: int = 0,
    limit: int | None = None,
) -> SerializedRun:
    """Return the run with one page of its case results."""
    run = get_run(connection, tenant_id, run_id)
    dataset = dataset_repository.find_one(connection, id=run.dataset_id)
    snapshot = snapshot_repository.find_one(connection, id=run.snapshot_id)
    cases = list_results(connection, run.id, _STATUSES_BY_FILTER[case_filter], offset, limit)
    results = {
        "cases": [msgspec.json.decode(case.result) for case in cases],
        "requested_cases": run.requested_cases,
        "stopped_early": run.status != "running" and run.finished_trials < run.planned_trials,
        "model": run.model,
        "dataset_id": run.dataset_id,
        "dataset_name": dataset and dataset.name,
        "dataset_snapshot_id": run.snapshot_id,
        "dataset_snapshot_number": snapshot and snapshot.number,
    }
    return serialize_run(run) | {name: getattr(run, name) for name in _DETAIL_FIELDS} | {"results": results}


def compare_runs(
    connection: Connection, tenant_id: str, run_ids: Sequence[str], offset: int, limit: int
) -> SerializedRun:
    """Return one page of two runs' cases in pairs, older run first. The largest regression sorts first."""
    runs = [get_run_details(connection, tenant_id, run_id, limit=0) for run_id in run_ids]
    runs.sort(key=itemgetter("started_at_ms"))
    old_cases, new_cases = (get_task_scores(connection, run["eval_run_id"]) for run in runs)

    changes = {}
    for task_id in new_cases | old_cases:
        old_score = old_cases[task_id].score if task_id in old_cases else None
        new_score = new_cases[task_id].score if task_id in new_cases else None
        changes[task_id] = _classify_change(old_score, new_score)
    page_task_ids = sorted(changes, key=changes.__getitem__)[offset : offset + limit]

    columns = []
    for run, cases in zip(runs, (old_cases, new_cases), strict=True):
        positions = [cases[task_id].position for task_id in page_task_ids if task_id in cases]
        results = get_results_by_position(connection, run["eval_run_id"], positions)
        columns.append({task_id: msgspec.json.decode(result) for task_id, result in results.items()})
    change_counts = Counter(change for change, _ in changes.values())
    return {
        "runs": runs,
        "counts": {label: change_counts[change] for change, label in _CHANGE_LABELS.items()},
        "total": len(changes),
        "pairs": [[column.get(task_id) for column in columns] for task_id in page_task_ids],
    }


def _classify_change(old_score: float | None, new_score: float | None) -> tuple[_ScoreChange, float]:
    if old_score is None or new_score is None:
        return _ScoreChange.NOT_COMPARABLE, 0
    delta = new_score - old_score
    if abs(delta) <= FLOAT_TOLERANCE:
        return _ScoreChange.UNCHANGED, delta
    return _ScoreChange.WORSE if delta < 0 else _ScoreChange.BETTER, delta
