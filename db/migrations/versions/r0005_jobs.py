"""The table of kernels that each of the latest runs of a program left."""

from alembic import op
from sqlalchemy import JSON, Column, Integer

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.create_table(
        "jobs", Column("id", Integer, primary_key=True), Column("job", JSON, nullable=False)
    )
