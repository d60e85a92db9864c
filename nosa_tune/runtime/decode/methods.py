"""The four methods in decode: how each finds a token's blocks, and when. One instance serves every step of a call."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from nosa_tune.dispatch.plan import Kernels
from nosa_tune.kernel_templates.decode.step import PartialKeys, Pool, Step
from nosa_tune.kernel_templates.layout import logit_scale
from nosa_tune.runtime.engine import Engine
from nosa_tune.runtime.storage import Storage


class Selected(NamedTuple):
    """The blocks that a layer attends to and, with offload, where in its pool they now are."""

    listed: Tensor
    pool: Pool | None
    slots: Tensor | None


class StepMethod:
    def __init__(self, engine: Engine, kernels: Kernels, storage: Storage, step: Step, pools: list[Pool]) -> None:
        self.weights, self.budget, self.kernels, self.storage = engine.weights, engine.budget, kernels, storage
        self.step, self.pools, self.shape = step, pools, storage.shape
        self.scale = logit_scale(self.shape.head_dim)

    def project(self, layer: int, normed: Tensor) -> Tensor:
        """q, k and v, and then any forecasts."""
        width = (self.shape.q_heads + 2 * self.shape.kv_heads) * self.shape.head_dim
        return F.linear(normed, self.weights.layers[layer].projections[:width])

    def pool(self, layer: int) -> Pool | None:
        return self.pools[layer] if self.pools else None

    def partial_keys(self, layer: int) -> PartialKeys | None:
        keys, channels = self.storage.partial_keys, self.storage.channels
        return None if keys is None or channels is None else PartialKeys(keys[layer], channels[layer])

    def attend(self, layer: int, q: Tensor, forecasts: Tensor) -> Tensor:
        raise NotImplementedError


class DenseStep(StepMethod):
    """With offload it has no pool, and reads the whole cache across PCIe in every step."""

    def attend(self, layer: int, q: Tensor, forecasts: Tensor) -> Tensor:
        return self.kernels.step_dense(q, self.storage.layers[layer], self.step, self.scale)


class SparseStep(StepMethod):
    def attend(self, layer: int, q: Tensor, forecasts: Tensor) -> Tensor:
        selected = self.selected(layer, q, forecasts)
        return self.kernels.step_attention(q, self.storage.layers[layer], self.step, self.scale, *selected)

    def selected(self, layer: int, q: Tensor, forecasts: Tensor) -> Selected:
        return self.select(layer, self.kernels.step_scores(q, self.storage.layers[layer], self.step, self.scale))

    def select(self, layer: int, scores: Tensor) -> Selected:
        """From a layer's window scores to its blocks, on the GPU."""
        kv, pool = self.storage.layers[layer], self.pool(layer)
        listed = self.kernels.step_selection(scores, kv, self.step, self.budget)
        if pool is None:
            return Selected(listed, None, None)
        slots, *misses = self.kernels.admit(listed, pool, self.step)
        self.kernels.fetch_pages(kv.pages.flatten(0, 1), pool.pages.flatten(0, 2), *misses)
        return Selected(listed, pool, slots)


class LookaheadStep(SparseStep):
    """A second stream scores, selects and fetches the next layer's blocks while this layer runs."""

    def __init__(self, engine: Engine, kernels: Kernels, storage: Storage, step: Step, pools: list[Pool]) -> None:
        super().__init__(engine, kernels, storage, step, pools)
        self._streams = torch.get_device_module(storage.device)
        self._side = self._streams.Stream(priority=-1)  # its small kernels must not queue behind a matrix product

    def selected(self, layer: int, q: Tensor, forecasts: Tensor) -> Selected:
        main = self._streams.current_stream()
        if layer == 0:
            selected = self.first_selected(q, forecasts)
        else:
            main.wait_stream(self._side)
            selected, _ = self._ahead
        if layer + 1 < len(self.weights.layers):
            self._side.wait_stream(main)
            with self._streams.stream(self._side):
                # Holding on to the forecasts stops the main stream from reusing their memory meanwhile.
                self._ahead: tuple[Selected, Tensor] = (
                    self.select(layer + 1, self.foresee(layer + 1, forecasts[0])),
                    forecasts,
                )
        return selected

    def first_selected(self, q: Tensor, forecasts: Tensor) -> Selected:
        return super().selected(0, q, forecasts)

    def foresee(self, layer: int, forecast: Tensor) -> Tensor:
        """A layer's window scores, from the forecast of the one before."""
        raise NotImplementedError


class SpardaStep(LookaheadStep):
    def project(self, layer: int, normed: Tensor) -> Tensor:
        return F.linear(normed, self.weights.layers[layer].projections)

    def first_selected(self, q: Tensor, forecasts: Tensor) -> Selected:
        return self.select(0, self.foresee(0, forecasts[1]))

    def foresee(self, layer: int, forecast: Tensor) -> Tensor:
        return self.kernels.step_forecast(forecast, self.storage.layers[layer], self.step)


class InfiniGenStep(LookaheadStep):
    """It speculates the next layer's queries from this layer's input.

    Only each group's sum is needed, and RoPE is linear, so the heads' weights are added beforehand.
    """

    def __init__(self, engine: Engine, kernels: Kernels, storage: Storage, step: Step, pools: list[Pool]) -> None:
        super().__init__(engine, kernels, storage, step, pools)
        shape = self.shape
        by_group = (shape.kv_heads, shape.q_heads // shape.kv_heads, shape.head_dim)
        self._summed = [
            layer.projections[: shape.q_heads * shape.head_dim].unflatten(0, by_group).sum(1).flatten(0, 1)
            for layer in self.weights.layers[1:]
        ]

    def project(self, layer: int, normed: Tensor) -> Tensor:
        qkv = super().project(layer, normed)
        return torch.cat([qkv, F.linear(normed, self._summed[layer])], 1) if layer < len(self._summed) else qkv

    def foresee(self, layer: int, forecast: Tensor) -> Tensor:
        return self.kernels.step_speculation(forecast, self.partial_keys(layer), self.step)


STEP_METHODS = {"dense": DenseStep, "sparse": SparseStep, "infinigen": InfiniGenStep, "sparda": SpardaStep}
