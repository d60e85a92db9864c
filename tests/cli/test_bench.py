import json

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from nosa_tune import Budget
from nosa_tune.api.options import parse_dtype
from nosa_tune.checkpoint.source import Source
from nosa_tune.dispatch.dispatcher import Dispatcher
from nosa_tune.engine.methods import METHODS
from nosa_tune.engine.runner import Runner
from nosa_tune.evaluation.prefill import Bench
from nosa_tune.evaluation.published import H100_FLOPS, flops_per_token
from nosa_tune.evaluation.stages import REST, floors
from tests.support.kernels import DEVICE
from tests.support.records import H100


def test_cells_can_be_run_apart_and_end_up_in_one_report(run, tmp_path):
    common = (
        "bench",
        "--model",
        "tiny",
        "--batch",
        2,
        "--out",
        tmp_path / "out",
        "--commit",
        "abc123",
    )
    assert run(*common, "--seqlen", "64", "--repeats", 3).code == 0
    result = run(*common, "--seqlen", "448", "--method", "dense")
    cells = json.loads((tmp_path / "out/bench.json").read_text())["cells"]
    assert [(cell["method"], cell["offload"], cell["seqlen"]) for cell in cells] == [
        ("dense", False, 64),
        ("dense", False, 448),
        ("sparse", False, 64),
        ("sparse", True, 64),
        ("infinigen", True, 64),
        ("sparda", True, 64),
    ]
    assert [len(cell["seconds"]) for cell in cells] == [3, 1, 3, 3, 3, 3]
    for cell in cells:
        middle = sorted(cell["seconds"])[len(cell["seconds"]) // 2]
        assert 2 * cell["seqlen"] / cell["tokens_per_second"] == pytest.approx(middle, abs=1e-4)
        assert (cell["published"], cell["floor"]) == (None, None)  # they are for NOSA-8B on an H100
    for expected in ("random weights", "commit abc123", f"{cells[1]['tokens_per_second']:,.0f}"):
        assert expected in result.out


def test_a_figure_under_a_threshold_has_its_density_beside_it(run, tmp_path, low_floor):
    common = "bench", "--model=tiny", "--seqlen=1K", "--batch=1", "--out", tmp_path
    for threshold in (0, 1):
        result = run(*common, "--method=adaptive,dense", f"--threshold={threshold}")
    dense, every, least = json.loads((tmp_path / "bench.json").read_text())["cells"]
    assert (dense["density"], every["density"], least["budget"]) == (None, 1, "threshold 1")
    assert least["density"] < 1
    assert f"{least['tokens_per_second']:,.0f} (density {least['density']:.0%})" in result.out
    assert "a threshold is for the adaptive method" in run(*common, "--threshold=0.5").err


def test_a_plan_is_compiled_before_the_clock_starts(monkeypatch, references):
    events, source = [], Source("tiny")
    bench = Bench.load(source, [("sparse", False)], None, parse_dtype(None, DEVICE), DEVICE, None)
    monkeypatch.setattr(Runner, "_compile", lambda self, rehearsals: events.extend(rehearsals))
    monkeypatch.setattr(
        "nosa_tune.evaluation.prefill.timed", lambda run, _: (events.append("clock"), run(), 1.0)[2]
    )
    bench.cell(("sparse", False), bench.engine.budget, 1, 64)
    assert events == [events[-1], "clock", events[-1]]


def test_the_warm_up_has_run_every_operation_that_is_timed(monkeypatch, references):
    """CUDA loads each of PyTorch's kernels on its first use, which takes milliseconds."""
    seen, before = set(), set()

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.add(func)
            return func(*args, **kwargs or {})

    bench = Bench.load(
        Source("tiny"), [("sparse", False)], None, parse_dtype(None, DEVICE), DEVICE, None
    )
    monkeypatch.setattr(
        "nosa_tune.evaluation.prefill.timed", lambda run, _: (before.update(seen), run(), 1.0)[2]
    )
    with Noting():
        bench.cell(("sparse", False), bench.engine.budget, 2, 448)
    assert seen == before


def test_decode_reports_the_blocks_fetched_and_what_random_weights_do_to_them(run, tmp_path):
    common = (
        "bench",
        "--decode",
        "--model=tiny",
        "--batch=1",
        "--seqlen=1K",
        "--method=sparse",
        "--out",
        tmp_path,
    )
    assert run(*common).code == 0
    assert run(*common, "--offload", "--pool-blocks", 6).code == 0
    result = run(*common, "--offload", "--pool-blocks", 99)
    cells = json.loads((tmp_path / "bench.json").read_text())["decode"]
    assert [cell["pool_blocks"] for cell in cells] == [0, 6, 12, 32]
    resident, small, default, large = cells
    assert large["blocks_fetched"] < default["blocks_fetched"] < small["blocks_fetched"]
    assert (
        resident["blocks_fetched"]
        == 0
        < large["blocks_fetched"]
        < 0.2
        < 1
        < small["blocks_fetched"]
        < 4
    )
    assert "not comparable" in result.out


def test_a_report_that_cannot_be_read_is_not_overwritten(run, tmp_path):
    (tmp_path / "bench.json").write_text("mine")
    assert run("bench", "--model", "tiny", "--out", tmp_path).code == 2
    assert (tmp_path / "bench.json").read_text() == "mine"


@pytest.mark.parametrize(("seqlen", "floor"), [(32768, 37300), (131072, 35300)])
def test_the_floor_for_sparse(seqlen, floor):
    shape, _ = Source("nosa-8b").describe(None, open_weights=False)
    flops = flops_per_token(shape, METHODS["sparse"], Budget.PAPER, seqlen)
    assert H100_FLOPS / sum(flops.values()) == pytest.approx(floor, rel=0.005)
    by_stage = floors(
        Dispatcher(H100).plan(
            shape.workload(torch.bfloat16, Budget.PAPER, 4, seqlen), METHODS["sparse"], False
        ),
        flops,
    )
    assert sum(by_stage.values()) == pytest.approx(1e6 / floor, rel=0.005)
    assert by_stage["gate_up"] + by_stage[REST] == pytest.approx(22.1, abs=0.05)
    assert by_stage["block_tail"] == pytest.approx(1.127 * (1 - 6144 / seqlen), abs=0.01)
