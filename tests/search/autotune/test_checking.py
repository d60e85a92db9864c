"""A config with another result is never chosen, and tensors end as after one launch."""

import math
import threading
import time
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

import nosa_tune
from nosa_tune.search.autotune.replay import snapshot
from tests.search.autotune.kernels import (
    LARGEST_WINS,
    accumulate,
    block_of,
    blocks,
    call,
    doubling,
    faulty,
    grid,
    measured,
    outcomes,
    timed_by,
)
from tests.support.kernels import DEVICE
from tests.support.records import said


def twice(x, out):
    out.copy_(2 * x)


@pytest.mark.parametrize("fault", ["scaled", "one element", "nan", "overrun", "idle"])
def test_the_first_and_fastest_config_loses_if_most_disagree_with_it(db, fault):
    with pytest.warns(UserWarning, match=f"1 of the 3 configs .* disagree .* FAULT={fault}"):
        assert block_of(doubling([faulty(fault), *blocks(16, 32)])) == 32
    assert outcomes(db) == {fault: "disagrees", 16: "ok", 32: "ok"}


def test_with_no_majority_the_fastest_is_taken_and_that_is_said_once(db):
    kernel = doubling([faulty("scaled"), *blocks(16)])
    with pytest.warns(UserWarning, match="out of .*double went unchecked") as caught:
        [
            kernel[grid(n)](torch.ones(n, device=DEVICE), torch.zeros(n, device=DEVICE), n)
            for n in (50, 60)
        ]
    assert (len(said(caught)), kernel.best_config.kwargs["BLOCK"]) == (1, 256)
    assert outcomes(db) == {"scaled": "ok", 16: "ok"}


def test_more_warps_are_no_more_votes(db):
    wrong = [
        triton.Config({"BLOCK": 256, "FAULT": "scaled"}, num_warps=warps) for warps in (1, 2, 4, 8)
    ]
    with pytest.warns(UserWarning, match="4 of the 6"):
        assert block_of(doubling([*wrong, *blocks(16, 32)])) == 32


@triton.jit
def _squares(x, partial, WIDTH: tl.constexpr):
    value = tl.load(x + tl.program_id(0) * WIDTH + tl.arange(0, WIDTH))
    tl.store(partial + tl.program_id(0), tl.sum(value * value))


@pytest.mark.filterwarnings("ignore:.*went unchecked")
def test_partial_sums_that_lie_differently_accuse_no_config(db):
    configs = [
        triton.Config({"WIDTH": width}, num_warps=warps)
        for width in (32, 64, 128)
        for warps in (4, 8)
    ]
    kernel = nosa_tune.autotune(configs, [], **timed_by(lambda named: 1 / named["WIDTH"]))(_squares)
    x, partial = torch.randn(256, device=DEVICE), torch.zeros(8, device=DEVICE)
    kernel[lambda meta: (256 // meta["WIDTH"],)](x, partial)
    assert kernel.best_config.kwargs["WIDTH"] == 128
    torch.testing.assert_close(partial.sum(), x @ x)
    assert {one.status for one in measured(db)} == {"ok"}


@triton.jit
def _total(x, out, BLOCK: tl.constexpr):
    total = tl.zeros([BLOCK], tl.float32)
    for start in tl.static_range(0, 512, BLOCK):
        total += tl.load(x + start + tl.arange(0, BLOCK))
    tl.store(out, tl.sum(total))


@pytest.mark.filterwarnings("error")
def test_a_sum_that_cancels_is_no_disagreement(db):
    x = torch.randn(512, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    nosa_tune.autotune(blocks(16, 64, 512), [], **LARGEST_WINS)(_total)[(1,)](
        x - x.mean(), x.new_ones(1)
    )
    assert set(outcomes(db).values()) == {"ok"}


@pytest.mark.slow
@pytest.mark.parametrize("reference", [None, twice])
def test_writing_past_a_view_loses_whatever_the_vote(db, reference):
    both = torch.randn(2, 101, device=DEVICE)
    x, out, expected = both[0, :100], both[1, :100], both.clone()
    expected[1, :100] = 2 * x
    kernel = doubling([faulty("overrun"), faulty("overrun", 128), *blocks(16)], reference=reference)
    with pytest.warns(UserWarning, match="2 of the 3 .* (writes outside|relative error)"):
        kernel[grid(100)](x, out, 100)
    assert torch.equal(both, expected)


def test_one_wrong_element_shows_among_many(db):
    with pytest.warns(UserWarning, match="disagree"):
        assert (
            block_of(doubling([faulty("one element", 16384), *blocks(4096, 8192)]), n=50_000)
            == 8192
        )


def test_rounding_is_no_disagreement_and_the_tolerance_can_be_set(db):
    assert call(doubling([faulty("rounded"), *blocks(16)])).kwargs["FAULT"] == "rounded"
    with pytest.warns(UserWarning, match="disagree"):
        assert block_of(doubling([faulty("rounded"), *blocks(16, 32)], tolerance=0)) == 32
    unchecked, x = (
        doubling([faulty("nan"), *blocks(16)], tolerance=math.inf),
        torch.ones(9, device=DEVICE),
    )
    unchecked[grid(9)](x, x.clone(), 9)
    assert unchecked.best_config.kwargs["FAULT"] == "nan"


def test_an_output_that_holds_the_answer_already_hides_nothing(db):
    kernel, x = doubling([faulty("idle"), *blocks(16, 32)]), torch.randn(100, device=DEVICE)
    with pytest.warns(UserWarning, match="disagree"):
        kernel[grid(100)](x, 2 * x, 100)
    assert outcomes(db) == {"idle": "disagrees", 16: "ok", 32: "ok"}


def test_new_configs_can_overturn_a_vote(db):
    wrong = [faulty("scaled", 256), faulty("scaled", 128)]
    kernel, x = doubling([*wrong, *blocks(16)]), torch.ones(100, device=DEVICE)
    with pytest.warns(UserWarning, match="1 of the 3"):
        kernel[grid(100)](x, x.clone(), 100)
    with pytest.warns(UserWarning, match="2 of the 5"):
        assert block_of(doubling([*wrong, *blocks(16, 32, 64)])) == 64
    assert outcomes(db) == {"scaled": "disagrees", 16: "ok", 32: "ok", 64: "ok"}


def test_a_reference_outranks_a_majority(db):
    with pytest.warns(UserWarning, match="2 of the 3 configs .* another result than the reference"):
        assert (
            block_of(
                doubling([faulty("scaled"), faulty("scaled", 128), *blocks(16)], reference=twice)
            )
            == 16
        )
    assert outcomes(db) == {"scaled": "wrong result", 16: "ok"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reference", "cause"),
    [
        (lambda x, out: out.copy_(3 * x), "no config .* relative error"),
        (lambda x, out: 2 * x, "not return them"),
    ],
)
def test_nothing_runs_if_no_config_matches_the_reference(reference, cause):
    x, out = torch.ones(9, device=DEVICE), torch.zeros(9, device=DEVICE)
    with pytest.raises(nosa_tune.SearchError, match=cause):
        doubling(blocks(16, 32), reference=reference)[grid(9)](x, out, 9)
    assert not out.any()


@triton.jit
def _with_scratch(x, out, scratch, noise, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < 8), at < 8)
    tl.store(scratch, tl.load(noise))


@pytest.mark.slow
def test_what_differs_from_launch_to_launch_is_not_compared(db):
    def stir(named, reset_only=False):
        named["noise"].normal_()

    kernel = nosa_tune.autotune(blocks(16, 32), [], pre_hook=stir)(_with_scratch)
    with pytest.warns(UserWarning, match="scratch of .* went unchecked"):
        kernel[(1,)](
            torch.ones(8, device=DEVICE), *(torch.zeros(8, device=DEVICE) for _ in range(3))
        )
    assert outcomes(db) == {16: "ok", 32: "ok"}


def test_an_in_place_kernel_on_views_of_one_storage_is_launched_once(db):
    memory = torch.arange(300.0, device=DEVICE)
    expected = torch.cat([memory[:103], memory[103:203] + memory[1:101], memory[203:]])
    random_state = torch.get_rng_state()

    def reference(x, total):
        assert total.data_ptr() - x.data_ptr() == 102 * 4
        assert x.data_ptr() % 16 == 4
        total += x

    kernel = nosa_tune.autotune(blocks(16, 32), ["n"], reference=reference, **LARGEST_WINS)(
        accumulate
    )
    kernel[grid(100)](memory[1:101], total=memory[103:203], extra=(memory[:0], None), n=100)
    assert torch.equal(memory, expected)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert outcomes(db) == {16: "ok", 32: "ok"}


def test_a_small_view_of_a_large_storage_is_copied_with_a_margin_only(monkeypatch):
    monkeypatch.setattr(snapshot, "MARGIN", 64)
    view = torch.arange(100_000, dtype=torch.int32).view(-1, 10)[500:504, 1::3].T
    with snapshot.snapshot_of({"view": view}) as taken:
        copy = taken.part(0, taken.tensors(taken.buffers(torch.device("cpu"))))["view"]
    assert torch.equal(copy, view)
    assert copy.stride() == view.stride()
    assert [region.size for region in taken.regions] == [37 * 4 + 2 * 64]


def test_a_call_that_cannot_be_copied_is_timed_in_the_program_as_triton_would(db):
    lock = threading.Lock()
    with pytest.warns(UserWarning, match="timed in this process, unchecked: .* cannot pickle"):
        assert block_of(doubling(blocks(16, 32, pre_hook=lambda named: lock.locked()))) == 32
    assert not measured(db)


def test_reading_a_snapshot_waits_until_it_is_written(monkeypatch):
    write, x = snapshot._write, torch.arange(99.0, device=DEVICE)
    monkeypatch.setattr(snapshot, "_write", lambda *arguments: (time.sleep(0.2), write(*arguments)))
    with snapshot.snapshot_of(x) as taken:
        assert torch.equal(taken.part(0, taken.tensors(taken.buffers(DEVICE))), x)


def test_a_snapshot_that_cannot_be_written_names_the_cause(monkeypatch):
    write, full = (
        snapshot._write,
        mock.Mock(**{"split.side_effect": OSError("No space left on device")}),
    )
    monkeypatch.setattr(snapshot, "_write", lambda contents, file: write([full], file))
    with (
        pytest.raises(nosa_tune.SearchError, match="No space left"),
        snapshot.snapshot_of(torch.ones(99)) as taken,
    ):
        taken.buffers(DEVICE)
