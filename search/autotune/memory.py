"""A worker's copy of a call's tensors, and what a launch does to them."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from nosa_tune.search.autotune.snapshot import GUARD, Snapshot
from nosa_tune.search.core.checking import relative_error

Changes = dict[int, Tensor]  # the new contents of each tensor that a launch wrote, by its index
ONE_ELEMENT = 8  # a single element may be this many tolerances off, as a share of the largest
# For the narrowest float type of a call. Configs round partial results at different points.
TOLERANCES = {torch.float64: 2e-3, torch.float32: 2e-3, torch.float16: 5e-3, torch.bfloat16: 2e-2}
FP8_TOLERANCE = 6e-2
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Memory:
    """`tensors` are the call's, and after them the guards around their storages."""

    def __init__(self, snapshot: Snapshot, device: torch.device, tolerance: float | None) -> None:
        self._pristine, self._working = snapshot.buffers(device), snapshot.buffers(device)

        def tensors(buffers: list[Tensor]) -> list[Tensor]:
            return [*snapshot.tensors(buffers), *(guard for one in buffers for guard in (one[:GUARD], one[-GUARD:]))]

        self.tensors, self._before = tensors(self._working), tensors(self._pristine)
        self.guards = set(range(len(snapshot.views), len(self.tensors)))
        floats = (TOLERANCES.get(one.dtype, FP8_TOLERANCE) for one in self.tensors if one.is_floating_point())
        self.tolerance = max(floats, default=0.0) if tolerance is None else tolerance

    def restore(self) -> None:
        for working, pristine in zip(self._working, self._pristine, strict=True):
            working.copy_(pristine)

    def changes(self) -> Changes:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # a tensor may be in host memory
        pairs = enumerate(zip(self.tensors, self._before, strict=True))
        return {index: now.clone() for index, (now, before) in pairs if not torch.equal(_bits(now), _bits(before))}

    def differences(self, got: Changes, want: Changes) -> dict[int, float]:
        """The error in each tensor where that is above the tolerance."""
        errors = {index: self._error(index, got.get(index), want.get(index)) for index in got.keys() | want.keys()}
        return {index: error for index, error in errors.items() if not error <= self.tolerance}

    def _error(self, index: int, got: Tensor | None, want: Tensor | None) -> float:
        before = self._before[index]
        got, want = before if got is None else got, before if want is None else want
        if torch.equal(_bits(got), _bits(want)):
            return 0.0
        if not before.is_floating_point():
            return math.inf
        written = (_bits(got) != _bits(before)) | (_bits(want) != _bits(before))  # the rest may be huge garbage
        got, want = (_wide(one).where(written, 0.0) for one in (got, want))
        worst, largest = (one.nan_to_num(0.0, 0.0, 0.0).abs().max().item() for one in (got - want, want))
        single = worst / ONE_ELEMENT / largest if largest else 0.0
        return max(relative_error(got, want), relative_error(want, got), single)  # NaN must be in the same places

    def spoil_answers(self, changes_of: Callable[[], Changes]) -> bool:
        """For a launch that changes nothing. Its outputs may hold the answer already, hiding a config that skips work.

        An output is a tensor that the launch puts right after it has been halved. From then on it starts halved.
        Zeros stay, since a kernel may rely on them.
        """
        spoilt = False
        for index, before in enumerate(self._before):
            if before.is_floating_point() and 0 not in before.stride():
                answer = before.clone()
                before.copy_(_wide(answer) / 2)
                after = changes_of().get(index)
                if after is not None and relative_error(after, answer) <= self.tolerance:
                    spoilt = True
                else:
                    before.copy_(answer)
        return spoilt


def _bits(tensor: Tensor) -> Tensor:
    return tensor.view(_BITS.get(tensor.itemsize, tensor.dtype))


def _wide(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()
