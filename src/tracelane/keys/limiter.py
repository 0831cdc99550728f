"""A key's rate limit and monthly budget. Both are enforced in the store, so they apply across replicas and restarts.

A call's cost is known only when it ends, so its maximum cost is reserved until then. A call is admitted only if the
spent and reserved amounts together are below the budget. At any concurrency, at most one call can therefore exceed it.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from math import ceil
from typing import Any, NamedTuple

from sqlalchemy import Connection

from tracelane.errors import GatewayError
from tracelane.providers.rate_limits import DeploymentLimiter
from tracelane.store import limits as limit_store
from tracelane.store.keys import ApiKey
from tracelane.store.writer import StoreWriter, WriteRequest
from tracelens.core.record import generate_id
from tracelens.llm.pricing import NANO_USD_PER_USD

RESERVATION_TIMEOUT_SECONDS = 30

_RATE_WINDOW_SECONDS = 60
# A settlement on this replica wakes the waiting calls. One on another replica is noticed only by polling.
_RESERVATION_POLL_INTERVAL_SECONDS = 0.2
_BUDGET_HELD_RETRY_AFTER_SECONDS = 5


class _AdmissionRequest(NamedTuple):
    api_key: ApiKey
    is_rate_limited: bool
    """Whether the request counts against `api_key.rate_limit_rpm`."""
    reservation_id: str | None
    max_cost_nano_usd: int


type _PendingAdmission = tuple[_AdmissionRequest, asyncio.Future[GatewayError | None]]


class Limiter:
    def __init__(
        self,
        writer: StoreWriter,
        replica_id: str,
        wall_clock: Callable[[], float] = time.time,
        monotonic_clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.deployments = DeploymentLimiter(writer, wall_clock)
        self._writer = writer
        self._replica_id = replica_id
        self._wall_clock = wall_clock
        self._monotonic_clock = monotonic_clock
        self._pending_admissions: list[_PendingAdmission] = []
        self._batch_task: asyncio.Task[None] | None = None
        self._settlement_event = asyncio.Event()
        self._max_cost_by_key: Counter[str] = Counter()
        self._rate_limited_until: dict[str, float] = {}

    def check_cached_rate_limit(self, api_key: ApiKey) -> None:
        """Raise `rate_limit_exceeded` if an earlier rejection still applies.

        This needs neither the request body nor the store, so a flood of requests is cheap to reject.
        """
        if not api_key.rate_limit_rpm:
            return
        delay_seconds = self._rate_limited_until.get(api_key.id, 0) - self._monotonic_clock()
        if delay_seconds > 0:
            raise _build_rate_limit_error(api_key, delay_seconds)

    async def admit(self, api_key: ApiKey, max_cost_nano_usd: int | None = None) -> str | None:
        """Count the request against `api_key.rate_limit_rpm`, and reserve `max_cost_nano_usd` unless it is None.

        Return the reservation id to pass to `settle`. While running calls have reserved the remaining budget, wait
        for up to `RESERVATION_TIMEOUT_SECONDS`. Raise `rate_limit_exceeded`, `budget_exceeded` or `budget_held`.
        """
        is_rate_limited = bool(api_key.rate_limit_rpm)
        reservation_id = None if max_cost_nano_usd is None else generate_id()
        deadline = self._monotonic_clock() + RESERVATION_TIMEOUT_SECONDS
        while True:
            # If an earlier call cost more than its estimated maximum, so might this one.
            amount_nano_usd = max(max_cost_nano_usd or 0, self._max_cost_by_key[api_key.id])
            error = await self._submit(_AdmissionRequest(api_key, is_rate_limited, reservation_id, amount_nano_usd))
            if error is None:
                return reservation_id
            if error.code == "rate_limit_exceeded":
                self._rate_limited_until[api_key.id] = self._monotonic_clock() + (error.retry_after or 1) - 1
            if error.code != "budget_held" or self._monotonic_clock() > deadline:
                raise error
            is_rate_limited = False  # the first submission counted it
            with suppress(TimeoutError):
                await asyncio.wait_for(self._settlement_event.wait(), _RESERVATION_POLL_INTERVAL_SECONDS)

    def settle(self, reservation_id: str | None, write_request: WriteRequest) -> asyncio.Future[Any]:
        """Write a call's record, and release `reservation_id` in the same transaction."""
        write_request.retry_on_failure = True
        if reservation_id is None:
            return self._writer.write(write_request)
        for charge in write_request.charges:
            self._max_cost_by_key[charge.key_id] = max(self._max_cost_by_key[charge.key_id], charge.nano_usd)
        write_request.released_reservation_ids = [reservation_id]
        write_future = self._writer.write(write_request)
        write_future.add_done_callback(self._notify_waiters)
        return write_future

    def _release_reservation(self, reservation_id: str) -> None:
        self.settle(reservation_id, WriteRequest()).cancel()  # discards the future, but the write proceeds

    def _notify_waiters(self, _write_future: object) -> None:
        self._settlement_event.set()
        self._settlement_event.clear()

    async def _submit(self, request: _AdmissionRequest) -> GatewayError | None:
        """Add `request` to the next batch, and return its rejection, or None if it is admitted."""
        future = asyncio.Future[GatewayError | None]()
        self._pending_admissions.append((request, future))
        if self._batch_task is None:
            self._batch_task = asyncio.create_task(self._process_batches())
        try:
            return await future
        except asyncio.CancelledError:
            if request.reservation_id and future.done() and not future.cancelled():
                self._release_reservation(request.reservation_id)
            raise

    async def _process_batches(self) -> None:
        """Evaluate the requests that arrive during one transaction together in the next, with shared queries."""
        while self._pending_admissions:
            batch = self._pending_admissions
            self._pending_admissions = []
            await self._process_batch(batch)
        self._batch_task = None

    async def _process_batch(self, batch: list[_PendingAdmission]) -> None:
        requests = [request for request, _ in batch]
        is_commit_unknown = False
        try:
            errors = await self._writer.run_transaction(self._evaluate_requests, requests)
        except GatewayError as store_error:
            errors = [store_error for _ in batch]
            is_commit_unknown = True
        for (request, future), error in zip(batch, errors, strict=True):
            if request.reservation_id and (is_commit_unknown or future.cancelled()):
                self._release_reservation(request.reservation_id)
            if not future.cancelled():
                future.set_result(error)

    def _evaluate_requests(
        self, connection: Connection, requests: Sequence[_AdmissionRequest]
    ) -> list[GatewayError | None]:
        """Store the counts and reservations of the admitted `requests`, and return each one's rejection or None."""
        now = self._wall_clock()
        month = _format_month(int(now) // 3600)
        rate_limited_key_ids = list({request.api_key.id for request in requests if request.is_rate_limited})
        budgeted_key_ids = list({request.api_key.id for request in requests if request.reservation_id})
        window_counts = limit_store.get_admission_counts(
            connection, rate_limited_key_ids, int(now) - _RATE_WINDOW_SECONDS
        )
        spent, reserved = limit_store.get_spent_and_reserved(connection, budgeted_key_ids, month)
        new_counts = Counter[str]()
        new_reservations = []
        errors: list[GatewayError | None] = []
        for api_key, is_rate_limited, reservation_id, max_cost_nano_usd in requests:
            error = None
            if is_rate_limited:
                error = _check_rate_limit(api_key, window_counts[api_key.id], new_counts[api_key.id], now)
                if error is None:
                    new_counts[api_key.id] += 1
            if reservation_id and error is None:
                error = _check_budget(api_key, spent[api_key.id], reserved[api_key.id], month)
                if error is None:
                    amount_nano_usd = min(max_cost_nano_usd, _get_budget_nano_usd(api_key))
                    new_reservations.append((reservation_id, api_key.id, self._replica_id, amount_nano_usd))
                    reserved[api_key.id] += amount_nano_usd
            errors.append(error)
        limit_store.add_admission_counts(connection, int(now), new_counts)
        limit_store.insert_reservations(connection, new_reservations)
        return errors


def require_remaining_budget(connection: Connection, api_key: ApiKey) -> None:
    """Raise `budget_exceeded` if `api_key` has spent its budget for this month."""
    if api_key.budget_usd_monthly is None:
        return
    month = get_current_month()
    spent, _ = limit_store.get_spent_and_reserved(connection, [api_key.id], month)
    if error := _check_budget(api_key, spent[api_key.id], 0, month):
        raise error


def get_current_month() -> str:
    """Return the month in UTC as `YYYY-MM`."""
    return _format_month(int(time.time()) // 3600)


@lru_cache(maxsize=1)
def _format_month(hours_since_epoch: int) -> str:
    return time.strftime("%Y-%m", time.gmtime(hours_since_epoch * 3600))


def _get_budget_nano_usd(api_key: ApiKey) -> int:
    return round((api_key.budget_usd_monthly or 0) * NANO_USD_PER_USD)


def _check_rate_limit(
    api_key: ApiKey, counts_by_second: Counter[int], batch_count: int, now: float
) -> GatewayError | None:
    if counts_by_second.total() + batch_count < (api_key.rate_limit_rpm or 0):
        return None
    oldest_second = min(counts_by_second, default=now)
    return _build_rate_limit_error(api_key, oldest_second + (_RATE_WINDOW_SECONDS + 1) - now)


def _check_budget(api_key: ApiKey, spent_nano_usd: int, reserved_nano_usd: int, month: str) -> GatewayError | None:
    budget_nano_usd = _get_budget_nano_usd(api_key)
    if spent_nano_usd >= budget_nano_usd:
        budget_usd = budget_nano_usd / NANO_USD_PER_USD
        return GatewayError("budget_exceeded", f"This key has spent its ${budget_usd:g} for {month}.")
    if spent_nano_usd + reserved_nano_usd >= budget_nano_usd:
        message = "This key's remaining budget is reserved by calls that are still running."
        return GatewayError("budget_held", message, retry_after=_BUDGET_HELD_RETRY_AFTER_SECONDS)
    return None


def _build_rate_limit_error(api_key: ApiKey, delay_seconds: float) -> GatewayError:
    message = f"This key may make {api_key.rate_limit_rpm} requests a minute."
    return GatewayError("rate_limit_exceeded", message, retry_after=min(ceil(delay_seconds), _RATE_WINDOW_SECONDS))
