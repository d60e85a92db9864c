"""Calls of SGLang's own functions, at sizes of an 8B model.

Each gives the tensors that it computed.
"""

import pkgutil
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from nosa_tune.benchmarks.libraries import (
    DEVICE,
    DIM,
    HEADS,
    HIDDEN,
    KV_HEADS,
    SCALE_BLOCK,
    block_fp8_product,
    integers,
    randn,
    starts_of,
)

REQUEST_TOKENS = (512,) * 16
RANK = 64
ADAPTER_RANKS = (RANK,) * 8
KV_WIDTH = 1024
LATENT_DIM = 512
ROTARY_DIM = 64


def sglang(name: str) -> Any:
    return pkgutil.resolve_name(f"sglang.kernels.ops.{name}")


def lora_shrink(
    lengths: Sequence[int] = REQUEST_TOKENS,
    ranks: Sequence[int] = ADAPTER_RANKS,
    hidden: int = HIDDEN,
) -> list[Tensor]:
    """Computes the first product of LoRA, for q, k and v together. Gives one tensor a request."""
    x = randn(sum(lengths), hidden)
    weights = randn(len(ranks), 3 * RANK, hidden) * hidden**-0.5
    batch = _lora_batch(lengths, ranks)
    out = sglang("lora.dense.sgemm_lora_a:sgemm_lora_a_fwd")(x, weights, batch, stack_num=3)
    # Beyond its adapter's rank, a request's columns are not written.
    return [rows[:, : 3 * rank] for rows, rank in zip(out.split(lengths), cycle(ranks))]


def lora_expand(
    lengths: Sequence[int] = REQUEST_TOKENS,
    ranks: Sequence[int] = ADAPTER_RANKS,
    hidden: int = HIDDEN,
) -> list[Tensor]:
    """Computes the second product of LoRA, which adds to the base model's q, k and v."""
    tokens = sum(lengths)
    width = hidden + 2 * KV_WIDTH
    x = randn(tokens, 3 * RANK)
    weights = randn(len(ranks), width, RANK) * RANK**-0.5
    edges = starts_of([hidden, KV_WIDTH, KV_WIDTH])
    expand = sglang("lora.dense.qkv_lora_b:qkv_lora_b_fwd")
    return [expand(x, weights, _lora_batch(lengths, ranks), edges, hidden, randn(tokens, width))]


def int8_product(rows: int = 2048, columns: int = 4096) -> list[Tensor]:
    """Multiplies 8-bit matrices, with a scale for each block of 128 × 128 weights."""
    x, weights = (
        (30 * randn(count, HIDDEN)).clamp(-127, 127).to(torch.int8) for count in (rows, columns)
    )
    x_scales = torch.rand(rows, HIDDEN // SCALE_BLOCK, device=DEVICE)
    weight_scales = torch.rand(columns // SCALE_BLOCK, HIDDEN // SCALE_BLOCK, device=DEVICE)
    multiply = sglang("gemm.int8_kernel:w8a8_block_int8_matmul")
    return [
        multiply(x, weights, x_scales, weight_scales, [SCALE_BLOCK, SCALE_BLOCK], torch.bfloat16)
    ]


def extend_attention(
    cached: Sequence[int] = (4096,) * 4, new: Sequence[int] = (2048,) * 4
) -> list[Tensor]:
    """Attends for each request's new tokens, after a cached prefix whose slots are shuffled."""
    q = randn(sum(new), HEADS, DIM)
    k, v = randn(2, sum(new), KV_HEADS, DIM)
    k_cache, v_cache = randn(2, sum(cached) + sum(new), KV_HEADS, DIM)
    out = torch.empty_like(q)
    sglang("attention.extend_attention:extend_attention_fwd")(
        q,
        k,
        v,
        out,
        k_cache,
        v_cache,
        qo_indptr=starts_of(new),
        kv_indptr=starts_of(cached),
        kv_indices=torch.randperm(len(k_cache), device=DEVICE)[: sum(cached)],
        custom_mask=None,
        is_causal=True,
        mask_indptr=None,
        max_len_extend=max(new),
        k_scale=1.0,
        v_scale=1.0,
    )
    return [out]


def decode_attention(
    keys: Sequence[int] = (4096,) * 32, splits: int = 8, *, is_latent: bool = False
) -> list[Tensor]:
    """Takes one step. Latent attention has DeepSeek's heads, on one rank of eight."""
    batch = len(keys)
    if is_latent:
        q = randn(batch, 16, LATENT_DIM + ROTARY_DIM)
        k_cache = randn(sum(keys), 1, LATENT_DIM + ROTARY_DIM)
        v_cache = k_cache[..., :LATENT_DIM]
    else:
        q = randn(batch, HEADS, DIM)
        k_cache, v_cache = randn(2, sum(keys), KV_HEADS, DIM)
    _, heads, key_dim = q.shape
    value_dim = v_cache.shape[2]
    out = q.new_empty(batch, heads, value_dim)
    sglang("attention.decode_attention:decode_attention_fwd")(
        q,
        k_cache,
        v_cache,
        out,
        kv_indptr=starts_of(keys),
        kv_indices=torch.randperm(sum(keys), device=DEVICE),
        attn_logits=torch.zeros(batch, heads, splits, value_dim, device=DEVICE),
        attn_lse=torch.zeros(batch, heads, splits, device=DEVICE),
        num_kv_splits=integers([splits] * batch),
        max_kv_splits=splits,
        sm_scale=key_dim**-0.5,
        k_scale=1.0,
        v_scale=1.0,
        has_mla=is_latent,
    )
    return [out]


def fp8_product() -> list[Tensor]:
    return block_fp8_product(sglang("gemm.fp8_kernel:w8a8_block_fp8_matmul_triton"))


def _lora_batch(lengths: Sequence[int], ranks: Sequence[int]) -> SimpleNamespace:
    """Describes requests that take the adapters in turn."""
    return SimpleNamespace(
        bs=len(lengths),
        max_len=max(lengths),
        permutation=None,
        seg_lens=integers(lengths),
        seg_indptr=starts_of(lengths),
        weight_indices=integers([request % len(ranks) for request in range(len(lengths))]),
        lora_ranks=integers(ranks),
        scalings=torch.full([len(ranks)], 0.5, device=DEVICE),
    )


CALLS: dict[str, Callable[[], list[Tensor]]] = {
    "sglang-lora-shrink": lora_shrink,
    "sglang-lora-expand": lora_expand,
    "sglang-extend": extend_attention,
    "sglang-decode": decode_attention,
    "sglang-latent": partial(decode_attention, (8192,) * 32, is_latent=True),
    "sglang-fp8": fp8_product,
    "sglang-int8": int8_product,
}
