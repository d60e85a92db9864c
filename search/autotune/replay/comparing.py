"""Whether two launches left the same result in one tensor."""

import math
from collections.abc import Iterable
from functools import cached_property

import torch
from torch import Tensor

from nosa_tune.search.core.checking import EIGHT_BITS, TOLERANCES, relative_error

ONE_ELEMENT = 8  # a single element may be this many tolerances off, as a share of the largest
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def usual_tolerance(tensors: Iterable[Tensor]) -> float:
    """That of the narrowest float type."""
    floats = (one.dtype for one in tensors if one.is_floating_point())
    return max((TOLERANCES.get(dtype, EIGHT_BITS).of_kernel for dtype in floats), default=0.0)


def bits(tensor: Tensor) -> Tensor:
    return tensor.view(_BITS.get(tensor.itemsize, tensor.dtype))


def wide(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


class Comparison:
    """Only the elements that either launch changed count, since the rest may be huge garbage."""

    def __init__(self, before: Tensor, got: Tensor | None, want: Tensor | None) -> None:
        self.before, self.got, self.want = before, before if got is None else got, before if want is None else want

    @cached_property
    def _written(self) -> tuple[Tensor, Tensor]:
        written = (bits(self.got) != bits(self.before)) | (bits(self.want) != bits(self.before))
        return wide(self.got).where(written, 0.0), wide(self.want).where(written, 0.0)

    @cached_property
    def error(self) -> float:
        if torch.equal(bits(self.got), bits(self.want)):
            return 0.0
        if not self.before.is_floating_point():
            return math.inf
        got, want = self._written
        worst, largest = (one.nan_to_num(0.0, 0.0, 0.0).abs().max().item() for one in (got - want, want))
        single = worst / ONE_ELEMENT / largest if largest else 0.0
        return max(relative_error(got, want), relative_error(want, got), single)  # NaN must be in the same places

    @cached_property
    def gap(self) -> Tensor:
        """The difference's length and its largest element. They are NaN unless both are finite in the same places."""
        got, want = self._written
        difference = (got - want).masked_fill((got == want) | got.isnan() & want.isnan(), 0.0).double()
        return torch.stack([difference.norm(), difference.abs().max()])

    def has_the_same_total(self) -> bool:
        """As partial sums have, when each config splits the work its own way. Shuffled values do not count."""
        got, want = (one.double().where(bits(one) != bits(self.before), 0) for one in (self.got, self.want))
        rounding = 4 * torch.finfo(self.before.dtype).eps if self.before.is_floating_point() else 0.0
        shuffled = torch.allclose(got.flatten().sort().values, want.flatten().sort().values, rtol=1e-3 + rounding)
        return not shuffled and bool((got.sum() - want.sum()).abs() <= max(1e-3, rounding) * (got - want).norm())
