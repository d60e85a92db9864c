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

# The sums of unshifted exponentials that float32 and bfloat16 hold safely lie within 2 **
# ±SAFE_EXPONENT.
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
    table: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """This program's tile, in a grid of (query blocks * tiles per block, KV heads).

    Returns the query block, its own block, its sequence's first entry and whether the tile has any
    token; then for each row its index in q [tokens * q_heads, head_dim], its position, and whether
    it is real. Padding repeats a real row, so only stores need a mask.
    """
    # Late tiles have the most work, so they start first.
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    query_block = tile // (BLOCK // TOKENS)
    skipped = tile % (BLOCK // TOKENS) * TOKENS
    first_row, position, count, first_entry = load_query_block(table, query_block)
    lane = tl.arange(0, TOKENS * HEADS)
    token = skipped + lane // HEADS
    member = lane % HEADS
    real = (token < count) & (member < GROUP)
    token = tl.minimum(token, count - 1)
    member = tl.minimum(member, GROUP - 1)
    rows = ((first_row + token).to(tl.int64) * KV_HEADS + tl.program_id(1)) * GROUP + member
    return (
        query_block,
        position // BLOCK,
        first_entry,
        skipped < count,
        rows,
        position + token,
        real,
    )


@triton.jit
def load_rows(
    q: tl.tensor, rows: tl.tensor, DIM: tl.constexpr, IN_REGISTERS: tl.constexpr
) -> tl.tensor:
    tile = tl.load(q + rows[:, None] * DIM + tl.arange(0, DIM)[None, :])
    if IN_REGISTERS:
        # Triton keeps a loaded wgmma operand in shared memory and a computed one in registers,
        # which halves the shared-memory traffic of a product with 64 columns. No row is negative.
        tile = tl.where(rows[:, None] >= 0, tile, 0.0)
    return tile


@triton.jit
def out_of_range(total: tl.tensor) -> tl.tensor:
    """Whether any of these sums of unshifted exponentials has overflowed or lost precision."""
    return tl.max(tl.abs(tl.log2(total))) > SAFE_EXPONENT


@triton.jit
def already_done(totals: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Whether an unshifted kernel has run first, leaving `totals`, and got these rows right."""
    return False if totals is None else not out_of_range(tl.load(totals + rows))


@cache
def gluon_flaw(gpu: Gpu) -> str | None:
    """Gluon is experimental, so only the configs that use it import it, and they give way if it has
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
