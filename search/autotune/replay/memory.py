"""A worker's copy of a call's tensors, and what a launch does to them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from nosa_tune.search.autotune.arguments import writable
from nosa_tune.search.autotune.replay.comparing import bits
from nosa_tune.search.autotune.replay.snapshot import Snapshot


class Area(NamedTuple):
    """An argument's tensor, or all the rest of its storage with the guards on each side."""

    tensor: str
    is_outside: bool = False


class Effect(NamedTuple):
    """What one launch did to the memory."""

    contents: dict[Area, Tensor]  # of whatever is no longer as it was at the start
    written: set[Area]  # by the kernel itself, not by a hook


@dataclass(eq=False)
class MemoryState:
    """One copy of the call's memory."""

    buffers: list[Tensor]
    areas: dict[Area, Tensor]  # views of the buffers
    is_redrawn: bool = False
    scalars: dict[str, float] = field(default_factory=dict)  # in place of the call's own

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {area.tensor: view for area, view in self.areas.items() if not area.is_outside}

    @property
    def floats(self) -> dict[str, Tensor]:
        return {
            name: tensor
            for name, tensor in self.tensors.items()
            if tensor.is_floating_point() and tensor.numel()
        }


class Memory:
    """Launches run on the `working` contents, which are first restored from some start."""

    def __init__(self, snapshot: Snapshot, device: torch.device) -> None:
        self._snapshot = snapshot
        self._view_indices: dict[str, int] = {}
        buffers = snapshot.buffers(device)
        self.call_tensors = snapshot.tensors(buffers)
        self.working = MemoryState(buffers, {})
        self.real = self.working

    def name(self, arguments: Mapping[str, Tensor]) -> None:
        """Names the areas. Tensors that only a hook or the grid holds count as outside them."""
        identities = list(map(id, self.call_tensors))
        self._view_indices = {
            name: identities.index(id(tensor)) for name, tensor in arguments.items()
        }
        self.working = self._contents_of(self.working.buffers)
        self.real = self.copy_of(self.working)

    def copy_of(self, contents: MemoryState) -> MemoryState:
        return self._contents_of([buffer.clone() for buffer in contents.buffers])

    def outside_of(self, name: str) -> Area:
        """Tensors that share a storage share this area, which is named after the first of them."""
        views = self._snapshot.views
        region = views[self._view_indices[name]].region
        first = next(
            other for other, index in self._view_indices.items() if views[index].region == region
        )
        return Area(first, is_outside=True)

    def restore(self, start: MemoryState) -> None:
        for working, buffer in zip(self.working.buffers, start.buffers, strict=True):
            working.copy_(buffer)

    def outcome_of(
        self, launch: Callable[[], object], start: MemoryState, *, after_hooks: bool
    ) -> Effect:
        prepared = self._changes_from(start) if after_hooks else {}
        launch()
        contents = self._changes_from(start)
        by_hooks = {
            area
            for area in prepared.keys() & contents
            if torch.equal(bits(prepared[area]), bits(contents[area]))
        }
        return Effect(contents, (prepared.keys() | contents) - by_hooks)

    def _contents_of(self, buffers: list[Tensor]) -> MemoryState:
        tensors = self._snapshot.tensors(buffers)
        areas = {}
        for name, index in self._view_indices.items():
            tensor = tensors[index]
            areas[Area(name)] = writable(tensor)
            buffer = buffers[self._snapshot.views[index].region]
            whole_elements = len(buffer) // tensor.itemsize * tensor.itemsize
            areas.setdefault(self.outside_of(name), buffer[:whole_elements].view(tensor.dtype))
        return MemoryState(buffers, areas)

    def _changes_from(self, start: MemoryState) -> dict[Area, Tensor]:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # a tensor may be in host memory
        now = self.working.areas

        def changed(*, outside: bool) -> dict[Area, Tensor]:
            areas = (area for area in now if area.is_outside == outside)
            return {
                area: now[area].clone()
                for area in areas
                if not torch.equal(bits(now[area]), bits(start.areas[area]))
            }

        inside = changed(outside=False)
        for area in inside:  # so that only the changes around them are left
            now[area].copy_(start.areas[area])
        outside = changed(outside=True)
        for area, contents in inside.items():
            now[area].copy_(contents)
        return inside | outside
