"""Create tenants, keys, spend, the ledger and spans."""

from alembic import op
from sqlalchemy import BigInteger, Column, Float, Integer, Text, text

revision = "1"
down_revision = None


def upgrade() -> None:
    op.create_table("settings", Column("name", Text, primary_key=True), Column("value", Text, nullable=False))
    op.create_table("tenants", Column("id", Text, primary_key=True), Column("name", Text, nullable=False, unique=True))
    op.create_table(
        "api_keys",
        Column("id", Text, primary_key=True),
        Column("tenant_id", Text, nullable=False),
        Column("name", Text, nullable=False),
        Column("prefix", Text, nullable=False),
        Column("key_hash", Text, nullable=False, unique=True),
        Column("scopes", Text, nullable=False),
        Column("created_us", BigInteger, nullable=False),
        Column("expires_us", BigInteger),
        Column("revoked_us", BigInteger),
        Column("rate_limit_rpm", Integer),
        Column("budget_usd_monthly", Float),
    )
    op.create_table(
        "spend",
        Column("key_id", Text, primary_key=True),
        Column("month", Text, primary_key=True),
        Column("nano_usd", BigInteger, nullable=False),
    )
    op.create_table(
        "ledger",
        Column("tenant_id", Text, primary_key=True),
        Column("seq", BigInteger, primary_key=True),
        Column("event_time", Text, nullable=False),
        Column("event_type", Text, nullable=False),
        Column("actor", Text, nullable=False),
        Column("payload", Text, nullable=False),
        Column("prev_hash", Text, nullable=False),
        Column("row_hash", Text, nullable=False),
    )
    op.create_table(
        "spans",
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
    )
    op.create_index("spans_identity", "spans", ["trace_id", "span_id", "tenant_id"], unique=True)
    op.create_index("spans_by_time", "spans", ["tenant_id", "start_us"])
    _create_partial_index("spans_failed", ["tenant_id", "start_us"], "status_code = 2")
    _create_partial_index("spans_by_model", ["tenant_id", "model", "start_us"], "model IS NOT NULL")
    _create_partial_index("spans_by_service", ["tenant_id", "service", "start_us"], "service IS NOT NULL")
    _create_partial_index("spans_by_session", ["tenant_id", "session_id", "start_us"], "session_id IS NOT NULL")


def _create_partial_index(name: str, columns: list[str], condition: str) -> None:
    op.create_index(name, "spans", columns, sqlite_where=text(condition), postgresql_where=text(condition))
