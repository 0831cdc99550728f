"""Count rejected calls and failed attempts, and mark the spans that report a call which another span records."""

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Text

revision = "9"
down_revision = "8"

# Until now, a trace with a proxied call counted none of the calls that the application reported.
_MARK_DUPLICATE_SPANS_SQL = """
UPDATE spans SET duplicate_of = 'gateway'
WHERE call_source = 'otlp'
AND (trace_id, tenant_id) IN (SELECT trace_id, tenant_id FROM spans WHERE call_source = 'gateway')
"""
# The two sources were never summed, so a bucket that has both may contain the same calls twice.
_MARK_DUPLICATE_TOTALS_SQL = """
UPDATE usage_totals SET call_source = 'otlp_proxied'
WHERE call_source = 'otlp'
AND (tenant_id, start_s) IN (SELECT tenant_id, start_s FROM usage_totals WHERE call_source = 'gateway')
"""


def upgrade() -> None:
    op.add_column("spans", Column("is_tool_call", Boolean))
    op.add_column("spans", Column("duplicate_of", Text))
    op.execute(_MARK_DUPLICATE_SPANS_SQL)
    op.execute(_MARK_DUPLICATE_TOTALS_SQL)
    op.create_table(
        "failure_totals",
        Column("tenant_id", Text, primary_key=True),
        Column("start_s", BigInteger, primary_key=True),
        Column("key_id", Text, primary_key=True),
        Column("model", Text, primary_key=True),
        Column("deployment", Text, primary_key=True),
        Column("reason", Text, primary_key=True),
        Column("failures", BigInteger, nullable=False),
        sqlite_with_rowid=False,
    )
