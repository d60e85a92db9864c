from functools import partial

import pytest
import triton
from triton.runtime.interpreter import InterpretedFunction

import nosa_tune
from nosa_tune.search.autotune import options, summary
from nosa_tune.search.autotune.autotuned.state import tritons_own
from nosa_tune.search.autotune.plain import describing


@pytest.fixture
def plain(monkeypatch):
    """Patches Triton with these options for one test.

    Calling it again is like starting another process.
    """
    monkeypatch.setattr(describing, "CHOICES", {"num_warps": (2, 4, 8, 16), "num_stages": (3,)})
    monkeypatch.setattr(summary, "print_at_exit", lambda: None)
    monkeypatch.setattr(options, "for_all_kernels", {})
    replaced = dict(tritons_own)
    for name in ("run", "_bench"):
        monkeypatch.setattr(triton.runtime.Autotuner, name, getattr(triton.runtime.Autotuner, name))
    monkeypatch.setattr(triton.KernelInterface, "__getitem__", triton.KernelInterface.__getitem__)
    for kind in triton.JITFunction, InterpretedFunction:
        monkeypatch.setattr(kind, "run", kind.run)
    summary.rows.clear()
    (start := partial(nosa_tune.patch_triton, plain=True))()
    yield start
    tritons_own.clear()
    tritons_own.update(replaced)
    summary.rows.clear()
