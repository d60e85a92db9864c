"""A fingerprint changes with the code that a launch reaches, and with nothing else."""

import importlib
import itertools
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import triton

import nosa_tune
from nosa_tune.utils.fingerprint import fingerprint

KERNELS = """
from dataclasses import dataclass
import triton
import triton.language as tl
import HELPERS
WIDTH, ORDER = tl.constexpr(4), {"first": ("a", 1.5)}
CONFIGS = [triton.Config({"TILE": 16})]

@dataclass(frozen=True)
class Tiles:
    rows: int = 2

    def count(self):
        return 7

    def never_called(self):
        return 1

REDO = Tiles(rows=256)

@triton.jit
def helper(x):
    total = x + WIDTH
    return total

@triton.autotune(CONFIGS, key=[])
@triton.jit
def kernel(out, size: tl.int64, TILE: tl.constexpr):
    tl.store(out, helper(1) + HELPERS.doubled(3))

def unrelated():
    return 1

class Mine:
    fill = -100.0

    def launch(self, out, tiles: Tiles):
        from HELPERS import grid
        kernel[grid(tiles.count())](out, self.fill + REDO.rows + ORDER["first"][1])
"""
HELPERS = """
import triton
grid = lambda count: (count, 1)

@triton.jit
def doubled(x):
    return x * 2
"""
_NAMES = itertools.count()


@pytest.fixture
def after(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def after(old, new):
        assert old in KERNELS + HELPERS
        name = f"edited_{next(_NAMES)}"
        for file, source in ((name, KERNELS), (f"{name}_helpers", HELPERS)):
            (tmp_path / f"{file}.py").write_text(
                source.replace(old, new).replace("HELPERS", f"{name}_helpers")
            )
        importlib.invalidate_caches()
        mine = importlib.import_module(name).Mine
        return fingerprint(mine.launch, mine())

    return after


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("def helper(x):", 'def helper(x: tl.tensor) -> tl.tensor:\n    """What."""\n\n    # Why.'),
        ("return 1", "return 2"),
        ("total", "result"),
        ("helper", "assistant"),
        ("doubled", "twice"),
        ("WIDTH", "BREADTH"),
    ],
)
def test_an_edit_that_changes_nothing_does_not_count(after, old, new):
    assert after(old, new) == after("", "")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("x + WIDTH", "x - WIDTH"),
        ("constexpr(4)", "constexpr(8)"),
        ("helper(1)", "helper(2)"),
        ("x * 2", "x * 3"),
        ("(count, 1)", "(count, 2)"),
        ("rows=256", "rows=128"),
        ("return 7", "return 8"),
        ('"TILE": 16', '"TILE": 32'),
        ("size: tl.int64", "size: tl.constexpr"),
        ("-100.0", "-50.0"),
        ("1.5", "2.5"),
    ],
)
def test_an_edit_to_anything_that_runs_counts(after, old, new):
    assert after(old, new) != after("", "")


@pytest.mark.slow
def test_the_shipped_winners_after_edits_to_the_package(tmp_path):
    """A renamed local leaves all fresh.

    A renamed argument is put right with no GPU; a real change is not.
    """
    copy = shutil.copytree(
        Path(nosa_tune.__file__).parent,
        tmp_path / "nosa_tune",
        ignore=lambda *_: ["db", "kernel_templates", "search"],
    )
    for part in (
        nosa_tune.db,
        nosa_tune.kernel_templates,
        importlib.import_module("nosa_tune.search"),
    ):
        shutil.copytree(part.__path__[0], copy / part.__name__.rpartition(".")[2])
    shipped = copy / "db/shipped/h100.json"
    for other in set(shipped.parent.glob("*.json")) - {shipped}:
        other.unlink()
    lines = [line.rstrip(",") for line in shipped.read_text().splitlines()]
    names = ("compress", "rms_norm", "core")
    kept = [
        next(
            line
            for line in lines
            if f'"template": "{name}"' in line and '"kernel": "triton"' not in line
        )
        for name in names
    ]
    shipped.write_text(
        f'{{"format": 1, "plans": [], "winners": [{",".join(kept)}]}}'.replace(
            "NVIDIA H100", "Absent"
        )
    )

    def edit(file, old, new):
        path = copy / "kernel_templates" / file
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    def refresh():
        command = [sys.executable, "-B", "-m", "nosa_tune", "refresh", "--shipped"]
        return subprocess.run(
            command, cwd=tmp_path, capture_output=True, text=True
        ).stdout.splitlines()

    if triton.__version__ not in nosa_tune.db.exchange.shipped().winners[0].tritons:
        pytest.skip("the shipped plans are not confirmed on this Triton")
    edit("cache/batch.py", "entry = query_table", "at = query_table")
    edit("cache/batch.py", "tl.load(entry", "tl.load(at")
    edit("linear/rms_norm.py", "weight", "gains")
    edit("linear/rms_norm.py", "_rms_norm", "_norm_rows")
    edit(
        "attention/core.py",
        "REDO = TileConfig(rows=256, q_in_registers=False, warps=16)",
        "REDO = TileConfig()",
    )
    [core, summary] = refresh()
    assert core.startswith("core on Absent")
    assert "launches something else now" in core
    assert summary == "Refreshed 1 of 2 stale winners."

    edit("cache/batch.py", "counts = np.diff(edges)", "counts = np.diff(edges) - 1")
    *stale, summary = refresh()
    assert [line.split()[0] for line in stale] == ["compress", "core"]
    assert summary == "Refreshed 0 of 2 stale winners."
