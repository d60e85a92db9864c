"""What vLLM's config asks of the back end with our own pages.

What that would compute wrongly is refused here.
"""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig

from nosa_tune.api.options import parse_budget
from nosa_tune.attention.backend import Backend
from nosa_tune.checkpoint.architecture import Architecture, stated_budget, stated_rule
from nosa_tune.checkpoint.families import has_cis, was_trained_sparse
from nosa_tune.checkpoint.rope import Rope
from nosa_tune.errors import InputError
from nosa_tune.integrations.vllm.options import EXAMPLE, PluginOptions, refusal
from nosa_tune.kernel_templates.cache.view import BLOCK_TOKENS, WINDOWS_PER_BLOCK, blocks_for
from nosa_tune.kernel_templates.selection.budget import Budget
from nosa_tune.kernel_templates.workload import Workload

# For what a prefill gathers and counts for each entry of its block table.
TABLE_SCRATCH_BYTES = 512 << 20


@dataclass(frozen=True)
class Settings:
    backend: Backend
    workload: Workload  # for this rank's heads, and for one token
    rope: Rope | None  # NOSA's, which our kernels apply as they write the cache
    db: str | None
    longest: int  # the most tokens in a sequence

    @classmethod
    def of(cls, config: VllmConfig) -> "Settings":
        options = PluginOptions.of(config)
        _refuse_unsupported(config)
        model = config.model_config
        described = model.hf_text_config.to_dict()
        is_nosa = has_cis(described)
        if options.rope_theta is not None and not is_nosa:
            raise refusal("rope_theta for a model whose RoPE is vLLM's own; use --hf-overrides")

        if was_trained_sparse(described):
            sparse_configs = [described.get("sparse_config")]
            own_budget = stated_budget(described, sparse_configs, has_cis=is_nosa)
            own_rule = stated_rule(described, sparse_configs, has_cis=is_nosa)
        elif options.method is None and options.threshold is None and options.budget is None:
            raise InputError(f"this model was trained dense, so choose a method, as in {EXAMPLE}")
        else:
            own_budget = Budget.RELEASE
            own_rule = {}
        budget = parse_budget(options.budget) or own_budget
        mlp = described.get("intermediate_size")
        workload = Workload(
            hidden=model.get_hidden_size(),
            mlp=mlp if isinstance(mlp, int) else 0,
            q_heads=model.get_num_attention_heads(config.parallel_config),
            kv_heads=model.get_num_kv_heads(config.parallel_config),
            head_dim=model.get_head_size(),
            dtype=model.dtype,
            budget=budget if is_nosa else budget.by_query_only(),
            batch=1,
            queries=1,
            keys=1,
            **own_rule,
        )
        rope = _nosas_rope(config, described, options.rope_theta) if is_nosa else None
        return cls(options.backend, workload, rope, options.db, model.max_model_len)

    @property
    def summary(self) -> Tensor | None:
        """A tensor like the one that a user's rule keeps of each page, if there is a rule."""
        return self.backend.summary(self.workload.head_dim, self.workload.dtype)

    @property
    def bytes_per_entry(self) -> int:
        """The scratch for each entry of a prefill's block table.

        Its windows and any summaries are gathered, and copies are made of those.
        """
        windows = WINDOWS_PER_BLOCK * self.workload.head_dim * self.workload.dtype.itemsize
        summary = 0 if self.summary is None else self.summary.nbytes
        return self.workload.kv_heads * (4 * windows + 2 * summary)

    @property
    def most_entries(self) -> int:
        """The most entries in the block table of one prefill.

        Requests that share a document each have entries for all of it.
        """
        return max(TABLE_SCRATCH_BYTES // self.bytes_per_entry, blocks_for(self.longest))


def _nosas_rope(config: VllmConfig, described: dict[str, Any], rope_theta: float | None) -> Rope:
    """Reads NOSA's RoPE from its config.

    transformers would let the config's `rope_parameters` win over a `rope_theta` in --hf-overrides.
    """
    model = config.model_config
    if rope_theta is None and isinstance(model.hf_overrides, dict):
        rope_theta = model.hf_overrides.get("rope_theta")
    with torch.device("cpu"):  # some of vLLM's loaders build a model on the meta device
        shape = Architecture.from_config(described | {"quantization_config": None}, rope_theta)
    if shape.rope.short_length:
        raise refusal("longrope with unequal factors in NOSA")
    if rope_theta is None and model.max_model_len > shape.trained_length:
        warnings.warn(
            f"NOSA's config provides for {shape.trained_length} tokens, "
            "and RoPE is not stretched further. "
            "The option rope_theta changes it (SparDA's benchmark sets 40000 for NOSA-8B).",
            stacklevel=1,
        )
    return shape.rope


def _refuse_unsupported(config: VllmConfig) -> None:
    parallel = config.parallel_config
    cache = config.cache_config
    ranks = parallel.tensor_parallel_size
    kv_heads = config.model_config.get_total_num_kv_heads()
    longest = config.model_config.max_model_len
    context_ranks = max(
        parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size
    )
    is_quantised = cache.cache_dtype not in ("auto", "float16", "bfloat16")
    uneven_heads = (
        f"{ranks} ranks for {kv_heads} KV heads, since a rank needs whole groups of heads"
    )
    faults = {
        "speculative decoding": config.speculative_config is not None,
        f"a quantised cache ({cache.cache_dtype})": is_quantised,
        "a sliding window": (cache.sliding_window or longest) < longest,
        "a KV connector": config.kv_transfer_config is not None,
        "context parallelism": context_ranks > 1,
        uneven_heads: kv_heads % ranks != 0,
        "prefix hits within a block": (cache.prefix_match_unit or BLOCK_TOKENS) % BLOCK_TOKENS != 0,
    }
    for feature, present in faults.items():
        if present:
            raise refusal(feature)
