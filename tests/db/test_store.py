import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import create_engine

from nosa_tune import DatabaseError
from nosa_tune.db import schema
from nosa_tune.db.jobs import Job, Line
from nosa_tune.db.store import KEPT_JOBS, Store
from tests.support.kernels import workload
from tests.support.records import H100, winner

CORE = winner("core", workload(), H100)


def test_the_migrations_build_the_schema(db):
    Store(db, writable=True)
    with create_engine(f"sqlite:///{db}").connect() as connection:
        context = MigrationContext.configure(connection)
        assert compare_metadata(context, schema.metadata) == []
        assert context.get_current_revision() == schema.REVISION


def test_a_record_replaces_the_one_with_its_key_whatever_the_order_of_fields(tmp_path):
    path = tmp_path / "a folder with ? # and %41" / "ünï.db"
    newer = replace(CORE, workload=dict(reversed(CORE.workload.items())), time_us=5.0)
    hostile = replace(CORE, gpu="'; DROP TABLE winners; --")
    Store(path, writable=True).save(CORE, hostile, newer)
    assert Store(path, writable=False).results().winners == (hostile, newer)
    assert path.exists()


def test_writers_and_a_reader_share_a_database(db):
    store = Store(db, writable=True)

    def work(index):
        store.save(replace(CORE, gpu=f"GPU {index}"))
        return len(Store(db, writable=False).results().winners)

    with ThreadPoolExecutor(4) as threads:
        assert max(threads.map(work, range(24))) == 24


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        (None, "not a database"),
        ("CREATE TABLE notes (text)", "not a nosa-tune database"),
        ("UPDATE alembic_version SET version_num = '9999'", "newer nosa-tune"),
    ],
)
def test_a_file_that_is_not_ours_to_write_is_left_alone(db, statement, cause):
    if statement is None:
        db.write_text("somebody's notes\n" * 50)
    else:
        if "UPDATE" in statement:
            Store(db, writable=True)
        with closing(sqlite3.connect(db)) as connection, connection:
            connection.execute(statement)
    before = db.read_bytes()
    with pytest.raises(DatabaseError, match=cause):
        Store(db, writable=True)
    assert db.read_bytes() == before


def test_the_latest_jobs_are_kept_and_a_damaged_one_costs_a_warning(db):
    store = Store(db, writable=True)
    assert store.latest_job() is None
    jobs = [
        Job(command=f"run {nth}", created="", lines=[Line(kernel="a.b", calls=nth)])
        for nth in range(KEPT_JOBS + 3)
    ]
    for job in jobs:
        store.save_job(job)
    assert store.latest_job() == jobs[-1]
    with closing(sqlite3.connect(db)) as connection, connection:
        assert connection.execute("UPDATE jobs SET job = '{'").rowcount == KEPT_JOBS
    with pytest.warns(UserWarning, match="damaged"):
        assert store.latest_job() is None
