"""`find`: from a launch as written to a winner with moved tiles, an export, and a page."""

import json
import os
import subprocess
import sys
import time

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction
from typer.testing import CliRunner

import nosa_tune
from nosa_tune.cli.main import app
from nosa_tune.search.autotune import session, summary
from nosa_tune.search.autotune.plain import describing
from tests.search.autotune.kernels import measured, timed_by
from tests.search.autotune.plain_kernels import given, planted, spaces
from tests.search.autotune.tiled_kernels import generate

pytestmark = [planted, pytest.mark.slow]
AS_WRITTEN = InterpretedFunction.run
launched_tiles = []


def larger_is_faster(*args, **keywords):
    launched_tiles.append(given()["TILE"])
    time.sleep(0.005 + 1.6 / given()["TILE"])


def smaller_is_faster(*args, **keywords):
    launched_tiles.append(given()["TILE"])
    time.sleep(0.002 * given()["TILE"])


def as_written_is_fastest(*args, **keywords):
    launched_tiles.append(given()["TILE"])
    options = given().get("num_warps", 4), given().get("num_stages", 3)
    time.sleep(0.005 if options == (4, 3) else 0.05)


def made_with(kind, hook, folder, seed=0):
    made = generate(kind, seed, folder)
    made.kernel.pre_run_hooks.append(hook)
    return made


def tile_of_launch(made, n):
    """Once its result is seen to be that of the launch as written."""
    want, got = made.arguments(n, seed=n), made.arguments(n, seed=n)
    hooks = made.kernel.pre_run_hooks
    made.kernel.pre_run_hooks = []
    AS_WRITTEN(made.kernel, *want, TILE=made.tile, grid=made.grid(n), warmup=False)
    made.kernel.pre_run_hooks = hooks

    made.kernel[made.grid(n)](*got, TILE=made.tile)
    torch.testing.assert_close(got[1], want[1], atol=1e-4, rtol=1e-4)
    return launched_tiles[-1]


def test_a_found_tile_moves_at_every_length_with_no_further_check(plain, db, tmp_path):
    plain(find=True, trials=9)
    made = made_with("masked", larger_is_faster, tmp_path)
    assert tile_of_launch(made, 100) == 8 * made.tile
    assert summary.rows[-1].outcome.startswith(f"TILE {made.tile} → {8 * made.tile}")
    first = measured(db)
    plain(find=True, tune=False)
    assert {tile_of_launch(made, n) for n in (1, 99, 128, 700)} == {8 * made.tile}
    assert measured(db) == first


def test_warps_and_stages_come_first_and_then_each_constant_alone(plain, db, tmp_path):
    plain(find=True, trials=9)
    made = made_with("masked", larger_is_faster, tmp_path)
    tile_of_launch(made, 100)
    configs = [row.config for row in measured(db)]
    assert [config["TILE"] for config in configs[:4]] == [made.tile] * 4
    assert len({config["TILE"] for config in configs[4:9]} - {made.tile}) == 5
    assert len({config["num_warps"] for config in configs[4:9]}) == 1


def test_a_tile_is_then_tried_with_the_warps_and_stages_that_suit_it(
    plain, db, tmp_path, monkeypatch
):
    monkeypatch.setattr(describing, "CHOICES", {"num_warps": (2, 4, 8), "num_stages": (2, 3)})
    plain(find=True, trials=13)
    made = made_with("masked", as_written_is_fastest, tmp_path)
    tile_of_launch(made, 100)
    tried = [
        (row.config["TILE"] / made.tile, row.config["num_warps"], row.config["num_stages"])
        for row in measured(db)
    ]
    assert {(0.5, 2, 3), (2, 8, 3), (2, 4, 2)} == {*tried[-3:]}


def test_a_launch_whose_guard_fails_runs_as_written(plain, tmp_path):
    plain(find=True, trials=9)
    made = made_with("whole tiles only", larger_is_faster, tmp_path)
    assert [tile_of_launch(made, n) for n in (256, 200, 256)] == [
        8 * made.tile,
        made.tile,
        8 * made.tile,
    ]
    assert summary.rows[-1].line.guards == [f"n % {8 * made.tile} == 0"]


def test_a_tile_that_is_right_on_this_call_alone_stays_and_the_table_says_why(plain, db, tmp_path):
    plain(find=True, trials=9)
    made = made_with("scales", larger_is_faster, tmp_path)
    assert tile_of_launch(made, 5) == made.tile
    line = summary.rows[-1].line
    assert "TILE stays: something is kept or looked up for each tile" in line.outcome + line.note
    assert not any("TILE" in row.config for row in measured(db))


def test_a_declared_tile_that_shrinks_gets_a_larger_grid(plain, tmp_path):
    plain(spaces=spaces(tmp_path, '{"TILE": [4]}', "kernel"))
    made = made_with("helper", smaller_is_faster, tmp_path)
    made.has_a_grid_function = False
    assert [tile_of_launch(made, n) for n in (3, 4, 15)] == [4] * 3


def test_a_declared_tile_stays_where_a_length_in_a_tensor_could_make_it_wrong(plain, tmp_path):
    plain(spaces=spaces(tmp_path, '{"TILE": [64]}', "kernel"))
    made = made_with("ragged unmasked", larger_is_faster, tmp_path)
    assert [tile_of_launch(made, n) for n in (256, 200)] == [made.tile] * 2
    line = summary.rows[-1].line
    assert "TILE stays: a length in a tensor" in line.outcome + line.note


@pytest.mark.parametrize("has_a_grid_function", [True, False])
def test_it_searches_around_an_autotuners_configs_if_the_grid_follows(plain, has_a_grid_function):
    plain(plain=False, find=True)

    @nosa_tune.autotune(
        [triton.Config({"TILE": size}) for size in (8, 16)],
        key=["n"],
        **timed_by(lambda named: 1 + 64 / named["TILE"]),
    )
    @triton.jit
    def increment(x, n, TILE: tl.constexpr):
        at = tl.program_id(0) * TILE + tl.arange(0, TILE)
        tl.store(x + at, tl.load(x + at, at < n) + 1, at < n)

    x = torch.zeros(100)
    for _ in range(2):
        increment[
            (lambda meta: (triton.cdiv(100, meta["TILE"]),)) if has_a_grid_function else (13,)
        ](x, 100)
    assert (x.tolist(), increment.best_config.kwargs["TILE"]) == (
        [2] * 100,
        64 if has_a_grid_function else 16,
    )
    [line] = summary.own_lines()
    assert (line.calls, "the grid does not follow it" in line.note) == (2, not has_a_grid_function)


def test_an_export_names_what_moved_and_is_all_that_production_needs(
    plain, db, tmp_path, monkeypatch
):
    plain(find=True, trials=9)
    made = made_with("masked", larger_is_faster, tmp_path)
    tile_of_launch(made, 100)
    export = tmp_path / "winners.json"
    assert CliRunner().invoke(app, ["export", "--out", str(export)]).exit_code == 0
    [winner] = json.loads(export.read_text())["winners"]
    assert (winner["config"]["TILE"], winner["evidence"]["written"]["TILE"]) == (
        8 * made.tile,
        made.tile,
    )
    assert winner["evidence"]["grid"] == [f"grid[0] = cdiv(grid[0] * {made.tile}, {8 * made.tile})"]

    monkeypatch.setattr(
        session.Session, "tuner", lambda *arguments: pytest.fail("it started a worker")
    )
    plain(plain=False, tune=False, winners=export, db=tmp_path / "nowhere" / "tuned.db")
    assert [tile_of_launch(made, n) for n in (100, 77, 900)] == [8 * made.tile] * 3
    assert not (tmp_path / "nowhere").exists()


LIBRARY = """
import time, torch, triton, triton.language as tl

@triton.jit
def increment(x, n, TILE: tl.constexpr):
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    tl.store(x + at, tl.load(x + at, at < n) + {step}, at < n)

def call(n, times=1):
    x = torch.zeros(n)
    for _ in range(times):
        increment[(triton.cdiv(n, 4),)](x, n, 4)
    increment.run(x, n, 4, grid=(triton.cdiv(n, 4),), warmup=False)
    assert x.tolist() == [(times + 1) * {step}] * n
"""
PROGRAM = """
import multiprocessing, os, signal, large, small

small.call(4)
worker = multiprocessing.get_context("fork").Process(target=large.call, args=(256, 2))
worker.start()
worker.join()
large.call(256, 2)
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def command(tmp_path, db):
    for name, step in ("small", 1), ("large", 2):
        (tmp_path / f"{name}.py").write_text(LIBRARY.format(step=step))
    (tmp_path / "main.py").write_text(PROGRAM)

    def run(*arguments):
        program = [sys.executable, "-m", "nosa_tune", *arguments]
        return subprocess.run(
            program, cwd=tmp_path, env=os.environ, capture_output=True, text=True, check=False
        )

    return run


def rows_in(printed):
    lines = printed.splitlines()
    header = next(nth for nth, line in enumerate(lines) if line.startswith("share"))
    return [line.split() for line in lines[header + 1 :]]


def test_the_table_has_every_process_and_outlasts_a_kill_and_becomes_a_page(command, db, tmp_path):
    done = command("run", "--find", "--skip", "small", "--trials", "12", "main.py")
    assert done.returncode == -9
    large, small = rows_in(done.stderr)
    assert (large[:3], large[5]) == (["100%", "large.increment", "large.py:12"], "6")
    assert "TILE 4 → " in " ".join(large)
    assert (small[0], small[2], small[-3:]) == ("small.increment", "2", ["tuning", "is", "off"])
    assert {row.template for row in measured(db)} == {"large.increment"}

    assert command("report", "page").returncode == 0
    page = (tmp_path / "page" / "report.md").read_text()
    assert "Changes to make in the source" in page
    assert "cdiv(grid" in page

    command("export", "--out", "winners.json")
    (tmp_path / "serve.py").write_text("import large; large.call(256, 2)")
    in_production = command("run", "--no-tune", "--winners", "winners.json", "serve.py")
    assert "TILE 4 → " in " ".join(rows_in(in_production.stderr)[0])


def test_a_profile_times_every_kernel_and_tunes_none(command, db):
    rows = rows_in(command("run", "--profile", "main.py").stderr)
    assert [(row[1], row[2], row[5]) for row in rows[:2]] == [
        ("large.increment", "large.py:12", "4"),
        ("large.increment", "large.py:13", "2"),
    ]
    assert [row[1] for row in rows[2:]] == ["small.increment"] * 2
    assert measured(db) == []


def test_only_the_named_kernels_are_tuned(command, db):
    command("run", "--plain", "--only", "small", "--only", "other", "--trials", "1", "main.py")
    assert {row.template for row in measured(db)} == {"small.increment"}
