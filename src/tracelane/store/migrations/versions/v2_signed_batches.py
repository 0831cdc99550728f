"""Add the ledger's signed batches, and an index of the ledger rows that are not model calls."""

from alembic import op
from sqlalchemy import BigInteger, Column, Text, text

revision = "2"
down_revision = "1"


def upgrade() -> None:
    op.create_table(
        "ledger_batches",
        Column("tenant_id", Text, primary_key=True),
        Column("start_seq", BigInteger, primary_key=True),
        Column("end_seq", BigInteger, nullable=False),
        Column("end_hash", Text, nullable=False),
        Column("earliest_time", Text, nullable=False),
        Column("latest_time", Text, nullable=False),
        Column("rekor_entry_id", Text),
        Column("anchor", Text, nullable=False),
    )
    where = text("event_type NOT LIKE '%.request'")
    op.create_index("ledger_not_calls", "ledger", ["tenant_id", "seq"], sqlite_where=where, postgresql_where=where)
