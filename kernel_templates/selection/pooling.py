"""From window scores to block scores."""

import torch
from torch import Tensor
from torch.nn import functional as F

from nosa_tune.kernel_templates.cache.layout import WINDOWS_PER_BLOCK


def pool(window_scores: Tensor, blocks: int) -> Tensor:
    """[..., windows] -> [..., blocks]: block b takes the maximum of windows 4b - 1 to 4b + 3."""
    padding = (1, WINDOWS_PER_BLOCK * (blocks + 1) - window_scores.shape[-1])
    padded = F.pad(window_scores, padding, value=-torch.inf)
    return padded.unfold(-1, WINDOWS_PER_BLOCK + 1, WINDOWS_PER_BLOCK).amax(-1)[..., :blocks]
