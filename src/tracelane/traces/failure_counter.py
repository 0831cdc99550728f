"""Counts rejected calls and failed attempts in memory, so that a flood of them costs one write per second."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from tracelane.errors import GatewayError
from tracelane.store.keys import ApiKey
from tracelane.store.usage import MINUTE_SECONDS, FailureKey, add_failures
from tracelane.store.writer import StoreWriter

_FLUSH_INTERVAL_SECONDS = 1.0


class FailureCounter:
    def __init__(self, writer: StoreWriter, on_failure: Callable[[FailureKey], None]) -> None:
        self._writer = writer
        self._on_failure = on_failure
        self._counts: Counter[FailureKey] = Counter()

    def count_rejection(self, api_key: ApiKey, reason: str) -> None:
        """Count a call that the gateway sent to no provider. `reason` is an error code."""
        # The requested model is left out, because a client can send any number of names.
        self.count_attempt(api_key, "", "", reason)

    def count_attempt(self, api_key: ApiKey, model: str, deployment: str, reason: str) -> None:
        """Count a failed attempt. `reason` is an error code or an HTTP status."""
        start_s = int(time.time()) // MINUTE_SECONDS * MINUTE_SECONDS
        key = FailureKey(api_key.tenant_id, start_s, api_key.id, model, deployment, reason)
        self._counts[key] += 1
        self._on_failure(key)

    async def flush(self) -> None:
        """Store the counts. If the store is unavailable, retain them for the next flush."""
        counts = self._counts
        if not counts:
            return
        self._counts = Counter()
        try:
            await self._writer.run_transaction(add_failures, counts)
        except GatewayError:
            self._counts += counts

    async def flush_periodically(self) -> None:
        while True:
            await asyncio.sleep(_FLUSH_INTERVAL_SECONDS)
            await self.flush()


@asynccontextmanager
async def run_failure_counter(
    writer: StoreWriter, on_failure: Callable[[FailureKey], None]
) -> AsyncIterator[FailureCounter]:
    """Yield a counter that is flushed periodically, and when the context closes."""
    counter = FailureCounter(writer, on_failure)
    flush_task = asyncio.create_task(counter.flush_periodically())
    try:
        yield counter
    finally:
        flush_task.cancel()
        await counter.flush()
