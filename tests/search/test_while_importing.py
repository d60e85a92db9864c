"""A module may tune at its top level, where no other thread or process can import it."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.search.autotune.kernels import measured

KERNELS = """
import torch, triton, triton.language as tl
import nosa_tune

def reference(x, out):
    out.copy_(2 * x)

def grid(meta):
    return (triton.cdiv(meta["n"], meta["BLOCK"]),)

@nosa_tune.autotune([triton.Config({"BLOCK": b}) for b in (64, 128)], ["n"], reference=reference)
@triton.jit
def double(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at, at < n), at < n)

def warm_up():
    x, out = torch.rand(2, 200, device="cuda" if torch.cuda.is_available() else "cpu")
    double[grid](x, out, 200)
    assert out.equal(2 * x)
    with open("warm-ups", "a") as log:
        log.write("one")
"""


def imported(name, folder):
    command = [sys.executable, "-c", f"import {name}"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)


@pytest.mark.slow
@pytest.mark.parametrize(
    "files",
    [
        {"__init__.py": KERNELS + "warm_up()"},
        {"__init__.py": "from library import kernels\nkernels.warm_up()", "kernels.py": KERNELS},
    ],
    ids=["its own module", "its package"],
)
def test_a_kernel_is_tuned_and_the_module_runs_once(tmp_path, db, files):
    (tmp_path / "library").mkdir()
    for name, source in files.items():
        (tmp_path / "library" / name).write_text(source)
    done = imported("library", tmp_path)
    assert done.returncode == 0, done.stderr
    assert [row.status for row in measured(db)] == ["ok", "ok"]
    assert (tmp_path / "warm-ups").read_text() == "one"


def test_a_template_is_refused(tmp_path):
    module = Path(shutil.copy(Path(__file__).parents[2] / "examples/squared_relu.py", tmp_path))
    module.write_text(module.read_text() + "nosa_tune.tune(templates=SquaredRelu)\n")
    error = imported("squared_relu", tmp_path).stderr
    assert "squared_relu cannot be tuned while its module is being imported" in error
