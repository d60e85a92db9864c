"""What vLLM's config asks of our attention. Whatever that would compute wrongly is refused here, at start-up."""

import warnings
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
import torch
import vllm
from vllm.config import VllmConfig

from nosa_tune.api.options import parse_budget
from nosa_tune.attention import ADAPTIVE, DENSE, SPARSE
from nosa_tune.attention.backend import Backend
from nosa_tune.checkpoint.architecture import Architecture, stated_budget, stated_rule
from nosa_tune.checkpoint.families import family_of, has_cis
from nosa_tune.checkpoint.rope import Rope
from nosa_tune.errors import InputError
from nosa_tune.kernel_templates.cache.view import BLOCK_TOKENS
from nosa_tune.kernel_templates.workload import Workload
from nosa_tune.utils.arguments import checked

VERSION = "0.36."
KEY = "nosa_tune"  # in --additional-config
BACKENDS = {backend.name: backend for backend in (DENSE, SPARSE, ADAPTIVE)}
EXAMPLE = """--additional-config '{"nosa_tune": {"method": "adaptive"}}'"""


class Asked(msgspec.Struct, forbid_unknown_fields=True):
    method: Literal["dense", "sparse", "adaptive"] | None = None
    budget: str | None = None
    threshold: float | None = None
    db: str | None = None
    rope_theta: Annotated[float, msgspec.Meta(gt=1)] | None = None


@dataclass(frozen=True)
class Settings:
    backend: Backend
    workload: Workload  # for this rank's heads, and for one token
    rope: Rope | None  # NOSA's, which our kernels apply as they write the cache
    db: str | None

    @classmethod
    def of(cls, config: VllmConfig) -> "Settings":
        _refuse_unsupported(config)
        model, parallel, extra = config.model_config, config.parallel_config, config.additional_config
        given = extra.get(KEY, {}) if isinstance(extra, dict) else {}
        if not isinstance(given, dict):
            raise InputError(f"nosa-tune's options must be an object, as in {EXAMPLE}")
        asked, described = checked(Asked, given), model.hf_config.to_dict()
        family, nosa, sparse_config = family_of(described), has_cis(described), described.get("sparse_config")
        method = asked.method or (None if asked.threshold is None else "adaptive")
        if not (method or asked.budget or nosa or family.budget or sparse_config is not None):
            raise InputError(f"{family.name} was trained dense, so choose a method, as in {EXAMPLE}")
        stated = stated_budget(described, [sparse_config], has_cis=nosa)
        budget = parse_budget(asked.budget) or stated
        workload = Workload(
            hidden=described["hidden_size"], mlp=described["intermediate_size"],
            q_heads=model.get_num_attention_heads(parallel), kv_heads=model.get_num_kv_heads(parallel),
            head_dim=model.get_head_size(), dtype=model.dtype, budget=budget if nosa else budget.by_query_only(),
            batch=1, queries=1, keys=1, **stated_rule(described, [sparse_config], has_cis=nosa),
        )  # fmt: skip
        if asked.rope_theta is not None and not nosa:
            raise refusal(f"rope_theta for {family.name}, whose RoPE is vLLM's own; use --hf-overrides")
        rope = _nosas_rope(config, described, asked.rope_theta) if nosa else None
        return cls(BACKENDS[method or "sparse"].with_threshold(asked.threshold), workload, rope, asked.db)


def _nosas_rope(config: VllmConfig, described: dict[str, Any], rope_theta: float | None) -> Rope:
    """transformers would let the config's `rope_parameters` win over a `rope_theta` in --hf-overrides."""
    model = config.model_config
    if rope_theta is None and isinstance(model.hf_overrides, dict):
        rope_theta = model.hf_overrides.get("rope_theta")
    with torch.device("cpu"):  # some of vLLM's loaders build a model on the meta device
        shape = Architecture.from_config(described | {"quantization_config": None}, rope_theta)
    if shape.rope.short_length:
        raise refusal("longrope with unequal factors in NOSA")
    if rope_theta is None and model.max_model_len > shape.trained_length:
        warnings.warn(
            f"NOSA's config provides for {shape.trained_length} tokens, and RoPE is not stretched further. "
            "The option rope_theta changes it (SparDA's benchmark sets 40000 for NOSA-8B).",
            stacklevel=1,
        )
    return shape.rope


def refusal(feature: str) -> InputError:
    return InputError(f"nosa-tune's attention in vLLM does not support {feature}")


def _refuse_unsupported(config: VllmConfig) -> None:
    if not vllm.__version__.startswith(VERSION):
        raise refusal(f"vLLM {vllm.__version__}, only {VERSION}x")
    parallel, cache = config.parallel_config, config.cache_config
    ranks, kv_heads = parallel.tensor_parallel_size, config.model_config.get_total_num_kv_heads()
    faults = {
        "speculative decoding": config.speculative_config is not None,
        f"a quantised cache ({cache.cache_dtype})": cache.cache_dtype not in ("auto", "float16", "bfloat16"),
        "a sliding window": cache.sliding_window is not None,
        "a KV connector": config.kv_transfer_config is not None,
        "context parallelism": max(parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size) > 1,
        f"{ranks} ranks for {kv_heads} KV heads, since a rank needs whole groups of heads": kv_heads % ranks,
        "prefix hits within a block": (cache.prefix_match_unit or BLOCK_TOKENS) % BLOCK_TOKENS,
    }
    for feature, present in faults.items():
        if present:
            raise refusal(feature)
