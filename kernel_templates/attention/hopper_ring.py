"""The ring of buffers through which the Gluon core's loading warp hands queries and pages to its
two warpgroups.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from nosa_tune.kernel_templates.cache.address import BLOCK
from nosa_tune.kernel_templates.hopper import integer_operand, load_part, load_tile, operand_layout
from nosa_tune.utils.fingerprint import settle_cache_keys


class Ring(NamedTuple):
    """A buffer of each kind for each stage, with barriers that say when it has been filled, and
    freed.
    """

    key_pages: gl.shared_memory_descriptor
    value_pages: gl.shared_memory_descriptor
    # And after them, for keys in 8 bits, as many of their units.
    biases: gl.shared_memory_descriptor
    filled: gl.shared_memory_descriptor
    freed: gl.shared_memory_descriptor


@gluon.constexpr_function
def in_8_bits(keys: gl.dtype) -> bool:
    return keys.is_int8()


@gluon.jit
def _await_freed(ring: Ring, step: gl.tensor) -> gl.tensor:
    """Waits until both warpgroups are done with the buffers that this step reuses, and returns
    their index.
    """
    STAGES: gl.constexpr = ring.key_pages.shape[0]
    stage = step % STAGES
    mbarrier.wait(ring.freed.index(stage), (step // STAGES & 1) ^ 1)
    return stage


@gluon.jit
def _claim(
    ring: Ring, step: gl.tensor, BYTES: gl.constexpr
) -> tuple[gl.tensor, gl.shared_memory_descriptor]:
    """This step's buffers, for so many bytes: their index and their barrier."""
    stage = _await_freed(ring, step)
    mbarrier.expect(ring.filled.index(stage), BYTES)
    return stage, ring.filled.index(stage)


@gluon.jit
def close(ring: Ring, step: gl.tensor) -> None:
    """A last step, which brings nothing."""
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
    home: gl.tensor,
    head: gl.tensor,
    SPARSE: gl.constexpr,
) -> None:
    k, v, bias, units = cache
    INT8: gl.constexpr = in_8_bits(k.dtype)
    BYTES: gl.constexpr = (
        k.block_type.nbytes + v.block_type.nbytes + (SPARSE + INT8) * bias.block_type.nbytes
    )
    stage, filled = _claim(ring, step, BYTES)
    keys = ring.key_pages.index(stage)
    values = ring.value_pages.index(stage)
    biases = ring.biases.index(stage)
    load_part(k, home, head, filled, keys)
    load_part(v, home, head, filled, values)
    if SPARSE:
        load_tile(bias, [home, head, 0], filled, biases.reshape(bias.block_shape))
    if INT8:
        load_tile(units, [home, head, 0], filled, units_in(ring, stage).reshape(units.block_shape))


@gluon.jit
def units_in(ring: Ring, stage: gl.tensor) -> gl.shared_memory_descriptor:
    return ring.biases.index(ring.key_pages.shape[0] + stage)


@gluon.jit
def load_queries(
    ring: Ring, step: gl.tensor, q: tma.tensor_descriptor, row: gl.tensor, column: gl.tensor
) -> gl.tensor:
    """Each warpgroup's go into one of a step's two buffers or, if the keys' is too small, take a
    step of their own.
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
    """The NTH warpgroup's, in the keys' type, with the scale of their products, and the last step
    that they took.
    """
    if in_8_bits(ring.key_pages.dtype):
        stages = await_step(ring, step), await_step(ring, step + 1)
        queries, unit = integer_operand(
            ring.value_pages.index(stages[NTH]).load(operand_layout(BLOCK, 8)), BLOCK
        )
        scale = scale * unit
        step = step + 1
        mbarrier.arrive(ring.freed.index(stages[0]))
    else:
        buffers = ring.key_pages if NTH == 0 else ring.value_pages
        queries = buffers.index(await_step(ring, step)).load(operand_layout(BLOCK, 16))
    return queries, scale, step


@gluon.jit
def _nth(listed: gl.tensor, index: gl.tensor, count: gl.tensor, STRIDE: gl.constexpr) -> gl.tensor:
    """Of a list or, with none, of the sequence's blocks. Past the end it is the first block."""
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
    homes: gl.tensor,
    head: gl.tensor,
    listed: gl.tensor,
    count: gl.tensor,
    STRIDE: gl.constexpr,
    SPARSE: gl.constexpr,
) -> gl.tensor:
    """The list is read two steps ahead and the block table one, so that no page waits for either."""
    home = gl.load(homes + _nth(listed, 0, count, STRIDE))
    block = _nth(listed, 1, count, STRIDE)
    for index in range(count):
        next_home = gl.load(homes + block)
        block = _nth(listed, index + 2, count, STRIDE)
        load_page(ring, step + index, cache, home, head, SPARSE)
        home = next_home
    return step + count


settle_cache_keys(__name__)
