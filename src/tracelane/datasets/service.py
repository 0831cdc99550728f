"""Creating, finding, deleting and freezing datasets, and their JSON representations."""

from typing import Any
from uuid import uuid4

from sqlalchemy import Connection

from tracelane.errors import GatewayError
from tracelane.prompts.schemas import FreeText, Label
from tracelane.store.database import Database
from tracelane.store.datasets import Dataset, DatasetSnapshot, dataset_repository, list_cases, snapshot_repository
from tracelane.store.prompts import policy_repository
from tracelane.store.repository import get_time_us
from tracelane.store.writer import StoreWriter
from tracelens.core.provenance import hash_tasks
from tracelens.core.record import Record
from tracelens.core.task import Task


class CreateDatasetRequest(Record):
    name: Label
    description: FreeText | None = None


def create_dataset(connection: Connection, tenant_id: str, request: CreateDatasetRequest) -> Dataset:
    dataset = Dataset(str(uuid4()), tenant_id, request.name, request.description, created_us=get_time_us())
    dataset_repository.insert(connection, dataset)
    return dataset


def get_or_create_dataset(connection: Connection, tenant_id: str, request: CreateDatasetRequest) -> Dataset:
    """Return the dataset named `request.name`, or a new one. Raise `GatewayError` if several have that name."""
    datasets = _find_datasets(connection, tenant_id, request.name)
    if len(datasets) > 1:
        raise GatewayError("dataset_ambiguous", f"{len(datasets)} datasets are named {request.name!r}.")
    return datasets[0] if datasets else create_dataset(connection, tenant_id, request)


def get_dataset(connection: Connection, tenant_id: str, dataset_id: str) -> Dataset:
    """Return the dataset `dataset_id`. Raise `GatewayError` if it does not exist or is deleted."""
    if dataset := dataset_repository.find_one(connection, tenant_id=tenant_id, id=dataset_id.lower(), deleted_us=None):
        return dataset
    raise GatewayError("dataset_not_found", f"There is no dataset {dataset_id[:64]}. See `tlane dataset list`.")


def list_datasets(connection: Connection, tenant_id: str, name: str | None = None) -> list[dict[str, Any]]:
    """Return the serialized datasets, newest first. `name` filters them unless None."""
    return [serialize_dataset(connection, dataset) for dataset in _find_datasets(connection, tenant_id, name)]


def describe_dataset(connection: Connection, tenant_id: str, dataset_id: str) -> dict[str, Any]:
    """Return the serialized dataset `dataset_id`."""
    return serialize_dataset(connection, get_dataset(connection, tenant_id, dataset_id))


def delete_dataset(connection: Connection, tenant_id: str, dataset_id: str) -> None:
    """Soft-delete the dataset. Its snapshots remain, because eval runs and the ledger refer to them."""
    dataset = get_dataset(connection, tenant_id, dataset_id)
    if policy := policy_repository.find_one(connection, tenant_id=tenant_id, dataset_id=dataset.id):
        message = f"The {policy.env} policy of {policy.prompt} requires this dataset. Change the policy first."
        raise GatewayError("dataset_in_use", message)
    dataset_repository.update(connection, {"deleted_us": get_time_us()}, id=dataset.id)


def find_latest_snapshot(connection: Connection, dataset: Dataset) -> DatasetSnapshot | None:
    snapshots = snapshot_repository.list_descending(connection, "number", 1, dataset_id=dataset.id)
    return snapshots[0] if snapshots else None


def get_snapshot(connection: Connection, dataset: Dataset, reference: str | None) -> DatasetSnapshot:
    """Return the snapshot whose id or number is `reference`, or the latest if None.

    Raise `GatewayError` if it is absent, or if an erasure has altered it.
    """
    snapshot = _resolve_snapshot(connection, dataset, reference)
    if snapshot.erased_cases:
        raise GatewayError(
            "dataset_not_frozen",
            f"Snapshot {snapshot.number} of {dataset.name} no longer matches its hash, because an erasure removed "
            f"{snapshot.erased_cases:,} of its cases. Run `tlane dataset freeze`, and use the new snapshot.",
        )
    return snapshot


def _resolve_snapshot(connection: Connection, dataset: Dataset, reference: str | None) -> DatasetSnapshot:
    if reference is None:
        if snapshot := find_latest_snapshot(connection, dataset):
            return snapshot
        raise GatewayError("dataset_not_frozen", f"{dataset.name} has no snapshot. Run `tlane dataset freeze`.")
    for snapshot in snapshot_repository.list_descending(connection, "number", dataset_id=dataset.id):
        if reference.lower() in (snapshot.id, str(snapshot.number)):
            return snapshot
    raise GatewayError("snapshot_not_found", f"{dataset.name} has no snapshot {reference[:64]}.")


def list_snapshots(connection: Connection, tenant_id: str, dataset_id: str) -> list[dict[str, Any]]:
    """Return the serialized snapshots of `dataset_id`, newest first."""
    dataset = get_dataset(connection, tenant_id, dataset_id)
    snapshots = snapshot_repository.list_descending(connection, "number", dataset_id=dataset.id)
    return [serialize_snapshot(snapshot) for snapshot in snapshots]


async def freeze_dataset(database: Database, writer: StoreWriter, tenant_id: str, dataset_id: str) -> dict[str, Any]:
    """Return a serialized snapshot of the current cases. Its `created` field is False if the latest one matches.

    This uses optimistic concurrency: hashing is too slow to run under the write lock, so it repeats after an edit.
    """
    while True:
        dataset, cases_sha256 = await database.read(_hash_current_cases, tenant_id, dataset_id)
        if serialized_snapshot := await writer.run_transaction(_store_snapshot, dataset, cases_sha256):
            return serialized_snapshot


def serialize_dataset(connection: Connection, dataset: Dataset) -> dict[str, Any]:
    latest_snapshot = find_latest_snapshot(connection, dataset)
    frozen_edit_count = latest_snapshot.edits if latest_snapshot else 0
    return {
        "dataset_id": dataset.id,
        "name": dataset.name,
        "description": dataset.description,
        "items": dataset.cases,
        "created_at_ms": dataset.created_us // 1000,
        "newest_snapshot": serialize_snapshot(latest_snapshot) if latest_snapshot else None,
        "has_unfrozen_changes": dataset.edits != frozen_edit_count,
    }


def serialize_snapshot(snapshot: DatasetSnapshot) -> dict[str, Any]:
    return {
        "snapshot_id": snapshot.id,
        "number": snapshot.number,
        "item_count": snapshot.cases,
        "erased_item_count": snapshot.erased_cases,
        "sha256_hex": snapshot.sha256,
        "created_at_ms": snapshot.created_us // 1000,
    }


def _find_datasets(connection: Connection, tenant_id: str, name: str | None) -> list[Dataset]:
    filters = {"tenant_id": tenant_id, "deleted_us": None}
    if name is not None:
        filters["name"] = name
    return dataset_repository.list_descending(connection, "created_us", **filters)


def _hash_current_cases(connection: Connection, tenant_id: str, dataset_id: str) -> tuple[Dataset, str]:
    dataset = get_dataset(connection, tenant_id, dataset_id)
    if not dataset.cases:
        raise GatewayError("dataset_empty", f"{dataset.name} has no cases to freeze.")
    cases = list_cases(connection, dataset.id, snapshot=None)
    # This is the hash of a `tracelens` eval set, so a published run can be matched to the snapshot that it used.
    cases_sha256, _ = hash_tasks(Task.model_validate_json(case.task) for case in cases)
    return dataset, cases_sha256


def _store_snapshot(connection: Connection, dataset: Dataset, cases_sha256: str) -> dict[str, Any] | None:
    """Return the serialized snapshot, or None if the cases have changed since `dataset` was read."""
    if get_dataset(connection, dataset.tenant_id, dataset.id).edits != dataset.edits:
        return None
    latest_snapshot = find_latest_snapshot(connection, dataset)
    if latest_snapshot and latest_snapshot.sha256 == cases_sha256 and not latest_snapshot.erased_cases:
        snapshot_repository.update(connection, {"edits": dataset.edits}, id=latest_snapshot.id)
        return serialize_snapshot(latest_snapshot) | {"created": False}
    snapshot = DatasetSnapshot(
        id=str(uuid4()),
        dataset_id=dataset.id,
        number=latest_snapshot.number + 1 if latest_snapshot else 1,
        sha256=cases_sha256,
        cases=dataset.cases,
        edits=dataset.edits,
        created_us=get_time_us(),
    )
    snapshot_repository.insert(connection, snapshot)
    return serialize_snapshot(snapshot) | {"created": True}
