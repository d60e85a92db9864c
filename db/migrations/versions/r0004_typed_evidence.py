"""Typed evidence, the space that a winner beat, and plans that lost to the defaults."""

import json
from collections.abc import Sequence

from alembic import op
from sqlalchemy import JSON, Boolean, Column, Float, text

from nosa_tune.db import upgrades

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("measurements", Column("observed", JSON, nullable=False, server_default="{}"))
    op.add_column("measurements", Column("time_limit", Float, nullable=False, server_default="0"))
    op.add_column("winners", Column("choices", JSON, nullable=False, server_default="{}"))
    op.add_column("winners", Column("evidence", JSON, nullable=False, server_default="null"))
    op.add_column("plans", Column("defaults_won", Boolean, nullable=False, server_default="0"))

    _convert("measurements", old="evidence", new=["observed", "time_limit"])
    _convert("winners", old="basis", new=["evidence"])
    op.execute("UPDATE plans SET defaults_won = time_us > default_us")

    op.drop_column("measurements", "evidence")
    op.drop_column("winners", "basis")


def _convert(table: str, old: str, new: Sequence[str]) -> None:
    """Fills the new columns from the old one. A damaged row keeps their defaults."""
    connection = op.get_bind()
    sound = (
        f"json_valid({old}) AND {old} LIKE '{{%' AND json_valid(workload) AND workload LIKE '{{%'"
    )
    rows = connection.execute(text(f"SELECT rowid, workload, {old} FROM {table} WHERE {sound}"))
    for row, workload, held in rows.all():
        fields = upgrades.BY_TABLE[table]({"workload": json.loads(workload), old: json.loads(held)})
        for name in fields.keys() & new:
            update = text(f"UPDATE {table} SET {name} = :value WHERE rowid = :row")
            connection.execute(update, {"value": json.dumps(fields[name]), "row": row})
