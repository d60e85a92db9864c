"""`bench --text`, and the report's table of speed and answers."""

import json

import pytest

import nosa_tune
from nosa_tune.evaluation.passages import RealText
from nosa_tune.report.answers import TRAINED_DENSE
from tests.support.models import prompt

pytestmark = pytest.mark.usefixtures("references")
IDS = prompt(900)


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "story.txt"
    path.write_text(" ".join(f"w{token}" for token in IDS))
    return path


def write_quality(out, model, right_by_label, length="832"):
    """Each row answers so many questions at `length`, and none at 4K."""

    def score(right, asked):
        noise = {"right_noise": 5.0, "probability": 0.5, "probability_noise": 0.1}
        return {"asked": asked, "right": right} | noise

    results = [
        {
            "label": label,
            "answers": {"all": score(right, 208)},
            "answers_by_length": {length: score(right, 104), "4K": score(0, 104)},
        }
        for label, right in right_by_label.items()
    ]
    document = {"format": 1, "model": model, "results": results}
    (out / "quality.json").write_text(json.dumps(document))


def test_passages_are_spread_over_the_whole_text():
    text = RealText("a.txt", list(range(10)))
    assert text.passages(3, 4).tolist() == [[0, 1, 2, 3], [3, 4, 5, 6], [6, 7, 8, 9]]
    assert text.passages(1, 10).tolist() == [list(range(10))]


@pytest.mark.parametrize("flags", [[], ["--decode"]])
def test_the_model_reads_the_text(run, folder, text, monkeypatch, flags):
    read = []
    prefill = nosa_tune.Model.prefill

    def noting(self, ids, **options):
        read.append(ids.tolist())
        return prefill(self, ids, **options)

    monkeypatch.setattr(nosa_tune.Model, "prefill", noting)
    sizes = "--seqlen=64", "--batch=2"
    done = run("bench", "--model", folder, "--method=dense", *sizes, "--text", text, *flags)
    assert done.code == 0, done.err
    assert read == [[IDS[:64], IDS[-64:]]]
    assert "reading story.txt" in done.out


def test_a_short_text_and_a_preset_are_refused(run, folder, text):
    short = run("bench", "--model", folder, "--seqlen=64,1K", "--text", text)
    assert (short.code, "story.txt has 900 tokens" in short.err) == (2, True)
    preset = run("bench", "--model=tiny", "--seqlen=64", "--text", text)
    assert (preset.code, "tokenizer" in preset.err) == (2, True)


def test_the_report_has_the_answers_beside_the_speed(run, folder, text, tmp_path):
    out = tmp_path / "out"
    common = "bench", "--model", folder, "--seqlen=832", "--budget=7,3,1,1", "--out", out
    run(*common, "--method=sparse", "--offload")
    run(*common, "--method=dense", "--text", text)
    run(*common, "--method=sparse", "--offload", "--text", text)
    run(*common, "--method=sparse", "--offload", "--text", text, "--decode")
    measured = json.loads((out / "bench.json").read_text())
    on_random_tokens, _, sparse = measured["cells"]
    [decode] = measured["decode"]
    assert (on_random_tokens["agreement"], sparse["text"]) == (None, "story.txt")

    def section(right, length="832"):
        write_quality(out, sparse["model"], {"dense": 80, sparse["label"]: right}, length)
        assert run("report", out).code == 0
        report = (out / "report.md").read_text()
        return report.partition("# Speed and answers")[2].partition("\n# ")[0]

    [row] = (line for line in section(20).splitlines() if "sparse, offload" in line)
    assert [cell.strip() for cell in row.split("|")[4:-1]] == [
        f"{sparse['tokens_per_second']:,.0f}",
        f"{decode['tokens_per_second']:,.0f}",
        "{kept:.0%} kept, union {union:.2f}×".format(**sparse["agreement"]),
        str(decode["pool_blocks"]),
        f"{decode['blocks_fetched']:.1f}",
        "20 of 104",
    ]
    assert "20 of 104 at 2K; 0 of 104 at 4K" in section(20, length="2K")
    assert TRAINED_DENSE not in section(20)  # it is a NOSA

    for cell in measured["cells"]:
        cell["trained_dense"] = True
    (out / "bench.json").write_text(json.dumps(measured))
    assert TRAINED_DENSE in section(20)
    assert TRAINED_DENSE not in section(77)  # within the noise
