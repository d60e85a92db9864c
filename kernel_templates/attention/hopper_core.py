"""Core and dense attention for Hopper, in Gluon: one warp loads, and two warpgroups compute.

The warpgroups never wait for each other, and each takes a page's softmax under the previous page's second product.
The tail's partial results are merged between pages, which hides their trip from memory. The softmax is unshifted:
the kernel leaves each row's sum of weights in `totals`, and the Triton kernel redoes any tile that is out of range.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from nosa_tune.kernel_templates.attention.reference import Partials
from nosa_tune.kernel_templates.batch import Batch, load_query_block
from nosa_tune.kernel_templates.budget import Budget
from nosa_tune.kernel_templates.hopper import load_tile, mma_layout, new_barriers, retire, row_layout, tile_rows, tiles
from nosa_tune.kernel_templates.layout import BLOCK, BLOCK_TOKENS, LayerKV
from nosa_tune.kernel_templates.tiles import Tile
from nosa_tune.kernel_templates.workload import multiprocessors

ROWS = gl.constexpr(64)  # per warpgroup. Its queries are as large as a page's keys, so they share their buffers.


@gluon.jit
def _locate(work: gl.tuple, tile: gl.tensor, SHAPE: gl.constexpr) -> gl.tuple:
    """Tiles run KV head by KV head, so that its pages stay in L2, and from the last query block, the longest."""
    table, tiles_per_head, _shared, budget_total, tail_size, parts = work
    TOKENS: gl.constexpr = 2 * ROWS // SHAPE[2]
    head, nth = tile // tiles_per_head, tiles_per_head - 1 - tile % tiles_per_head
    query_block, skipped = nth // (BLOCK // TOKENS), nth % (BLOCK // TOKENS) * TOKENS
    first_row, position, count, first_block = load_query_block(table, query_block)
    selects = position // BLOCK >= budget_total
    earlier = gl.where(selects, budget_total - 1 - tail_size, position // BLOCK)
    listed = (query_block * SHAPE[0] + head) * (budget_total - 1)
    tokens = (first_row, position, count, skipped)
    return head, tokens, first_block * SHAPE[0] + head, listed, earlier, gl.where(selects, parts, 0)


@gluon.jit
def _claim(ring: gl.tuple, step: gl.tensor, BYTES: gl.constexpr) -> gl.tuple:
    """Waits until both warpgroups are done with the buffers that this step reuses."""
    keys, values, biases, filled, freed = ring
    stage = step % keys.shape[0]
    mbarrier.wait(freed.index(stage), (step // keys.shape[0] & 1) ^ 1)
    mbarrier.expect(filled.index(stage), BYTES)
    return keys.index(stage), values.index(stage), biases.index(stage), filled.index(stage)


@gluon.jit
def _await(ring: gl.tuple, step: gl.tensor) -> gl.tensor:
    """Waits until this step's buffers are filled, and returns their index."""
    STAGES: gl.constexpr = ring[0].shape[0]
    mbarrier.wait(ring[3].index(step % STAGES), step // STAGES & 1)
    return step % STAGES


@gluon.jit
def _load(
    work: gl.tuple, ring: gl.tuple, q: tma.tensor_descriptor, pages: tma.tensor_descriptor,
    bias: tma.tensor_descriptor, SHAPE: gl.constexpr, SPARSE: gl.constexpr,
) -> None:  # fmt: skip
    """The loading warp. For each tile it puts into the ring its queries, its own page, and its earlier pages."""
    PAGE_BYTES: gl.constexpr = 2 * pages.block_type.nbytes
    step = 0
    for tile in range(gl.program_id(0), work[1] * SHAPE[0], gl.num_programs(0)):
        head, tokens, first_page, listed, earlier, _parts = _locate(work, tile, SHAPE)
        first_row, position, count, skipped = tokens
        if skipped < count:
            first, second, _unused, done = _claim(ring, step, PAGE_BYTES)
            row, column = first_row + skipped, head * SHAPE[1]
            load_tile(q, [row, column, 0], done, first.reshape(q.block_shape))
            load_tile(q, [row + ROWS // SHAPE[2], column, 0], done, second.reshape(q.block_shape))
            step += 1
            for index in range(-1, earlier):
                if SPARSE:
                    block = gl.load(work[2] + listed + index, index >= 0, position // BLOCK)
                else:
                    block = gl.where(index >= 0, index, position // BLOCK)
                page = first_page + block * SHAPE[0]
                keys, values, biases, filled = _claim(ring, step, PAGE_BYTES + SPARSE * bias.block_type.nbytes)
                load_tile(pages, [2 * page * BLOCK, 0], filled, keys)
                load_tile(pages, [(2 * page + 1) * BLOCK, 0], filled, values)
                if SPARSE:
                    load_tile(bias, [page * BLOCK], filled, biases)
                step += 1


@gluon.jit
def _start_products(queries: gl.tensor, ring: gl.tuple, stage: gl.tensor) -> gl.base_value:
    nothing = gl.zeros([ROWS, BLOCK], gl.float32, mma_layout(BLOCK))
    return hopper.warpgroup_mma(queries, ring[0].index(stage).permute((1, 0)), nothing, use_acc=False, is_async=True)


@gluon.jit
def _weigh(
    pending: gl.base_value, ring: gl.tuple, stage: gl.tensor, scale: float, SPARSE: gl.constexpr, BEHIND: gl.constexpr
) -> gl.tensor:
    """A page's weights, once its products are done. BEHIND later products may still be running."""
    if SPARSE:
        bias = ring[2].index(stage).load(gl.SliceLayout(0, mma_layout(BLOCK)))
    logits = hopper.warpgroup_mma_wait(BEHIND, [pending]) * scale
    if SPARSE:
        logits += bias[None, :]
    return gl.exp2(logits)


@gluon.jit
def _as_operand(weights: gl.tensor, values: gl.shared_memory_descriptor) -> gl.tensor:
    return gl.convert_layout(weights.to(values.dtype), gl.DotOperandLayout(0, mma_layout(values.shape[2]), 2))


@gluon.jit
def _weigh_own_page(
    queries: gl.tensor, ring: gl.tuple, step: gl.tensor, positions: gl.tensor, written: gl.tensor, scale: float,
    SPARSE: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Causal weights. `written` is the number of slots that hold a token, or 0 if all do."""
    stage = _await(ring, step)
    if written != 0:  # the other slots may hold NaN, which a weight of 0 would not cancel
        values = ring[1].index(stage)
        keep = gl.arange(0, BLOCK, gl.SliceLayout(1, row_layout(values.shape[1])))[:, None] < written
        values.store(gl.where(keep, values.load(row_layout(values.shape[1])), 0.0))
        hopper.fence_async_shared()
    weights = _weigh(_start_products(queries, ring, stage), ring, stage, scale, SPARSE, 0)
    key = gl.arange(0, BLOCK, gl.SliceLayout(0, mma_layout(BLOCK)))
    return gl.where(key[None, :] <= (positions % BLOCK)[:, None], weights, 0.0)


@gluon.jit
def _compute(common: gl.tuple, NTH: gl.constexpr, SHAPE: gl.constexpr, SPARSE: gl.constexpr) -> None:
    """The NTH computing warpgroup: its half of each tile."""
    work, ring, buffers, part_out, part_lse, out, totals, scale, all_tokens = common
    _keys, values, _biases, _filled, freed = ring
    part, part_filled = buffers[0].index(NTH), buffers[1].index(NTH)
    STAGES: gl.constexpr = values.shape[0]
    DIM: gl.constexpr = values.shape[2]
    ACC: gl.constexpr = mma_layout(DIM)
    step, merged = 0, 0
    for tile in range(gl.program_id(0), work[1] * SHAPE[0], gl.num_programs(0)):
        head, tokens, _first_page, _listed, earlier, parts = _locate(work, tile, SHAPE)
        first_row, position, count, skipped = tokens
        if skipped < count:
            skipped += NTH * ROWS // SHAPE[2]
            mine = (first_row, position, count, skipped)
            rows, positions, real = tile_rows(head, mine, ROWS, SHAPE, mma_layout(BLOCK))
            queries = ring[NTH].index(_await(ring, step)).load(gl.DotOperandLayout(0, mma_layout(BLOCK), 2))
            weights = _weigh_own_page(queries, ring, step + 1, positions, (position + count) % BLOCK, scale, SPARSE)
            mbarrier.arrive(freed.index(step % STAGES))
            total, operand = gl.sum(weights, 1), _as_operand(weights, values)
            acc = gl.zeros([ROWS, DIM], gl.float32, ACC)
            step += 1  # from here on, the step whose weights are in `operand`

            # Each round asks for one partial result, works through its share of the pages, and then merges it.
            rounds, own_step = gl.maximum(parts, 1), step
            for nth in range(rounds):
                if SPARSE:
                    corner = [nth * all_tokens + first_row + skipped, head * SHAPE[1], 0]
                    mbarrier.expect(part_filled, part_out.block_type.nbytes, pred=parts > 0)
                    load_tile(part_out, corner, part_filled, part.reshape(part_out.block_shape), pred=parts > 0)
                    lse = gl.load(part_lse + nth * all_tokens * SHAPE[0] * SHAPE[1] + rows, parts > 0)
                end = own_step + (nth + 1) * earlier // rounds
                for held in range(step, end):
                    stage = _await(ring, held + 1)
                    products = _start_products(queries, ring, stage)
                    adding = hopper.warpgroup_mma(operand, values.index(held % STAGES), acc, is_async=True)
                    next_weights = _weigh(products, ring, stage, scale, SPARSE, 1)
                    total += gl.sum(next_weights, 1)
                    _await(ring, held + 1)  # long since true, but its branch stops ptxas from delaying the softmax
                    acc, _, total, next_weights = hopper.warpgroup_mma_wait(0, [adding, operand, total, next_weights])
                    mbarrier.arrive(freed.index(held % STAGES))
                    operand = _as_operand(next_weights, values)
                step = end
                if SPARSE:  # noqa: SIM102 (this one is decided at compile time)
                    if parts > 0:
                        mbarrier.wait(part_filled, merged & 1)
                        total += gl.exp2(lse)
                        acc += gl.convert_layout(gl.exp2(lse), gl.SliceLayout(1, ACC))[:, None] * part.load(ACC)
                        merged += 1
            adding = hopper.warpgroup_mma(operand, values.index(step % STAGES), acc, is_async=True)
            acc, operand = hopper.warpgroup_mma_wait(0, [adding, operand])
            mbarrier.arrive(freed.index(step % STAGES))
            step += 1

            gl.store(totals + rows, total, real)
            part.store((acc * gl.convert_layout(1.0 / total, gl.SliceLayout(1, ACC))[:, None]).to(part.dtype))
            out_rows, _positions, out_real = tile_rows(head, mine, ROWS, SHAPE, row_layout(DIM))
            at = out_rows.to(gl.int64)[:, None] * DIM + gl.arange(0, DIM, gl.SliceLayout(0, row_layout(DIM)))[None, :]
            gl.store(out + at, part.load(row_layout(DIM)), out_real[:, None])


@gluon.jit(do_not_specialize=["tiles_per_head", "budget_total", "tail_size", "parts", "all_tokens"])
def _attend(
    q: tma.tensor_descriptor, pages: tma.tensor_descriptor, bias: tma.tensor_descriptor, shared: gl.tensor,
    part_out: tma.tensor_descriptor, part_lse: gl.tensor, out: gl.tensor, totals: gl.tensor, table: gl.tensor,
    scale: float, tiles_per_head: int, budget_total: int, tail_size: int, parts: int, all_tokens: int,
    KV_HEADS: gl.constexpr, GROUP: gl.constexpr, HEADS: gl.constexpr, SPARSE: gl.constexpr, STAGES: gl.constexpr,
) -> None:  # fmt: skip
    """One program per multiprocessor, each taking tiles of 128 rows of one KV head in turn."""
    DIM: gl.constexpr = pages.block_shape[1]
    SHAPE: gl.constexpr = (KV_HEADS, GROUP, HEADS)
    filled, freed, part_filled = new_barriers(STAGES, 1), new_barriers(STAGES, 2), new_barriers(2, 1)
    keys = gl.allocate_shared_memory(pages.dtype, [STAGES, BLOCK, DIM], pages.layout)
    values = gl.allocate_shared_memory(pages.dtype, [STAGES, BLOCK, DIM], pages.layout)
    biases = gl.allocate_shared_memory(gl.float32, [STAGES, BLOCK], bias.layout)
    part = gl.allocate_shared_memory(pages.dtype, [2, ROWS, DIM], pages.layout)

    work, ring = (table, tiles_per_head, shared, budget_total, tail_size, parts), (keys, values, biases, filled, freed)
    common = (work, ring, (part, part_filled), part_out, part_lse, out, totals, scale, all_tokens)
    gl.warp_specialize(
        [
            (_compute, (common, 0, SHAPE, SPARSE)),
            (_compute, (common, 1, SHAPE, SPARSE)),
            (_load, (work, ring, q, pages, bias, SHAPE, SPARSE)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[232, 40],
    )
    retire(filled)
    retire(freed)
    retire(part_filled)


def attend_unshifted(
    stages: int, q: Tensor, kv: LayerKV, batch: Batch, scale: float, out: Tensor,
    shared: Tensor | None = None, budget: Budget | None = None, tail: Partials | None = None,
) -> Tensor:  # fmt: skip
    """Writes `out` and returns `totals` [tokens, q_heads]. With no `shared` blocks it is dense attention."""
    group = q.shape[1] // kv.heads
    tile = Tile.of(2 * ROWS.value, group)
    half_tile = [tile.tokens // 2, tile.heads, kv.head_dim]
    totals = q.new_empty(q.shape[:2], dtype=torch.float32)
    # Arguments that the kernel will not read still need a tensor of their type.
    parts = 0 if tail is None else len(tail.out)
    part_out, part_lse = (tail.out.flatten(0, 1), tail.lse) if tail and parts else (q, totals)
    total, tail_size = (budget.total, budget.tail) if budget else (batch.blocks, 0)
    _attend[(multiprocessors(q.device),)](
        tiles(q, half_tile), tiles(kv.pages.view(-1, kv.head_dim), [BLOCK_TOKENS, kv.head_dim]),
        tiles(kv.bias.view(-1), [BLOCK_TOKENS], swizzle=0), batch.table if shared is None else shared,
        tiles(part_out, half_tile), part_lse, out, totals, batch.table,
        scale, len(batch.table) * tile.per_block, total, tail_size, parts, len(q),
        kv.heads, group, tile.heads, shared is not None, stages, num_warps=4,
    )  # fmt: skip
    return totals
