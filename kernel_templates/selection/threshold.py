"""Selection by a threshold.

A query block's tokens share one list, whose length follows from how they attend.

A block is kept if any head of the group weighs it at `threshold` times its best block or more. That
keeps enough for the layers that attend widely. Whatever the threshold, the *floor* is kept too: the
first block, the latest ones, and those that the whole group weighs most. That keeps the facts that
only a few tokens look for.

A query block with any of a call's last QUESTION_TOKENS tokens keeps everything, because those ask
for the answer.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nosa_tune.kernel_templates.attention.softmax import new_tally
from nosa_tune.kernel_templates.cache.address import BLOCK
from nosa_tune.kernel_templates.cache.batch import Batch, load_query_block
from nosa_tune.kernel_templates.cache.view import BLOCK_TOKENS
from nosa_tune.kernel_templates.examples import positions_seen, typical_batch
from nosa_tune.kernel_templates.selection.run_means import RUN, RUN_TOKENS
from nosa_tune.kernel_templates.template import Arguments, Config, Cost, Template
from nosa_tune.kernel_templates.workload import Workload

QUESTION_TOKENS = 64
QUESTION = tl.constexpr(QUESTION_TOKENS)


class Floor(NamedTuple):
    """The earlier blocks that every query block keeps, besides the first."""

    local: int  # the latest
    weightiest: int  # of the rest, and any that tie with the last of them

    @property
    def blocks(self) -> int:
        return 1 + self.local + self.weightiest


FLOOR = Floor(local=16, weightiest=47)


@dataclass(frozen=True)
class KeepConfig(Config):
    columns: Literal[128, 256, 512, 1024] = 256
    warps: Literal[1, 2, 4, 8] = 4


@triton.jit
def _nth_largest(sums: tl.tensor, stop: tl.tensor, nth: int, COLUMNS: tl.constexpr) -> tl.tensor:
    """Finds the nth largest of `sums[1:stop]`, bit by bit. It is 0 if there are fewer.

    The sums are floats' bits, which sort as the floats do.
    """
    found = 0
    for step in range(31):
        trial = found | (1 << (30 - step))
        reaching = tl.zeros([COLUMNS], tl.int32)
        for start in range(0, stop, COLUMNS):
            block = start + tl.arange(0, COLUMNS)
            reaching += ((tl.load(sums + block, block < stop, 0) >= trial) & (block > 0)).to(
                tl.int32
            )
        found = tl.where(tl.sum(reaching) >= nth, trial, found)
    return found


@triton.jit(do_not_specialize=["local", "weightiest"])
def _keep(
    weights: tl.tensor,
    sums: tl.tensor,
    kept: tl.tensor,
    tally: tl.tensor,
    query_table: tl.tensor,
    followers: tl.tensor,
    threshold: float,
    local: int,
    weightiest: int,
    width: int,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEADS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program: one query block and KV head.

    `sums` is scratch for the group's weight of each block.
    """
    _, position, tokens, _ = load_query_block(query_table, tl.program_id(0))
    own_block = position // BLOCK
    # The blocks that have weights include its own, if that has a complete run.
    weighed = tl.cdiv((position + tokens) // RUN * RUN, BLOCK)
    program = tl.program_id(0).to(tl.int64) * KV_HEADS + tl.program_id(1)
    head_in_group = tl.arange(0, HEADS)[:, None]
    weights += (program * GROUP + head_in_group) * width
    sums += program * width
    kept += program * width

    best = tl.zeros([HEADS, 1], tl.float32)
    for start in range(0, weighed, COLUMNS):
        block = start + tl.arange(0, COLUMNS)
        by_head = tl.load(
            weights + block[None, :], (block[None, :] < weighed) & (head_in_group < GROUP), 0.0
        )
        best = tl.maximum(best, tl.max(by_head, 1, keep_dims=True))
        tl.store(sums + block, tl.sum(by_head, 0).to(tl.int32, bitcast=True), block < own_block)
    tl.debug_barrier()  # other threads read these sums

    asks = tl.load(followers + tl.program_id(0)) < QUESTION
    first_local = tl.where(asks, 0, own_block - local)
    least_sum = _nth_largest(sums, first_local, weightiest, COLUMNS)
    count = 0
    for start in range(0, own_block, COLUMNS):
        block = start + tl.arange(0, COLUMNS)
        by_head = tl.load(
            weights + block[None, :], (block[None, :] < own_block) & (head_in_group < GROUP), -1.0
        )
        is_close = tl.max((by_head >= threshold * best).to(tl.int32), 0) > 0
        is_weighty = tl.load(sums + block, block < own_block, 0) >= least_sum
        chosen = (is_close | is_weighty | (block == 0) | (block >= first_local)) & (
            block < own_block
        )
        tl.store(kept + count + tl.cumsum(chosen.to(tl.int32)), block, chosen)
        count += tl.sum(chosen.to(tl.int32))
    tl.store(kept, count)
    tl.atomic_add(tally + 2, tokens * count, sem="relaxed")
    tl.atomic_add(tally + 3, tokens * (own_block - count), sem="relaxed")


class Keep(Template):
    """Takes `BlockVotes`' result, and returns lists [query blocks, kv_heads, width] in int32.

    Each is a count, and then so many blocks. Each token's kept and dropped blocks are added to
    `tally`.
    """

    name = "keep"
    config = KeepConfig
    depends_on = ("q_heads", "kv_heads", "tokens", "keys")

    def launch(
        self,
        config: KeepConfig,
        weights: Tensor,
        batch: Batch,
        threshold: float,
        floor: Floor,
        tally: Tensor,
    ) -> Tensor:
        query_blocks, kv_heads, group, width = weights.shape
        kept = batch.query_table.new_empty(query_blocks, kv_heads, width)
        _keep[query_blocks, kv_heads](
            weights=weights,
            sums=torch.empty_like(kept),
            kept=kept,
            tally=tally,
            query_table=batch.query_table,
            followers=batch.followers,
            threshold=threshold,
            local=floor.local,
            weightiest=floor.weightiest,
            width=width,
            KV_HEADS=kv_heads,
            GROUP=group,
            HEADS=triton.next_power_of_2(group),
            COLUMNS=config.columns,
            num_warps=config.warps,
            enable_fp_fusion=True,
        )
        return kept

    def reference(
        self, weights: Tensor, batch: Batch, threshold: float, floor: Floor, tally: Tensor
    ) -> Tensor:
        # Each [query blocks, 1, 1].
        _, position, tokens, _ = batch.query_table[:, None, None].unbind(3)
        own_block = position // BLOCK_TOKENS
        block = torch.arange(weights.shape[3], device=weights.device)
        is_weighed = block * BLOCK_TOKENS + RUN_TOKENS <= position + tokens
        weights = weights.where(is_weighed[:, None], 0.0)
        is_close = (weights >= threshold * weights.amax(3, keepdim=True)).any(2)

        asks = batch.followers[:, None, None] < QUESTION_TOKENS
        is_forced = asks | (block == 0) | (block >= own_block - floor.local)
        sums = weights.sum(2).masked_fill(is_forced, 0.0)
        least_sum = sums.topk(min(floor.weightiest, len(block))).values[..., -1:]

        chosen = (is_close | is_forced | (sums >= least_sum)) & (block < own_block)
        count = chosen.sum(2, keepdim=True)
        tally[2:] += torch.stack([(tokens * count).sum(), (tokens * (own_block - count)).sum()])
        chosen_first = (~chosen).byte().argsort(dim=2, stable=True)
        return torch.cat([count, chosen_first[..., :-1]], 2).int()

    def comparable(self, result: Tensor) -> list[Tensor]:
        return [result[..., 0], blocks_in(result)]

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        """Makes a chunk that others follow, where the threshold keeps a sixth of the blocks.

        The heads agree. The weights are whole numbers, so that their sums are the same in any
        order.
        """
        pieces = typical_batch(workload, device).pieces
        batch = Batch(
            pieces, device, whole=tuple(piece._replace(stop=2 * piece.stop) for piece in pieces)
        )
        shape = len(batch.query_table), workload.kv_heads, workload.group, batch.width
        shared = 6 * torch.rand(*shape[:2], 1, batch.width, device=device)
        weights = (10 + shared + 0.1 * torch.rand(shape, device=device)).exp2().round()
        return weights, batch, 0.5, FLOOR, new_tally(device)

    def cost(self, workload: Workload) -> Cost:
        weights = positions_seen(workload) / BLOCK_TOKENS**2 * workload.q_heads
        return Cost(flops=2 * weights, bytes=4 * weights)


def blocks_in(kept: Tensor) -> Tensor:
    """Returns each list without its count, and with -1 past its end."""
    is_listed = torch.arange(kept.shape[2] - 1, device=kept.device) < kept[..., :1]
    return kept[..., 1:].where(is_listed, -1)
