"""A ledger export: the rows of complete signed batches, followed by the anchors of those batches."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import NamedTuple

from sqlalchemy import Connection

from tracelane.ledger.export_reader import encode_lines
from tracelane.store.database import Database
from tracelane.store.ledger import (
    find_first_signed_seq,
    get_last_batch_seqs,
    read_anchor_page,
    read_row_page,
    split_into_pages,
)


class ExportWindow(NamedTuple):
    """The rows to export, by default all. `since` and `until` are in the format of `format_event_time`."""

    since: str = ""
    until: str | None = None
    limit: int | None = None


def get_export_seqs(connection: Connection, tenant_id: str, window: ExportWindow) -> tuple[range, bool]:
    """Return the seqs of the signed batches that overlap `window`, and whether they reach `window.limit`."""
    first_seq = find_first_signed_seq(connection, tenant_id, window.since)
    if first_seq is None:
        return range(0), False
    last_seq = first_seq + window.limit - 1 if window.limit else None
    first_batch = get_last_batch_seqs(connection, tenant_id, first_seq)
    # Start where the previous batch ends, so that a deleted batch appears as a gap, not as a later start.
    previous_batch = get_last_batch_seqs(connection, tenant_id, first_batch.start - 1)
    last_batch = get_last_batch_seqs(connection, tenant_id, last_seq, window.until)
    is_limit_reached = last_seq is not None and last_seq < last_batch.stop
    return range(previous_batch.stop, last_batch.stop), is_limit_reached


@dataclass(frozen=True)
class LedgerExport:
    """Streams the export as NDJSON. Signed rows are immutable, so each page uses a separate short transaction."""

    database: Database
    tenant_id: str
    seqs: range

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for page_seqs in split_into_pages(self.seqs):
            yield await self.database.read(self._encode_row_page, page_seqs)
        remaining_seqs = self.seqs
        while anchors := await self.database.read(read_anchor_page, self.tenant_id, remaining_seqs):
            yield "".join(line for _, line in anchors).encode()
            last_start_seq, _ = anchors[-1]
            remaining_seqs = range(last_start_seq + 1, self.seqs.stop)

    def _encode_row_page(self, connection: Connection, page_seqs: range) -> bytes:
        return encode_lines(read_row_page(connection, self.tenant_id, page_seqs))
