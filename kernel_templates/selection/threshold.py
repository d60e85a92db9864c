"""Selection by a threshold. A query block's tokens share one list, whose length follows from how they attend.

Each head weighs each earlier block by exp(q · its mean key), summed over the tokens. A block is kept if any head of the
group weighs it at `threshold` times its best or more. The first block and the LOCAL latest ones always are.

A query block with any of a call's last QUESTION tokens keeps everything. Those ask for a fact that nothing before them
needed, and a block's mean key can hide it.
"""

import math
from dataclasses import dataclass
from typing import Literal

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from nosa_tune.kernel_templates.attention.softmax import new_tally
from nosa_tune.kernel_templates.cache.address import BLOCK
from nosa_tune.kernel_templates.cache.batch import Batch, load_query_block
from nosa_tune.kernel_templates.cache.view import BLOCK_TOKENS, LOG2_E, logit_scale
from nosa_tune.kernel_templates.examples import HEAD_SHAPE, attention_inputs, positions_seen, query_bytes, typical_batch
from nosa_tune.kernel_templates.template import Arguments, Config, Cost, Template
from nosa_tune.kernel_templates.tiles import load_rows
from nosa_tune.kernel_templates.workload import Workload
from nosa_tune.utils.gpu import Gpu

LOCAL, QUESTION = tl.constexpr(4), tl.constexpr(64)


@dataclass(frozen=True)
class BlockWeightsConfig(Config):
    heads: Literal[1, 2, 4] = 1
    blocks: Literal[64, 128] = 64
    stages: Literal[2, 3, 4] = 2

    def flaw(self, workload: Workload, gpu: Gpu) -> str | None:
        if self.heads > triton.next_power_of_2(workload.group):
            return "the group has fewer heads"
        rows = self.heads * BLOCK_TOKENS + self.stages * self.blocks
        too_large = rows * workload.head_dim * workload.dtype.itemsize > gpu.shared_memory
        return "the tiles do not fit shared memory" if too_large else None


@triton.jit
def _block_weights(
    q: tl.tensor, means: tl.tensor_descriptor, weights: tl.tensor, table: tl.tensor, scale: float, width: int,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, HEADS: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    """One program: one query block and HEADS heads of a group. Tokens are columns, so a warp sums them by itself."""
    query_block, head = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1)
    first_row, position, count, first_entry = load_query_block(table, query_block)
    lane, own, first_member = tl.arange(0, HEADS * BLOCK), position // BLOCK, tl.program_id(2) * HEADS
    row = (first_row + tl.minimum(lane % BLOCK, count - 1)).to(tl.int64) * KV_HEADS + head
    queries = load_rows(q, row * GROUP + tl.minimum(first_member + lane // BLOCK, GROUP - 1), DIM, False)
    padding = tl.where(lane % BLOCK < count, 0.0, -float("inf"))[None, :]
    member = first_member + tl.arange(0, HEADS)[None, :]
    weights += ((query_block.to(tl.int64) * KV_HEADS + head) * GROUP + member) * width
    for start in range(0, own, BLOCKS):
        logits = tl.dot(means.load([first_entry + start, head * DIM]), queries.T) * scale + padding
        by_head = logits.reshape(BLOCKS, HEADS, BLOCK)
        top, block = tl.max(by_head, 2), start + tl.arange(0, BLOCKS)[:, None]
        summed = top + tl.log2(tl.sum(tl.exp2(by_head - top[:, :, None]), 2))
        tl.store(weights + block, summed, (block < own) & (member < GROUP))


class BlockWeights(Template):
    """Takes `KVView.block_means`. Returns the weights' logarithms [query blocks, kv_heads, group, blocks] in float32.

    Only those of the blocks before the query block's own are specified.
    """

    name = "block_weights"
    config = BlockWeightsConfig
    depends_on = (*HEAD_SHAPE, "tokens", "keys")

    def launch(self, config: BlockWeightsConfig, q: Tensor, means: Tensor, batch: Batch, scale: float) -> Tensor:
        weights = _new_weights(q, means, batch)
        query_blocks, heads, group, width = weights.shape
        _block_weights[query_blocks, heads, triton.cdiv(group, config.heads)](
            q, TensorDescriptor.from_tensor(means.flatten(1), [config.blocks, q.shape[2]]), weights, batch.table,
            scale, width, heads, group, q.shape[2], config.heads, config.blocks,
            num_warps=config.blocks // 16, num_stages=config.stages, enable_fp_fusion=True,
        )  # fmt: skip
        return weights

    def reference(self, q: Tensor, means: Tensor, batch: Batch, scale: float) -> Tensor:
        weights = _new_weights(q, means, batch).fill_(torch.nan)
        for target, (row, position, count, first) in zip(weights, batch.table.tolist(), strict=True):
            keys, queries = means[first : first + position // BLOCK_TOKENS].float(), q[row : row + count].float()
            logits = torch.einsum("tghd,bgd->ghbt", queries.unflatten(1, target.shape[:2]), keys) * (scale / LOG2_E)
            target[..., : len(keys)] = logits.logsumexp(3) * LOG2_E
        return weights

    def starting_points(self) -> list[Config]:
        return [BlockWeightsConfig(), BlockWeightsConfig(heads=2, blocks=128, stages=3)]

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        q, kv, batch = attention_inputs(workload, device)
        return q, kv.block_means(), batch, logit_scale(workload.head_dim)

    def cost(self, workload: Workload) -> Cost:
        products = positions_seen(workload) / BLOCK_TOKENS * workload.q_heads
        return Cost(flops=2 * products * workload.head_dim, bytes=query_bytes(workload) + 4 * products / BLOCK_TOKENS)


def _new_weights(q: Tensor, means: Tensor, batch: Batch) -> Tensor:
    heads = means.shape[1]
    return q.new_empty(len(batch.table), heads, q.shape[1] // heads, batch.width, dtype=torch.float32)


@dataclass(frozen=True)
class KeepConfig(Config):
    columns: Literal[128, 256, 512, 1024] = 256
    warps: Literal[1, 2, 4, 8] = 4


@triton.jit
def _keep(
    weights: tl.tensor, kept: tl.tensor, tally: tl.tensor, table: tl.tensor, followers: tl.tensor,
    log_threshold: float, width: int,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEADS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """One program: one query block and KV head. It finds each head's best, and then lists what comes close."""
    _, position, tokens, _ = load_query_block(table, tl.program_id(0))
    own, program = position // BLOCK, tl.program_id(0).to(tl.int64) * KV_HEADS + tl.program_id(1)
    weights += (program * GROUP + tl.minimum(tl.arange(0, HEADS), GROUP - 1)[:, None]) * width
    best = tl.full([HEADS, COLUMNS], -float("inf"), tl.float32)
    for start in range(0, own, COLUMNS):
        block = start + tl.arange(0, COLUMNS)[None, :]
        best = tl.maximum(best, tl.load(weights + block, block < own, -float("inf")))
    least, count = tl.max(best, 1, keep_dims=True) + log_threshold, 0
    latest = tl.where(tl.load(followers + tl.program_id(0)) < QUESTION, 0, own - LOCAL)
    for start in range(0, own, COLUMNS):
        nth = start + tl.arange(0, COLUMNS)
        close = tl.max((tl.load(weights + nth[None, :], nth[None, :] < own, 0.0) >= least).to(tl.int32), 0) > 0
        chosen = (close | (nth == 0) | (nth >= latest)) & (nth < own)
        tl.store(kept + program * width + count + tl.cumsum(chosen.to(tl.int32)), nth, chosen)
        count += tl.sum(chosen.to(tl.int32))
    tl.store(kept + program * width, count)
    tl.atomic_add(tally + 2, tokens * count, sem="relaxed")
    tl.atomic_add(tally + 3, tokens * (own - count), sem="relaxed")


def _log(threshold: float) -> float:
    return math.log2(threshold) if threshold else -math.inf


class Keep(Template):
    """Returns [query blocks, kv_heads, width] in int32: a count, and then so many blocks in order.

    It adds each token's kept and dropped blocks to `tally`.
    """

    name = "keep"
    config = KeepConfig
    depends_on = ("q_heads", "kv_heads", "tokens", "keys")

    def launch(self, config: KeepConfig, weights: Tensor, batch: Batch, threshold: float, tally: Tensor) -> Tensor:
        query_blocks, heads, group, width = weights.shape
        kept = batch.table.new_empty(query_blocks, heads, width)
        _keep[query_blocks, heads](
            weights, kept, tally, batch.table, batch.followers, _log(threshold), width,
            heads, group, triton.next_power_of_2(group), config.columns, num_warps=config.warps, enable_fp_fusion=True,
        )  # fmt: skip
        return kept

    def reference(self, weights: Tensor, batch: Batch, threshold: float, tally: Tensor) -> Tensor:
        _, position, tokens, _ = batch.table[:, None, None].unbind(3)
        own, block = position // BLOCK_TOKENS, torch.arange(weights.shape[3], device=weights.device)
        weights = weights.masked_fill((block >= own)[:, None], -torch.inf)
        close = (weights >= weights.amax(3, keepdim=True) + _log(threshold)).any(2)
        asks = batch.followers[:, None, None] < QUESTION.value
        chosen = (close | asks | (block == 0) | (block >= own - LOCAL.value)) & (block < own)
        count = chosen.sum(2, keepdim=True)
        tally[2:] += torch.stack([(tokens * count).sum(), (tokens * (own - count)).sum()])
        return torch.cat([count, (~chosen).byte().argsort(dim=2, stable=True)[..., :-1]], 2).int()

    def comparable(self, result: Tensor) -> list[Tensor]:
        return [result[..., 0], blocks_in(result)]

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        """The heads agree, and keep about a sixth of the blocks. It is a chunk that others follow."""
        pieces = typical_batch(workload, device).pieces
        batch = Batch(pieces, device, tuple(piece._replace(stop=2 * piece.stop) for piece in pieces))
        shared = 6 * torch.rand(len(batch.table), workload.kv_heads, 1, batch.width, device=device)
        return shared + 0.1 * torch.rand_like(shared.repeat(1, 1, workload.group, 1)), batch, 0.5, new_tally(device)

    def cost(self, workload: Workload) -> Cost:
        weights = positions_seen(workload) / BLOCK_TOKENS**2 * workload.q_heads
        return Cost(flops=2 * weights, bytes=4 * weights)


def blocks_in(kept: Tensor) -> Tensor:
    """Each list without its count, and with -1 past its end."""
    return kept[..., 1:].where(torch.arange(kept.shape[2] - 1, device=kept.device) < kept[..., :1], -1)
