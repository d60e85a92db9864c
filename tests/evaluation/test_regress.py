"""The pytest-benchmark suite runs, on `tiny`.

Its verdicts are tested with planted baselines, never with real times.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton

from nosa_tune import Budget, InputError, Model, load
from nosa_tune.api.options import table_rows
from nosa_tune.checkpoint.source import Source
from nosa_tune.dispatch.dispatcher import Dispatcher
from nosa_tune.engine.engine import Engine
from nosa_tune.engine.methods import METHODS
from nosa_tune.evaluation.regress import test_speed as speed
from nosa_tune.evaluation.regress.baseline import Baseline
from nosa_tune.evaluation.regress.cases import Case, cases_for
from nosa_tune.models.weights import Weights
from tests.support.kernels import GPU
from tests.support.records import H100, H200


def regress(folder, *flags):
    command = [
        sys.executable,
        "-m",
        "nosa_tune",
        "regress",
        "--model=tiny",
        "--seqlen=448",
        "--method=sparda",
    ]
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")
    }
    environment["TRITON_INTERPRET"] = "0"
    return subprocess.run(
        [*command, "--baselines", folder, *flags], env=environment, capture_output=True, text=True
    )


@pytest.mark.slow
def test_a_slowdown_and_a_missing_baseline_each_fail(tmp_path):
    assert (
        regress(tmp_path, "--save", "--", f"--benchmark-json={tmp_path / 'run.json'}").returncode
        == 0
    )
    baseline = Baseline.read(tmp_path, GPU.name)
    judged = [
        one for one in json.loads((tmp_path / "run.json").read_text())["benchmarks"] if one["param"]
    ]
    assert {
        one["param"]: round(one["extra_info"]["microseconds"], 3) for one in judged
    } == baseline.microseconds
    names = {name.partition(":")[0]: name for name in baseline.microseconds}
    planned = load("tiny", method="sparda", offload=True).plan(448).choices.keys() - {
        "sparda_schedule"
    }
    assert names.keys() >= {f"{name} in prefill" for name in planned} | {"fetch_pages in decode"}
    assert names.keys() >= {"prefill, sparda with offload", "decode step, sparda with offload"}

    baseline.path.unlink()
    for name in set(names.values()) - {names["compress in prefill"]}:
        baseline.save(name, 1e12)
    baseline.save(names["core in prefill"], 0.001)
    result = regress(tmp_path)
    assert result.returncode == 1
    assert (result.stdout.count("% slower"), result.stdout.count("no baseline in")) == (1, 1)
    assert f"2 failed, {len(names) - 1} passed" in result.stdout  # with the lookup's


@pytest.mark.parametrize("launch_us", [1.3, 3.5, 700.0])
@pytest.mark.parametrize("waiting_us", [4, 12])
def test_the_hosts_wait_for_the_gpu_hardly_counts_in_a_launchs_time(
    monkeypatch, launch_us, waiting_us
):
    spent, benchmark = [], SimpleNamespace()

    def timed(run, device=None):
        spent.clear()
        run()
        return sum(spent) / 1e6

    def pedantic(one_round, **_):
        benchmark.stats = SimpleNamespace(stats=SimpleNamespace(median=timed(one_round)))

    benchmark.pedantic = pedantic
    monkeypatch.setattr(speed, "timed", timed)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: spent.append(waiting_us))
    case = Case("a kernel", lambda: lambda: spent.append(20 * launch_us), rounds=15, repeats=20)
    assert launch_us < speed.microseconds(case, torch.device("cuda"), benchmark) < 1.01 * launch_us


def cases_of_each_row(gpu):
    shape, _ = Source("nosa-8b").describe(None, open_weights=False)
    weights = Weights.empty(shape, torch.bfloat16, torch.device("meta"), forecasts=True)
    for method, offload in table_rows(None, None):
        engine = Engine(
            weights=weights, method=METHODS[method], offload=offload, budget=Budget.PAPER
        )
        model = Model("nosa-8b", engine, Dispatcher.open(gpu), strict=False, random_weights=True)
        yield list(cases_for(model, 1, 32768))


def test_the_first_releases_baseline_still_names_todays_cases():
    saved = Baseline.read(
        Path(__file__).parents[1] / "support/released", H100.name
    ).microseconds.keys()
    assert len(saved & {case.name for cases in cases_of_each_row(H100) for case in cases}) >= 28


@pytest.mark.parametrize(
    ("gpu", "version"), [(H100, "3.6.0"), (H100, "3.9.0"), (H200, "3.6.0")], ids=str
)
def test_each_cards_baseline_has_just_the_cases_of_its_shipped_plans(gpu, version, monkeypatch):
    monkeypatch.setattr(triton, "__version__", version)
    saved = Baseline.read(Path(__file__).parents[1] / "benchmarks/baselines", gpu.name).microseconds
    assert saved.keys() == {case.name for cases in cases_of_each_row(gpu) for case in cases}


def test_each_triton_keeps_its_own_baseline(tmp_path, monkeypatch):
    for version, time_us in (("3.6.0", 1.0), ("3.9.0", 2.0)):
        monkeypatch.setattr(triton, "__version__", version)
        baseline = Baseline.read(tmp_path, H100.name)
        assert not baseline.microseconds
        baseline.save("core", time_us)
    monkeypatch.setattr(triton, "__version__", "3.6.1")
    assert Baseline.read(tmp_path, H100.name).microseconds == {"core": 1.0}


@pytest.mark.parametrize(
    "contents", ["mine", {"format": 2}, {"format": 1, "microseconds": {"core": "fast"}}]
)
def test_a_baseline_that_cannot_be_read_is_refused(tmp_path, contents):
    (tmp_path / "nvidia-h100.json").write_text(json.dumps(contents))
    with pytest.raises(InputError, match="cannot read the baseline"):
        Baseline.read(tmp_path, "NVIDIA H100")


@pytest.mark.slow
def test_a_users_template_has_the_same_check(tmp_path):
    def regress(*flags):
        command = [
            sys.executable,
            "-m",
            "nosa_tune",
            "regress",
            "--template=squared_relu:SquaredRelu",
            *flags,
        ]
        environment = {
            name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")
        }
        folder = Path(__file__).parents[2] / "examples"
        return subprocess.run(
            [*command, "--baselines", tmp_path], cwd=folder, env=environment, capture_output=True
        )

    assert regress("--save").returncode == 0
    [name] = (baseline := Baseline.read(tmp_path, GPU.name)).microseconds
    assert name.startswith("squared_relu: ")
    baseline.save(name, 0.001)
    assert ((result := regress()).returncode, b"% slower" in result.stdout) == (1, True)
