"""Adds each winner's confirmed Triton versions, the compiler's facts, and which configs agree."""

from alembic import op
from sqlalchemy import JSON, Column, String

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("winners", Column("confirmed", JSON, nullable=False, server_default="{}"))
    op.add_column("winners", Column("compiled", JSON, nullable=False, server_default="{}"))
    op.add_column("measurements", Column("compiled", JSON, nullable=False, server_default="{}"))
    op.add_column("measurements", Column("result_group", String, nullable=False, server_default=""))
