"""Which of a model's layers can be ours.

That goes by what each layer computes, never by the model's name.
"""

from collections import defaultdict
from typing import Any

import torch
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.models.utils import extract_layer_index
from vllm.v1.attention.backend import AttentionType
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from nosa_tune.integrations.vllm.front.division import consecutive_runs
from nosa_tune.kernel_templates.attention.core import TileConfig
from nosa_tune.kernel_templates.cache.view import HEAD_DIMS
from nosa_tune.kernel_templates.selection.budget import Budget
from nosa_tune.kernel_templates.workload import Workload, dtype_name
from nosa_tune.utils.gpu import Gpu

# vLLM's back ends whose cache is a `ForeignCache`, and is written before their attention is called.
READABLE_BACK_ENDS = (
    "FLASH_ATTN",
    "TRITON_ATTN",
    "FLASHINFER",
    "TRITON_FLASH_ATTN",
    "TRITON_FLASHINFER",
)
FP8_CACHES = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}
UNQUANTISED_CACHES = ("auto", "float16", "bfloat16")


def workload_of(layer: Any) -> Workload:
    """Describes the layer's heads on this rank, for one token."""
    return Workload(
        q_heads=layer.num_heads,
        kv_heads=layer.num_kv_heads,
        head_dim=layer.head_size,
        dtype=layer.dtype,
        budget=Budget.RELEASE,  # adaptive has none
        batch=1,
        queries=1,
        keys=1,
    )


def obstacle(layer: Any, longest: int, gpu: Gpu) -> str | None:
    """Names what the layer has that our kernels do not compute, if anything."""
    return (
        _other_kind(layer)
        or _other_mask(layer, longest)
        or _other_heads(layer, gpu)
        or _other_cache(layer)
    )


def _other_kind(layer: Any) -> str | None:
    if isinstance(layer, MambaBase):
        return "a recurrent state"
    if layer.get_attn_backend().is_mla():
        return "latent attention"
    if getattr(layer, "attn_type", AttentionType.DECODER) != AttentionType.DECODER:
        return "attention that is not causal"
    if type(layer) is not Attention:
        return f"attention of its own kind ({type(layer).__name__})"
    if layer.is_draft_layer:
        return "a draft model's attention"
    return None


def _other_mask(layer: Any, longest: int) -> str | None:
    if layer.sliding_window is not None and layer.sliding_window < longest:
        return f"a sliding window of {layer.sliding_window} tokens"
    if layer.has_sink:
        return "attention sinks"
    for impl in layer.impl.get_impl_variants():
        if getattr(impl, "alibi_slopes", None) is not None:
            return "ALiBi"
        if getattr(impl, "logits_soft_cap", None):
            return "a soft cap on the logits"
        if getattr(impl, "chunk_lookback", -1) > -1:
            return "attention within chunks"
    return None


def _other_heads(layer: Any, gpu: Gpu) -> str | None:
    if layer.head_size != layer.head_size_v:
        return f"keys of {layer.head_size} channels and values of {layer.head_size_v}"
    if layer.head_size not in HEAD_DIMS:
        return f"heads of {layer.head_size} channels"
    if layer.dtype not in (torch.bfloat16, torch.float16):
        return f"heads in {dtype_name(layer.dtype)}"
    if TileConfig().flaw(workload_of(layer), gpu):
        return f"heads of {layer.head_size} channels, which do not fit this GPU's shared memory"
    return None


def _other_cache(layer: Any) -> str | None:
    if layer.kv_sharing_target_layer_name is not None:
        return "another layer's cache"
    if layer.kv_cache_dtype not in (*UNQUANTISED_CACHES, *FP8_CACHES):
        return f"a cache in {layer.kv_cache_dtype}"
    name = layer.attn_backend.get_name()
    if (
        name not in READABLE_BACK_ENDS
        or layer.attn_backend is not AttentionBackendEnum[name].get_class()
    ):
        return f"the cache of {layer.attn_backend.__name__}"
    return None


def describe(obstacles: dict[str, str | None]) -> str:
    """Sums up each layer's obstacle in one line.

    For example: "ours: layers 3, 7; vLLM's, for ALiBi: layers 0-2, 4-6".
    """
    names_by_obstacle = defaultdict(list)
    for name, reason in obstacles.items():
        names_by_obstacle[reason].append(name)
    ours = names_by_obstacle.pop(None, [])
    parts = [f"ours: {_listed(ours)}" if ours else "no layer is ours"]
    parts += [
        f"vLLM's, for {reason}: {_listed(names)}" for reason, names in names_by_obstacle.items()
    ]
    return "; ".join(parts)


def _listed(names: list[str]) -> str:
    try:
        indices = sorted({extract_layer_index(name) for name in names})
    except AssertionError:  # a name has no number, or several
        return f"{len(names)} layers from {names[0]} on"
    ranges = []
    for run in consecutive_runs(indices):
        last = run.stop - 1
        ranges.append(str(last) if run.start == last else f"{run.start}-{last}")
    return f"{'layer' if len(indices) == 1 else 'layers'} {', '.join(ranges)}"
