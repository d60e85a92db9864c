"""The blocks among which a token picks. It attends to the first and the latest ones anyway."""

import torch
from torch import Tensor

from nosa_tune.kernel_templates.cache.view import BLOCK_TOKENS, WINDOWS_PER_BLOCK
from nosa_tune.kernel_templates.selection.budget import Budget


def is_candidate(blocks: Tensor, positions: Tensor, budget: Budget) -> Tensor:
    """[tokens, 1, blocks]: whether the token at each position may pick the block."""
    own_blocks = positions[:, None, None] // BLOCK_TOKENS
    return (blocks >= budget.init) & (blocks < own_blocks - budget.local)


def is_free(window_count: int, positions: Tensor, budget: Budget) -> Tensor:
    """[tokens, 1, windows]: whether the window starts in a block that the token may pick."""
    windows = torch.arange(window_count, device=positions.device)
    return is_candidate(windows // WINDOWS_PER_BLOCK, positions, budget)
