"""Background work that expires spans, rolls up usage and extends the text index. The ledger never expires."""

import asyncio
import time

from tracelane.store.limits import delete_admission_counts
from tracelane.store.provider_resources import delete_expired_resources
from tracelane.store.spans import delete_span_logs, delete_spans, list_expired_ids
from tracelane.store.usage import DAY_SECONDS, roll_up_usage
from tracelane.store.writer import StoreWriter
from tracelane.traces.maintenance import delete_in_batches, log_failure, purge_deleted_text, run_index_loop

_CLEANUP_INTERVAL_SECONDS = 600
_PURGE_RETRY_INTERVAL_SECONDS = 30
_ADMISSION_COUNT_TTL_SECONDS = 120
_EXPIRED_ID_PAGE_SIZE = 4096


async def run_retention_loop(writer: StoreWriter, retention_days: float | None) -> None:
    """Maintain the store until canceled. If `retention_days` is None, spans never expire."""
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(run_index_loop(writer))
        tasks.create_task(_run_cleanup_loop(writer, retention_days))


async def _run_cleanup_loop(writer: StoreWriter, retention_days: float | None) -> None:
    next_cleanup_time = time.monotonic()
    while True:
        with log_failure():
            if time.monotonic() >= next_cleanup_time:
                next_cleanup_time = time.monotonic() + _CLEANUP_INTERVAL_SECONDS
                await _delete_old_rows(writer, retention_days)
            await purge_deleted_text(writer)
        await asyncio.sleep(_PURGE_RETRY_INTERVAL_SECONDS)


async def _delete_old_rows(writer: StoreWriter, retention_days: float | None) -> None:
    await writer.run_transaction(roll_up_usage)
    await writer.run_transaction(delete_admission_counts, int(time.time()) - _ADMISSION_COUNT_TTL_SECONDS)
    if not retention_days:
        return
    cutoff_us = max(round((time.time() - retention_days * DAY_SECONDS) * 1e6), 0)
    deleted_count = None
    while deleted_count != 0:
        span_ids, log_ids = await writer.database.read(list_expired_ids, cutoff_us, _EXPIRED_ID_PAGE_SIZE)
        deleted_count = await delete_in_batches(writer, delete_spans, span_ids)
        deleted_count += await delete_in_batches(writer, delete_span_logs, log_ids)
        deleted_count += await writer.run_transaction(delete_expired_resources, cutoff_us)
