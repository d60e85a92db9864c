"""Attention in PyTorch, and the form in which its parts are merged."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from nosa_tune.kernel_templates.cache.batch import Batch
from nosa_tune.kernel_templates.cache.view import BLOCK_TOKENS, LOG2_E, KVView, blocks_for
from nosa_tune.kernel_templates.selection.budget import Budget
from nosa_tune.kernel_templates.selection.picks import Picks


class Partials(NamedTuple):
    """Attention over disjoint sets of keys, each normalised on its own.

    Unspecified for a token with no keys.
    """

    out: Tensor  # [parts, tokens, q_heads, head_dim]
    lse: Tensor  # [parts, tokens, q_heads] float32

    @classmethod
    def empty(cls, parts: int, q: Tensor) -> "Partials":
        return cls(
            q.new_empty(parts, *q.shape), q.new_empty(parts, *q.shape[:2], dtype=torch.float32)
        )

    def merged(self) -> "Partials":
        """Merges the parts into one, in float32, that is attention over all the keys."""
        lse = (self.lse / LOG2_E).logsumexp(0, keepdim=True) * LOG2_E
        out = torch.zeros_like(self.out[:1], dtype=torch.float32)
        for part, weight in zip(self.out, (self.lse - lse).exp2(), strict=True):
            out.addcmul_(part, weight[..., None])
        return Partials(out, lse)


def block_mask(blocks: Tensor, batch: Batch) -> Tensor:
    """Turns lists of blocks [tokens, kv_heads, n] into a mask [tokens, kv_heads, blocks]."""
    mask = blocks.new_zeros(*blocks.shape[:2], batch.blocks + 1, dtype=torch.bool)
    # Both -1 and a block past the end go to a spare last column.
    columns = blocks.long().clamp(max=batch.blocks) % (batch.blocks + 1)
    return mask.scatter_(2, columns, True)[..., :-1]


def core_mask(picks: Picks, batch: Batch, budget: Budget) -> Tensor:
    """Marks each token's core and own block, as [tokens, kv_heads, blocks]."""
    own_block = batch.positions[:, None, None] // BLOCK_TOKENS
    core = block_mask(picks.shared[batch.query_blocks, :, : budget.total - 1 - budget.tail], batch)
    return (
        core
        | (own_block < budget.total)
        | (torch.arange(batch.blocks, device=batch.device) == own_block)
    )


def attend(q: Tensor, kv: KVView, batch: Batch, scale: float, blocks: Tensor | None) -> Partials:
    """Causal attention in float32: with the bias over a mask's blocks, or with none over all."""
    result = Partials.empty(1, q.float())
    grouped = q.float().unflatten(1, (kv.heads, -1)) * (scale / LOG2_E)
    logits_at_a_time = 2**27 if q.is_cuda else 2**22
    for piece_rows, piece in batch:
        padded_length = blocks_for(piece.stop) * BLOCK_TOKENS
        k, v, bias = (
            _padded(kv.read(part, piece.first_entry, piece.stop), padded_length)
            for part in (kv.k, kv.v, kv.bias)
        )
        keys = piece.stop
        if blocks is not None:
            keys = max(int(blocks[piece_rows].sum(2).max()), 1) * BLOCK_TOKENS
        step = max(logits_at_a_time // (q.shape[1] * keys), 1)
        for start in range(piece_rows.start, piece_rows.stop, step):
            rows = slice(start, min(start + step, piece_rows.stop))
            if blocks is None:
                stop = piece.start + rows.stop - piece_rows.start
                row_max, row_sum, out = _over_all(
                    grouped[rows], k[:, :stop], v[:, :stop], batch.positions[rows]
                )
            else:
                row_max, row_sum, out = _over_blocks(
                    q=grouped[rows],
                    k=k,
                    v=v,
                    bias=bias / LOG2_E,
                    positions=batch.positions[rows],
                    mask=blocks[rows],
                )
            result.out[0, rows] = (out / row_sum[..., None]).flatten(1, 2)
            lse = (row_max + row_sum.log()) * LOG2_E
            result.lse[0, rows] = lse.where(row_sum > 0, torch.nan).flatten(1)
    return result


def _padded(x: Tensor, length: int) -> Tensor:
    """Turns [tokens, kv_heads, ...] into [kv_heads, length, ...], in float32."""
    padded = x.new_zeros(x.shape[1], length, *x.shape[2:], dtype=torch.float32)
    padded[:, : len(x)] = x.transpose(0, 1)
    return padded


def _exp_(logits: Tensor) -> Tensor:
    return logits.mul_(LOG2_E).exp2_()  # on the CPU, `exp` is ten times slower on masked keys


def _add_rows_(sums: Tensor, row: Tensor, values: Tensor) -> Tensor:
    """Adds in a fixed order, since InfiniGen's basis must be the same at every load."""
    if sums.is_cuda:  # each device keeps its order under only one of these
        return sums.index_put_((row,), values, accumulate=True)
    return sums.index_add_(0, row, values)


def _over_all(q: Tensor, k: Tensor, v: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Attends with q [tokens, kv_heads, group, head_dim] to every earlier key.

    Returns each row's largest logit and, relative to it, the sums of weights and of values.
    """
    is_seen = torch.arange(k.shape[1], device=q.device) <= positions[:, None, None]
    logits = torch.einsum("tghd,gkd->gthk", q, k).add_(torch.where(is_seen, 0.0, -torch.inf))
    row_max = logits.amax(-1)
    weights = _exp_(logits.sub_(row_max[..., None]))
    return (
        row_max.transpose(0, 1),
        weights.sum(-1).transpose(0, 1),
        torch.einsum("gthk,gkd->tghd", weights, v),
    )


def _over_blocks(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor, positions: Tensor, mask: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Does what `_over_all` does for a mask's blocks, at the cost of those alone.

    Each page meets the tokens that picked it, a tile at a time.
    """
    (tokens, kv_heads, group, dim) = q.shape
    blocks = k.shape[1] // BLOCK_TOKENS
    # Sort the picks by page, and cut each page's into tiles.
    page, token = mask[..., :blocks].flatten(1).T.nonzero().T  # by page
    pages, counts = page.unique_consecutive(return_counts=True)
    tile = min(max(len(page) // max(len(pages), 1), 1), 32)
    tiles = -(-counts // tile)
    padding = tiles * tile - counts
    padding_before = (padding.cumsum(0) - padding).repeat_interleave(counts)
    place = torch.arange(len(page), device=q.device) + padding_before
    page = pages.repeat_interleave(tiles)
    # The rest of a page's last tile goes to a spare token, which comes before every key.
    token = token.new_full((len(page) * tile,), tokens).index_put_((place,), token).view(-1, tile)
    row = (token * kv_heads + page[:, None] // blocks).flatten()
    positions = F.pad(positions, (0, 1), value=-1)
    q = F.pad(q.flatten(0, 1), (0, 0, 0, 0, 0, kv_heads))

    key_position = page[:, None] % blocks * BLOCK_TOKENS + torch.arange(
        BLOCK_TOKENS, device=q.device
    )
    seen = key_position[:, None] <= positions[token][..., None]
    added = bias.view(-1, 1, BLOCK_TOKENS)[page].where(seen, -torch.inf).view(-1, 1, BLOCK_TOKENS)
    k, v = (x.view(-1, BLOCK_TOKENS, dim).index_select(0, page) for x in (k, v))
    queries = q.index_select(0, row).view(-1, tile * group, dim)  # [tiles, tile * group, head_dim]
    logits = (queries @ k.mT).view(-1, group, BLOCK_TOKENS).add_(added)

    # Merge each row's pages.
    row_max = q.new_full(q.shape[:2], -torch.inf)
    row_max.scatter_reduce_(0, row[:, None].expand(-1, group), logits.amax(-1), "amax")
    weights = _exp_(logits.sub_(row_max.clamp(min=-1e30)[row, :, None]))
    row_sum = _add_rows_(torch.zeros_like(row_max), row, weights.sum(-1))
    values = (weights.view(-1, tile * group, BLOCK_TOKENS) @ v).view(-1, group, dim)
    out = _add_rows_(torch.zeros_like(q), row, values)
    row_max, row_sum, out = (
        x.unflatten(0, (-1, kv_heads))[:tokens] for x in (row_max, row_sum, out)
    )
    return row_max, row_sum, out
