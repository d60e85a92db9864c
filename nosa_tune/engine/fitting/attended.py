"""Where dense attention really looks.

`sparse` scores a window by its mean key, which can hide the one token that a head looks for. A
forecast that only imitates those scores loses more such tokens still. So for a model that was
trained dense, a fit also learns from the attention itself.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from nosa_tune.engine.fitting.candidates import is_free
from nosa_tune.kernel_templates.cache.view import STRIDE_TOKENS, WINDOW_TOKENS, WINDOWS_PER_BLOCK
from nosa_tune.kernel_templates.selection.budget import Budget

TOKENS_AT_ONCE = 128  # whose logits over the whole passage are in memory


class Attended(NamedTuple):
    """For each token, the windows that get most of its attention, among those that it may pick.

    As many are kept as its picked blocks would hold.
    """

    windows: Tensor  # [tokens, kv_heads, kept] int32
    weights: Tensor  # [tokens, kv_heads, kept] bfloat16: summed over the group's heads

    def spread(self, window_count: int, device: torch.device) -> Tensor:
        """Gives the weights as [tokens, kv_heads, windows], with 0 for the other windows."""
        weights = self.weights.to(device, torch.float32)
        spread = weights.new_zeros(*weights.shape[:2], window_count)
        return spread.scatter_(2, self.windows.to(device, torch.int64), weights)


def most_attended(queries: Tensor, positions: Tensor, keys: Tensor, budget: Budget) -> Attended:
    """Finds the windows that each query attends to most, and leaves the result on the host.

    `queries` are [tokens, q_heads, head_dim], and `keys` are the whole passage's,
    [length, kv_heads, head_dim].
    """
    keys = keys.float()
    windows = []
    weights = []
    for start in range(0, len(queries), TOKENS_AT_ONCE):
        rows = slice(start, start + TOKENS_AT_ONCE)
        by_window = _window_weights(queries[rows], positions[rows], keys)
        by_window *= is_free(by_window.shape[2], positions[rows], budget)
        largest = by_window.topk(WINDOWS_PER_BLOCK * budget.tail)
        windows.append(largest.indices.int())
        weights.append(largest.values.bfloat16())
    return Attended(torch.cat(windows).cpu(), torch.cat(weights).cpu())


def _window_weights(queries: Tensor, positions: Tensor, keys: Tensor) -> Tensor:
    """Sums dense attention over each window and group of heads: [tokens, kv_heads, windows]."""
    length, kv_heads, head_dim = keys.shape
    grouped = queries.float().unflatten(1, (kv_heads, -1)) * head_dim**-0.5
    logits = torch.einsum("tghd,kgd->tghk", grouped, keys)
    is_later = torch.arange(length, device=keys.device) > positions[:, None, None, None]
    logits.masked_fill_(is_later, -torch.inf)
    by_key = logits.softmax(3).sum(2)
    return by_key.unfold(2, WINDOW_TOKENS, STRIDE_TOKENS).sum(3)
