"""Each argument of `triton.autotune` means what it does there."""

import inspect
import json

import pytest
import torch
import triton
import triton.language as tl
import triton.testing
from triton.tools.tensor_descriptor import TensorDescriptor

import nosa_tune
from nosa_tune.search.autotune.autotuned.describing import describe
from nosa_tune.search.autotune.kernel import Kernel
from tests.search.autotune.kernels import (
    LARGEST_WINS,
    accumulate,
    block_of,
    blocks,
    call,
    double,
    doubling,
    grid,
    measured,
    outcomes,
    timed_by,
)
from tests.support.kernels import DEVICE, GPU


def logger(file):
    """Hooks run in a worker, so they report through a file."""

    def log(*values):
        with file.open("a") as opened:
            print(json.dumps(values), file=opened)

    return log, lambda: [tuple(json.loads(line)) for line in file.read_text().splitlines()]


def test_the_signature_starts_as_tritons():
    theirs, ours = (
        inspect.signature(one).parameters.values() for one in (triton.autotune, nosa_tune.autotune)
    )
    for one, other in zip(list(ours)[: len(theirs)], theirs, strict=True):
        assert (one.name, one.default) == (
            other.name,
            () if other.default is other.empty else other.default,
        )


def test_configs_are_all_measured_and_libraries_can_read_the_result(db):
    kernel = doubling(configs := blocks(16, 64, 32))
    assert call(kernel) is configs[1]
    assert isinstance(kernel, triton.runtime.Autotuner)
    assert (kernel.configs, kernel.fn) == (configs, double)
    assert kernel.cache == {(100, "torch.float32", "torch.float32"): configs[1]}
    assert kernel.configs_timings == {
        one: pytest.approx([1 / one.kwargs["BLOCK"]] * 3) for one in configs
    }
    assert outcomes(db) == {16: "ok", 32: "ok", 64: "ok"}


def test_one_config_or_none_is_launched_untuned(db):
    assert block_of(doubling(blocks(16))) == 16
    assert call(doubling([]), BLOCK=16).kwargs == {}
    assert not db.exists()


def test_a_config_and_the_caller_cannot_both_give_an_argument():
    with pytest.raises(ValueError, match="Conflicting meta-parameters: BLOCK"):
        call(doubling(blocks(16, 32)), BLOCK=16)


def test_key_and_dtypes_decide_when_to_tune_again(db):
    keyed, unkeyed = doubling(blocks(16, 32)), doubling(blocks(16, 32), key=[])
    counts = []
    for kernel, n, dtype in [(keyed, 40, torch.float32)] * 2 + [
        (keyed, 41, torch.float32),
        (keyed, 41, torch.float16),
    ]:
        call(kernel, n, dtype)
        counts.append(len(measured(db)))
    for n in (40, 41):
        call(unkeyed, n)
        counts.append(len(measured(db)))
    assert counts == [2, 2, 4, 6, 8, 8]


def test_prune_configs_by(db):
    def early(configs, named, **keywords):
        return [one for one in configs if one.kwargs["BLOCK"] <= named["n"]]

    pruning = {
        "early_config_prune": early,
        "perf_model": lambda BLOCK, **_: abs(BLOCK - 30),
        "top_k": 2,
    }
    assert block_of(doubling(blocks(8, 16, 32, 64, 128), prune_configs_by=pruning)) == 32
    assert outcomes(db) == {16: "ok", 32: "ok"}


@pytest.mark.parametrize(
    ("option", "seen"), [(None, {6, 7, 8}), ("reset_to_zero", {1}), ("restore_value", {6})], ids=str
)
def test_reset_to_zero_and_restore_value_act_around_each_timed_launch_and_may_name_none(
    tmp_path, option, seen
):
    log, logged = logger(tmp_path / "log")
    jitted = triton.jit(accumulate.fn)
    jitted.add_pre_run_hook(lambda x, total, *_, **more: total.is_meta or log(total[0].item() + 1))
    x, total = torch.ones(40, device=DEVICE), torch.full([40], 5.0, device=DEVICE)

    def thrice(launch, quantiles):
        for _ in range(3):
            launch()
        return [1.0] * 3

    named = {option: ["total", "extra"]} if option else {}
    nosa_tune.autotune(blocks(16, 32), ["n"], do_bench=thrice, **named)(jitted)[grid(40)](
        x, total, None, 40
    )
    # The others are of redrawn data.
    *while_tuning, real = (value for (value,) in logged() if value.is_integer())
    assert (set(while_tuning), real) == (seen, 1 if option == "reset_to_zero" else 6)
    assert total.tolist() == [real] * 40


def test_pre_hook_and_post_hook_surround_each_trial_launch(tmp_path):
    log, logged = logger(tmp_path / "log")
    hooks = {
        "pre_hook": lambda named, reset_only=False: log(
            "pre", named["BLOCK"], named["total"][0].item()
        ),
        "post_hook": lambda named, exception: log(
            "post", named["BLOCK"], named["total"][0].item(), exception
        ),
    }
    x, total = torch.ones(40, device=DEVICE), torch.full([40], 5.0, device=DEVICE)
    nosa_tune.autotune(blocks(16, 32), ["n"], **hooks)(accumulate)[grid(40)](x, total, None, 40)
    assert logged()[-1][0] == "pre"  # with reset_only, before the real launch
    trials = set(zip(logged()[:-1:2], logged()[1::2], strict=True))
    assert {(before[0], after[0]) for before, after in trials} == {("pre", "post")}
    # The others start from other data.
    assert {(before, after) for before, after in trials if before[2] == 5} == {
        (("pre", block, 5), ("post", block, 6, None)) for block in (16, 32)
    }
    assert total.tolist() == [6.0] * 40


def test_post_hook_hears_of_an_exception(tmp_path):
    log, logged = logger(tmp_path / "log")
    jitted = triton.jit(double.fn)
    jitted.add_pre_run_hook(lambda x, *_, BLOCK, **more: x.is_meta or 1 / (BLOCK - 32))
    kernel = nosa_tune.autotune(
        blocks(16, 32), ["n"], post_hook=lambda named, exception: log(repr(exception))
    )(jitted)
    assert block_of(kernel) == 16
    assert set(logged()) == {("None",), ("ZeroDivisionError('division by zero')",)}


@triton.jit
def _copy_tiles(source, target, ROWS: tl.constexpr):
    target.store([tl.program_id(0) * ROWS, 0], source.load([tl.program_id(0) * ROWS, 0]))


@pytest.mark.skipif(0 < GPU.arch < 90, reason="needs tensor descriptors")
def test_a_configs_pre_hook_runs_at_every_launch_and_may_reshape_descriptors(db):
    def reshape(named):
        named["source"].block_shape = named["target"].block_shape = [named["ROWS"], 16]

    configs = [triton.Config({"ROWS": rows}, pre_hook=reshape) for rows in (8, 16)]
    kernel = nosa_tune.autotune(configs, [])(_copy_tiles)
    for _ in range(2):
        x, out = torch.randn(32, 16, device=DEVICE), torch.zeros(32, 16, device=DEVICE)
        kernel[lambda meta: (32 // meta["ROWS"],)](
            *(TensorDescriptor.from_tensor(one, [1, 16]) for one in (x, out))
        )
        assert torch.equal(out, x)
    assert [one.status for one in measured(db)] == ["ok", "ok"]


@pytest.mark.parametrize("fastest", [16, 32, 64])
def test_do_bench_decides(fastest):
    assert (
        block_of(
            doubling(blocks(16, 32, 64), **timed_by(lambda named: 1 + (named["BLOCK"] != fastest)))
        )
        == fastest
    )


@pytest.mark.parametrize(
    ("options", "timer", "settings"),
    [
        ({"warmup": 3}, "do_bench", {"warmup": 3, "rep": 100}),
        ({"rep": 7}, "do_bench", {"warmup": 25, "rep": 7}),
        ({"use_cuda_graph": True, "rep": 7}, "do_bench_cudagraph", {"rep": 7}),
    ],
)
def test_warmup_rep_and_use_cuda_graph_set_tritons_timer_on_a_gpu(
    db, monkeypatch, options, timer, settings
):
    def tuner():
        with pytest.warns(DeprecationWarning, match="deprecated"):
            return nosa_tune.autotune(blocks(16, 32), ["n"], **options)(double)

    call(tuner())
    assert outcomes(db) == {16: "ok", 32: "ok"}

    monkeypatch.setattr(triton.testing, timer, lambda launch, quantiles, **given: given)
    monkeypatch.setattr(Kernel, "device", torch.device("cuda"))
    on_gpu = describe(tuner(), (None, None, 1), {"grid": (1,)})
    assert on_gpu.hooks.do_bench(None, quantiles=None) == settings


@pytest.mark.parametrize("cache_results", [False, True])
def test_results_are_kept_whatever_cache_results_says(db, cache_results):
    call(doubling(blocks(16, 32), cache_results=cache_results))
    again = doubling(blocks(16, 32), cache_results=cache_results)
    assert block_of(again) == 32
    assert not hasattr(again, "bench_time")


def test_heuristics_may_stand_below_or_above(db):
    scaled_if_large = triton.heuristics(
        {"FAULT": lambda named: "scaled" if named["BLOCK"] == 64 else ""}
    )
    with pytest.warns(UserWarning, match="disagree"):
        assert (
            block_of(
                nosa_tune.autotune(blocks(16, 32, 64), ["n"], **LARGEST_WINS)(
                    scaled_if_large(double)
                )
            )
            == 32
        )

    above = triton.heuristics({"FAULT": lambda named: "rounded"})(
        doubling(blocks(16, 32), key=["FAULT"])
    )
    x = torch.randn(40, device=DEVICE)
    above[grid(40)](x, out := torch.zeros_like(x), 40)
    torch.testing.assert_close(out, 2 * x)
    assert measured(db)[-1].workload["FAULT"] == "rounded"


def test_warming_up_compiles_and_tunes_nothing(db):
    kernel = triton.heuristics({})(tuner := doubling(blocks(16, 32)))
    kernel.warmup(torch.float32, torch.float32, 40, grid=(1,))
    assert not tuner.cache
    assert not db.exists()
