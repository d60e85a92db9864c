"""Nothing measured is lost, and no damage to an export or a database gives a traceback."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nosa_tune
from nosa_tune.db import exchange, schema
from nosa_tune.db.records import Measurement, TunedPlan
from nosa_tune.db.store import Store
from nosa_tune.evaluation.results import Measured
from nosa_tune.report import plots
from tests.support.kernels import GPU
from tests.support.models import tiny
from tests.support.records import H100, said, winner

RELEASED = Path(__file__).parents[1] / "support/released"
ODD = [
    None,
    True,
    0,
    -1,
    5,
    1.5,
    10**30,
    float("inf"),
    float("nan"),
    "",
    "x",
    "\ud800",
    "1,2",
    [],
    [1],
    {},
    {"a": [1]},
]


@pytest.fixture
def store(db):
    plan = tiny().plan(3)
    winners = [winner(name, plan.workload, GPU) for name in plan.choices]
    shared = {
        name: getattr(winners[0], name)
        for name in ("gpu", "arch", "triton", "torch", "workload", "fingerprint")
    }
    measured = Measurement(
        **shared, template=winners[0].template, config={}, status="ok", times_us=[1.0]
    )
    store = Store(db, writable=True)
    store.save(
        *winners,
        measured,
        TunedPlan(**shared, model="m", method="sparse", offload=False, time_us=2, default_us=3),
    )
    return store


def places(value):
    """Every (container, key) in it."""
    for key in (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    ):
        yield value, key
        yield from places(value[key])


def mutate(data, document):
    container, key = data.draw(st.sampled_from(list(places(document))))
    if data.draw(st.integers(0, 5)):
        container[key] = data.draw(st.sampled_from(ODD))
    else:
        del container[key]


def assert_survives(run, folder, db):
    for command in (
        ["show", "--configs", "--failures"],
        ["show", "--json"],
        ["export"],
        ["report", folder / "report"],
    ):
        shutil.rmtree(folder / "report", ignore_errors=True)
        result = run(*command, "--db", db)
        assert result.code == 0 or (result.code, result.err.count("\n")) == (2, 1)
    assert run("prefill", "--model=tiny", "--seqlen=3", "--db", db).code == 0


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setattr(plots, "convergence", lambda curves: b"")


@pytest.mark.slow
@pytest.mark.usefixtures("no_plots")
@settings(max_examples=150)
@given(data=st.data())
def test_any_mutation_of_an_export(run, store, tmp_path, data):
    mutate(data, document := json.loads(exchange.dumps(store.results())))
    (tmp_path / "plans.json").write_text(json.dumps(document))
    result = run(
        "import",
        tmp_path / "plans.json",
        "--db",
        other := shutil.copy(store.path, tmp_path / "other.db"),
    )
    if result.code:
        assert (result.code, result.err.count("\n")) == (2, 1)
    else:
        assert_survives(run, tmp_path, other)


@pytest.mark.slow
@pytest.mark.usefixtures("no_plots")
@pytest.mark.filterwarnings("ignore:left out")
@settings(max_examples=70)
@given(data=st.data())
def test_any_mutation_of_a_database_row(run, store, tmp_path, data):
    table = data.draw(st.sampled_from([schema.measurements, schema.plans, schema.winners]))
    column = data.draw(st.sampled_from([*table.c.keys(), *["workload"] * 8]))
    with (
        closing(
            sqlite3.connect(other := shutil.copy(store.path, tmp_path / "other.db"))
        ) as connection,
        connection,
    ):
        row, held = data.draw(
            st.sampled_from(connection.execute(f"SELECT rowid, {column} FROM {table}").fetchall())
        )
        value = data.draw(
            st.sampled_from([0, -1, 1e999, "", "5", "{", "[1]", "null", b"\xff", "[" * 5000])
        )
        if str(held).startswith('{"') and data.draw(st.integers(0, 3)):
            mutate(data, document := json.loads(held))
            value = json.dumps(document)
        connection.execute(
            f"UPDATE OR REPLACE {table} SET {column} = ? WHERE rowid = ?", (value, row)
        )
    assert_survives(run, tmp_path, other)


@pytest.mark.parametrize(
    "text", ["[" * 100_000, '{"format": 1' + "0" * 5000 + "}", "\xff\0"], ids=range(3)
)
def test_an_export_that_is_hardly_json(run, tmp_path, text):
    (tmp_path / "plans.json").write_text(text)
    result = run("import", tmp_path / "plans.json")
    assert (result.code, result.err.count("\n")) == (2, 1)


@pytest.mark.usefixtures("references")
def test_a_damaged_row_costs_one_warning_and_no_other_winner(store):
    with closing(sqlite3.connect(store.path)) as connection, connection:
        connection.execute("UPDATE winners SET config = '5' WHERE template IN ('core', 'compress')")
    with pytest.warns(UserWarning, match="left out 2 damaged rows") as caught:
        choices = nosa_tune.load("tiny").prefill([[1, 2, 3]]).plan.choices
    assert (len(said(caught)), choices["rms_norm"].source) == (1, "database")


def test_a_writer_that_is_killed_in_a_commit_costs_readers_nothing(store):
    before = store.results()
    spills = (
        "PRAGMA cache_size = 1; BEGIN; DELETE FROM winners; "
        "CREATE TABLE t AS SELECT zeroblob(9999999);"
    )
    program = (
        f"import os, sqlite3, sys; (c := sqlite3.connect(sys.argv[1])).executescript({spills!r})\n"
    )
    program += "os.kill(os.getpid(), 9)"
    subprocess.run([sys.executable, "-c", program, store.path], check=False)
    assert Path(f"{store.path}-journal").stat().st_size
    assert Store(store.path, writable=False).results() == before


def test_import_keeps_the_faster_of_two_duplicates(run, store, tmp_path):
    one = store.results().winners[0]
    for name, times in (("a", (3.0, 4.0)), ("b", (4.0, 3.0))):
        document = {
            "format": 1,
            "plans": [],
            "winners": [vars(replace(one, time_us=time)) for time in times],
        }
        (tmp_path / "plans.json").write_text(json.dumps(document))
        run("import", tmp_path / "plans.json", "--db", tmp_path / name)
        assert [
            held.time_us for held in Store(tmp_path / name, writable=False).results().winners
        ] == [3.0]


def test_runs_that_share_a_folder_keep_each_others_cells(run, tmp_path):
    run("bench", "--model=tiny", "--method=dense", "--seqlen=8", "--out", tmp_path)
    [cell] = Measured.read(tmp_path).cells
    with ThreadPoolExecutor(4) as threads:
        list(
            threads.map(
                lambda length: Measured.add_to(tmp_path, replace(cell, seqlen=length)), range(9, 29)
            )
        )
    assert [one.seqlen for one in Measured.read(tmp_path).cells] == list(range(8, 29))


def test_a_report_keeps_the_searches_that_it_had(run, store, tmp_path):
    [*_, one], [measured] = store.results().winners, store.measurements()
    Store(tmp_path / "theirs.db", writable=True).save(
        replace(one, gpu="theirs"), replace(measured, gpu="theirs")
    )
    assert (
        run("report", tmp_path, "--db", tmp_path / "theirs.db").code
        == run("report", tmp_path).code
        == 0
    )
    text = (tmp_path / "report.md").read_text()
    assert (text.count("# The search on"), text.count("## Convergence")) == (2, 2)


def test_the_commands_take_the_first_releases_files(run, db, tmp_path):
    with closing(sqlite3.connect(db)) as connection:
        connection.executescript((RELEASED / "tuned.sql").read_text())
    assert run("import", RELEASED / "export.json", "--db", tmp_path / "other.db").code == 0
    assert len(Measured.read(RELEASED).cells) == 1

    assert run("show", "--check").code == 1  # their fingerprints are of another kind
    [stays, summary] = run("refresh", "--device=cpu").out.splitlines()
    # That release did not record which algorithms a schedule had met.
    assert stays.startswith("dense_schedule")
    assert summary == "Refreshed 4 of 5 stale winners."


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("bench --model=tiny --out /proc/nothing", "cannot write"),
        ("regress --model=tiny --save --baselines /proc/nothing", "cannot write"),
        ("prefill --model=tiny --seqlen 1M --batch 5000000000", "GiB"),
        ("show --db ~nouser/x", "nobody's home folder"),
        ("show --db /", "it is a folder"),
        ("export --db nothere.db", "does not exist"),
        ("report nothere", "there is no folder"),
        ("search --model=tiny --cached 4M", "above the limit"),
    ],
)
def test_a_mistake_gets_one_line_before_any_weights_are_read(run, monkeypatch, command, cause):
    monkeypatch.setattr("nosa_tune.api.loading.random_weights", None)
    result = run(*command.split())
    assert (result.code, result.err.count("\n")) == (2, 1)
    assert cause in result.err


@pytest.mark.slow
def test_a_full_disk_and_an_ascii_terminal(store):
    store.save(winner("gate_up", tiny().plan(64).workload, H100))
    command = [sys.executable, "-m", "nosa_tune"]
    with Path("/dev/full").open("w") as full:
        done = subprocess.run([*command, "export"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (2, "error: [Errno 28] No space left on device\n")
    done = subprocess.run(
        [*command, "show"], env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True
    )
    assert done.returncode == 0
    assert f"gate_up on {H100.name}".encode() in done.stdout  # a winner that is in no plan


@pytest.mark.parametrize("words", ["--help", "--version", "search --help"])
def test_help_imports_no_torch(words):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "nosa_tune", *words.split()],
        capture_output=True,
        text=True,
    )
    assert done.stdout.startswith(
        f"nosa-tune {nosa_tune.__version__}" if "version" in words else "Usage"
    )
    assert not {"torch", "sqlalchemy", "numpy"} & set(done.stderr.split())
