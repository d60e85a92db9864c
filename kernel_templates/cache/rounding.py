"""8-bit attention rounds each head of q, of k and of a window to whole multiples of a *scale*.

Each head has its own scale. It is a power of two, and no multiple exceeds 127. So a rounded head is
exact both in INT8 and in 16 bits, rounding it again changes nothing, and its products are the same
whichever form a kernel takes. Only K is stored as integers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

# A scale is the power of two at or below this share of the head's largest magnitude, which then
# becomes a multiple of 64 to 127.
SHARE = tl.constexpr(2 / 127.25)
EXPONENT = tl.constexpr(0x7F800000)  # a mask of a float32's bits
MAGNITUDE = tl.constexpr(0x7FFFFFFF)  # all but the sign
LEAST = tl.constexpr(0x00800000)  # the bits of the smallest scale, which a head of zeros has
WHOLE = tl.constexpr(1.5 * 2**23)  # a float32 near it has no fraction


def integers_and_scales(heads: Tensor) -> tuple[Tensor, Tensor]:
    """Splits heads [..., head_dim] into int8 and float32 scales [...].

    A head that is not finite gets an infinite scale, so that it shows.
    """
    share = heads.float().abs().amax(-1) * SHARE.value
    scales = (share.view(torch.int32) & EXPONENT.value).clamp(min=LEAST.value).view(torch.float32)
    return (heads.float() / scales[..., None]).round().to(torch.int8), scales


def from_integers(integers: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return (integers.to(scales.device) * scales[..., None]).to(dtype)


def rounded(heads: Tensor) -> Tensor:
    return from_integers(*integers_and_scales(heads), heads.dtype)


@triton.jit
def scale_of(heads: tl.tensor) -> tl.tensor:
    """Finds each head's scale along the last axis, which is kept.

    Magnitudes are compared as bits, since a maximum of floats drops NaN.
    """
    magnitudes = heads.to(tl.int32, bitcast=True) & MAGNITUDE
    largest = tl.max(magnitudes, len(heads.shape) - 1, keep_dims=True)
    share = largest.to(tl.float32, bitcast=True) * SHARE
    power_of_two = share.to(tl.int32, bitcast=True) & EXPONENT
    return tl.maximum(power_of_two, LEAST).to(tl.float32, bitcast=True)


@triton.jit
def multiples(heads: tl.tensor, head_scale: tl.tensor) -> tl.tensor:
    """Rounds heads to the nearest whole multiples of their scale, still in float32."""
    return heads * (1.0 / head_scale) + WHOLE - WHOLE


@triton.jit
def round_heads(heads: tl.tensor) -> tl.tensor:
    head_scale = scale_of(heads)
    return multiples(heads, head_scale) * head_scale


@triton.jit
def as_integers(heads: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Splits heads that are rounded already into int8 and their scales."""
    head_scale = scale_of(heads.to(tl.float32))
    return (heads.to(tl.float32) * (1.0 / head_scale)).to(tl.int8), head_scale
