"""The tables. Their columns are the fields of the records; a change here needs a migration."""

import re
from typing import Any

from sqlalchemy import JSON, Boolean, Column, Float, Integer, MetaData, String, Table

REVISION = "0002"
metadata = MetaData()


def is_revision(value: object) -> bool:
    return isinstance(value, str) and re.fullmatch("[0-9]{4}", value) is not None and value != "0000"


def _table(name: str, key: dict[str, Any], values: dict[str, Any]) -> Table:
    key = {"gpu": String, "workload": JSON} | key
    shared = {"arch": Integer, "triton": String, "torch": String, "fingerprint": String, "created": String}
    columns = (key | shared | values).items()
    return Table(name, metadata, *(Column(n, kind, primary_key=n in key, nullable=False) for n, kind in columns))


measurements = _table(
    "measurements",
    key={"template": String, "config": JSON, "fingerprint": String, "triton": String},
    values={"status": String, "detail": String, "times_us": JSON},
)
winners = _table(
    "winners",
    key={"template": String},
    values={"config": JSON, "time_us": Float, "default_us": Float, "trials": Integer},
)
winners.append_column(Column("confirmed", JSON, nullable=False, server_default="{}"))
plans = _table(
    "plans",
    key={"method": String, "offload": Boolean},
    values={"model": String, "time_us": Float, "default_us": Float},
)
