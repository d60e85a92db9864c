"""Keeping large logits from costing time.

An unshifted softmax is the fastest, but a tile whose weights overflow is computed twice. A layer in
which many are takes the shifted kernel from then on.
"""

from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from nosa_tune.dispatch.kernels import Kernels
from nosa_tune.dispatch.plan import Choice
from nosa_tune.kernel_templates.attention.softmax import new_tally

# The share of a layer's rows at which computing them twice costs what the shifted kernel does.
MOST_REDONE = 1 / 3


class LayerKernels:
    """One call's kernels for each layer, and the tiles that they redo."""

    def __init__(
        self,
        kernels: Kernels,
        layers: int,
        device: torch.device,
        shifted: frozenset[int] = frozenset(),
    ) -> None:
        self.kernels = kernels
        self.shifted = shifted
        self.tallies = new_tally(device, layers)

    def layer(self, index: int) -> tuple[Kernels, Tensor]:
        """Returns a layer's kernels, and the tally that they add to."""
        kernels = self._shifted_kernels if index in self.shifted else self.kernels
        return kernels, self.tallies[index]

    def share_kept(self) -> float:
        """The share of earlier blocks that a threshold kept. It waits for the GPU."""
        kept, dropped = self.tallies[:, 2:].sum(0).tolist()
        return kept / (kept + dropped) if dropped else 1.0

    @cached_property
    def _shifted_kernels(self) -> Kernels:
        plan = self.kernels.plan
        choices = dict(plan.choices)
        for name, choice in plan.choices.items():
            if not getattr(choice.config, "shifted", True):
                choices[name] = Choice(type(choice.config)())  # every default is shifted
        return Kernels(replace(plan, choices=choices), launch=self.kernels.launches)


class Overflows:
    """What a model's prefills have shown so far."""

    def __init__(self) -> None:
        self.redone_tiles = 0
        self.shifted: frozenset[int] = frozenset()
        # The tiles that `mixed` took each way.
        self.united_tiles = 0
        self.tail_tiles = 0

    def learn(self, layer_kernels: LayerKernels, rows: int) -> None:
        """Learns from a finished call, whose layers each had so many rows. It waits for the GPU."""
        redone_tiles, redone_rows, united_tiles, tail_tiles = layer_kernels.tallies.T.tolist()
        self.redone_tiles += sum(redone_tiles)
        self.united_tiles += sum(united_tiles)
        self.tail_tiles += sum(tail_tiles)
        self.shifted |= {
            layer for layer, count in enumerate(redone_rows) if count > MOST_REDONE * rows
        }
