"""A kernel with no autotuner.

The interpreter ignores warps and stages, so a hook plants their times and faults.
"""

import os
import sys
import time

import pytest
import torch
import triton
import triton.language as tl

from tests.search.autotune.kernels import grid
from tests.support.kernels import DEVICE, ON_GPU

planted = pytest.mark.skipif(ON_GPU, reason="a GPU does not wait for a hook")


def tripling(hook=None):
    @triton.jit
    def triple(x, out, n, BLOCK: tl.constexpr, EVEN: tl.constexpr = False):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at, 3 * tl.load(x + at, at < n), at < (n // BLOCK * BLOCK if EVEN else n))

    def run(*args, own=triple.run, **kwargs):
        triple.launched.append(dict(zip(["BLOCK"], args[3:], strict=False)) | kwargs)
        triple.placed = args
        return own(*args, **kwargs)

    triple.run, triple.launched = run, []
    triple.pre_run_hooks += filter(None, [hook])
    return triple


def given():
    """The launch's keywords, which the interpreter keeps from its hooks."""
    frame = sys._getframe()
    while not (frame.f_code.co_name == "run" and "kwargs" in frame.f_locals):
        frame = frame.f_back
    return {"num_warps": 4} | frame.f_locals["kwargs"]


def by_warps(**faults):
    """More warps are faster."""

    def hook(x, out, *_, **__):
        warps = given()["num_warps"]
        fault = faults.get(f"warps{warps}")
        time.sleep(600 if fault == "hangs" else 0.32 / warps)
        if fault == "aborts":
            os.abort()
        if fault == "is wrong":
            x.mul_(2)

    return hook


def larger_is_faster(*args, **_):
    time.sleep(0.4 / (given().get("BLOCK") or args[3]))


def launch(kernel, n=100, x=None, **keywords):
    """The keywords that the kernel got, once it is seen to have run once, with the right result."""
    x = torch.randn(n, device=DEVICE) if x is None else x
    want, inner = 3 * x, kernel.fn if isinstance(kernel, triton.runtime.Heuristics) else kernel
    before = len(inner.launched)
    kernel[grid(n)](x, out := torch.zeros_like(x), n, **{"BLOCK": 16} | keywords)
    torch.testing.assert_close(out, want)
    assert len(inner.launched) == before + 1
    return {
        name: value for name, value in inner.launched[-1].items() if name not in ("grid", "warmup")
    }


def spaces(folder, text, name="triple"):
    (path := folder / "spaces.py").write_text(f"import nosa_tune\nSPACES = {{{name!r}: {text}}}")
    return path
