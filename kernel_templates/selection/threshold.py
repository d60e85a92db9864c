"""Selection by a threshold.

A query block's tokens share one list, whose length follows from how they attend.

A block is kept if any head of the group weighs it at `threshold` times its best block or more. That
keeps enough for the layers that attend widely. Whatever the threshold, the *floor* is kept too: the
first block, the latest ones, and those with the highest peaks. That keeps the facts that only a few
tokens look for.

A query block with any of a call's last QUESTION_TOKENS tokens keeps everything, because those ask
for the answer. So does one near the start of its sequence, where there is little to save.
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
from nosa_tune.kernel_templates.selection.votes import Votes
from nosa_tune.kernel_templates.template import Arguments, Config, Cost, Template
from nosa_tune.kernel_templates.workload import Workload

QUESTION_TOKENS = 64
QUESTION = tl.constexpr(QUESTION_TOKENS)


class Floor(NamedTuple):
    """The earlier blocks that every query block keeps, besides the first."""

    local: int  # the latest
    highest: int  # of the rest by their peaks, and any that tie with the last of them
    least_peak: float  # Any block with a peak this high is kept, however many there are.
    first_selecting: int  # A sequence's query blocks before this one keep everything.

    @property
    def blocks(self) -> int:
        """The fewest that it keeps."""
        return 1 + self.local + self.highest


# Below 7K tokens, the host would take longer to launch the selection than it saves an H100.
FLOOR = Floor(local=16, highest=47, least_peak=1.0, first_selecting=112)


@dataclass(frozen=True)
class KeepConfig(Config):
    columns: Literal[128, 256, 512, 1024] = 256
    warps: Literal[1, 2, 4, 8] = 4


@triton.jit
def _nth_largest(bits: tl.tensor, stop: tl.tensor, nth: int, COLUMNS: tl.constexpr) -> tl.tensor:
    """Finds the nth largest of `bits[1:stop]`, bit by bit. It is 0 if there are fewer.

    They are the bits of floats that are not negative, and so sort as those do.
    """
    found = 0
    for step in range(31):
        trial = found | (1 << (30 - step))
        reaching = tl.zeros([COLUMNS], tl.int32)
        for start in range(0, stop, COLUMNS):
            block = start + tl.arange(0, COLUMNS)
            reaches = (tl.load(bits + block, block < stop, 0) >= trial) & (block > 0)
            reaching += reaches.to(tl.int32)
        found = tl.where(tl.sum(reaching) >= nth, trial, found)
    return found


@triton.jit(do_not_specialize=["local", "highest", "first_selecting"])
def _keep(
    weights: tl.tensor,
    peaks: tl.tensor,
    group_peaks: tl.tensor,
    kept: tl.tensor,
    tally: tl.tensor,
    query_table: tl.tensor,
    followers: tl.tensor,
    threshold: float,
    local: int,
    highest: int,
    least_peak: float,
    first_selecting: int,
    width: int,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEADS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program: one query block and KV head.

    `group_peaks` is scratch for the bits of each block's highest peak in the group.
    """
    _, position, tokens, _ = load_query_block(query_table, tl.program_id(0))
    own_block = position // BLOCK
    seen = (position + tokens) // BLOCK
    program = tl.program_id(0).to(tl.int64) * KV_HEADS + tl.program_id(1)
    head_in_group = tl.arange(0, HEADS)[:, None]
    first_vote = (program * GROUP + head_in_group) * width
    weights += first_vote
    peaks += first_vote
    group_peaks += program * width
    kept += program * width

    best = tl.zeros([HEADS, 1], tl.float32)
    for start in range(0, seen, COLUMNS):
        block = start + tl.arange(0, COLUMNS)
        has_votes = (block[None, :] < seen) & (head_in_group < GROUP)
        by_head = tl.load(weights + block[None, :], has_votes, 0.0)
        best = tl.maximum(best, tl.max(by_head, 1, keep_dims=True))
        peak = tl.max(tl.load(peaks + block[None, :], has_votes, 0.0), 0)
        tl.store(group_peaks + block, peak.to(tl.int32, bitcast=True), block < own_block)
    tl.debug_barrier()  # other threads read these peaks

    asks = tl.load(followers + tl.program_id(0)) < QUESTION
    keeps_all = asks | (own_block < first_selecting)
    first_local = tl.where(keeps_all, 0, own_block - local)
    nth_peak = _nth_largest(group_peaks, first_local, highest, COLUMNS)
    high_peak = tl.minimum(nth_peak.to(tl.float32, bitcast=True), least_peak)
    count = 0
    for start in range(0, own_block, COLUMNS):
        block = start + tl.arange(0, COLUMNS)
        is_earlier = block < own_block
        has_votes = is_earlier[None, :] & (head_in_group < GROUP)
        by_head = tl.load(weights + block[None, :], has_votes, -1.0)
        is_close = tl.max((by_head >= threshold * best).to(tl.int32), 0) > 0
        peak = tl.load(group_peaks + block, is_earlier, 0).to(tl.float32, bitcast=True)
        is_high = peak >= high_peak
        is_forced = (block == 0) | (block >= first_local)
        chosen = (is_close | is_high | is_forced) & is_earlier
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
        votes: Votes,
        batch: Batch,
        threshold: float,
        floor: Floor,
        tally: Tensor,
    ) -> Tensor:
        query_blocks, kv_heads, group, width = votes.weights.shape
        kept = batch.query_table.new_empty(query_blocks, kv_heads, width)
        _keep[query_blocks, kv_heads](
            weights=votes.weights,
            peaks=votes.peaks,
            group_peaks=torch.empty_like(kept),
            kept=kept,
            tally=tally,
            query_table=batch.query_table,
            followers=batch.followers,
            threshold=threshold,
            local=floor.local,
            highest=floor.highest,
            least_peak=floor.least_peak,
            first_selecting=floor.first_selecting,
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
        self, votes: Votes, batch: Batch, threshold: float, floor: Floor, tally: Tensor
    ) -> Tensor:
        # Each [query blocks, 1, 1].
        _, position, tokens, _ = batch.query_table[:, None, None].unbind(3)
        own_block = position // BLOCK_TOKENS
        block = torch.arange(votes.weights.shape[3], device=batch.device)
        is_seen = block < (position + tokens) // BLOCK_TOKENS
        weights = votes.weights.where(is_seen[:, None], 0.0)
        is_close = (weights >= threshold * weights.amax(3, keepdim=True)).any(2)

        asks = batch.followers[:, None, None] < QUESTION_TOKENS
        keeps_all = asks | (own_block < floor.first_selecting)
        is_forced = keeps_all | (block == 0) | (block >= own_block - floor.local)
        peaks = votes.peaks.amax(2).masked_fill(is_forced, 0.0)
        nth_peak = peaks.topk(min(floor.highest, len(block))).values[..., -1:]
        is_high = peaks >= nth_peak.clamp(max=floor.least_peak)

        chosen = (is_close | is_high | is_forced) & (block < own_block)
        count = chosen.sum(2, keepdim=True)
        tally[2:] += torch.stack([(tokens * count).sum(), (tokens * (own_block - count)).sum()])
        chosen_first = (~chosen).byte().argsort(dim=2, stable=True)
        return torch.cat([count, chosen_first[..., :-1]], 2).int()

    def comparable(self, result: Tensor) -> list[Tensor]:
        return [result[..., 0], blocks_in(result)]

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        """Makes a chunk that others follow, where the threshold keeps a sixth of the blocks.

        The heads agree, and the highest peaks are among those blocks.
        """
        pieces = typical_batch(workload, device).pieces
        batch = Batch(
            pieces, device, whole=tuple(piece._replace(stop=2 * piece.stop) for piece in pieces)
        )
        shape = len(batch.query_table), workload.kv_heads, workload.group, batch.width
        shared = 6 * torch.rand(*shape[:2], 1, batch.width, device=device)
        weights = (shared + 0.1 * torch.rand(shape, device=device)).exp2()
        peaks = weights / 1000 * (1 + 0.1 * torch.rand(shape, device=device))
        return Votes(weights, peaks), batch, 0.5, FLOOR, new_tally(device)

    def cost(self, workload: Workload) -> Cost:
        weights = positions_seen(workload) / BLOCK_TOKENS**2 * workload.q_heads
        return Cost(flops=3 * weights, bytes=2 * 4 * weights)


def blocks_in(kept: Tensor) -> Tensor:
    """Returns each list without its count, and with -1 past its end."""
    is_listed = torch.arange(kept.shape[2] - 1, device=kept.device) < kept[..., :1]
    return kept[..., 1:].where(is_listed, -1)
