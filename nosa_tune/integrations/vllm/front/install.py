"""Putting `adaptive` in front of a loaded model's layers."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from vllm import envs
from vllm.config import CUDAGraphMode, VllmConfig, get_layers_from_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

from nosa_tune.dispatch.dispatcher import Dispatcher
from nosa_tune.integrations.vllm.front.division import Limits
from nosa_tune.integrations.vllm.front.layers import FP8_CACHES, describe, obstacle, workload_of
from nosa_tune.integrations.vllm.front.reader import Reader
from nosa_tune.integrations.vllm.front.scored import ScoredRequests
from nosa_tune.integrations.vllm.front.splits import SplitLimit
from nosa_tune.integrations.vllm.front.wrapping import DividingForward, dividing_back_end
from nosa_tune.integrations.vllm.options import PluginOptions, refusal
from nosa_tune.kernel_templates.workload import Workload, multiprocessors
from nosa_tune.utils.gpu import Gpu

LEAST_QUERIES = 1024
LEAST_KEYS = 12288
MOST_KEYS = 2**20
# Queries x keys x channels of q. Our launches take the host about as long as FlashAttention takes
# an H100 for this.
LEAST_WORK = 2 * 10**11

logger = init_logger("vllm.nosa_tune")  # vLLM prints only the loggers under its own name


def stand_in_front(
    config: VllmConfig, options: PluginOptions, device: torch.device, runner: Any
) -> None:
    """Puts our attention in front of each layer that it suits. It is an error if none does."""
    _refuse_unsupported(config, options)
    gpu = Gpu.of(device)
    layers = get_layers_from_vllm_config(config, AttentionLayerBase)
    obstacles = {
        name: obstacle(layer, config.model_config.max_model_len, gpu)
        for name, layer in layers.items()
    }
    if all(obstacles.values()):
        raise refusal(f"this model, since {describe(obstacles)}")

    logger.info("nosa-tune: attention is %s.", describe(obstacles))

    most_queries = config.scheduler_config.max_num_batched_tokens
    alike = defaultdict(list)
    for name, layer in layers.items():
        if obstacles[name] is None:
            alike[workload_of(layer), layer.attn_backend, layer.kv_cache_dtype].append(layer)
    scored = ScoredRequests(runner)
    for nth, ((heads, their_back_end, cache_dtype), group) in enumerate(alike.items()):
        limits = limits_for(heads, config.model_config.max_model_len, _most_graphed_tokens(config))
        longest_chunk = np.array(min(most_queries, limits.most_keys))
        if not limits.admit(longest_chunk, np.array(limits.most_keys)):
            logger.warning(
                "nosa-tune: no chunk will be long enough to be ours, so nothing gets faster. "
                "Raise --max-num-batched-tokens or --max-model-len."
            )
            continue
        reader = Reader(
            backend=options.backend,
            heads=heads,
            limits=limits,
            most_queries=most_queries,
            dispatcher=Dispatcher.open(gpu, options.db),
            device=device,
        )
        if device.type == "cuda":
            reader.compile_ahead(FP8_CACHES.get(cache_dtype, heads.dtype))
        split_limit = None
        if getattr(group[0].impl, "vllm_flash_attn_version", None) == 3:
            split_limit = SplitLimit(heads, multiprocessors(device))
        back_end = dividing_back_end(
            their_back_end, reader, scored.places, split_limit, prefix=f"NosaTune{nth}"
        )
        for layer in group:
            layer.attn_backend = back_end
            layer.impl.forward = DividingForward(layer.impl, reader)
            # Our kernels write 16 bits.
            layer.impl.fused_output_quant_supported = lambda quant_key: False


def limits_for(heads: Workload, longest: int, most_graphed_tokens: int = 0) -> Limits:
    least_queries = max(LEAST_QUERIES, most_graphed_tokens + 1)
    return Limits(
        least_queries=least_queries,
        least_keys=max(LEAST_KEYS, least_queries),
        least_pairs=LEAST_WORK // (heads.q_heads * heads.head_dim),
        most_keys=min(MOST_KEYS, longest),
    )


def _most_graphed_tokens(config: VllmConfig) -> int:
    """Returns the longest prefill that vLLM replays from a graph, attention included.

    We have no say in such a prefill.
    """
    compilation = config.compilation_config
    if compilation.cudagraph_mode.mixed_mode() != CUDAGraphMode.FULL:
        return 0
    return compilation.max_cudagraph_capture_size or 0


def _refuse_unsupported(config: VllmConfig, options: PluginOptions) -> None:
    parallel = config.parallel_config
    if max(parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size) > 1:
        raise refusal("context parallelism")
    if envs.VLLM_BATCH_INVARIANT:
        raise refusal(
            "batch invariance, since what adaptive keeps depends on where a prompt's chunks end"
        )
    if config.attention_config.use_non_causal:
        raise refusal("attention that is not causal")
    if options.rope_theta is not None:
        raise refusal("rope_theta for a model whose RoPE is vLLM's own; use --hf-overrides")
