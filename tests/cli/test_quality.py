import json
import math
from pydoc_data.topics import topics

import pytest

from nosa_tune.errors import CapacityError
from nosa_tune.evaluation import quality
from nosa_tune.evaluation.answers import Answer
from nosa_tune.evaluation.questions import KINDS
from tests.support.kernels import ON_GPU
from tests.support.models import prompt, tiny


def test_each_budget_and_format_is_compared_with_dense(run, folder, tmp_path):
    ids = prompt(450)
    (tmp_path / "a.txt").write_text(" ".join(f"w{token}" for token in ids))
    flags = (
        "--budget=3,1,1,0",
        "--budget=7,3,1,1",
        "--quantization=fp8",
        "--scored=99",
        "--needles=none",
    )
    result = run(
        "quality", tmp_path / "a.txt", "--model", folder, *flags, "--out", tmp_path / "out"
    )
    dense, small, large, *in_fp8 = json.loads((tmp_path / "out/quality.json").read_text())[
        "results"
    ]
    assert dense["perplexity"] == pytest.approx(
        math.exp(-tiny("dense").score([ids[:-99]], [ids[-99:]])[0].mean()), rel=1e-3
    )
    assert (dense["kl_divergence"], dense["top_agreement"]) == (0, 1)
    assert 0 < large["kl_divergence"] < small["kl_divergence"]
    assert [one["label"] for one in in_fp8] == [
        f"{one['label']}, fp8" for one in (dense, small, large)
    ]
    assert in_fp8[0]["kl_divergence"] > 0
    assert "sparse, 3 blocks (1 local, 0 first, 0 by query)" in result.out
    assert (tmp_path / "out/quality.svg").exists()
    assert (
        "has 450 tokens" in run("quality", tmp_path / "a.txt", "--model", folder, "--seqlen=1K").err
    )


def test_a_run_that_stops_keeps_the_rows_that_it_finished(run, folder, tmp_path, monkeypatch):
    examine = quality.Examiner.examine

    def examine_all_but_the_last(self, model):
        if model.engine.budget.total == 7:
            raise CapacityError("the memory has run out")
        return examine(self, model)

    monkeypatch.setattr(quality.Examiner, "examine", examine_all_but_the_last)
    (tmp_path / "a.txt").write_text(" ".join(f"w{token}" for token in prompt(200)))
    flags = "--budget=3,1,1,0", "--budget=7,3,1,1", "--scored=99", "--needles=none"
    result = run("quality", tmp_path / "a.txt", "--model", folder, *flags, "--out", tmp_path)
    assert "the memory has run out" in result.err
    rows = json.loads((tmp_path / "quality.json").read_text())["results"]
    assert [row["label"].split(" (")[0] for row in rows] == ["dense", "sparse, 3 blocks"]


def test_8_bit_attention_adds_each_row_again(run, folder, tmp_path):
    (tmp_path / "a.txt").write_text(" ".join(f"w{token}" for token in prompt(200)))
    flags = "--attention-bits=8", "--scored=99", "--needles=none", "--json"
    dense, sparse, *narrow = json.loads(
        run("quality", tmp_path / "a.txt", "--model", folder, *flags).out
    )["results"]
    assert [one["label"] for one in narrow] == [
        f"{one['label']}, 8-bit attention" for one in (dense, sparse)
    ]
    assert narrow[0]["kl_divergence"] > 0


def test_each_threshold_has_its_density_and_the_divergence_after_it(
    run, folder, tmp_path, low_floor
):
    (tmp_path / "a.txt").write_text(" ".join(f"w{token}" for token in prompt(1000)))
    flags = (
        "--method=adaptive",
        "--threshold=0",
        "--threshold=1",
        "--scored=20",
        "--needles=none",
        "--json",
    )
    dense, every, least = json.loads(
        run("quality", tmp_path / "a.txt", "--model", folder, *flags).out
    )["results"]
    assert dense["density"] == every["density"] == 1 > least["density"]
    assert (dense["decoded_kl_divergence"], least["label"]) == (None, "adaptive, threshold 1")
    assert every["decoded_kl_divergence"] == pytest.approx(0, abs=0.01 if ON_GPU else 1e-6)


def test_each_length_has_its_own_answers(run, folder, tmp_path, monkeypatch):
    def right_only_if_short(model, document):
        return [Answer(kind, len(document.ids) < 128, 0.5) for kind in KINDS]

    monkeypatch.setattr(quality, "ask", right_only_if_short)
    (tmp_path / "a.txt").write_text(" ".join(f"w{token}" for token in prompt(450)))
    flags = "--needles=128,384", "--scored=9"
    result = run("quality", tmp_path / "a.txt", "--model", folder, *flags)
    assert "| dense | 6 | 0.500 | 0 | 0.500 |" in " ".join(result.out.split())
    assert "; 6 of 6 at 128; 0 of 6 at 384" in result.err


def test_no_two_budgets_share_a_label(run, folder, tmp_path):
    (tmp_path / "a.txt").write_text("w1 " * 50)
    budgets = (f"--budget={budget}" for budget in ("7,3,1,1", "7,2,1,1", "7,3,1,2", "7,3,1,1"))
    results = json.loads(
        run(
            "quality", tmp_path / "a.txt", "--model", folder, *budgets, "--needles=none", "--json"
        ).out
    )
    assert len({one["label"] for one in results["results"]}) == len(results["results"]) == 4


@pytest.mark.slow
@pytest.mark.hub
def test_a_trained_model_finds_needles_only_if_it_can_see_them(run, tmp_path):
    (tmp_path / "a.txt").write_text(topics["specialnames"])
    flags = (
        "--model=HuggingFaceTB/SmolLM2-135M-Instruct",
        "--seqlen=384",
        "--needles=384",
        "--budget=2,1,1,0",
        "--json",
    )
    dense, blind = json.loads(run("quality", tmp_path / "a.txt", *flags).out)["results"]
    assert dense["answers"]["all"]["probability"] > blind["answers"]["all"]["probability"]
    assert dense["answers"]["instructed"]["right"] > blind["answers"]["instructed"]["right"]
    assert dense["verdict"] is None
    assert blind["verdict"].startswith("Fails")
    assert [[needle["found"] for needle in one["needles"][:2]] for one in (dense, blind)] == [
        [True] * 2,
        [False] * 2,
    ]
