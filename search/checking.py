"""Whether a config computes what the reference does."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nosa_tune.kernel_templates.template import Arguments, Config, Template, relative_error

# A near-tied pick that rounding flips moves a position's logits several times as far as rounding alone does.
HIGH_QUANTILE, FLIPPED_PICK = 0.95, 8


def logits_error(got: Tensor, want: Tensor) -> float:
    """The relative error of the worst sequence in [sequences, positions, vocab].

    That is its median position's or, if it is larger, an eighth of its 95th percentile.
    """
    errors = (got - want).norm(dim=-1) / want.norm(dim=-1)
    if not errors.isfinite().all():
        return math.inf
    high = errors.quantile(HIGH_QUANTILE, -1, interpolation="higher")
    return torch.maximum(errors.quantile(0.5, -1), high / FLIPPED_PICK).max().item()


def _poison(tensor: Tensor) -> Tensor:
    if tensor.dtype == torch.bool or tensor.is_complex():
        return tensor.fill_(torch.nan)
    return tensor.fill_(torch.nan if tensor.is_floating_point() else max(torch.iinfo(tensor.dtype).min + 1, -(2**30)))


class _PoisonedAllocations(TorchFunctionMode):
    """Fresh memory often still holds the previous candidate's right answer, which would hide an unwritten output."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return _poison(result) if func in (torch.empty, torch.empty_like, Tensor.new_empty) else result


class Check:
    """The reference's answer on some arguments, against which configs are compared."""

    def __init__(self, template: Template, arguments: Arguments) -> None:
        self.template, self.arguments = template, arguments
        self.expected = [output.clone() for output in self._outputs(template.reference)]

    def error(self, config: Config) -> float:
        """The largest relative error among the outputs."""
        with _PoisonedAllocations():
            outputs = self._outputs(partial(self.template.launch, config))
        return max(relative_error(got, want) for got, want in zip(outputs, self.expected, strict=True))

    def _outputs(self, compute: Callable[..., Any]) -> list[Tensor]:
        overwritten = [_poison(tensor) for tensor in self.template.overwrites(self.arguments)]
        self.template.restore(self.arguments)
        returned = self.template.comparable(compute(*self.arguments))
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # an output may be in host memory
        return [*returned, *overwritten]
