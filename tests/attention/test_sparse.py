"""Compression, scoring, selection and attention together, against the oracle, on the inputs that
tend to break them.
"""

from functools import partial

import pytest
import torch

from nosa_tune import Budget
from nosa_tune.kernel_templates.attention.softmax import new_tally
from tests.support.kernels import (
    DEVICE,
    FAST,
    MIXED,
    ON_GPU,
    SMALL,
    check_against_oracle,
    random_inputs,
)

FULL = 64 * SMALL.total


@pytest.fixture(params=["tail", pytest.param("mixed", marks=pytest.mark.gpu)])
def either_way(request, monkeypatch):
    """The test also runs through mixed attention, on inputs of which half agree.

    The interpreter is too slow.
    """
    if request.param == "mixed":
        monkeypatch.setitem(
            globals(), "check_against_oracle", partial(check_against_oracle, configs=MIXED)
        )
        monkeypatch.setitem(globals(), "random_inputs", partial(random_inputs, agreeing=True))


both = pytest.mark.usefixtures("either_way")


@pytest.mark.slow
@both
def test_lengths_around_every_boundary_in_one_ragged_batch():
    lengths = [1, 15, 31, 32, 63, 64, 65, FULL - 1, FULL, FULL + 1, 495, 507]
    check_against_oracle([random_inputs(length, seed=length) for length in lengths])


@pytest.mark.slow
@pytest.mark.parametrize("forecast", [False, True], ids=["query", "forecast"])
@both
def test_query_offsets(forecast):
    sequences = [random_inputs(length, seed=length) for length in (1300, 700, 5000, 100)]
    check_against_oracle(sequences, starts=[1201, 640, 4999, 37], forecast=forecast)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("q_heads", "kv_heads", "head_dim"), [(2, 2, 64), (9, 3, 64), (8, 1, 128), (32, 2, 128)]
)
@both
def test_head_shapes(q_heads, kv_heads, head_dim):
    check_against_oracle([random_inputs(900, q_heads, kv_heads, head_dim)], starts=[830])


@both
def test_float16():
    check_against_oracle([random_inputs(900, dtype=torch.float16)], starts=[880])


@pytest.mark.slow
def test_the_per_token_kernel():
    configs = FAST | {"sparse_schedule": {"attention": "per_token"}}
    check_against_oracle(
        [random_inputs(FULL + 3), random_inputs(900)], configs=configs, starts=[FULL - 3, 894]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "budget", ["2,1,1,0", "5,4,1,0", "7,1,2,2", "9,6,1,2", "12,4,3,1", "10000000,500,16,1"]
)
@both
def test_budgets(budget):
    check_against_oracle([random_inputs(1100)], Budget.parse(budget), starts=[1000])


@pytest.mark.slow
@pytest.mark.parametrize("cis", ["zero", "near 100", "near -100", "either"])
@both
def test_extreme_cis(cis):
    q, k, v, ordinary = random_inputs(900)
    values = {"zero": ordinary * 0, "near 100": ordinary + 100, "near -100": ordinary - 100}
    check_against_oracle(
        [(q, k, v, values.get(cis, ordinary + 100 * ordinary.sign()))], starts=[800]
    )


@both
def test_logits_that_overflow_an_unshifted_softmax():
    q, k, v, cis = random_inputs(2500)
    k[:, :, 0] = 8.0
    q[::2, :, 0], q[1::2, :, 0] = 128.0, -128.0
    check_against_oracle([(q, k, v, cis)], starts=[2450])


@pytest.mark.parametrize("forecast", [False, True], ids=["query", "forecast"])
@both
def test_one_repeated_token_ties_every_score(forecast):
    q, k, v, cis = random_inputs(900)
    # So that means are exact.
    q, k, cis = ((x[:1] * 4).round().expand_as(x).contiguous() / 4 for x in (q, k, cis))
    check_against_oracle([(q, k, v, cis)], starts=[800], forecast=forecast)


@both
def test_a_sequence_does_not_depend_on_its_neighbours():
    ours, other = random_inputs(520), random_inputs(450, seed=1)
    alone = check_against_oracle([ours], starts=[400])
    assert torch.equal(check_against_oracle([other, ours, other], starts=[400] * 3)[50:170], alone)


@pytest.mark.slow
@pytest.mark.parametrize("length", [32768, pytest.param(32769 + 8192, marks=pytest.mark.gpu)])
@both
def test_a_few_queries_against_a_long_cache(length):
    check_against_oracle(
        [random_inputs(length, 2, 1)], Budget.RELEASE, starts=[length - (200 if ON_GPU else 2)]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "kernel",
    [{"threshold": 300}, {"threshold": 300, "shifted": False}, MIXED["mixed"]][: 2 + ON_GPU],
    ids=str,
)
def test_tiles_that_agree_take_the_union_and_the_others_the_tail(kernel):
    sequences, tally = (
        [random_inputs(length, agreeing=True) for length in (2624, 2505)],
        new_tally(DEVICE),
    )
    run = partial(
        check_against_oracle, sequences, configs=MIXED | {"mixed": kernel}, starts=[2496, 2490]
    )
    out = run(tally=tally)
    # For each KV head: two tiles and then a short one that agree, and as many that do not.
    assert tally.tolist() == [0, 0, 6, 6]
    assert not ON_GPU or torch.equal(run(), out)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "budget", [Budget.PAPER, Budget(total=96, select=63, local=32, init=1)], ids=str
)
def test_sampled_rows_at_128k_that_mix_both_ways(budget):
    sample, tally = (
        torch.randint(131072, (128,), generator=torch.Generator().manual_seed(0)),
        new_tally(DEVICE),
    )
    check_against_oracle(
        [random_inputs(131072, 32, 2, 128, agreeing=True)],
        budget,
        MIXED,
        sample=sample,
        tally=tally,
    )
    assert tally[2:].min() > 0.3 * tally[2:].sum()


@pytest.mark.gpu
@pytest.mark.parametrize("forecast", [False, True], ids=["query", "forecast"])
@pytest.mark.parametrize("budget", [Budget.PAPER, Budget.RELEASE], ids=["paper", "release"])
def test_sampled_rows_at_128k_under_the_dispatched_plan(budget, forecast):
    edges = [0, 63, 64 * budget.total - 1, 64 * budget.total, 8191, 8192, 32767, 32768, 131071]
    sample = torch.cat(
        [
            torch.tensor(edges),
            torch.randint(131072, (119,), generator=torch.Generator().manual_seed(0)),
        ]
    )
    check_against_oracle(
        [random_inputs(131072, 32, 2, 128)], budget, configs=None, forecast=forecast, sample=sample
    )


@pytest.mark.gpu
def test_tensors_past_two_to_the_31_elements():
    length = 2**19 + 4100
    sample = torch.tensor([100, 2**18 + 1, 2**19 - 1, 2**19, length - 1])
    check_against_oracle(
        [random_inputs(length, 32, 2, 128)], Budget.PAPER, configs=None, sample=sample
    )
