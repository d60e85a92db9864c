"""How much each head of a query block wants each block.

Every token takes a softmax over the mean keys of the runs, up to the end of its query block. A
block's *weight* is the sum of that over the block's runs and the query block's tokens. Each token
thus has one vote, and the few that look for a distant fact are not drowned by the rest.

It takes two passes over the means: `Normalisers` finds each token's log-sum-exp, and `BlockVotes`
uses it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from nosa_tune.kernel_templates.cache.address import BLOCK
from nosa_tune.kernel_templates.cache.batch import Batch, load_query_block
from nosa_tune.kernel_templates.cache.view import BLOCK_TOKENS, LOG2_E, blocks_for, logit_scale
from nosa_tune.kernel_templates.examples import (
    HEAD_SHAPE,
    positions_seen,
    query_bytes,
    randn,
    typical_batch,
)
from nosa_tune.kernel_templates.selection.run_means import (
    BLOCK_RUNS,
    RUN,
    RUN_TOKENS,
    RUNS_PER_BLOCK,
)
from nosa_tune.kernel_templates.template import Arguments, Config, Cost, Template
from nosa_tune.kernel_templates.tiles import load_rows, out_of_range
from nosa_tune.kernel_templates.workload import Workload
from nosa_tune.utils.gpu import Gpu


@dataclass(frozen=True)
class PassConfig(Config):
    heads: Literal[1, 2, 4] = 1  # of a group, in one program
    runs: Literal[64, 128] = 64  # in one tile
    stages: Literal[2, 3, 4] = 2

    def flaw(self, workload: Workload, gpu: Gpu) -> str | None:
        if self.heads > triton.next_power_of_2(workload.group):
            return "the group has fewer heads"
        rows = self.heads * BLOCK_TOKENS + (self.stages + 1) * self.runs
        if rows * workload.head_dim * workload.dtype.itemsize > gpu.shared_memory:
            return "the tiles do not fit shared memory"
        return None


@dataclass(frozen=True)
class NormalisersConfig(PassConfig):
    warps: Literal[4, 8] = 4
    q_in_registers: bool = True

    def flaw(self, workload: Workload, gpu: Gpu) -> str | None:
        if self.heads * BLOCK_TOKENS // self.warps not in (16, 32):
            return "a warp needs 16 or 32 rows"
        return super().flaw(workload, gpu)


@triton.jit
def _locate_queries(
    query_table: tl.tensor, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEADS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Finds this program's queries, in a grid of (query blocks, KV heads, parts of a group).

    Returns the query block, the first run of its sequence, and the number of runs that it sees.
    Then, for each query, its row in q [tokens * q_heads, head_dim] and whether it is real. The
    queries are ordered by head, and padding repeats a real row.
    """
    # Late ones have the most work, so they start first.
    query_block = tl.num_programs(0) - 1 - tl.program_id(0)
    first_row, position, tokens, first_entry = load_query_block(query_table, query_block)
    lane = tl.arange(0, HEADS * BLOCK)
    token = lane % BLOCK
    head_in_group = tl.program_id(2) * HEADS + lane // BLOCK
    is_real = (token < tokens) & (head_in_group < GROUP)
    group = (first_row + tl.minimum(token, tokens - 1)).to(tl.int64) * KV_HEADS + tl.program_id(1)
    rows = group * GROUP + tl.minimum(head_in_group, GROUP - 1)
    return query_block, first_entry * BLOCK_RUNS, (position + tokens) // RUN, rows, is_real


@triton.jit
def _normalisers(
    q: tl.tensor,
    means: tl.tensor_descriptor,
    lse: tl.tensor,
    query_table: tl.tensor,
    scale: float,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    HEADS: tl.constexpr,
    RUNS: tl.constexpr,
    Q_IN_REGISTERS: tl.constexpr,
) -> None:
    """One program: one query block and HEADS heads of a group."""
    _, first_run, seen, rows, is_real = _locate_queries(query_table, KV_HEADS, GROUP, HEADS)
    if seen == 0:
        return
    queries = load_rows(q, rows, DIM, Q_IN_REGISTERS)
    column = tl.program_id(1) * DIM

    # The last tile goes first. Its largest logit is the shift for all, so the loop needs no running
    # maximum.
    last_tile = (seen - 1) // RUNS * RUNS
    logits = tl.dot(queries, means.load([first_run + last_tile, column]).T) * scale
    logits = tl.where(last_tile + tl.arange(0, RUNS)[None, :] < seen, logits, -float("inf"))
    shift = tl.max(logits, 1)
    last_sum = tl.sum(tl.exp2(logits - shift[:, None]), 1)
    row_sum = last_sum
    for start in range(0, last_tile, RUNS):
        products = tl.dot(queries, means.load([first_run + start, column]).T)
        row_sum += tl.sum(tl.exp2(products * scale - shift[:, None]), 1)

    if out_of_range(row_sum):
        row_sum = last_sum
        for start in tl.range(0, last_tile, RUNS, num_stages=1):
            logits = tl.dot(queries, means.load([first_run + start, column]).T) * scale
            higher = tl.maximum(shift, tl.max(logits, 1))
            row_sum = row_sum * tl.exp2(shift - higher) + tl.sum(
                tl.exp2(logits - higher[:, None]), 1
            )
            shift = higher
    tl.store(lse + rows, shift + tl.log2(row_sum), is_real)


@triton.jit
def _store_weights(
    shares: tl.tensor,
    weights: tl.tensor,
    start: tl.tensor,
    wanted: tl.tensor,
    RUNS: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    """Sums a tile's softmax [RUNS, HEADS * 64] over each head's tokens and each block's runs."""
    by_run = tl.sum(shares.reshape(RUNS, HEADS, BLOCK), 2)
    by_block = tl.sum(by_run.reshape(RUNS // BLOCK_RUNS, BLOCK_RUNS, HEADS), 1)
    block = start // BLOCK_RUNS + tl.arange(0, RUNS // BLOCK_RUNS)[:, None]
    tl.store(weights + block, by_block, wanted)


@triton.jit
def _block_weights(
    q: tl.tensor,
    means: tl.tensor_descriptor,
    lse: tl.tensor,
    weights: tl.tensor,
    query_table: tl.tensor,
    scale: float,
    width: int,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    HEADS: tl.constexpr,
    RUNS: tl.constexpr,
) -> None:
    """One program: one query block and HEADS heads of a group.

    Tokens are columns, so a warp sums them by itself.
    """
    query_block, first_run, seen, rows, is_real = _locate_queries(
        query_table, KV_HEADS, GROUP, HEADS
    )
    if seen == 0:
        return
    queries = load_rows(q, rows, DIM, IN_REGISTERS=False)
    shift = tl.load(lse + rows, is_real, float("inf"))[None, :]  # so padding has no vote
    column = tl.program_id(1) * DIM
    head_in_group = tl.program_id(2) * HEADS + tl.arange(0, HEADS)[None, :]
    weights += (
        (query_block.to(tl.int64) * KV_HEADS + tl.program_id(1)) * GROUP + head_in_group
    ) * width

    last_tile = (seen - 1) // RUNS * RUNS
    for start in range(0, last_tile, RUNS):
        products = tl.dot(means.load([first_run + start, column]), queries.T)
        _store_weights(
            shares=tl.exp2(products * scale - shift),
            weights=weights,
            start=start,
            wanted=head_in_group < GROUP,
            RUNS=RUNS,
            HEADS=HEADS,
        )

    products = tl.dot(means.load([first_run + last_tile, column]), queries.T)
    is_seen = last_tile + tl.arange(0, RUNS)[:, None] < seen
    shares = tl.where(is_seen, tl.exp2(products * scale - shift), 0.0)
    _store_weights(shares, weights, last_tile, wanted=head_in_group < GROUP, RUNS=RUNS, HEADS=HEADS)


class Normalisers(Template):
    """Takes `RunMeans`' result, and returns each query's log-sum-exp in base 2.

    That is [tokens, q_heads] in float32, and unspecified for a query block that sees no complete
    run.
    """

    name = "normalisers"
    config = NormalisersConfig
    depends_on = (*HEAD_SHAPE, "tokens", "keys")

    def launch(
        self, config: NormalisersConfig, q: Tensor, means: Tensor, batch: Batch, scale: float
    ) -> Tensor:
        lse = q.new_empty(q.shape[:2], dtype=torch.float32)
        kv_heads = means.shape[1]
        group = q.shape[1] // kv_heads
        _normalisers[len(batch.query_table), kv_heads, triton.cdiv(group, config.heads)](
            q=q,
            means=_tiles(means, config.runs),
            lse=lse,
            query_table=batch.query_table,
            scale=scale,
            KV_HEADS=kv_heads,
            GROUP=group,
            DIM=q.shape[2],
            HEADS=config.heads,
            RUNS=config.runs,
            Q_IN_REGISTERS=config.q_in_registers,
            num_warps=config.warps,
            num_stages=config.stages,
            enable_fp_fusion=True,
        )
        return lse

    def reference(self, q: Tensor, means: Tensor, batch: Batch, scale: float) -> Tensor:
        lse = q.new_full(q.shape[:2], torch.nan, dtype=torch.float32)
        for _, rows, logits in _logits(q, means, batch, scale):
            lse[rows] = (logits / LOG2_E).logsumexp(2) * LOG2_E
        return lse

    def starting_points(self) -> list[Config]:
        return [
            NormalisersConfig(),
            NormalisersConfig(heads=2, stages=3),
            NormalisersConfig(heads=2, stages=3, warps=8),
        ]

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        batch = typical_batch(workload, device)
        entries = batch.pieces[-1].first_entry + blocks_for(workload.keys)
        q = randn(workload, device, batch.tokens, workload.q_heads, workload.head_dim)
        means = randn(
            workload, device, entries * RUNS_PER_BLOCK, workload.kv_heads, workload.head_dim
        )
        return q, means, batch, logit_scale(workload.head_dim)

    def cost(self, workload: Workload) -> Cost:
        return _pass_cost(workload)


class BlockVotes(Template):
    """Takes `RunMeans`' and `Normalisers`' results, and returns each block's weight.

    That is [query blocks, kv_heads, group, width] in float32. Only the weights of the blocks with a
    run that the query block sees are specified.
    """

    name = "block_votes"
    config = PassConfig
    depends_on = (*HEAD_SHAPE, "tokens", "keys")

    def launch(
        self, config: PassConfig, q: Tensor, means: Tensor, lse: Tensor, batch: Batch, scale: float
    ) -> Tensor:
        weights = _new_weights(q, means, batch)
        query_blocks, kv_heads, group, width = weights.shape  # the width holds whole tiles
        _block_weights[query_blocks, kv_heads, triton.cdiv(group, config.heads)](
            q=q,
            means=_tiles(means, config.runs),
            lse=lse,
            weights=weights,
            query_table=batch.query_table,
            scale=scale,
            width=width,
            KV_HEADS=kv_heads,
            GROUP=group,
            DIM=q.shape[2],
            HEADS=config.heads,
            RUNS=config.runs,
            num_warps=config.runs // 16,
            num_stages=config.stages,
            enable_fp_fusion=True,
        )
        return weights

    def reference(
        self, q: Tensor, means: Tensor, lse: Tensor, batch: Batch, scale: float
    ) -> Tensor:
        weights = _new_weights(q, means, batch).fill_(torch.nan)
        for query_block, rows, logits in _logits(q, means, batch, scale):
            by_run = (logits - lse[rows, :, None]).exp2().sum(0)  # [q_heads, runs]
            by_run = torch.nn.functional.pad(by_run, (0, -by_run.shape[1] % RUNS_PER_BLOCK))
            by_block = by_run.unflatten(1, (-1, RUNS_PER_BLOCK)).sum(2)
            weights[query_block].flatten(0, 1)[:, : by_block.shape[1]] = by_block
        return weights

    def starting_points(self) -> list[Config]:
        return [PassConfig(), PassConfig(heads=2, stages=3), PassConfig(heads=2, runs=128)]

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        q, means, batch, scale = Normalisers().example(workload, device)
        lse = 10 + torch.rand(q.shape[:2], device=device)
        return q, means, lse, batch, scale

    def cost(self, workload: Workload) -> Cost:
        one_pass = _pass_cost(workload)
        weights = positions_seen(workload) / BLOCK_TOKENS**2 * workload.q_heads
        return Cost(flops=one_pass.flops, bytes=one_pass.bytes + 4 * weights)


def _tiles(means: Tensor, runs: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(means.flatten(1), [runs, means.shape[2]])


def _new_weights(q: Tensor, means: Tensor, batch: Batch) -> Tensor:
    kv_heads = means.shape[1]
    return q.new_empty(
        len(batch.query_table), kv_heads, q.shape[1] // kv_heads, batch.width, dtype=torch.float32
    )


def _logits(
    q: Tensor, means: Tensor, batch: Batch, scale: float
) -> Iterator[tuple[int, slice, Tensor]]:
    """Yields each query block that sees a run, its rows, and its logits [tokens, q_heads, runs]."""
    for query_block, (first_row, position, tokens, first_entry) in enumerate(
        batch.query_table.tolist()
    ):
        seen = (position + tokens) // RUN_TOKENS
        if seen:
            rows = slice(first_row, first_row + tokens)
            first_run = first_entry * RUNS_PER_BLOCK
            queries = q[rows].float().unflatten(1, (means.shape[1], -1))
            products = torch.einsum(
                "tghd,rgd->tghr", queries, means[first_run : first_run + seen].float()
            )
            yield query_block, rows, products.flatten(1, 2) * scale


def _pass_cost(workload: Workload) -> Cost:
    products = positions_seen(workload) / RUN_TOKENS * workload.q_heads
    return Cost(flops=2 * products * workload.head_dim, bytes=query_bytes(workload))
