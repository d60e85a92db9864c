"""Launches with no autotuner."""

import pytest
import torch
import triton
import triton.language as tl

import nosa_tune
from nosa_tune.db.store import Store
from nosa_tune.search.autotune import deciding, patch, summary, tuning
from nosa_tune.search.autotune.launch import Launch
from tests.search.autotune.kernels import grid, measured
from tests.search.autotune.plain_kernels import (
    by_warps,
    larger_is_faster,
    launch,
    planted,
    spaces,
    tripling,
)
from tests.support.kernels import DEVICE, ON_GPU

pytestmark = [pytest.mark.filterwarnings("error::UserWarning"), pytest.mark.usefixtures("plain")]
FP8 = torch.finfo(torch.float8_e4m3fn)


@planted
def test_a_clearly_faster_launch_is_taken_and_kept_for_its_bucket(plain, db):
    kernel = tripling(by_warps())
    assert launch(kernel) == {"BLOCK": 16, "num_warps": 16}
    assert len(first := measured(db)) == 4
    plain()
    assert [launch(kernel, n)["num_warps"] for n in (65, 100, 128)] == [16] * 3
    assert measured(db) == first
    [line] = summary.own_lines()
    assert (line.kernel.rpartition(".")[2], line.calls, line.outcome) == (
        "triple",
        4,
        "num_warps 4 → 16",
    )

    plain(tune=False)
    assert launch(kernel, 129) == {"BLOCK": 16, "num_warps": 16}
    assert summary.rows[-1].outcome == "borrowed: num_warps 4 → 16"
    assert launch(kernel, num_warps=2) == {"BLOCK": 16, "num_warps": 2}
    assert summary.rows[-1].outcome == "as written: tuning is off"
    plain(plain=False)
    assert launch(kernel) == {"BLOCK": 16}


@planted
@pytest.mark.slow
def test_no_crash_hang_or_wrong_result_reaches_the_program(plain, db):
    plain(timeout=2)
    assert launch(tripling(by_warps(warps2="hangs", warps8="aborts", warps16="is wrong"))) == {
        "BLOCK": 16
    }
    outcomes = {one.config["num_warps"]: one.status for one in measured(db)}
    assert outcomes == {2: "timeout", 4: "ok", 8: "crash", 16: "disagrees"}


@planted
def test_zeros_hide_no_wrong_config():
    assert launch(tripling(by_warps(warps16="is wrong")), x=torch.zeros(100))["num_warps"] == 8


@planted
def test_a_launch_whose_result_does_not_repeat_stays_as_written(db):
    tripling(lambda x, *_, **__: x.normal_())[(1,)](torch.ones(8), torch.ones(8), 8, 8)
    assert sorted(one.status for one in measured(db)) == ["disagrees"] * 3 + ["ok"]


def test_a_launch_that_cannot_be_tuned_runs_as_written_and_says_why(monkeypatch, db):
    kernel = tripling()
    with monkeypatch.context() as captured:
        captured.setattr(Launch, "is_captured", True)
        assert [launch(kernel) for _ in range(2)] == [{"BLOCK": 16}] * 2
    monkeypatch.setattr(tuning, "COPIES", 2**50)
    monkeypatch.setattr(deciding, "MOST_KEYS", 1)
    assert [launch(kernel, n) for n in (100, 100, 300)] == [{"BLOCK": 16}] * 3
    assert [(row.calls, row.outcome.removeprefix("as written: ")) for row in summary.rows] == [
        (2, "it was in a CUDA graph's capture"),
        (2, "its arguments are too large to copy"),
        (1, "1 of its keys have been tuned in this process"),
    ]
    assert measured(db) == []


def test_arguments_by_name_reach_their_places_and_an_option_keeps_its_name():
    @triton.jit
    def clamp(x, out, low=FP8.min, high=FP8.max, N: tl.constexpr = 4):
        tl.store(out + tl.arange(0, N), tl.clamp(tl.load(x + tl.arange(0, N)), low, high))

    @triton.jit
    def warps(out, num_warps: tl.constexpr):
        tl.store(out, num_warps)

    x, out = torch.tensor([-900.0, -1, 1, 900], device=DEVICE), torch.zeros(4, device=DEVICE)
    clamp[(1,)](high=0.5, out=out, x=x)
    assert out.tolist() == [-448, -1, 0.5, 0.5]
    assert summary.rows[-1].line.before_us  # a worker could be sent the kernel
    run, seen = warps.run, []
    warps.run = lambda *args, **kwargs: seen.append(kwargs) or run(*args, **kwargs)
    warps[(1,)](out, num_warps=2)
    assert (out[0], seen[-1]["num_warps"]) == (2, 2)


def test_options_reach_triton_as_written_and_tell_keys_apart(plain):
    @triton.jit
    def fill(out):
        tl.store(out, 1.0)

    plain(tune=False)
    run, seen, out = fill.run, [], torch.zeros(1, device=DEVICE)
    fill.run = lambda *args, grid, warmup, **kwargs: (
        seen.append(kwargs) or run(*args, grid=grid, warmup=False, **kwargs)
    )
    written = [
        {},
        {"num_warps": 2},
        {"num_stages": 2},
        {"num_warps": 2, "num_stages": 1, "enable_fp_fusion": False},
    ]
    for given in 2 * written:
        fill[(1,)](out, **given)
    assert seen == 2 * written
    assert [entry.row.calls for entry in patch.launchers[id(fill)][1].treatments.values()] == [
        8
    ] * 4
    with pytest.raises(TypeError, match="positional"):
        fill[(1,)](out, 2)


def test_tritons_own_errors_and_autotuned_kernels_are_left_alone():
    with pytest.raises(TypeError, match="missing"):
        tripling()[(1,)](torch.ones(8, device=DEVICE))
    triton.autotune([triton.Config({"BLOCK": 16})], [])(tripling())[(1,)](
        *torch.ones(2, 8, device=DEVICE), 8
    )
    assert summary.rows == []


def test_an_option_that_the_kernel_reads_is_a_constant(db):
    @triton.jit
    def fill(out, num_warps: tl.constexpr):
        tl.store(out, 1.0)

    fill[(1,)](torch.zeros(1, device=DEVICE), num_warps=2)
    assert [one.config for one in measured(db)] == [{"num_stages": 3}]


@planted
@pytest.mark.slow
def test_declared_constants_move_with_their_heuristics_and_only_while_declared(plain, tmp_path):
    kernel = triton.heuristics({"EVEN": lambda named: named["n"] % named["BLOCK"] == 0})(
        tripling(larger_is_faster)
    )
    space = (
        "nosa_tune.Space({'BLOCK': [32, 64, 128], 'num_warps': [4]}, lambda BLOCK, n: BLOCK <= n)"
    )
    plain(spaces=spaces(tmp_path, space))
    assert [launch(kernel, n) for n in (80, 128)] == [
        {"BLOCK": 64, "EVEN": False},
        {"BLOCK": 64, "EVEN": True},
    ]
    plain()
    assert launch(kernel, 80)["BLOCK"] == 16


@planted
def test_a_constant_is_checked_again_at_another_size_of_its_bucket(plain, tmp_path, db):
    kernel = tripling(larger_is_faster)
    plain(spaces=spaces(tmp_path, "{'BLOCK': [64], 'num_warps': [4]}"))
    assert [launch(kernel, n, EVEN=True)["BLOCK"] for n in (256, 192, 208)] == [64, 64, 16]
    assert len(Store(db, writable=False).winners()) == 1


@planted
def test_constants_that_are_given_by_place_move_together(plain, tmp_path):
    kernel = tripling(larger_is_faster)
    plain(
        spaces=spaces(
            tmp_path, "{'BLOCK': [64], 'EVEN': lambda n, BLOCK: n % BLOCK == 0, 'num_warps': [4]}"
        )
    )
    kernel[grid(80)](x := torch.randn(80), out := torch.zeros(80), 80, 16, True)
    torch.testing.assert_close(out, 3 * x)
    assert kernel.placed[3:] == (64, False)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{'BLOK': [32]}", "names 'BLOK', which is no argument of triple"),
        ("{'BLOCK': 32}", "BLOCK needs a list of choices"),
        ("{'BLOCK': [32], 'EVEN': lambda m: m}", "takes 'm', but can take only"),
        ("{'BLOCK': [32], 'EVEN': lambda x: x}", "takes 'x', which is a tensor"),
        ("{'BLOCK': [32], 'EVEN': lambda n: 1 / 0}", "ZeroDivisionError"),
        ("[", "SyntaxError"),
    ],
)
def test_a_faulty_space_is_named(plain, tmp_path, text, cause):
    with pytest.raises(nosa_tune.InputError, match=cause):  # noqa: PT012
        plain(spaces=spaces(tmp_path, text, "tests.search.autotune.plain_kernels.triple"))
        launch(tripling(), 1 << 22 if ON_GPU else 4096)  # far from the memory's speed


@pytest.mark.gpu
def test_a_kernel_at_the_memorys_speed_is_measured_once_and_a_graph_takes_a_winner(plain, db):
    kernel, n = tripling(), 1 << 25
    assert launch(kernel, n, BLOCK=1024) == {"BLOCK": 1024}
    assert (len(measured(db)), summary.rows[-1].outcome) == (
        1,
        "as written: it is at the memory's speed",
    )
    assert launch(kernel, n, BLOCK=256, num_warps=16)["num_warps"] < 16
    plain()
    x, out = torch.randn(2, n, device=DEVICE)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        kernel[grid(n)](x, out, n, BLOCK=256, num_warps=16)
    graph.replay()
    assert kernel.launched[-1]["num_warps"] < 16
    assert torch.equal(out, 3 * x)
