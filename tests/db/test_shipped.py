"""The plans in the package.

Without a GPU, all that can be checked is that they are valid and compile.
"""

import itertools
import json
from dataclasses import replace

import pytest
import torch
from typer.testing import CliRunner

from nosa_tune import Budget
from nosa_tune.api.options import LENGTHS
from nosa_tune.checkpoint.source import Source
from nosa_tune.cli.main import app
from nosa_tune.db.exchange import SHIPPED, dumps, read, shipped
from nosa_tune.db.records import Results
from nosa_tune.db.store import Store
from nosa_tune.dispatch.dispatcher import Dispatcher
from nosa_tune.dispatch.winners import unmet_choices
from nosa_tune.engine.methods import METHODS, tunables
from nosa_tune.evaluation.published import TOKENS_PER_SECOND
from tests.support import released
from tests.support.records import H100, H200, winner


def test_every_shipped_config_lies_in_its_space():
    assert shipped().winners
    for stored in shipped().winners:
        assert vars(tunables()[stored.template].config.parse(stored.config)) == stored.config


def test_the_shipped_files_are_as_export_writes_them():
    for path in SHIPPED.glob("*.json"):
        assert dumps(read(path)) == path.read_text()


@pytest.mark.parametrize("budget", [Budget.PAPER, Budget.RELEASE], ids=["paper", "release"])
@pytest.mark.parametrize(
    ("phase", "batches", "lengths"),
    [
        ("prefill", (1, 4), LENGTHS),
        ("prefill", (4,), (4096, 8192, 16384)),
        ("decode", (4,), (32768, 131072)),
    ],
    ids=["published", "short", "decode"],
)
def test_a_new_user_of_an_h100_has_exact_plans(budget, phase, batches, lengths):
    shape, _ = Source("nosa-8b").describe(None, open_weights=False)
    workload = shape.step_workload if phase == "decode" else shape.workload
    for (method, offload), batch, length in itertools.product(TOKENS_PER_SECOND, batches, lengths):
        plan = Dispatcher.open(H100).plan(
            workload(torch.bfloat16, budget, batch, length), METHODS[method], offload
        )
        assert plan.source == "shipped", plan


def test_a_new_user_of_an_h200_has_exact_plans_for_the_published_table():
    shape, _ = Source("nosa-8b").describe(None, open_weights=False)
    prefills = [
        shape.workload(torch.bfloat16, Budget.PAPER, batch, length)
        for batch in (1, 4)
        for length in LENGTHS
    ]
    for work in (*prefills, shape.step_workload(torch.bfloat16, Budget.PAPER, 4, 131072)):
        for method, offload in TOKENS_PER_SECOND:
            assert Dispatcher.open(H200).plan(work, METHODS[method], offload).source == "shipped", (
                method,
                work,
            )


@pytest.mark.parametrize(
    ("quantization", "batch", "length"),
    [("", 1, 131072), ("", 16, 131072), ("", 64, 16384), ("fp8", 4, 131072)],
)
def test_decode_has_exact_plans_with_searched_products(quantization, batch, length):
    shape, _ = Source("nosa-8b", quantization=quantization).describe(None, open_weights=False)
    step = shape.step_workload(torch.bfloat16, Budget.PAPER, batch, length)
    for method, offload in TOKENS_PER_SECOND:
        plan = Dispatcher.open(H100).plan(step, METHODS[method], offload)
        assert plan.source == "shipped", plan
        assert (
            plan.choices["fp8_gate_up" if quantization else "step_gate_up"].config.product
            == "few_tokens"
        )


@pytest.mark.parametrize("budget", [Budget.PAPER, Budget.RELEASE], ids=["paper", "release"])
def test_long_prefills_on_an_h100_can_take_the_union_that_trained_picks_gain_from(budget):
    shape, _ = Source("nosa-8b").describe(None, open_weights=False)
    for method, length in itertools.product(["sparse", "sparda"], LENGTHS):
        work = shape.workload(torch.bfloat16, budget, 4, length)
        plan = Dispatcher.open(H100).plan(work, METHODS[method], False)
        assert plan.schedule.attention == "mixed", (method, length)


def test_a_short_question_on_a_long_document_has_exact_plans():
    shape, _ = Source("nosa-8b").describe(None, open_weights=False)
    question = shape.workload(torch.bfloat16, Budget.PAPER, 1, 60, 131072)
    for method, offload in TOKENS_PER_SECOND:
        assert Dispatcher.open(H100).plan(question, METHODS[method], offload).source == "shipped", (
            method
        )


def test_every_winner_is_for_todays_code_on_the_oldest_triton():
    def is_fresh(winner):
        return (
            winner.fingerprint == tunables()[winner.template].fingerprint
            and "3.6.0" in winner.tritons
        )

    assert {(one.gpu, one.template) for one in shipped().winners if not is_fresh(one)} == set()


@pytest.mark.parametrize("length", [32768, 65536])
def test_smollm3_has_exact_plans_for_the_published_tables_rows(tmp_path, length):
    config = {
        "model_type": "smollm3",
        "hidden_size": 2048,
        "intermediate_size": 11008,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "num_hidden_layers": 36,
        "vocab_size": 128256,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    shape, budget = Source(str(tmp_path)).describe(None, open_weights=False)
    for workload in (shape.workload, shape.step_workload):
        for method, offload in TOKENS_PER_SECOND:
            plan = Dispatcher.open(H100).plan(
                workload(torch.bfloat16, budget, 4, length), METHODS[method], offload
            )
            assert plan.source == "shipped", plan


@pytest.mark.parametrize("length", [32768, 131072])
def test_adaptive_has_exact_plans_for_llama(length):
    shape, budget = Source("llama-8b").describe(None, open_weights=False)
    plan = Dispatcher.open(H100).plan(
        shape.workload(torch.bfloat16, budget, 1, length), METHODS["adaptive"], False
    )
    assert (plan.source, plan.choices["listed_core"].config.kernel) == ("shipped", "gluon")


@pytest.mark.parametrize("length", [32768, 131072])
@pytest.mark.parametrize(
    "source",
    [Source("minicpm-8b"), Source("nosa-8b", quantization="fp8", attention_bits=8)],
    ids=["minicpm", "8 bits"],
)
def test_the_coarse_rules_have_exact_plans(source, length):
    shape, budget = source.describe(None, open_weights=False)
    plan = Dispatcher.open(H100).plan(
        shape.workload(torch.bfloat16, budget, 4, length), METHODS["sparse"], False
    )
    assert (plan.source, plan.workload.coarse) == ("shipped", True)


def test_every_winner_knows_its_space_and_has_met_all_of_it():
    assert all(winner.choices for winner in shipped().winners)
    unmet = {
        winner.template
        for winner in shipped().winners
        if unmet_choices(winner, tunables()[winner.template])
    }
    assert unmet == set()


def test_no_winner_and_no_plan_is_slower_than_the_default():
    assert [
        record
        for record in (*shipped().winners, *shipped().plans)
        if record.time_us > record.default_us
    ] == []


def test_winners_of_the_last_releases_adaptive_kernels_are_kept_and_not_run(db):
    path = released.FOLDER / "export-adaptive.json"
    for _ in range(2):
        assert CliRunner().invoke(app, ["import", str(path)]).exit_code == 0
    assert dumps(Store(db, writable=False).results()) == dumps(read(path))
    assert CliRunner().invoke(app, ["show"]).exit_code == 0
    shape, budget = Source("llama-8b").describe(None, open_weights=False)
    plan = Dispatcher.open(H100).plan(
        shape.workload(torch.bfloat16, budget, 1, 32768), METHODS["adaptive"], False
    )
    assert not plan.stale


@pytest.mark.parametrize("length", [32768, 131072])
def test_heads_of_256_channels_have_exact_plans_for_vllms_chunks(length):
    shape, budget = Source("wide-heads").describe(None, open_weights=False)
    chunk = shape.workload(torch.bfloat16, budget, 1, 8192, length - 8192)
    plan = Dispatcher.open(H100).plan(chunk, METHODS["adaptive"], False)
    assert (plan.source, plan.choices["listed_core"].config.kernel) == ("shipped", "gluon")


def test_a_stored_schedule_with_the_retired_tail_opens_and_is_not_run(db, tmp_path):
    shape, budget = Source("nosa-8b").describe(None, open_weights=False)
    work = shape.workload(torch.bfloat16, budget, 4, 32768)
    schedule = winner("sparse_schedule", work, H100)
    retired = (
        replace(schedule, config=schedule.config | {"attention": "token_tail"}),
        replace(winner("block_tail", work, H100), template="token_tail", config={"warps": 4}),
    )
    path = tmp_path / "export.json"
    path.write_text(dumps(Results(retired, ())))
    for command in ["import", str(path)], ["show", "--configs"], ["report", str(tmp_path)]:
        assert CliRunner().invoke(app, command).exit_code == 0, command
    assert dumps(Store(db, writable=False).results()) == path.read_text()

    plan = Dispatcher.open(H100).plan(work, METHODS["sparse"], False)
    assert (plan.source, plan.schedule.attention) == ("shipped", "mixed")
