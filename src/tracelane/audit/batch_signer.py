"""Background signing of each tenant's new ledger rows in batches, off the request path."""

import asyncio
import logging
import time
from collections import defaultdict
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from sqlalchemy import Connection

from tracelane.audit.signing_seed import SigningSeed, require_active_seed
from tracelane.errors import GatewayError
from tracelane.ledger.chain import ChainVerifier, compute_genesis_hash, decode_hash
from tracelane.ledger.errors import VerificationError
from tracelane.ledger.export_reader import encode_lines
from tracelane.ledger.merkle import compute_merkle_root
from tracelane.store.database import Database, describe_error
from tracelane.store.ledger import (
    RowCounts,
    SignedBatch,
    get_row_counts,
    get_signed_head,
    insert_batch,
    read_row_page,
    split_into_pages,
)
from tracelane.store.writer import StoreWriter

if TYPE_CHECKING:
    from tracelane.audit.rekor import RekorClient

_logger = logging.getLogger("tracelane")

_BATCH_SIZE_MULTIPLE = 100
_MAX_BATCH_SIZE = 10_000
# Adding a Rekor entry takes seconds, and the rows written meanwhile must fit in the next batch.
_MAX_ANCHORED_BATCH_SIZE = 200_000
_POLL_INTERVAL_SECONDS = 1.0
_FAILURE_COOLDOWN_SECONDS = 60.0
_SHUTDOWN_REKOR_TIMEOUT_SECONDS = 5.0


class _VerifiedBatch(NamedTuple):
    seqs: range
    root: bytes
    end_hash: str
    earliest_time: str
    latest_time: str


class BatchSigner:
    def __init__(
        self, database: Database, writer: StoreWriter, seed: SigningSeed, rekor_client: RekorClient | None
    ) -> None:
        self._database = database
        self._writer = writer
        self._seed = seed
        self._rekor_client = rekor_client
        self._max_batch_size = _MAX_ANCHORED_BATCH_SIZE if rekor_client else _MAX_BATCH_SIZE
        # These are keyed by tenant id.
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._signed_high_water_marks: defaultdict[str, int] = defaultdict(int)
        self._cooldown_deadlines: defaultdict[str, float] = defaultdict(float)
        self._previous_row_counts: dict[str, int] = {}

    async def run_forever(self) -> None:
        """Poll for unsigned rows. Each tenant has a separate task, so that none waits for another's Rekor call."""
        async with asyncio.TaskGroup() as task_group:
            while True:
                with suppress(GatewayError):  # the store has logged it, and the next poll retries
                    await self._start_signing_tasks(task_group)
                await asyncio.sleep(_POLL_INTERVAL_SECONDS)

    async def sign_pending_rows(self, tenant_id: str) -> None:
        """Sign every row of `tenant_id` that is stored at the time of the call."""
        counts_by_tenant = await self._read_row_counts()
        counts = counts_by_tenant.get(tenant_id, RowCounts(total=0, signed=0))
        await self._sign_rows(tenant_id, counts.total)

    async def sign_at_shutdown(self) -> None:
        if self._rekor_client:
            self._rekor_client.timeout_seconds = _SHUTDOWN_REKOR_TIMEOUT_SECONDS
        with suppress(GatewayError):  # the rows are signed after the next start
            counts_by_tenant = await self._read_row_counts()
            signing_coroutines = [
                self._try_sign_rows(tenant_id, counts.total)
                for tenant_id, counts in counts_by_tenant.items()
                if counts.total > counts.signed
            ]
            await asyncio.gather(*signing_coroutines)

    async def _start_signing_tasks(self, task_group: asyncio.TaskGroup) -> None:
        """Sign multiples of `_BATCH_SIZE_MULTIPLE` rows, and the remainder if none was added since the last poll."""
        counts_by_tenant = await self._read_row_counts()
        for tenant_id, counts in counts_by_tenant.items():
            stop_seq = counts.total
            if self._previous_row_counts.get(tenant_id) != counts.total:
                stop_seq -= (counts.total - counts.signed) % _BATCH_SIZE_MULTIPLE
            self._previous_row_counts[tenant_id] = counts.total
            is_signing = self._locks[tenant_id].locked()
            is_in_cooldown = time.monotonic() <= self._cooldown_deadlines[tenant_id]
            if stop_seq > counts.signed and not is_signing and not is_in_cooldown:
                task_group.create_task(self._try_sign_rows(tenant_id, stop_seq))

    async def _read_row_counts(self) -> dict[str, RowCounts]:
        counts_by_tenant = await self._database.read(get_row_counts)
        for tenant_id, counts in counts_by_tenant.items():
            self._update_high_water_mark(tenant_id, counts.signed)
        return counts_by_tenant

    def _update_high_water_mark(self, tenant_id: str, signed_count: int) -> None:
        self._signed_high_water_marks[tenant_id] = max(self._signed_high_water_marks[tenant_id], signed_count)

    async def _try_sign_rows(self, tenant_id: str, stop_seq: int) -> None:
        try:
            await self._sign_rows(tenant_id, stop_seq)
        except Exception as error:  # one tenant's failure must not stop signing for the others
            _logger.error("Tenant %s has rows that were not signed: %s", tenant_id, describe_error(error))
            is_transient = getattr(error, "retry_after", None) is not None
            if not is_transient:
                self._cooldown_deadlines[tenant_id] = time.monotonic() + _FAILURE_COOLDOWN_SECONDS

    async def _sign_rows(self, tenant_id: str, stop_seq: int) -> None:
        """Sign and store batches until every row with a seq below `stop_seq` is signed."""
        async with self._locks[tenant_id]:
            while verified_batch := await self._read_next_batch(tenant_id, stop_seq):
                signed_batch = await self._sign_batch(tenant_id, verified_batch)
                await self._writer.run_transaction(_store_batch, signed_batch, self._seed)
                # Only the first row is certain to be signed: another replica may have stored a shorter batch first.
                self._update_high_water_mark(tenant_id, signed_batch.start_seq + 1)

    async def _read_next_batch(self, tenant_id: str, stop_seq: int) -> _VerifiedBatch | None:
        high_water_mark = self._signed_high_water_marks[tenant_id]
        head = await self._database.read(get_signed_head, tenant_id)
        start_seq = head.seq + 1 if head else 0
        previous_hash = decode_hash(head.row_hash) if head else compute_genesis_hash(tenant_id)
        # Otherwise anyone with write access could edit rows, delete their batches, and have them signed again.
        if start_seq < high_water_mark:
            error = VerificationError("batch_missing", "this row was signed before, but its batch is gone", start_seq)
            _raise_ledger_broken(error, signed_count=start_seq)
        if start_seq >= stop_seq:
            return None
        seqs = range(start_seq, min(stop_seq, start_seq + self._max_batch_size))
        return await self._database.read(_verify_batch, tenant_id, seqs, previous_hash)

    async def _sign_batch(self, tenant_id: str, batch: _VerifiedBatch) -> SignedBatch:
        signer = await asyncio.to_thread(self._seed.get_signer, tenant_id)
        log_entry = None
        if self._rekor_client:
            log_entry = await self._rekor_client.add_entry(signer.build_rekord(batch.root))
        anchor = signer.build_anchor(batch.seqs, batch.root, log_entry)
        return SignedBatch(
            tenant_id=tenant_id,
            start_seq=batch.seqs[0],
            end_seq=batch.seqs[-1],
            end_hash=batch.end_hash,
            earliest_time=batch.earliest_time,
            latest_time=batch.latest_time,
            rekor_entry_id=log_entry.log_index if log_entry else None,
            anchor=encode_lines([anchor]).decode(),
        )


def _store_batch(connection: Connection, batch: SignedBatch, seed: SigningSeed) -> None:
    require_active_seed(connection, seed)
    insert_batch(connection, batch)


def _verify_batch(connection: Connection, tenant_id: str, seqs: range, previous_hash: bytes) -> _VerifiedBatch:
    """Verify the hash chain over `seqs`. Raise `GatewayError` if a row is altered or missing."""
    raise_error = partial(_raise_ledger_broken, signed_count=seqs.start)
    chain_verifier = ChainVerifier(seqs.start, previous_hash, on_error=raise_error)
    hashes: list[bytes] = []
    page_time_bounds: list[str] = []
    for page_seqs in split_into_pages(seqs):
        rows = read_row_page(connection, tenant_id, page_seqs)
        hashes += chain_verifier.verify_rows(rows)
        if len(rows) < len(page_seqs):
            raise_error(VerificationError("seq_out_of_order", "this row is missing", page_seqs.start + len(rows)))
        # Event times are not monotonic, because an event gets its time before it gets its seq.
        event_times = [row.event_time for row in rows]
        page_time_bounds += [min(event_times), max(event_times)]
    root = compute_merkle_root(hashes)
    return _VerifiedBatch(seqs, root, hashes[-1].hex(), min(page_time_bounds), max(page_time_bounds))


def _raise_ledger_broken(error: VerificationError, signed_count: int) -> NoReturn:
    message = (
        f"The ledger was altered at seq {error.seq} ({error.kind}: {error.detail}), so no more of it will be signed. "
        "Restore the database from a backup."
    )
    if signed_count:
        message += f" `tlane audit export --limit {signed_count}` saves the rows that are signed."
    raise GatewayError("ledger_broken", message)
