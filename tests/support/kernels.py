"""Running the attention pipeline under chosen configs, and judging it against the oracle."""

import itertools
from dataclasses import replace
from unittest import mock

import torch

from nosa_tune import Budget
from nosa_tune.attention.backend import Context
from nosa_tune.dispatch.dispatcher import Dispatcher, assemble
from nosa_tune.dispatch.kernels import Kernels
from nosa_tune.dispatch.plan import Choice
from nosa_tune.engine.methods import METHODS
from nosa_tune.kernel_templates.attention.reference import block_mask, core_mask
from nosa_tune.kernel_templates.attention.softmax import new_tally
from nosa_tune.kernel_templates.cache.batch import Batch, Piece
from nosa_tune.kernel_templates.cache.view import (
    KVView,
    blocks_for,
    keys_and_values,
    logit_scale,
    page_shape,
)
from nosa_tune.kernel_templates.selection.picks import Selection, every_block
from nosa_tune.kernel_templates.workload import Workload
from nosa_tune.search.core.checking import TOLERANCES, relative_error
from nosa_tune.utils.gpu import Gpu
from tests.support import oracle

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
DTYPE = torch.bfloat16 if ON_GPU else torch.float32
GPU = Gpu.of(DEVICE)
SMALL = Budget(total=6, select=3, local=1, init=1)

# The fastest family on each device. Large tiles mean few programs, which is what the interpreter's
# time goes with.
FAST = {
    "sparse_schedule": {"attention": "block_tail"},
    "sparda_schedule": {"attention": "block_tail"},
}
if not ON_GPU:
    FAST |= {name: {"tokens": 16} for name in ("rms_norm", "rope_cis")}
    FAST |= {
        name: {"rows": 256, "warps": 8, "shifted": False, "q_in_registers": False}
        for name in ("core", "dense")
    }
    FAST |= {
        "selection": {"tokens": 64, "columns": 32},
        "block_tail": {"rows": 128, "job_size": 256},
    }
    FAST |= {"query_scores": {"rows": 256}, "gate_up": {"product": "triton"}}
elif GPU.arch == 90:
    FAST |= {"block_tail": {"kernel": "gluon", "stages": 1}, "query_scores": {"kernel": "gluon"}}
    FAST |= {
        name: {"kernel": "gluon", "rows": 128, "warps": 8, "shifted": False, "stages": 5}
        for name in ("core", "dense")
    }

MIXED = FAST | {name: {"attention": "mixed"} for name in ("sparse_schedule", "sparda_schedule")}
MIXED["mixed"] = {"threshold": 300} | (
    {"kernel": "gluon", "shifted": False, "stages": 5} if GPU.arch == 90 else {}
)


def workload(**changes):
    shape = {"hidden": 96, "mlp": 160, "q_heads": 8, "kv_heads": 2, "head_dim": 64}
    return replace(
        Workload(**shape, dtype=DTYPE, budget=SMALL, batch=1, queries=96, keys=1001), **changes
    )


def valid_configs(template, work, gpu=GPU):
    every = itertools.starmap(template.config, itertools.product(*template.config.space().values()))
    return [config for config in every if config.flaw(work, gpu) is None]


def chooser(work, configs):
    """Each tunable's default with the given changes, unless those are invalid for the workload."""

    def choose(tunable):
        config = tunable.config(**configs.get(tunable.name, {}))
        return Choice(config if config.flaw(work, GPU) is None else tunable.config())

    return choose


def random_inputs(length, q_heads=8, kv_heads=2, head_dim=64, dtype=DTYPE, seed=0, agreeing=False):
    """q, k, v and cis.

    Keys share a component with their neighbours, so that windows differ from one another.
    """
    generator = torch.Generator(DEVICE).manual_seed(seed)

    def randn(*shape):
        return torch.randn(shape, generator=generator, device=DEVICE, dtype=dtype)

    topics = randn(-(-length // 16), kv_heads, head_dim).repeat_interleave(16, 0)[:length]
    q, k, v = (randn(length, heads, head_dim) for heads in (q_heads, kv_heads, kv_heads))
    if agreeing:  # in every other stretch of 64 tokens, whose queries then differ little
        steady = torch.arange(length, device=DEVICE) // 64 % 2 == 0
        q[steady] = q[0] + 0.1 * q[steady]
    return q, (k + topics) * 0.7, v, randn(length, kv_heads).float()


def scattered_cache(sequences, layout="ours", shared_blocks=0, bits=16):
    """A view full of NaN with shuffled physical blocks, and each sequence's first entry.

    They all share their first blocks.
    """
    _, k, _, _ = sequences[0]
    firsts = [
        sum(blocks_for(len(s[0])) for s in sequences[:index]) for index in range(len(sequences) + 1)
    ]
    physical_blocks, (heads, dim) = firsts[-1] + 3, k.shape[1:]
    table = (
        torch.randperm(physical_blocks, generator=torch.Generator().manual_seed(0))[: firsts[-1]]
        .int()
        .to(DEVICE)
    )
    for first in firsts[1:-1]:
        table[first : first + shared_blocks] = table[:shared_blocks]
    if layout == "ours":
        parts = keys_and_values(
            k.new_empty(physical_blocks, heads, *page_shape(dim, k.dtype, bits))
        )
    else:
        parts = k.new_empty(physical_blocks, 64, heads, 2 * dim).transpose(1, 2).chunk(2, 3)
    kv = KVView.around(*parts, table)
    for tensor in (kv.k if bits == 16 else kv.key_scales, kv.v, kv.bias, kv.windows, kv.importance):
        tensor.fill_(torch.nan)
    return kv, firsts


def check_against_oracle(
    sequences,
    budget=SMALL,
    configs=FAST,
    starts=None,
    forecast=False,
    sample=None,
    tally=None,
    layout="ours",
    shared_blocks=0,
    bits=16,
):
    """Packs the sequences' queries from `starts` on into one call, and checks picks and output
    apart.

    With `configs` None, the dispatcher chooses. `sample` lists the positions to check, if not all.
    """
    tally = new_tally(DEVICE) if tally is None else tally
    if bits == 8:
        sequences = [(oracle.to_8_bits(q), oracle.to_8_bits(k), *rest) for q, k, *rest in sequences]
    starts = starts or [0] * len(sequences)
    q, k, _, _ = sequences[0]
    (q_heads, head_dim), kv_heads, longest = (
        q.shape[1:],
        k.shape[1],
        max(len(s[0]) for s in sequences),
    )
    shape = {
        "q_heads": q_heads,
        "kv_heads": kv_heads,
        "head_dim": head_dim,
        "dtype": q.dtype,
        "budget": budget,
    }
    work = workload(**shape, hidden=4096, mlp=16384, queries=longest, keys=longest)
    work = replace(work, attention_bits=bits, coarse=bits == 8)
    method = METHODS["sparda" if forecast else "sparse"]
    if configs is None:
        plan = Dispatcher.open(GPU).plan(work, method, False)
    else:
        plan = assemble(work, GPU, method, False, chooser(work, configs))
    kernels = Kernels(plan, launch=True)

    kv, firsts = scattered_cache(sequences, layout, shared_blocks, bits)
    whole = Batch(
        tuple(Piece(first, 0, len(s[0])) for first, s in zip(firsts, sequences, strict=False)),
        DEVICE,
    )
    context = Context(kernels, kv, logit_scale(head_dim), tally)
    kv.write(whole.slots, *(torch.cat([s[part] for s in sequences]) for part in (1, 2, 3)))
    method.backend.summarise(context, whole)

    batch = Batch(
        tuple(p._replace(start=start) for p, start in zip(whole.pieces, starts, strict=True)),
        DEVICE,
    )
    packed = torch.cat([s[0][start:] for s, start in zip(sequences, starts, strict=True)])
    masks, select = [], kernels[Selection]

    def recorded(picks, span, budget):
        mask = core_mask(picks, span, budget) | block_mask(picks.tail, span)
        masks.append(torch.nn.functional.pad(mask, (0, batch.blocks - span.blocks)))
        return picks

    def selecting(scores, importance, span, budget):
        return recorded(select(scores, importance, span, budget), span, budget)

    def taking_all(span, heads, budget):
        return recorded(every_block(span, heads, budget), span, budget)

    kernels.functions["selection"] = selecting
    guesses = packed[:, :kv_heads].contiguous() if forecast else None
    with mock.patch("nosa_tune.attention.sparse.every_block", taking_all):
        out = method.backend.prefill(context, packed, batch, torch.empty_like(packed), guesses)
    masks = torch.cat(masks)

    assert out.isfinite().all()
    for (rows, piece), sequence in zip(batch, sequences, strict=True):
        positions = (
            torch.arange(piece.start, piece.stop, device=DEVICE)
            if sample is None
            else sample.to(DEVICE)
        )
        for part in positions.split(128):
            at = rows.start + part - piece.start
            check_rows(sequence, budget, forecast, part, masks[at].transpose(0, 1), out[at], bits)
    return out


def check_rows(sequence, budget, forecast, positions, picked, out, bits):
    q, k, v, cis = sequence[0][positions].float(), *(x.float() for x in sequence[1:])
    picked = picked[..., : blocks_for(len(k))]
    picked = picked & (torch.arange(picked.shape[2], device=DEVICE) <= positions[:, None] // 64)
    if forecast:
        scores = oracle.forecast_scores(q[:, : k.shape[1]], k, positions)
    else:
        scores = oracle.query_scores(q, k, positions, bits == 8, bits)
    wanted = oracle.select(scores, cis, positions, budget)
    assert torch.equal(picked.sum(2), wanted.sum(2))
    for head, row in (picked != wanted).any(2).nonzero().tolist():
        _check_near_tie(
            scores[head, row],
            cis[:, head, None],
            positions[row, None],
            budget,
            forecast,
            picked[head, row],
        )
    assert (
        relative_error(out, oracle.attend(q, k, v, cis, picked, positions))
        < TOLERANCES[out.dtype].of_template
    )


def _check_near_tie(scores, cis, position, budget, forecast, picked):
    """The picks must be the oracle's for scores that differ by 1% of the cut-off or, for SparDA, of
    the peak.
    """
    candidates = scores[budget.init : position.item() // 64 - budget.local]
    cut_off = candidates.topk(budget.tail).values[-1]
    slack = 0.01 * (candidates.abs().max() if forecast else cut_off)
    near = ((scores - cut_off).abs() <= slack).nonzero().flatten().tolist()
    near = [
        block
        for block in near
        if picked[block] and budget.init <= block < budget.init + len(candidates)
    ]
    sure = candidates > cut_off + slack
    for chosen in itertools.islice(
        itertools.combinations(near, budget.tail - int(sure.sum())), 2000
    ):
        nudged = torch.where(scores > cut_off + slack, 1.0, 0.0)
        nudged[list(chosen)] = 1.0
        if torch.equal(oracle.select(nudged[None, None], cis, position, budget)[0, 0], picked):
            return
    raise AssertionError(
        f"the picks at position {position.item()} differ from the oracle's by more than a near tie"
    )
