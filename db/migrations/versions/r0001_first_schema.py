"""Measurements, winners and plans."""

from typing import Any

from alembic import op
from sqlalchemy import JSON, Boolean, Column, Float, Integer, PrimaryKeyConstraint, String

revision = "0001"
down_revision = None


def upgrade() -> None:
    texts = ["gpu", "triton", "torch", "fingerprint", "created"]
    shared: dict[str, Any] = dict.fromkeys(texts, String) | {"workload": JSON, "arch": Integer}
    times = {"time_us": Float, "default_us": Float}
    for table, key, columns in (
        (
            "measurements",
            ["template", "config", "fingerprint", "triton"],
            {
                "template": String,
                "config": JSON,
                "status": String,
                "detail": String,
                "times_us": JSON,
            },
        ),
        ("winners", ["template"], {"template": String, "config": JSON, "trials": Integer} | times),
        (
            "plans",
            ["method", "offload"],
            {"method": String, "offload": Boolean, "model": String} | times,
        ),
    ):
        op.create_table(
            table,
            *(Column(name, kind, nullable=False) for name, kind in (shared | columns).items()),
            PrimaryKeyConstraint("gpu", "workload", *key),
        )
