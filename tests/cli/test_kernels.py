"""`show`, `export`, `import` and `report` on autotuned kernels."""

import json
from dataclasses import replace

import pytest

from nosa_tune.db.store import Store
from tests.search.autotune.kernels import block_of, blocks, call, doubling, faulty, measured

CONFIGS = [faulty("scaled"), *blocks(16, 32)]
NAME = "tests.search.autotune.kernels.double"


@pytest.fixture
def tuned(db):
    with pytest.warns(UserWarning, match="disagree"):
        call(doubling(CONFIGS))
    [winner] = (store := Store(db, writable=True)).results().winners
    store.save(winner := replace(winner, compiled={"registers": 40, "spills": 8, "shared": 1024}))
    return winner


def test_show_lists_the_winner_and_every_candidate(tuned, run):
    assert "BLOCK=32 num_ctas=1 num_stages=3 num_warps=4; 31.25 µs" in (out := run("show").out)
    assert "40 registers, 8 B spilled, 1024 B shared" in out
    assert NAME not in run("show", "--kernel", "matmul", "--measurements").out
    assert run("show", "--kernel", "double", "--measurements").out.count(NAME) == 4
    [failure] = json.loads(run("show", "--failures", "--json").out)["failures"]
    assert (failure["config"]["FAULT"], failure["status"]) == ("scaled", "disagrees")


def test_show_gives_the_facts_of_a_plans_configs(run):
    lines = run(
        "show", "--shipped", "--configs", "--method", "sparse", "--seqlen", "32K"
    ).out.splitlines()
    assert "registers" in next(line for line in lines if line.startswith("mixed "))


def test_an_export_spares_another_database_the_search(tuned, run, tmp_path):
    other = tmp_path / "other.db"
    (file := tmp_path / "export.json").write_text(run("export").out)
    assert run("import", file, "--db", other).out.startswith("Took 1 of the 1 winners")
    assert run("import", file, "--db", other).out.startswith("Took 0 of the 1 winners")
    assert block_of(doubling(CONFIGS, db=other)) == 32
    assert not measured(other)


def test_of_two_versions_of_a_kernel_import_keeps_the_later(tuned, run, tmp_path):
    document = json.loads(run("export").out)
    for created, taken in (("2001-01-01", 0), ("2101-01-01", 1)):
        document["winners"][0] |= {
            "fingerprint": "other",
            "created": created,
            "time_us": 1 + 99 * taken,
        }
        (tmp_path / "export.json").write_text(json.dumps(document))
        assert run("import", tmp_path / "export.json").out.startswith(f"Took {taken} ")


def test_the_report_has_a_table_of_them(tuned, run, db, tmp_path):
    assert run("report", tmp_path / "report", "--db", db).code == 0
    [row] = (
        line for line in (tmp_path / "report/report.md").read_text().splitlines() if NAME in line
    )
    assert "2 ok, 1 disagrees" in row
    assert "40 registers" in row
