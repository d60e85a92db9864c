"""How much each head of a query block wants each block.

A token scores a block by its best run, so that a short fact is not averaged away. Its *share* for
the block is the exponential of that logit, over a softmax's normaliser. The normaliser is coarse:
it comes from whole blocks' mean keys, which costs an eighth as much. A token that has found a fact
therefore gives it a share far above 1.

Two figures sum up the query block's tokens:

- A block's *weight* is the sum of their shares, each cut off at 1. It shows where many tokens look.
- Its *peak* is their largest share. It shows what a single token has found.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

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
from nosa_tune.kernel_templates.selection.run_means import BLOCK_RUNS, PLANES, RUNS_PER_BLOCK
from nosa_tune.kernel_templates.template import Arguments, Config, Cost, Template
from nosa_tune.kernel_templates.tiles import load_rows
from nosa_tune.kernel_templates.workload import Workload
from nosa_tune.utils.gpu import Gpu


class Votes(NamedTuple):
    """Each is [query blocks, kv_heads, group, width] in float32.

    Only the blocks that are complete by the end of the query block are specified.
    """

    weights: Tensor
    peaks: Tensor


@dataclass(frozen=True)
class VotesConfig(Config):
    heads: Literal[1, 2] = 1  # of a group, in one program; more would not fit the registers
    blocks: Literal[64, 128] = 64  # in one tile
    stages: Literal[2, 3, 4, 5] = 2

    def flaw(self, workload: Workload, gpu: Gpu) -> str | None:
        if self.heads > triton.next_power_of_2(workload.group):
            return "the group has fewer heads"
        rows = self.heads * BLOCK_TOKENS + self.stages * self.blocks
        if rows * workload.head_dim * workload.dtype.itemsize > gpu.shared_memory:
            return "the tiles do not fit shared memory"
        return None


@triton.jit
def _locate_queries(
    first_row: tl.tensor,
    tokens: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEADS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns each query's row in q [tokens * q_heads, head_dim], and whether its token is real.

    The queries are ordered by head, and padding repeats a real row.
    """
    lane = tl.arange(0, HEADS * BLOCK)
    token = lane % BLOCK
    head_in_group = tl.program_id(2) * HEADS + lane // BLOCK
    group = (first_row + tl.minimum(token, tokens - 1)).to(tl.int64) * KV_HEADS + tl.program_id(1)
    rows = group * GROUP + tl.minimum(head_in_group, GROUP - 1)
    return rows, token < tokens


@triton.jit
def _normalisers(
    queries: tl.tensor,
    means: tl.tensor_descriptor,
    first_mean: tl.tensor,
    column: tl.tensor,
    seen: tl.tensor,
    scale: float,
    BLOCKS: tl.constexpr,
) -> tl.tensor:
    """Returns each query's log-sum-exp over `seen` mean keys, in base 2."""
    row_max = tl.full([queries.shape[0]], -float("inf"), tl.float32)
    row_sum = tl.zeros([queries.shape[0]], tl.float32)
    for start in range(0, seen, BLOCKS):
        logits = tl.dot(queries, means.load([first_mean + start, column]).T) * scale
        logits = tl.where(start + tl.arange(0, BLOCKS)[None, :] < seen, logits, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(logits, 1))
        row_sum *= tl.exp2(row_max - new_max)
        row_sum += tl.sum(tl.exp2(logits - new_max[:, None]), 1)
        row_max = new_max
    return row_max + tl.log2(row_sum)


@triton.jit(do_not_specialize=["entries"])
def _votes(
    q: tl.tensor,
    means: tl.tensor_descriptor,
    weights: tl.tensor,
    peaks: tl.tensor,
    query_table: tl.tensor,
    scale: float,
    entries: int,
    width: int,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """One program: one query block and HEADS heads of a group.

    Blocks are rows and tokens are columns, so a warp sums up the tokens by itself.
    """
    # Late query blocks have the most work, so they start first.
    query_block = tl.num_programs(0) - 1 - tl.program_id(0)
    first_row, position, tokens, first_entry = load_query_block(query_table, query_block)
    seen = (position + tokens) // BLOCK
    if seen == 0:
        return
    rows, is_real = _locate_queries(first_row, tokens, KV_HEADS, GROUP, HEADS)
    queries = load_rows(q, rows, DIM, IN_REGISTERS=False)
    column = tl.program_id(1) * DIM
    first_block_mean = BLOCK_RUNS * entries + first_entry
    lse = _normalisers(queries, means, first_block_mean, column, seen, scale, BLOCKS)
    lse = tl.where(is_real, lse, float("inf"))  # so padding has no vote

    head_in_group = tl.program_id(2) * HEADS + tl.arange(0, HEADS)[None, :]
    group = query_block.to(tl.int64) * KV_HEADS + tl.program_id(1)
    first_vote = (group * GROUP + head_in_group) * width

    # A tile of blocks takes one step for each run. In a single loop, the loads run ahead from one
    # tile into the next. Only the last step has an exponential, so the products set the time.
    best = tl.full([BLOCKS, HEADS * BLOCK], -float("inf"), tl.float32)
    for step in range(tl.cdiv(seen, BLOCKS) * BLOCK_RUNS):
        tile = step // BLOCK_RUNS
        run = step - tile * BLOCK_RUNS
        start = tile * BLOCKS
        run_means = means.load([run * entries + first_entry + start, column])
        best = tl.maximum(best, tl.dot(run_means, queries.T))
        if run == BLOCK_RUNS - 1:
            shares = tl.exp2(best * scale - lse[None, :]).reshape(BLOCKS, HEADS, BLOCK)
            block = start + tl.arange(0, BLOCKS)[:, None]
            is_wanted = (head_in_group < GROUP) & (block < seen)
            tl.store(weights + first_vote + block, tl.sum(tl.minimum(shares, 1.0), 2), is_wanted)
            tl.store(peaks + first_vote + block, tl.max(shares, 2), is_wanted)
            best = tl.full([BLOCKS, HEADS * BLOCK], -float("inf"), tl.float32)


class BlockVotes(Template):
    """Takes `RunMeans`' result, and returns `Votes`."""

    name = "block_votes"
    config = VotesConfig
    depends_on = (*HEAD_SHAPE, "tokens", "keys")

    def launch(
        self, config: VotesConfig, q: Tensor, means: Tensor, batch: Batch, scale: float
    ) -> Votes:
        votes = _new_votes(q, means, batch)
        query_blocks, kv_heads, group, width = votes.weights.shape
        planes, entries, _, head_dim = means.shape
        mean_rows = means.view(planes * entries, kv_heads * head_dim)
        _votes[query_blocks, kv_heads, triton.cdiv(group, config.heads)](
            q=q,
            means=TensorDescriptor.from_tensor(mean_rows, [config.blocks, head_dim]),
            weights=votes.weights,
            peaks=votes.peaks,
            query_table=batch.query_table,
            scale=scale,
            entries=entries,
            width=width,
            KV_HEADS=kv_heads,
            GROUP=group,
            DIM=head_dim,
            HEADS=config.heads,
            BLOCKS=config.blocks,
            num_warps=config.blocks // 16,
            num_stages=config.stages,
            enable_fp_fusion=True,
        )
        return votes

    def reference(self, q: Tensor, means: Tensor, batch: Batch, scale: float) -> Votes:
        weights, peaks = (part.fill_(torch.nan) for part in _new_votes(q, means, batch))
        kv_heads = means.shape[2]
        for query_block, entry in enumerate(batch.query_table.tolist()):
            first_row, position, tokens, first_entry = entry
            seen = (position + tokens) // BLOCK_TOKENS
            if not seen:
                continue
            queries = q[first_row : first_row + tokens].float().unflatten(1, (kv_heads, -1))
            seen_means = means[:, first_entry : first_entry + seen].float()
            # [planes, tokens, kv_heads, group, blocks], in base e
            logits = torch.einsum("tghd,pbgd->ptghb", queries, seen_means) * (scale / LOG2_E)
            lse = logits[RUNS_PER_BLOCK].logsumexp(3, keepdim=True)
            shares = (logits[:RUNS_PER_BLOCK].amax(0) - lse).exp()
            weights[query_block, :, :, :seen] = shares.clamp(max=1).sum(0)
            peaks[query_block, :, :, :seen] = shares.amax(0)
        return Votes(weights, peaks)

    def starting_points(self) -> list[Config]:
        return [VotesConfig(), VotesConfig(heads=2, stages=4)]

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        batch = typical_batch(workload, device)
        entries = batch.pieces[-1].first_entry + blocks_for(workload.keys)
        q = randn(workload, device, batch.tokens, workload.q_heads, workload.head_dim)
        means = randn(workload, device, PLANES, entries, workload.kv_heads, workload.head_dim)
        return q, means, batch, logit_scale(workload.head_dim)

    def cost(self, workload: Workload) -> Cost:
        pairs = positions_seen(workload) / BLOCK_TOKENS * workload.q_heads  # of a query and a block
        vote_bytes = 2 * 4 * pairs / BLOCK_TOKENS
        return Cost(
            flops=2 * pairs * PLANES * workload.head_dim, bytes=query_bytes(workload) + vote_bytes
        )


def _new_votes(q: Tensor, means: Tensor, batch: Batch) -> Votes:
    kv_heads = means.shape[2]
    shape = len(batch.query_table), kv_heads, q.shape[1] // kv_heads, batch.width
    return Votes(
        weights=q.new_empty(shape, dtype=torch.float32),
        peaks=q.new_empty(shape, dtype=torch.float32),
    )
