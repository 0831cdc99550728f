"""Detects replicas that have stopped, releases their budget reservations, and aborts their eval runs."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress
from uuid import uuid4

from sqlalchemy import Connection

from tracelane.errors import GatewayError
from tracelane.evals.lifecycle import abort_orphaned_runs
from tracelane.store.replicas import delete_replicas_except, record_heartbeat
from tracelane.store.writer import StoreWriter

_HEARTBEAT_INTERVAL_SECONDS = 1.0
_MISSED_HEARTBEAT_LIMIT = 12


@asynccontextmanager
async def register_replica(writer: StoreWriter, is_store_shared: bool) -> AsyncIterator[str]:
    """Yield this process's replica id, and send heartbeats for as long as the context is open."""
    replica_id = str(uuid4())
    if not is_store_shared:  # no other replica can be running
        await writer.run_transaction(_remove_expired_replicas, ())
        yield replica_id
        return
    heartbeat = _Heartbeat(replica_id)
    await writer.run_transaction(heartbeat.send)
    heartbeat_task = asyncio.create_task(heartbeat.send_periodically(writer))
    try:
        yield replica_id
    finally:
        heartbeat_task.cancel()
        with suppress(GatewayError):  # the other replicas will detect the missed heartbeats
            await writer.run_transaction(_deregister_replica, replica_id)


class _Heartbeat:
    """Counts missed heartbeats against this replica's own instead of a clock, so a store outage expires no replica."""

    def __init__(self, replica_id: str) -> None:
        self._replica_id = replica_id
        self._heartbeat_counts: dict[str, int] = {}
        self._missed_counts: Counter[str] = Counter()

    async def send_periodically(self, writer: StoreWriter) -> None:
        while True:
            await asyncio.sleep(_HEARTBEAT_INTERVAL_SECONDS)
            try:
                await writer.run_transaction(self.send)
            except GatewayError:
                self._missed_counts.clear()

    def send(self, connection: Connection) -> None:
        """Record one heartbeat, and remove the replicas that have missed `_MISSED_HEARTBEAT_LIMIT` in a row."""
        previous_counts = self._heartbeat_counts
        self._heartbeat_counts = record_heartbeat(connection, self._replica_id)
        missed_counts: Counter[str] = Counter()
        for replica_id, heartbeat_count in self._heartbeat_counts.items():
            if replica_id != self._replica_id and previous_counts.get(replica_id) == heartbeat_count:
                missed_counts[replica_id] = self._missed_counts[replica_id] + 1
        self._missed_counts = missed_counts
        live_replica_ids = [
            replica_id for replica_id in self._heartbeat_counts if missed_counts[replica_id] < _MISSED_HEARTBEAT_LIMIT
        ]
        _remove_expired_replicas(connection, live_replica_ids)


def _deregister_replica(connection: Connection, replica_id: str) -> None:
    _remove_expired_replicas(connection, record_heartbeat(connection, replica_id).keys() - {replica_id})


def _remove_expired_replicas(connection: Connection, live_replica_ids: Collection[str]) -> None:
    delete_replicas_except(connection, list(live_replica_ids))
    abort_orphaned_runs(connection, live_replica_ids)
