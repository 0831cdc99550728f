"""Add budget reservations, admission counts and replica heartbeats, so that replicas share limits."""

from alembic import op
from sqlalchemy import BigInteger, Column, Text

revision = "6"
down_revision = "5"


def upgrade() -> None:
    op.create_table(
        "holds",
        Column("id", Text, primary_key=True),
        Column("key_id", Text, nullable=False),
        Column("replica_id", Text, nullable=False),
        Column("nano_usd", BigInteger, nullable=False),
    )
    op.create_table(
        "admissions",
        Column("key_id", Text, primary_key=True),
        Column("at_s", BigInteger, primary_key=True),
        Column("requests", BigInteger, nullable=False),
    )
    op.create_table("replicas", Column("id", Text, primary_key=True), Column("beats", BigInteger, nullable=False))
