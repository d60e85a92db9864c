"""Tiles of queries.

A tile's rows are some tokens of one query block times the query heads of one KV head.
"""

import importlib
from functools import cache
from typing import NamedTuple

import triton
import triton.language as tl

from nosa_tune.kernel_templates.cache.address import BLOCK
from nosa_tune.kernel_templates.cache.batch import load_query_block
from nosa_tune.kernel_templates.cache.view import BLOCK_TOKENS
from nosa_tune.utils.gpu import HOPPER, Gpu

MIN_ROWS = 16  # the smallest matrix that the tensor cores take

# Float32 and bfloat16 hold a sum of unshifted exponentials safely within 2 ** ±SAFE_EXPONENT.
SAFE_EXPONENT = tl.constexpr(60.0)


class Tile(NamedTuple):
    tokens: int
    heads: int  # the group size, rounded up to a power of two

    @classmethod
    def of(cls, rows: int, group: int) -> "Tile":
        """The tile nearest to `rows` rows."""
        heads = triton.next_power_of_2(group)
        return cls(min(max(rows // heads, 1), BLOCK_TOKENS), heads)

    @property
    def rows(self) -> int:
        return self.tokens * self.heads

    @property
    def per_block(self) -> int:
        return BLOCK_TOKENS // self.tokens


@triton.jit
def locate_tile(
    query_table: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Finds this program's tile, in a grid of (query blocks * tiles per block, KV heads).

    Returns:
        query_block: The tile's row of the query table.
        own_block: The block of the sequence that its tokens lie in.
        first_entry: Where that sequence starts in the block table.
        has_tokens: False if the tile lies past the query block's last token.
        rows: Each row's index in q [tokens * q_heads, head_dim].
        positions: Each row's position in the sequence.
        is_real: False for padding, which repeats a real row, so that only stores need a mask.
    """
    # Late tiles have the most work, so they start first.
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    query_block = tile // (BLOCK // TOKENS)
    skipped = tile % (BLOCK // TOKENS) * TOKENS
    first_row, position, count, first_entry = load_query_block(query_table, query_block)
    lane = tl.arange(0, TOKENS * HEADS)
    token = skipped + lane // HEADS
    head_in_group = lane % HEADS
    is_real = (token < count) & (head_in_group < GROUP)
    token = tl.minimum(token, count - 1)
    head_in_group = tl.minimum(head_in_group, GROUP - 1)
    rows = ((first_row + token).to(tl.int64) * KV_HEADS + tl.program_id(1)) * GROUP + head_in_group
    own_block = position // BLOCK
    has_tokens = skipped < count
    return query_block, own_block, first_entry, has_tokens, rows, position + token, is_real


@triton.jit
def load_rows(
    q: tl.tensor, rows: tl.tensor, DIM: tl.constexpr, IN_REGISTERS: tl.constexpr
) -> tl.tensor:
    """Loads the given rows of q [*, DIM]."""
    tile = tl.load(q + rows[:, None] * DIM + tl.arange(0, DIM)[None, :])
    if IN_REGISTERS:
        # Triton keeps a loaded wgmma operand in shared memory and a computed one in registers,
        # which halves the shared-memory traffic of a product with 64 columns. No row is negative.
        tile = tl.where(rows[:, None] >= 0, tile, 0.0)
    return tile


@triton.jit
def out_of_range(row_sum: tl.tensor) -> tl.tensor:
    """Whether any of these sums of unshifted exponentials has overflowed or lost precision."""
    return tl.max(tl.abs(tl.log2(row_sum))) > SAFE_EXPONENT


@triton.jit
def already_done(row_sums: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Whether an unshifted kernel has run first, leaving `row_sums`, and got these rows right."""
    return False if row_sums is None else not out_of_range(tl.load(row_sums + rows))


@cache
def gluon_flaw(gpu: Gpu) -> str | None:
    """Says why Gluon cannot be used, or returns None if it can.

    Gluon is experimental, so only the configs that use it import it. They give way if it has
    changed.
    """
    if gpu.arch != HOPPER:
        return "the Gluon kernels are for Hopper"
    try:
        for name in ("attention.hopper_core", "attention.hopper_tail", "selection.hopper_scores"):
            importlib.import_module(f"{__package__}.{name}")
    except Exception as error:
        return f"Gluon is not as these kernels expect in Triton {triton.__version__}: {error}"
    return None
