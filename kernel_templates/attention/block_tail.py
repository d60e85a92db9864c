"""The tail, block by block: each page meets all the tokens that picked it.

Token by token, every pick loads 32 KiB of keys and values for 16 rows of work. Turned round, it loads 4 KiB of
queries and writes 4 KiB of partial output, in tiles tall enough for wgmma. The order in which the atomics file the
picks affects no result, because each row of a tile is computed on its own.
"""

from dataclasses import dataclass
from typing import Literal

import torch
import triton
import triton.language as tl
from torch import Tensor

from nosa_tune.kernel_templates.attention.hopper_tail import hopper_tail
from nosa_tune.kernel_templates.attention.per_token import Tail
from nosa_tune.kernel_templates.attention.reference import Partials
from nosa_tune.kernel_templates.attention.softmax import load_page
from nosa_tune.kernel_templates.batch import Batch
from nosa_tune.kernel_templates.budget import Budget
from nosa_tune.kernel_templates.hopper import HOPPER, tiles
from nosa_tune.kernel_templates.layout import BLOCK, BLOCK_TOKENS, LayerKV, blocks_for
from nosa_tune.kernel_templates.selection import Picks
from nosa_tune.kernel_templates.template import Config
from nosa_tune.kernel_templates.tiles import Tile
from nosa_tune.kernel_templates.workload import Gpu, Workload


@dataclass(frozen=True)
class BlockTailConfig(Config):
    kernel: Literal["triton", "gluon"] = "triton"
    rows: Literal[64, 128] = 64
    job_size: Literal[32, 64, 128, 256] = 64  # picks per program, so that a popular page is shared out
    stages: Literal[1, 2, 3, 4] = 3

    def flaw(self, workload: Workload, gpu: Gpu) -> str | None:
        if self.kernel == "gluon" and (gpu.arch != HOPPER or self.rows != 64 or workload.group > 64):
            return "the Gluon kernel is for Hopper, and has 64 rows"
        rows = 2 * BLOCK_TOKENS + self.stages * self.rows
        if rows * workload.head_dim * workload.dtype.itemsize > gpu.shared_memory:
            return "the tiles do not fit shared memory"
        return None


@triton.jit
def _picked_pages(
    tail: tl.tensor, slots: tl.tensor, positions: tl.tensor, size: int, tail_size: int,
    KV_HEADS: tl.constexpr, WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """WIDTH of one KV head's `size` picks: their index in `tail`, their row of partials, their page, and a mask."""
    head, pick = tl.program_id(1), tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    token, part = pick // tail_size, pick % tail_size
    at = (token * KV_HEADS + head) * tail_size + part
    block = tl.load(tail + at, pick < size, -1)
    first_slot = tl.load(slots + token, block >= 0, 0) - tl.load(positions + token, block >= 0, 0)
    return at, token << 16 | part, ((first_slot // BLOCK).to(tl.int32) + block) * KV_HEADS + head, block >= 0


@triton.jit(do_not_specialize=["size", "tail_size"])
def _count_picks(
    tail: tl.tensor, slots: tl.tensor, positions: tl.tensor, counts: tl.tensor, places: tl.tensor, jobs: tl.tensor,
    size: int, tail_size: int, KV_HEADS: tl.constexpr, WIDTH: tl.constexpr, JOB_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """Gives each pick its place among its page's picks. Every JOB_SIZE-th opens a job; counts[0] counts those.

    Jobs thus line up by KV head and then roughly by token, so the programs that run together share q in L2.
    """
    at, _, page, real = _picked_pages(tail, slots, positions, size, tail_size, KV_HEADS, WIDTH)
    place = tl.atomic_add(counts + 1 + page, 1, real, sem="relaxed")
    tl.store(places + at, place, real)
    opens = real & (place % JOB_SIZE == 0)
    job = tl.atomic_add(counts, tl.sum(opens.to(tl.int32)), sem="relaxed") + tl.cumsum(opens.to(tl.int32)) - 1
    tl.store(jobs + 2 * job, page, opens)
    tl.store(jobs + 2 * job + 1, place, opens)


@triton.jit(do_not_specialize=["size", "tail_size"])
def _file_picks(
    tail: tl.tensor, slots: tl.tensor, positions: tl.tensor, starts: tl.tensor, places: tl.tensor, filed: tl.tensor,
    size: int, tail_size: int, KV_HEADS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Sorts the picks by page."""
    at, pick, page, real = _picked_pages(tail, slots, positions, size, tail_size, KV_HEADS, WIDTH)
    tl.store(filed + tl.load(starts + page, real) - tl.load(starts) + tl.load(places + at, real), pick, real)


@triton.jit(do_not_specialize=["part_rows"])
def _block_tail(
    q: tl.tensor, pages: tl.tensor_descriptor, bias: tl.tensor, starts: tl.tensor, jobs: tl.tensor, filed: tl.tensor,
    part_out: tl.tensor, part_lse: tl.tensor, scale: float, part_rows: tl.int64,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, TOKENS: tl.constexpr, HEADS: tl.constexpr,
    JOB_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """One program: one page against up to JOB_SIZE of the tokens that picked it, TOKENS at a time."""
    job, job_count = tl.program_id(0), tl.load(starts)
    if job >= job_count:
        return
    page = tl.load(jobs + 2 * job)
    keys, values = load_page(pages, page)
    key_bias = tl.load(bias + page * BLOCK + tl.arange(0, BLOCK))[None, :]
    first = tl.load(starts + page) - job_count + tl.load(jobs + 2 * job + 1)
    end = tl.minimum(first + JOB_SIZE, tl.load(starts + page + 1) - job_count)

    lane, channel = tl.arange(0, TOKENS * HEADS), tl.arange(0, DIM)[None, :]
    query_head = page % KV_HEADS * GROUP + tl.minimum(lane % HEADS, GROUP - 1)
    for index in range(first, end, TOKENS):
        real = (index + lane // HEADS < end) & (lane % HEADS < GROUP)
        pick = tl.load(filed + tl.minimum(index + lane // HEADS, end - 1))
        rows = (pick >> 16) * KV_HEADS * GROUP + query_head
        logits = tl.dot(tl.load(q + rows[:, None] * DIM + channel), keys.T) * scale + key_bias
        top = tl.max(logits, 1)
        weights = tl.exp2(logits - top[:, None])
        total = tl.sum(weights, 1)
        out = tl.dot(weights.to(values.dtype), values) * (1.0 / total)[:, None]
        at = (pick & 0xFFFF) * part_rows + rows
        # A streaming store leaves q in L2.
        tl.store(part_out + at[:, None] * DIM + channel, out, real[:, None], cache_modifier=".cs")
        tl.store(part_lse + at, top + tl.log2(total), real)


class BlockTail(Tail):
    """Returns one partial result per pick, for at most 32768 tokens."""

    name = "block_tail"
    config = BlockTailConfig

    def launch(
        self, config: BlockTailConfig, q: Tensor, kv: LayerKV, batch: Batch, picks: Picks, budget: Budget, scale: float
    ) -> Partials:
        size, width = batch.tokens * budget.tail, 512
        grid, where = (triton.cdiv(size, width), kv.heads), (picks.tail, batch.slots, batch.positions)
        visible_pages = sum(blocks_for(piece.stop) for piece in batch.pieces) * kv.heads
        most_jobs = picks.tail.numel() // config.job_size + min(visible_pages, picks.tail.numel())
        counts, jobs = picks.tail.new_zeros(1 + len(kv.pages) * kv.heads), picks.tail.new_empty(most_jobs, 2)
        places, filed = torch.empty_like(picks.tail), torch.empty_like(picks.tail)
        _count_picks[grid](*where, counts, places, jobs, size, budget.tail, kv.heads, width, config.job_size)
        starts = counts.cumsum(0, dtype=torch.int32)  # each page's first pick, plus the number of jobs
        _file_picks[grid](*where, starts, places, filed, size, budget.tail, kv.heads, width)

        group = q.shape[1] // kv.heads
        partials = Partials.empty(budget.tail, q)
        arguments = (
            kv.bias, starts, jobs, filed, *partials, scale, q.shape[0] * q.shape[1],
            kv.heads, group, kv.head_dim, *Tile.of(config.rows, group), config.job_size,
        )  # fmt: skip
        if config.kernel == "gluon":
            pages = tiles(kv.pages.view(-1, kv.head_dim), [BLOCK_TOKENS, kv.head_dim])
            hopper_tail[(most_jobs,)](q, pages, *arguments, config.stages)
        else:
            _block_tail[(most_jobs,)](q, kv.page_tiles(), *arguments, num_stages=config.stages)
        return partials

    def starting_points(self) -> list[Config]:
        gluon = BlockTailConfig(kernel="gluon", stages=1)
        return [BlockTailConfig(), gluon, gluon.but(job_size=32), gluon.but(job_size=128), gluon.but(stages=2)]
