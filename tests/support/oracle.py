"""NOSA prefill attention for one sequence, written for clarity. It shares no code with the product.

Shapes: q [R, Hq, D] and k, v [L, Hkv, D], after RoPE; cis [L, Hkv]. Runs on any device, in the
inputs' dtype. `rows` lists the positions of the R queries, so long sequences can be spot-checked.
Upcast 16-bit inputs to float32 before using it as a reference.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

BLOCK, WINDOW, STRIDE = 64, 32, 16


def compress(x: Tensor) -> Tensor:
    """[L, ...] -> [C, ...]: means of the complete 32-token windows, one every 16 tokens."""
    return x.unfold(0, WINDOW, STRIDE).mean(-1) if len(x) >= WINDOW else x[:0]


def to_8_bits(heads: Tensor) -> Tensor:
    """Whole multiples of the least power of two that keeps each head within 127 of them."""
    scale = (
        (heads.double().abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127.25).log2().ceil().exp2()
    )
    return ((heads / scale).round() * scale).to(heads.dtype)


def pool(window_scores: Tensor, blocks: int) -> Tensor:
    """[..., C] -> [..., blocks]: block b takes the maximum of windows 4b-1 .. 4b+3."""
    padding = (1, 4 * blocks - window_scores.shape[-1])
    return F.pad(window_scores, padding, value=-torch.inf).unfold(-1, 5, 4).amax(-1)


def _blocks(k: Tensor) -> int:
    return -(-len(k) // BLOCK)


def query_scores(
    q: Tensor, k: Tensor, rows: Tensor, coarse: bool = False, bits: int = 16
) -> Tensor:
    """Sparse and InfiniGen: each head's softmax over past windows, summed over the group. [Hkv, R,
    B]

    MiniCPM's `coarse` normaliser is over the complete 128-token windows, one every 64 tokens.
    """
    keys = to_8_bits(compress(k)) if bits == 8 else compress(k)
    grouped = q.unflatten(1, (k.shape[1], -1))
    logits = torch.einsum("rghd,cgd->grhc", grouped, keys) * q.shape[-1] ** -0.5
    last_token = torch.arange(len(keys), device=q.device) * STRIDE + WINDOW - 1
    unseen = last_token > rows[:, None]
    weights = logits.masked_fill(unseen[:, None], -torch.inf).softmax(-1).nan_to_num(0.0)
    if coarse and len(k) >= 2 * BLOCK:
        means = (keys[::2].unfold(0, 4, 2) if bits == 8 else k.unfold(0, 2 * BLOCK, BLOCK)).mean(-1)
        complete = (
            torch.arange(len(means), device=q.device) * BLOCK + 2 * BLOCK - 1 <= rows[:, None]
        )
        rough = torch.einsum("rghd,cgd->grhc", grouped, means) * q.shape[-1] ** -0.5
        rough = rough.double().exp() * complete[:, None]
        weights = (
            logits.double().exp() * ~unseen[:, None] / rough.sum(-1, keepdim=True)
        ).nan_to_num(0.0)
    return pool(weights.sum(2), _blocks(k))


def forecast_scores(forecast: Tensor, k: Tensor, rows: Tensor) -> Tensor:
    """SparDA: raw products of one forecast head [R, Hkv, D] per group. [Hkv, R, B]"""
    return pool(torch.einsum("rgd,cgd->grc", forecast, compress(k)), _blocks(k))


def select(scores: Tensor, cis: Tensor, rows: Tensor, budget, dense_len: int = 0) -> Tensor:
    """The attended blocks as a mask [Hkv, R, B]. Ties go to the lower block."""
    block = torch.arange(scores.shape[-1], device=scores.device)
    own = rows[:, None] // BLOCK
    past = block <= own
    forced = past & ((block < budget.init) | (block >= own - budget.local))

    def top(values: Tensor, kept: Tensor, count: int) -> Tensor:
        values = torch.where(kept, torch.inf, values).masked_fill(~past, -torch.inf)
        best = values.argsort(dim=-1, descending=True, stable=True)[..., :count]
        return torch.zeros_like(values, dtype=torch.bool).scatter(-1, best, True) & past

    by_query = top(scores, forced, budget.init + budget.local + budget.select)
    importance = pool(compress(cis).T, len(block))[:, None]
    return top(importance, by_query, budget.total) | (past & (rows[:, None] < dense_len))


def attend(q: Tensor, k: Tensor, v: Tensor, cis: Tensor, selected: Tensor, rows: Tensor) -> Tensor:
    """softmax(q.k / sqrt(D) + cis) v over the selected blocks' past tokens. [R, Hq, D]"""
    position = torch.arange(len(k), device=q.device)
    seen = selected[..., position // BLOCK] & (position <= rows[:, None])
    grouped = q.unflatten(1, (k.shape[1], -1))
    logits = torch.einsum("rghd,lgd->grhl", grouped, k) * q.shape[-1] ** -0.5 + cis.T[:, None, None]
    weights = logits.masked_fill(~seen[:, :, None], -torch.inf).softmax(-1)
    return torch.einsum("grhl,lgd->rghd", weights, v).flatten(1, 2)


def keep(
    q: Tensor,
    k: Tensor,
    rows: Tensor,
    threshold: float,
    local: int,
    highest: int,
    least_peak: float,
    first_selecting: int,
) -> Tensor:
    """Adaptive: the attended blocks as a mask [Hkv, R, B]. The rows that lie in one block choose
    together.
    """
    kept = torch.zeros(k.shape[1], len(rows), _blocks(k), dtype=torch.bool, device=q.device)
    for own in (rows // BLOCK).unique().tolist():
        tile = rows // BLOCK == own
        chosen = torch.ones(k.shape[1], own + 1, dtype=torch.bool, device=q.device)
        has_choice = own >= first_selecting and own > 1 + local + highest
        if has_choice and rows[tile][-1] <= rows[-1] - 64:
            queries = q[tile].unflatten(1, (k.shape[1], -1)).double() * q.shape[-1] ** -0.5
            runs = k[: (own + 1) * BLOCK].double().unflatten(0, (own + 1, 8, 8)).mean(2)
            logits = torch.einsum("rghd,bcgd->rghbc", queries, runs)
            shares = (logits.amax(-1) - logits.mean(-1).logsumexp(-1, keepdim=True)).exp()
            weights = shares.clamp(max=1).sum(0)
            is_close = (weights >= threshold * weights.amax(-1, keepdim=True)).any(1)
            free = slice(1, own - local)
            peaks = shares.amax((0, 2))[:, free]
            is_highest = peaks >= peaks.topk(highest).values[:, -1:]
            chosen[:, free] = is_close[:, free] | is_highest | (peaks >= least_peak)
        kept[:, tile, : own + 1] = chosen[:, None]
    return kept
