"""The gateway's interface to the stored ledger: queries, exports and background signing."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import aiohttp

from tracelane.audit.batch_signer import BatchSigner
from tracelane.audit.export import ExportWindow, LedgerExport, get_export_seqs
from tracelane.audit.signing_seed import SigningConfig, SigningSeed, load_or_create_seed
from tracelane.ledger.records import ChainHead, LedgerRow
from tracelane.store import ledger as ledger_store
from tracelane.store.database import Database
from tracelane.store.writer import StoreWriter

_UNBOUNDED_WINDOW = ExportWindow()


class AuditService:
    def __init__(self, database: Database, seed: SigningSeed, batch_signer: BatchSigner) -> None:
        self._database = database
        self._seed = seed
        self._batch_signer = batch_signer

    async def list_recent_rows(
        self, tenant_id: str, limit: int = 50, before_seq: int | None = None, model_calls: bool | None = None
    ) -> list[LedgerRow]:
        """Return up to `limit` rows, newest first, optionally only those before `before_seq`.

        `model_calls` selects only model calls if True, only other events if False, and both if None.
        """
        return await self._database.read(ledger_store.list_recent_rows, tenant_id, limit, before_seq, model_calls)

    async def get_signed_head(self, tenant_id: str) -> ChainHead | None:
        return await self._database.read(ledger_store.get_signed_head, tenant_id)

    def get_public_keys(self, tenant_id: str) -> dict[str, Any]:
        """Return the tenant's public keys, derived from the seed: an attacker could replace keys in the database."""
        return self._seed.get_signer(tenant_id).get_public_keys()

    async def export_ledger(self, tenant_id: str, window: ExportWindow = _UNBOUNDED_WINDOW) -> LedgerExport:
        """Sign any unsigned rows, and return the export. Signing errors are raised here, before streaming starts."""
        seqs, is_limit_reached = await self._database.read(get_export_seqs, tenant_id, window)
        if not is_limit_reached:
            await self._batch_signer.sign_pending_rows(tenant_id)
            seqs, _ = await self._database.read(get_export_seqs, tenant_id, window)
        return LedgerExport(self._database, tenant_id, seqs)

    async def get_summary(self, tenant_id: str) -> dict[str, Any]:
        """Return the tenant's event counts by day and by type, and the times of its first and last events."""
        rows = await self._database.read(ledger_store.get_daily_event_counts, tenant_id)
        counts_by_day: Counter[str] = Counter()
        counts_by_type: Counter[str] = Counter()
        for row in rows:
            counts_by_day[row.day] += row.event_count
            counts_by_type[row.event_type] += row.event_count
        return {
            "total": counts_by_day.total(),
            "first_event": min((row.first_time for row in rows), default=None),
            "last_event": max((row.last_time for row in rows), default=None),
            "by_day": [{"day": day, "count": count} for day, count in sorted(counts_by_day.items())],
            "by_type": [{"event_type": name, "count": count} for name, count in counts_by_type.most_common()],
        }


@asynccontextmanager
async def run_audit_service(
    database: Database, writer: StoreWriter, session: aiohttp.ClientSession, config: SigningConfig
) -> AsyncIterator[AuditService]:
    """Yield the service while batches are signed in the background. On exit, sign the remaining rows."""
    seed = await load_or_create_seed(database, writer, config)
    rekor_client = None
    if config.rekor_url:
        from tracelane.audit.rekor import RekorClient  # imports cryptography

        rekor_client = RekorClient(config.rekor_url, session)
    batch_signer = BatchSigner(database, writer, seed, rekor_client)
    signing_task = asyncio.create_task(batch_signer.run_forever())
    try:
        yield AuditService(database, seed, batch_signer)
    finally:
        signing_task.cancel()
        await asyncio.wait([signing_task])
        await batch_signer.sign_at_shutdown()
