"""Group commit: one thread does all writes, and requests that arrive during a commit share the next one's fsync."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from queue import SimpleQueue
from typing import Any, Concatenate

from sqlalchemy import Connection
from sqlalchemy.exc import DataError, DBAPIError, IntegrityError

from tracelane.ledger.chain import LedgerEvent
from tracelane.store.database import Database, acquire_write_lock, build_unavailable_error, describe_error
from tracelane.store.duplicate_calls import mark_duplicate_calls
from tracelane.store.ledger import append_events
from tracelane.store.limits import Charge, add_charges, delete_reservations
from tracelane.store.provider_resources import OwnedResources, insert_resources
from tracelane.store.spans import (
    SpanLogRow,
    SpanRow,
    insert_span_logs,
    insert_spans,
    is_any_span_stored,
    lock_spans,
    select_distinct_spans,
)
from tracelane.store.usage import add_usage
from tracelens.support.errors import ReportedError

_logger = logging.getLogger("tracelane")

_RETRY_INTERVAL_SECONDS = 0.5
_FAILURE_COOLDOWN_SECONDS = 1.0
# In event loop iterations, each of which takes microseconds unless other requests are running.
_MAX_IDLE_ITERATIONS = 2
_MAX_BATCHING_ITERATIONS = 10
_SQLSTATE_CLASS_PROGRAM_LIMIT_EXCEEDED = "54"


@dataclass(slots=True)
class WriteRequest:
    """Writes that are committed atomically."""

    spans: Sequence[SpanRow] = ()
    events: Sequence[LedgerEvent] = ()
    charges: Sequence[Charge] = ()
    released_reservation_ids: Sequence[str] = ()
    operation: Callable[[Connection], Any] | None = None
    """Runs last, under the write lock. Its return value is the request's result."""
    retry_on_failure: bool = False
    """For a record of something that has already happened: retry in the background until the store is available."""
    is_retry: bool = False
    span_logs: Sequence[SpanLogRow] = ()
    resources: Sequence[OwnedResources] = ()
    maintenance: Callable[[Connection], Any] | None = None
    """Runs alone, outside any transaction and lock. A request that has it has nothing else."""


type _PendingWrite = tuple[WriteRequest, asyncio.Future[Any]]


class StoreWriter:
    """Collects write requests on the event loop, and commits them in batches on the writer thread."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self._loop = asyncio.get_running_loop()
        self._batch_queue: SimpleQueue[list[_PendingWrite] | None] = SimpleQueue()
        self._pending_writes: list[_PendingWrite] = []
        self._is_busy = False
        self._last_outage_time = -_FAILURE_COOLDOWN_SECONDS
        self._pending_retry_count = 0
        self._connection = database.open_write_connection()
        self._thread = threading.Thread(target=self._run_writer_thread, name="tracelane-writer", daemon=True)
        self._thread.start()

    @property
    def is_failing(self) -> bool:
        """Whether a retry is pending, or the store was unavailable within `_FAILURE_COOLDOWN_SECONDS`."""
        return self._pending_retry_count > 0 or time.monotonic() - self._last_outage_time < _FAILURE_COOLDOWN_SECONDS

    def write(self, request: WriteRequest) -> asyncio.Future[Any]:
        """Queue `request`, and return a future that resolves to the result of its `operation` once it is durable.

        Canceling the future does not cancel the write.
        """
        future = self._loop.create_future()
        self._pending_writes.append((request, future))
        if not self._is_busy:
            self._is_busy = True
            self._loop.call_soon(self._dispatch_batch)
        return future

    async def run_transaction[**Params, Result](
        self, operation: Callable[Concatenate[Connection, Params], Result], *args: Params.args, **kwargs: Params.kwargs
    ) -> Result:
        """Return `operation(connection, *args, **kwargs)`, run under the write lock and committed.

        If `operation` raises a `ReportedError`, its writes are rolled back and the error propagates.
        """
        request = WriteRequest(operation=lambda connection: operation(connection, *args, **kwargs))
        result: Result = await self.write(request)
        return result

    async def run_maintenance[**Params, Result](
        self, operation: Callable[Concatenate[Connection, Params], Result], *args: Params.args, **kwargs: Params.kwargs
    ) -> Result:
        """Return `operation(connection, *args, **kwargs)`, run between two commits. It begins its own transactions."""
        request = WriteRequest(maintenance=lambda connection: operation(connection, *args, **kwargs))
        result: Result = await self.write(request)
        return result

    async def close(self) -> None:
        """Commit the queued requests, then stop the writer thread."""
        while self._is_busy:
            await asyncio.sleep(0.01)
        self._batch_queue.put(None)
        await asyncio.to_thread(self._thread.join)

    def _dispatch_batch(self, previous_count: int = 0, last_growth_iteration: int = 0, iteration: int = 0) -> None:
        """Pass the pending writes to the writer thread, after waiting a few loop iterations while more arrive.

        Waiting pays because most of a commit's cost does not depend on the batch size.
        """
        pending_count = len(self._pending_writes)
        if pending_count > previous_count:
            last_growth_iteration = iteration
        if pending_count and iteration < min(last_growth_iteration + _MAX_IDLE_ITERATIONS, _MAX_BATCHING_ITERATIONS):
            self._loop.call_soon(self._dispatch_batch, pending_count, last_growth_iteration, iteration + 1)
            return
        batch = self._pending_writes
        self._pending_writes = []
        self._is_busy = bool(batch)
        if batch:
            self._batch_queue.put(batch)

    def _complete_batch(self, batch: list[_PendingWrite], results: list[Any]) -> None:
        self._dispatch_batch()
        for (request, future), result in zip(batch, results, strict=True):
            if request.is_retry:
                self._pending_retry_count -= 1
            if request.retry_on_failure and isinstance(result, Exception):
                self._pending_retry_count += 1
                self._loop.call_later(_RETRY_INTERVAL_SECONDS, self._retry_write, request, _is_outage(result))
            if not future.done():
                _resolve_future(future, result)

    def _retry_write(self, request: WriteRequest, was_outage: bool) -> None:
        if not was_outage:
            # The spans or events caused the failure. Retry once without them, to settle the charge and reservation.
            request = replace(request, spans=(), events=(), retry_on_failure=False)
        future = self.write(replace(request, is_retry=True))
        future.cancel()  # no caller awaits a retry

    def _run_writer_thread(self) -> None:
        with self._connection as connection:
            while batch := self._batch_queue.get():
                requests = [request for request, _ in batch if not request.maintenance]
                results = self._commit_requests(connection, requests) if requests else []
                for index, (request, _) in enumerate(batch):
                    if request.maintenance:
                        results.insert(index, _run_maintenance(connection, request.maintenance))
                self._loop.call_soon_threadsafe(self._complete_batch, batch, results)

    def _commit_requests(self, connection: Connection, requests: list[WriteRequest]) -> list[Any]:
        """Commit `requests` in one transaction, and return the result or the exception of each."""
        try:
            with connection.begin():
                return _execute_requests(connection, requests)
        except Exception as error:
            if _is_outage(error):
                self._last_outage_time = time.monotonic()
                if connection.dialect.name == "postgresql":
                    connection.invalidate()  # after a failover, this connection may point to a standby
            elif len(requests) > 1:
                # Commit each request separately, so that only the one that caused the error fails.
                return [self._commit_requests(connection, [request])[0] for request in requests]
            if not isinstance(error, ReportedError):
                _logger.error("A write to the store failed: %s", describe_error(error))
            return [error] * len(requests)


def _run_maintenance(connection: Connection, operation: Callable[[Connection], Any]) -> Any:
    """Return the result or the exception of `operation`. Its failure is no outage: calls can still be recorded."""
    try:
        return operation(connection)
    except Exception as error:
        _logger.error("Maintenance of the store failed: %s", describe_error(error))
        return error


def _resolve_future(future: asyncio.Future[Any], result: object) -> None:
    if isinstance(result, ReportedError):
        future.set_exception(result)
    elif isinstance(result, Exception):
        future.set_exception(build_unavailable_error())
    else:
        future.set_result(result)


def _is_outage(error: Exception) -> bool:
    """Return whether `error` is a failure of the disk or database server, not one caused by a request's data."""
    if not isinstance(error, DBAPIError) or isinstance(error, DataError | IntegrityError):
        return False
    sqlstate = getattr(error.orig, "sqlstate", None) or ""
    return not sqlstate.startswith(_SQLSTATE_CLASS_PROGRAM_LIMIT_EXCEEDED)


def _execute_requests(connection: Connection, requests: list[WriteRequest]) -> list[Any]:
    if any(request.spans or request.span_logs for request in requests):
        lock_spans(connection)
    if any(request.is_retry for request in requests):
        acquire_write_lock(connection)
        requests = [WriteRequest() if _is_already_committed(connection, request) else request for request in requests]
    # Spans are most of the work and need no ordering, so replicas insert them concurrently, before the lock.
    spans = select_distinct_spans(span for request in requests for span in request.spans)
    new_calls = insert_spans(connection, spans)
    insert_span_logs(connection, [record for request in requests for record in request.span_logs])
    acquire_write_lock(connection)
    add_usage(connection, new_calls)
    mark_duplicate_calls(connection, spans)
    append_events(connection, (event for request in requests for event in request.events))
    add_charges(connection, (charge for request in requests for charge in request.charges))
    insert_resources(connection, (resources for request in requests for resources in request.resources))
    reservation_ids = [reservation_id for request in requests for reservation_id in request.released_reservation_ids]
    delete_reservations(connection, reservation_ids)
    return [request.operation(connection) if request.operation else None for request in requests]


def _is_already_committed(connection: Connection, request: WriteRequest) -> bool:
    """Return whether `request` retries a commit that succeeded although its acknowledgment never arrived."""
    return request.is_retry and is_any_span_stored(connection, request.spans)
