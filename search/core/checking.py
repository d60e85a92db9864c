"""Comparing results, and making sure that a config has to write its own."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class Tolerance(NamedTuple):
    """The largest relative error that rounding to a type explains."""

    of_template: float  # against its reference in float32
    # For anyone's kernel, whose configs and reference may each round partial results.
    of_kernel: float


TOLERANCES = {
    torch.float64: Tolerance(1e-4, 2e-3),
    torch.float32: Tolerance(1e-4, 2e-3),
    torch.float16: Tolerance(1e-3, 5e-3),
    torch.bfloat16: Tolerance(5e-3, 2e-2),
}
EIGHT_BITS = Tolerance(6e-2, 6e-2)


def relative_error(got: Tensor, want: Tensor) -> float:
    """Computes ‖got - want‖ / ‖want‖.

    NaN in `want` marks an element as unspecified. Integers and infinities must be equal.
    """
    if got.shape != want.shape:
        return math.inf
    if not (want.is_floating_point() or want.is_complex()):
        return 0.0 if torch.equal(got, want) else math.inf
    wide = torch.promote_types(want.dtype if want.itemsize > 1 else torch.float16, torch.float32)
    got = got.to(wide)
    want = want.to(wide)
    difference = torch.where(want.isnan() | (got == want), 0.0, got - want)
    size = want.where(want.isfinite(), 0.0)
    if not difference.any():
        return 0.0
    largest = size.abs().max().clamp(min=1e-30)  # or the squares of large values would overflow
    error = (difference / largest).norm() / (size / largest).norm()
    return error.nan_to_num(math.inf, math.inf).item()


def poison(tensor: Tensor) -> Tensor:
    """Fills the tensor with a value that no kernel is likely to write."""
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        return tensor.fill_(torch.nan)
    return tensor.fill_(max(torch.iinfo(tensor.dtype).min + 1, -(2**30)))


class PoisonedAllocations(TorchFunctionMode):
    """Poisons new tensors, or an unwritten output might hold an earlier config's answer."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return (
            poison(result) if func in (torch.empty, torch.empty_like, Tensor.new_empty) else result
        )


def tensors_in(arguments: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
    """Yields each tensor among the arguments, however deep, with a name that says where."""
    for name, value in arguments.items():
        if isinstance(value, Tensor):
            yield name, value
        elif isinstance(value, tuple | list):
            yield from tensors_in({f"{name}[{index}]": item for index, item in enumerate(value)})
        elif dataclasses.is_dataclass(value) and not hasattr(value, "base"):
            yield from tensors_in(
                {
                    f"{name}.{field.name}": getattr(value, field.name)
                    for field in dataclasses.fields(value)
                }
            )
        elif hasattr(value, "base"):  # a tensor descriptor, or a tensor under another type
            yield from tensors_in({name: value.base})
