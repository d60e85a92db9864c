"""Attention in decode: what the methods share. One instance serves every step of a call."""

from abc import abstractmethod
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from nosa_tune.dispatch.kernels import Kernels
from nosa_tune.dispatch.schedule import Templates
from nosa_tune.kernel_templates.budget import Budget
from nosa_tune.kernel_templates.decode.admit import Admit
from nosa_tune.kernel_templates.decode.append import Append
from nosa_tune.kernel_templates.decode.attention import StepAttention
from nosa_tune.kernel_templates.decode.fetch import FetchPages
from nosa_tune.kernel_templates.decode.selection import StepSelection
from nosa_tune.kernel_templates.decode.step import PartialKeys, Pool, Step
from nosa_tune.runtime.forward import Add, Attention, Project
from nosa_tune.runtime.storage import Storage
from nosa_tune.runtime.weights import Weights


class Stepping(NamedTuple):
    """What a call's steps work on."""

    kernels: Kernels
    budget: Budget
    storage: Storage
    step: Step
    pools: list[Pool]  # one for each layer, or none


class Decode(Attention):
    templates: ClassVar[Templates] = (Append,)
    offload_templates: ClassVar[Templates] = ()

    def __init__(self, weights: Weights, stepping: Stepping) -> None:
        super().__init__(weights, stepping.kernels)
        _, self.budget, self.storage, self.step, self.pools = stepping
        self.chunk, self._rotation_at = len(self.step), self.shape.rope.on(self.storage.device)

    def __call__(self, layer: int, x: Tensor, project: Project, add: Add) -> Tensor:
        if layer == 0:
            self._rotation = self._rotation_at(self.step.positions, lambda: self.step.positions + 1)
        weights, kv = self.weights.layers[layer].heads, self.storage.layers[layer]
        q, forecasts = self.kernels[Append](
            project(x), self._rotation, weights, kv, self.step, self.shape.q_heads,
            self.pool(layer), self.partial_keys(layer),
        )  # fmt: skip
        add(x, self.attend(layer, q, forecasts).flatten(1))
        return x

    def pool(self, layer: int) -> Pool | None:
        return self.pools[layer] if self.pools else None

    def partial_keys(self, layer: int) -> PartialKeys | None:
        """Those that the new key must be added to, if the method keeps any."""
        return None

    @abstractmethod
    def attend(self, layer: int, q: Tensor, forecasts: Tensor) -> Tensor:
        """q [batch, q_heads, head_dim] -> the same."""


class Selected(NamedTuple):
    """The blocks that a layer attends to and, with offload, where in its pool they now are."""

    listed: Tensor
    pool: Pool | None
    slots: Tensor | None


class SelectingDecode(Decode):
    templates: ClassVar[Templates] = (*Decode.templates, StepSelection, StepAttention)
    offload_templates = (Admit, FetchPages)

    def attend(self, layer: int, q: Tensor, forecasts: Tensor) -> Tensor:
        selected = self.selected(layer, q, forecasts)
        return self.kernels[StepAttention](q, self.storage.layers[layer], self.step, self.scale, *selected)

    @abstractmethod
    def scores(self, layer: int, q: Tensor, forecasts: Tensor) -> Tensor:
        """A layer's window scores, from its own heads."""

    def selected(self, layer: int, q: Tensor, forecasts: Tensor) -> Selected:
        return self.select(layer, self.scores(layer, q, forecasts))

    def select(self, layer: int, scores: Tensor) -> Selected:
        """From a layer's window scores to its blocks, on the GPU."""
        kv, pool = self.storage.layers[layer], self.pool(layer)
        listed = self.kernels[StepSelection](scores, kv, self.step, self.budget)
        if pool is None:
            return Selected(listed, None, None)
        slots, route, misses = self.kernels[Admit](listed, pool, self.step)
        self.kernels[FetchPages](kv.pages.flatten(0, 1), pool.pages.flatten(0, 2), route, misses)
        return Selected(listed, pool, slots)


class LookaheadDecode(SelectingDecode):
    """A second stream scores, selects and fetches the next layer's blocks while this layer runs."""

    def __init__(self, weights: Weights, stepping: Stepping) -> None:
        super().__init__(weights, stepping)
        self._streams = torch.get_device_module(self.storage.device)
        self._side = self._streams.Stream(priority=-1)  # its small kernels must not queue behind a matrix product

    @abstractmethod
    def foresee(self, layer: int, forecast: Tensor) -> Tensor:
        """A layer's window scores, from the forecast of the one before."""

    def selected(self, layer: int, q: Tensor, forecasts: Tensor) -> Selected:
        main = self._streams.current_stream()
        if layer == 0:
            selected = super().selected(0, q, forecasts)
        else:
            main.wait_stream(self._side)
            selected = self._ahead
        if layer + 1 < len(self.weights.layers):
            self._side.wait_stream(main)
            self._in_use = forecasts  # or the main stream would reuse their memory meanwhile
            with self._streams.stream(self._side):
                self._ahead: Selected = self.select(layer + 1, self.foresee(layer + 1, forecasts[0]))
        return selected
