"""Add console sessions."""

from alembic import op
from sqlalchemy import BigInteger, Column, Text

revision = "5"
down_revision = "4"


def upgrade() -> None:
    op.create_table(
        "console_sessions",
        Column("token_hash", Text, primary_key=True),
        Column("key_hash", Text, nullable=False),
        Column("expires_us", BigInteger, nullable=False),
    )
