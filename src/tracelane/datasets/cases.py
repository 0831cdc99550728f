"""Adding, updating, deleting and reading a dataset's cases. A case is a `tracelens` task."""

from collections.abc import Sequence
from typing import Any
from uuid import UUID, uuid5

from pydantic import Field
from sqlalchemy import Connection

from tracelane.datasets.case_encoding import SOURCE_KEYS, EncodedCase, encode_new_case
from tracelane.datasets.service import get_dataset, get_snapshot
from tracelane.errors import GatewayError
from tracelane.store.datasets import (
    Dataset,
    DatasetCase,
    case_repository,
    dataset_repository,
    get_current_cases,
    list_cases,
    replace_cases,
    snapshot_repository,
)
from tracelens.core.expected_columns import is_expected_column
from tracelens.core.record import Record
from tracelens.core.task import Task, TaskExpectation
from tracelens.loaders.base import serialize_task
from tracelens.support.validation import validate_model

MAX_CASES = 100_000
_MAX_DATASET_CHARACTERS = 2**29


class UpdateCaseRequest(Record):
    """A partial update: a field that the request omits is unchanged."""

    expected_output: Any = None
    metadata: dict[str, Any] = Field(default_factory=dict)
    assertions: list[Any] = Field(default_factory=list)


def compute_item_id(dataset_id: str, task_id: str) -> str:
    """Return the id by which the API identifies a case."""
    return str(uuid5(UUID(dataset_id), task_id))


def upsert_cases(
    connection: Connection, tenant_id: str, dataset_id: str, encoded_cases: Sequence[EncodedCase]
) -> dict[str, int]:
    """Add `encoded_cases`, replacing cases with the same task id. Return the added, updated and deduped counts."""
    dataset = get_dataset(connection, tenant_id, dataset_id)
    task_json_by_id = dict(encoded_cases)
    current_cases = get_current_cases(connection, dataset.id, list(task_json_by_id))
    next_snapshot_number = snapshot_repository.get_next_number(connection, "number", dataset_id=dataset.id)
    next_position = case_repository.get_next_number(connection, "position", dataset_id=dataset.id)
    new_cases = []
    for position, (task_id, task_json) in enumerate(task_json_by_id.items(), next_position):
        current_case = current_cases.get(task_id)
        if current_case and current_case.task == task_json:
            continue
        new_case = DatasetCase(
            dataset_id=dataset.id,
            task_id=task_id,
            added_in=next_snapshot_number,
            removed_in=None,
            id=compute_item_id(dataset.id, task_id),
            position=current_case.position if current_case else position,
            task=task_json,
        )
        new_cases.append(new_case)
    replaced_cases = [current_cases[case.task_id] for case in new_cases if case.task_id in current_cases]
    _apply_changes(connection, dataset, replaced_cases, new_cases)
    return {
        "added": len(new_cases) - len(replaced_cases),
        "updated": len(replaced_cases),
        "deduped": len(encoded_cases) - len(new_cases),
    }


def update_case(
    connection: Connection, tenant_id: str, dataset_id: str, reference: str, request: UpdateCaseRequest
) -> None:
    """Apply `request` to the case whose task id or item id is `reference`."""
    dataset = get_dataset(connection, tenant_id, dataset_id)
    task = Task.model_validate_json(_get_case(connection, dataset, reference).task)
    sets_expected_output = "expected_output" in request.model_fields_set
    expected_output = request.expected_output if sets_expected_output else task.expected_output
    if "metadata" in request.model_fields_set:
        # Erasing a trace finds its cases by these keys.
        task.metadata = request.metadata | {key: task.metadata[key] for key in SOURCE_KEYS if key in task.metadata}
    if "assertions" in request.model_fields_set:
        task = validate_model(Task, serialize_task(task) | {"assertions": request.assertions}, "the case")
    # `Task.expected_output` falls back to a metadata column, so replacing the metadata can change it too.
    if task.expected_output != expected_output and (sets_expected_output or expected_output is not None):
        set_expected_output(task, expected_output)
    upsert_cases(connection, tenant_id, dataset_id, [encode_new_case(task, "the case")])


def delete_case(connection: Connection, tenant_id: str, dataset_id: str, reference: str) -> None:
    """Remove the case whose task id or item id is `reference`. Existing snapshots retain it."""
    dataset = get_dataset(connection, tenant_id, dataset_id)
    _apply_changes(connection, dataset, removed_cases=[_get_case(connection, dataset, reference)], new_cases=[])


def read_cases(
    connection: Connection,
    tenant_id: str,
    dataset_id: str,
    snapshot_reference: str | None,
    after_position: int = 0,
    limit: int | None = None,
) -> tuple[list[DatasetCase], int]:
    """Return a page of a snapshot's cases and their total. Without `snapshot_reference`, use the current cases."""
    dataset = get_dataset(connection, tenant_id, dataset_id)
    snapshot = get_snapshot(connection, dataset, snapshot_reference) if snapshot_reference else None
    total_count = snapshot.cases if snapshot else dataset.cases
    return list_cases(connection, dataset.id, snapshot, after_position, limit), total_count


def _get_case(connection: Connection, dataset: Dataset, reference: str) -> DatasetCase:
    for column in ("task_id", "id"):
        if case := case_repository.find_one(connection, dataset_id=dataset.id, removed_in=None, **{column: reference}):
            return case
    raise GatewayError("item_not_found", f"{dataset.name} has no case {reference[:80]!r}.")


def set_expected_output(task: Task, expected_output: Any) -> None:
    task.expectation = task.expectation or TaskExpectation()
    task.expectation.expected_output = expected_output
    if expected_output is None:  # also clear the metadata column that a CSV import sets
        task.metadata = {name: value for name, value in task.metadata.items() if not is_expected_column(name)}


def _apply_changes(
    connection: Connection, dataset: Dataset, removed_cases: Sequence[DatasetCase], new_cases: Sequence[DatasetCase]
) -> None:
    """Write the changes and update the dataset's counters. Raise `GatewayError` if it would exceed a size limit."""
    case_count = dataset.cases + len(new_cases) - len(removed_cases)
    character_count = dataset.characters + _count_characters(new_cases) - _count_characters(removed_cases)
    if case_count > MAX_CASES or character_count > _MAX_DATASET_CHARACTERS:
        raise GatewayError("dataset_full", f"A dataset may have {MAX_CASES:,} cases and 512 MiB. Split it.")
    if not removed_cases and not new_cases:
        return
    next_snapshot_number = snapshot_repository.get_next_number(connection, "number", dataset_id=dataset.id)
    replace_cases(connection, dataset.id, next_snapshot_number, [case.task_id for case in removed_cases], new_cases)
    dataset_repository.update(
        connection, {"cases": case_count, "characters": character_count, "edits": dataset.edits + 1}, id=dataset.id
    )


def _count_characters(cases: Sequence[DatasetCase]) -> int:
    return sum(len(case.task) for case in cases)
