"""The SQLite database. Every write is its own transaction, so an interruption loses nothing that was finished."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import platformdirs
from sqlalchemy import URL, Connection, NullPool, create_engine, inspect, select, text
from sqlalchemy.exc import DBAPIError

from nosa_tune.db import schema
from nosa_tune.db.records import Measurement, Record, Results, TunedPlan, Winner
from nosa_tune.errors import DatabaseError

MIGRATIONS = Path(__file__).parent / "migrations"
_TABLES = {Measurement: schema.measurements, Winner: schema.winners, TunedPlan: schema.plans}


def database_path(chosen: str | os.PathLike[str] | None = None) -> Path:
    default = os.environ.get("NOSA_TUNE_DB") or platformdirs.user_data_path("nosa-tune") / "tuned.db"
    return Path(chosen or default).expanduser().absolute()


class Store:
    """Opening for writing creates or migrates the database. One that is not ours, or is newer, is never touched."""

    def __init__(self, path: Path, *, writable: bool) -> None:
        self.path = path
        url = URL.create("sqlite", database=path.as_uri(), query={"uri": "true", "mode": "rwc" if writable else "ro"})
        # Objects are stored with sorted keys, so that equal ones are equal as text and can be part of a primary key.
        self._engine = create_engine(
            url, poolclass=NullPool, json_serializer=partial(json.dumps, sort_keys=True), connect_args={"timeout": 30}
        )
        with self._transaction(write=writable) as connection:
            tables = inspect(connection).get_table_names()
            revision = connection.scalar(text("SELECT * FROM alembic_version")) if "alembic_version" in tables else None
            if (tables or not writable) and not (revision and schema.winners.name in tables):
                raise DatabaseError(f"{path} is not a nosa-tune database")
            if revision and revision > schema.REVISION:
                raise DatabaseError(f"{path} has format {revision}, from a newer nosa-tune; upgrade to use it")
            if writable:
                _migrate(connection)
                connection.execute(text("UPDATE alembic_version SET version_num = version_num"))  # fails if read-only

    @classmethod
    def if_any(cls, chosen: str | os.PathLike[str] | None) -> "Store | None":
        """The user's database, for reading. One that was asked for by name must exist."""
        path = database_path(chosen)
        return cls(path, writable=False) if chosen is not None or path.exists() else None

    def save(self, *records: Record) -> None:
        """Adds the records, in place of any with the same key."""
        with self._transaction(write=True) as connection:
            for record in records:
                connection.execute(_TABLES[type(record)].insert().prefix_with("OR REPLACE"), asdict(record))

    def measurements(self, **equal: Any) -> list[Measurement]:
        return self._select(Measurement, equal)

    def results(self) -> Results:
        return Results(tuple(self._select(Winner, {})), tuple(self._select(TunedPlan, {})))

    def _select(self, kind: Any, equal: dict[str, Any]) -> list[Any]:
        with self._transaction(write=False) as connection:
            rows = connection.execute(select(_TABLES[kind]).filter_by(**equal).order_by(text("rowid")))
            return [kind(**row) for row in rows.mappings()]

    @contextmanager
    def _transaction(self, *, write: bool) -> Iterator[Connection]:
        try:
            if write:
                self.path.parent.mkdir(parents=True, exist_ok=True)
            with self._engine.begin() as connection:
                connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")
                yield connection
        except (DBAPIError, OSError, json.JSONDecodeError) as error:
            raise DatabaseError(f"cannot use the database {self.path}: {getattr(error, 'orig', error)}") from error


def _migrate(connection: Connection) -> None:
    from alembic import command, config  # only writers pay for the import

    settings = config.Config(attributes={"connection": connection})
    settings.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    command.upgrade(settings, "head")
