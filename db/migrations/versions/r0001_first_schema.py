"""Measurements, winners and plans."""

from typing import Any

from alembic import op
from sqlalchemy import JSON, Boolean, Column, Float, Integer, PrimaryKeyConstraint, String

revision = "0001"
down_revision = None


def upgrade() -> None:
    _create(
        "measurements",
        key=["template", "config", "fingerprint", "triton"],
        columns={
            "template": String,
            "config": JSON,
            "status": String,
            "detail": String,
            "times_us": JSON,
        },
    )
    times = {"time_us": Float, "default_us": Float}
    _create(
        "winners",
        key=["template"],
        columns={"template": String, "config": JSON, "trials": Integer} | times,
    )
    _create(
        "plans",
        key=["method", "offload"],
        columns={"method": String, "offload": Boolean, "model": String} | times,
    )


def _create(table: str, key: list[str], columns: dict[str, Any]) -> None:
    texts = ["gpu", "triton", "torch", "fingerprint", "created"]
    shared: dict[str, Any] = dict.fromkeys(texts, String) | {"workload": JSON, "arch": Integer}
    definitions = [Column(name, kind, nullable=False) for name, kind in (shared | columns).items()]
    op.create_table(table, *definitions, PrimaryKeyConstraint("gpu", "workload", *key))
