"""A worker's copy of a call's tensors, and what a launch does to them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from nosa_tune.search.autotune.arguments import is_blank, writable
from nosa_tune.search.autotune.replay.comparing import bits, wide
from nosa_tune.search.autotune.replay.snapshot import Snapshot
from nosa_tune.search.core.checking import relative_error
from nosa_tune.search.core.verdict import AROUND


class Outcome(NamedTuple):
    contents: dict[str, Tensor]  # of whatever is no longer as the caller left it
    written: set[str]  # by the kernel itself, not by a hook


class Memory:
    """Tensors are known by their arguments' names. The rest of a tensor's storage, with its guards, is `around` it."""

    def __init__(self, snapshot: Snapshot, device: torch.device) -> None:
        self._snapshot, self._pristine, self._working = snapshot, snapshot.buffers(device), snapshot.buffers(device)
        self.tensors = snapshot.tensors(self._working)
        self.now, self.before, self.around = dict[str, Tensor](), dict[str, Tensor](), dict[str, str]()

    def name(self, arguments: Mapping[str, Tensor]) -> None:
        """Tensors that only a hook or the grid holds get no name, and so count as outside the arguments."""
        pristine, arounds = self._snapshot.tensors(self._pristine), dict[int, str]()
        for name, tensor in arguments.items():
            index = next(index for index, one in enumerate(self.tensors) if one is tensor)
            self.now[name], self.before[name] = writable(tensor), writable(pristine[index])
            region = self._snapshot.views[index].region
            if region not in arounds:
                arounds[region] = around = AROUND + name
                size = len(self._working[region]) // tensor.itemsize * tensor.itemsize
                self.now[around] = self._working[region][:size].view(tensor.dtype)
                self.before[around] = self._pristine[region][:size].view(tensor.dtype)
            self.around[name] = arounds[region]

    def fill_blanks(self) -> None:
        """Gives random values to floats that are all zeros, and in place of NaN."""
        chance = torch.Generator().manual_seed(0)
        for before in filter(is_blank, self._floats().values()):
            held, values = wide(before), torch.rand(before.shape, generator=chance).to(before.device) + 0.5
            before.copy_(values.where(held.isnan() | ~held.any(), held))
        self.restore()

    def restore(self) -> None:
        for working, pristine in zip(self._working, self._pristine, strict=True):
            working.copy_(pristine)

    def changes(self) -> dict[str, Tensor]:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # a tensor may be in host memory
        inside = {name: self.now[name].clone() for name in self.around if self._has_changed(name)}
        for name in inside:
            self.now[name].copy_(self.before[name])
        outside = {name: self.now[name].clone() for name in set(self.around.values()) if self._has_changed(name)}
        for name, contents in inside.items():
            self.now[name].copy_(contents)
        return inside | outside

    def outcome_of(self, launch: Callable[[], object]) -> Outcome:
        prepared = self.changes()
        launch()
        contents = self.changes()
        same = {name for name in prepared.keys() & contents if torch.equal(bits(prepared[name]), bits(contents[name]))}
        return Outcome(contents, (prepared.keys() | contents) - same)

    def spoil_answers(self, launched: Callable[[], Outcome], tolerance: float) -> bool:
        """For a launch that changes nothing. Its outputs may hold the answer already, hiding a config that skips work.

        An output is a tensor that the launch puts right after it has been halved. From then on it starts halved.
        Zeros stay, since a kernel may rely on them.
        """
        spoilt = False
        for name, before in self._floats().items():
            answer = before.clone()
            before.copy_(wide(answer) / 2)
            after = launched().contents.get(name)
            if after is not None and relative_error(after, answer) <= tolerance:
                spoilt = True
            else:
                before.copy_(answer)
        return spoilt

    @contextmanager
    def jittered(self, share: float) -> Iterator[float]:
        """Inside, each float starts off by a random share of itself. Gives that share, which the types may raise."""
        kept = {name: tensor.clone() for name, tensor in self._floats().items() if tensor.itemsize > 1}
        share = max([share, *(torch.finfo(tensor.dtype).eps for tensor in kept.values())])
        for name, tensor in kept.items():
            self.before[name].copy_(wide(tensor) * torch.randn_like(wide(tensor)).mul_(share).add_(1))
        try:
            yield share
        finally:
            for name, tensor in kept.items():
                self.before[name].copy_(tensor)

    def _floats(self) -> dict[str, Tensor]:
        return {name: self.before[name] for name in self.around if self.before[name].is_floating_point()}

    def _has_changed(self, name: str) -> bool:
        return not torch.equal(bits(self.now[name]), bits(self.before[name]))
