"""Putting `adaptive` in front of a loaded model's layers."""

from collections import defaultdict
from typing import Any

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
from nosa_tune.integrations.vllm.front.wrapping import DividingForward, dividing_back_end
from nosa_tune.integrations.vllm.options import Options, refusal
from nosa_tune.utils.gpu import Gpu

LIMITS = Limits(least_queries=1024, least_keys=12288, least_pairs=2**25, most_keys=2**20)

logger = init_logger("vllm.nosa_tune")  # vLLM prints only the loggers under its own name


def stand_in_front(config: VllmConfig, options: Options, device: torch.device, runner: Any) -> None:
    """Raises `InputError` if no layer can be ours."""
    _refuse_unsupported(config, options)
    gpu = Gpu.of(device)
    layers = get_layers_from_vllm_config(config, AttentionLayerBase)
    obstacles = {name: obstacle(layer, config.model_config.max_model_len, gpu) for name, layer in layers.items()}
    if all(obstacles.values()):
        raise refusal(f"this model, since {describe(obstacles)}")

    limits = _limits(config)
    most_queries = config.scheduler_config.max_num_batched_tokens
    logger.info(
        "nosa-tune reads chunks of %d tokens or more, once a prompt has %d. Attention is %s.",
        limits.least_queries,
        limits.least_keys,
        describe(obstacles),
    )
    if limits.most_keys < limits.least_keys or most_queries < limits.least_queries:
        logger.warning("--max-model-len or --max-num-batched-tokens is too small for nosa-tune to read any chunk.")
        return

    alike = defaultdict(list)
    for name, layer in layers.items():
        if obstacles[name] is None:
            alike[workload_of(layer), layer.attn_backend, layer.kv_cache_dtype].append(layer)
    scored = ScoredRequests(runner)
    for nth, ((heads, their_back_end, cache_dtype), group) in enumerate(alike.items()):
        reader = Reader(options.backend, heads, limits, most_queries, Dispatcher.open(gpu, options.db), device)
        if device.type == "cuda":
            reader.compile_ahead(FP8_CACHES.get(cache_dtype, heads.dtype))
        back_end = dividing_back_end(their_back_end, reader, scored.places, f"NosaTune{nth}")
        for layer in group:
            layer.attn_backend = back_end
            layer.impl.forward = DividingForward(layer.impl, reader)
            layer.impl.fused_output_quant_supported = lambda quant_key: False  # our kernels write 16 bits


def _limits(config: VllmConfig) -> Limits:
    least_queries = LIMITS.least_queries
    compilation = config.compilation_config
    if compilation.cudagraph_mode.mixed_mode() == CUDAGraphMode.FULL:  # such a graph replays attention too
        least_queries = max(least_queries, (compilation.max_cudagraph_capture_size or 0) + 1)
    most_keys = min(LIMITS.most_keys, config.model_config.max_model_len)
    return LIMITS._replace(
        least_queries=least_queries, least_keys=max(LIMITS.least_keys, least_queries), most_keys=most_keys
    )


def _refuse_unsupported(config: VllmConfig, options: Options) -> None:
    parallel = config.parallel_config
    if max(parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size) > 1:
        raise refusal("context parallelism")
    if envs.VLLM_BATCH_INVARIANT:
        raise refusal("batch invariance, since what adaptive keeps depends on where a prompt's chunks end")
    if config.attention_config.use_non_causal:
        raise refusal("attention that is not causal")
    if options.rope_theta is not None:
        raise refusal("rope_theta for a model whose RoPE is vLLM's own; use --hf-overrides")
