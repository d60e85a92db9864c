import importlib
import sys

from nosa_tune.kernel_templates.fingerprint import fingerprint

SOURCE = """
import triton
import triton.language as tl
WIDTH = tl.constexpr(4)

@triton.jit
def helper(x):
    return x + WIDTH

@triton.jit
def kernel(out):
    tl.store(out, helper(1))

def unrelated():
    return 1

def launch(out):
    kernel[(1,)](out)
"""


def test_only_a_change_to_what_runs_counts(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def after(old, new):
        name = f"edited_{len(list(tmp_path.glob('*.py')))}"
        assert old in SOURCE
        (tmp_path / f"{name}.py").write_text(SOURCE.replace(old, new))
        importlib.invalidate_caches()
        try:
            return fingerprint(importlib.import_module(name).launch)
        finally:
            del sys.modules[name]

    original = after("", "")
    assert after("def helper(x):", '\n# Why.\ndef helper(x: tl.tensor) -> tl.tensor:\n    """What."""') == original
    assert after("return 1", "return 2") == original
    for old, new in (("x + WIDTH", "x - WIDTH"), ("constexpr(4)", "constexpr(8)"), ("[(1,)]", "[(2,)]")):
        assert after(old, new) != original
