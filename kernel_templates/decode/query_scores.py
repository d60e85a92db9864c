"""A step's query scores: each head's softmax over the windows, summed over the group and pooled.

One token has too few rows to fill a GPU, so the windows are shared out. They are read once: the
logits are a quarter of their size or less, and wait in L2 for the normalisers.
"""

from dataclasses import dataclass
from typing import Literal

import torch
import triton
import triton.language as tl
from torch import Tensor

from nosa_tune.kernel_templates.cache.address import (
    BLOCK,
    PER_BLOCK,
    STRIDE,
    Strided,
    locate,
    strided,
)
from nosa_tune.kernel_templates.cache.view import (
    BLOCK_TOKENS,
    LOG2_E,
    WINDOWS_PER_BLOCK,
    KVView,
    block_maxima,
    logit_scale,
)
from nosa_tune.kernel_templates.decode.examples import StepTemplate, cached_keys, typical_step
from nosa_tune.kernel_templates.decode.step import RECENT, Step, locate_head, scored_blocks
from nosa_tune.kernel_templates.examples import HEAD_SHAPE, randn
from nosa_tune.kernel_templates.overlap import await_previous, can_overlap
from nosa_tune.kernel_templates.template import Arguments, Config, Cost
from nosa_tune.kernel_templates.tiles import MIN_ROWS, load_rows
from nosa_tune.kernel_templates.workload import Workload


@dataclass(frozen=True)
class StepScoresConfig(Config):
    windows: Literal[32, 64, 128, 256] = 128
    warps: Literal[2, 4, 8] = 4


@triton.jit
def _coarse_logits(
    queries: tl.tensor,
    windows: Strided,
    physical_blocks: tl.tensor,
    head: tl.tensor,
    full: tl.tensor,
    BLOCKS: tl.constexpr,
) -> tl.tensor:
    """Returns unscaled logits for the coarse windows that end with this program's BLOCKS blocks.

    Only the sequence's `full` blocks count.
    """
    nth = tl.arange(0, max(BLOCKS, 16))
    block = tl.program_id(1) * BLOCKS + nth
    channel = tl.arange(0, queries.shape[1])[None, :]
    exists = (nth < BLOCKS) & (block > 0) & (block < full)
    key_sum = tl.zeros([nth.shape[0], queries.shape[1]], tl.float32)
    for half in tl.static_range(4):
        rows = locate(
            windows, tl.load(physical_blocks + block - half // 2, exists, 0), head, half % 2 * 2 + 1
        )
        key_sum += tl.load(rows[:, None] + channel, exists[:, None], 0.0).to(tl.float32)
    return tl.where(
        exists[None, :], tl.dot(queries, (key_sum / 4).to(queries.dtype).T), -float("inf")
    )


@triton.jit(do_not_specialize=["least"])
def _logits(
    q: tl.tensor,
    windows: Strided,
    logits: tl.tensor,
    lse: tl.tensor,
    step: tl.tuple,
    scale: float,
    least: int,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    HEADS: tl.constexpr,
    WINDOWS: tl.constexpr,
    COARSE: tl.constexpr,
) -> None:
    """One program: one group and WINDOWS windows.

    It writes logits [programs, HEADS, WINDOWS] and lse [programs, HEADS].
    """
    await_previous()
    _, head, position, physical_blocks = locate_head(step, KV_HEADS)
    seen = (position + 1) // STRIDE
    head_in_group = tl.arange(0, HEADS)
    if tl.program_id(1) * WINDOWS >= seen or position // BLOCK < least:
        return
    window = tl.program_id(1) * WINDOWS + tl.arange(0, WINDOWS)
    offsets = tl.minimum(window, seen - 1)
    rows = locate(
        windows, tl.load(physical_blocks + offsets // PER_BLOCK), head, offsets % PER_BLOCK
    )
    keys = tl.load(rows[:, None] + tl.arange(0, DIM)[None, :])
    queries = load_rows(
        q, tl.program_id(0) * GROUP + tl.minimum(head_in_group, GROUP - 1), DIM, IN_REGISTERS=False
    )
    products = tl.where(
        ((window > 0) & (window < seen))[None, :], tl.dot(queries, keys.T) * scale, -float("inf")
    )
    row_max = tl.max(products, 1)
    row = (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)).to(
        tl.int64
    ) * HEADS + head_in_group
    tl.store(logits + row[:, None] * WINDOWS + tl.arange(0, WINDOWS)[None, :], products)
    if COARSE:
        products = (
            _coarse_logits(
                queries,
                windows,
                physical_blocks,
                head,
                full=seen // PER_BLOCK,
                BLOCKS=WINDOWS // PER_BLOCK,
            )
            * scale
        )
        row_max = tl.maximum(tl.max(products, 1), -1e30)  # the last tile may have none
    tl.store(lse + row, row_max + tl.log2(tl.sum(tl.exp2(products - row_max[:, None]), 1)))


@triton.jit(do_not_specialize=["width", "least"])
def _sum_softmax(
    logits: tl.tensor,
    lse: tl.tensor,
    scores: tl.tensor,
    positions: tl.tensor,
    width: int,
    least: int,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEADS: tl.constexpr,
    WINDOWS: tl.constexpr,
) -> None:
    """One program: one tile's scores. It first merges all the tiles' log-sum-exps for itself."""
    await_previous()
    TILES: tl.constexpr = 64
    BLOCKS: tl.constexpr = WINDOWS // PER_BLOCK
    position = tl.load(positions + tl.program_id(0) // KV_HEADS)
    tiles = tl.cdiv((position + 1) // STRIDE, WINDOWS)
    end = position // BLOCK + 1 - RECENT
    if tl.program_id(1) * BLOCKS >= end or position // BLOCK < least:
        return
    first_tile = (tl.program_id(0) * tl.num_programs(1)).to(tl.int64)
    head_in_group = tl.arange(0, HEADS)
    block = tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)
    row = (first_tile + tl.program_id(1)) * HEADS + head_in_group
    inner = tl.load(logits + row[:, None] * WINDOWS + tl.arange(0, WINDOWS)[None, :])
    # The next block's first window touches a block too, and may be in the next tile.
    after = (block + 1)[None, :]
    offsets = (
        (first_tile + after // BLOCKS) * HEADS + head_in_group[:, None]
    ) * WINDOWS + after % BLOCKS * PER_BLOCK
    last = tl.load(logits + offsets, after <= end, 0.0)

    row_max = tl.full([HEADS], -float("inf"), tl.float32)
    row_sum = tl.zeros([HEADS], tl.float32)
    for start in range(0, tiles, TILES):
        tile = start + tl.arange(0, TILES)[:, None]
        parts = tl.load(
            lse + (first_tile + tile) * HEADS + head_in_group[None, :], tile < tiles, -float("inf")
        )
        new_max = tl.maximum(row_max, tl.max(parts, 0))
        row_sum = row_sum * tl.exp2(row_max - new_max) + tl.sum(
            tl.exp2(parts - new_max[None, :]), 0
        )
        row_max = new_max
    shift = tl.where(head_in_group < GROUP, row_max + tl.log2(row_sum), float("inf"))[:, None]
    pooled = tl.max(tl.sum(tl.exp2(inner - shift), 0).reshape(BLOCKS, PER_BLOCK), 1)
    pooled = tl.maximum(pooled, tl.sum(tl.exp2(last - shift), 0))
    tl.store(scores + tl.program_id(0).to(tl.int64) * width + block, pooled, block < end)


class StepScores(StepTemplate):
    """Takes q [batch, q_heads, head_dim] once its token is cached, and returns `Step.new_scores`.

    Tokens with fewer than `least` blocks before their own are skipped. `coarse` is as in
    `QueryScores`.
    """

    name = "step_scores"
    config = StepScoresConfig
    depends_on = (*HEAD_SHAPE, "batch", "keys", "coarse")

    def launch(
        self,
        config: StepScoresConfig,
        q: Tensor,
        kv: KVView,
        step: Step,
        scale: float,
        least: int,
        coarse: bool,
    ) -> Tensor:
        scores = step.new_scores(kv.heads)
        group = q.shape[1] // kv.heads
        grid = len(step) * kv.heads, triton.cdiv(step.blocks * WINDOWS_PER_BLOCK, config.windows)
        heads = max(triton.next_power_of_2(group), MIN_ROWS)
        logits = scores.new_empty(*grid, heads, config.windows)
        lse = scores.new_empty(*grid, heads)
        _logits[grid](
            q=q,
            windows=strided(kv.windows),
            logits=logits,
            lse=lse,
            step=step.over(kv),
            scale=scale,
            least=least,
            KV_HEADS=kv.heads,
            GROUP=group,
            DIM=kv.head_dim,
            HEADS=heads,
            WINDOWS=config.windows,
            COARSE=coarse,
            num_warps=config.warps,
            launch_pdl=can_overlap(),
            enable_fp_fusion=True,
        )
        _sum_softmax[grid](
            logits=logits,
            lse=lse,
            scores=scores,
            positions=step.positions,
            width=step.blocks,
            least=least,
            KV_HEADS=kv.heads,
            GROUP=group,
            HEADS=heads,
            WINDOWS=config.windows,
            num_warps=config.warps,
            launch_pdl=can_overlap(),
            enable_fp_fusion=True,
        )
        return scores

    def reference(
        self, q: Tensor, kv: KVView, step: Step, scale: float, least: int, coarse: bool
    ) -> Tensor:
        scores = step.new_scores(kv.heads).fill_(torch.nan)
        for index, (first_entry, position) in enumerate(step):
            blocks = scored_blocks(position)
            if not blocks or position // BLOCK_TOKENS < least:
                continue
            grouped = q[index].float().unflatten(0, (kv.heads, -1)) * (scale / LOG2_E)
            keys = kv.read(kv.windows, first_entry, position + 1)[1:]
            logits = torch.einsum("ghd,wgd->ghw", grouped, keys.float())
            normalising = logits
            if coarse:
                means = kv.coarse_windows()[first_entry:][: (position + 1) // BLOCK_TOKENS - 1]
                normalising = torch.einsum("ghd,wgd->ghw", grouped, means.float())
            shares = (logits - normalising.logsumexp(-1, keepdim=True)).exp()
            scores[index, :, :blocks] = block_maxima(shares.sum(1), blocks)
        return scores

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        q = randn(workload, device, workload.batch, workload.q_heads, workload.head_dim)
        kv, step = typical_step(workload, device)
        return q, kv, step, logit_scale(workload.head_dim), 0, workload.coarse

    def cost(self, workload: Workload) -> Cost:
        elements = cached_keys(workload) / STRIDE.value * workload.head_dim
        return Cost(flops=2 * elements * workload.group, bytes=elements * workload.dtype.itemsize)
