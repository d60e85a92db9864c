"""The block-major tail for Hopper, in Gluon.

Unlike Triton's pipeliner, it keeps gathered queries in flight.

A wgmma result gives a thread every fourth pair of channels, which is too narrow to store. Shuffling
the values' channels once per job makes those pairs neighbours, so results go from registers to
memory. With no shared memory to pass them through, a multiprocessor has room for four programs.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from nosa_tune.kernel_templates.attention.tail_jobs import load_job
from nosa_tune.kernel_templates.cache.address import BLOCK, Strided, locate
from nosa_tune.kernel_templates.hopper import (
    load_gathered,
    load_part,
    mma_layout,
    new_barriers,
    page_layout,
    row_layout,
)
from nosa_tune.utils.fingerprint import settle_cache_keys

ROWS = gl.constexpr(64)


class TailJob(NamedTuple):
    """The picks of one page, which are in `filed` before `end`, and the page's KV head."""

    filed: gl.tensor
    end: gl.tensor
    head: gl.tensor


@gluon.constexpr_function
def _store_layout(dim: int) -> gl.DistributedLinearLayout:
    """The accumulator's layout after `_shuffle`, with eight consecutive channels to a thread."""
    return gl.DistributedLinearLayout(
        reg_bases=[
            [0, 1],
            [0, 2],
            [0, 4],
            *([0, channel] for channel in (32, 64) if channel < dim),
            [8, 0],
        ],
        lane_bases=[[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[ROWS.value, dim],
    )


@gluon.jit
def _shuffle(tile: gl.tensor) -> gl.tensor:
    """Transposes each 4 x 4 pairs of channels. Doing it again undoes it."""
    DIM: gl.constexpr = tile.shape[1]
    return tile.reshape(ROWS, DIM // 32, 4, 4, 2).permute(0, 1, 3, 2, 4).reshape(ROWS, DIM)


@gluon.jit
def _picked_rows(
    job: TailJob,
    index: gl.tensor,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    HEADS: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Returns the rows of the tile that starts at pick `index`.

    For each row, that is its index in q, which partial result it is, and whether it is real.
    """
    lane = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    pick = gl.load(job.filed + gl.minimum(index + lane // HEADS, job.end - 1))
    rows = ((pick >> 16) * KV_HEADS + job.head) * GROUP + gl.minimum(lane % HEADS, GROUP - 1)
    part = pick & 0xFFFF
    is_real = (index + lane // HEADS < job.end) & (lane % HEADS < GROUP)
    return rows, part, is_real


@gluon.jit
def _gather(
    q: gl.tensor, rows: gl.tensor, wanted: gl.tensor, buffer: gl.shared_memory_descriptor
) -> None:
    """Starts loading the given rows of q into the buffer."""
    DIM: gl.constexpr = buffer.shape[1]
    if wanted:
        offsets = (
            rows[:, None] * DIM + gl.arange(0, DIM, gl.SliceLayout(0, row_layout(DIM)))[None, :]
        )
        load_gathered(buffer, q + offsets)
    async_copy.commit_group()


@gluon.jit(do_not_specialize=["part_rows"])
def hopper_tail(
    q: gl.tensor,
    k: tma.tensor_descriptor | Strided,
    v: tma.tensor_descriptor,
    bias: Strided,
    key_scales: Strided,
    jobs: gl.tensor,
    filed: gl.tensor,
    part_out: gl.tensor,
    part_lse: gl.tensor,
    scale: float,
    part_rows: int,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    DIM: gl.constexpr,
    TOKENS: gl.constexpr,
    HEADS: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    """One program: one job's page against its picks, TOKENS at a time.

    Keys in 8 bits come by pointer, and others by descriptor.
    """
    LOGITS: gl.constexpr = mma_layout(BLOCK)
    ACC: gl.constexpr = mma_layout(DIM)
    BY_ROW: gl.constexpr = row_layout(DIM)
    STORE: gl.constexpr = _store_layout(DIM)
    page, first, end = load_job(jobs, gl.program_id(0))
    if first == end:
        return
    job = TailJob(filed, end, page % KV_HEADS)
    physical_block = page // KV_HEADS

    keys = gl.allocate_shared_memory(v.dtype, [BLOCK, DIM], page_layout())
    values = gl.allocate_shared_memory(v.dtype, [BLOCK, DIM], page_layout())
    queries = gl.allocate_shared_memory(v.dtype, [STAGES, ROWS, DIM], page_layout())
    loaded = new_barriers(1, 1).index(0)
    mbarrier.expect(loaded, v.block_type.nbytes * (2 if key_scales is None else 1))
    if key_scales is None:
        load_part(k, physical_block, job.head, loaded, keys)
    load_part(v, physical_block, job.head, loaded, values)
    for ahead in gl.static_range(STAGES):
        start = first + ahead * TOKENS
        first_rows = _picked_rows(job, start, KV_HEADS, GROUP, HEADS, LAYOUT=BY_ROW)[0]
        _gather(q, first_rows, start < end, queries.index(ahead))
    if key_scales is not None:
        place = gl.arange(0, BLOCK, gl.SliceLayout(1, BY_ROW))[:, None]
        integers = gl.load(
            locate(k, physical_block, job.head, place)
            + gl.arange(0, DIM, gl.SliceLayout(0, BY_ROW))[None, :]
        )
        keys.store(
            (integers * gl.load(locate(key_scales, physical_block, job.head, place))).to(keys.dtype)
        )
    key_bias = gl.load(
        locate(bias, physical_block, job.head) + gl.arange(0, BLOCK, gl.SliceLayout(0, LOGITS))
    )[None, :]
    mbarrier.wait(loaded, 0)
    mbarrier.invalidate(loaded)
    values.store(_shuffle(values.load(STORE)))
    hopper.fence_async_shared()

    for index in range(first, end, TOKENS):
        buffer = queries.index((index - first) // TOKENS % STAGES)
        later = index + STAGES * TOKENS
        later_rows = _picked_rows(job, later, KV_HEADS, GROUP, HEADS, LAYOUT=BY_ROW)[0]
        rows, part, is_real = _picked_rows(job, index, KV_HEADS, GROUP, HEADS, LAYOUT=STORE)
        async_copy.wait_group(STAGES - 1)
        logits = gl.zeros([ROWS, BLOCK], gl.float32, LOGITS)
        logits = (
            hopper.warpgroup_mma(buffer, keys.permute((1, 0)), logits, use_acc=False) * scale
            + key_bias
        )
        _gather(q, later_rows, later < end, buffer)

        row_max = gl.max(logits, 1)
        weights = gl.exp2(logits - row_max[:, None])
        row_sum = gl.sum(weights, 1)
        offsets = part * part_rows + rows
        gl.store(
            part_lse + offsets,
            gl.convert_layout(row_max + gl.log2(row_sum), gl.SliceLayout(1, STORE)),
            is_real,
        )
        operand = gl.convert_layout(weights.to(values.dtype), gl.DotOperandLayout(0, ACC, 2))
        out = hopper.warpgroup_mma(
            operand, values, gl.zeros([ROWS, DIM], gl.float32, ACC), use_acc=False
        )
        out = (out * gl.convert_layout(1.0 / row_sum, gl.SliceLayout(1, ACC))[:, None]).to(
            values.dtype
        )
        target = (
            part_out
            + offsets.to(gl.int64)[:, None] * DIM
            + gl.arange(0, DIM, gl.SliceLayout(0, STORE))[None, :]
        )
        out = gl.convert_layout(_shuffle(out), STORE, assert_trivial=True)
        gl.store(target, out, is_real[:, None], cache_modifier=".cs")


settle_cache_keys(__name__)
