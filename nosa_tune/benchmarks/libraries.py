"""Calls of vLLM's and Liger's own functions, at sizes of an 8B model.

Each gives the tensors that it computed.
"""

import math
import pkgutil
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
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
PAGE_TOKENS = 16
SCALE_BLOCK = 128
FP8 = torch.float8_e4m3fn


def randn(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, device=DEVICE).to(dtype)


def integers(values: Any) -> Tensor:
    return torch.as_tensor(values, device=DEVICE).int()


def starts_of(lengths: Sequence[int]) -> Tensor:
    """Returns where each of the packed sequences starts, and where the last one ends."""
    return integers([0, *accumulate(lengths)])


def vllm(name: str) -> Any:
    return pkgutil.resolve_name(f"vllm.{name}")


def unified_attention(queries: Sequence[int], keys: Sequence[int]) -> list[Tensor]:
    """Attends for the last tokens of each sequence. Both lists have one count a sequence."""
    pages = len(keys) * math.ceil(max(keys) / PAGE_TOKENS)
    q = randn(sum(queries), HEADS, DIM)
    k, v = randn(2, pages, PAGE_TOKENS, KV_HEADS, DIM)
    table = integers(torch.randperm(pages)).view(len(keys), -1)
    out = torch.empty_like(q)
    attend = vllm("v1.attention.ops.triton_unified_attention:unified_attention")
    attend(
        q,
        k,
        v,
        out,
        cu_seqlens_q=starts_of(queries),
        max_seqlen_q=max(queries),
        seqused_k=integers(keys),
        max_seqlen_k=max(keys),
        softmax_scale=DIM**-0.5,
        causal=True,
        window_size=(-1, -1),
        block_table=table,
        softcap=0,
        q_descale=None,
        k_descale=None,
        v_descale=None,
    )
    return [out]


def block_fp8(rows: int, columns: int = 6144) -> list[Tensor]:
    multiply = vllm(
        "model_executor.layers.quantization.utils.fp8_utils:w8a8_triton_block_scaled_mm"
    )
    return block_fp8_product(multiply, rows, columns)


def block_fp8_product(
    multiply: Callable[..., Tensor], rows: int = 4096, columns: int = 14336, depth: int = HIDDEN
) -> list[Tensor]:
    """Calls a library's product of FP8 matrices that have a scale for each 128 × 128 weights."""
    x = randn(rows, depth, dtype=FP8)
    weights = randn(columns, depth, dtype=FP8)
    scales_in_depth = math.ceil(depth / SCALE_BLOCK)
    x_scales = torch.rand(rows, scales_in_depth, device=DEVICE)
    weight_scales = torch.rand(math.ceil(columns / SCALE_BLOCK), scales_in_depth, device=DEVICE)
    return [
        multiply(x, weights, x_scales, weight_scales, [SCALE_BLOCK, SCALE_BLOCK], torch.bfloat16)
    ]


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
        owners += [expert] * math.ceil(len(own) / tile)
    x = randn(tokens, hidden)
    weights = randn(count, width, hidden)
    out = randn(tokens, top, width)
    module.invoke_fused_moe_triton_kernel(
        x,
        weights,
        out,
        A_scale=None,
        B_scale=None,
        topk_weights=None,
        sorted_token_ids=integers(rows),
        expert_ids=integers(owners),
        num_tokens_post_padded=integers([len(rows)]),
        mul_routed_weight=False,
        top_k=top,
        config=config,
        compute_type=tl.bfloat16,
        use_fp8_w8a8=False,
        use_int8_w8a8=False,
        use_int8_w8a16=False,
        use_int4_w4a16=False,
        per_channel_quant=False,
    )
    return [out]


def prefill_attention() -> list[Tensor]:
    q, k, v = (randn(TOKENS, heads, DIM) for heads in (HEADS, KV_HEADS, KV_HEADS))
    attend = vllm("v1.attention.ops.triton_prefill_attention:context_attention_fwd")
    out = torch.empty_like(q)
    attend(
        q, k, v, out, b_start_loc=integers([0]), b_seq_len=integers([TOKENS]), max_input_len=TOKENS
    )
    return [out]


def decode_attention(batch: int = 16, keys: int = 4096, splits: int = 8) -> list[Tensor]:
    q = randn(batch, HEADS, DIM)
    (k, v) = (randn(batch * keys, KV_HEADS, DIM) for _ in "kv")
    places = integers(torch.randperm(len(k))).view(batch, -1)
    lse = randn(batch, HEADS, dtype=torch.float32)
    parts = randn(batch, HEADS, splits, DIM + 1, dtype=torch.float32)
    attend = vllm("v1.attention.ops.triton_decode_attention:decode_attention_fwd")
    out = torch.empty_like(q)
    attend(
        q,
        k,
        v,
        out,
        lse=lse,
        req_to_token=places,
        b_seq_len=integers([keys] * batch),
        attn_logits=parts,
        num_kv_splits=splits,
        sm_scale=DIM**-0.5,
    )
    return [out]


def merge_attention() -> list[Tensor]:
    prefix, suffix, out = randn(3, TOKENS, HEADS, DIM)
    prefix_lse, suffix_lse = randn(2, HEADS, TOKENS, dtype=torch.float32)
    merge = vllm("v1.attention.ops.triton_merge_attn_states:merge_attn_states")
    merge(out, prefix, prefix_lse, suffix, suffix_lse)
    return [out]


def write_cache() -> list[Tensor]:
    new = randn(2, TOKENS, KV_HEADS, DIM)
    cache = randn(2, TOKENS // 16, 16, KV_HEADS, DIM)
    write = vllm("v1.attention.ops.triton_reshape_and_cache_flash:triton_reshape_and_cache_flash")
    k_scale, v_scale = torch.ones(2, device=DEVICE)
    write(
        key=new[0],
        value=new[1],
        key_cache=cache[0],
        value_cache=cache[1],
        slot_mapping=torch.randperm(TOKENS, device=DEVICE),
        kv_cache_dtype="auto",
        k_scale=k_scale,
        v_scale=v_scale,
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
    """Runs one of Liger's functions forward and backward. `then` makes its further arguments."""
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
    "attention-prefill": partial(unified_attention, [TOKENS], [TOKENS]),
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
    "attention-decode": partial(unified_attention, [1] * 64, [TOKENS] * 64),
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
