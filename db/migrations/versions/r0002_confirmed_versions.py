"""The Triton versions on which each winner has been confirmed."""

from alembic import op
from sqlalchemy import JSON, Column

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("winners", Column("confirmed", JSON, nullable=False, server_default="{}"))
