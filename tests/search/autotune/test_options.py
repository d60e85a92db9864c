"""What is stored and reused, and the options that Triton does not have."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.errors import OutOfResources

import nosa_tune
from nosa_tune.db.store import Store
from nosa_tune.search.autotune import naming, options
from tests.search.autotune.kernels import (
    LARGEST_WINS,
    accumulate,
    block_of,
    blocks,
    call,
    double,
    doubling,
    faulty,
    grid,
    measured,
    outcomes,
    timed_by,
    twice,
)
from tests.support.kernels import DEVICE

BLOCK_NEAR_N = timed_by(lambda named: 1 + abs(named["BLOCK"] - named["n"]))


def test_a_changed_list_costs_only_what_is_new(db):
    assert block_of(doubling(blocks(16, 32))) == 32
    first = measured(db)
    assert block_of(doubling(blocks(16, 32, 64))) == 64
    assert block_of(doubling(blocks(16, 32))) == 32
    assert measured(db)[:-1] == first


FACTOR = None


def scaling():
    @nosa_tune.autotune(blocks(16, 32), [], **LARGEST_WINS)
    @triton.jit
    def kernel(x, BLOCK: tl.constexpr):
        tl.store(x, twice(tl.load(x)) * FACTOR)  # with a helper from another file

    return kernel


def test_other_code_is_tuned_again_under_a_name_of_its_own(db, monkeypatch):
    monkeypatch.setattr(naming, "_codes", {})
    x = torch.ones(1, device=DEVICE)
    for factor in (2, 3, 2):
        monkeypatch.setitem(globals(), "FACTOR", tl.constexpr(factor))
        scaling()[(1,)](x)
    assert x.item() == 96
    assert [one.template for one in measured(db)] == [
        f"{__name__}.scaling.kernel{n}" for n in ("", "", "#2", "#2")
    ]
    assert outcomes(db) == {16: "ok", 32: "ok"}


@pytest.mark.parametrize("buckets", [True, ["n"]])
def test_with_buckets_a_new_length_tunes_nothing(db, buckets):
    kernel = doubling(blocks(16, 32), buckets=buckets)
    for n in (97, 100, 128, 129):
        call(kernel, n)
    assert [one.workload["n"] for one in measured(db)] == [128, 128, 192, 192]


def test_without_tuning_a_key_takes_the_nearest_valid_winner_or_the_first_config(db):
    def kernel(*sizes, **more):
        return doubling(blocks(*sizes), **BLOCK_NEAR_N, **more)

    assert block_of(kernel(8, 16, 256, tune=False), 300) == 8
    assert not db.exists()
    assert [block_of(kernel(8, 16, 256), n) for n in (20, 250)] == [16, 256]
    before = measured(db)
    assert [block_of(kernel(8, 16, 256, tune=False), n) for n in (3, 60, 80, 5000)] == [
        16,
        16,
        256,
        256,
    ]
    assert block_of(kernel(8, 16, tune=False), 250) == 16
    assert block_of(kernel(8, 16, 256, tune=False), 250, torch.float16) == 8
    assert measured(db) == before


def test_without_tuning_a_first_config_that_has_disagreed_is_passed_over():
    with pytest.warns(UserWarning, match="disagree"):
        call(doubling([faulty("scaled"), *blocks(16, 32)]))
    assert (
        block_of(doubling([faulty("scaled"), *blocks(16, 32)], tune=False), dtype=torch.float16)
        == 16
    )


def test_a_stored_winner_that_cannot_launch_this_call_gives_way(db):
    def limit(x, out, n, *, BLOCK, FAULT="", **more):
        if FAULT == "rounded" and BLOCK == 64:
            raise OutOfResources(2, 1, "shared memory")

    jitted = triton.jit(double.fn)
    jitted.add_pre_run_hook(limit)
    for fault, block in (("", 64), ("rounded", 32)):
        assert (
            block_of(
                nosa_tune.autotune(blocks(16, 32, 64), ["n"], **LARGEST_WINS)(jitted), FAULT=fault
            )
            == block
        )


def test_widen_finds_warps_that_are_not_listed_but_not_those_that_are_pruned(db):
    more_warps_win = timed_by(lambda named: 1 / named["num_warps"])
    pruning = {
        "early_config_prune": lambda configs, *_, **more: [
            one for one in configs if one.num_warps <= 8
        ]
    }

    def kernel(**more):
        return doubling(blocks(16, 32), prune_configs_by=pruning, **more_warps_win, **more)

    assert call(kernel()).num_warps == 4
    assert call(kernel(widen=True, trials=14)).num_warps == 8
    assert len(first := measured(db)) == 16
    assert [
        call(one).num_warps for one in (kernel(widen=True, trials=14), kernel(), kernel(tune=False))
    ] == [8] * 3
    assert measured(db) == first


def test_a_decorators_options_outrank_those_for_all_kernels_and_the_environments(
    db, tmp_path, monkeypatch
):
    monkeypatch.setenv(options.VARIABLE, json.dumps({"tune": False, "buckets": True}))
    assert block_of(doubling(blocks(16, 32))) == 16
    monkeypatch.setattr(
        options, "for_all_kernels", {"tune": True, "db": str(tmp_path / "unused.db")}
    )
    assert block_of(doubling(blocks(16, 32), db=tmp_path / "own.db")) == 32
    assert [
        one.workload["n"] for one in Store(tmp_path / "own.db", writable=False).results().winners
    ] == [128]
    assert not db.exists()


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"trials": 0}, "trials"),
        ({"timeout": -1}, "timeout"),
        ({"buckets": "n"}, "buckets"),
        ({"buckets": ["m"]}, "'m', which is not in key"),
        ({"reference": lambda y: None}, "takes 'y', but the kernel's arguments are x, out"),
        ({"reference": 3}, "must be a function"),
    ],
)
def test_a_bad_option_is_refused_where_it_is_given(given, cause):
    with pytest.raises(nosa_tune.InputError, match=cause):
        doubling(blocks(16, 32), **given)


@pytest.mark.parametrize("text", ["tune=0", "[]", '{"tunes": false}'])
def test_a_bad_environment_is_named(monkeypatch, text):
    monkeypatch.setenv(options.VARIABLE, text)
    with pytest.raises(nosa_tune.InputError, match=options.VARIABLE):
        call(doubling(blocks(16, 32)))


def test_a_database_that_cannot_be_used_costs_a_warning_and_is_left_alone(db):
    db.write_text("notes" * 100)
    with pytest.warns(UserWarning, match="cannot use the database"):
        assert block_of(doubling(blocks(16, 32))) == 32
    assert db.read_text() == "notes" * 100


def test_threads_tune_a_key_once(db, capfd, monkeypatch):
    kernel = doubling(blocks(16, 32))
    launched = []  # the interpreter cannot itself launch from two threads at once
    monkeypatch.setattr(kernel.fn, "run", lambda *_, BLOCK, **more: launched.append(BLOCK))
    x = torch.ones(50, device=DEVICE)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: kernel[grid(50)](x, torch.zeros_like(x), 50), range(4)))
    assert launched == [32] * 4
    assert capfd.readouterr().err.count("tuning") == 1


def test_a_backward_pass_tunes(db):
    kernel = doubling(blocks(16, 32))

    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return 2 * x

        @staticmethod
        def backward(context, gradient):
            kernel[grid(50)](gradient.contiguous(), out := gradient.new_empty(50), 50)
            return out

    x = torch.nn.Parameter(torch.randn(50, device=DEVICE))
    Twice.apply(x).square().sum().backward()
    torch.testing.assert_close(x.grad, 8 * x.detach())
    assert outcomes(db) == {16: "ok", 32: "ok"}


def test_it_runs_under_torch_compile():
    """Inductor takes no kernel with a default argument, and tunes on the real tensors."""
    kernel = nosa_tune.autotune(blocks(16, 32), ["n"], restore_value=["total"])(accumulate)

    @torch.compile(backend="inductor" if DEVICE.type == "cuda" else "eager")
    def doubled(x):
        kernel[grid(50)](x, total := x + 1, x, 50)
        return total - 1

    x = torch.randn(50, device=DEVICE)
    torch.testing.assert_close(doubled(x), 2 * x)


@pytest.mark.gpu
def test_a_graph_captures_a_tuned_key_and_says_what_to_do_about_a_new_one():
    kernel, x, out = (
        doubling(blocks(16, 32)),
        torch.ones(100, device=DEVICE),
        torch.zeros(100, device=DEVICE),
    )
    call(kernel)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        kernel[grid(100)](x, out, 100)
        with pytest.raises(
            nosa_tune.NotTunedError, match="call it once with these sizes before the capture"
        ):
            kernel[grid(99)](x, out, 99)
    graph.replay()
    assert torch.equal(out, 2 * x)
