"""The layers' attention in decode. One instance serves every step of a call."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from nosa_tune.attention.backend import Backend, Context
from nosa_tune.attention.sparse import Selected, SparseBackend
from nosa_tune.dispatch.kernels import Kernels
from nosa_tune.kernel_templates.attention.softmax import new_tally
from nosa_tune.kernel_templates.decode.append import Append
from nosa_tune.kernel_templates.decode.pool import Admit, FetchPages
from nosa_tune.kernel_templates.decode.step import Pool, Step
from nosa_tune.kv_cache.storage import Storage
from nosa_tune.models.forward import Add, Attention, Project
from nosa_tune.models.rotations import Rotations
from nosa_tune.models.weights import Weights


class Stepping(NamedTuple):
    """What a call's steps work on."""

    kernels: Kernels
    storage: Storage
    step: Step
    pools: list[Pool]  # one for each layer, or none


class Decode(Attention):
    def __init__(self, backend: Backend, weights: Weights, stepping: Stepping) -> None:
        super().__init__(weights, stepping.kernels)
        self.backend = backend
        self.storage = stepping.storage
        self.step = stepping.step
        self.pools = stepping.pools
        self.chunk = len(self.step)
        self._rotation_at = self.shape.rope.on(self.storage.device)
        tally = new_tally(self.storage.device)
        views = map(self.storage.view, range(len(weights.layers)))
        self.contexts = [Context(self.kernels, kv, self.scale, tally) for kv in views]

    def __call__(self, layer: int, x: Tensor, project: Project, add: Add) -> Tensor:
        if layer == 0:
            rope = self._rotation_at(self.step.positions, lambda: self.step.positions + 1)
            self.rotations = Rotations(self.shape, rope)
        context = self.contexts[layer]
        pool = self.pool(layer)
        channels = self.storage.tensors.get("channels")
        q, forecasts = self.kernels[Append](
            heads=project(x),
            rotation=self.rotations.of(layer),
            weights=self.weights.layers[layer].heads,
            kv=context.kv,
            step=self.step,
            pool=pool,
            channels=None if channels is None else channels[layer],
        )
        out = torch.empty_like(q)
        self.attend(layer, q, forecasts, out)
        add(x, out.flatten(1))
        return x

    def pool(self, layer: int) -> Pool | None:
        return self.pools[layer] if self.pools else None

    def attend(self, layer: int, q: Tensor, forecasts: Tensor, out: Tensor) -> None:
        self.backend.step(self.contexts[layer], q, self.step, out)


class SelectingDecode(Decode):
    """With offload, the selected blocks are fetched before they are attended."""

    backend: SparseBackend

    def attend(self, layer: int, q: Tensor, forecasts: Tensor, out: Tensor) -> None:
        select = partial(self.selected, layer, q, forecasts)
        self.backend.step(
            self.contexts[layer], q, self.step, out, pool=self.pool(layer), select=select
        )

    def scores(self, layer: int, q: Tensor) -> Tensor:
        return self.backend.scorer.step(self.contexts[layer], q, self.step)

    def selected(self, layer: int, q: Tensor, forecasts: Tensor) -> Selected:
        """Gives the blocks that this layer attends to."""
        return self.select(layer, self.scores(layer, q))

    def select(self, layer: int, scores: Tensor) -> Selected:
        """Picks blocks by their scores and, with offload, fetches those that the pool lacks."""
        listed = self.backend.select(self.contexts[layer], scores, self.step)
        pool = self.pool(layer)
        if pool is None:
            return Selected(listed)
        slots, route, misses = self.kernels[Admit](listed, pool, self.step)
        on_host = self.storage.tensors["pages"][layer].flatten(0, 1)
        self.kernels[FetchPages](on_host, pool.pages.flatten(0, 2), route, misses)
        return Selected(listed, slots)


class LookaheadDecode(SelectingDecode):
    """A second stream scores, selects and fetches the next layer's blocks while this layer runs."""

    def __init__(self, backend: Backend, weights: Weights, stepping: Stepping) -> None:
        super().__init__(backend, weights, stepping)
        self._streams = torch.get_device_module(self.storage.device)
        # Its small kernels must not queue behind a matrix product.
        self._side = self._streams.Stream(priority=-1)

    def foresee(self, layer: int, forecast: Tensor) -> Tensor:
        """Scores a layer's blocks, from the forecast of the layer before."""
        return self.scores(layer, forecast)

    def selected(self, layer: int, q: Tensor, forecasts: Tensor) -> Selected:
        main = self._streams.current_stream()
        if layer == 0:
            # The first layer forecasts for itself too, or else goes by its queries.
            own_forecast = forecasts[1] if len(forecasts) > 1 else q
            selected = super().selected(0, own_forecast, forecasts)
        else:
            main.wait_stream(self._side)
            selected = self._ahead
        if layer + 1 < len(self.weights.layers):
            forecast = self.rotations.for_next_layer(layer, forecasts[0])
            self._side.wait_stream(main)
            self._in_use = forecast  # or the main stream would reuse its memory meanwhile
            with self._streams.stream(self._side):
                self._ahead: Selected = self.select(layer + 1, self.foresee(layer + 1, forecast))
        return selected
