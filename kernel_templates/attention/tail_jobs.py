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
    """Returns a job's page, and where its picks start and end in `filed`. A spare job has none.

    A page's number is its physical block * KV heads + its head.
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
    offsets = (token * KV_HEADS + head) * tail_size + part
    block = tl.load(tail + offsets, pick < size, -1)
    is_real = block >= 0
    first_slot = tl.load(slots + token, is_real, 0) - tl.load(positions + token, is_real, 0)
    block += (first_slot // BLOCK).to(tl.int32)  # now an entry of the block table
    pick_counter = per_bin + head * (bins // KV_HEADS) + token // segment * blocks + block
    job_counter = pick_counter + bins

    if COUNTING:
        place = tl.atomic_add(pick_counter + 1, 1, is_real, sem="relaxed")
        tl.atomic_add(job_counter + 1, 1, is_real & (place % job_size == 0), sem="relaxed")
        tl.store(places + offsets, place, is_real)
    else:
        place = tl.load(places + offsets, is_real, 0)
        index = tl.load(pick_counter, is_real) + place
        opens_job = is_real & (place % job_size == 0)
        tl.store(filed + index, token << 16 | part, is_real)
        job = jobs + 3 * (
            tl.load(job_counter, opens_job) - tl.load(per_bin + bins) + place // job_size
        )
        tl.store(job, tl.load(block_table + block, opens_job) * KV_HEADS + head, opens_job)
        tl.store(job + 1, index, opens_job)
        tl.store(
            job + 2, tl.minimum(index + job_size, tl.load(pick_counter + 1, opens_job)), opens_job
        )


def make_jobs(
    tail: Tensor, kv: KVView, batch: Batch, segment: int, job_size: int
) -> tuple[Tensor, Tensor]:
    """Returns `jobs` for `load_job`, and `filed`, which has the picks in the jobs' order.

    A pick is its token << 16 | its place in that token's tail.
    """
    (tokens, heads, tail_size) = tail.shape
    blocks = len(kv.block_table)
    size = tokens * tail_size
    bins = heads * triton.cdiv(tokens, segment) * blocks
    reachable_bins = 0
    for rows, piece in batch:
        segments = triton.cdiv(rows.stop, segment) - rows.start // segment
        reachable_bins += heads * segments * blocks_for(piece.stop)
    jobs = tail.new_zeros(tail.numel() // job_size + min(reachable_bins, tail.numel()), 3)
    counts = tail.new_zeros(1 + 2 * bins)
    places = torch.empty_like(tail)
    filed = torch.empty_like(tail)

    def run_pass(per_bin: Tensor, *, counting: bool) -> None:
        _sort_picks[(triton.cdiv(size, WIDTH.value), heads)](
            tail=tail,
            slots=batch.slots,
            positions=batch.positions,
            block_table=kv.block_table,
            places=places,
            per_bin=per_bin,
            jobs=jobs,
            filed=filed,
            size=size,
            tail_size=tail_size,
            segment=segment,
            job_size=job_size,
            blocks=blocks,
            bins=bins,
            KV_HEADS=heads,
            COUNTING=counting,
            enable_fp_fusion=True,
        )

    run_pass(counts, counting=True)
    run_pass(counts.cumsum(0, dtype=torch.int32), counting=False)
    return jobs, filed
