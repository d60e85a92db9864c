"""The compiler's part in a search.

Configs really compile for an H100, and are measured in the interpreter.
"""

import os
from contextlib import closing
from pathlib import Path
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

import nosa_tune
from nosa_tune.db.store import Store
from nosa_tune.kernel_templates import TEMPLATES
from nosa_tune.search.autotune.autotuned.describing import describe
from nosa_tune.search.autotune.kernel import Kernel
from nosa_tune.search.autotune.tuning import tune
from nosa_tune.search.core.compiler.compiling import compile_only
from nosa_tune.search.core.study import Study
from nosa_tune.search.core.tuner import Tuner
from nosa_tune.search.core.workers.fork_server import ForkServer
from nosa_tune.search.core.workers.gpus import GpuWorkers, stamp_of
from nosa_tune.search.core.workers.worker import Worker, WorkerPool
from nosa_tune.search.plans.templates import TemplateProblem
from tests.support.kernels import workload

CPU = torch.device("cpu")


@triton.jit
def _square(x, out, TILE: tl.constexpr, LANES: tl.constexpr = 1):
    tl.static_assert(TILE != 32)
    at = tl.arange(0, TILE)[:, None] * 16 + tl.arange(0, TILE)[None, :]
    inside = (tl.arange(0, TILE)[:, None] < 16) & (tl.arange(0, TILE)[None, :] < 16)
    tile = tl.load(x + at, inside, 0.0)
    tl.store(out + at, tl.dot(tile, tile), inside)


CONFIGS = {
    "first": triton.Config({"TILE": 16}, num_stages=2),
    "twin": triton.Config({"TILE": 16}, num_stages=3),
    "other grid": triton.Config({"TILE": 16, "LANES": 2}),
    "spills": triton.Config({"TILE": 128}, num_warps=4, maxnreg=96),
    "refused": triton.Config({"TILE": 32}),
    "threads": triton.Config({"TILE": 16}, num_warps=64),
    "grid": triton.Config({"TILE": 16, "LANES": 70_000}),
}


def tuner_for(db, arch=90):
    measurer, compiler = (
        WorkerPool([Worker(ForkServer({"TRITON_INTERPRET": mode}))]) for mode in "10"
    )
    stamp = stamp_of(CPU) | {"gpu": "an H100", "arch": arch}
    return closing(
        Tuner([GpuWorkers(CPU, stamp, measurer, compiler)], Store(db, writable=True), seed=0)
    )


def tune_and_compile_again(db):
    """Gives the entries that this process's own launch adds to Triton's disk cache."""
    x = torch.randn(257).half()[1:]  # not aligned, which Triton compiles for
    kernel = nosa_tune.autotune(list(CONFIGS.values()), [])(_square)
    with mock.patch.object(Kernel, "device", CPU):
        call = describe(
            kernel,
            (x, torch.zeros(256)),
            {"grid": lambda meta: (1, meta["LANES"]), "warmup": False},
        )
    with tuner_for(db) as tuner:
        config = tune(call, tuner, None).candidate.config
    cached = set(Path(os.environ["TRITON_CACHE_DIR"]).iterdir())
    with compile_only(90) as kernels:
        _square[(1,)](*call.args, **config.all_kwargs())
    assert kernels
    return set(Path(os.environ["TRITON_CACHE_DIR"]).iterdir()) - cached


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compiling")
    with closing(
        Worker(ForkServer({"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(folder / "cache")}))
    ) as caller:
        added = caller.call(300, tune_and_compile_again, folder / "tuned.db")
    store = Store(folder / "tuned.db", writable=False)
    return dict(zip(CONFIGS, store.measurements(), strict=True)), store.results().winners, added


@pytest.mark.slow
def test_configs_that_cannot_launch_are_dropped_unmeasured(searched):
    dropped = {
        name: (one.status, one.detail) for name, one in searched[0].items() if not one.times_us
    }
    assert dropped.pop("refused")[0] == "compile error"
    assert dropped == {
        "threads": ("cannot launch", "_square needs 2048 threads, of 1024"),
        "grid": ("cannot launch", "_square needs 70000 programs along one axis, of 65535"),
    }


@pytest.mark.slow
def test_configs_with_the_same_code_and_launch_are_measured_once(searched):
    first, twin, other = (searched[0][name] for name in ("first", "twin", "other grid"))
    assert twin.times_us == first.times_us != other.times_us
    assert twin.detail.startswith("the same code as TILE=16")


@pytest.mark.slow
def test_the_compilers_facts_are_stored(searched):
    small, large = (searched[0][name].compiled for name in ("first", "spills"))
    assert small["spills"] == 0 < large["spills"]
    assert 0 < small["registers"] < large["registers"] <= 96
    assert small["shared"] < large["shared"] >= 2 * 128 * 128
    [winner] = searched[1]
    assert (
        winner.compiled.items()
        < next(m for m in searched[0].values() if m.config == winner.config).compiled.items()
    )


def test_the_caller_finds_the_winner_compiled(searched):
    assert searched[2] == set()


@pytest.mark.slow
def test_a_templates_search_stores_them_too(db):
    with tuner_for(db) as tuner:
        problem = TemplateProblem(TEMPLATES["rms_norm"], workload(dtype=torch.float16), device=CPU)
        winner = Study(tuner, tuner.gpus[0], problem).run(2, None)
    assert winner.compiled["registers"] > 0
    assert len({one.compiled["launches"] for one in tuner.store.measurements()}) == 2
