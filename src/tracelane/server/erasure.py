"""Erases the traces of one id, session or end user, and on request the cases and eval results made from them."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import batched
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator
from sqlalchemy import Connection

from tracelane.datasets.from_traces import build_task_from_span
from tracelane.errors import GatewayError
from tracelane.evals.ipc import EVAL_SESSION_PREFIX
from tracelane.store import erasure
from tracelane.store.bulk import split_into_batches
from tracelane.store.keys import ApiKey
from tracelane.store.ledger import append_event
from tracelane.store.provider_resources import delete_contents
from tracelane.store.spans import delete_span_logs, delete_spans, get_trace_spans
from tracelane.store.writer import StoreWriter
from tracelane.traces.maintenance import delete_in_batches, log_failure, purge_deleted_text, request_purge
from tracelane.traces.pseudonyms import list_stored_ids
from tracelens.core.record import Record

_SELECTOR_NAMES = ("trace", "session", "user")
_CASE_BATCH_SIZE = 64

type _Id = Annotated[str, Field(max_length=4096, pattern=r"^[^\x00]+$")]


class ErasureRequest(Record):
    trace: _Id | None = None
    session: _Id | None = None
    user: _Id | None = None
    delete_cases: bool = False
    dry_run: bool = False

    @field_validator("trace")
    @classmethod
    def _normalize_trace_id(cls, trace_id: str | None) -> str | None:
        if trace_id is None:
            return None
        hex_id = trace_id.replace("-", "").lower()
        if not re.fullmatch("[0-9a-f]{32}", hex_id):
            raise ValueError("should be 32 hex digits, as `tlane traces` lists them")
        return hex_id

    @model_validator(mode="after")
    def _require_one_selector(self) -> Self:
        if sum(getattr(self, name) is not None for name in _SELECTOR_NAMES) != 1:
            raise ValueError("should have exactly one of trace, session and user")
        return self

    @property
    def selector_name(self) -> str:
        return next(name for name in _SELECTOR_NAMES if getattr(self, name) is not None)


@dataclass
class _Plan:
    stored_ids: list[str]
    """The values that select a span."""
    trace_ids: list[str]
    cases: list[erasure.DerivedCase]
    result_positions: dict[str, list[int]]
    """By eval run id."""
    eval_trace_ids: list[str]
    """The traces of the eval runs that sent those cases to a model."""
    has_running_eval: bool


async def erase_traces(writer: StoreWriter, api_key: ApiKey, request: ErasureRequest) -> dict[str, Any]:
    """Carry out `request`, and return the response body.

    Whatever leads to other data is deleted after that data, so that repeating an interrupted erasure completes it.
    """
    database = writer.database
    tenant_id = api_key.tenant_id
    plan, report = await database.read(_plan_erasure, tenant_id, request)
    if request.dry_run:
        return report
    if request.delete_cases and plan.has_running_eval:
        raise GatewayError(
            "already_running", "A running eval may use these cases. Wait for it or cancel it, and retry."
        )
    counts = {"traces": report["traces"], "spans": report["spans"]}
    if request.delete_cases:
        counts |= {
            "cases": len(plan.cases),
            "eval_results": report["eval_results"],
            "eval_traces": report["eval_traces"],
        }
    # The payload has no id, not even a hash of one, which could be tested against a guess.
    payload = {"selector": request.selector_name, **counts}
    is_recorded = any(counts.values())
    if is_recorded:
        await writer.run_transaction(append_event, tenant_id, api_key.id, "traces.erasure_started", payload)
    if request.delete_cases:
        await _erase_derived_data(writer, tenant_id, plan)
    await _delete_traces(writer, tenant_id, plan.trace_ids, plan.stored_ids)
    if is_recorded:
        await writer.run_transaction(append_event, tenant_id, api_key.id, "traces.erased", payload)
    is_purged = await purge_deleted_text(writer)
    if database.is_shared and is_recorded:
        with log_failure():  # autovacuum does the same later
            await asyncio.to_thread(erasure.vacuum_postgresql, database.engine)
    return report | {"cases_deleted": request.delete_cases, "purge_pending": not is_purged}


async def _erase_derived_data(writer: StoreWriter, tenant_id: str, plan: _Plan) -> None:
    await _delete_traces(writer, tenant_id, plan.eval_trace_ids, selecting_ids=[])
    for run_id, positions in plan.result_positions.items():
        for position_batch in batched(positions, _CASE_BATCH_SIZE, strict=False):
            erase_results = partial(erasure.erase_results, run_id=run_id, positions=position_batch)
            await writer.run_transaction(_erase_and_request_purge, erase_results)
    for case_batch in batched(plan.cases, _CASE_BATCH_SIZE, strict=False):
        await writer.run_transaction(_erase_and_request_purge, partial(erasure.erase_cases, cases=case_batch))


def _erase_and_request_purge(connection: Connection, erase: Callable[[Connection], None]) -> None:
    erase(connection)
    request_purge(connection)


async def _delete_traces(writer: StoreWriter, tenant_id: str, trace_ids: list[str], selecting_ids: list[str]) -> None:
    """Delete whole traces. Their spans with a user or session among `selecting_ids` are deleted last."""

    def list_row_ids(connection: Connection, batch: Sequence[str]) -> tuple[list[int], list[int]]:
        spans = list(erasure.iter_span_labels(connection, tenant_id, batch))
        spans.sort(key=lambda span: (span.user_id in selecting_ids, span.session_id in selecting_ids, span.id))
        return erasure.list_log_ids(connection, tenant_id, batch), [span.id for span in spans]

    for batch in split_into_batches(trace_ids):
        log_ids, span_ids = await writer.database.read(list_row_ids, batch)
        delete_items = partial(delete_contents, tenant_id=tenant_id, trace_ids=batch)
        await writer.run_transaction(_erase_and_request_purge, delete_items)
        await delete_in_batches(writer, delete_span_logs, log_ids)
        await delete_in_batches(writer, delete_spans, span_ids)


def _plan_erasure(connection: Connection, tenant_id: str, request: ErasureRequest) -> tuple[_Plan, dict[str, Any]]:
    """Return the plan, and its description for the response."""
    selector_name = request.selector_name
    stored_ids = []
    if request.trace:
        trace_ids = [request.trace]  # even if its spans have expired, cases can remain
    else:
        stored_ids = list_stored_ids(connection, tenant_id, getattr(request, selector_name))
        trace_ids = erasure.list_trace_ids(connection, tenant_id, f"{selector_name}_id", stored_ids)
    cases = erasure.list_derived_cases(connection, tenant_id, set(trace_ids))
    task_ids = {case.task_id for case in cases}
    run_statuses = erasure.list_datasetless_run_statuses(connection, tenant_id)
    if run_statuses:
        task_ids |= _compute_task_ids(connection, tenant_id, trace_ids)
    result_positions = erasure.find_results(connection, tenant_id, list(task_ids))
    incomplete_runs = erasure.list_incomplete_runs(connection, {case.dataset_id for case in cases})
    eval_trace_ids = []
    for run_id in {*result_positions, *incomplete_runs}:
        session_ids = list_stored_ids(connection, tenant_id, EVAL_SESSION_PREFIX + run_id)
        eval_trace_ids += erasure.list_trace_ids(connection, tenant_id, "session_id", session_ids)
    has_running_eval = bool(task_ids) and "running" in (*run_statuses, *incomplete_runs.values())

    report = _describe_traces(connection, tenant_id, trace_ids, stored_ids if request.user else None) | {
        "dry_run": request.dry_run,
        "cases": [case._asdict() for case in cases],
        "eval_results": sum(map(len, result_positions.values())),
        "eval_traces": len(eval_trace_ids),
    }
    return _Plan(stored_ids, trace_ids, cases, result_positions, eval_trace_ids, has_running_eval), report


def _compute_task_ids(connection: Connection, tenant_id: str, trace_ids: list[str]) -> set[str]:
    """Return the task ids that the calls of `trace_ids` have in an eval on recent calls, which stores no other link."""
    task_ids = set()
    for trace_id in trace_ids:
        for span in get_trace_spans(connection, tenant_id, trace_id):
            if span.call_source:
                with suppress(GatewayError):  # the span has no recorded messages
                    task_ids.add(build_task_from_span(connection, span).task_id)
    return task_ids


def _describe_traces(
    connection: Connection, tenant_id: str, trace_ids: list[str], user_ids: list[str] | None
) -> dict[str, Any]:
    """Return the counts of traces and spans. `user_ids` has the stored ids of the selected user, if there is one."""
    span_count = 0
    users_by_trace_id: dict[str, set[str | None]] = defaultdict(set)
    session_ids = set()
    for span in erasure.iter_span_labels(connection, tenant_id, trace_ids):
        span_count += 1
        users_by_trace_id[span.trace_id].add(span.user_id)
        session_ids.add(span.session_id)
    if user_ids:
        shared_count = sum(bool(users - {None, *user_ids}) for users in users_by_trace_id.values())
    else:
        shared_count = sum(len(users - {None}) > 1 for users in users_by_trace_id.values())
    # An application may name the user on only some traces of a session.
    remaining_sessions = [
        session_id
        for session_id in sorted(session_ids - {None} if user_ids else ())
        if not users_by_trace_id.keys()
        >= set(erasure.list_trace_ids(connection, tenant_id, "session_id", [session_id]))
    ]
    return {
        "traces": len(users_by_trace_id),
        "spans": span_count,
        "shared_traces": shared_count,
        "remaining_sessions": remaining_sessions,
    }
