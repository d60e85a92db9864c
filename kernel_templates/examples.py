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
    """Makes a batch of `workload.tokens` queries, at the ends of their sequences."""
    length = min(workload.tokens, workload.keys)
    pieces = []
    for sequence, first_row in enumerate(range(0, workload.tokens, length)):
        tokens = min(length, workload.tokens - first_row)
        first_entry = sequence * blocks_for(workload.keys)
        pieces.append(Piece(first_entry, start=workload.keys - tokens, stop=workload.keys))
    return Batch(tuple(pieces), device)


def positions_seen(workload: Workload) -> int:
    """Counts the keys that the typical batch's tokens see, all together."""
    pieces = typical_batch(workload, torch.device("meta")).pieces
    return sum(piece.tokens * (piece.start + piece.stop + 1) // 2 for piece in pieces)


def random_pages(workload: Workload, device: torch.device, *counts: int) -> Tensor:
    shape = page_shape(workload.head_dim, workload.dtype, workload.attention_bits)
    return randn(workload, device, *counts, *shape)


def page_bytes(workload: Workload) -> int:
    return random_pages(workload, torch.device("meta")).nbytes


def random_queries(workload: Workload, device: torch.device, tokens: int) -> Tensor:
    q = randn(workload, device, tokens, workload.q_heads, workload.head_dim)
    return rounded(q) if workload.attention_bits == 8 else q


def random_cache(workload: Workload, batch: Batch) -> KVView:
    """Makes a cache for the batch, whose physical blocks are in reverse order."""
    blocks = max(piece.first_entry + blocks_for(piece.stop) for piece in batch.pieces)
    pages = random_pages(workload, batch.device, blocks, workload.kv_heads)
    k, v = keys_and_values(pages)
    block_table = torch.arange(blocks, dtype=torch.int32, device=batch.device).flip(0)
    kv = KVView.around(k, v, block_table)
    kv.bias.normal_()
    kv.windows.normal_(std=0.5)
    kv.importance.normal_()
    if kv.key_scales is not None:
        kv.k.random_(-127, 128)
        kv.key_scales.random_(-8, -5).exp2_()
        kv.windows.copy_(rounded(kv.windows))
    return kv


def attention_inputs(workload: Workload, device: torch.device) -> tuple[Tensor, KVView, Batch]:
    batch = typical_batch(workload, device)
    q = random_queries(workload, device, batch.tokens)
    return q, random_cache(workload, batch), batch


def query_bytes(workload: Workload) -> int:
    return workload.tokens * workload.q_heads * workload.head_dim * workload.dtype.itemsize
