"""Upkeep of the span store, in steps that are short enough not to stall calls: indexing, deleting and purging."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import batched

from sqlalchemy import Connection, delete

from tracelane.errors import GatewayError
from tracelane.store import text_index
from tracelane.store.database import describe_error
from tracelane.store.keys import get_setting, set_setting
from tracelane.store.schema import settings
from tracelane.store.searchable_text import SPAN_TEXT, TEXT_SOURCES, TextSource
from tracelane.store.spans import lock_spans
from tracelane.store.sqlite_scrub import FileScrubber, truncate_wal
from tracelane.store.writer import StoreWriter

_logger = logging.getLogger("tracelane")

_DELETE_BATCH_SIZE = 256
_POLL_INTERVAL_SECONDS = 2
# Indexing yields to a burst of spans above this rate, until the backlog reaches `_MAX_DEFERRED_SPANS`.
_BURST_SPANS_PER_SECOND = 1000
_MAX_DEFERRED_SPANS = 200_000
# Planning a segment reads every unindexed row, so it waits for this many new spans, or for this long and one.
_SPANS_PER_PLAN = 2048
_PLAN_INTERVAL_SECONDS = 60
_PURGE_SETTING = "purge_pending"
_SCRUB_BATCH_SIZE = 256
_READER_RETRY_INTERVAL_SECONDS = 0.25
_READER_TIMEOUT_SECONDS = 5

type _DeleteRows = Callable[[Connection, Sequence[int]], int]


@contextmanager
def log_failure() -> Iterator[None]:
    """Log and suppress a failure of maintenance that is tried again later."""
    try:
        yield
    except GatewayError:
        pass  # the store has logged it
    except Exception as error:
        _logger.error("Maintenance of the store failed: %s", describe_error(error))


async def run_index_loop(writer: StoreWriter) -> None:
    """Extend the text index until canceled."""
    last_span_id = None
    planned_span_id = 0
    next_plan_time = 0.0
    while True:
        await asyncio.sleep(_POLL_INTERVAL_SECONDS)
        with log_failure():
            unindexed_ids = await writer.database.read(text_index.get_unindexed_range, SPAN_TEXT)
            new_span_count = unindexed_ids.last_id - (last_span_id or unindexed_ids.after_id)
            last_span_id = unindexed_ids.last_id
            is_burst = new_span_count > _BURST_SPANS_PER_SECOND * _POLL_INTERVAL_SECONDS
            if is_burst and last_span_id - unindexed_ids.after_id <= _MAX_DEFERRED_SPANS:
                continue
            min_span_count = 1 if time.monotonic() >= next_plan_time else _SPANS_PER_PLAN
            if abs(last_span_id - planned_span_id) >= min_span_count:
                await extend_index(writer)
                planned_span_id = last_span_id
                next_plan_time = time.monotonic() + _PLAN_INTERVAL_SECONDS


async def extend_index(writer: StoreWriter) -> None:
    """Index rows until those that remain do not fill a segment."""
    for source in TEXT_SOURCES:
        while segment := await writer.database.read(text_index.plan_segment, source):
            await writer.run_maintenance(_wait_for_inserts)
            await _write_segment(writer, segment)


def _wait_for_inserts(connection: Connection) -> None:
    """Return once no lower id than a visible one can still be committed. Replicas commit ids out of order."""
    with connection.begin():
        lock_spans(connection, is_exclusive=True)


async def _write_segment(writer: StoreWriter, segment: text_index.Segment) -> None:
    built_segment = await writer.database.read(text_index.build_segment, segment)
    await writer.run_maintenance(_store_segment, built_segment)


def _store_segment(connection: Connection, built_segment: text_index.BuiltSegment) -> None:
    with connection.begin():
        lock_spans(connection)
        text_index.store_segment(connection, built_segment)


async def delete_in_batches(writer: StoreWriter, delete_rows: _DeleteRows, row_ids: Sequence[int]) -> int:
    """Call `delete_rows` on `row_ids` in order, in one transaction per batch. Return the number of deleted rows."""
    deleted_count = 0
    for batch in batched(row_ids, _DELETE_BATCH_SIZE, strict=False):
        deleted_count += await writer.run_maintenance(_delete_batch, delete_rows, batch)
    return deleted_count


def _delete_batch(connection: Connection, delete_rows: _DeleteRows, row_ids: Sequence[int]) -> int:
    with connection.begin():
        lock_spans(connection, is_exclusive=True)
        request_purge(connection)
        return delete_rows(connection, row_ids)


def request_purge(connection: Connection) -> None:
    """Record that this transaction deletes text, so that it is purged even if the gateway stops first."""
    set_setting(connection, _PURGE_SETTING, secrets.token_hex(8))


async def purge_deleted_text(writer: StoreWriter) -> bool:
    """Remove what remains of deleted rows from the text index, and from SQLite's files.

    Return False if a long read prevents that, in which case the purge is still pending.
    """
    database = writer.database
    purge_token = await database.read(get_setting, _PURGE_SETTING)
    if purge_token is None:
        return True
    for source in TEXT_SOURCES:
        await _rebuild_stale_segments(writer, source)
    if database.scrubber and not await _scrub_files(writer, database.scrubber):
        return False
    await writer.run_maintenance(_complete_purge, purge_token)
    return True


async def _rebuild_stale_segments(writer: StoreWriter, source: TextSource) -> None:
    while segment := await writer.database.read(text_index.find_stale_segment, source):
        await _write_segment(writer, segment)


async def _scrub_files(writer: StoreWriter, scrubber: FileScrubber) -> bool:
    if not await _retry_while_reading(writer, truncate_wal):
        return False
    for offsets in batched(await asyncio.to_thread(scrubber.find_dirty_pages), _SCRUB_BATCH_SIZE, strict=False):
        if not await _retry_while_reading(writer, partial(scrubber.scrub_pages, offsets=offsets)):
            return False
    return True


async def _retry_while_reading(writer: StoreWriter, operation: Callable[[Connection], bool]) -> bool:
    """Repeat `operation` until no reader prevents it, and return False after `_READER_TIMEOUT_SECONDS`."""
    deadline = time.monotonic() + _READER_TIMEOUT_SECONDS
    while not await writer.run_maintenance(operation):
        if time.monotonic() > deadline:
            return False
        await asyncio.sleep(_READER_RETRY_INTERVAL_SECONDS)
    return True


def _complete_purge(connection: Connection, purge_token: str) -> None:
    with connection.begin():
        # A later deletion has replaced the token, and its purge stays pending.
        connection.execute(delete(settings).filter_by(name=_PURGE_SETTING, value=purge_token))
