"""8-bit attention rounds each head of q, of k and of a window to whole multiples of its own *unit*.

A unit is a power of two, and no multiple exceeds 127. So a rounded head is exact both in INT8 and
in 16 bits, rounding it again changes nothing, and its products are the same whichever form a kernel
takes. Only K is stored as integers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

# The unit is the power of two at or below this share of the largest magnitude, whose multiple is
# then 64 to 127.
SHARE = tl.constexpr(2 / 127.25)
# of a float32's bits
EXPONENT = tl.constexpr(0x7F800000)
MAGNITUDE = tl.constexpr(0x7FFFFFFF)
LEAST = tl.constexpr(0x00800000)  # the bits of the smallest unit, which a head of zeros has
WHOLE = tl.constexpr(1.5 * 2**23)  # a float32 near it has no fraction


def integers_and_units(heads: Tensor) -> tuple[Tensor, Tensor]:
    """[..., head_dim] as int8, and float32 [...]. A head that is not finite has an infinite unit,
    so that it shows.
    """
    share = heads.float().abs().amax(-1) * SHARE.value
    units = (share.view(torch.int32) & EXPONENT.value).clamp(min=LEAST.value).view(torch.float32)
    return (heads.float() / units[..., None]).round().to(torch.int8), units


def from_integers(integers: Tensor, units: Tensor, dtype: torch.dtype) -> Tensor:
    return (integers.to(units.device) * units[..., None]).to(dtype)


def rounded(heads: Tensor) -> Tensor:
    return from_integers(*integers_and_units(heads), heads.dtype)


@triton.jit
def unit_of(heads: tl.tensor) -> tl.tensor:
    """Along the last axis, which is kept.

    Magnitudes are compared as bits, since a maximum of floats drops NaN.
    """
    largest = tl.max(
        heads.to(tl.int32, bitcast=True) & MAGNITUDE, len(heads.shape) - 1, keep_dims=True
    )
    share = largest.to(tl.float32, bitcast=True) * SHARE
    return tl.maximum(share.to(tl.int32, bitcast=True) & EXPONENT, LEAST).to(
        tl.float32, bitcast=True
    )


@triton.jit
def multiples(heads: tl.tensor, unit: tl.tensor) -> tl.tensor:
    """The nearest whole ones, still in float32."""
    return heads * (1.0 / unit) + WHOLE - WHOLE


@triton.jit
def round_heads(heads: tl.tensor) -> tl.tensor:
    unit = unit_of(heads)
    return multiples(heads, unit) * unit


@triton.jit
def as_integers(heads: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Heads that are rounded already, and their units."""
    unit = unit_of(heads.to(tl.float32))
    return (heads.to(tl.float32) * (1.0 / unit)).to(tl.int8), unit
