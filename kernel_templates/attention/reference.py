"""Attention in plain PyTorch, and the form in which its parts are merged."""

from typing import NamedTuple

import torch
from torch import Tensor

from nosa_tune.kernel_templates.batch import Batch
from nosa_tune.kernel_templates.budget import Budget
from nosa_tune.kernel_templates.layout import BLOCK_TOKENS, LOG2_E, LayerKV
from nosa_tune.kernel_templates.selection import Picks


class Partials(NamedTuple):
    """Attention over disjoint sets of keys, each normalised on its own. Unspecified for a token with no keys."""

    out: Tensor  # [parts, tokens, q_heads, head_dim]
    lse: Tensor  # [parts, tokens, q_heads] float32

    @classmethod
    def empty(cls, parts: int, q: Tensor) -> "Partials":
        return cls(q.new_empty(parts, *q.shape), q.new_empty(parts, *q.shape[:2], dtype=torch.float32))

    def merged(self) -> "Partials":
        """The one part, in float32, that is attention over all the keys."""
        lse = (self.lse / LOG2_E).logsumexp(0, keepdim=True) * LOG2_E
        out = torch.zeros_like(self.out[:1], dtype=torch.float32)
        for part, weight in zip(self.out, (self.lse - lse).exp2(), strict=True):
            out.addcmul_(part, weight[..., None])
        return Partials(out, lse)


def block_mask(blocks: Tensor, batch: Batch) -> Tensor:
    """A list [tokens, kv_heads, n] of blocks, in which -1 is none, as a mask [tokens, kv_heads, blocks]."""
    mask = blocks.new_zeros(*blocks.shape[:2], batch.blocks + 1, dtype=torch.bool)
    return mask.scatter_(2, blocks.long().clamp(max=batch.blocks) % (batch.blocks + 1), True)[..., :-1]


def core_mask(picks: Picks, batch: Batch, budget: Budget) -> Tensor:
    own = batch.positions[:, None, None] // BLOCK_TOKENS
    core = block_mask(picks.shared[batch.query_blocks, :, : budget.total - 1 - budget.tail], batch)
    return core | (own < budget.total) | (torch.arange(batch.blocks, device=batch.device) == own)


def attend(q: Tensor, kv: LayerKV, batch: Batch, scale: float, blocks: Tensor | None) -> Partials:
    """Causal attention in float32, with the bias over the blocks in a mask, or with no bias over everything."""
    result = Partials.empty(1, q.float())
    logits_at_a_time = 2**27 if q.is_cuda else 2**22
    for piece_rows, piece in batch:
        k, v, bias = (x.float().transpose(0, 1) for x in kv.read(piece.first_block, piece.stop))
        step = max(logits_at_a_time // (q.shape[1] * piece.stop), 1)
        for start in range(piece.start, piece.stop, step):
            stop = min(start + step, piece.stop)
            rows = slice(piece_rows.start + start - piece.start, piece_rows.start + stop - piece.start)
            key_position = torch.arange(stop, device=q.device)
            added = torch.where(key_position <= batch.positions[rows, None], 0.0, -torch.inf)[None]
            if blocks is not None:
                selected = blocks[rows].transpose(0, 1)[..., key_position // BLOCK_TOKENS]
                added = torch.where(selected, added + bias[:, None, :stop] / LOG2_E, -torch.inf)
            grouped = q[rows].float().unflatten(1, (kv.heads, -1)) * (scale / LOG2_E)
            logits = torch.einsum("tghd,gkd->gthk", grouped, k[:, :stop]).add_(added[:, :, None])
            top = logits.amax(-1, keepdim=True)
            weights = logits.sub_(top).mul_(LOG2_E).exp2_()  # on the CPU, `exp` is ten times slower on masked keys
            total = weights.sum(-1, keepdim=True)
            out = torch.einsum("gthk,gkd->gthd", weights, v[:, :stop]) / total
            result.out[0, rows] = out.transpose(0, 1).flatten(1, 2)
            result.lse[0, rows] = ((top + total.log()) * LOG2_E).transpose(0, 1).flatten(1)
    return result
