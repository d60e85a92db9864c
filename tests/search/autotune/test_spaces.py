"""Declared spaces, and winners that a library ships."""

import json
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import nosa_tune
from nosa_tune.cli.main import app
from nosa_tune.search.autotune import findings, options
from tests.search.autotune.kernels import (
    LARGEST_WINS,
    block_of,
    blocks,
    call,
    double,
    doubling,
    measured,
    timed_by,
)
from tests.support.kernels import ON_GPU

only_numbers = pytest.mark.skipif(ON_GPU, reason="its stages are only numbers")


def searching(space, **more):
    return nosa_tune.autotune(space=space, key=["n"], **LARGEST_WINS | more)(double)


def test_a_small_space_is_measured_whole_within_its_constraint(db):
    space = nosa_tune.Space(
        {"BLOCK": [16, 32, 64, 128], "num_warps": [2, 4]}, lambda BLOCK, n: n >= BLOCK
    )
    assert [block_of(searching(space), n) for n in (100, 100, 40)] == [64, 64, 32]
    assert len(measured(db)) == 6 + 4


@only_numbers
def test_a_huge_space_is_never_gone_through_and_more_trials_measure_only_more(db):
    space = {
        "BLOCK": [128, 256],
        **{name: range(1, 1000) for name in ("num_stages", "num_warps", "maxnreg")},
    }
    bowl = timed_by(lambda named: 1 + abs(math.log(named["num_stages"] / 40)))
    for trials in (12, 12, 20):
        best = call(searching(space, trials=trials, **bowl))
        assert len(measured(db)) == trials
    assert best.num_stages == min(measured(db), key=lambda one: one.times_us).config["num_stages"]


@only_numbers
@pytest.mark.filterwarnings("ignore:.*disagree")
def test_a_search_that_is_drawn_to_a_wrong_config_does_not_make_it_the_majority(db):
    faults = ["", "rounded", "a", "b", "c", "idle"]
    timer = timed_by(lambda named: 1 if named["FAULT"] == "idle" else 2)
    kernel = searching(
        {"FAULT": faults, "BLOCK": [16 << n for n in range(8)], "num_stages": range(1, 9)}, **timer
    )
    assert call(kernel).kwargs["FAULT"] != "idle"
    assert {one.status for one in measured(db) if one.config["FAULT"] == "idle"} == {"disagrees"}


def test_a_choice_that_is_struck_off_is_not_launched():
    assert [block_of(searching({"BLOCK": sizes})) for sizes in ([16, 64], [16, 32])] == [64, 32]


def test_a_file_gives_anothers_autotuned_kernel_a_space(monkeypatch, tmp_path):
    (tmp_path / "spaces.py").write_text(
        "SPACES = {'tests.search.autotune.kernels.double': {'BLOCK': [64]}}"
    )
    monkeypatch.setattr(options, "for_all_kernels", {"spaces": str(tmp_path / "spaces.py")})
    assert block_of(doubling(blocks(16))) == 64
    options.for_all_kernels = {}
    assert block_of(doubling(blocks(16, 32))) == 32


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"space": {"BLOCK": []}}, "needs a list of choices"),
        ({"space": {}}, "needs some choices"),
        ({"space": {"BLOCK": [16]}, "configs": blocks(16)}, "the place of configs"),
        (
            {"space": nosa_tune.Space({"BLOCK": [16]}, lambda x: True)},
            "takes 'x', but can take only BLOCK, n",
        ),
        ({"space": nosa_tune.Space({"BLOCK": [16]}, lambda n: n < 5)}, "meets its constraint"),
        ({"space": {"BLOCK": [16]}, "winners": 5}, "expected a path"),
    ],
)
def test_mistakes_are_named(given, cause):
    with pytest.raises(nosa_tune.InputError, match=cause):
        call(nosa_tune.autotune(key=["n"], **given)(double))


@pytest.fixture
def shipped(tmp_path, db):
    """A folder with this device's winner and another GPU's. The user's database is empty."""
    assert block_of(doubling(blocks(16, 64))) == 64
    (folder := tmp_path / "tuned").mkdir()
    exported = json.loads(CliRunner().invoke(app, ["export", "--kernel", "double"]).stdout)
    (folder / "here.json").write_text(json.dumps(exported))
    exported["winners"][0] |= {
        "gpu": "another",
        "arch": 1,
        "config": exported["winners"][0]["config"] | {"BLOCK": 16},
    }
    (folder / "another.json").write_text(json.dumps(exported))
    db.unlink()
    return folder


def test_shipped_winners_are_read_under_the_database_and_never_written(shipped, db):
    files = {path: path.read_bytes() for path in shipped.iterdir()}
    assert block_of(doubling(blocks(16, 64), winners=shipped)) == 64
    assert block_of(doubling(blocks(16, 64), winners=shipped, tune=False), 300) == 64
    assert not db.exists()
    assert block_of(doubling(blocks(16, 128), winners=shipped)) == 128
    assert files == {path: path.read_bytes() for path in shipped.iterdir()}


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({}, ""),
        ({"gpu": "a third"}, "missing"),
        ({"fingerprint": "old"}, "stale"),
        ({"time_us": 9.0}, "slower"),
    ],
)
def test_the_check_tunes_nothing_and_names_each_fault(
    shipped, tmp_path, monkeypatch, db, changes, fault
):
    exported = json.loads((shipped / "here.json").read_text())
    exported["winners"][0] |= changes
    (shipped / "here.json").write_text(json.dumps(exported))
    monkeypatch.setattr(options, "for_all_kernels", {"check": str(tmp_path)})
    call(doubling(blocks(16, 64), winners=shipped))
    assert findings.read(tmp_path)[0].detail.partition(":")[0] == fault
    assert not db.exists()


def test_the_check_finds_a_winner_that_is_wrong_here_and_does_not_launch_it(tmp_path, monkeypatch):
    def spoil(named):
        if named["BLOCK"] == 64 and (tmp_path / "broken").exists():
            named["x"].mul_(2)

    def kernel():
        return doubling(blocks(16, 32, 64, pre_hook=spoil))

    assert block_of(kernel()) == 64
    (tmp_path / "broken").touch()
    monkeypatch.setattr(options, "for_all_kernels", {"check": str(tmp_path)})
    with pytest.warns(UserWarning, match="disagree"):
        assert block_of(kernel()) == 16
    assert findings.read(tmp_path)[0].detail.startswith("wrong")


@pytest.mark.slow
def test_the_example_library_is_tuned_built_and_installed_and_then_tunes_nothing(tmp_path, db):
    source, site = tmp_path / "source", tmp_path / "elsewhere/site-packages"
    shutil.copytree(Path(__file__).parents[3] / "examples/library", source)

    def python(*arguments, cwd=source, code=0, **environment):
        command, environment = (
            [sys.executable, "-m", *map(str, arguments)],
            os.environ | environment,
        )
        done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
        assert done.returncode == code, done.stderr
        return done

    assert "1 tuned" in python("nosa_tune", "run", "-m", "fastnorm").stderr
    assert ": missing" in python("nosa_tune", "run", "--check", "-m", "fastnorm", code=1).stderr
    exported = python("nosa_tune", "export", "--kernel", "fastnorm").stdout
    assert str(tmp_path) not in exported
    (source / "fastnorm/tuned").mkdir()
    (source / "fastnorm/tuned/here.json").write_text(exported)
    python("pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ".")
    python("pip", "install", "--no-deps", "--target", site, *tmp_path.glob("*.whl"))
    db.unlink()

    installed = {"cwd": site.parent, "PYTHONPATH": os.pathsep.join([str(site), *sys.path])}
    assert "1 from the database" in python("nosa_tune", "run", "-m", "fastnorm", **installed).stderr
    assert (
        "1 of 1 winners pass"
        in python("nosa_tune", "run", "--check", "-m", "fastnorm", **installed).stderr
    )
    assert (
        "nothing was checked" in python("nosa_tune", "run", "--check", "-m", "this", code=1).stderr
    )
    assert not db.exists()
