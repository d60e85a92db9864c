"""What a release has written opens whole."""

import json
import os
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
import triton

import nosa_tune
from nosa_tune.db import exchange
from nosa_tune.db.store import Store
from tests.support import released

TOKENS = json.loads((released.FOLDER / "caches/tokens.json").read_text())
FORMAT_2 = json.loads((released.FOLDER / "caches-2/tokens.json").read_text())
DATABASES = {
    "tuned.sql": "export.json",
    "tuned-0002.sql": "export-0002.json",
    "tuned-0003.sql": "export-0003.json",
}
pytestmark = pytest.mark.usefixtures("references")


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("method", TOKENS)
def test_a_saved_cache_continues_with_the_same_tokens(tmp_path, method, offload):
    model = nosa_tune.load(
        released.checkpoint(tmp_path), method=method, offload=offload, **released.OPTIONS
    )
    want, old = TOKENS[method], released.FOLDER / f"caches/{method}.cache"
    model.load_cache(old).save(again := tmp_path / "again.cache")
    if method == "infinigen":
        # It reads a short cache afresh, along eigenvectors that differ between processors, and with
        # them its steps.
        prompts = [
            [*ids, *more]
            for ids, more in zip(model.load_cache(old)._contents.ids, want["more"], strict=True)
        ]
        afresh = model.generate(prompts, max_new_tokens=8)
        assert [new[0] for new in afresh] == [new[0] for new in want["then"]]
        want = want | {"then": afresh}
    for path in (old, again):
        assert model.load_cache(path).lengths == [379, 9]
        assert model.generate(cache=model.load_cache(path), max_new_tokens=8) == want["continues"]
        assert (
            model.generate(want["more"], cache=model.load_cache(path), max_new_tokens=8)
            == want["then"]
        )


@pytest.mark.parametrize("name", FORMAT_2)
def test_a_saved_cache_of_format_2_continues_with_the_same_tokens(tmp_path, name):
    want = FORMAT_2[name]
    path = released.FOLDER / f"caches-2/{name}.cache"
    model = nosa_tune.load(released.checkpoint(tmp_path), **want["options"], **released.OPTIONS)
    assert model.load_cache(path).lengths == want["lengths"]
    assert model.generate(cache=model.load_cache(path), max_new_tokens=8) == want["continues"]

    answers = model.generate(want["more"], cache=model.load_cache(path), max_new_tokens=8)
    # Its later steps follow eigenvectors that differ between processors.
    compared = 1 if name == "infinigen" else 8
    assert [answer[:compared] for answer in answers] == [
        answer[:compared] for answer in want["then"]
    ]


@pytest.mark.parametrize(("dump", "export"), DATABASES.items())
def test_a_database_is_read_as_it_is_and_migrated_whole(db, dump, export):
    exported = exchange.read(released.FOLDER / export)
    with closing(sqlite3.connect(db)) as connection:
        connection.executescript((released.FOLDER / dump).read_text())
        [[rows]] = connection.execute("SELECT count(*) FROM measurements")
    untouched, measurements = db.read_bytes(), Store(db, writable=False).measurements()
    assert rows == len(measurements) > len(exported.winners) > len(exported.plans) > 0
    assert exchange.dumps(Store(db, writable=False).results()) == exchange.dumps(exported)
    assert db.read_bytes() == untouched
    migrated = Store(db, writable=True)
    assert (exchange.dumps(migrated.results()), migrated.measurements()) == (
        exchange.dumps(exported),
        measurements,
    )
    assert nosa_tune.load("tiny", method="dense", device="cpu").plan(64).source == "database"


def test_the_last_releases_autotuned_winner_is_used_and_its_plain_ones_are_never_run_unchecked(
    db, tmp_path
):
    """Its plain winners passed a check that could miss a race or a wrong tile."""
    with closing(sqlite3.connect(db)) as connection:
        connection.executescript((released.FOLDER / "tuned-0003.sql").read_text())
    winners = {
        winner.template.rpartition(".")[2]: winner for winner in Store(db, writable=False).winners()
    }
    assert [winners[name].evidence.needs_new_check for name in ("triple", "row_sum", "negate")] == [
        False,
        True,
        True,
    ]
    assert winners["row_sum"].evidence.trial_limit == 5

    command = [
        sys.executable,
        "-B",
        "-m",
        "nosa_tune",
        "run",
        "--plain",
        "--spaces",
        "spaces.py",
        "--no-tune",
        "main.py",
    ]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(
        command, cwd=released.FOLDER / "program", env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    is_its_triton = triton.__version__ == winners["triple"].triton
    assert f"{int(is_its_triton)} from the database" in done.stderr
    assert "TILE=256" not in done.stderr
