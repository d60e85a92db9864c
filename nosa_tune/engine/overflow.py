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

# Of a layer's rows. Near there, computing them twice costs what the shifted kernel does.
MOST_REDONE = 1 / 3


class Watch:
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
        """Its kernels, and the tally that they add to."""
        return self._shifted_kernels if index in self.shifted else self.kernels, self.tallies[index]

    def share_kept(self) -> float:
        """Of the earlier blocks, under a threshold. It waits for the GPU."""
        kept, dropped = self.tallies[:, 2:].sum(0).tolist()
        return kept / (kept + dropped) if dropped else 1.0

    @cached_property
    def _shifted_kernels(self) -> Kernels:
        plan = self.kernels.plan
        unshifted = {
            name: one
            for name, one in plan.choices.items()
            if not getattr(one.config, "shifted", True)
        }
        choices = plan.choices | {
            name: Choice(type(one.config)()) for name, one in unshifted.items()
        }
        return Kernels(replace(plan, choices=choices), launch=self.kernels.launches)


class Overflows:
    """What a model's prefills have shown so far."""

    def __init__(self) -> None:
        self.redone_tiles = 0
        self.shifted = frozenset[int]()
        self.united_tiles = self.tail_tiles = 0  # as mixed attention chose

    def learn(self, watch: Watch, rows: int) -> None:
        """From a finished call, in which each layer had so many rows of queries.

        It waits for the GPU.
        """
        tiles, redone_rows, united, apart = watch.tallies.T.tolist()
        self.redone_tiles += sum(tiles)
        self.united_tiles = self.united_tiles + sum(united)
        self.tail_tiles = self.tail_tiles + sum(apart)
        self.shifted |= {
            layer for layer, count in enumerate(redone_rows) if count > MOST_REDONE * rows
        }
