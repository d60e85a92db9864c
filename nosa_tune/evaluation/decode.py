"""Timing decode: whole steps with their sampling, after a real prefill."""

from dataclasses import dataclass

from torch import Tensor

from nosa_tune.api.cache import Cache
from nosa_tune.api.options import BATCH, LENGTHS, Row
from nosa_tune.dispatch.kernels import Kernels
from nosa_tune.engine.decoder import Decoder, step_blocks
from nosa_tune.engine.pool_size import default_pool_blocks
from nosa_tune.engine.sampling import Sampling, draw_tokens
from nosa_tune.evaluation.prefill import Bench, Throughput, timed
from nosa_tune.evaluation.published import DECODE_TOKENS_PER_SECOND
from nosa_tune.kernel_templates.cache.view import blocks_for
from nosa_tune.kernel_templates.selection.budget import Budget
from nosa_tune.utils.gpu import computing_on

WARM_STEPS = 8  # these fill the pool
TIMED_STEPS = 64


@dataclass(frozen=True, kw_only=True)
class DecodeCell(Throughput):
    pool_blocks: int
    blocks_fetched: float  # per step, layer, sequence and KV head

    @property
    def key(self) -> tuple[object, ...]:
        return *self.table, self.seqlen, self.budget, self.method, self.offload, self.pool_blocks


def decode_cell(
    bench: Bench, row: Row, budget: Budget, batch: int, seqlen: int, pool_blocks: int | None
) -> DecodeCell:
    model = bench.model(row, budget)
    steps = WARM_STEPS + TIMED_STEPS
    shape = model.engine.shape
    device = model.device
    plan = model.plan(seqlen, batch=batch, phase="decode")
    storage, _ = bench.storage(model, batch, seqlen + steps)
    cache = Cache(storage, model.engine)
    logits = model.prefill(bench.prompts(batch, seqlen), cache=cache).logits[:, 0]
    # Greedy choices from random weights can settle on one token, whose blocks would never miss.
    sampling = Sampling(device, temperature=1.0, seed=0)
    blocks = step_blocks(seqlen, steps)
    pool_blocks = pool_blocks or default_pool_blocks(model.engine, storage, blocks)
    with computing_on(device):
        decoder = Decoder(model.engine, Kernels.on(plan, device), storage, blocks, pool_blocks)

    def take(count: int, logits: Tensor) -> None:
        list(draw_tokens(logits, lambda: decoder, sampling, [count + 1] * batch))

    take(WARM_STEPS, logits)
    before = decoder.pages_fetched()
    seconds = timed(lambda: take(TIMED_STEPS, decoder.logits), device)

    if model.offload and not decoder.pools:  # it reads the whole cache at each step
        fetched = float(blocks_for(seqlen))
    else:
        head_steps = TIMED_STEPS * shape.layers * batch * shape.kv_heads
        fetched = (decoder.pages_fetched() - before) / head_steps
    as_published = bench.is_as_published(row, budget) and (batch, seqlen) == (BATCH, LENGTHS[-1])
    return DecodeCell(
        **bench.describe(model, plan, batch, seqlen),
        pool_blocks=decoder.pools[0].slots if decoder.pools else 0,
        tokens_per_second=round(batch * TIMED_STEPS / seconds, 1),
        blocks_fetched=round(fetched, 2),
        published=DECODE_TOKENS_PER_SECOND.get(row) if as_published else None,
    )
