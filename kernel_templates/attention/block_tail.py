"""The tail, block by block: each page meets all the tokens that picked it.

Token by token, every pick loads 32 KiB of keys and values for 16 rows of work. Turned round, it
loads 4 KiB of queries and writes 4 KiB of partial output, in tiles tall enough for wgmma. Keys in 8
bits are widened, once for each job, since narrower products would not shorten those writes.
"""

from dataclasses import dataclass
from typing import Literal

import triton
import triton.language as tl
from torch import Tensor

from nosa_tune.kernel_templates.attention.reference import Partials, attend, block_mask
from nosa_tune.kernel_templates.attention.softmax import load_page
from nosa_tune.kernel_templates.attention.sparse import SparseAttention, attention_cost
from nosa_tune.kernel_templates.attention.tail_jobs import load_job, make_jobs
from nosa_tune.kernel_templates.cache.address import BLOCK, Strided, locate, strided, strided_if_any
from nosa_tune.kernel_templates.cache.batch import Batch
from nosa_tune.kernel_templates.cache.view import BLOCK_TOKENS, KVView
from nosa_tune.kernel_templates.selection.budget import Budget
from nosa_tune.kernel_templates.selection.picks import Picks
from nosa_tune.kernel_templates.template import Config, Cost
from nosa_tune.kernel_templates.tiles import Tile, gluon_flaw
from nosa_tune.kernel_templates.workload import Workload
from nosa_tune.utils.gpu import Gpu


@dataclass(frozen=True)
class BlockTailConfig(Config):
    kernel: Literal["triton", "gluon"] = "triton"
    rows: Literal[64, 128] = 64
    segment: Literal[1024, 2048, 4096, 8192] = 2048  # tokens whose queries share L2
    # Picks per program, so that a popular page is shared out.
    job_size: Literal[32, 64, 128, 256] = 64
    stages: Literal[1, 2, 3, 4] = 3

    def flaw(self, workload: Workload, gpu: Gpu) -> str | None:
        if self.kernel == "gluon" and (self.rows != 64 or workload.group > 64):
            return "the Gluon kernel has 64 rows"
        rows = 2 * BLOCK_TOKENS + self.stages * self.rows
        if rows * workload.head_dim * workload.dtype.itemsize > gpu.shared_memory:
            return "the tiles do not fit shared memory"
        return gluon_flaw(gpu) if self.kernel == "gluon" else None


@triton.jit(do_not_specialize=["part_rows"])
def _block_tail(
    q: tl.tensor,
    k: tl.tensor_descriptor,
    v: tl.tensor_descriptor,
    bias: Strided,
    key_scales: Strided,
    jobs: tl.tensor,
    filed: tl.tensor,
    part_out: tl.tensor,
    part_lse: tl.tensor,
    scale: float,
    part_rows: tl.int64,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    """One program: one job's page against its picks, TOKENS at a time."""
    page, first, end = load_job(jobs, tl.program_id(0))
    if first == end:
        return
    physical_block = page // KV_HEADS
    head = page % KV_HEADS
    keys = load_page(k, physical_block, head)
    values = load_page(v, physical_block, head)
    if key_scales is not None:
        page_scales = tl.load(locate(key_scales, physical_block, head, tl.arange(0, BLOCK)))
        keys = (keys * page_scales[:, None]).to(values.dtype)
    key_bias = tl.load(locate(bias, physical_block, head, tl.arange(0, BLOCK)))[None, :]

    lane = tl.arange(0, TOKENS * HEADS)
    channel = tl.arange(0, DIM)[None, :]
    query_head = head * GROUP + tl.minimum(lane % HEADS, GROUP - 1)
    for index in range(first, end, TOKENS):
        is_real = (index + lane // HEADS < end) & (lane % HEADS < GROUP)
        pick = tl.load(filed + tl.minimum(index + lane // HEADS, end - 1))
        rows = (pick >> 16) * KV_HEADS * GROUP + query_head
        queries = tl.load(q + rows[:, None] * DIM + channel)
        logits = tl.dot(queries, keys.T) * scale + key_bias
        row_max = tl.max(logits, 1)
        weights = tl.exp2(logits - row_max[:, None])
        row_sum = tl.sum(weights, 1)
        out = tl.dot(weights.to(values.dtype), values) * (1.0 / row_sum)[:, None]
        offsets = (pick & 0xFFFF) * part_rows + rows
        # A streaming store leaves q in L2.
        tl.store(
            part_out + offsets[:, None] * DIM + channel, out, is_real[:, None], cache_modifier=".cs"
        )
        tl.store(part_lse + offsets, row_max + tl.log2(row_sum), is_real)


def attend_by_block(
    config: BlockTailConfig, q: Tensor, kv: KVView, batch: Batch, tail: Tensor, scale: float
) -> Partials:
    jobs, filed = make_jobs(tail, kv, batch, config.segment, config.job_size)
    group = q.shape[1] // kv.heads
    tile = Tile.of(config.rows, group)
    partials = Partials.empty(tail.shape[2], q)
    shared_arguments = {
        "q": q,
        "bias": strided(kv.bias),
        "key_scales": strided_if_any(kv.key_scales),
        "jobs": jobs,
        "filed": filed,
        "part_out": partials.out,
        "part_lse": partials.lse,
        "scale": scale,
        "part_rows": q.shape[0] * q.shape[1],
        "KV_HEADS": kv.heads,
        "GROUP": group,
        "DIM": kv.head_dim,
        "TOKENS": tile.tokens,
        "HEADS": tile.heads,
    }
    if config.kernel == "gluon":
        from nosa_tune.kernel_templates.attention.hopper_tail import hopper_tail
        from nosa_tune.kernel_templates.hopper import page_tiles

        k, v = page_tiles(kv)
        hopper_tail[(len(jobs),)](
            k=k if kv.key_scales is None else strided(kv.k),
            v=v,
            **shared_arguments,
            STAGES=config.stages,
            maxnreg=128,  # four programs to a multiprocessor
            enable_fp_fusion=True,
        )
    else:
        k, v = kv.page_tiles()
        _block_tail[(len(jobs),)](
            k=k, v=v, **shared_arguments, num_stages=config.stages, enable_fp_fusion=True
        )
    return partials


class BlockTail(SparseAttention):
    """Returns one partial result for each pick, which `Core` merges. It takes up to 32K tokens."""

    name = "block_tail"
    config = BlockTailConfig

    def launch(
        self,
        config: BlockTailConfig,
        q: Tensor,
        kv: KVView,
        batch: Batch,
        picks: Picks,
        budget: Budget,
        scale: float,
    ) -> Partials:
        return attend_by_block(config, q, kv, batch, tail=picks.tail, scale=scale)

    def reference(
        self, q: Tensor, kv: KVView, batch: Batch, picks: Picks, budget: Budget, scale: float
    ) -> Partials:
        return attend(q, kv, batch, scale, block_mask(picks.tail, batch))

    def comparable(self, result: Partials) -> list[Tensor]:
        return list(result.merged())

    def cost(self, workload: Workload) -> Cost:
        return attention_cost(workload, workload.budget.tail)

    def starting_points(self) -> list[Config]:
        gluon = BlockTailConfig(kernel="gluon", stages=1)
        return [
            BlockTailConfig(),
            gluon,
            gluon.but(segment=1024),
            gluon.but(segment=4096),
            gluon.but(stages=2),
        ]
