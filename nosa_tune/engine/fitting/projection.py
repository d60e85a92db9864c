"""One layer's projection: a ridge regression, and then a few steps on a cross-entropy."""

from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from nosa_tune.engine.fitting.attended import Attended
from nosa_tune.engine.fitting.candidates import is_candidate, is_free
from nosa_tune.engine.fitting.evidence import LayerEvidence, Sample
from nosa_tune.kernel_templates.cache.view import (
    STRIDE_TOKENS,
    WINDOW_TOKENS,
    WINDOWS_PER_BLOCK,
    block_maxima,
)
from nosa_tune.kernel_templates.selection.budget import Budget

RIDGE = 1e-3  # of the inputs' mean square
STEPS = 60
STEP_SIZE = 0.02  # of the spread of the regression's weights
NEVER = -1e30  # a logit. Minus infinity would make the loss NaN.
TINY = torch.finfo(torch.float32).tiny


class Accuracy(NamedTuple):
    """How well one layer's forecasts stand in for its queries. Both are 1 at best."""

    # The share of the blocks that `sparse` picks by query, which the forecast picks too.
    picks: float
    weight: float  # the query scores of the forecast's picks, over those of `sparse`'s


def fit_projection(evidence: LayerEvidence, budget: Budget) -> Tensor:
    """Fits the projection, [kv_heads * head_dim, hidden] in float32."""
    projection = _regression(evidence).requires_grad_()
    samples = [sample.to(projection.device) for sample in evidence.fitted]
    targets = [
        _target(sample, attended, budget)
        for sample, attended in zip_longest(samples, evidence.attended)
    ]

    optimizer = torch.optim.Adam([projection], lr=STEP_SIZE * projection.detach().std().item())
    for step in range(STEPS):
        turn = step % len(samples)
        sample = samples[turn]
        may_pick = is_free(len(sample.windows), sample.positions, budget)
        with torch.enable_grad():
            logits = _forecast_scores(sample, projection).masked_fill(~may_pick, NEVER)
            cross_entropy = -(targets[turn] * logits.log_softmax(2)).sum(2).mean()
        optimizer.zero_grad()
        cross_entropy.backward()
        optimizer.step()
    return projection.detach()


def accuracy_on(sample: Sample, projection: Tensor, budget: Budget) -> Accuracy:
    sample = sample.to(projection.device)
    by_query = _block_scores(_query_scores(sample), sample, budget)
    by_forecast = _block_scores(_forecast_scores(sample, projection), sample, budget)

    wanted = by_query.topk(budget.tail)
    picked = by_forecast.topk(budget.tail).indices
    is_wanted = torch.zeros_like(by_query, dtype=torch.bool).scatter_(2, wanted.indices, True)
    return Accuracy(
        picks=is_wanted.gather(2, picked).float().mean().item(),
        weight=(by_query.gather(2, picked).sum() / wanted.values.sum()).item(),
    )


def _regression(evidence: LayerEvidence) -> Tensor:
    """A forecast's product with a key has no scale of its own, so the weights hold attention's."""
    products = evidence.input_products.double()
    products.diagonal().add_(RIDGE * products.diagonal().mean())
    weights = torch.linalg.solve(products, evidence.query_products.double())
    head_dim = evidence.fitted[0].queries.shape[2]
    return (weights.T * head_dim**-0.5).float().contiguous()


def _query_scores(sample: Sample) -> Tensor:
    """Computes `sparse`'s scores, [tokens, kv_heads, windows]."""
    windows = sample.windows.float()
    window_count, kv_heads, head_dim = windows.shape
    window_stops = torch.arange(window_count, device=windows.device) * STRIDE_TOKENS + WINDOW_TOKENS
    is_unseen = window_stops > sample.positions[:, None, None] + 1

    scores = windows.new_zeros(len(sample.positions), kv_heads, window_count)
    # One head of each group at a time.
    for queries in sample.queries.unflatten(1, (kv_heads, -1)).unbind(2):
        logits = torch.einsum("tgd,wgd->tgw", queries.float(), windows) * head_dim**-0.5
        scores += logits.masked_fill(is_unseen, -torch.inf).softmax(2)
    return scores


def _forecast_scores(sample: Sample, projection: Tensor) -> Tensor:
    """Computes `sparda`'s scores, [tokens, kv_heads, windows]."""
    return torch.einsum("tgd,wgd->tgw", sample.forecasts(projection), sample.windows.float())


def _target(sample: Sample, attended: Attended | None, budget: Budget) -> Tensor:
    """What the forecasts' softmax is to match, [tokens, kv_heads, windows].

    It is the query scores as a distribution over the free windows, plus any real attention.
    """
    window_count = len(sample.windows)
    scores = _query_scores(sample) * is_free(window_count, sample.positions, budget)
    target = scores / scores.sum(2, keepdim=True).clamp(min=TINY)
    if attended is None:
        return target
    # The attention sums to 1 only on average, so that a token that looks far back counts for more.
    weights = attended.spread(window_count, target.device)
    mean_total = weights.sum(2, keepdim=True).mean(0)
    return target + weights / mean_total.clamp(min=TINY)


def _block_scores(window_scores: Tensor, sample: Sample, budget: Budget) -> Tensor:
    """[tokens, kv_heads, blocks], with minus infinity for a block that the token cannot pick."""
    blocks = torch.arange(len(sample.windows) // WINDOWS_PER_BLOCK, device=window_scores.device)
    return block_maxima(window_scores, len(blocks)).masked_fill(
        ~is_candidate(blocks, sample.positions, budget), -torch.inf
    )
