"""Realistic inputs that several templates share."""

import torch
from torch import Tensor

from nosa_tune.kernel_templates.cache.batch import Batch, Piece
from nosa_tune.kernel_templates.cache.rounding import rounded
from nosa_tune.kernel_templates.cache.view import KVView, blocks_for, keys_and_values, page_shape
from nosa_tune.kernel_templates.workload import Workload

HEAD_SHAPE = ("q_heads", "kv_heads", "head_dim")
ATTENTION_SHAPE = (*HEAD_SHAPE, "attention_bits")


def randn(workload: Workload, device: torch.device, *shape: int) -> Tensor:
    return torch.randn(shape, dtype=workload.dtype, device=device)


def typical_batch(workload: Workload, device: torch.device) -> Batch:
    """`workload.tokens` queries at the end of their sequences."""
    length = min(workload.tokens, workload.keys)
    stop = workload.keys
    starts = range(0, workload.tokens, length)
    pieces = (
        Piece(index * blocks_for(workload.keys), stop - min(length, workload.tokens - row), stop)
        for index, row in enumerate(starts)
    )
    return Batch(tuple(pieces), device)


def positions_seen(workload: Workload) -> int:
    """The sum, over the typical batch's tokens, of the keys up to each."""
    pieces = typical_batch(workload, torch.device("meta")).pieces
    return sum(piece.tokens * (piece.start + piece.stop + 1) // 2 for piece in pieces)


def random_pages(workload: Workload, device: torch.device, *counts: int) -> Tensor:
    return randn(
        workload,
        device,
        *counts,
        *page_shape(workload.head_dim, workload.dtype, workload.attention_bits),
    )


def page_bytes(workload: Workload) -> int:
    return random_pages(workload, torch.device("meta")).nbytes


def random_queries(workload: Workload, device: torch.device, tokens: int) -> Tensor:
    q = randn(workload, device, tokens, workload.q_heads, workload.head_dim)
    return rounded(q) if workload.attention_bits == 8 else q


def random_cache(workload: Workload, batch: Batch) -> KVView:
    """Its homes are in the opposite order to their blocks."""
    blocks = max(piece.first_entry + blocks_for(piece.stop) for piece in batch.pieces)
    pages = random_pages(workload, batch.device, blocks, workload.kv_heads)
    kv = KVView.around(
        *keys_and_values(pages),
        torch.arange(blocks, dtype=torch.int32, device=batch.device).flip(0),
    )
    kv.bias.normal_()
    kv.windows.normal_(std=0.5)
    kv.importance.normal_()
    if kv.units is not None:
        kv.k.random_(-127, 128)
        kv.units.random_(-8, -5).exp2_()
        kv.windows.copy_(rounded(kv.windows))
    return kv


def attention_inputs(workload: Workload, device: torch.device) -> tuple[Tensor, KVView, Batch]:
    batch = typical_batch(workload, device)
    q = random_queries(workload, device, batch.tokens)
    return q, random_cache(workload, batch), batch


def query_bytes(workload: Workload) -> int:
    return workload.tokens * workload.q_heads * workload.head_dim * workload.dtype.itemsize
