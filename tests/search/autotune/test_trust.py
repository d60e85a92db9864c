"""A check that was asked for runs, a config that is known to be bad does not, and no result
outlives its grounds.
"""

import importlib
import sqlite3
import threading
import time
from contextlib import closing
from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl
from sqlalchemy import Engine, event

import nosa_tune
from nosa_tune.db.documents import lock_for
from nosa_tune.db.store import Store
from nosa_tune.search.autotune import database
from nosa_tune.search.autotune.sources import why_stale
from tests.search.autotune.kernels import (
    LARGEST_WINS,
    block_of,
    blocks,
    call,
    doubling,
    faulty,
    grid,
    measured,
    timed_by,
)
from tests.support.kernels import DEVICE

pytestmark = pytest.mark.filterwarnings("ignore:.*were not chosen")
SMALLEST_WINS = timed_by(lambda named: named["BLOCK"])


def twice(x, out):
    out.copy_(2 * x)


@triton.jit
def _row_sum(x, out, n, BLOCK: tl.constexpr):
    """Right only if BLOCK covers the row."""
    at = tl.arange(0, BLOCK)
    tl.store(out, tl.sum(tl.load(x + at, at < n, 0.0)))


def summing(*sizes, **options):
    checked = {"reference": lambda x, out: out.copy_(x.sum()[None])} | SMALLEST_WINS
    return nosa_tune.autotune(blocks(*sizes), ["n"], **checked | options)(_row_sum)


def sum_of(kernel, n, fill=1.0):
    kernel[(1,)](torch.full([n], fill, device=DEVICE), out := torch.zeros(1, device=DEVICE), n)
    return out.item()


@pytest.mark.slow
def test_a_lone_config_meets_its_reference_and_is_widened():
    with pytest.raises(nosa_tune.SearchError, match="no config"):
        call(doubling([faulty("scaled")], reference=twice))
    more_warps_win = timed_by(lambda named: 1 / named["num_warps"])
    assert call(doubling(blocks(16), widen=True, **more_warps_win)).num_warps == 16


def test_a_database_that_cannot_be_written_skips_no_check(db):
    db.mkdir()
    with pytest.warns(UserWarning, match="will not be kept"):
        assert block_of(doubling([faulty("scaled"), *blocks(16)], reference=twice)) == 16


@pytest.mark.parametrize("blank", [0.0, torch.nan])
@pytest.mark.parametrize("same_process", [False, True])
def test_a_check_on_blank_data_is_repeated(blank, same_process):
    sum_of(kernel := summing(32, 128), 100, blank)
    assert sum_of(kernel if same_process else summing(32, 128), 100) == 100


@pytest.mark.parametrize("options", [{"tune": False}, {"buckets": True}], ids=str)
def test_a_winner_from_another_size_is_checked_first(options):
    assert sum_of(
        summing(32, 64, 128, buckets="buckets" in options), 32 if "tune" in options else 49
    ) in (32, 49)
    assert sum_of(summing(32, 64, 128, **options), 33 if "tune" in options else 64) in (33, 64)
    assert sum_of(summing(32, 64, 128, **options), 65) == 65


def test_a_winner_from_another_size_must_pass_the_pruning():
    covering = {
        "early_config_prune": lambda configs, named, **_: [
            c for c in configs if c.kwargs["BLOCK"] >= named["n"]
        ]
    }
    assert sum_of(summing(32, 64, 128, prune_configs_by=covering, reference=None), 30) == 30
    assert (
        sum_of(summing(32, 64, 128, prune_configs_by=covering, reference=None, tune=False), 40)
        == 40
    )


@pytest.mark.slow
def test_where_every_config_is_known_to_be_wrong_none_runs_untuned():
    for tune in (True, False):
        with pytest.raises(nosa_tune.SearchError):
            sum_of(summing(16, 32, tune=tune), 100)


@pytest.mark.parametrize("tune", [True, False])
def test_a_config_that_is_struck_off_the_list_stops_running(tune):
    def kernel(*warps, **options):
        configs = [triton.Config({"BLOCK": 16}, num_warps=count) for count in warps]
        return doubling(configs, **timed_by(lambda named: 1 / named["num_warps"]), **options)

    assert call(kernel(1, 2, 8)).num_warps == 8
    assert call(kernel(2, 1, tune=tune)).num_warps == 2


@triton.jit
def _apply(x, out, FUNCTION: tl.constexpr, BLOCK: tl.constexpr):
    tl.store(out, FUNCTION(tl.load(x)))


@pytest.mark.slow
def test_an_edit_to_anything_that_decided_a_result_measures_again(db, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    parts = {"helper": "v * 2", "grid": "(1,)", "hook": "None", "timer": "1.0", "comment": ""}
    text = (
        "import triton, triton.language as tl\n@triton.jit\ndef helper(v):\n    return {helper}  "
        "# {comment}\n"
        "def grid(meta):\n    return {grid}\ndef hook(named):\n    return {hook}\n"
        "def timer(launch, quantiles):\n    return [{timer}] * 3\n"
    )
    edits = [
        {},
        {"comment": "new"},
        {"helper": "v + 2"},
        {"grid": "(1, 1)"},
        {"hook": "0"},
        {"timer": "2.0"},
    ]
    counts = []
    for edit in edits:
        parts |= edit
        (file := tmp_path / "edited.py").write_text(text.format(**parts) + "#" * len(counts))
        module = importlib.util.module_from_spec(
            spec := importlib.util.spec_from_file_location("edited", file)
        )
        spec.loader.exec_module(module)
        kernel = nosa_tune.autotune(
            blocks(16, 32, pre_hook=module.hook), [], do_bench=module.timer
        )(_apply)
        kernel[module.grid](
            torch.ones(1, device=DEVICE), torch.zeros(1, device=DEVICE), module.helper
        )
        counts.append(len(measured(db)))
    assert counts == [2, 2, 4, 6, 8, 10]


@pytest.mark.slow
def test_a_longer_timeout_gives_a_config_another_chance():
    slow_to_time = timed_by(
        lambda named: (time.sleep(1.5 * (named["BLOCK"] == 32)), 1 / named["BLOCK"])[1]
    )
    assert [
        block_of(doubling(blocks(16, 32), timeout=limit, **slow_to_time)) for limit in (1, 30)
    ] == [16, 32]


def test_an_edited_kernel_is_seen_to_be_stale_without_running_it(db, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    text = (
        "import triton, triton.language as tl\nV = tl.constexpr({})\n@triton.jit\ndef k(x, BLOCK: "
        "tl.constexpr):\n"
    )
    text += "    tl.store(x, V)\n"
    (file := tmp_path / "mine.py").write_text(text.format(1.0))
    nosa_tune.autotune(blocks(16, 32), [], **LARGEST_WINS)(importlib.import_module("mine").k)[(1,)](
        torch.zeros(1, device=DEVICE)
    )
    [winner] = Store(db, writable=False).winners()
    file.write_text("# a comment\n" + text.format(1.0))
    assert why_stale(winner) is None
    file.write_text(text.format(22.0))
    assert "k has changed" in why_stale(winner)


@pytest.mark.parametrize("tune", [True, False])
def test_a_new_key_reads_no_more_of_a_large_database(db, tune):
    call(doubling(blocks(16, 32)))
    store, steps = Store(db, writable=True), [0]
    [winner] = store.winners()

    def count_steps(connection, record):
        connection.set_progress_handler(lambda: steps.__setitem__(0, steps[0] + 1), 10)

    costs = []
    for n, stored in ((41, range(1000, 1100)), (42, range(1100, 4000))):
        store.save(*(replace(winner, workload=winner.workload | {"n": size}) for size in stored))
        event.listen(Engine, "connect", count_steps)
        steps[0] = 0
        call(doubling(blocks(16, 32), tune=tune), n)
        event.remove(Engine, "connect", count_steps)
        costs.append(steps[0])
    assert 0 < costs[1] < 1.5 * costs[0]


def test_waiting_for_another_process_is_said(db, capfd, monkeypatch):
    monkeypatch.setattr(database, "QUIET_SECONDS", 0.01)
    other, said = lock_for(db), ""
    with other:
        (thread := threading.Thread(target=call, args=[doubling(blocks(16, 32))])).start()
        while "waiting for another process" not in (said := said + capfd.readouterr().err):
            assert thread.is_alive()
            time.sleep(0.01)
    thread.join()


def test_no_contents_of_a_tensor_are_stored(db):
    x = torch.full([4], 31337.0, device=DEVICE)
    doubling(blocks(16, 32), key=["x", "n"])[grid(4)](x, torch.zeros_like(x), 4)
    with closing(sqlite3.connect(db)) as connection:
        dump = "".join(connection.iterdump())
    assert "tensor[4]" in dump
    assert "31337." not in dump


@pytest.mark.parametrize("same_process", [False, True])
def test_a_reference_is_met_at_each_size_that_the_key_leaves_out(same_process):
    def unkeyed():
        checked = {"reference": lambda x, out: out.copy_(x.sum()[None])} | SMALLEST_WINS
        return nosa_tune.autotune(blocks(32, 64, 128), [], **checked)(_row_sum)

    kernel = unkeyed()
    assert [sum_of(kernel if same_process else unkeyed(), n) for n in (30, 100, 50, 30)] == [
        30,
        100,
        50,
        30,
    ]
    assert len(kernel.cache) == int(same_process)


def test_a_widened_search_leaves_alone_a_kernel_that_reads_what_it_wrote(db):
    @triton.jit
    def reverse(x, BLOCK: tl.constexpr):
        at = tl.arange(0, BLOCK)
        tl.store(x + 63 - at, tl.load(x + at, at < 64), at < 64)

    more_warps_win = timed_by(lambda named: 1 / named["num_warps"])
    kernel = nosa_tune.autotune(blocks(64, num_warps=1), [], widen=True, **more_warps_win)(reverse)
    kernel[(1,)](torch.arange(64.0, device=DEVICE))
    assert (kernel.best_config.num_warps, len(measured(db))) == (1, 1)
