"""What the Gluon kernels share.

They are for Hopper alone, and each has a plain Triton twin for everything else.
"""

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

# Asynchronous copies into shared memory: of a descriptor's tile, and through pointers. Triton 3.9
# has only the first name, and 3.6 only the second.
load_tile, load_gathered = (
    getattr(module, "async_load", None) or module.async_copy_global_to_shared
    for module in (tma, async_copy)
)


@gluon.constexpr_function
def mma_layout(columns: int, bits: int = 16) -> gl.NVMMADistributedLayout:
    """One warpgroup's accumulator, for operands of so many bits.

    A thread holds the same elements with any.
    """
    return gl.NVMMADistributedLayout(
        version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 256 // bits]
    )


@gluon.constexpr_function
def operand_layout(columns: int, bits: int) -> gl.DotOperandLayout:
    """Of a left operand in registers."""
    return gl.DotOperandLayout(0, mma_layout(columns, bits), 32 // bits)


@gluon.jit
def start_products(queries: gl.tensor, keys: gl.shared_memory_descriptor) -> gl.base_value:
    """Of each row of one with each of the other, in 16 bits or in INT8."""
    BITS: gl.constexpr = keys.dtype.primitive_bitwidth
    SHAPE: gl.constexpr = [queries.shape[0], keys.shape[0]]
    nothing = gl.zeros(
        SHAPE, gl.int32 if BITS == 8 else gl.float32, mma_layout(keys.shape[0], BITS)
    )
    return hopper.warpgroup_mma(
        queries, keys.permute((1, 0)), nothing, use_acc=False, is_async=True
    )


@gluon.jit
def as_floats(products: gl.tensor) -> gl.tensor:
    return gl.convert_layout(
        products.to(gl.float32), mma_layout(products.shape[1]), assert_trivial=True
    )


@gluon.jit
def thread_sums(weights: gl.tensor) -> gl.tensor:
    """Of an accumulator's rows, [rows, 4]. Adding up a row's four threads takes slow shuffles, and
    can wait.
    """
    return gl.sum(gl.sum(weights.reshape(weights.shape[0], weights.shape[1] // 8, 4, 2), 3), 1)


@gluon.jit
def integer_operand(queries: gl.tensor, COLUMNS: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Rounded queries in INT8, and their units as a column beside their products."""
    integers, unit = as_integers(queries)
    return integers, gl.convert_layout(
        unit.reshape(queries.shape[0]), gl.SliceLayout(1, mma_layout(COLUMNS))
    )[:, None]


@gluon.constexpr_function
def row_layout(dim: int) -> gl.BlockedLayout:
    """For loads and stores: sixteen bytes per thread along the rows, and sixteen consecutive rows
    per warp.
    """
    return gl.BlockedLayout([dim // 16, 8], [256 // dim, dim // 8], [4, 1], [1, 0])


@gluon.jit
def new_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), ARRIVALS)
    return barriers


@gluon.jit
def retire(barriers: gl.shared_memory_descriptor) -> None:
    """Every kernel must end its barriers' life this way.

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
    """As `locate_tile` gives them: each row's index in q, its position, and whether it is real.

    `tokens` is the query block's first row, position and count, and the tokens to skip. HEADS is
    GROUP rounded up.
    """
    first_row, position, count, skipped = tokens
    lane = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    token = skipped + lane // HEADS
    member = lane % HEADS
    real = (token < count) & (member < GROUP)
    token = gl.minimum(token, count - 1)
    member = gl.minimum(member, GROUP - 1)
    return ((first_row + token) * KV_HEADS + head) * GROUP + member, position + token, real


@gluon.constexpr_function
def page_layout(dim: int = 64, bits: int = 16) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(min(128, dim * bits // 8), bits, 2)


@gluon.jit
def load_part(
    part: tma.tensor_descriptor,
    home: gl.tensor,
    head: gl.tensor,
    filled: gl.shared_memory_descriptor,
    buffer: gl.shared_memory_descriptor,
) -> None:
    """Starts loading one page's keys or values."""
    load_tile(part, [home, head, 0, 0], filled, buffer.reshape(part.block_shape))


def page_tiles(kv: KVView) -> list[TensorDescriptor]:
    return [tiles(one, [1, 1, BLOCK_TOKENS, kv.head_dim]) for one in (kv.k, kv.v)]


def tiles(tensor: Tensor, shape: list[int], swizzle: int = 128) -> TensorDescriptor:
    layout = gl.NVMMASharedLayout(
        min(swizzle, shape[-1] * tensor.itemsize), 8 * tensor.itemsize, len(shape)
    )
    return TensorDescriptor.from_tensor(tensor, shape, layout)


settle_cache_keys(__name__)
