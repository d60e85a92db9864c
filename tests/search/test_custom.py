"""A user's own template, from the example that the docs show."""

import json
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pytest

import nosa_tune
from nosa_tune.db.store import Store
from tests.search.planted import Planted

NAME = "squared_relu:SquaredRelu"


def test_the_example_is_tuned_dispatched_shared_and_goes_stale(tmp_path, db):
    def run(*arguments, code=0):
        result = subprocess.run([sys.executable, *map(str, arguments)], cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == code, result.stderr
        return result.stdout

    example = Path(shutil.copy(Path(__file__).parents[2] / "examples/squared_relu.py", tmp_path))
    result = json.loads(run("-m", "nosa_tune", "search", "--template", NAME, "--trials", 4, "--json"))
    assert set(result["outcomes"]) == {"ok"}
    [winner] = Store(db, writable=False).results().winners
    choice, squares = run(example).splitlines()
    assert choice == f"width={winner.config['width']} warps={winner.config['warps']}  (database)"
    assert json.loads(squares) == [0, 0, 0, 1, 4, 9]

    example.write_text(example.read_text().replace("positive * positive", "positive * positive + 0.0"))
    assert "the kernel has changed" in run("-m", "nosa_tune", "show", "--template", NAME, "--check", code=1)


@dataclass(frozen=True)
class Unbounded(nosa_tune.Config):
    width: int = 4


@dataclass(frozen=True)
class OutsideItsSpace(nosa_tune.Config):
    width: Literal[1, 2] = 4


def planted(**changes):
    return type("Mine", (Planted,), changes | {"__module__": changes.get("__module__", __name__)})


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("nothing", "module:name or one of"),
        ("no_such_module:Mine", "No module named"),
        ("json:loads", "not a nosa_tune.Template"),
        (nosa_tune.Template, "abstract"),
        (planted(name="core"), "a built-in one has"),
        (planted(depends_on=("width",)), "depends on 'width'"),
        (planted(config=Unbounded), "each a Literal"),
        (planted(config=OutsideItsSpace), "every default in its space"),
        (planted(__module__="__main__"), "not in the main script"),
    ],
)
def test_a_faulty_template_is_refused_before_any_work(db, template, cause):
    with pytest.raises(nosa_tune.InputError, match=cause):
        nosa_tune.tune("tiny", templates=template)
    assert not db.exists()


def test_strict_refuses_a_kernel_that_is_not_tuned():
    with pytest.raises(nosa_tune.NotTunedError, match="planted"):
        nosa_tune.TunedKernel(Planted, "tiny", strict=True).choice(512)
