"""Which config a call gets, and what the plan says of it."""

import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
import sqlalchemy
import torch
import triton

import nosa_tune
from nosa_tune.db.store import Store
from nosa_tune.dispatch.dispatcher import Dispatcher
from nosa_tune.engine.methods import METHODS
from nosa_tune.kernel_templates import TEMPLATES
from nosa_tune.utils.buckets import bucket, bucket_below
from tests.support.kernels import GPU, workload
from tests.support.records import A100, H100, H200, said, winner

WORK = workload(queries=8192, keys=32768, dtype=torch.bfloat16)
CORE, SPARSE = TEMPLATES["core"], METHODS["sparse"]


def choose(gpu, own=(), shipped=(), work=WORK):
    choice = Dispatcher(gpu, own, shipped).choose(CORE, work)
    return choice.config.stages, choice.source


def test_buckets():
    assert [bucket(size) for size in (1, 2, 3, 5, 7, 32768, 32769, 98304, 98305)] == [
        1,
        2,
        3,
        6,
        8,
        32768,
        49152,
        98304,
        131072,
    ]
    assert all(
        bucket(below := bucket_below(size)) == below <= size < bucket(below + 1)
        for size in range(2, 300)
    )


def test_the_order_is_database_shipped_near_architecture_default():
    exact, other = (winner("core", WORK, H100, {"stages": stages}) for stages in (3, 4))
    near = winner("core", workload(**vars(WORK) | {"keys": 65536}), H100, {"stages": 3})
    sibling = winner("core", WORK, H200, {"stages": 4})
    assert choose(H100, [exact], [other]) == (3, "database")
    assert choose(H100, [near, sibling], [other]) == (4, "shipped")
    assert choose(H100, [sibling, near]) == (3, "near")
    assert choose(H100, [sibling]) == (4, "architecture")
    assert choose(A100, [exact, sibling]) == (2, "default")


def test_another_gpus_winner_for_this_workload_outranks_this_gpus_for_a_distant_one():
    distant = winner("core", workload(**vars(WORK) | {"keys": 131072}), H200, {"stages": 3})
    assert choose(H200, [distant]) == (3, "near")
    assert choose(H200, [distant], [winner("core", WORK, H100, {"stages": 4})]) == (
        4,
        "architecture",
    )


def test_another_gpus_plan_is_never_an_exact_match():
    winners = [
        winner(name, WORK, H100) for name in Dispatcher(H100).plan(WORK, SPARSE, True).choices
    ]
    assert Dispatcher(H100, winners).plan(WORK, SPARSE, True, strict=True).exact
    for gpu, source in ((H200, "architecture"), (A100, "default")):
        plan = Dispatcher(gpu, winners, winners).plan(WORK, SPARSE, True)
        assert {(choice.source, choice.exact) for choice in plan.choices.values()} == {
            (source, False)
        }
        with pytest.raises(nosa_tune.NotTunedError, match=gpu.name):
            Dispatcher(gpu, winners).plan(WORK, SPARSE, True, strict=True)


def test_a_near_winner_is_used_only_if_it_is_near_enough_and_valid_here():
    unshifted = [winner("core", WORK, H100, {"stages": 3, "shifted": False})]
    assert choose(H100, unshifted, work=workload(**vars(WORK) | {"q_heads": 16})) == (3, "near")
    for changes in ({"dtype": torch.float16}, {"head_dim": 128}, {"queries": 64, "keys": 64}):
        assert choose(H100, unshifted, work=workload(**vars(WORK) | changes)) == (2, "default")
    assert choose(H100, [winner("core", WORK, H100, {"stages": 99})]) == (2, "default")


@pytest.mark.parametrize(
    ("change", "reason"),
    [({"fingerprint": "old"}, "kernel has changed"), ({"triton": "3.1"}, "3.1")],
)
def test_a_stale_winner_says_so_and_yields_to_a_fresh_one(change, reason):
    stale = winner("core", WORK, H100, {"stages": 3}, **change)
    assert reason in Dispatcher(H100, [stale]).choose(CORE, WORK).stale
    assert choose(H100, [stale], [winner("core", WORK, H100, {"stages": 4})]) == (4, "shipped")


@pytest.mark.usefixtures("references")
@pytest.mark.parametrize("state", ["missing", "corrupt", "newer"])
def test_a_bad_database_costs_a_prefill_one_warning(db, state):
    if state == "corrupt":
        db.write_bytes(b"not a database" * 100)
    if state == "newer":
        Store(db, writable=True)
        with closing(sqlite3.connect(db)) as connection, connection:
            connection.execute("UPDATE alembic_version SET version_num = '9999'")
    with pytest.warns(UserWarning, match="shipped or default") as caught:
        assert nosa_tune.load("tiny", db=db).prefill([[1, 2]]).logits.isfinite().all()
    assert len(said(caught)) == 1
    assert db.exists() == (state != "missing")


@pytest.mark.usefixtures("references")
def test_a_prefill_makes_no_query_after_load(db):
    work = nosa_tune.load("tiny").plan(3).workload
    Store(db, writable=True).save(winner("rms_norm", work, GPU))
    queries = []

    def note(connection, cursor, statement, *rest):
        queries.append(statement)

    sqlalchemy.event.listen(sqlalchemy.Engine, "before_cursor_execute", note)
    try:
        model = nosa_tune.load("tiny")
        during_load = len(queries)
        assert model.prefill([[1, 2, 3]]).plan.choices["rms_norm"].source == "database"
    finally:
        sqlalchemy.event.remove(sqlalchemy.Engine, "before_cursor_execute", note)
    assert len(queries) == during_load > 0


@pytest.mark.slow
def test_running_a_model_never_imports_optuna():
    code = (
        "import sys, nosa_tune; nosa_tune.load('tiny').prefill([[1]]); "
        "sys.exit('optuna' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_winner_is_fresh_on_every_triton_that_it_was_confirmed_on():
    confirmed = winner(
        "core", WORK, H100, triton="3.1", confirmed={"3.1": "", triton.__version__: ""}
    )
    assert Dispatcher(H100, [confirmed]).choose(CORE, WORK).stale is None


def test_a_new_config_or_key_field_loses_no_winner(monkeypatch):
    stored = winner("core", WORK, H100, {"stages": 3})
    del stored.config["warps"]
    assert Dispatcher(H100, [stored]).choose(CORE, WORK).config == CORE.config(stages=3)
    monkeypatch.setattr(type(CORE), "depends_on", (*CORE.depends_on, "qk_norm"))
    assert choose(H100, [stored]) == (3, "database")
    assert choose(H100, [stored], work=workload(**vars(WORK) | {"qk_norm": True})) == (3, "near")
    monkeypatch.setattr(type(CORE), "depends_on", (*CORE.depends_on, "mlp"))  # which has no default
    assert choose(H100, [stored]) == (3, "near")
