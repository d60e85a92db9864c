"""Small kernels with planted faults, and a timer that makes a chosen config the fastest."""

import torch
import triton
import triton.language as tl

import nosa_tune
from nosa_tune.db.store import Store
from tests.support.kernels import DEVICE

TWO = tl.constexpr(2.0)


@triton.jit
def twice(x):
    return x * TWO


@triton.jit
def double(x, out, n, BLOCK: tl.constexpr, FAULT: tl.constexpr = ""):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = twice(tl.load(x + at, at < n, 1.0))
    if FAULT == "scaled":
        value *= 1.01
    if FAULT == "one element":
        value = tl.where(at == 7, value + 0.25, value)
    if FAULT == "nan":
        value = tl.where(at == 7, float("nan"), value)
    if FAULT == "rounded":
        value *= 1 + 1e-6
    tl.static_assert(FAULT != "refused")
    tl.store(out + at, value, at < (n + 1 if FAULT == "overrun" else 0 if FAULT == "idle" else n))


@triton.jit
def accumulate(x, total, extra, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(total + at, tl.load(total + at, at < n) + tl.load(x + at, at < n), at < n)


def blocks(*sizes, **more):
    return [triton.Config({"BLOCK": size}, **more) for size in sizes]


def faulty(fault, block=256):
    return triton.Config({"BLOCK": block, "FAULT": fault})


def grid(n):
    return lambda meta: (triton.cdiv(n, meta["BLOCK"]),)


def timed_by(milliseconds):
    """The arguments of `autotune` that give each config a planted time."""
    latest = {}

    def do_bench(launch, quantiles):
        launch()
        return [milliseconds(latest)] * len(quantiles)

    return {"pre_hook": lambda named, reset_only=False: latest.update(named), "do_bench": do_bench}


LARGEST_WINS = timed_by(lambda named: 1 / named["BLOCK"])


def doubling(configs, key=("n",), **options):
    """A new autotuner, as another process would have: its cache in memory is empty."""
    return nosa_tune.autotune(configs, list(key), **LARGEST_WINS | options)(double)


def call(kernel, n=100, dtype=torch.float32, **keywords):
    """The chosen config, once its result is seen to be right."""
    x = torch.randn(n, dtype=dtype, device=DEVICE)
    kernel[grid(n)](x, out := torch.zeros_like(x), n, **keywords)
    torch.testing.assert_close(out, 2 * x)
    return kernel.best_config


def block_of(kernel, *arguments, **keywords):
    return call(kernel, *arguments, **keywords).kwargs["BLOCK"]


def measured(db):
    return Store(db, writable=False).measurements() if db.exists() else []


def outcomes(db):
    return {one.config.get("FAULT") or one.config["BLOCK"]: one.status for one in measured(db)}
