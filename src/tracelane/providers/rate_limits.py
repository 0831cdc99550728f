"""A deployment's limits on requests and tokens per minute. They are counted in the store, so replicas share them."""

import time
from collections import Counter
from collections.abc import Callable
from math import ceil
from typing import NamedTuple

from sqlalchemy import Connection

from tracelane.errors import GatewayError
from tracelane.store.limits import add_admission_counts, get_admission_counts
from tracelane.store.writer import StoreWriter, WriteRequest

_WINDOW_SECONDS = 60


class DeploymentRateLimit(NamedTuple):
    """A call's tokens are known only when it ends, so running calls can exceed `tpm`."""

    id: str
    """The same in every process that has the same config."""
    rpm: int | None
    tpm: int | None

    def get_counter_id(self, unit: str) -> str:
        """Return the id under which `unit` is counted, beside the ids of API keys."""
        return f"deployment:{self.id}:{unit}"


class _Exhaustion(NamedTuple):
    message: str
    available_at_s: int


class DeploymentLimiter:
    def __init__(self, writer: StoreWriter, wall_clock: Callable[[], float] = time.time) -> None:
        self._writer = writer
        self._wall_clock = wall_clock
        self._exhaustions: dict[str, _Exhaustion] = {}

    async def admit(self, rate_limit: DeploymentRateLimit) -> None:
        """Count one request, or raise `model_rate_limited` if either limit is reached."""
        # Counts only expire, so an exhausted limit needs no query until then.
        exhaustion = self._exhaustions.get(rate_limit.id)
        if exhaustion is None or exhaustion.available_at_s <= self._wall_clock():
            exhaustion = await self._writer.run_transaction(self._count_request, rate_limit)
        if exhaustion:
            self._exhaustions[rate_limit.id] = exhaustion
            delay_seconds = min(max(ceil(exhaustion.available_at_s - self._wall_clock()), 1), _WINDOW_SECONDS)
            raise GatewayError("model_rate_limited", exhaustion.message, retry_after=delay_seconds)

    def add_tokens(self, rate_limit: DeploymentRateLimit, token_count: int) -> None:
        """Queue the count of a finished attempt's tokens. It joins the commit of the call's record."""
        if not rate_limit.tpm:
            return
        now_s = int(self._wall_clock())
        counts = Counter({rate_limit.get_counter_id("tokens"): token_count})
        request = WriteRequest(operation=lambda connection: add_admission_counts(connection, now_s, counts))
        self._writer.write(request).cancel()  # discards the future, but the write proceeds

    def _count_request(self, connection: Connection, rate_limit: DeploymentRateLimit) -> _Exhaustion | None:
        now_s = int(self._wall_clock())
        limits = {unit: limit for unit, limit in (("requests", rate_limit.rpm), ("tokens", rate_limit.tpm)) if limit}
        counter_ids = [rate_limit.get_counter_id(unit) for unit in limits]
        counts = get_admission_counts(connection, counter_ids, now_s - _WINDOW_SECONDS)
        for unit, limit in limits.items():
            if available_at_s := _find_available_time(counts[rate_limit.get_counter_id(unit)], limit):
                return _Exhaustion(f"This model takes {limit} {unit} a minute.", available_at_s)
        if rate_limit.rpm:
            add_admission_counts(connection, now_s, Counter([rate_limit.get_counter_id("requests")]))
        return None


def _find_available_time(counts_by_second: Counter[int], limit: int) -> int | None:
    """Return the Unix time at which the window's total is below `limit`, or None if it already is."""
    total = counts_by_second.total()
    available_at_s = None
    for second, count in sorted(counts_by_second.items()):
        if total < limit:
            break
        total -= count
        available_at_s = second + _WINDOW_SECONDS + 1
    return available_at_s
