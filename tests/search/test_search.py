"""The main job: a search that is interrupted and continued, and then a prefill on its plan."""

import json
import signal
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial

import psutil
import pytest

import nosa_tune
from nosa_tune.db.store import Store
from nosa_tune.dispatch.winners import Origin
from nosa_tune.engine.methods import tunables
from nosa_tune.kernel_templates import TEMPLATES
from nosa_tune.search.plans.catalogue import stored_plans
from tests.support.models import assert_same_logits, prompt

SEARCH = [
    sys.executable,
    "-m",
    "nosa_tune",
    "search",
    "--model=tiny",
    "--method=sparse",
    "--offload",
    "--seqlen=192",
]
SEARCH += ["--budget=2,1,1,0", "--batch=1", "--trials=2", "--json"]


def measurements(db):
    try:
        return Store(db, writable=False).measurements()
    except nosa_tune.DatabaseError:
        return []


def interrupt(db, how):
    """Stops a search once it has stored something new."""
    before = len(measurements(db))
    # A shell's background job would ignore it.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(
        SEARCH, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, preexec_fn=heed
    ) as search:
        while len(measurements(db)) == before:
            assert search.poll() is None, search.stderr.read()
            time.sleep(0.02)
        workers = psutil.Process(search.pid).children(recursive=True)
        search.send_signal(how)
        said = search.communicate(timeout=60)[1]
    assert "Traceback" not in said
    assert ("run the same command to continue" in said) == (how == signal.SIGINT)
    assert search.returncode != 0
    assert workers
    assert all(
        worker.status() == psutil.STATUS_ZOMBIE
        for worker in psutil.wait_procs(workers, timeout=10)[1]
    )


@pytest.mark.slow
def test_an_interrupted_search_continues_and_prefill_launches_what_it_found(db, monkeypatch):
    interrupt(db, signal.SIGKILL)
    interrupt(db, signal.SIGINT)
    kept = measurements(db)
    result = json.loads(subprocess.run(SEARCH, capture_output=True, text=True, check=True).stdout)
    assert result["complete"]
    assert result["prefill"]["plan_source"] == "database"
    assert result["prefill"]["random_weights"]
    assert measurements(db)[: len(kept)] == kept
    assert sum(result["outcomes"].values()) == len(measurements(db)) - len(kept)

    options = {"offload": True, "budget": "2,1,1,0"}
    assert (
        nosa_tune.tune(
            "tiny", methods="sparse", seqlens=[192], batch=1, trials=2, **options
        ).outcomes
        == {}
    )

    store = Store(db, writable=True)
    found = {one.template: one for one in store.results().winners}
    # Whatever won, one config is now far from the default, so that falling back to defaults could
    # not pass.
    found["rms_norm"].config.update(tokens=16, warps=2)
    store.save(found["rms_norm"])
    # The interpreter's luck.
    store.save(*(replace(plan, defaults_won=False) for plan in store.results().plans))
    launched = set()
    for name, template in TEMPLATES.items():

        def spy(config, *arguments, name=name, launch=template.launch):
            launched.add((name, config))
            return launch(config, *arguments)

        monkeypatch.setitem(vars(template), "launch", spy)
    model = nosa_tune.load("tiny", strict=True, **options)
    output = model.prefill([prompt(130)], logits_to_keep=3)
    stored = {name: tunables()[name].config(**found[name].config) for name in output.plan.choices}
    assert stored == {name: choice.config for name, choice in model.plan(192).choices.items()}
    assert launched == {
        item for item in stored.items() if item[0] not in ("sparse_schedule", "gather_pages")
    }

    monkeypatch.setenv("TRITON_INTERPRET", "0")
    assert_same_logits(
        output.logits,
        nosa_tune.load("tiny", **options).prefill([prompt(130)], logits_to_keep=3).logits,
    )


@pytest.mark.slow
def test_decode_has_plans_of_its_own(db):
    options = {"offload": True, "budget": "3,2,1,0"}
    result = nosa_tune.tune(
        "tiny", decode=True, methods="sparda", seqlens=[256], batch=1, trials=1, **options
    )
    assert result.complete
    assert set(result.outcomes) == {"ok"}
    model = nosa_tune.load("tiny", method="sparda", **options)
    assert model.plan(256, phase="decode").source == "database"
    assert not model.plan(256).exact
    [entry] = stored_plans(Store(db, writable=False).results(), Origin.DATABASE)
    assert (entry.plan, entry.stale) == (model.plan(256, phase="decode"), None)


def test_a_time_limit_stops_the_search_and_its_workers():
    before = psutil.Process().children()
    result = nosa_tune.tune(
        "tiny", seqlens="512", time_limit=0.5, seed=2**32, max_memory=float("inf")
    )
    assert not result.complete
    assert not result.plans
    assert psutil.Process().children() == before


def test_what_does_not_fit_is_skipped_with_a_reason():
    result = nosa_tune.tune(
        "tiny", methods=["dense"], seqlens=[64, "4M"], max_memory=1, time_limit=0.1
    )
    [(target, reason)] = result.skipped.items()
    assert target.seqlen == 4 * 2**20
    assert "1.0 GiB is free" in reason
    with pytest.raises(nosa_tune.CapacityError, match="nothing fits"):
        nosa_tune.tune("nosa-8b", max_memory=8)


@pytest.mark.slow
def test_strict_names_the_search_for_a_question_on_a_cached_document():
    with pytest.raises(nosa_tune.NotTunedError, match="--batch 1 --seqlen 4 --cached 124`"):
        nosa_tune.load("tiny", method="dense", strict=True).plan(4, cached=100)
    nosa_tune.tune("tiny", methods="dense", batch=1, seqlens=4, cached=124, trials=1)
    assert (
        nosa_tune.load("tiny", method="dense", strict=True).plan(4, cached=100).source == "database"
    )


@pytest.mark.slow
def test_vllms_chunks_and_batches_have_plans_of_their_own():
    chunks = nosa_tune.tune("tiny", methods="dense", seqlens=[4, 128], chunk=8, trials=1)
    steps = nosa_tune.tune("tiny", methods="dense", seqlens=64, decode=True, batch=[1, 2], trials=1)
    sizes = [
        (one.workload.batch, one.workload.queries, one.workload.keys)
        for one in (*chunks.plans, *steps.plans)
    ]
    assert sizes == [(1, 4, 4), (1, 8, 128), (1, 1, 64), (2, 1, 64)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("default_times", "defaults_won"),
    [([80, 120, 79, 121], False), ([80, 81, 79, 80], True)],
    ids=["within the noise", "clearly"],
)
def test_the_default_plan_replaces_the_winners_only_if_it_is_clearly_faster(
    db, monkeypatch, default_times, defaults_won
):
    raced = [[100] * 4, default_times]
    monkeypatch.setattr("nosa_tune.search.plans.search._confirm", lambda *_: raced)
    result = nosa_tune.tune("tiny", methods="dense", seqlens=[64], batch=1, trials=1)
    assert [plan.defaults_won for plan in result.plans.values()] == [defaults_won]
