import json
import shutil
from dataclasses import asdict, replace
from html.parser import HTMLParser
from pathlib import Path

import torch

from nosa_tune.db.records import Measurement, TunedPlan
from nosa_tune.db.store import Store
from nosa_tune.evaluation.agreement import Agreement
from nosa_tune.evaluation.results import Measured
from nosa_tune.evaluation.stages import Stages
from nosa_tune.kernel_templates import TEMPLATES
from tests.support.kernels import valid_configs, workload
from tests.support.records import H100, winner

HOSTILE = '<script>alert("$x$")</script> | *a* [b](c)'


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.sources, self.texts = set(), [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts += [data] * bool(data.strip())

    def row(self, first, length):
        start = self.texts.index(first)
        return self.texts[start : start + length]


def test_the_page_has_every_section_stands_alone_and_keeps_names_as_text(run, db, tmp_path):
    work = workload(hidden=4096, mlp=16384, queries=8192, keys=8192, dtype=torch.bfloat16)
    # 2.2 TFLOP at half of 989 TFLOP/s.
    best = winner("gate_up", work, H100, time_us=4447.0, default_us=8894.0)
    shared = {
        name: getattr(best, name)
        for name in ("gpu", "arch", "triton", "torch", "workload", "fingerprint")
    }
    valid = valid_configs(TEMPLATES["gate_up"], work, H100)
    sweep = [
        Measurement(
            **shared,
            template="gate_up",
            config=asdict(one),
            status="ok",
            times_us=[1000.0 * one.band],
        )
        for one in valid
    ]
    plan = TunedPlan(
        **shared, model=HOSTILE, method="sparse", offload=False, time_us=2.0, default_us=3.0
    )
    Store(db, writable=True).save(
        best, *sweep, replace(plan, workload=winner("sparse_schedule", work, H100).workload)
    )

    assert (
        run("bench", "--model=tiny", "--method=dense", "--seqlen=64,128", "--out", tmp_path).code
        == 0
    )
    spent = {HOSTILE: 1.5, "core": 2.25}
    measured = Measured.add_to(
        tmp_path,
        Stages(
            gpu="x",
            model="y",
            budget="",
            method="dense",
            seqlen=64,
            microseconds_per_token=spent,
            floors={"core": 2.0},
            tail_overlap=None,
        ),
    )
    assert run("report", tmp_path).code == 0

    page = Page((tmp_path / "report.html").read_text())
    assert not page.tags & {"script", "link", "a"}
    assert [source.partition(",")[0] for source in page.sources] == [
        "data:image/svg+xml;base64"
    ] * 3
    assert page.texts.count(HOSTILE) == 2
    assert f"{measured.cells[0].tokens_per_second:,.0f}" in page.texts
    assert page.row("total", 2) == ["total", "3.75 (2.00)"]
    assert "1.50×" in page.texts
    assert page.row("4,447.0", 5) == ["4,447.0", "2.00×", "494", "136", "50%"]
    assert any(
        text.startswith("band ") and int(text[5:].partition("%")[0]) > 80 for text in page.texts
    )


def test_a_fetch_over_pcie_has_a_rate_but_no_share_of_the_gpus_roofline(run, db, tmp_path):
    work = workload(phase="decode", batch=1000, queries=1, keys=8192, dtype=torch.bfloat16)
    time_us = TEMPLATES["fetch_pages"].cost(work).bytes / 40e3
    Store(db, writable=True).save(winner("fetch_pages", work, H100, time_us=time_us))
    assert run("report", tmp_path).code == 0
    [row] = (
        line
        for line in (tmp_path / "report.md").read_text().splitlines()
        if "| fetch_pages" in line
    )
    assert [cell.strip() for cell in row.split("|")[-3:-1]] == ["40", ""]


def test_with_no_database_it_reports_on_the_shipped_plans(run, tmp_path):
    assert run("report", tmp_path).code == 0
    assert f"The search on {H100.name}" in (tmp_path / "report.md").read_text()


def test_results_of_the_wrong_type_are_refused_by_name(run, tmp_path):
    run("bench", "--model=tiny", "--method=dense", "--seqlen=64", "--out", tmp_path)
    document = json.loads((tmp_path / "bench.json").read_text())
    document["cells"][0]["tokens_per_second"] = "31,000"
    (tmp_path / "bench.json").write_text(json.dumps(document))
    result = run("report", tmp_path)
    assert result.code == 2
    assert "got `str` - at `$.cells[0].tokens_per_second`" in result.err


def test_it_opens_with_the_length_from_which_sparse_wins_and_names_budgets_in_words(run, tmp_path):
    run("bench", "--model=tiny", "--method=dense", "--seqlen=64", "--out", tmp_path)
    [cell] = Measured.read(tmp_path).cells
    speeds = {"": (50, 40, 30, 20), "96,24,16,1": (51, 39, 31, 30), "32,2,8,1": (49, 39, 31, 19)}
    Measured.add_to(
        tmp_path,
        *(
            replace(
                cell,
                method="sparse" if budget else "dense",
                budget=budget,
                seqlen=64 << n,
                tokens_per_second=speed,
            )
            for budget, row in speeds.items()
            for n, speed in enumerate(row)
        ),
    )
    assert run("report", tmp_path).code == 0
    page = Page((tmp_path / "report.html").read_text())
    assert page.texts[2] == "Summary"
    assert page.row("paper (96 blocks)", 6)[1:] == ["51", "39", "31", "30", "from 256"]
    assert page.row("32 blocks (8 local, 1 by query)", 6)[-1] == "no"
    assert not any("96,24,16,1" in text for text in page.texts)


def test_the_summary_of_a_preset_whose_picks_agree_says_how_much(run, tmp_path):
    assert (
        run("bench", "--model=tiny", "--method=dense", "--seqlen=64,128", "--out", tmp_path).code
        == 0
    )
    cells = zip(Measured.read(tmp_path).cells, (0.77, 0.7), strict=True)
    Measured.add_to(
        tmp_path, *(replace(cell, agreement=Agreement(kept, 1.8)) for cell, kept in cells)
    )
    assert run("report", tmp_path).code == 0
    assert "70% kept" in (tmp_path / "report.md").read_text().partition("# Prefill of")[0]


def test_each_heading_of_the_h100s_report_is_its_own(run, tmp_path):
    shutil.copy(Path(__file__).parents[2] / "reports/h100/bench.json", tmp_path)
    assert run("report", tmp_path).code == 0
    lines = (tmp_path / "report.md").read_text().splitlines()
    headings = [line for line in lines if line.startswith("#")]
    assert sum("Prefill of nosa-8b in" in heading for heading in headings) == 3
    assert len(set(headings)) == len(headings)


def test_the_roofline_is_of_the_workload_with_the_most_work(run, db, tmp_path):
    sizes = {"keys": 8192, "dtype": torch.bfloat16}
    Store(db, writable=True).save(
        winner("core", workload(queries=64, **sizes | {"keys": 131072}), H100, time_us=111.0),
        winner("core", workload(queries=8192, **sizes), H100, time_us=222.0),
    )
    assert run("report", tmp_path).code == 0
    [row] = (line for line in (tmp_path / "report.md").read_text().splitlines() if "| core" in line)
    assert "222.0" in row
