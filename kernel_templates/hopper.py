"""What the Gluon kernels share.

They are for Hopper alone, and each has a plain Triton twin for everything else.
"""

from types import ModuleType
from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from nosa_tune.kernel_templates.cache.rounding import as_integers
from nosa_tune.kernel_templates.cache.view import BLOCK_TOKENS, KVView
from nosa_tune.utils.fingerprint import settle_cache_keys


def _async_load(module: ModuleType) -> Any:
    """Triton 3.9 has only the first of these names, and 3.6 only the second."""
    return getattr(module, "async_load", None) or module.async_copy_global_to_shared


# Asynchronous copies into shared memory.
load_tile = _async_load(tma)  # of a descriptor's tile
load_gathered = _async_load(async_copy)  # through pointers


@gluon.constexpr_function
def mma_layout(columns: int, bits: int = 16) -> gl.NVMMADistributedLayout:
    """The layout of one warpgroup's accumulator. A thread holds the same elements at any `bits`."""
    return gl.NVMMADistributedLayout(
        version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 256 // bits]
    )


@gluon.constexpr_function
def operand_layout(columns: int, bits: int) -> gl.DotOperandLayout:
    """The layout of a left operand in registers."""
    return gl.DotOperandLayout(0, mma_layout(columns, bits), 32 // bits)


@gluon.jit
def start_products(queries: gl.tensor, keys: gl.shared_memory_descriptor) -> gl.base_value:
    """Starts queries @ keys.T, in 16 bits or in INT8, and does not wait for it."""
    BITS: gl.constexpr = keys.dtype.primitive_bitwidth
    SHAPE: gl.constexpr = [queries.shape[0], keys.shape[0]]
    unused_acc = gl.zeros(
        SHAPE, gl.int32 if BITS == 8 else gl.float32, mma_layout(keys.shape[0], BITS)
    )
    return hopper.warpgroup_mma(
        queries, keys.permute((1, 0)), unused_acc, use_acc=False, is_async=True
    )


@gluon.jit
def as_floats(products: gl.tensor) -> gl.tensor:
    return gl.convert_layout(
        products.to(gl.float32), mma_layout(products.shape[1]), assert_trivial=True
    )


@gluon.jit
def thread_sums(weights: gl.tensor) -> gl.tensor:
    """Sums each thread's part of an accumulator's rows, into [rows, 4].

    Adding up a row's four threads takes slow shuffles, and can wait until the end.
    """
    by_thread = weights.reshape(weights.shape[0], weights.shape[1] // 8, 4, 2)
    return gl.sum(gl.sum(by_thread, 3), 1)


@gluon.jit
def integer_operand(queries: gl.tensor, COLUMNS: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Returns rounded queries in INT8, and their scales as a column beside their products."""
    integers, head_scale = as_integers(queries)
    PER_ROW: gl.constexpr = gl.SliceLayout(1, mma_layout(COLUMNS))
    return integers, gl.convert_layout(head_scale.reshape(queries.shape[0]), PER_ROW)[:, None]


@gluon.constexpr_function
def row_layout(dim: int) -> gl.BlockedLayout:
    """The layout for loads and stores: 16 bytes of a row for a thread, and 16 rows for a warp."""
    return gl.BlockedLayout([dim // 16, 8], [256 // dim, dim // 8], [4, 1], [1, 0])


@gluon.jit
def new_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), ARRIVALS)
    return barriers


@gluon.jit
def retire(barriers: gl.shared_memory_descriptor) -> None:
    """Ends the barriers' life, as every kernel must.

    The compiler reuses their memory after their last mention, and a barrier that is still valid can
    corrupt it.
    """
    COUNT: gl.constexpr = barriers.shape[0]
    for index in gl.static_range(COUNT):
        mbarrier.invalidate(barriers.index(index))


@gluon.jit
def tile_rows(
    head: gl.tensor,
    tokens: gl.tuple,
    ROWS: gl.constexpr,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    HEADS: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Returns each row's index in q, its position, and whether it is real, like `locate_tile`.

    `tokens` is the query block's first row, position and count, and the tokens to skip. HEADS is
    GROUP, rounded up to a power of two.
    """
    first_row, position, count, skipped = tokens
    lane = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    token = skipped + lane // HEADS
    head_in_group = lane % HEADS
    is_real = (token < count) & (head_in_group < GROUP)
    token = gl.minimum(token, count - 1)
    head_in_group = gl.minimum(head_in_group, GROUP - 1)
    rows = ((first_row + token) * KV_HEADS + head) * GROUP + head_in_group
    return rows, position + token, is_real


@gluon.constexpr_function
def page_layout(dim: int = 64, bits: int = 16) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(min(128, dim * bits // 8), bits, 2)


@gluon.jit
def load_part(
    part: tma.tensor_descriptor,
    physical_block: gl.tensor,
    head: gl.tensor,
    filled: gl.shared_memory_descriptor,
    buffer: gl.shared_memory_descriptor,
) -> None:
    """Starts loading one page's keys or values."""
    load_tile(part, [physical_block, head, 0, 0], filled, buffer.reshape(part.block_shape))


def page_tiles(kv: KVView) -> list[TensorDescriptor]:
    """Makes descriptors of K and of V, whose tile is one page."""
    return [tiles(part, [1, 1, BLOCK_TOKENS, kv.head_dim]) for part in (kv.k, kv.v)]


def tiles(tensor: Tensor, shape: list[int], swizzle: int = 128) -> TensorDescriptor:
    """Makes a Gluon descriptor whose tiles have this shape."""
    layout = gl.NVMMASharedLayout(
        min(swizzle, shape[-1] * tensor.itemsize), 8 * tensor.itemsize, len(shape)
    )
    return TensorDescriptor.from_tensor(tensor, shape, layout)


settle_cache_keys(__name__)
