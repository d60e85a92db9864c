"""`attention_bits=8`: q, K and the windows are rounded, and everything else is as exact as in 16
bits.
"""

from functools import cache
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

import nosa_tune
from nosa_tune import InputError
from nosa_tune.kernel_templates.cache.rounding import (
    as_integers,
    integers_and_scales,
    round_heads,
    rounded,
)
from nosa_tune.search.plans.layers import logits_error
from tests.engine.test_generate import FULL, decode, prefilled, without_graphs
from tests.support import oracle, peers
from tests.support.kernels import DEVICE, FAST, MIXED, ON_GPU, check_against_oracle, random_inputs
from tests.support.models import prompt, tiny

# A last bit can round a channel the other way, so two runs agree less closely than they do in 16
# bits.
CLOSE = 0.02 if ON_GPU else 1e-3
ALGORITHMS = {
    "block_tail": FAST,
    "mixed": MIXED,
    "per_token": {"sparse_schedule": {"attention": "per_token"}},
}


@cache
def narrow(method="sparse", offload=False):
    return nosa_tune.load("tiny", method=method, offload=offload, attention_bits=8)


@triton.jit
def _round(heads, out, integers, scales):
    at = tl.program_id(0) * 64 + tl.arange(0, 64)
    head = round_heads(tl.load(heads + at))
    tl.store(out + at, head)
    whole, scale = as_integers(head)
    tl.store(integers + at, whole)
    tl.store(scales + tl.program_id(0) + tl.arange(0, 1), scale)


def by_the_kernel(heads):
    out, integers, scales = (
        torch.empty_like(heads),
        torch.empty_like(heads, dtype=torch.int8),
        heads[:, 0].clone(),
    )
    _round[(len(heads),)](heads, out, integers, scales)
    return out, integers, scales


def test_a_rounded_head_is_exact_in_int8_and_in_16_bits():
    torch.manual_seed(0)
    heads = torch.randn(60, 64, device=DEVICE) * torch.logspace(-3, 3, 60, device=DEVICE)[:, None]
    heads[:8] = 0.5 + torch.arange(-32, 32, device=DEVICE)  # ties
    heads[:8, 0], heads[8] = torch.tensor([63.6, 63.7, 64, 127, -127.2, 127.3, 127.5, -128]), 0
    out, integers, scales = by_the_kernel(heads)
    assert torch.equal(out, oracle.to_8_bits(heads))
    assert ((out - heads).abs() <= heads.abs().amax(1, keepdim=True) / 127).all()
    for same in (
        rounded(heads),
        rounded(out),
        integers * scales[:, None],
        out.half().float(),
        out.bfloat16().float(),
    ):
        assert torch.equal(same, out)
    assert all(map(torch.equal, integers_and_scales(heads), (integers, scales)))


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_key_that_is_not_finite_is_not_hidden_by_its_integers(value):
    heads = torch.ones(1, 64, device=DEVICE).index_fill_(1, torch.tensor(5, device=DEVICE), value)
    assert by_the_kernel(heads)[2].item() == integers_and_scales(heads)[1].item() == torch.inf


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_ragged_and_continued_prefills_are_the_oracles(algorithm):
    # The interpreter takes a token at a time.
    few = algorithm == "per_token" and not ON_GPU
    sequences = [
        random_inputs(length, q_heads=6, seed=length, agreeing=True) for length in (3, 389, 717)
    ]
    check_against_oracle(
        sequences, configs=ALGORITHMS[algorithm], starts=[0, 382, 710 if few else 600], bits=8
    )


@pytest.mark.gpu
@pytest.mark.parametrize("algorithm", ["block_tail", "mixed"])
def test_nothing_is_lost_in_the_sums_at_128k(algorithm):
    sequence, sample = (
        random_inputs(131071, q_heads=32, head_dim=128),
        torch.arange(123000, 131071, 97),
    )
    configs, budget = ALGORITHMS[algorithm], nosa_tune.Budget.PAPER
    check_against_oracle([sequence], budget, configs, starts=[123000], sample=sample, bits=8)


@pytest.mark.usefixtures("references")
@pytest.mark.parametrize("method", ["dense", "adaptive"])
def test_it_costs_a_little_accuracy(method):
    got, want = (
        one(method).prefill([prompt(300)], logits_to_keep=0).logits for one in (narrow, tiny)
    )
    assert (0 if ON_GPU else 2 * CLOSE) < logits_error(got, want) < 0.05


@pytest.mark.usefixtures("references")
@pytest.mark.parametrize("method", ["dense", "sparse", "sparda", "quest:Quest"])
def test_steps_with_and_without_offload_give_the_logits_of_prefill(method, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    prompts, starts, steps = [prompt(1000, seed) for seed in range(2)], [FULL - 3, 760], 20
    if method.startswith("quest"):
        steps = 140  # so that a block that the steps have filled can be picked
    logits, with_offload = (
        decode(narrow(method, one), prompts, starts, steps)[0] for one in (False, True)
    )
    assert torch.equal(logits, with_offload)
    assert (
        logits_error(logits, prefilled(narrow(method, True), prompts, starts, steps).logits) < CLOSE
    )


@pytest.mark.slow
@pytest.mark.usefixtures("references")
@pytest.mark.parametrize(
    ("method", "offload"), [("dense", True), ("sparse", False), ("infinigen", True)]
)
def test_the_kernels_take_the_steps_that_the_references_do(monkeypatch, method, offload):
    prompts, starts = [prompt(900, seed) for seed in range(2)], [FULL - 1, 782]
    got, launched = decode(narrow(method, offload), prompts, starts, 3, launch=True)
    without_graphs(monkeypatch)
    want, computed = decode(
        narrow(method, offload and not ON_GPU), prompts, starts, 3, launch=False
    )
    assert logits_error(got, want) < CLOSE
    if method != "dense":  # the second step completes a window
        ours, theirs = (
            one.attention.storage.held_by(1)["windows"][:, 12, :, 0] for one in (launched, computed)
        )
        assert torch.equal(ours, rounded(ours))
        assert logits_error(ours.float(), theirs.float()) < CLOSE


@pytest.mark.usefixtures("references")
def test_a_cache_is_smaller_and_continues_from_a_file_only_in_8_bits(tmp_path):
    model, ids, size = narrow(), prompt(700), narrow().dtype.itemsize
    assert model.engine.layout.block_bytes == tiny().engine.layout.block_bytes * (1 + size) / (
        2 * size
    )
    model.prefill([ids[:601]]).cache.save(tmp_path / "8")
    tiny().prefill([ids[:9]]).cache.save(tmp_path / "16")
    loaded = narrow(offload=True).load_cache(tmp_path / "8")
    got = narrow(offload=True).prefill([ids[601:]], cache=loaded, logits_to_keep=99).logits
    assert logits_error(got, model.prefill([ids], logits_to_keep=99).logits) < CLOSE
    for other, bits in ((tiny(), 8), (model, 16)):
        with pytest.raises(InputError, match=f"attention_bits={bits}, or --attention-bits {bits}"):
            other.load_cache(tmp_path / str(bits))


@pytest.mark.parametrize("bits", [4, 32, "8", 8.0, True, None])
def test_other_widths_are_refused(bits):
    with pytest.raises(InputError, match="attention_bits must be 8 or 16"):
        nosa_tune.load("tiny", attention_bits=bits)


def test_a_model_and_its_plans_say_so():
    assert (narrow().attention_bits, tiny().attention_bits) == (8, 16)
    assert "in 8-bit attention" in repr(narrow())
    plans = [model.plan(512) for model in (narrow(), tiny())]
    assert [plan.templates["core"].key(plan.workload).get("attention_bits") for plan in plans] == [
        8,
        None,
    ]


@pytest.mark.usefixtures("references")
@pytest.mark.parametrize(
    ("family", "tensor"),
    [("qwen2", "k_proj.bias"), ("qwen2", "q_proj.bias"), ("qwen3", "k_norm.weight")],
)
def test_huge_channels_are_refused_with_their_layer(tmp_path, family, tensor):
    model, _ = peers.seeded(family, tmp_path)
    assert nosa_tune.load(tmp_path, attention_bits=8).attention_bits == 8
    attention = model.model.layers[1].self_attn
    attention.get_parameter(tensor)[[31, 63]] = 600
    # The other side hardly uses those channels, so what tells the tokens apart is what rounding
    # would lose.
    other = {"k_proj.bias": attention.q_proj, "q_proj.bias": attention.k_proj}.get(
        tensor, attention.q_proj
    )
    for parameter in other.parameters():
        parameter[31::32] = 0
    model.save_pretrained(tmp_path)
    with pytest.raises(nosa_tune.CheckpointError, match=r"in layer 1, .* Use attention_bits=16"):
        nosa_tune.load(tmp_path, attention_bits=8)
