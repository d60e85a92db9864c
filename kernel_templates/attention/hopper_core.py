"""Core and dense attention for Hopper, in Gluon: one warp loads, and two warpgroups compute.

The warpgroups never wait for each other, and each takes a page's softmax under the previous page's
second product. The tail's partial results are merged between pages, which hides their trip from
memory. The softmax is unshifted: the kernel leaves each row's sum of weights in `row_sums`, and the
Triton kernel redoes any tile that is out of range.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from nosa_tune.kernel_templates.attention.hopper_ring import (
    Ring,
    await_step,
    close,
    in_8_bits,
    key_scales_in,
    load_list,
    load_page,
    load_queries,
    take_queries,
)
from nosa_tune.kernel_templates.attention.hopper_work import (
    ROWS,
    Work,
    claim_after,
    claimed_after,
    locate_work,
)
from nosa_tune.kernel_templates.attention.reference import Partials
from nosa_tune.kernel_templates.attention.sparse import CoreLists
from nosa_tune.kernel_templates.attention.union import Unions, picked
from nosa_tune.kernel_templates.cache.address import BLOCK
from nosa_tune.kernel_templates.cache.batch import Batch
from nosa_tune.kernel_templates.cache.view import BLOCK_TOKENS, KVView
from nosa_tune.kernel_templates.hopper import (
    as_floats,
    load_tile,
    mma_layout,
    new_barriers,
    operand_layout,
    page_layout,
    page_tiles,
    retire,
    row_layout,
    start_products,
    thread_sums,
    tile_rows,
    tiles,
)
from nosa_tune.kernel_templates.tiles import Tile
from nosa_tune.kernel_templates.workload import multiprocessors
from nosa_tune.utils.fingerprint import settle_cache_keys


@gluon.jit
def _load(
    work: Work,
    ring: Ring,
    q: tma.tensor_descriptor,
    cache: gl.tuple,
    block_table: gl.tensor,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    HEADS: gl.constexpr,
    SPARSE: gl.constexpr,
    COUNTED: gl.constexpr,
    UNITE: gl.constexpr,
) -> None:
    """The loading warp. For each tile, it loads the queries, own page, core and union in turn."""
    step = 0
    tile = gl.program_id(0)
    while tile < work.tiles_per_head * KV_HEADS:
        head, tokens, first_entry, listed, earlier, entry, united, _parts = locate_work(
            work, tile, KV_HEADS, HEADS, COUNTED, UNITE
        )
        first_row, position, count, skipped = tokens
        if skipped < count:
            physical_blocks = block_table + first_entry
            row = first_row + skipped
            column = head * GROUP
            own_physical = gl.load(physical_blocks + position // BLOCK)
            step = load_queries(ring, step, q, row, column)
            load_page(
                ring,
                step=step + 1,
                cache=cache,
                physical_block=own_physical,
                head=head,
                SPARSE=SPARSE,
            )
            if SPARSE or COUNTED:
                step = load_list(
                    ring,
                    step=step + 2,
                    cache=cache,
                    physical_blocks=physical_blocks,
                    head=head,
                    listed=work.shared + listed,
                    count=earlier,
                    STRIDE=1,
                    SPARSE=SPARSE,
                )
            else:
                step = load_list(
                    ring,
                    step=step + 2,
                    cache=cache,
                    physical_blocks=physical_blocks,
                    head=head,
                    listed=None,
                    count=earlier,
                    STRIDE=1,
                    SPARSE=SPARSE,
                )
            if UNITE:
                step = load_list(
                    ring,
                    step,
                    cache,
                    physical_blocks,
                    head,
                    listed=entry + 1,
                    count=united,
                    STRIDE=2,
                    SPARSE=SPARSE,
                )
        tile = claim_after(work, tile) if COUNTED else tile + gl.num_programs(0)
    if COUNTED:
        close(ring, step)


@gluon.jit
def _weigh(
    pending: gl.base_value,
    ring: Ring,
    stage: gl.tensor,
    scale: float,
    SPARSE: gl.constexpr,
    BEHIND: gl.constexpr,
) -> gl.tensor:
    """Returns a page's weights, once its products are done. BEHIND later ones may still run."""
    if SPARSE:
        bias = ring.biases.index(stage).load(gl.SliceLayout(0, mma_layout(BLOCK)))
    if in_8_bits(ring.key_pages.dtype):
        key_scales = key_scales_in(ring, stage).load(gl.SliceLayout(0, mma_layout(BLOCK)))
        logits = (
            as_floats(hopper.warpgroup_mma_wait(BEHIND, [pending])) * key_scales[None, :] * scale
        )
    else:
        logits = hopper.warpgroup_mma_wait(BEHIND, [pending]) * scale
    if SPARSE:
        logits += bias[None, :]
    return gl.exp2(logits)


@gluon.jit
def _as_operand(weights: gl.tensor, values: gl.shared_memory_descriptor) -> gl.tensor:
    return gl.convert_layout(weights.to(values.dtype), operand_layout(values.shape[2], 16))


@gluon.jit
def _weigh_own_page(
    queries: gl.tensor,
    ring: Ring,
    step: gl.tensor,
    positions: gl.tensor,
    written: gl.tensor,
    scale: float,
    SPARSE: gl.constexpr,
) -> gl.tensor:
    """Returns the causal weights. `written` counts the slots with a token, and is 0 if all do."""
    stage = await_step(ring, step)
    if written != 0:  # the other slots may hold NaN, which a weight of 0 would not cancel
        values = ring.value_pages.index(stage)
        keep = (
            gl.arange(0, BLOCK, gl.SliceLayout(1, row_layout(values.shape[1])))[:, None] < written
        )
        values.store(gl.where(keep, values.load(row_layout(values.shape[1])), 0.0))
        hopper.fence_async_shared()
    products = start_products(queries, ring.key_pages.index(stage))
    weights = _weigh(products, ring, stage, scale, SPARSE, BEHIND=0)
    key = gl.arange(0, BLOCK, gl.SliceLayout(0, mma_layout(BLOCK)))
    return gl.where(key[None, :] <= (positions % BLOCK)[:, None], weights, 0.0)


@gluon.jit
def _advance(
    state: gl.tuple,
    queries: gl.tensor,
    ring: Ring,
    held: gl.tensor,
    wanted: gl.tensor,
    scale: float,
    SPARSE: gl.constexpr,
) -> gl.tuple:
    """Weighs the next page, under the second product of the page that is `held`.

    Only the `wanted` rows get weights, or all if that is None. `state` is each row's sums of
    weights, its weighted values, and the held page's weights.
    """
    STAGES: gl.constexpr = ring.key_pages.shape[0]
    row_sum, acc, operand = state
    stage = await_step(ring, held + 1)
    products = start_products(queries, ring.key_pages.index(stage))
    adding = hopper.warpgroup_mma(
        operand, ring.value_pages.index(held % STAGES), acc, is_async=True
    )
    weights = _weigh(products, ring, stage, scale, SPARSE, BEHIND=1)
    if wanted is not None:
        weights = gl.where(wanted[:, None], weights, 0.0)
    row_sum += thread_sums(weights)
    # This is long since true, but its branch stops ptxas from delaying the softmax.
    await_step(ring, held + 1)
    acc, _, row_sum, weights = hopper.warpgroup_mma_wait(0, [adding, operand, row_sum, weights])
    mbarrier.arrive(ring.freed.index(held % STAGES))
    return row_sum, acc, _as_operand(weights, ring.value_pages)


@gluon.jit
def _compute(
    common: gl.tuple,
    NTH: gl.constexpr,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    HEADS: gl.constexpr,
    SPARSE: gl.constexpr,
    COUNTED: gl.constexpr,
    UNITE: gl.constexpr,
) -> None:
    """One computing warpgroup, which takes the NTH half of each tile."""
    (
        work,
        ring,
        part_buffers,
        parts_filled,
        part_out,
        part_lse,
        out,
        row_sums,
        logit_scale,
        all_tokens,
    ) = common
    part = part_buffers.index(NTH)
    part_filled = parts_filled.index(NTH)
    STAGES: gl.constexpr = ring.value_pages.shape[0]
    DIM: gl.constexpr = ring.value_pages.shape[2]
    ACC: gl.constexpr = mma_layout(DIM)
    PER_ROW: gl.constexpr = gl.SliceLayout(1, mma_layout(BLOCK))
    step = 0
    parts_merged = 0
    tile = gl.program_id(0)
    while tile < work.tiles_per_head * KV_HEADS:
        head, tokens, _first_entry, _listed, earlier, entry, united, parts = locate_work(
            work, tile, KV_HEADS, HEADS, COUNTED, UNITE
        )
        first_row, position, count, skipped = tokens
        if skipped < count:
            skipped += NTH * ROWS // HEADS
            own_tokens = (first_row, position, count, skipped)
            rows, positions, is_real = tile_rows(
                head, own_tokens, ROWS, KV_HEADS, GROUP, HEADS, LAYOUT=mma_layout(BLOCK)
            )
            queries, scale, step = take_queries(ring, step, logit_scale, NTH)
            weights = _weigh_own_page(
                queries,
                ring,
                step=step + 1,
                positions=positions,
                written=(position + count) % BLOCK,
                scale=scale,
                SPARSE=SPARSE,
            )
            mbarrier.arrive(ring.freed.index(step % STAGES))
            row_sum = thread_sums(weights)
            operand = _as_operand(weights, ring.value_pages)
            acc = gl.zeros([ROWS, DIM], gl.float32, ACC)
            parts_sum = gl.zeros([ROWS], gl.float32, PER_ROW)
            step += 1  # from here on, the step whose weights are in `operand`

            # Each round asks for one partial result, works through its share of the pages, and then
            # merges it.
            rounds = gl.maximum(parts, 1)
            own_step = step
            for round_index in range(rounds):
                if SPARSE:
                    corner = [round_index * all_tokens + first_row + skipped, head * GROUP, 0]
                    mbarrier.expect(part_filled, part_out.block_type.nbytes, pred=parts > 0)
                    load_tile(
                        part_out,
                        corner,
                        part_filled,
                        part.reshape(part_out.block_shape),
                        pred=parts > 0,
                    )
                    lse = gl.load(
                        part_lse + round_index * all_tokens * KV_HEADS * GROUP + rows, parts > 0
                    )
                end = own_step + (round_index + 1) * earlier // rounds
                for held in range(step, end):
                    row_sum, acc, operand = _advance(
                        state=(row_sum, acc, operand),
                        queries=queries,
                        ring=ring,
                        held=held,
                        wanted=None,
                        scale=scale,
                        SPARSE=SPARSE,
                    )
                step = end
                if SPARSE:  # noqa: SIM102 (this one is decided at compile time)
                    if parts > 0:
                        mbarrier.wait(part_filled, parts_merged & 1)
                        parts_sum += gl.exp2(lse)
                        acc += gl.convert_layout(gl.exp2(lse), gl.SliceLayout(1, ACC))[
                            :, None
                        ] * part.load(ACC)
                        parts_merged += 1
            if UNITE:
                token = (NTH * ROWS + gl.arange(0, ROWS, PER_ROW)) // HEADS
                for index in range(united):
                    wanted = picked(gl.load(entry + 2 * index + 2), token)
                    state = (row_sum, acc, operand)
                    row_sum, acc, operand = _advance(
                        state,
                        queries,
                        ring,
                        held=step + index,
                        wanted=wanted,
                        scale=scale,
                        SPARSE=SPARSE,
                    )
                step += united
            adding = hopper.warpgroup_mma(
                operand, ring.value_pages.index(step % STAGES), acc, is_async=True
            )
            acc, operand = hopper.warpgroup_mma_wait(0, [adding, operand])
            mbarrier.arrive(ring.freed.index(step % STAGES))
            step += 1

            whole_sum = parts_sum + gl.convert_layout(gl.sum(row_sum, 1), PER_ROW)
            gl.store(row_sums + rows, whole_sum, is_real)
            part.store(
                (acc * gl.convert_layout(1.0 / whole_sum, gl.SliceLayout(1, ACC))[:, None]).to(
                    part.dtype
                )
            )
            out_rows, _positions, out_is_real = tile_rows(
                head, own_tokens, ROWS, KV_HEADS, GROUP, HEADS, LAYOUT=row_layout(DIM)
            )
            row_start = out_rows.to(gl.int64)[:, None] * DIM
            offsets = row_start + gl.arange(0, DIM, gl.SliceLayout(0, row_layout(DIM)))[None, :]
            gl.store(out + offsets, part.load(row_layout(DIM)), out_is_real[:, None])
        if COUNTED:
            await_step(ring, step)  # the next tile's queries, or the ring's close
        tile = claimed_after(work, tile) if COUNTED else tile + gl.num_programs(0)


@gluon.jit(
    do_not_specialize=[
        "tiles_per_head",
        "budget_total",
        "tail_size",
        "parts",
        "capacity",
        "all_tokens",
    ]
)
def _attend(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    bias: tma.tensor_descriptor,
    key_scales: tma.tensor_descriptor,
    block_table: gl.tensor,
    shared: gl.tensor,
    unions: gl.tensor,
    part_out: tma.tensor_descriptor,
    part_lse: gl.tensor,
    out: gl.tensor,
    row_sums: gl.tensor,
    claims: gl.tensor,
    query_table: gl.tensor,
    scale: float,
    tiles_per_head: int,
    budget_total: int,
    tail_size: int,
    parts: int,
    capacity: int,
    all_tokens: int,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    HEADS: gl.constexpr,
    SPARSE: gl.constexpr,
    COUNTED: gl.constexpr,
    UNITE: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    """One program per multiprocessor, which takes tiles of 128 rows of one KV head."""
    DIM: gl.constexpr = k.block_shape[3]
    filled = new_barriers(STAGES, 1)
    freed = new_barriers(STAGES, 2)
    parts_filled = new_barriers(2, 1)
    keys = gl.allocate_shared_memory(
        k.dtype, [STAGES, BLOCK, DIM], page_layout(DIM, k.dtype.primitive_bitwidth)
    )
    values = gl.allocate_shared_memory(v.dtype, [STAGES, BLOCK, DIM], page_layout())
    ROWS_OF_FLOATS: gl.constexpr = STAGES * (1 + in_8_bits(k.dtype))
    biases = gl.allocate_shared_memory(
        gl.float32, [ROWS_OF_FLOATS, BLOCK], gl.NVMMASharedLayout(0, 32, 1)
    )
    part_buffers = gl.allocate_shared_memory(v.dtype, [2, ROWS, DIM], page_layout())

    work = Work(
        query_table,
        tiles_per_head,
        shared,
        budget_total,
        tail_size,
        parts,
        unions,
        capacity,
        claims,
    )
    ring = Ring(keys, values, biases, filled, freed)
    common = (
        work,
        ring,
        part_buffers,
        parts_filled,
        part_out,
        part_lse,
        out,
        row_sums,
        scale,
        all_tokens,
    )
    gl.warp_specialize(
        [
            (_compute, (common, 0, KV_HEADS, GROUP, HEADS, SPARSE, COUNTED, UNITE)),
            (_compute, (common, 1, KV_HEADS, GROUP, HEADS, SPARSE, COUNTED, UNITE)),
            (
                _load,
                (
                    work,
                    ring,
                    q,
                    (k, v, bias, key_scales),
                    block_table,
                    KV_HEADS,
                    GROUP,
                    HEADS,
                    SPARSE,
                    COUNTED,
                    UNITE,
                ),
            ),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[232, 40],
    )
    retire(filled)
    retire(freed)
    retire(parts_filled)


def attend_unshifted(
    stages: int,
    q: Tensor,
    kv: KVView,
    batch: Batch,
    scale: float,
    out: Tensor,
    core: CoreLists,
    tail: Partials,
    unions: Unions | None,
) -> Tensor:
    """Writes `out`, and returns each row's sum of weights, [tokens, q_heads]."""
    group = q.shape[1] // kv.heads
    tile = Tile.of(2 * ROWS.value, group)
    half_tile = [tile.tokens // 2, tile.heads, kv.head_dim]
    row_sums = q.new_empty(q.shape[:2], dtype=torch.float32)
    tiles_per_head = len(batch.query_table) * tile.per_block
    k, v = page_tiles(kv)
    per_key = [1, 1, BLOCK_TOKENS]
    has_parts = len(tail.out) > 0

    # An argument that the kernel will not read still needs a tensor of its type.
    unread = batch.query_table
    part_out = tail.out.flatten(0, 1) if has_parts else q
    claims = unread.new_zeros(1 + tiles_per_head * kv.heads) if core.is_counted else unread

    _attend[(multiprocessors(q.device),)](
        # The queries and the cache.
        q=tiles(q, half_tile),
        k=k,
        v=v,
        bias=tiles(kv.bias, per_key, swizzle=0),
        key_scales=None if kv.key_scales is None else tiles(kv.key_scales, per_key, swizzle=0),
        block_table=kv.block_table,
        query_table=batch.query_table,
        all_tokens=len(q),
        scale=scale,
        # What each tile attends to.
        shared=unread if core.blocks is None else core.blocks,
        budget_total=core.total,
        tail_size=core.tail,
        SPARSE=core.is_biased,
        COUNTED=core.is_counted,
        unions=unions.entries if unions else unread,
        capacity=unions.capacity if unions else 0,
        UNITE=unions is not None,
        # The tail's partial results.
        part_out=tiles(part_out, half_tile),
        part_lse=tail.lse if has_parts else row_sums,
        parts=len(tail.out),
        # The outputs, and how tiles are shared out.
        out=out,
        row_sums=row_sums,
        claims=claims,
        tiles_per_head=tiles_per_head,
        # The sizes and the config.
        KV_HEADS=kv.heads,
        GROUP=group,
        HEADS=tile.heads,
        STAGES=stages,
        num_warps=4,
        enable_fp_fusion=True,
    )
    return row_sums


settle_cache_keys(__name__)
