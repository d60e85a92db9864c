"""A selection rule from outside the package, in every call and command that takes a method."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import pytest
import torch
from typer.testing import CliRunner

import nosa_tune
from nosa_tune.attention.backend import Context
from nosa_tune.cli.main import app
from nosa_tune.dispatch.dispatcher import assemble
from nosa_tune.dispatch.kernels import Kernels
from nosa_tune.engine.methods import parse_method
from nosa_tune.kernel_templates.attention.softmax import new_tally
from nosa_tune.kernel_templates.cache.batch import Batch, Piece
from nosa_tune.kernel_templates.cache.view import logit_scale
from nosa_tune.kernel_templates.decode.step import Step
from nosa_tune.search.core.checking import TOLERANCES, relative_error
from tests.support import oracle
from tests.support.kernels import DEVICE, GPU, ON_GPU, random_inputs, scattered_cache, workload
from tests.support.models import prompt

QUEST, BUDGET = "quest:Quest", "6,4,1,1"


@pytest.fixture(autouse=True)
def _examples(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")


def quest_picks(q, k, positions, budget):
    """[kv_heads, tokens, blocks], straight from the definition."""
    blocks = torch.nn.functional.pad(k, (0, 0, 0, 0, 0, -len(k) % 64)).unflatten(0, (-1, 64))
    ends = torch.stack([blocks.amin(1), blocks.amax(1)])
    products = torch.einsum("tghd,ebgd->egtbhd", q.unflatten(1, (k.shape[1], -1)), ends)
    return oracle.select(products.amax(0).sum((3, 4)), k[..., 0] * 0, positions, budget)


def test_quest_picks_what_plain_pytorch_does_in_prefill_and_decode():
    backend, budget, sequence = (
        parse_method(QUEST).backend,
        nosa_tune.Budget.parse(BUDGET),
        random_inputs(900),
    )
    (q, k, v, _), (kv, _) = sequence, scattered_cache([sequence])
    kv = replace(kv, summaries=k.new_full((len(kv.k), 2, 2, 64), torch.nan))

    def context(**changes):
        plan = assemble(workload(budget=budget, **changes), GPU, backend, False)
        return Context(Kernels(plan, launch=ON_GPU), kv, logit_scale(64), new_tally(DEVICE))

    whole, positions = Batch((Piece(0, 0, 900),), DEVICE), torch.arange(900, device=DEVICE)
    kv.write(whole.slots, k, v, None)
    backend.summarise(context(), whole)
    picks = quest_picks(q.float(), k.float(), positions, budget)
    expected = oracle.attend(q.float(), k.float(), v.float(), 0 * sequence[3], picks, positions)
    out = backend.prefill(context(), q, whole, torch.empty_like(q))
    assert relative_error(out, expected) < TOLERANCES[q.dtype].of_template

    step, stepping = Step.at([899, 500], [0, 0], 15, DEVICE), context(phase="decode")
    listed = backend.select(stepping, backend.scorer.step(stepping, q[[899, 500]], step), step)
    wanted = [
        [head.nonzero().flatten().tolist()[:-1] for head in picks[:, at]] for at in (899, 500)
    ]
    assert listed.blocks.tolist() == wanted


@pytest.mark.usefixtures("references")
@pytest.mark.parametrize("offload", [False, True])
def test_a_rules_steps_equal_its_prefill_and_its_cache_can_be_saved(offload, tmp_path):
    model = nosa_tune.load("tiny", method=QUEST, budget="4,2,1,1", offload=offload, device="cpu")
    prompt = torch.randint(100, [380], generator=torch.Generator().manual_seed(0)).tolist()
    model.prefill([prompt]).cache.save(tmp_path / "cache")
    tokens = list(
        model.stream(
            cache=model.load_cache(tmp_path / "cache"), max_new_tokens=140, temperature=1, seed=0
        )
    )
    [scored] = model.score([prompt], [[token.id for token in tokens]])
    assert scored.tolist() == pytest.approx([token.logprob for token in tokens], abs=1e-3)
    sparse = nosa_tune.load("tiny", budget="4,2,1,1", device="cpu")
    assert sparse.score([prompt], [[token.id for token in tokens]])[0].tolist() != pytest.approx(
        scored.tolist(), abs=1e-3
    )


@dataclass(frozen=True)
class MeanConfig(nosa_tune.Config):
    order: Literal["sum first", "sum last"] = "sum last"


class MeanScores(nosa_tune.Template):
    name, config, depends_on = "mean_scores", MeanConfig, ("head_dim", "group")

    def launch(self, config, q, summaries):
        return self.reference(
            q.float().sum(2, keepdim=True) if config.order == "sum first" else q, summaries
        )

    def reference(self, q, summaries):
        return torch.einsum("ntgd,nbd->ntb", q.float(), summaries.float())

    def example(self, workload, device):
        return torch.randn(2, 8, workload.group, 64, device=device), torch.randn(
            2, 9, 64, device=device
        )

    def cost(self, workload):
        return nosa_tune.Cost(1, 1)


class Mean(nosa_tune.Rule):
    score = MeanScores

    def summarise(self, keys):
        return keys.float().mean(1)


class Transposed(Mean):
    def score(self, q, summaries):
        return MeanScores().reference(q, summaries).mT


@pytest.mark.slow
def test_a_rule_and_its_template_are_searched_listed_and_benchmarked(tmp_path):
    def run(*arguments):
        result = CliRunner().invoke(app, list(map(str, arguments)))
        assert result.exit_code == 0, result.output
        return result.stdout

    name = f"{__name__}:Mean"
    flags = (
        "--model",
        "tiny",
        "--method",
        name,
        "--budget",
        "2,1,1,0" if ON_GPU else "3,2,1,0",
        "--seqlen",
        256,
    )
    nosa_tune.tune("tiny", methods=[name], budget=flags[5], seqlens=[256], trials=1, batch=1)
    assert [plan["method"] for plan in json.loads(run("show", "--json"))["plans"]] == [name]
    assert nosa_tune.load("tiny", method=name, budget=flags[5], strict=True).plan(256).exact
    run("bench", *flags, "--batch", 1, "--out", tmp_path)
    assert name in run("bench", *flags, "--batch", 1, "--seqlen", 64, "--out", tmp_path)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("nowhere:Rule", "cannot load the rule"),
        ("os:sep", "not a nosa_tune.Rule"),
        ("nosa_tune:Rule", "fails on a small example: NotImplemented"),
        (f"{__name__}:Transposed", r"not \[3, 5, 7\]"),
    ],
)
def test_a_bad_rule_is_refused_before_any_work(name, cause):
    with pytest.raises(nosa_tune.InputError, match=cause):
        nosa_tune.load("tiny", method=name)


class Sketch(nosa_tune.Rule):
    """Its tensors lie in the class, where the tests can change them."""

    basis = torch.randn(64, 16, generator=torch.Generator().manual_seed(0))
    gains = torch.ones(16)
    dtype = torch.float32
    ruled_out = -1e30

    def summarise(self, keys):
        return (20 * keys.float().mean(1) @ self.basis.to(keys.device)).clamp(0, 100).to(self.dtype)

    def score(self, q, summaries):
        scores = (
            q.float().sum(2) @ self.basis.to(q.device) * self.gains.to(q.device)
        ) @ summaries.float().mT
        return scores.masked_fill(scores < 0, self.ruled_out)


def sketching():
    return nosa_tune.load("tiny", method=f"{__name__}:Sketch", budget=BUDGET, device="cpu")


@pytest.mark.parametrize("name", ["basis", "gains"])
def test_a_cache_from_a_rule_with_other_tensors_is_read_again(
    references, monkeypatch, tmp_path, name
):
    ids = prompt(900)
    sketching().prefill([ids[:890]]).cache.save(tmp_path / "saved")
    before = sketching().prefill([ids]).logits
    assert sketching().load_cache(tmp_path / "saved")._contents.storage.lengths == [890]
    monkeypatch.setattr(Sketch, name, -getattr(Sketch, name))
    model = sketching()
    want = model.prefill([ids]).logits
    got = model.prefill([ids[890:]], cache=model.load_cache(tmp_path / "saved")).logits
    assert relative_error(got, want) < 1e-5 < relative_error(before, want)


def test_minus_infinity_picks_what_a_very_low_score_does(references, monkeypatch):
    want = sketching().prefill([prompt(600)], logits_to_keep=0).logits
    monkeypatch.setattr(Sketch, "ruled_out", -torch.inf)
    assert torch.equal(sketching().prefill([prompt(600)], logits_to_keep=0).logits, want)


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.int8, torch.int16, torch.int32, torch.float64], ids=str
)
def test_summaries_of_any_type_are_saved(references, monkeypatch, tmp_path, dtype):
    monkeypatch.setattr(Sketch, "dtype", dtype)
    model = sketching()
    cache = model.prefill([prompt(600)]).cache
    cache.save(tmp_path / "saved")
    got, want = (
        model.prefill([[1, 2]], cache=one).logits
        for one in (model.load_cache(tmp_path / "saved"), cache)
    )
    assert torch.equal(got, want)
