"""Eval runs and their per-case results."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from sqlalchemy import Connection, Row, func, select

from tracelane.store.bulk import insert_many
from tracelane.store.repository import Repository
from tracelane.store.schema import eval_results, eval_runs

EvalRunStatus = Literal["running", "passed", "failed", "errored"]


@dataclass
class EvalRun:
    id: str
    tenant_id: str
    prompt: str
    version_id: str
    version_number: int
    source: Literal["gateway", "tracelens"]
    suite_name: str
    model: str | None
    threshold: float | None
    max_error_rate: float | None
    assertions: list[dict[str, Any]]
    assertions_sha256: str
    cases_sha256: str
    dataset_id: str | None
    snapshot_id: str | None
    against_env: str | None
    against_version_id: str | None
    requested_cases: int
    planned_trials: int
    actor: str
    started_us: int
    status: EvalRunStatus = "running"
    finished_us: int | None = None
    finished_trials: int = 0
    score: float | None = None
    error_rate: float | None = None
    pass_count: int = 0
    fail_count: int = 0
    error_count: int = 0
    cost_usd: float | None = None
    reasons: list[str] = field(default_factory=list)
    comparison: dict[str, Any] | None = None
    replica_id: str | None = None


@dataclass
class CaseResult:
    run_id: str
    position: int
    task_id: str
    status: str
    score: float | None
    result: str
    """The result as the API returns it, in JSON."""


run_repository = Repository(eval_runs, EvalRun)
result_repository = Repository(eval_results, CaseResult)

_UPDATE_RESULT_ON_CONFLICT = (
    "ON CONFLICT (run_id, position) DO UPDATE SET "
    "status = excluded.status, score = excluded.score, result = excluded.result"
)


def upsert_results(connection: Connection, results: Sequence[CaseResult]) -> None:
    rows = [tuple(vars(result).values()) for result in results]
    insert_many(connection, eval_results, rows, _UPDATE_RESULT_ON_CONFLICT)


def list_results(
    connection: Connection, run_id: str, statuses: Sequence[str] = (), offset: int = 0, limit: int | None = None
) -> list[CaseResult]:
    """Return the results of `run_id` in position order. An empty `statuses` matches every status."""
    query = result_repository.build_query(run_id=run_id).order_by(eval_results.c.position).offset(offset).limit(limit)
    if statuses:
        query = query.where(eval_results.c.status.in_(statuses))
    return result_repository.fetch_all(connection, query)


def count_results_by_status(connection: Connection, run_id: str) -> Counter[str]:
    query = select(eval_results.c.status, func.count()).filter_by(run_id=run_id).group_by(eval_results.c.status)
    return Counter(dict(connection.execute(query).all()))


def get_task_scores(connection: Connection, run_id: str) -> dict[str, Row[Any]]:
    """Return a row with `position` and `score` for each task id, in position order."""
    query = (
        select(eval_results.c.task_id, eval_results.c.position, eval_results.c.score)
        .filter_by(run_id=run_id)
        .order_by(eval_results.c.position)
    )
    return {row.task_id: row for row in connection.execute(query).all()}


def get_results_by_position(connection: Connection, run_id: str, positions: Sequence[int]) -> dict[str, str]:
    """Return the result JSON of the cases at `positions`, by task id."""
    query = (
        select(eval_results.c.task_id, eval_results.c.result)
        .filter_by(run_id=run_id)
        .where(eval_results.c.position.in_(positions))
    )
    return dict(connection.execute(query).all())
