"""One layer over anyone's cache: any strides, shuffled physical blocks, and blocks that sequences
share.
"""

import pytest
import torch

from nosa_tune.attention import DENSE, SPARSE
from nosa_tune.attention.backend import Context
from nosa_tune.dispatch.dispatcher import assemble
from nosa_tune.dispatch.kernels import Kernels
from nosa_tune.engine.methods.method import Method
from nosa_tune.kernel_templates.attention.softmax import new_tally
from nosa_tune.kernel_templates.cache.batch import Batch, Piece
from nosa_tune.kernel_templates.cache.compress import Compress
from nosa_tune.kernel_templates.cache.rope_cis import Heads, HeadWeights
from nosa_tune.kernel_templates.cache.view import logit_scale
from nosa_tune.kernel_templates.decode.append import Append
from nosa_tune.kernel_templates.decode.step import Step
from nosa_tune.search.core.checking import TOLERANCES, relative_error
from tests.support import oracle
from tests.support.kernels import (
    DEVICE,
    FAST,
    GPU,
    MIXED,
    ON_GPU,
    SMALL,
    check_against_oracle,
    random_inputs,
    scattered_cache,
    workload,
)

pytestmark = pytest.mark.parametrize("layout", ["ours", "vllm"])
SHARED = 7  # blocks


def with_a_common_start(*lengths, **shape):
    sequences = [random_inputs(length, seed=length, **shape) for length in lengths]
    for sequence in sequences[1:]:
        for ours, theirs in zip(sequence, sequences[0], strict=True):
            ours[: 64 * SHARED] = theirs[: 64 * SHARED]
    return sequences


@pytest.mark.parametrize(
    "configs", [FAST, MIXED, {}, None][: 4 if ON_GPU else 1], ids=lambda one: ""
)
def test_prefill_equals_the_oracle(layout, configs):
    sequences = with_a_common_start(700, 577, **{"q_heads": 32, "head_dim": 128} if ON_GPU else {})
    check_against_oracle(
        sequences, configs=configs, starts=[690, 64 * 8], layout=layout, shared_blocks=SHARED
    )


@pytest.mark.parametrize("backend", [SPARSE, DENSE], ids=lambda one: one.name)
def test_decode_equals_the_oracle_and_changes_no_full_block(layout, backend):
    """The steps cross a block's end, and then end its successor's first window."""
    sequences, steps = with_a_common_start(64 * 10 + 17, 64 * 8 + 1), 19 if ON_GPU else 3
    kv, firsts = scattered_cache(sequences, layout, SHARED)
    starts = [len(sequence[0]) - steps for sequence in sequences]
    held = Batch(
        tuple(Piece(first, 0, start) for first, start in zip(firsts, starts, strict=False)), DEVICE
    )
    k, v, cis = (
        torch.cat([s[part][:n] for s, n in zip(sequences, starts, strict=True)])
        for part in (1, 2, 3)
    )
    kv.write(held.slots, k, v, cis)
    Compress().reference(kv, held)
    shared = kv.block_table[:SHARED]
    before = [part[shared] for part in (kv.k, kv.v, kv.bias, kv.windows, kv.importance)]

    plan = assemble(workload(phase="decode", queries=1, batch=2), GPU, Method(backend), False)
    context = Context(kernels := Kernels(plan, launch=True), kv, logit_scale(64), new_tally(DEVICE))
    for nth in range(steps):
        step = Step.at(positions := [start + nth for start in starts], firsts[:-1], 12, DEVICE)
        q, k, v = (
            torch.stack([s[part][at] for s, at in zip(sequences, positions, strict=True)])
            for part in range(3)
        )
        kernels[Append](Heads(q[:, :0], k, v, q[:, :0], v), None, HeadWeights(), kv, step)
        backend.step(context, q, step, out := torch.empty_like(q))
        for sequence, at, got in zip(sequences, positions, out, strict=True):
            sequence[3][at] = 0  # there are no weights for a cis
            row, (_, keys, values, bias) = (
                torch.tensor([at], device=DEVICE),
                (x[: at + 1].float() for x in sequence),
            )
            query = sequence[0][row].float()
            picked = oracle.select(oracle.query_scores(query, keys, row), bias, row, SMALL)
            picked, bias = (picked, bias) if backend.selects else (picked | True, 0 * bias)
            expected = oracle.attend(query, keys, values, bias, picked, row)[0]
            assert relative_error(got, expected) < TOLERANCES[got.dtype].of_template
    assert all(
        map(
            torch.equal,
            before,
            [part[shared] for part in (kv.k, kv.v, kv.bias, kv.windows, kv.importance)],
        )
    )
