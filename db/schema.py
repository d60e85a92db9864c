"""The tables. Their columns are the fields of the records; a change here needs a migration."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy import JSON, Boolean, Column, Float, Index, Integer, MetaData, String, Table

REVISION = "0005"
metadata = MetaData()


def is_revision(value: object) -> bool:
    return (
        isinstance(value, str) and re.fullmatch("[0-9]{4}", value) is not None and value != "0000"
    )


def magnitude(workload: Mapping[str, Any]) -> float:
    """Sums the doublings in all of a workload's sizes.

    Workloads that are close have close magnitudes, so an index finds them.
    """
    return sum(math.log2(size) for size in workload.values() if type(size) is int and size > 0)


def _later(name: str, kind: Any, default: str) -> Column[Any]:
    """A column that the first format lacks."""
    return Column(name, kind, nullable=False, server_default=default)


def _table(
    name: str, key: dict[str, Any], values: dict[str, Any], later: Sequence[Column[Any]] = ()
) -> Table:
    key = {"gpu": String, "workload": JSON} | key
    shared = {
        "arch": Integer,
        "triton": String,
        "torch": String,
        "fingerprint": String,
        "created": String,
    }
    columns = [
        Column(column_name, kind, primary_key=column_name in key, nullable=False)
        for column_name, kind in (key | shared | values).items()
    ]
    return Table(name, metadata, *columns, *later)


measurements = _table(
    "measurements",
    key={"template": String, "config": JSON, "fingerprint": String, "triton": String},
    values={"status": String, "detail": String, "times_us": JSON},
    later=[
        _later("compiled", JSON, "{}"),
        _later("observed", JSON, "{}"),
        _later("time_limit", Float, "0"),
    ],
)
winners = _table(
    "winners",
    key={"template": String},
    values={"config": JSON, "time_us": Float, "default_us": Float, "trials": Integer},
    later=[
        *(_later(name, JSON, "{}") for name in ("confirmed", "compiled", "choices", "sources")),
        _later("evidence", JSON, "null"),
        _later("magnitude", Float, "0"),
    ],
)
plans = _table(
    "plans",
    key={"method": String, "offload": Boolean},
    values={"model": String, "time_us": Float, "default_us": Float},
    later=[_later("defaults_won", Boolean, "0")],
)
jobs = Table(
    "jobs", metadata, Column("id", Integer, primary_key=True), Column("job", JSON, nullable=False)
)
# Columns that only an older database has.
RETIRED = {"measurements": "evidence", "winners": "basis"}
Index("by_magnitude", winners.c.template, winners.c.magnitude)
Index("by_status", measurements.c.template, measurements.c.status)
