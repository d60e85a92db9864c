"""Times `adaptive` against vLLM's FlashAttention 3 on one prompt of 128K.

    python -m nosa_tune.benchmarks.set_density CASE

Weights and heads are random, so a threshold says little about them. The floor is raised to give the
density instead.

- `llama`: a whole prefill in vLLM with Llama-8B's shape, at a density of 15%.
- `wide`: one layer's attention with Qwen3.5's heads, at 20%. Ours includes gathering the keys from
  vLLM's pages.
"""

import argparse
import math
import os
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nosa_tune.attention import ADAPTIVE, adaptive
from nosa_tune.benchmarks.serving import ENVIRONMENT, randomise
from nosa_tune.checkpoint.source import PRESETS
from nosa_tune.dispatch.dispatcher import Dispatcher
from nosa_tune.evaluation.prefill import timed
from nosa_tune.kernel_templates.cache.batch import Batch, Piece
from nosa_tune.kernel_templates.cache.repage import EXAMPLE_PAGE_TOKENS, ForeignCache
from nosa_tune.kernel_templates.cache.view import BLOCK_TOKENS, WIDE_HEAD, logit_scale
from nosa_tune.kernel_templates.selection.budget import Budget
from nosa_tune.kernel_templates.selection.threshold import FLOOR
from nosa_tune.kernel_templates.workload import Workload
from nosa_tune.utils.gpu import Gpu

TOKENS = 131072 - BLOCK_TOKENS  # which leaves the model room for an answer
CHUNK = 8192  # as in `vllm serve` on an H100
BLOCKS = TOKENS // BLOCK_TOKENS
QWEN_HEADS = ((16, 2), (16, 4), (24, 4), (32, 2))  # of queries, and of keys and values
TIMES = 3


def raise_floor(density: float) -> None:
    """Makes the floor alone give this density.

    At a threshold of 1, each head adds at most its best block. The end of each chunk keeps all.
    """
    left_for_floor = density - BLOCK_TOKENS / CHUNK
    blocks = round(BLOCKS * (1 - math.sqrt(1 - left_for_floor)))
    adaptive.FLOOR = FLOOR._replace(highest=blocks - FLOOR.local - 2)


def density_of(tally: torch.Tensor, heads_read: int) -> float:
    """Returns the share of blocks that were kept.

    `heads_read` counts the KV heads of each layer and each reading of the prompt.
    """
    blocks_seen = heads_read * TOKENS * (BLOCKS + 1) / 2
    return 1 - int(tally[3]) / blocks_seen


def llama() -> None:
    os.environ.update(ENVIRONMENT)
    from vllm import LLM, SamplingParams

    raise_floor(0.15)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(PRESETS["llama-8b"].read_text())
        llm = LLM(
            folder,
            load_format="dummy",
            dtype="bfloat16",
            skip_tokenizer_init=True,
            max_num_batched_tokens=CHUNK,
            kv_cache_memory_bytes=17 << 30,
            gpu_memory_utilization=0.1,
            kernel_config={"enable_jit_warmup": False, "enable_cutedsl_warmup": False},
            attention_config={"flash_attn_version": 3},
            compilation_config={"cudagraph_capture_sizes": [1]},
            additional_config={"nosa_tune": {"threshold": 1}},
        )
    llm.apply_model(randomise)
    random = np.random.default_rng(0)

    def seconds() -> float:
        prompt = {"prompt_token_ids": random.integers(3, 100000, TOKENS).tolist()}
        started = time.perf_counter()
        llm.generate([prompt], SamplingParams(max_tokens=1, detokenize=False), use_tqdm=False)
        return time.perf_counter() - started

    layers: Any = list(
        llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
    )
    reader = layers[0].impl.forward.reader
    our_seconds = min(seconds() for _ in range(2))
    density = density_of(reader.tally, 2 * len(layers) * layers[0].num_kv_heads)
    reader.limits = reader.limits._replace(least_queries=CHUNK + 1)  # so every chunk is vLLM's
    their_seconds = seconds()
    print(
        f"llama-8b: vLLM's own {TOKENS / their_seconds:,.0f} tok/s, "
        f"ours {TOKENS / our_seconds:,.0f} tok/s, "
        f"{their_seconds / our_seconds:.2f}x at a density of {density:.1%}"
    )


def wide(q_heads: int, kv_heads: int) -> None:
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    from nosa_tune.integrations.vllm.front.install import limits_for
    from nosa_tune.integrations.vllm.front.reader import PagedChunk, Reader

    device = torch.device("cuda")
    q = torch.randn(TOKENS, q_heads, WIDE_HEAD, dtype=torch.bfloat16, device=device)
    keys_and_values = torch.randn(TOKENS, kv_heads, 2 * WIDE_HEAD, dtype=q.dtype, device=device)
    k, v = keys_and_values.chunk(2, 2)
    cache = ForeignCache(keys_and_values.unflatten(0, (-1, EXAMPLE_PAGE_TOKENS)).transpose(1, 2))
    page_table = torch.arange(len(cache.pages), dtype=torch.int32, device=device)
    out = torch.empty_like(q)

    raise_floor(0.20)
    heads = Workload(
        q_heads=q_heads,
        kv_heads=kv_heads,
        head_dim=WIDE_HEAD,
        dtype=q.dtype,
        budget=Budget.RELEASE,
        batch=1,
        queries=1,
        keys=1,
    )
    limits = limits_for(heads, TOKENS)
    reader = Reader(
        backend=ADAPTIVE.with_threshold(1),
        heads=heads,
        limits=limits,
        most_queries=CHUNK,
        dispatcher=Dispatcher.open(Gpu.of(device)),
        device=device,
    )
    reader.compile_ahead(q.dtype)

    def flash_attention(length: int) -> None:
        """Attends in one call and without pages, which is FlashAttention's fastest."""
        edges = torch.tensor([0, length], dtype=torch.int32, device=device)
        sizes = {
            "max_seqlen_q": length,
            "max_seqlen_k": length,
            "cu_seqlens_q": edges,
            "cu_seqlens_k": edges,
        }
        flash_attn_varlen_func(
            q[:length], k, v, out=out[:length], causal=True, fa_version=3, **sizes
        )

    def ours() -> None:
        flash_attention(CHUNK)
        for start in range(CHUNK, TOKENS, CHUNK):
            stop = min(start + CHUNK, TOKENS)
            request = PagedChunk(Batch((Piece(0, start, stop),), device), page_table)
            reader.attend(q[start:stop], cache, request, logit_scale(WIDE_HEAD), out[start:stop])

    turns = [
        (timed(partial(flash_attention, TOKENS), device), timed(ours, device))
        for _ in range(1 + TIMES)
    ]
    their_seconds, our_seconds = (
        statistics.median(times) for times in zip(*turns[1:], strict=True)
    )
    print(
        f"{q_heads} and {kv_heads} heads: FlashAttention {their_seconds:.3f} s, "
        f"ours {our_seconds:.3f} s, "
        f"{their_seconds / our_seconds:.2f}x at a density of "
        f"{density_of(reader.tally, len(turns) * kv_heads):.1%}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("case", choices=["llama", "wide"])
    arguments = parser.parse_args()
    if arguments.case == "llama":
        llama()
    else:
        for q_heads, kv_heads in QWEN_HEADS:
            wide(q_heads, kv_heads)


if __name__ == "__main__":
    main()
