"""The cache from inside a kernel: its sizes as constants, and the address of a page."""

from functools import cache
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from nosa_tune.kernel_templates.cache.view import (
    BLOCK_TOKENS,
    PARTIAL_CHANNELS,
    STRIDE_TOKENS,
    WINDOW_TOKENS,
    WINDOWS_PER_BLOCK,
)

BLOCK = tl.constexpr(BLOCK_TOKENS)
WINDOW = tl.constexpr(WINDOW_TOKENS)
STRIDE = tl.constexpr(STRIDE_TOKENS)
PER_BLOCK = tl.constexpr(WINDOWS_PER_BLOCK)
CHANNELS = tl.constexpr(PARTIAL_CHANNELS)


class Strided(NamedTuple):
    """A tensor as a kernel's argument, with the strides of its first three axes compiled in."""

    data: tl.tensor
    block: tl.constexpr
    head: tl.constexpr
    row: tl.constexpr


def strided(tensor: Tensor) -> Strided:
    return Strided(tensor, *_as_constants(tensor.stride()[:3]))


@cache
def _as_constants(strides: tuple[int, ...]) -> tuple[tl.constexpr, ...]:
    """Each launch compares its constants with earlier ones. That is quick for the same objects."""
    return tuple(map(tl.constexpr, strides))


def strided_if_any(tensor: Tensor | None) -> Strided | None:
    return None if tensor is None else strided(tensor)


@triton.jit
def locate(x: Strided, block: tl.tensor, head: tl.tensor, row: tl.tensor = 0) -> tl.tensor:
    """Points to the first channel of a row."""
    return x.data + (block.to(tl.int64) * x.block + head.to(tl.int64) * x.head + row * x.row)
