"""Datasets, cases and snapshots. A snapshot copies no rows: each case stores the range of snapshots that include it."""

from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import ColumnElement, Connection, delete, or_, select, update

from tracelane.store.bulk import insert_many, split_into_batches
from tracelane.store.repository import Repository
from tracelane.store.schema import dataset_cases, dataset_snapshots, datasets


@dataclass
class Dataset:
    id: str
    tenant_id: str
    name: str
    description: str | None
    created_us: int
    cases: int = 0
    """The number of current cases."""
    characters: int = 0
    """The total length of the current cases' JSON."""
    edits: int = 0
    """The number of writes that have changed the cases."""
    deleted_us: int | None = None


@dataclass
class DatasetCase:
    dataset_id: str
    task_id: str
    added_in: int
    """The number of the first snapshot that includes the case. That snapshot may not exist yet."""
    removed_in: int | None
    """The number of the first later snapshot that excludes the case, or None for a current case."""
    id: str
    position: int
    task: str
    """A `tracelens` task, as JSON."""


@dataclass
class DatasetSnapshot:
    id: str
    dataset_id: str
    number: int
    sha256: str
    cases: int
    edits: int
    """The value of `Dataset.edits` when the dataset last matched this snapshot."""
    created_us: int
    erased_cases: int = 0
    """The number of its cases that were erased after it was frozen. Unless it is 0, `sha256` no longer matches."""


dataset_repository = Repository(datasets, Dataset)
case_repository = Repository(dataset_cases, DatasetCase)
snapshot_repository = Repository(dataset_snapshots, DatasetSnapshot)


def list_cases(
    connection: Connection,
    dataset_id: str,
    snapshot: DatasetSnapshot | None,
    after_position: int = 0,
    limit: int | None = None,
) -> list[DatasetCase]:
    """Return the cases of `snapshot`, or the current cases if it is None, ordered by position."""
    query = (
        case_repository.build_query(dataset_id=dataset_id)
        .where(_build_snapshot_condition(snapshot), dataset_cases.c.position > after_position)
        .order_by(dataset_cases.c.position)
        .limit(limit)
    )
    return case_repository.fetch_all(connection, query)


def get_current_cases(connection: Connection, dataset_id: str, task_ids: Sequence[str]) -> dict[str, DatasetCase]:
    """Return the current cases among `task_ids`, by task id."""
    query = case_repository.build_query(dataset_id=dataset_id, removed_in=None)
    cases: list[DatasetCase] = []
    for batch in split_into_batches(task_ids):
        cases += case_repository.fetch_all(connection, query.where(dataset_cases.c.task_id.in_(batch)))
    return {case.task_id: case for case in cases}


def find_current_cases(connection: Connection, dataset_id: str, search_text: str) -> list[DatasetCase]:
    """Return the current cases whose JSON contains `search_text`, ordered by position."""
    query = (
        case_repository.build_query(dataset_id=dataset_id, removed_in=None)
        .where(dataset_cases.c.task.contains(search_text, autoescape=True))
        .order_by(dataset_cases.c.position)
    )
    return case_repository.fetch_all(connection, query)


def replace_cases(
    connection: Connection,
    dataset_id: str,
    next_snapshot_number: int,
    removed_task_ids: Sequence[str],
    new_cases: Sequence[DatasetCase],
) -> None:
    """Remove `removed_task_ids` from the current cases, and insert `new_cases`.

    The row of a removed case is deleted only if no snapshot includes it.
    """
    columns = dataset_cases.c
    for batch in split_into_batches(removed_task_ids):
        conditions = (columns.dataset_id == dataset_id, columns.task_id.in_(batch), columns.removed_in.is_(None))
        connection.execute(delete(dataset_cases).where(*conditions, columns.added_in == next_snapshot_number))
        connection.execute(update(dataset_cases).where(*conditions).values(removed_in=next_snapshot_number))
    insert_many(connection, dataset_cases, [tuple(vars(case).values()) for case in new_cases])


def find_snapshots_by_hash(connection: Connection, tenant_id: str, sha256: str) -> list[DatasetSnapshot]:
    """Return the snapshots with the hash `sha256` in the tenant's undeleted datasets, newest first."""
    dataset_ids = select(datasets.c.id).filter_by(tenant_id=tenant_id, deleted_us=None)
    query = (
        snapshot_repository.build_query(sha256=sha256, erased_cases=0)
        .where(dataset_snapshots.c.dataset_id.in_(dataset_ids))
        .order_by(dataset_snapshots.c.created_us.desc())
    )
    return snapshot_repository.fetch_all(connection, query)


def _build_snapshot_condition(snapshot: DatasetSnapshot | None) -> ColumnElement[bool]:
    is_current = dataset_cases.c.removed_in.is_(None)
    if snapshot is None:
        return is_current
    was_added = dataset_cases.c.added_in <= snapshot.number
    return was_added & or_(is_current, dataset_cases.c.removed_in > snapshot.number)
