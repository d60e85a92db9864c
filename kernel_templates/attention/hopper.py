"""Core and dense attention for Hopper, in Gluon: one warp loads pages, and two warpgroups compute on them.

The warpgroups never wait for each other, so one's softmax runs under another's products. The tail's partial results
are merged between pages, which hides their trip from memory. The softmax is unshifted: the kernel leaves each row's
sum of weights in `totals`, and the Triton kernel then redoes any tile whose sums left the safe range.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from nosa_tune.kernel_templates.attention.reference import Partials
from nosa_tune.kernel_templates.attention.tile_config import TileConfig
from nosa_tune.kernel_templates.batch import Batch, load_query_block
from nosa_tune.kernel_templates.budget import Budget
from nosa_tune.kernel_templates.layout import BLOCK, BLOCK_TOKENS, LayerKV
from nosa_tune.kernel_templates.tiles import Tile
from nosa_tune.kernel_templates.workload import multiprocessors

WARPGROUPS = gl.constexpr(2)


@gluon.constexpr_function
def _mma_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 16])


@gluon.constexpr_function
def _row_layout(dim: int) -> gl.BlockedLayout:
    """Sixteen bytes per thread, along the rows."""
    return gl.BlockedLayout([1, 8], [256 // dim, dim // 8], [4, 1], [1, 0])


@gluon.jit
def _locate(work: gl.tuple, tile: gl.tensor, KV_HEADS: gl.constexpr, TOKENS: gl.constexpr) -> gl.tuple:
    """Tiles run KV head by KV head, so that its pages stay in L2, and from the last query block, the longest."""
    table, query_blocks, shared, budget_total, tail_size, parts = work
    tiles_per_head = query_blocks * (BLOCK // TOKENS)
    head, nth = tile // tiles_per_head, tiles_per_head - 1 - tile % tiles_per_head
    query_block, skipped = nth // (BLOCK // TOKENS), nth % (BLOCK // TOKENS) * TOKENS
    first_row, position, count, first_block = load_query_block(table, query_block)
    own = position // BLOCK
    selects = own >= budget_total
    earlier = gl.where(selects, budget_total - 1 - tail_size, own)
    listed = (query_block * KV_HEADS + head) * (budget_total - 1)
    tokens = (first_row, position, count, skipped)
    return head, tokens, first_block * KV_HEADS + head, listed, earlier, gl.where(selects, parts, 0)


@gluon.jit
def _load_pages(
    work: gl.tuple, ring: gl.tuple, pages: tma.tensor_descriptor, bias: tma.tensor_descriptor,
    KV_HEADS: gl.constexpr, TOKENS: gl.constexpr, SPARSE: gl.constexpr,
) -> None:  # fmt: skip
    """The loading warp: each tile's own page and then its earlier ones, into a ring of buffers."""
    keys, values, biases, filled, freed = ring
    STAGES: gl.constexpr = keys.shape[0]
    step = 0
    for tile in range(gl.program_id(0), work[1] * (BLOCK // TOKENS) * KV_HEADS, gl.num_programs(0)):
        _head, tokens, first_page, listed, earlier, _parts = _locate(work, tile, KV_HEADS, TOKENS)
        _first_row, position, count, skipped = tokens
        for index in range(-1, gl.where(skipped < count, earlier, -1)):
            if SPARSE:
                block = gl.load(work[2] + listed + index, index >= 0, position // BLOCK)
            else:
                block = gl.where(index >= 0, index, position // BLOCK)
            page, stage = first_page + block * KV_HEADS, step % STAGES
            barrier = filled.index(stage)
            mbarrier.wait(freed.index(stage), (step // STAGES & 1) ^ 1)
            mbarrier.expect(barrier, 2 * pages.block_type.nbytes + SPARSE * bias.block_type.nbytes)
            tma.async_copy_global_to_shared(pages, [2 * page * BLOCK, 0], barrier, keys.index(stage))
            tma.async_copy_global_to_shared(pages, [(2 * page + 1) * BLOCK, 0], barrier, values.index(stage))
            if SPARSE:
                tma.async_copy_global_to_shared(bias, [page * BLOCK], barrier, biases.index(stage))
            step += 1


@gluon.jit
def _absorb_page(
    queries: gl.base_value, ring: gl.tuple, step: gl.tensor, scale: float, last_key: gl.tensor,
    total: gl.tensor, acc: gl.tensor, SPARSE: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:  # fmt: skip
    """Adds the ring's next page, up to each row's `last_key` if that is given, and hands the buffer back."""
    keys, values, biases, filled, freed = ring
    LOGITS: gl.constexpr = _mma_layout(BLOCK)
    stage = step % keys.shape[0]
    mbarrier.wait(filled.index(stage), step // keys.shape[0] & 1)
    logits = gl.zeros([acc.shape[0], BLOCK], gl.float32, LOGITS)
    pending = hopper.warpgroup_mma(queries, keys.index(stage).permute((1, 0)), logits, use_acc=False, is_async=True)
    if SPARSE:
        key_bias = biases.index(stage).load(gl.SliceLayout(0, LOGITS))
    logits = hopper.warpgroup_mma_wait(0, [pending]) * scale
    if SPARSE:
        logits += key_bias[None, :]
    weights = gl.exp2(logits)
    if last_key is not None:
        weights = gl.where(gl.arange(0, BLOCK, gl.SliceLayout(0, LOGITS))[None, :] <= last_key[:, None], weights, 0.0)
    operand = gl.convert_layout(weights.to(values.dtype), gl.DotOperandLayout(0, acc.type.layout, 2))
    pending = hopper.warpgroup_mma(operand, values.index(stage), acc, is_async=True)
    total += gl.sum(weights, 1)
    acc = hopper.warpgroup_mma_wait(0, [pending])
    mbarrier.arrive(freed.index(stage))
    return total, acc


@gluon.jit
def _clear_unwritten_values(ring: gl.tuple, step: gl.tensor, written: gl.tensor) -> None:
    """A slot past the sequence's end may hold NaN, which a weight of 0 would not cancel."""
    _keys, values, _biases, filled, _freed = ring
    LAYOUT: gl.constexpr = _row_layout(values.shape[2])
    stage = step % values.shape[0]
    mbarrier.wait(filled.index(stage), step // values.shape[0] & 1)
    keep = gl.arange(0, BLOCK, gl.SliceLayout(1, LAYOUT))[:, None] < written
    values.index(stage).store(gl.where(keep, values.index(stage).load(LAYOUT), 0.0))
    hopper.fence_async_shared()


@gluon.jit
def _rows(
    head: gl.tensor, tokens: gl.tuple, ROWS: gl.constexpr, SHAPE: gl.constexpr, LAYOUT: gl.constexpr
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """As `locate_tile` gives them: each row's index in q, its position, and whether it is real."""
    KV_HEADS: gl.constexpr = SHAPE[0]
    GROUP: gl.constexpr = SHAPE[1]
    HEADS: gl.constexpr = SHAPE[2]
    first_row, position, count, skipped = tokens
    lane = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    token, member = skipped + lane // HEADS, lane % HEADS
    real = (token < count) & (member < GROUP)
    token, member = gl.minimum(token, count - 1), gl.minimum(member, GROUP - 1)
    return ((first_row + token) * KV_HEADS + head) * GROUP + member, position + token, real


@gluon.jit
def _compute(
    common: gl.tuple, NTH: gl.constexpr, SHAPE: gl.constexpr, TOKENS: gl.constexpr,
    SPARSE: gl.constexpr, Q_IN_REGISTERS: gl.constexpr,
) -> None:  # fmt: skip
    """The NTH computing warpgroup: its share of each tile's rows."""
    work, ring, buffers, q, part_out, part_lse, out, totals, scale, all_tokens = common
    staging, part, part_filled = buffers[0].index(NTH), buffers[1].index(NTH), buffers[2].index(NTH)
    ROWS: gl.constexpr = staging.shape[0]
    DIM: gl.constexpr = staging.shape[1]
    ACC: gl.constexpr = _mma_layout(DIM)
    LOGITS: gl.constexpr = _mma_layout(BLOCK)
    PLAIN: gl.constexpr = _row_layout(DIM)
    channel = gl.arange(0, DIM, gl.SliceLayout(0, PLAIN))[None, :]
    step, merged = 0, 0
    for tile in range(gl.program_id(0), work[1] * (BLOCK // TOKENS) * SHAPE[0], gl.num_programs(0)):
        head, tokens, _first_page, _listed, earlier, parts = _locate(work, tile, SHAPE[0], TOKENS)
        first_row, position, count, skipped = tokens
        if skipped < count:
            skipped += NTH * ROWS // SHAPE[2]
            mine = (first_row, position, count, skipped)
            plain_rows = _rows(head, mine, ROWS, SHAPE, PLAIN)[0]
            staging.store(gl.load(q + plain_rows.to(gl.int64)[:, None] * DIM + channel))
            hopper.fence_async_shared()
            queries = staging.load(gl.DotOperandLayout(0, LOGITS, 2)) if Q_IN_REGISTERS else staging

            rows, positions, real = _rows(head, mine, ROWS, SHAPE, LOGITS)
            total = gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, LOGITS))
            acc = gl.zeros([ROWS, DIM], gl.float32, ACC)
            if (position + count) % BLOCK != 0:
                _clear_unwritten_values(ring, step, (position + count) % BLOCK)
            total, acc = _absorb_page(queries, ring, step, scale, positions % BLOCK, total, acc, SPARSE)
            step += 1

            # Each round asks for one partial result, works through its share of the pages, and then merges it.
            rounds, first_step = gl.maximum(parts, 1), step
            for nth in range(rounds):
                if SPARSE:
                    mbarrier.expect(part_filled, part_out.block_type.nbytes, pred=parts > 0)
                    corner = [nth * all_tokens + first_row + skipped, head * SHAPE[1], 0]
                    tma.async_copy_global_to_shared(part_out, corner, part_filled, part, pred=parts > 0)
                    lse = gl.load(part_lse + nth * all_tokens * SHAPE[0] * SHAPE[1] + rows, parts > 0)
                end = first_step + (nth + 1) * earlier // rounds
                for page_step in range(step, end):
                    total, acc = _absorb_page(queries, ring, page_step, scale, None, total, acc, SPARSE)
                step = end
                if SPARSE:
                    if parts > 0:
                        mbarrier.wait(part_filled, merged & 1)
                        weight = gl.exp2(lse)
                        total += weight
                        acc += gl.convert_layout(weight, gl.SliceLayout(1, ACC))[:, None] * part.reshape(
                            [ROWS, DIM]
                        ).load(ACC)
                        merged += 1

            gl.store(totals + rows, total, real)
            staging.store((acc * gl.convert_layout(1.0 / total, gl.SliceLayout(1, ACC))[:, None]).to(staging.dtype))
            plain_rows, _positions, plain_real = _rows(head, mine, ROWS, SHAPE, PLAIN)
            gl.store(out + plain_rows.to(gl.int64)[:, None] * DIM + channel, staging.load(PLAIN), plain_real[:, None])


@gluon.jit(do_not_specialize=["query_blocks", "budget_total", "tail_size", "parts", "all_tokens"])
def _attend(
    q: gl.tensor, pages: tma.tensor_descriptor, bias: tma.tensor_descriptor, shared: gl.tensor,
    part_out: tma.tensor_descriptor, part_lse: gl.tensor, out: gl.tensor, totals: gl.tensor, table: gl.tensor,
    scale: float, query_blocks: int, budget_total: int, tail_size: int, parts: int, all_tokens: int,
    KV_HEADS: gl.constexpr, GROUP: gl.constexpr, TOKENS: gl.constexpr, HEADS: gl.constexpr, SPARSE: gl.constexpr,
    STAGES: gl.constexpr, Q_IN_REGISTERS: gl.constexpr,
) -> None:  # fmt: skip
    """One program per multiprocessor, each taking tiles of TOKENS tokens and one KV head in turn."""
    DIM: gl.constexpr = pages.block_shape[1]
    ROWS: gl.constexpr = TOKENS * HEADS // WARPGROUPS
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    freed = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    part_filled = gl.allocate_shared_memory(gl.int64, [WARPGROUPS, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(filled.index(stage), 1)
        mbarrier.init(freed.index(stage), WARPGROUPS)
    for nth in gl.static_range(WARPGROUPS):
        mbarrier.init(part_filled.index(nth), 1)
    keys = gl.allocate_shared_memory(pages.dtype, [STAGES, BLOCK, DIM], pages.layout)
    values = gl.allocate_shared_memory(pages.dtype, [STAGES, BLOCK, DIM], pages.layout)
    biases = gl.allocate_shared_memory(gl.float32, [STAGES, BLOCK], bias.layout)
    staging = gl.allocate_shared_memory(pages.dtype, [WARPGROUPS, ROWS, DIM], pages.layout)
    part = gl.allocate_shared_memory(pages.dtype, [WARPGROUPS, ROWS // HEADS, HEADS, DIM], part_out.layout)

    work = (table, query_blocks, shared, budget_total, tail_size, parts)
    ring = (keys, values, biases, filled, freed)
    common = (work, ring, (staging, part, part_filled), q, part_out, part_lse, out, totals, scale, all_tokens)
    SHAPE: gl.constexpr = (KV_HEADS, GROUP, HEADS)
    gl.warp_specialize(
        [
            (_compute, (common, 0, SHAPE, TOKENS, SPARSE, Q_IN_REGISTERS)),
            (_compute, (common, 1, SHAPE, TOKENS, SPARSE, Q_IN_REGISTERS)),
            (_load_pages, (work, ring, pages, bias, KV_HEADS, TOKENS, SPARSE)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[240, 24],
    )


def _tiles(tensor: Tensor, shape: list[int], swizzle: int = 128) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(tensor, shape, gl.NVMMASharedLayout(swizzle, 8 * tensor.itemsize, len(shape)))


def attend_unshifted(
    config: TileConfig, q: Tensor, kv: LayerKV, batch: Batch, scale: float, out: Tensor,
    shared: Tensor | None = None, budget: Budget | None = None, tail: Partials | None = None,
) -> Tensor:  # fmt: skip
    """Writes `out` and returns `totals` [tokens, q_heads]. With no `shared` blocks it is dense attention."""
    group = q.shape[1] // kv.heads
    tile = Tile.of(config.rows, group)
    totals = q.new_empty(q.shape[:2], dtype=torch.float32)
    parts = 0 if tail is None else len(tail.out)
    part_out, part_lse = (tail.out.flatten(0, 1), tail.lse) if tail and parts else (q, totals)
    _attend[(multiprocessors(q.device),)](
        q, _tiles(kv.pages.view(-1, kv.head_dim), [BLOCK_TOKENS, kv.head_dim]),
        _tiles(kv.bias.view(-1), [BLOCK_TOKENS], swizzle=0), batch.table if shared is None else shared,
        _tiles(part_out, [tile.tokens // WARPGROUPS.value, tile.heads, kv.head_dim]), part_lse, out, totals, batch.table,
        scale, len(batch.table), budget.total if budget else batch.blocks, budget.tail if budget else 0, parts, len(q),
        kv.heads, group, *tile, shared is not None, config.stages, config.q_in_registers, num_warps=4,
    )  # fmt: skip
    return totals
