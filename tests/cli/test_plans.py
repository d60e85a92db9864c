"""`show`, `export` and `import`."""

import json
from dataclasses import replace

import pytest
import torch

from nosa_tune.db.records import TunedPlan
from nosa_tune.db.store import Store
from nosa_tune.dispatch.dispatcher import Dispatcher
from nosa_tune.engine.methods import METHODS
from tests.support.kernels import GPU, workload
from tests.support.records import H100, winner

WORK = workload(queries=1024, keys=1024)


@pytest.fixture
def store(db):
    winners = [
        winner(name, WORK, H100)
        for name in Dispatcher(H100).plan(WORK, METHODS["sparse"], False).choices
    ]
    shared = {
        name: getattr(winners[0], name)
        for name in ("gpu", "arch", "triton", "torch", "workload", "fingerprint")
    }
    plan = TunedPlan(
        **shared, model="[bold]mine[/]", method="sparse", offload=False, time_us=2.0, default_us=3.0
    )
    store = Store(db, writable=True)
    store.save(*winners, plan)
    return store


def test_show_gives_the_gain_and_fails_its_check_once_a_kernel_changes(run, store):
    result = run("show", "--check")
    assert result.code == 0
    assert "1.50x" in result.out
    assert "[bold]mine[/]" in result.out
    assert (f"those for {H100.name} are no exact match" in result.out) == (GPU != H100)
    assert "mine" not in run("show", "--seqlen", "2K").out
    store.save(winner("core", WORK, H100, fingerprint="older"))
    result = run("show", "--check")
    assert result.code == 1
    assert "core: the kernel has changed" in result.out
    assert (
        json.loads(run("show", "--json").out)["plans"][0]["stale"] == "core: the kernel has changed"
    )


@pytest.mark.slow
@pytest.mark.parametrize("stale_core", [False, True])
def test_a_schedule_holds_without_its_gpu_if_its_templates_do(run, db, stale_core):
    absent, work = replace(H100, name="Absent"), replace(WORK, dtype=torch.bfloat16)
    core = winner("core", work, absent, **{"triton": "3.1"} if stale_core else {})
    Store(db, writable=True).save(core, winner("sparse_schedule", work, absent, triton="3.1"))
    result = run("refresh")
    assert ("its template core is stale" in result.out) == stale_core
    assert ("Refreshed 0 of 2" if stale_core else "Refreshed 1 of 1") in result.out


@pytest.mark.slow
def test_refresh_says_without_its_gpu_that_a_winner_cannot_be_launched(run, db):
    absent, work = (
        replace(H100, name="Absent"),
        replace(WORK, dtype=torch.bfloat16, hidden=1024, mlp=1024),
    )
    too_deep = {"product": "triton", "stages": 6}
    Store(db, writable=True).save(winner("gate_up", work, absent, too_deep, triton="3.1"))
    result = run("refresh")
    assert result.code == 1
    assert "stays stale: too much shared memory: _gate_up needs" in result.out


def test_an_export_survives_the_round_trip_and_a_windows_editor(run, store, tmp_path):
    exported = run("export").out
    (tmp_path / "plans.json").write_bytes(exported.replace("\n", "\r\n").encode("utf-8-sig"))
    assert run("import", tmp_path / "plans.json", "--db", tmp_path / "other.db").code == 0
    assert run("export", "--db", tmp_path / "other.db").out == exported


def test_import_keeps_a_held_winner_unless_the_new_one_is_fresher_or_faster(run, store, tmp_path):
    (tmp_path / "plans.json").write_text(run("export").out)
    faster, slower, stale = (winner(name, WORK, H100) for name in ("core", "compress", "selection"))
    store.save(
        replace(faster, time_us=9.0),
        replace(slower, time_us=11.0),
        replace(stale, time_us=1.0, triton="3.1"),
    )
    run("import", tmp_path / "plans.json")
    times = {one.template: one.time_us for one in store.results().winners}
    assert (times["core"], times["compress"], times["selection"]) == (9.0, 10.0, 10.0)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"stages": 2', '"stages": 77', "stages=77 is not one of"),
        ('"template": "core"', '"template": "other"', "no template named 'other'"),
        ('"format": 2', '"format": 3', "newer nosa-tune"),
        ('"time_us": 10.0', '"time_us": "fast"', "got `str` - at `$.winners[0].time_us`"),
        ('"time_us": 2.0', '"time_us": 0', "Expected `float` >="),
        ('"keys": 1024', '"keys": 0', "invalid workload"),
        ('"phase": "prefill"', '"phase": "Prefill"', "invalid workload"),
        ('"format": 2', '"format": "2"', "format is a number"),
        ('"winners"', '"losers"', "missing required field `winners`"),
    ],
)
def test_an_invalid_export_is_refused_whole(run, store, tmp_path, old, new, cause):
    (tmp_path / "plans.json").write_text(run("export").out.replace(old, new))
    result = run("import", tmp_path / "plans.json", "--db", tmp_path / "other.db")
    assert result.code == 2
    assert cause in result.err
    assert not (tmp_path / "other.db").exists()


def test_refresh_does_not_restamp_a_schedule_that_never_met_an_algorithm(run, db):
    schedule = winner(
        "sparse_schedule", replace(WORK, dtype=torch.bfloat16), replace(H100, name="Absent")
    )
    without_mixed = schedule.choices | {"attention": ["block_tail", "per_token"]}
    for changes, cause in [
        ({"choices": without_mixed}, "has not met attention=mixed"),
        ({"choices": {}}, "not recorded"),
    ]:
        Store(db, writable=True).save(replace(schedule, fingerprint="older", **changes))
        result = run("refresh")
        assert (result.code, cause in result.out) == (1, True)


def test_a_plan_that_lost_to_the_defaults_runs_the_defaults(store):
    store.save(winner("core", WORK, H100, {"stages": 3}))
    [plan] = store.results().plans
    plan = replace(plan, workload=METHODS["sparse"].schedule.plan_key(WORK))
    for defaults_won, stages in ((False, 3), (True, 2)):
        store.save(replace(plan, defaults_won=defaults_won))
        dispatched = Dispatcher.open(H100).plan(WORK, METHODS["sparse"], False, strict=True)
        assert dispatched.choices["core"].config.stages == stages
