"""A user's own template, from the example that the docs show."""

import json
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import pytest
import torch

import nosa_tune
from nosa_tune.db.store import Store
from tests.search.planted import Planted

NAME = "squared_relu:SquaredRelu"


@pytest.mark.slow
def test_the_example_is_tuned_dispatched_shared_and_goes_stale(tmp_path, db):
    def run(*arguments, code=0):
        result = subprocess.run(
            [sys.executable, *map(str, arguments)], cwd=tmp_path, capture_output=True, text=True
        )
        assert result.returncode == code, result.stderr
        return result.stdout

    example = Path(shutil.copy(Path(__file__).parents[2] / "examples/squared_relu.py", tmp_path))
    result = json.loads(
        run("-m", "nosa_tune", "search", "--template", NAME, "--trials", 4, "--json")
    )
    assert set(result["outcomes"]) == {"ok"}
    [winner] = Store(db, writable=False).results().winners
    choice, squares = run(example).splitlines()
    assert choice == f"width={winner.config['width']} warps={winner.config['warps']}  (database)"
    assert json.loads(squares) == [0, 0, 0, 1, 4, 9]

    example.write_text(
        example.read_text().replace("positive * positive", "positive * positive + 0.0")
    )
    assert "the kernel has changed" in run(
        "-m", "nosa_tune", "show", "--template", NAME, "--check", code=1
    )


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
        (nosa_tune.Template, "lacks cost, example"),
        (planted(name="core"), "a built-in one has"),
        (planted(depends_on=("width",)), "depends on 'width'"),
        (planted(own_sizes={"m": 0.5}), "own_sizes to map"),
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


class Sized(Planted):
    name, depends_on, own_sizes = "sized", (), {"m": 100}

    def example(self, workload, device):
        return (torch.randn(workload.sizes["m"], device=device),)


def test_a_template_keys_on_sizes_of_its_own_and_needs_no_model(db):
    result = nosa_tune.tune(templates=Sized, sizes=[{"m": 1001}, {"m": "64K"}], trials=1)
    assert [winner.workload["sizes.m"] for winner in result.winners] == [1001, 65536]
    Store(db, writable=True).save(replace(result.winners[1], config={"fault": "wrong when ragged"}))

    kernel = nosa_tune.TunedKernel(Sized)
    choices = [
        kernel.choice(sizes=sizes) for sizes in ({"m": 1001}, None, {"m": 16384}, {"m": 65536})
    ]
    assert [(one.config.fault, one.source) for one in choices] == [
        ("none", "database"),
        ("none", "near"),
        ("wrong when ragged", "near"),
        ("wrong when ragged", "database"),
    ]
    assert kernel(torch.ones(3, device=kernel.device), sizes={"m": 3}).tolist() == [2, 2, 2]
    for sizes, cause in (
        ({"n": 1}, "no size 'n'; it has m"),
        ({"m": 0}, "at least 1"),
        ({"m": "big"}, "whole number"),
    ):
        with pytest.raises(nosa_tune.InputError, match=cause):
            nosa_tune.tune(templates=Sized, sizes=sizes)
