"""Record which tenant and provider account own a stored response, a conversation or an item."""

from alembic import op
from sqlalchemy import BigInteger, Column, LargeBinary, Text, text

revision = "10"
down_revision = "9"


def upgrade() -> None:
    op.create_table(
        "provider_resources",
        Column("id_hash", Text, primary_key=True),
        Column("tenant_id", Text, primary_key=True),
        Column("account", Text),
        Column("model", Text, nullable=False),
        Column("updated_us", BigInteger, nullable=False),
        Column("encrypted_content", LargeBinary),
        Column("trace_id", Text),
    )
    op.create_index("provider_resources_by_age", "provider_resources", ["updated_us"])
    where = text("trace_id IS NOT NULL")
    op.create_index(
        "provider_resources_by_trace", "provider_resources", ["trace_id"], sqlite_where=where, postgresql_where=where
    )
