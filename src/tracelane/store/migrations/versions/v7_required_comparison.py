"""Let a promotion policy require a comparison with the served version."""

from alembic import op
from sqlalchemy import Boolean, Column, false

revision = "7"
down_revision = "6"


def upgrade() -> None:
    op.add_column("prompt_policies", Column("require_against", Boolean, nullable=False, server_default=false()))
