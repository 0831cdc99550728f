"""Store the large content of spans once, and add the end user, span logs, the text index and erased case counts."""

from collections.abc import Iterator
from typing import Any

import msgspec
from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Float, Index, Integer, LargeBinary, Table, Text, text

from tracelane.store.bulk import insert_many, reset_id_sequence
from tracelane.store.span_contents import MAX_INLINE_LENGTH, insert_references, pack_attributes
from tracelane.store.sqlite import VACUUM_SETTING
from tracelens.core.span_attributes import USER_ATTRIBUTES, get_text_attribute

revision = "8"
down_revision = "7"

_GENERATED_ID = BigInteger().with_variant(Integer(), "sqlite")
_MAX_BATCH_ROWS = 2048
_MAX_BATCH_CHARACTERS = 2**23
_MAX_USER_ID_LENGTH = 256
_PARTIAL_INDEXES = {
    "spans_failed": (["status_code", "start_us"], "status_code = 2"),
    "spans_by_model": (["model", "start_us", "service"], "model IS NOT NULL"),
    "spans_by_service": (["service", "start_us"], "service IS NOT NULL"),
    "spans_by_session": (["session_id", "start_us"], "session_id IS NOT NULL"),
    "spans_by_prompt": (["prompt", "start_us", "prompt_version"], "prompt IS NOT NULL"),
    "spans_by_user": (["user_id", "start_us"], "user_id IS NOT NULL"),
}

_decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def upgrade() -> None:
    if op.get_bind().dialect.name == "sqlite":
        # Free pages have the text of expired spans. VACUUM removes them, so the old table need not be zeroed.
        op.execute("PRAGMA secure_delete = OFF")
        op.execute(f"INSERT INTO settings VALUES ('{VACUUM_SETTING}', '')")
    else:
        op.execute("SET LOCAL idle_in_transaction_session_timeout = 0")
    op.add_column("dataset_snapshots", Column("erased_cases", BigInteger, nullable=False, server_default=text("0")))
    _create_content_tables()
    op.rename_table("spans", "old_spans")
    spans = _create_spans_table()
    _copy_spans(spans)
    op.drop_table("old_spans")
    op.create_index("spans_identity", "spans", ["trace_id", "span_id", "tenant_id"], unique=True)
    op.create_index("spans_by_time", "spans", ["tenant_id", "start_us"])
    for name, (columns, condition) in _PARTIAL_INDEXES.items():
        where = text(condition)
        op.create_index(name, "spans", ["tenant_id", *columns], sqlite_where=where, postgresql_where=where)


def _copy_spans(spans: Table) -> None:
    connection = op.get_bind()
    for batch in _read_old_spans():
        large_rows = [row for row in batch if len(row["attributes"]) > MAX_INLINE_LENGTH]
        packed = pack_attributes(connection, [(row["tenant_id"], row["attributes"]) for row in large_rows])
        for row, stored_text in zip(large_rows, packed.stored_texts, strict=True):
            row["attributes"] = stored_text
        insert_many(connection, spans, [tuple(row.values()) for row in batch])
        insert_references(connection, {row["id"]: row["attributes"] for row in large_rows})
    reset_id_sequence(connection, spans)


def _read_old_spans() -> Iterator[list[dict[str, Any]]]:
    """Yield batches of rows with the new columns, oldest first, so that a call follows the one that it extends."""
    query = text("SELECT * FROM old_spans ORDER BY tenant_id, start_us")
    batch = []
    character_count = 0
    with op.get_bind().execute(query, execution_options={"yield_per": 32}) as rows:
        for row_id, row in enumerate(rows, 1):
            batch.append({"id": row_id, **row._asdict(), "user_id": _find_user_id(row.attributes, row.details)})
            character_count += len(row.attributes) + len(row.details or "")
            if len(batch) == _MAX_BATCH_ROWS or character_count > _MAX_BATCH_CHARACTERS:
                yield batch
                batch = []
                character_count = 0
    yield batch


def _find_user_id(attributes_json: str, details_json: str | None) -> str | None:
    """Return the end user that a span's attributes name, or else those of its resource."""
    resource_json = _decode_members(details_json or "{}").get("resource", "{}")
    for members in map(_decode_members, (attributes_json, resource_json)):
        user_attributes = {name: msgspec.json.decode(members[name]) for name in USER_ATTRIBUTES if name in members}
        if user_id := get_text_attribute(user_attributes, USER_ATTRIBUTES):
            return user_id[:_MAX_USER_ID_LENGTH].replace("\0", "")
    return None


def _create_spans_table() -> Table:
    return op.create_table(
        "spans",
        Column("id", _GENERATED_ID, primary_key=True),
        Column("tenant_id", Text, nullable=False),
        Column("trace_id", Text, nullable=False),
        Column("span_id", Text, nullable=False),
        Column("parent_span_id", Text),
        Column("name", Text, nullable=False),
        Column("kind", Integer, nullable=False),
        Column("start_us", BigInteger, nullable=False),
        Column("duration_us", BigInteger, nullable=False),
        Column("status_code", Integer, nullable=False),
        Column("status_message", Text),
        Column("service", Text),
        Column("model", Text),
        Column("session_id", Text),
        Column("cost_usd", Float),
        Column("attributes", Text, nullable=False),
        Column("details", Text),
        Column("key_id", Text),
        Column("call_source", Text),
        Column("input_tokens", BigInteger),
        Column("output_tokens", BigInteger),
        Column("prompt", Text),
        Column("prompt_version", Text),
        Column("user_id", Text),
        sqlite_autoincrement=True,
    )


def _create_content_tables() -> None:
    op.create_table(
        "span_contents",
        Column("id", _GENERATED_ID, primary_key=True),
        Column("digest", LargeBinary, nullable=False),
        Column("parent_digest", LargeBinary),
        Column("tenant_id", Text, nullable=False),
        Column("text_bytes", BigInteger, nullable=False),
        Column("data", LargeBinary, nullable=False),
        Index("contents_by_digest", "digest", unique=True),
        Index("contents_by_parent", "parent_digest"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "content_references",
        Column("digest", LargeBinary, primary_key=True),
        Column("span_row_id", BigInteger, primary_key=True),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "span_logs",
        Column("id", _GENERATED_ID, primary_key=True),
        Column("tenant_id", Text, nullable=False),
        Column("trace_id", Text, nullable=False),
        Column("span_id", Text, nullable=False),
        Column("record_id", Text, nullable=False),
        Column("time_us", BigInteger, nullable=False),
        Column("record", Text, nullable=False),
        Index("logs_identity", "trace_id", "span_id", "record_id", "tenant_id", unique=True),
        Index("logs_by_time", "time_us"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "text_index_segments",
        Column("source", Text, primary_key=True),
        Column("after_id", BigInteger, primary_key=True),
        Column("last_id", BigInteger, nullable=False),
        Column("is_stale", Boolean, nullable=False),
        Column("boundaries", Text, nullable=False),
    )
    op.create_table(
        "text_index_pages",
        Column("source", Text, primary_key=True),
        Column("after_id", BigInteger, primary_key=True),
        Column("number", Integer, primary_key=True),
        Column("data", LargeBinary, nullable=False),
    )
