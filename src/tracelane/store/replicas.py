"""The heartbeats of the gateway replicas that share the store."""

from collections.abc import Collection

from sqlalchemy import Connection, delete, select

from tracelane.store.bulk import build_increment_clause, insert_many
from tracelane.store.schema import replicas, reservations


def record_heartbeat(connection: Connection, replica_id: str) -> dict[str, int]:
    """Increment the heartbeat count of `replica_id`, and return the counts of all replicas by id."""
    insert_many(connection, replicas, [(replica_id, 1)], build_increment_clause(replicas))
    return {row.id: row.beats for row in connection.execute(select(replicas))}


def delete_replicas_except(connection: Connection, replica_ids: Collection[str]) -> None:
    """Delete every replica that is not in `replica_ids`, and its budget reservations."""
    connection.execute(delete(reservations).where(reservations.c.replica_id.not_in(replica_ids)))
    connection.execute(delete(replicas).where(replicas.c.id.not_in(replica_ids)))
