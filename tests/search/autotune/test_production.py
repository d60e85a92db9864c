"""One export is all that production needs, and updating it loses nothing."""

import json

import pytest
import torch
from typer.testing import CliRunner

from nosa_tune.cli.main import app
from nosa_tune.search.autotune import findings, options, session, summary
from nosa_tune.search.autotune.findings import CheckStatus
from tests.search.autotune.kernels import block_of, blocks, doubling, faulty, grid
from tests.search.autotune.plain_kernels import (
    by_warps,
    larger_is_faster,
    launch,
    planted,
    spaces,
    tripling,
)
from tests.support.kernels import DEVICE


def export(*flags):
    result = CliRunner().invoke(app, ["export", *map(str, flags)])
    assert result.exit_code == 0, result.output
    return result.stdout


def sizes_in(text):
    return sorted(winner["workload"]["n"] for winner in json.loads(text)["winners"])


@pytest.fixture
def no_workers(monkeypatch):
    def forbid():
        monkeypatch.setattr(
            session.Session, "tuner", lambda *arguments: pytest.fail("a worker was asked")
        )

    return forbid


@planted
@pytest.mark.slow
def test_an_export_needs_no_flag_no_spaces_file_no_worker_and_no_database(
    plain, tmp_path, db, no_workers
):
    kernel = tripling(larger_is_faster)
    plain(
        spaces=spaces(tmp_path, "{'BLOCK': [64], 'num_warps': [4]}"),
        trials=2,
        tolerance=1e-3,
        timeout=9,
    )
    assert [launch(kernel, n, EVEN=True)["BLOCK"] for n in (256, 192)] == [64, 64]
    export("--out", tmp_path / "winners.json")
    db.unlink()

    plain(plain=False, tune=False, winners=tmp_path / "winners.json")
    # A new size is checked, and there the winner is wrong.
    assert launch(kernel, 208, EVEN=True)["BLOCK"] == 16
    db.unlink()
    no_workers()
    assert [launch(kernel, n, EVEN=True)["BLOCK"] for n in (256, 192)] == [64, 64]
    assert not db.exists()


@planted
def test_a_plain_launch_borrows_only_between_sizes_and_never_a_stale_winner(
    plain, db, monkeypatch, no_workers
):
    kernel = tripling(by_warps())
    plain(trials=3)
    assert launch(kernel)["num_warps"] == 16
    no_workers()
    plain(tune=False)
    assert launch(kernel, 1000)["num_warps"] == 16
    assert launch(kernel, 1000, BLOCK=32) == {"BLOCK": 32}
    assert launch(kernel, x=torch.randn(100).half()) == {"BLOCK": 16}
    monkeypatch.setattr("triton.__version__", "9.9")
    plain(tune=False)
    assert [launch(kernel, n) for n in (1000, 100)] == [{"BLOCK": 16}] * 2
    assert "its winner is stale: tuned with Triton" in summary.rows[-1].outcome


@pytest.mark.parametrize("flag", ["buckets", "spaces"])
def test_an_autotuned_kernels_winner_passes_the_check_without_the_flag_that_found_it(
    tmp_path, db, monkeypatch, flag
):
    (tmp_path / "spaces.py").write_text("SPACES = {'double': {'BLOCK': [64]}}")
    monkeypatch.setattr(
        options, "for_all_kernels", {flag: flag == "buckets" or str(tmp_path / "spaces.py")}
    )
    block = block_of(doubling(blocks(16, 32)))
    export("--out", tmp_path / "winners.json")
    db.unlink()
    options.for_all_kernels = {"winners": [str(tmp_path / "winners.json")], "check": str(tmp_path)}
    assert block_of(doubling(blocks(16, 32))) == block == (32 if flag == "buckets" else 64)
    assert [finding.verdict for finding in findings.read(tmp_path)] == [CheckStatus.PASS]


def test_a_colleagues_export_keeps_the_shipped_keys_that_their_program_never_met(tmp_path, db):
    for n in (100, 200):
        block_of(doubling(blocks(16, 32)), n)
    (shipped := tmp_path / "shipped.json").write_text(export("--kernel", "double"))
    db.unlink()
    block_of(doubling(blocks(16, 32), winners=shipped), 300)
    assert sizes_in(export("--kernel", "double")) == [100, 200, 300]


def test_updating_a_file_keeps_what_the_database_lacks_and_a_failure_leaves_it_alone(tmp_path, db):
    file = tmp_path / "tuned/gpu.json"
    for n in (100, 200):
        block_of(doubling(blocks(16, 32)), n)
        export("--out", file)
        db.unlink()
    assert sizes_in(file.read_text()) == [100, 200]
    assert CliRunner().invoke(app, ["export", "--out", str(file)]).exit_code != 0
    assert sizes_in(file.read_text()) == [100, 200]


@pytest.mark.parametrize(
    "contents", [b"", b"\0\5\x16\7Mac OS X\xb0", b'{"format": 99}', b"<<<<<<< HEAD"]
)
def test_an_unreadable_export_costs_a_warning_and_fails_the_check(
    tmp_path, db, monkeypatch, contents
):
    block_of(doubling(blocks(16, 32)))
    export("--out", tmp_path / "tuned/good.json")
    db.unlink()
    (tmp_path / "tuned/bad.json").write_bytes(contents)
    with pytest.warns(UserWarning, match="bad.json.* not used"):
        assert block_of(doubling(blocks(16, 32), winners=tmp_path / "tuned", tune=False)) == 32
    monkeypatch.setattr(options, "for_all_kernels", {"check": str(tmp_path)})
    block_of(doubling(blocks(16, 32), winners=tmp_path / "tuned"))
    assert [finding.verdict for finding in findings.read(tmp_path)] == [
        CheckStatus.FAULT,
        CheckStatus.PASS,
    ]


def test_a_winner_that_no_majority_vouches_for_is_said_in_every_process_and_is_no_pass(
    tmp_path, monkeypatch
):
    x = torch.ones(50, device=DEVICE)
    for chosen in ({}, {}, {"check": str(tmp_path)}):
        monkeypatch.setattr(options, "for_all_kernels", chosen)
        with pytest.warns(UserWarning, match="out of .* went unchecked"):
            doubling([faulty("scaled"), *blocks(16)])[grid(50)](x, torch.zeros_like(x), 50)
    [finding] = findings.read(tmp_path)
    assert (finding.verdict.fails, finding.detail) == (
        True,
        "unchecked: nothing shows that its out is right",
    )


def test_the_check_passes_after_a_fresh_tuning_and_names_the_keys_beyond_the_limit(
    plain, tmp_path, monkeypatch
):
    monkeypatch.setattr("nosa_tune.search.autotune.deciding.MOST_KEYS", 1)
    kernel = tripling()
    for is_checking in (False, True):
        plain(trials=1)
        options.for_all_kernels |= {"check": str(tmp_path)} if is_checking else {}
        for n in (16, 30):
            launch(kernel, n)
    verdicts = {
        finding.subject.partition(" for ")[2]: finding.verdict
        for finding in findings.read(tmp_path)
    }
    assert verdicts == {
        "n=16 (programs)=1": CheckStatus.PASS,
        "n=32 (programs)=2": CheckStatus.NO_WINNER,
    }
