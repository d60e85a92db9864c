"""Calls of vLLM's and Liger's own functions, at sizes of an 8B model.

Each gives the tensors that it computed.
"""

import pkgutil
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

DEVICE = "cuda"
TOKENS = 8192
HIDDEN = 4096
HEADS = 32
KV_HEADS = 8
DIM = 128
FP8 = torch.float8_e4m3fn


def randn(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, device=DEVICE).to(dtype)


def integers(values: Any) -> Tensor:
    return torch.as_tensor(values, device=DEVICE).int()


def vllm(name: str) -> Any:
    return pkgutil.resolve_name(f"vllm.{name}")


def unified_attention(sequences: int, queries: int, keys: int = TOKENS) -> list[Tensor]:
    q = randn(sequences * queries, HEADS, DIM)
    (k, v) = (randn(sequences * keys // 16, 16, KV_HEADS, DIM) for _ in "kv")
    starts = integers(range(0, len(q) + 1, queries))
    table = integers(torch.randperm(len(k))).view(sequences, -1)
    vllm("v1.attention.ops.triton_unified_attention:unified_attention")(
        q,
        k,
        v,
        out := torch.empty_like(q),
        starts,
        queries,
        integers([keys] * sequences),
        keys,
        DIM**-0.5,
        True,
        (-1, -1),
        table,
        0,
        None,
        None,
        None,
    )
    return [out]


def block_fp8(rows: int, columns: int = 6144) -> list[Tensor]:
    scales = (torch.rand(count, HIDDEN // 128, device=DEVICE) for count in (rows, columns // 128))
    multiply = vllm(
        "model_executor.layers.quantization.utils.fp8_utils:w8a8_triton_block_scaled_mm"
    )
    operands = randn(rows, HIDDEN, dtype=FP8), randn(columns, HIDDEN, dtype=FP8)
    return [multiply(*operands, *scales, [128, 128], torch.bfloat16)]


def experts(
    tokens: int, count: int = 128, width: int = 1536, hidden: int = 2048, top: int = 8
) -> list[Tensor]:
    module = vllm("model_executor.layers.fused_moe.fused_moe")
    config = module.get_default_config(tokens, count, width, hidden, top, None)
    picks = torch.rand(tokens, count).topk(top).indices.flatten()
    rows: list[int] = []
    owners: list[int] = []
    for expert in range(count):
        own = (picks == expert).nonzero().flatten().tolist()
        tile = config["BLOCK_SIZE_M"]
        rows += own + [tokens * top] * (-len(own) % tile)
        owners += [expert] * -(-len(own) // tile)
    module.invoke_fused_moe_triton_kernel(
        randn(tokens, hidden),
        randn(count, width, hidden),
        out := randn(tokens, top, width),
        None,
        None,
        None,
        *map(integers, (rows, owners, [len(rows)])),
        False,
        top,
        config,
        tl.bfloat16,
        *[False] * 5,
    )
    return [out]


def prefill_attention() -> list[Tensor]:
    q, k, v = (randn(TOKENS, heads, DIM) for heads in (HEADS, KV_HEADS, KV_HEADS))
    attend = vllm("v1.attention.ops.triton_prefill_attention:context_attention_fwd")
    attend(q, k, v, out := torch.empty_like(q), integers([0]), integers([TOKENS]), TOKENS)
    return [out]


def decode_attention(batch: int = 16, keys: int = 4096, splits: int = 8) -> list[Tensor]:
    q = randn(batch, HEADS, DIM)
    (k, v) = (randn(batch * keys, KV_HEADS, DIM) for _ in "kv")
    places = integers(torch.randperm(len(k))).view(batch, -1)
    lse = randn(batch, HEADS, dtype=torch.float32)
    parts = randn(batch, HEADS, splits, DIM + 1, dtype=torch.float32)
    attend = vllm("v1.attention.ops.triton_decode_attention:decode_attention_fwd")
    attend(
        q,
        k,
        v,
        out := torch.empty_like(q),
        lse,
        places,
        integers([keys] * batch),
        parts,
        splits,
        DIM**-0.5,
    )
    return [out]


def merge_attention() -> list[Tensor]:
    parts = (
        one
        for _ in "ab"
        for one in (randn(TOKENS, HEADS, DIM), randn(HEADS, TOKENS, dtype=torch.float32))
    )
    vllm("v1.attention.ops.triton_merge_attn_states:merge_attn_states")(
        out := randn(TOKENS, HEADS, DIM), *parts
    )
    return [out]


def write_cache() -> list[Tensor]:
    new = randn(2, TOKENS, KV_HEADS, DIM)
    cache = randn(2, TOKENS // 16, 16, KV_HEADS, DIM)
    write = vllm("v1.attention.ops.triton_reshape_and_cache_flash:triton_reshape_and_cache_flash")
    write(
        *new, *cache, torch.randperm(TOKENS, device=DEVICE), "auto", *torch.ones(2, device=DEVICE)
    )
    return [cache]


def scaled_int8() -> list[Tensor]:
    x, weight = (30 * randn(2, HIDDEN, HIDDEN)).clamp(-127, 127).to(torch.int8)
    multiply = vllm(
        "model_executor.layers.quantization.compressed_tensors.triton_scaled_mm:triton_scaled_mm"
    )
    return [multiply(x, weight.T, *torch.rand(2, HIDDEN, 1, device=DEVICE), torch.bfloat16)]


def awq() -> list[Tensor]:
    module = vllm("model_executor.layers.quantization.awq_triton")
    scales = randn(HIDDEN // 128, HIDDEN).half()
    weight, zeros = (
        integers(torch.randint(2**31 - 1, (rows, HIDDEN // 8))) for rows in (HIDDEN, len(scales))
    )
    product = module.awq_gemm_triton(randn(16, HIDDEN).half() / 16, weight, scales, zeros, 8)
    return [product, module.awq_dequantize_triton(weight, scales, zeros)]


def batch_invariant() -> list[Tensor]:
    module = vllm("model_executor.determinism.batch_invariant")
    (x, weight) = randn(2, HIDDEN, HIDDEN)
    return [
        module.matmul_persistent(x, weight.T),
        module.log_softmax(randn(256, 128256)),
        module.mean_dim(x, 1),
    ]


def liger(
    name: str, *shapes: tuple[int, ...], then: Callable[[], list[Any]] = list
) -> list[Tensor]:
    """Forward and backward."""
    leaves = [randn(*shape).requires_grad_() for shape in shapes]
    out = pkgutil.resolve_name(f"liger_kernel.transformers.functional:liger_{name}")(
        *leaves, *then()
    )
    return [out.detach(), *torch.autograd.grad(out, leaves, torch.randn_like(out))]


def liger_rope() -> list[Tensor]:
    q, k = (randn(1, TOKENS, heads, DIM).transpose(1, 2) for heads in (HEADS, KV_HEADS))
    rotate = pkgutil.resolve_name("liger_kernel.transformers.functional:liger_rope")
    return list(rotate(q, k, *randn(2, 1, TOKENS, DIM)))


CALLS: dict[str, Callable[[], list[Tensor]]] = {
    "attention-prefill": partial(unified_attention, 1, TOKENS),
    "fp8-4096": partial(block_fp8, 4096),
    "fp8-64": partial(block_fp8, 64),
    "rms-norm": partial(liger, "rms_norm", (TOKENS, HIDDEN), (HIDDEN,), then=lambda: [1e-6]),
    "layer-norm": partial(
        liger, "layer_norm", (TOKENS, HIDDEN), (HIDDEN,), (HIDDEN,), then=lambda: [1e-6]
    ),
    "swiglu": partial(liger, "swiglu", (TOKENS, 14336), (TOKENS, 14336)),
    "cross-entropy": partial(
        liger, "cross_entropy", (2048, 128256), then=lambda: [integers(range(2048)).long()]
    ),
    "rope": liger_rope,
    "attention-decode": partial(unified_attention, 64, 1),
    "experts-16": partial(experts, 16),
    "experts-4096": partial(experts, 4096),
    "prefill-attention": prefill_attention,
    "decode-attention": decode_attention,
    "merge-attention": merge_attention,
    "write-cache": write_cache,
    "scaled-int8": scaled_int8,
    "awq": awq,
    "batch-invariant": batch_invariant,
}
