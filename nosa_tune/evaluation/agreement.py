"""How much neighbouring tokens agree on their picks, which decides how fast attention can be."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nosa_tune.api.model import Model
from nosa_tune.db.records import Amount
from nosa_tune.dispatch.kernels import Kernels
from nosa_tune.kernel_templates.cache.batch import Batch
from nosa_tune.kernel_templates.cache.view import BLOCK_TOKENS
from nosa_tune.kernel_templates.selection.budget import Budget
from nosa_tune.kernel_templates.selection.picks import Picks, Selection

NEIGHBOURS = 8


@dataclass(frozen=True)
class Agreement:
    kept: Amount  # the share of a token's picks that the next token makes too
    union: Amount  # the blocks that eight neighbours pick between them, over one token's

    def __str__(self) -> str:
        return f"{self.kept:.0%} kept, union {self.union:.2f}×"

    @classmethod
    def of(cls, model: Model, ids: Sequence[int] | np.ndarray) -> "Agreement | None":
        """Measures it in one sequence's last whole block, over all layers but the last.

        It returns None if no token there picks.
        """
        ids = np.asarray(ids)[: len(ids) // BLOCK_TOKENS * BLOCK_TOKENS]
        masks = []
        if not model.engine.method.selects or len(ids) <= model.budget.total * BLOCK_TOKENS:
            return None
        engine = model.engine  # any plan will do, even for a strict model
        workload = engine.shape.workload(engine.dtype, engine.budget, 1, len(ids))
        kernels = Kernels.on(
            model.runner.dispatcher.plan(workload, engine.method, engine.offload), model.device
        )
        select = kernels[Selection]

        def noting_picks(
            scores: Tensor | None, importance: Tensor, batch: Batch, budget: Budget
        ) -> Picks:
            if (
                scores is not None
                and batch.pieces[-1].stop == len(ids)
                and batch.tokens >= BLOCK_TOKENS
            ):
                candidates = scores[
                    -BLOCK_TOKENS:, :, budget.init : batch.blocks - 1 - budget.local
                ]
                picks = candidates.argsort(dim=2, descending=True, stable=True)[..., : budget.tail]
                masks.append(torch.zeros_like(candidates).scatter_(2, picks, 1.0))
            return select(scores, importance, batch, budget)

        kernels.functions[Selection.name] = noting_picks
        engine.run(kernels, engine.new_storage([len(ids)]), [ids], np.array([[len(ids) - 1]]))
        if not masks:
            return None
        picked = torch.cat(masks, 1)
        kept = picked[1:] * picked[:-1]
        union = picked.unflatten(0, (-1, NEIGHBOURS)).amax(1)
        picked_share = picked.mean()
        return cls(
            kept=round((kept.mean() / picked_share).item(), 3),
            union=round((union.mean() / picked_share).item(), 3),
        )


def agreement_if_arranged(model: Model, ids: Sequence[int] | np.ndarray) -> Agreement | None:
    """Measures it for a preset that was made to agree, whose results mean nothing without it."""
    return Agreement.of(model, ids) if model.engine.shape.query_noise else None
