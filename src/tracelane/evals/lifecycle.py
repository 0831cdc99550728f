"""The stored state of an eval run, from its start to its `eval.completed` ledger row."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from sqlalchemy import Connection

from tracelane.errors import GatewayError
from tracelane.prompts import versions
from tracelane.store.evals import CaseResult, EvalRun, count_results_by_status, run_repository, upsert_results
from tracelane.store.ledger import append_event
from tracelane.store.repository import get_time_us

VERDICT_BY_STATUS = {"passed": "PASS", "failed": "FAIL", "errored": "CANNOT-EVALUATE"}
GATEWAY_STOPPED_REASON = "the gateway stopped before the run ended"

_MAX_RUNNING_PER_TENANT = 8
_LEDGER_FIELDS = (
    "source",
    "model",
    "dataset_id",
    "snapshot_id",
    "cases_sha256",
    "assertions_sha256",
    "threshold",
    "max_error_rate",
    "score",
    "error_rate",
    "pass_count",
    "fail_count",
    "error_count",
    "against_version_id",
)


def start_run(connection: Connection, run: EvalRun) -> None:
    active_runs = run_repository.list_descending(connection, "started_us", tenant_id=run.tenant_id, status="running")
    if len(active_runs) >= _MAX_RUNNING_PER_TENANT:
        raise GatewayError(
            "already_running", f"{_MAX_RUNNING_PER_TENANT} evals are running already. Wait for one to end."
        )
    run_repository.insert(connection, run)


def save_run(connection: Connection, run: EvalRun, results: Sequence[CaseResult]) -> bool:
    """Store `run` and `results`. Return False, and store nothing, if the stored run has already ended."""
    stored_run = run_repository.find_one(connection, id=run.id)
    if stored_run and stored_run.status != "running":
        return False
    upsert_results(connection, results)
    if run.status != "running":
        _complete_run(connection, run)
    run_repository.upsert(connection, run)
    return True


def _complete_run(connection: Connection, run: EvalRun) -> None:
    """Set the final counts of `run`, in which a case without a result is an error, and append its ledger row."""
    counts = count_results_by_status(connection, run.id)
    run.finished_us = get_time_us()
    run.pass_count = counts["passed"]
    run.fail_count = counts["failed"]
    run.error_count = run.requested_cases - run.pass_count - run.fail_count

    version = versions.get_version(connection, run.tenant_id, run.prompt, run.version_id)
    payload = versions.build_version_reference(version)
    payload |= {"eval_run_id": run.id, "verdict": VERDICT_BY_STATUS[run.status]}
    payload |= {name: getattr(run, name) for name in _LEDGER_FIELDS}
    append_event(connection, run.tenant_id, run.actor, "eval.completed", payload)


def abort_run(connection: Connection, run: EvalRun, reason: str) -> None:
    save_run(connection, replace(run, status="errored", reasons=[reason]), [])


def abort_orphaned_runs(connection: Connection, live_replica_ids: Collection[str]) -> None:
    for run in run_repository.list_descending(connection, "started_us", status="running"):
        if run.replica_id not in live_replica_ids:
            abort_run(connection, run, GATEWAY_STOPPED_REASON)


def get_run(connection: Connection, tenant_id: str, run_id: str) -> EvalRun:
    if run := run_repository.find_one(connection, tenant_id=tenant_id, id=run_id.lower()):
        return run
    raise GatewayError("run_not_found", f"There is no eval run {run_id[:64]}. `tlane eval list` shows them.")
