"""Quest (arXiv 2406.10774) as a selection rule. From this folder:

    nosa-tune quality TEXT --model FOLDER --method quest:Quest --budget 16,11,4,1

or `nosa_tune.load(model, method="quest:Quest")`.
"""

import torch
from torch import Tensor

import nosa_tune


class Quest(nosa_tune.Rule):
    """A block's least and greatest key in each channel bound the logit that any of its keys can
    have.
    """

    def summarise(self, keys: Tensor) -> Tensor:
        """[n, 64, head_dim] -> [n, 2, head_dim]"""
        return torch.stack([keys.amin(1), keys.amax(1)], 1)

    def score(self, q: Tensor, summaries: Tensor) -> Tensor:
        """[n, tokens, group, head_dim] and [n, blocks, 2, head_dim] -> [n, tokens, blocks]

        A group's heads share their blocks, so their bounds are added.
        """
        least, greatest = summaries.float().unbind(2)
        return (
            q.float().clamp(max=0).sum(2) @ least.mT + q.float().clamp(min=0).sum(2) @ greatest.mT
        )
