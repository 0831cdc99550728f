"""The owners of what providers store between calls: responses, conversations, items and encrypted reasoning."""

import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from hashlib import sha256
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, delete, select, tuple_

from tracelane.store.bulk import insert_many, split_into_batches
from tracelane.store.schema import api_keys, provider_resources

_DELETE_BATCH_SIZE = 2000
_columns = provider_resources.c
_SELECT_OWNERS = select(_columns.id_hash, _columns.tenant_id, _columns.account, _columns.model).where(
    _columns.id_hash.in_(bindparam("id_hashes", expanding=True))
)
_UPSERT_CLAUSE = (
    "ON CONFLICT (id_hash, tenant_id) DO UPDATE SET "
    "account = excluded.account, model = excluded.model, updated_us = excluded.updated_us"
)


class ResourceOwner(NamedTuple):
    tenant_id: str
    account: str | None
    """The `Deployment.account` that has the resource, or None if a translation created it."""
    model: str


class OwnedResources(NamedTuple):
    ids: Collection[str]
    owner: ResourceOwner
    encrypted_contents: Mapping[str, bytes]
    """By id, for the items that no provider stores."""
    trace_id: str
    """The trace whose erasure deletes `encrypted_contents`."""


def insert_resources(connection: Connection, resources: Iterable[OwnedResources]) -> None:
    now_us = time.time_ns() // 1000
    # One statement cannot update a row twice.
    rows_by_key = {}
    for resource_ids, owner, contents, trace_id in resources:
        for resource_id in resource_ids:
            id_hash = _hash_id(resource_id)
            content = contents.get(resource_id)
            rows_by_key[id_hash, owner.tenant_id] = (id_hash, *owner, now_us, content, trace_id if content else None)
    insert_many(connection, provider_resources, list(rows_by_key.values()), _UPSERT_CLAUSE)


def find_owners(connection: Connection, resource_ids: Sequence[str], tenant_id: str) -> dict[str, ResourceOwner]:
    """Return the owner of each recorded id. Some servers repeat ids, so `tenant_id` takes precedence over others."""
    ids_by_hash = {_hash_id(resource_id): resource_id for resource_id in resource_ids}
    owners: dict[str, ResourceOwner] = {}
    for batch in split_into_batches(list(ids_by_hash)):
        for id_hash, *owner_fields in connection.execute(_SELECT_OWNERS, {"id_hashes": batch}).all():
            owner = ResourceOwner(*owner_fields)
            if owner.tenant_id == tenant_id or ids_by_hash[id_hash] not in owners:
                owners[ids_by_hash[id_hash]] = owner
    return owners


def find_contents(connection: Connection, resource_ids: Sequence[str], tenant_id: str) -> dict[str, bytes]:
    """Return the encrypted content of each of `resource_ids` that has one for `tenant_id`."""
    ids_by_hash = {_hash_id(resource_id): resource_id for resource_id in resource_ids}
    statement = select(_columns.id_hash, _columns.encrypted_content).where(
        _columns.tenant_id == tenant_id, _columns.encrypted_content.is_not(None)
    )
    return {
        ids_by_hash[id_hash]: content
        for batch in split_into_batches(list(ids_by_hash))
        for id_hash, content in connection.execute(statement.where(_columns.id_hash.in_(batch))).all()
    }


def has_other_tenant(connection: Connection, tenant_id: str) -> bool:
    """Return whether any key, including a revoked one, belongs to a tenant other than `tenant_id`."""
    return connection.scalar(select(api_keys.c.id).where(api_keys.c.tenant_id != tenant_id).limit(1)) is not None


def delete_expired_resources(connection: Connection, cutoff_us: int) -> int:
    """Delete one batch of the rows that were last written before `cutoff_us`, and return their number."""
    key_columns = (_columns.id_hash, _columns.tenant_id)
    expired_keys = select(*key_columns).where(_columns.updated_us < cutoff_us).limit(_DELETE_BATCH_SIZE)
    return connection.execute(delete(provider_resources).where(tuple_(*key_columns).in_(expired_keys))).rowcount


def delete_contents(connection: Connection, tenant_id: str, trace_ids: Sequence[str]) -> None:
    """Delete the encrypted items that the calls of `trace_ids` produced. `trace_ids` must fit in one statement."""
    connection.execute(
        delete(provider_resources).filter_by(tenant_id=tenant_id).where(_columns.trace_id.in_(trace_ids))
    )


def _hash_id(resource_id: str) -> str:
    # Encrypted reasoning is its own id and takes kilobytes, and a client's id can contain any character.
    return sha256(resource_id.encode(errors="surrogatepass")).hexdigest()[:32]
