"""The benchmarks. pytest-benchmark times on the host, so each run ends by waiting for the GPU."""

import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture

from nosa_tune.benchmarks.cases import Case
from nosa_tune.benchmarks.suite import Suite
from nosa_tune.reporting.bench import timed
from nosa_tune.runtime.memory import computing_on

LEAST_SECONDS = {"cuda": 0.3, "cpu": 0.0}  # or a short kernel would run at the clocks that the case before it left


def test_speed(suite: Suite, case: Case, benchmark: BenchmarkFixture) -> None:
    device, before = suite.model.device, suite.baseline.microseconds.get(case.name)
    if before is None and not suite.save:
        if suite.baseline.microseconds.keys() & case.rivals:
            pytest.skip(f"{case.name} is not in the baseline, which had another plan; add it with --save")
        pytest.fail(f"no baseline in {suite.baseline.path}; make one with --save", pytrace=False)
    with computing_on(device):
        run, synchronize = case.prepare(), torch.get_device_module(device).synchronize
        run()  # it may compile
        rounds = max(case.rounds, int(LEAST_SECONDS[device.type] / timed(run, device)))
        benchmark.pedantic(lambda: (run(), synchronize(device)), rounds=rounds, warmup_rounds=(rounds - 3) // 3)
    assert benchmark.stats is not None, "pytest-benchmark is turned off"
    now = 1e6 * benchmark.stats.stats.median / case.repeats
    if suite.save:
        suite.baseline.save(case.name, now)
    elif before is not None and now >= before * (1 + suite.slowdown):
        pytest.fail(f"{now / before - 1:.1%} slower: {now:,.1f} µs, against {before:,.1f}", pytrace=False)


def test_dispatch_lookup(suite: Suite, benchmark: BenchmarkFixture) -> None:
    """Only reported: the host's noise is far above any useful limit."""
    model = suite.model
    plan = model.plan(65536)
    assert benchmark(model.runner.dispatcher.plan, plan.workload, model.engine.method, model.offload) is plan
