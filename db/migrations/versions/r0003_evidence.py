"""Adds evidence for each tensor and winner, and indexes that keep a lookup's cost constant."""

import json

from alembic import op
from sqlalchemy import JSON, Column, Float, text

from nosa_tune.db.schema import magnitude

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    # The tag of one vote on all tensors, which `evidence` replaces.
    op.drop_column("measurements", "result_group")
    op.add_column("measurements", Column("evidence", JSON, nullable=False, server_default="{}"))
    op.add_column("winners", Column("basis", JSON, nullable=False, server_default="{}"))
    op.add_column("winners", Column("sources", JSON, nullable=False, server_default="{}"))
    op.add_column("winners", Column("magnitude", Float, nullable=False, server_default="0"))
    op.create_index("by_magnitude", "winners", ["template", "magnitude"])
    op.create_index("by_status", "measurements", ["template", "status"])

    connection = op.get_bind()
    sound = "SELECT rowid, workload FROM winners WHERE json_valid(workload) AND workload LIKE '{%'"
    for row, workload in connection.execute(text(sound)).all():
        update = text("UPDATE winners SET magnitude = :magnitude WHERE rowid = :row")
        connection.execute(update, {"magnitude": magnitude(json.loads(workload)), "row": row})
