"""The benchmarks. pytest-benchmark times on the host, so each run ends by waiting for the GPU."""

import math

import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture

from nosa_tune.evaluation.prefill import timed
from nosa_tune.evaluation.regress.cases import Case
from nosa_tune.evaluation.regress.suite import Suite
from nosa_tune.utils.gpu import computing_on

# A case runs for so long, or a short kernel would have the clocks that the one before it left.
LEAST_SECONDS = {"cuda": 0.3, "cpu": 0.0}
# A round runs for so long, since the host adds up to 10 µs to each, and never the same.
ROUND_SECONDS = {"cuda": 0.002, "cpu": 0.0}


def microseconds(case: Case, device: torch.device, benchmark: BenchmarkFixture) -> float:
    """Times one launch, step or prefill, in the median round."""
    run = case.prepare()
    run()  # it may compile
    seconds = timed(run, device)
    runs = max(math.ceil(ROUND_SECONDS[device.type] / seconds), 1)
    rounds = max(case.rounds, int(LEAST_SECONDS[device.type] / (runs * seconds)))

    def one_round() -> None:
        for _ in range(runs):
            run()
        torch.get_device_module(device).synchronize(device)

    benchmark.pedantic(one_round, rounds=rounds, warmup_rounds=(rounds - 3) // 3)
    assert benchmark.stats is not None, "pytest-benchmark is turned off"
    return 1e6 * benchmark.stats.stats.median / (runs * case.repeats)


def test_speed(suite: Suite, case: Case, benchmark: BenchmarkFixture) -> None:
    before = suite.baseline.microseconds.get(case.name)
    if before is None and not suite.save:
        pytest.fail(f"no baseline in {suite.baseline.path}; make one with --save", pytrace=False)
    with computing_on(suite.device):
        now = microseconds(case, suite.device, benchmark)
        benchmark.extra_info["microseconds"] = now
    if suite.save:
        suite.baseline.save(case.name, now)
    elif before is not None and now >= before * (1 + suite.slowdown):
        pytest.fail(
            f"{now / before - 1:.1%} slower: {now:,.1f} µs, against {before:,.1f}", pytrace=False
        )


def test_dispatch_lookup(suite: Suite, benchmark: BenchmarkFixture) -> None:
    """Is only reported, since the host's noise is far above any useful limit."""
    model = suite.model
    if model is None:
        pytest.skip("only templates were asked for")
    plan = model.plan(65536)
    assert (
        benchmark(model.runner.dispatcher.plan, plan.workload, model.engine.method, model.offload)
        is plan
    )
