"""Calls of SGLang's own functions, at sizes of an 8B model.

Each gives the tensors that it computed.
"""

import pkgutil
from collections.abc import Callable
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
    block_fp8_product,
    integers,
    randn,
)

REQUESTS = 16
REQUEST_TOKENS = 512
ADAPTERS = 8
RANK = 64
KV_WIDTH = 1024
SCALE_BLOCK = 128


def sglang(name: str) -> Any:
    return pkgutil.resolve_name(f"sglang.kernels.ops.{name}")


def lora_shrink() -> list[Tensor]:
    """Computes the first product of LoRA, for q, k and v together."""
    x = randn(REQUESTS * REQUEST_TOKENS, HIDDEN)
    weights = randn(ADAPTERS, 3 * RANK, HIDDEN) * HIDDEN**-0.5
    return [
        sglang("lora.dense.sgemm_lora_a:sgemm_lora_a_fwd")(x, weights, _lora_batch(), stack_num=3)
    ]


def lora_expand() -> list[Tensor]:
    """Computes the second product of LoRA, which adds to the base model's q, k and v."""
    tokens = REQUESTS * REQUEST_TOKENS
    width = HIDDEN + 2 * KV_WIDTH
    x = randn(tokens, 3 * RANK)
    weights = randn(ADAPTERS, width, RANK) * RANK**-0.5
    edges = integers([0, HIDDEN, HIDDEN + KV_WIDTH, width])
    expand = sglang("lora.dense.qkv_lora_b:qkv_lora_b_fwd")
    return [expand(x, weights, _lora_batch(), edges, HIDDEN, randn(tokens, width))]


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


def extend_attention(requests: int = 4, cached: int = 4096, new: int = 2048) -> list[Tensor]:
    """Attends for each request's new tokens, after a cached prefix whose slots are shuffled."""
    q = randn(requests * new, HEADS, DIM)
    k, v = randn(2, requests * new, KV_HEADS, DIM)
    k_cache, v_cache = randn(2, requests * (cached + new), KV_HEADS, DIM)
    out = torch.empty_like(q)
    sglang("attention.extend_attention:extend_attention_fwd")(
        q,
        k,
        v,
        out,
        k_cache,
        v_cache,
        qo_indptr=integers(range(0, requests * new + 1, new)),
        kv_indptr=integers(range(0, requests * cached + 1, cached)),
        kv_indices=torch.randperm(len(k_cache), device=DEVICE)[: requests * cached],
        custom_mask=None,
        is_causal=True,
        mask_indptr=None,
        max_len_extend=new,
        k_scale=1.0,
        v_scale=1.0,
    )
    return [out]


def decode_attention(batch: int = 32, keys: int = 4096, splits: int = 8) -> list[Tensor]:
    q = randn(batch, HEADS, DIM)
    k_cache, v_cache = randn(2, batch * keys, KV_HEADS, DIM)
    out = torch.empty_like(q)
    sglang("attention.decode_attention:decode_attention_fwd")(
        q,
        k_cache,
        v_cache,
        out,
        kv_indptr=integers(range(0, batch * keys + 1, keys)),
        kv_indices=torch.randperm(batch * keys, device=DEVICE),
        attn_logits=torch.zeros(batch, HEADS, splits, DIM, device=DEVICE),
        attn_lse=torch.zeros(batch, HEADS, splits, device=DEVICE),
        num_kv_splits=integers([splits] * batch),
        max_kv_splits=splits,
        sm_scale=DIM**-0.5,
        k_scale=1.0,
        v_scale=1.0,
    )
    return [out]


def fp8_product() -> list[Tensor]:
    return block_fp8_product(sglang("gemm.fp8_kernel:w8a8_block_fp8_matmul_triton"))


def _lora_batch() -> SimpleNamespace:
    return SimpleNamespace(
        bs=REQUESTS,
        max_len=REQUEST_TOKENS,
        permutation=None,
        seg_lens=integers([REQUEST_TOKENS] * REQUESTS),
        seg_indptr=integers(range(0, REQUESTS * REQUEST_TOKENS + 1, REQUEST_TOKENS)),
        weight_indices=integers([request % ADAPTERS for request in range(REQUESTS)]),
        lora_ranks=integers([RANK] * ADAPTERS),
        scalings=torch.full([ADAPTERS], 0.5, device=DEVICE),
    )


CALLS: dict[str, Callable[[], list[Tensor]]] = {
    "sglang-lora-shrink": lora_shrink,
    "sglang-lora-expand": lora_expand,
    "sglang-extend": extend_attention,
    "sglang-decode": decode_attention,
    "sglang-fp8": fp8_product,
    "sglang-int8": int8_product,
}
