"""Appending and reading ledger rows, and storing their signed batches."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import (
    ColumnElement,
    Connection,
    Row,
    Select,
    Text,
    bindparam,
    case,
    cast,
    func,
    literal_column,
    select,
    text,
)

from tracelane.ledger.chain import LedgerEvent, compute_genesis_hash, compute_row_hash
from tracelane.ledger.records import ChainHead, LedgerRow
from tracelane.store.bulk import insert_many
from tracelane.store.schema import IS_NOT_MODEL_CALL, ledger, ledger_batches, tenants

_ROW_PAGE_SIZE = 1000
_ANCHOR_PAGE_SIZE = 200
_decode_rows = msgspec.json.Decoder(list[LedgerRow]).decode


class SignedBatch(NamedTuple):
    tenant_id: str
    start_seq: int
    end_seq: int
    end_hash: str
    earliest_time: str
    latest_time: str
    rekor_entry_id: str | None
    anchor: str
    """The batch's anchor line, as it appears in an export."""


class RowCounts(NamedTuple):
    total: int
    signed: int


def _select_last_batch(tenant_id: str | ColumnElement[str], *columns: ColumnElement[Any]) -> Select[Any]:
    return (
        select(*columns)
        .where(ledger_batches.c.tenant_id == tenant_id)
        .order_by(ledger_batches.c.start_seq.desc())
        .limit(1)
    )


_SELECT_HEAD = (
    select(ledger.c.seq, ledger.c.row_hash)
    .where(ledger.c.tenant_id == bindparam("tenant_id"))
    .order_by(ledger.c.seq.desc())
    .limit(1)
)
_SELECT_ROW_COUNTS = select(
    tenants.c.id,
    select(func.max(ledger.c.seq) + 1).where(ledger.c.tenant_id == tenants.c.id).scalar_subquery(),
    _select_last_batch(tenants.c.id, ledger_batches.c.end_seq + 1).scalar_subquery(),
)
# The Rekor entry id of the batch that contains the outer query's row; NULL for an unsigned row.
_SELECT_REKOR_ENTRY_ID = _select_last_batch(
    ledger.c.tenant_id, case((ledger_batches.c.end_seq >= ledger.c.seq, ledger_batches.c.rekor_entry_id))
).where(ledger_batches.c.start_seq <= ledger.c.seq)
_LEDGER_ROW_FIELDS = {
    "format": literal_column("'v2.1'"),
    **ledger.c,
    "rekor_entry_id": _SELECT_REKOR_ENTRY_ID.scalar_subquery(),
}
_INSERT_BATCH = text("""
    INSERT INTO ledger_batches
        (tenant_id, start_seq, end_seq, end_hash, earliest_time, latest_time, rekor_entry_id, anchor)
    VALUES (:tenant_id, :start_seq, :end_seq, :end_hash, :earliest_time, :latest_time, :rekor_entry_id, :anchor)
    ON CONFLICT DO NOTHING
""")


def append_events(connection: Connection, events: Iterable[LedgerEvent]) -> None:
    """Append each event to its tenant's hash chain. The transaction must hold the write lock."""
    chain_states: dict[str, tuple[int, bytes]] = {}
    rows = []
    for event in events:
        tenant_id, *event_fields = event
        seq, previous_hash = chain_states.get(tenant_id) or _get_chain_state(connection, tenant_id)
        row_hash = compute_row_hash(event, seq, previous_hash)
        chain_states[tenant_id] = (seq + 1, row_hash)
        rows.append((tenant_id, seq, *event_fields, previous_hash.hex(), row_hash.hex()))
    insert_many(connection, ledger, rows)


def append_event(
    connection: Connection, tenant_id: str, actor: str, event_type: str, payload: Mapping[str, object]
) -> None:
    append_events(connection, [LedgerEvent.create(tenant_id, event_type, actor, payload)])


def _get_chain_state(connection: Connection, tenant_id: str) -> tuple[int, bytes]:
    """Return the seq and the previous hash of the tenant's next row."""
    head = connection.execute(_SELECT_HEAD, {"tenant_id": tenant_id}).first()
    if head is None:
        return 0, compute_genesis_hash(tenant_id)
    return head.seq + 1, bytes.fromhex(head.row_hash)


def get_row_counts(connection: Connection) -> dict[str, RowCounts]:
    """Return the total and signed row counts, by tenant id."""
    return {
        tenant_id: RowCounts(total_count or 0, signed_count or 0)
        for tenant_id, total_count, signed_count in connection.execute(_SELECT_ROW_COUNTS)
    }


def split_into_pages(seqs: range) -> list[range]:
    return [seqs[start : start + _ROW_PAGE_SIZE] for start in range(0, len(seqs), _ROW_PAGE_SIZE)]


def read_row_page(connection: Connection, tenant_id: str, seqs: range) -> list[LedgerRow]:
    """Return the stored rows in `seqs`, in seq order. `seqs` comes from `split_into_pages`."""
    parameters = {"tenant_id": tenant_id, "start": seqs.start, "stop": seqs.stop}
    rows_json = connection.scalar(_build_row_page_query(connection.dialect.name), parameters)
    return sorted(_decode_rows(rows_json or "[]"), key=attrgetter("seq"))


@cache
def _build_row_page_query(dialect_name: str) -> Select[Any]:
    """Return a query for a page of rows as one JSON array. Fetching rows would release the GIL for every row."""
    names_and_values = []
    for name, value in _LEDGER_ROW_FIELDS.items():
        names_and_values += [literal_column(f"'{name}'"), value]
    if dialect_name == "postgresql":
        rows_json = func.json_agg(func.json_build_object(*names_and_values))
    else:
        rows_json = func.json_group_array(func.json_object(*names_and_values))
    return select(cast(rows_json, Text)).where(
        ledger.c.tenant_id == bindparam("tenant_id"),
        ledger.c.seq >= bindparam("start"),
        ledger.c.seq < bindparam("stop"),
    )


def list_recent_rows(
    connection: Connection, tenant_id: str, limit: int, before_seq: int | None, model_calls: bool | None
) -> list[LedgerRow]:
    """Return up to `limit` rows, newest first, optionally only those before `before_seq`.

    `model_calls` selects only model calls if True, only other events if False, and both if None.
    """
    query = (
        select(*_LEDGER_ROW_FIELDS.values())
        .where(ledger.c.tenant_id == tenant_id)
        .order_by(ledger.c.seq.desc())
        .limit(limit)
    )
    if before_seq is not None:
        query = query.where(ledger.c.seq < before_seq)
    if model_calls is not None:
        # The partial index applies to a literal condition, but not to a bound parameter.
        query = query.where(text(f"NOT ({IS_NOT_MODEL_CALL.text})") if model_calls else IS_NOT_MODEL_CALL)
    return [LedgerRow(*fields) for fields in connection.execute(query)]


def get_daily_event_counts(connection: Connection, tenant_id: str) -> Sequence[Row[str, str, int, str, str]]:
    """Return a row with `event_count`, `first_time` and `last_time` for each `day` and `event_type`."""
    day = func.substr(ledger.c.event_time, literal_column("1"), literal_column("10"))
    query = (
        select(
            day.label("day"),
            ledger.c.event_type,
            func.count().label("event_count"),
            func.min(ledger.c.event_time).label("first_time"),
            func.max(ledger.c.event_time).label("last_time"),
        )
        .where(ledger.c.tenant_id == tenant_id)
        .group_by(day, ledger.c.event_type)
    )
    return connection.execute(query).all()


def insert_batch(connection: Connection, batch: SignedBatch) -> None:
    """Insert `batch`, unless another signer has stored a batch with the same `start_seq`.

    A batch always starts after the last stored one, so two concurrent batches conflict and the first is kept.
    """
    connection.execute(_INSERT_BATCH, batch._asdict())


def get_signed_head(connection: Connection, tenant_id: str) -> ChainHead | None:
    """Return the seq and hash of the last signed row, or None if no row is signed."""
    query = _select_last_batch(tenant_id, ledger_batches.c.end_seq, ledger_batches.c.end_hash)
    batch = connection.execute(query).first()
    return ChainHead(batch.end_seq, batch.end_hash) if batch else None


def read_anchor_page(connection: Connection, tenant_id: str, seqs: range) -> list[tuple[int, str]]:
    """Return (`start_seq`, anchor line) for the first page of batches that start in `seqs`."""
    columns = ledger_batches.c
    query = (
        select(columns.start_seq, columns.anchor)
        .where(columns.tenant_id == tenant_id, columns.start_seq >= seqs.start, columns.start_seq < seqs.stop)
        .order_by(columns.start_seq)
        .limit(_ANCHOR_PAGE_SIZE)
    )
    return [(start_seq, anchor) for start_seq, anchor in connection.execute(query)]


def find_first_signed_seq(connection: Connection, tenant_id: str, since: str) -> int | None:
    """Return the seq of the first signed row with `event_time >= since`, or None if there is none."""
    batch_start_seq = (
        select(func.min(ledger_batches.c.start_seq))
        .where(ledger_batches.c.tenant_id == tenant_id, ledger_batches.c.latest_time >= since)
        .scalar_subquery()
    )
    query = (
        select(ledger.c.seq)
        .where(ledger.c.tenant_id == tenant_id, ledger.c.seq >= batch_start_seq, ledger.c.event_time >= since)
        .order_by(ledger.c.seq)
        .limit(1)
    )
    seq: int | None = connection.scalar(query)
    return seq


def get_last_batch_seqs(
    connection: Connection, tenant_id: str, max_start_seq: int | None, max_start_time: str | None = None
) -> range:
    """Return the seqs of the last batch that starts within both bounds, or an empty range. None means no bound."""
    query = _select_last_batch(tenant_id, ledger_batches.c.start_seq, ledger_batches.c.end_seq)
    if max_start_seq is not None:
        query = query.where(ledger_batches.c.start_seq <= max_start_seq)
    if max_start_time is not None:
        query = query.where(ledger_batches.c.earliest_time <= max_start_time)
    batch = connection.execute(query).first()
    return range(batch.start_seq, batch.end_seq + 1) if batch else range(0)
