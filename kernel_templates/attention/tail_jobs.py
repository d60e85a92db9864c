"""A counting sort of the tail's picks into *jobs*: one page, and some of the tokens that picked it.

Picks fall into *bins* by KV head, then *segment* of consecutive tokens, then page, and jobs run in
that order. The programs that run together thus read one segment's queries, which stay in L2.
Otherwise each pick would fetch its queries from memory, which takes as long as writing its result.

Within a bin the atomics decide the order. That affects no result, because each row of a tile is
computed on its own.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nosa_tune.kernel_templates.cache.address import BLOCK
from nosa_tune.kernel_templates.cache.batch import Batch
from nosa_tune.kernel_templates.cache.view import KVView, blocks_for

WIDTH = tl.constexpr(512)  # picks per program
SIZES = ["size", "tail_size", "segment", "job_size", "blocks", "bins"]


@triton.jit
def load_job(jobs: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Its page, as home * KV heads + head, and where its picks start and end in `filed`.

    A spare job has none.
    """
    return tl.load(jobs + 3 * index), tl.load(jobs + 3 * index + 1), tl.load(jobs + 3 * index + 2)


@triton.jit(do_not_specialize=SIZES)
def _sort_picks(
    tail: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    block_table: tl.tensor,
    places: tl.tensor,
    per_bin: tl.tensor,
    jobs: tl.tensor,
    filed: tl.tensor,
    size: int,
    tail_size: int,
    segment: int,
    job_size: int,
    blocks: int,
    bins: int,
    KV_HEADS: tl.constexpr,
    COUNTING: tl.constexpr,
) -> None:
    """One program: WIDTH of one KV head's `size` picks.

    `per_bin` is a 0, then a number for each bin's picks, then one for each bin's jobs. The first
    pass counts them there, and gives each pick its place in its bin. The second takes their running
    sum, and files picks and jobs.
    """
    head = tl.program_id(1)
    pick = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    token = pick // tail_size
    part = pick % tail_size
    at = (token * KV_HEADS + head) * tail_size + part
    block = tl.load(tail + at, pick < size, -1)
    real = block >= 0
    block += ((tl.load(slots + token, real, 0) - tl.load(positions + token, real, 0)) // BLOCK).to(
        tl.int32
    )
    of_picks = per_bin + head * (bins // KV_HEADS) + token // segment * blocks + block
    of_jobs = of_picks + bins

    if COUNTING:
        place = tl.atomic_add(of_picks + 1, 1, real, sem="relaxed")
        tl.atomic_add(of_jobs + 1, 1, real & (place % job_size == 0), sem="relaxed")
        tl.store(places + at, place, real)
    else:
        place = tl.load(places + at, real, 0)
        index = tl.load(of_picks, real) + place
        opens = real & (place % job_size == 0)
        tl.store(filed + index, token << 16 | part, real)
        job = jobs + 3 * (tl.load(of_jobs, opens) - tl.load(per_bin + bins) + place // job_size)
        tl.store(job, tl.load(block_table + block, opens) * KV_HEADS + head, opens)
        tl.store(job + 1, index, opens)
        tl.store(job + 2, tl.minimum(index + job_size, tl.load(of_picks + 1, opens)), opens)


def make_jobs(
    tail: Tensor, kv: KVView, batch: Batch, segment: int, job_size: int
) -> tuple[Tensor, Tensor]:
    """`jobs` for `load_job`, and `filed`: each pick as its token << 16 | its place in that token's
    tail.
    """
    (tokens, heads, tail_size) = tail.shape
    blocks = len(kv.block_table)
    size = tokens * tail_size
    bins = heads * triton.cdiv(tokens, segment) * blocks
    reachable_bins = heads * sum(
        (triton.cdiv(rows.stop, segment) - rows.start // segment) * blocks_for(piece.stop)
        for rows, piece in batch
    )
    jobs = tail.new_zeros(tail.numel() // job_size + min(reachable_bins, tail.numel()), 3)
    counts = tail.new_zeros(1 + 2 * bins)
    places = torch.empty_like(tail)
    filed = torch.empty_like(tail)

    def run_pass(per_bin: Tensor, *, counting: bool) -> None:
        _sort_picks[(triton.cdiv(size, WIDTH.value), heads)](
            tail,
            batch.slots,
            batch.positions,
            kv.block_table,
            places,
            per_bin,
            jobs,
            filed,
            size,
            tail_size,
            segment,
            job_size,
            blocks,
            bins,
            heads,
            counting,
            enable_fp_fusion=True,
        )

    run_pass(counts, counting=True)
    run_pass(counts.cumsum(0, dtype=torch.int32), counting=False)
    return jobs, filed
