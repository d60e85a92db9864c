"""The ring of buffers through which the Gluon core's loading warp feeds its two warpgroups."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from nosa_tune.kernel_templates.cache.address import BLOCK
from nosa_tune.kernel_templates.hopper import integer_operand, load_part, load_tile, operand_layout
from nosa_tune.utils.fingerprint import settle_cache_keys


class Ring(NamedTuple):
    """Each stage's buffers, with barriers that say when they have been filled, and freed."""

    key_pages: gl.shared_memory_descriptor
    value_pages: gl.shared_memory_descriptor
    # For keys in 8 bits, the biases are followed by as many rows of key scales.
    biases: gl.shared_memory_descriptor
    filled: gl.shared_memory_descriptor
    freed: gl.shared_memory_descriptor


@gluon.constexpr_function
def in_8_bits(keys: gl.dtype) -> bool:
    return keys.is_int8()


@gluon.jit
def _await_freed(ring: Ring, step: gl.tensor) -> gl.tensor:
    """Waits until both warpgroups are done with this step's buffers, and returns their index."""
    STAGES: gl.constexpr = ring.key_pages.shape[0]
    stage = step % STAGES
    mbarrier.wait(ring.freed.index(stage), (step // STAGES & 1) ^ 1)
    return stage


@gluon.jit
def _claim(
    ring: Ring, step: gl.tensor, BYTES: gl.constexpr
) -> tuple[gl.tensor, gl.shared_memory_descriptor]:
    """Takes this step's buffers for a load of BYTES, and returns their index and barrier."""
    stage = _await_freed(ring, step)
    mbarrier.expect(ring.filled.index(stage), BYTES)
    return stage, ring.filled.index(stage)


@gluon.jit
def close(ring: Ring, step: gl.tensor) -> None:
    """Ends the ring with a step that brings nothing."""
    mbarrier.arrive(ring.filled.index(_await_freed(ring, step)))


@gluon.jit
def await_step(ring: Ring, step: gl.tensor) -> gl.tensor:
    """Waits until this step's buffers are filled, and returns their index."""
    STAGES: gl.constexpr = ring.key_pages.shape[0]
    mbarrier.wait(ring.filled.index(step % STAGES), step // STAGES & 1)
    return step % STAGES


@gluon.jit
def load_page(
    ring: Ring,
    step: gl.tensor,
    cache: gl.tuple,
    physical_block: gl.tensor,
    head: gl.tensor,
    SPARSE: gl.constexpr,
) -> None:
    """Starts loading a page's keys and values, with any bias and key scales."""
    k, v, bias, key_scales = cache
    INT8: gl.constexpr = in_8_bits(k.dtype)
    BYTES: gl.constexpr = (
        k.block_type.nbytes + v.block_type.nbytes + (SPARSE + INT8) * bias.block_type.nbytes
    )
    stage, filled = _claim(ring, step, BYTES)
    keys = ring.key_pages.index(stage)
    values = ring.value_pages.index(stage)
    biases = ring.biases.index(stage)
    load_part(k, physical_block, head, filled, keys)
    load_part(v, physical_block, head, filled, values)
    if SPARSE:
        load_tile(bias, [physical_block, head, 0], filled, biases.reshape(bias.block_shape))
    if INT8:
        load_tile(
            key_scales,
            [physical_block, head, 0],
            filled,
            key_scales_in(ring, stage).reshape(key_scales.block_shape),
        )


@gluon.jit
def key_scales_in(ring: Ring, stage: gl.tensor) -> gl.shared_memory_descriptor:
    return ring.biases.index(ring.key_pages.shape[0] + stage)


@gluon.jit
def load_queries(
    ring: Ring, step: gl.tensor, q: tma.tensor_descriptor, row: gl.tensor, column: gl.tensor
) -> gl.tensor:
    """Starts loading both warpgroups' queries, and returns the last step that they take.

    They go into one step's two buffers. If the keys' buffer is too small, they take two steps.
    """
    if in_8_bits(ring.key_pages.dtype):
        for nth in gl.static_range(2):
            stage, done = _claim(ring, step + nth, q.block_type.nbytes)
            buffer = ring.value_pages.index(stage).reshape(q.block_shape)
            load_tile(q, [row + nth * q.block_shape[0], column, 0], done, buffer)
        step += 1
    else:
        stage, done = _claim(ring, step, 2 * q.block_type.nbytes)
        first = ring.key_pages.index(stage)
        second = ring.value_pages.index(stage)
        load_tile(q, [row, column, 0], done, first.reshape(q.block_shape))
        load_tile(q, [row + q.block_shape[0], column, 0], done, second.reshape(q.block_shape))
    return step


@gluon.jit
def take_queries(ring: Ring, step: gl.tensor, scale: float, NTH: gl.constexpr) -> gl.tuple:
    """Reads the NTH warpgroup's queries, in the keys' type.

    It also returns the scale of their products, and the last step that they took.
    """
    if in_8_bits(ring.key_pages.dtype):
        stages = await_step(ring, step), await_step(ring, step + 1)
        rounded = ring.value_pages.index(stages[NTH]).load(operand_layout(BLOCK, 8))
        queries, head_scale = integer_operand(rounded, BLOCK)
        scale = scale * head_scale
        step = step + 1
        mbarrier.arrive(ring.freed.index(stages[0]))
    else:
        buffers = ring.key_pages if NTH == 0 else ring.value_pages
        queries = buffers.index(await_step(ring, step)).load(operand_layout(BLOCK, 16))
    return queries, scale, step


@gluon.jit
def _nth(listed: gl.tensor, index: gl.tensor, count: gl.tensor, STRIDE: gl.constexpr) -> gl.tensor:
    """Reads a list's block. With no list it is `index` itself, and past the end it is block 0."""
    return (
        gl.where(index < count, index, 0)
        if listed is None
        else gl.load(listed + STRIDE * index, index < count, 0)
    )


@gluon.jit
def load_list(
    ring: Ring,
    step: gl.tensor,
    cache: gl.tuple,
    physical_blocks: gl.tensor,
    head: gl.tensor,
    listed: gl.tensor,
    count: gl.tensor,
    STRIDE: gl.constexpr,
    SPARSE: gl.constexpr,
) -> gl.tensor:
    """Loads each listed page, and returns the next step.

    The list is read two steps ahead and the block table one, so that no page waits for either.
    """
    physical_block = gl.load(physical_blocks + _nth(listed, 0, count, STRIDE))
    block = _nth(listed, 1, count, STRIDE)
    for index in range(count):
        next_physical = gl.load(physical_blocks + block)
        block = _nth(listed, index + 2, count, STRIDE)
        load_page(
            ring,
            step=step + index,
            cache=cache,
            physical_block=physical_block,
            head=head,
            SPARSE=SPARSE,
        )
        physical_block = next_physical
    return step + count


settle_cache_keys(__name__)
