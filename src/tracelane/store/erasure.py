"""The queries of an erasure: the selected traces, and the dataset cases and eval results that were made from them."""

import json
import secrets
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

from sqlalchemy import Connection, Engine, delete, select, update

from tracelane.store import schema
from tracelane.store.bulk import split_into_batches
from tracelane.store.evals import EvalRun, result_repository, run_repository
from tracelane.store.schema import dataset_cases, dataset_snapshots, datasets, eval_results, eval_runs, span_logs, spans

# The fields of a case's result that cannot contain its text.
_RETAINED_RESULT_FIELDS = ("status", "score", "scores", "runs", "passes", "latency_ms", "cost_usd")
_TABLES_WITH_TEXT = (
    spans,
    span_logs,
    schema.span_contents,
    schema.content_references,
    schema.text_index_pages,
    schema.provider_resources,
    dataset_cases,
    eval_results,
    eval_runs,
)


class DerivedCase(NamedTuple):
    dataset_id: str
    dataset_name: str
    task_id: str
    trace_id: str


def list_trace_ids(connection: Connection, tenant_id: str, column_name: str, values: Sequence[str]) -> list[str]:
    """Return the ids of the traces that have a span with one of `values` in the column `column_name`."""
    query = select(spans.c.trace_id).where(spans.c.tenant_id == tenant_id, spans.c[column_name].in_(values))
    return sorted(set(connection.scalars(query)))


def iter_span_labels(connection: Connection, tenant_id: str, trace_ids: Sequence[str]) -> Iterator[Any]:
    """Yield the `id`, `trace_id`, `session_id` and `user_id` of each span of `trace_ids`."""
    query = select(spans.c.id, spans.c.trace_id, spans.c.session_id, spans.c.user_id)
    for batch in split_into_batches(trace_ids):
        # The no-op stops the planner from scanning the tenant's spans.
        yield from connection.execute(
            query.where(spans.c.trace_id.in_(batch), spans.c.tenant_id + "" == tenant_id)
        ).all()


def list_log_ids(connection: Connection, tenant_id: str, trace_ids: Sequence[str]) -> list[int]:
    query = select(span_logs.c.id).filter_by(tenant_id=tenant_id)
    row_ids: list[int] = []
    for batch in split_into_batches(trace_ids):
        row_ids += connection.scalars(query.where(span_logs.c.trace_id.in_(batch)))
    return row_ids


def list_derived_cases(connection: Connection, tenant_id: str, trace_ids: Collection[str]) -> list[DerivedCase]:
    """Return the cases that came from `trace_ids`, including those only in a snapshot or in a deleted dataset."""
    query = (
        select(datasets.c.id, datasets.c.name, dataset_cases.c.task_id, dataset_cases.c.task)
        .join(dataset_cases, dataset_cases.c.dataset_id == datasets.c.id)
        .where(datasets.c.tenant_id == tenant_id, dataset_cases.c.task.contains('"trace_id"'))
    )
    cases = {}
    with connection.execute(query, execution_options={"yield_per": 256}) as rows:
        for dataset_id, name, task_id, task_json in rows:
            trace_id = str(json.loads(task_json).get("metadata", {}).get("trace_id"))
            if trace_id in trace_ids:
                cases[dataset_id, task_id] = DerivedCase(dataset_id, name, task_id, trace_id)
    return sorted(cases.values())


def erase_cases(connection: Connection, cases: Sequence[DerivedCase]) -> None:
    """Delete every version of `cases`, and count them as erased in each snapshot that included one."""
    for case in cases:
        statement = delete(dataset_cases).filter_by(dataset_id=case.dataset_id, task_id=case.task_id)
        for version in connection.execute(statement.returning(*dataset_cases.c)).all():
            _update_case_counts(connection, version)


def _update_case_counts(connection: Connection, deleted_version: Any) -> None:
    snapshot = dataset_snapshots.c
    update_snapshots = (
        update(dataset_snapshots)
        .where(snapshot.dataset_id == deleted_version.dataset_id, snapshot.number >= deleted_version.added_in)
        .values(erased_cases=snapshot.erased_cases + 1)
    )
    if deleted_version.removed_in is not None:
        connection.execute(update_snapshots.where(snapshot.number < deleted_version.removed_in))
        return
    connection.execute(update_snapshots)
    dataset = datasets.c
    connection.execute(
        update(datasets)
        .filter_by(id=deleted_version.dataset_id)
        .values(
            cases=dataset.cases - 1, characters=dataset.characters - len(deleted_version.task), edits=dataset.edits + 1
        )
    )


def list_datasetless_run_statuses(connection: Connection, tenant_id: str) -> list[str]:
    """Return the status of each of the gateway's runs on inline cases or on recent calls."""
    query = select(eval_runs.c.status).filter_by(tenant_id=tenant_id, source="gateway", dataset_id=None)
    return list(connection.scalars(query))


def list_incomplete_runs(connection: Connection, dataset_ids: Collection[str]) -> dict[str, str]:
    """Return the status by id of the runs on `dataset_ids` that may have sent a case for which they have no result."""
    query = select(eval_runs.c.id, eval_runs.c.status).where(
        eval_runs.c.dataset_id.in_(dataset_ids), eval_runs.c.status.in_(("running", "errored"))
    )
    return dict(connection.execute(query).all())


def find_results(connection: Connection, tenant_id: str, task_ids: Sequence[str]) -> dict[str, list[int]]:
    """Return the positions of the results of `task_ids`, by run id."""
    query = (
        select(eval_results.c.run_id, eval_results.c.position)
        .join(eval_runs, eval_runs.c.id == eval_results.c.run_id)
        .where(eval_runs.c.tenant_id == tenant_id)
    )
    positions_by_run_id = defaultdict(list)
    for batch in split_into_batches(task_ids):
        for run_id, position in connection.execute(query.where(eval_results.c.task_id.in_(batch))).all():
            positions_by_run_id[run_id].append(position)
    return positions_by_run_id


def erase_results(connection: Connection, run_id: str, positions: Sequence[int]) -> None:
    """Reduce the results at `positions` to their status and numbers, so that the run's counts still add up.

    The task ids are replaced too, because a generated id begins with the case's first words.
    """
    new_task_ids = {}
    for position in positions:
        result = result_repository.find_one(connection, run_id=run_id, position=position)
        assert result is not None  # results are never deleted
        task_id = new_task_ids[result.task_id] = f"erased-{secrets.token_hex(6)}"
        fields = {name: value for name, value in json.loads(result.result).items() if name in _RETAINED_RESULT_FIELDS}
        fields |= {
            "name": "(erased)",
            "task_id": task_id,
            "erased": True,
            "output": "",
            "assertions": [],
            "error": None,
        }
        values: dict[str, object] = {"task_id": task_id, "result": json.dumps(fields)}
        result_repository.update(connection, values, run_id=run_id, position=position)
    if run := run_repository.find_one(connection, id=run_id):
        _replace_task_ids(run, new_task_ids)
        run_repository.update(connection, {"reasons": run.reasons, "comparison": run.comparison}, id=run_id)


def _replace_task_ids(run: EvalRun, new_task_ids: dict[str, str]) -> None:
    for regression in run.comparison["drops"] if run.comparison else ():
        regression["task_id"] = new_task_ids.get(regression["task_id"], regression["task_id"])
    for old_id, new_id in new_task_ids.items():
        run.reasons = [reason.replace(old_id, new_id) for reason in run.reasons]


def vacuum_postgresql(engine: Engine) -> None:
    """Remove the dead rows that no transaction can still see, and renew the statistics, which quote sample values."""
    with closing(engine.raw_connection()) as connection:
        driver_connection: Any = connection.driver_connection
        connection.detach()  # it does not return to the pool in autocommit mode
        driver_connection.autocommit = True
        driver_connection.execute(f"VACUUM (ANALYZE) {', '.join(table.name for table in _TABLES_WITH_TEXT)}")
