"""The SQLite database.

Every write is its own transaction, so an interruption loses nothing that was finished.
"""

import json
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import msgspec
import platformdirs
from sqlalchemy import (
    JSON,
    URL,
    Connection,
    NullPool,
    Select,
    Table,
    column,
    create_engine,
    inspect,
    select,
    text,
)
from sqlalchemy.exc import DBAPIError

from nosa_tune.db import schema, upgrades
from nosa_tune.db.jobs import Job
from nosa_tune.db.records import Measurement, Record, Results, TunedPlan, Winner
from nosa_tune.db.values import Json
from nosa_tune.errors import DatabaseError

MIGRATIONS = Path(__file__).parent / "migrations"
KEPT_JOBS = 20
NEIGHBOURS = 32  # on each side of a workload
_TABLES = {Measurement: schema.measurements, Winner: schema.winners, TunedPlan: schema.plans}


def database_path(chosen: str | os.PathLike[str] | None = None) -> Path:
    path = Path(
        chosen
        or os.environ.get("NOSA_TUNE_DB")
        or platformdirs.user_data_path("nosa-tune") / "tuned.db"
    )
    try:
        return path.expanduser().absolute()
    except RuntimeError:
        raise DatabaseError(
            f"cannot use the database {path}: {path.parts[0]} is nobody's home folder"
        ) from None


def _in_order_of_writing(query: Select[Any]) -> list[Select[Any]]:
    return [query.order_by(text("rowid"))]


class Store:
    """One database. Opening it for writing creates or migrates it.

    A file that is not ours, or is from a newer release, is never touched.
    """

    def __init__(self, path: Path, *, writable: bool) -> None:
        self.path = path
        # Even a reader may have to roll back what a killed writer left. SQLite itself falls back to
        # read-only.
        url = URL.create(
            "sqlite",
            database=path.as_uri(),
            query={"uri": "true", "mode": "rwc" if writable else "rw"},
        )
        self._engine = create_engine(
            url,
            poolclass=NullPool,
            # Equal objects are equal text, and can be in a key.
            json_serializer=partial(json.dumps, sort_keys=True),
            json_deserializer=_parsed,
            connect_args={"timeout": 30},
        )
        with self._transaction(write=writable) as connection:
            tables = inspect(connection).get_table_names()
            revision = None
            if "alembic_version" in tables:
                revision = connection.scalar(text("SELECT * FROM alembic_version"))
            if tables and not (schema.winners.name in tables and schema.is_revision(revision)):
                raise DatabaseError(f"{path} is not a nosa-tune database")
            if revision and revision > schema.REVISION:
                raise DatabaseError(
                    f"{path} has format {revision}, from a newer nosa-tune; upgrade to use it"
                )
            if writable and revision != schema.REVISION:
                _migrate(connection)
            if writable:
                # This changes nothing, but fails now if the file is read-only.
                connection.execute(text("UPDATE alembic_version SET version_num = version_num"))

    @classmethod
    def if_any(cls, chosen: str | os.PathLike[str] | None) -> "Store | None":
        """Opens the user's database for reading, if there is one. One that is named must exist."""
        path = database_path(chosen)
        with _using(path):
            if chosen is None and not path.exists():
                return None
            return cls(path, writable=False)

    def save(self, *records: Record) -> None:
        """Adds the records, in place of any with the same key."""
        with self._transaction(write=True) as connection:
            for kind, alike in groupby(records, type):
                rows = [
                    asdict(record) | {"magnitude": schema.magnitude(record.workload)}
                    for record in alike
                ]
                connection.execute(_TABLES[kind].insert().prefix_with("OR REPLACE"), rows)

    def save_job(self, job: Job) -> None:
        with self._transaction(write=True) as connection:
            number = connection.execute(schema.jobs.insert().values(job=asdict(job))).lastrowid
            connection.execute(schema.jobs.delete().where(schema.jobs.c.id <= number - KEPT_JOBS))

    def latest_job(self) -> Job | None:
        with self._transaction(write=False) as connection:
            if not inspect(connection).has_table(schema.jobs.name):
                return None
            stored = connection.scalar(select(schema.jobs.c.job).order_by(schema.jobs.c.id.desc()))
        try:
            return msgspec.convert(stored, Job | None)
        except msgspec.ValidationError as error:
            warnings.warn(
                f"left out the latest run's table in {self.path}, which is damaged: {error}",
                stacklevel=2,
            )
            return None

    def measurements(self, **equal: Any) -> list[Measurement]:
        return self._select([Measurement], equal)[0]

    def winners(self, **equal: Any) -> list[Winner]:
        return self._select([Winner], equal)[0]

    def winners_near(self, workload: Json, **equal: Any) -> list[Winner]:
        """Finds a few winners of about the workload's size, in a time that does not grow."""
        magnitude = schema.winners.c.magnitude
        size = schema.magnitude(workload)

        def sides(query: Select[Any]) -> list[Select[Any]]:
            if magnitude.name not in query.selected_columns:
                return [query]
            below = query.where(magnitude < size).order_by(magnitude.desc())
            above = query.where(magnitude >= size).order_by(magnitude)
            return [below.limit(NEIGHBOURS), above.limit(NEIGHBOURS)]

        return self._select([Winner], equal, sides)[0]

    def configs_with(
        self, statuses: Sequence[str], gpu: str, template: str, fingerprint_start: str
    ) -> list[Json]:
        """The distinct configs that have had one of these outcomes, under any workload."""
        columns = schema.measurements.c
        query = (
            select(columns.config)
            .distinct()
            .where(columns.template == template, columns.status.in_(statuses))
        )
        query = query.where(columns.gpu == gpu, columns.fingerprint.startswith(fingerprint_start))
        with self._transaction(write=False) as connection:
            return list(connection.scalars(query)) if inspect(connection).get_table_names() else []

    def results(self) -> Results:
        winners, plans = self._select([Winner, TunedPlan], {})
        return Results(tuple(winners), tuple(plans))

    def _select(
        self,
        kinds: list[Any],
        equal: dict[str, Any],
        parts: Callable[[Select[Any]], list[Select[Any]]] = _in_order_of_writing,
    ) -> list[list[Any]]:
        """Reads each kind's records whose columns are as in `equal`.

        `parts` turns a table's query into those that are run. A column that an older format lacks
        takes its default, and a damaged row is left out.
        """
        found: list[list[Any]] = [[] for _ in kinds]
        faults = []
        with self._transaction(write=False) as connection:
            if not inspect(connection).get_table_names():  # its first writer did not get that far
                return found
            for kind, records in zip(kinds, found, strict=True):
                table = _TABLES[kind]
                query = _readable_columns(connection, table).filter_by(**equal)
                rows = (row for part in parts(query) for row in connection.execute(part).mappings())
                for row in rows:
                    stored = {str(name): value for name, value in row.items()}
                    fields = upgrades.BY_TABLE[table.name](stored)
                    try:
                        records.append(msgspec.convert(fields, kind))
                    except (ValueError, msgspec.ValidationError) as error:
                        faults.append(f"{table.name}: {error}")
        if faults:
            warnings.warn(
                f"left out {len(faults)} damaged rows of {self.path}, the first in {faults[0]}",
                stacklevel=4,
            )
        return found

    @contextmanager
    def _transaction(self, *, write: bool) -> Iterator[Connection]:
        with _using(self.path):
            if self.path.is_dir():
                raise OSError("it is a folder")
            if write:
                self.path.parent.mkdir(parents=True, exist_ok=True)
            elif not self.path.exists():
                raise OSError("it does not exist")
            with self._engine.begin() as connection:
                connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")
                yield connection


def _readable_columns(connection: Connection, table: Table) -> Select[Any]:
    """Selects the columns that this database's format has."""
    present = set(connection.scalars(text(f"SELECT name FROM pragma_table_info('{table.name}')")))
    query = select(
        *(current for current in table.c if current.name in present or not current.server_default)
    )
    retired = schema.RETIRED.get(table.name, "")
    if retired in present:
        query = query.add_columns(column(retired, JSON, _selectable=table))
    return query


@contextmanager
def _using(path: Path) -> Iterator[None]:
    try:
        yield
    except (DBAPIError, OSError) as error:
        raise DatabaseError(
            f"cannot use the database {path}: {getattr(error, 'orig', error)}"
        ) from error


def _parsed(stored: Any) -> Any:
    """Parses JSON. Anything else stays as it is, and then fails its record's check."""
    try:
        return json.loads(stored)
    except (ValueError, TypeError, RecursionError):
        return stored


def _migrate(connection: Connection) -> None:
    from alembic import command, config  # only a new or old database pays for the import

    settings = config.Config(attributes={"connection": connection})
    settings.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    command.upgrade(settings, "head")
