"""How far apart two launches left one tensor.

Each element's difference is measured against that element's own scale, so a large one excuses no
other. The scale is its size or, if that is larger, its *spread*: how far it moves when the inputs
are jittered. A sum that cancels has a small size, but the spread of its terms. A mask's fill has a
large size, and says nothing of its neighbours.
"""

import math
from collections.abc import Iterable
from functools import cached_property

import torch
from torch import Tensor

from nosa_tune.search.core.checking import EIGHT_BITS, TOLERANCES, relative_error

ONE_ELEMENT = 8  # a single element may be this many tolerances off
# No scale is less than this quantile of the elements' sizes. The lenient one allows for a
# reference's other formula.
STRICT = 0.01
LENIENT = 0.75
SAMPLE = 1 << 16  # elements from which that quantile is taken
LOST_UPDATE = 16  # roundings, by which an element that was left alone should have changed
LOST_SHARE = 1e-4  # of the written elements, that may look so by chance
# What the order of a sum explains, in an output of each type.
ROUNDING = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 1e-3, torch.bfloat16: 5e-3}
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def tolerance_of(dtypes: Iterable[torch.dtype]) -> float:
    """The narrowest float type's tolerance, since configs may round partial results to it."""
    floats = (dtype for dtype in dtypes if dtype.is_floating_point)
    return max((TOLERANCES.get(dtype, EIGHT_BITS).of_kernel for dtype in floats), default=0.0)


def rounding_of(dtype: torch.dtype) -> float:
    return ROUNDING.get(dtype, EIGHT_BITS.of_kernel)


def bits(tensor: Tensor) -> Tensor:
    return tensor.view(_BITS.get(tensor.itemsize, tensor.dtype))


def wide(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def finite(tensor: Tensor) -> Tensor:
    return tensor.nan_to_num(0.0, 0.0, 0.0)


class Comparison:
    """Only the elements that either launch changed count, since the rest may be huge garbage."""

    def __init__(self, before: Tensor, got: Tensor | None, want: Tensor | None) -> None:
        self.before = before
        self.got = before if got is None else got
        self.want = before if want is None else want

    @cached_property
    def is_exact(self) -> bool:
        return torch.equal(bits(self.got), bits(self.want))

    @cached_property
    def overall_error(self) -> float:
        """‖got - want‖ / ‖want‖, or infinity unless NaN and infinities are in the same places."""
        got, want = self._values
        if not torch.equal(got.isnan(), want.isnan()):
            return math.inf
        return relative_error(got, want)

    def elementwise_error(self, spread: Tensor | None = None, quantile: float = STRICT) -> float:
        """Takes the root mean square of the elements' errors, or an eighth of the worst if larger.

        Without the spread, it is an upper bound.
        """
        got, want = self._values
        is_equal = (got == want) | (got.isnan() & want.isnan())
        gap = (got - want).abs_().nan_to_num_(math.inf, math.inf).masked_fill_(is_equal, 0.0)
        scale = finite(want).abs_()
        counted = ~is_equal
        least_scale = torch.finfo(self.before.dtype).tiny
        if spread is not None:
            moving = self._is_written & (spread > 0)
            counted |= moving if moving.any() else self._is_written
            least_scale = max(least_scale, _quantile(scale, counted, quantile))
            scale = torch.maximum(scale, spread)
        errors = gap.div_(scale.clamp_(min=least_scale))
        mean_square = errors.square().sum() / counted.sum().clamp(min=1)
        return max(mean_square.sqrt().item(), errors.max().item() / ONE_ELEMENT)

    def loses_updates(self) -> bool:
        """Whether `got` left elements alone that `want` changed.

        A small step hides in what it updates.
        """
        before = wide(self.before)
        rounding = LOST_UPDATE * torch.finfo(self.before.dtype).eps * before.abs()
        should_change = (wide(self.want) - before).abs() > rounding
        lost = should_change & (bits(self.got) == bits(self.before)) & (before != 0)
        return bool(lost.sum() > LOST_SHARE * self._is_written.sum())

    def has_the_same_total(self) -> bool:
        """Whether both sum alike, as partial sums do. Shuffled values do not count."""
        got = self._changes(self.got)
        want = self._changes(self.want)
        if not (got.any() or want.any()):
            return True
        rounding = (
            4 * torch.finfo(self.before.dtype).eps if self.before.is_floating_point() else 0.0
        )
        is_shuffled = torch.allclose(got.sort().values, want.sort().values, rtol=1e-3 + rounding)
        return not is_shuffled and bool(
            (got.sum() - want.sum()).abs() <= max(1e-3, rounding) * (got - want).norm()
        )

    @cached_property
    def _is_written(self) -> Tensor:
        return (bits(self.got) != bits(self.before)) | (bits(self.want) != bits(self.before))

    @cached_property
    def _values(self) -> tuple[Tensor, Tensor]:
        return wide(self.got).where(self._is_written, 0.0), wide(self.want).where(
            self._is_written, 0.0
        )

    def _changes(self, tensor: Tensor) -> Tensor:
        return tensor.double().where(bits(tensor) != bits(self.before), 0).flatten()


def _quantile(sizes: Tensor, among: Tensor, quantile: float) -> float:
    """Takes a quantile of the sizes that are not zero."""
    chosen = sizes[among & (sizes > 0)]
    if not len(chosen):
        return 0.0
    return chosen[:: 1 + len(chosen) // SAMPLE].quantile(quantile, interpolation="lower").item()
