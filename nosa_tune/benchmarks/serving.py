"""Runs vLLM with its own attention and with ours, in turn on one GPU.

    python -m nosa_tune.benchmarks.serving

The model has NOSA-8B's shape, the paper's budget and random weights. For vLLM's own attention it is
a Llama.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nosa_tune.checkpoint.source import PRESETS
from nosa_tune.integrations.vllm import NOSA_ARCHITECTURE

LONGEST = 131072
CHUNK = 16384
STEPS = 192
LONG_PROMPTS = 4
SHORT_LENGTHS = 1000, 2048, 2100, 3000  # The last is beyond our graphs.
SHORT_TIMES = 21
FP8_SPREAD = 100  # the deviation of the stored weights, which then fill the format's range
CONFIG = json.loads(PRESETS["nosa-8b"].read_text()) | {
    "rope_scaling": None,
    "max_position_embeddings": 2 * LONGEST,
}
CLASSES = {"own": "LlamaForCausalLM", "ours": NOSA_ARCHITECTURE}
# FlashInfer is not needed, and in one process the weights can be replaced.
ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_NO_USAGE_STATS": "1",
}
Prompts = list[dict[str, list[int]]]


def randomise(model: torch.nn.Module) -> None:
    """Gives the model weights of a realistic size.

    vLLM's dummy weights are nearly zero, and a card at its power limit multiplies those faster.
    """
    for name, parameter in model.named_parameters():
        if name.endswith(".A"):
            parameter.data.uniform_(0.5, 1.0)[1::2].neg_()
        elif parameter.dtype == torch.float8_e4m3fn:
            layer: Any = model.get_submodule(name.rpartition(".")[0])
            parameter.data.copy_(
                (FP8_SPREAD * torch.randn_like(parameter, dtype=torch.bfloat16)).clamp(-448, 448)
            )
            layer.weight_scale.data.fill_(layer.input_size**-0.5 / FP8_SPREAD)
        elif "scale" in name:
            continue
        elif parameter.ndim == 1:
            parameter.data.uniform_(0.8, 1.2)
        else:
            parameter.data.normal_(std=1.0 if "embed" in name else parameter.shape[1] ** -0.5)


def start(attention: str, layers: int, folder: Path, *, fp8: bool, flash_attention: int) -> Any:
    from vllm import LLM

    config = CONFIG | {"architectures": [CLASSES[attention]], "num_hidden_layers": layers}
    (folder / "config.json").write_text(json.dumps(config))
    token_bytes = layers * config["num_key_value_heads"] * 2 * config["head_dim"] * 2
    cached_tokens = int((LONG_PROMPTS + 0.5) * LONGEST)  # our pages hold a little more than keys
    llm = LLM(
        str(folder),
        load_format="dummy",
        skip_tokenizer_init=True,
        max_model_len=LONGEST + 512,
        max_num_seqs=64,
        max_num_batched_tokens=CHUNK,
        kv_cache_memory_bytes=cached_tokens * token_bytes,
        gpu_memory_utilization=0.1,
        kernel_config={"enable_jit_warmup": False, "enable_cutedsl_warmup": False},
        attention_config={"flash_attn_version": flash_attention},
        quantization="fp8" if fp8 else None,
        kv_cache_dtype="fp8" if fp8 and attention == "own" else "auto",
    )
    llm.apply_model(randomise)
    return llm


def measure(llm: Any) -> Iterator[tuple[str, str]]:
    """Yields each case's name and its figure."""
    from vllm import SamplingParams

    random = np.random.default_rng(0)

    def prompts(count: int, length: int) -> Prompts:
        return [
            {"prompt_token_ids": ids}
            for ids in random.integers(3, CONFIG["vocab_size"], (count, length)).tolist()
        ]

    def seconds(asked: Prompts, tokens: int = 1) -> float:
        began = time.perf_counter()
        llm.generate(
            asked,
            SamplingParams(max_tokens=tokens, ignore_eos=True, detokenize=False),
            use_tqdm=False,
        )
        return time.perf_counter() - began

    def decode(asked: Prompts) -> float:
        """Times decode on cached prompts.

        Finding them in the cache is in both times, and cancels.
        """
        short = min(seconds(asked, 8) for _ in range(2))
        return len(asked) * STEPS / (seconds(asked, 8 + STEPS) - short)

    def speed(tokens_a_second: float) -> str:
        return f"{tokens_a_second:,.0f} tok/s"

    seconds(prompts(1, 32768) + prompts(16, 2048), 2)
    for length in SHORT_LENGTHS:
        first_token = statistics.median(seconds(prompts(1, length)) for _ in range(SHORT_TIMES))
        yield f"first token, {length:,}", f"{first_token:.4f} s"
    short = prompts(64, 2048)
    yield "prefill, 64 x 2K", speed(64 * 2048 / seconds(short))
    yield "decode, 64 x 2K", speed(decode(short))
    yield "prefill, 4 x 32K", speed(4 * 32768 / seconds(prompts(4, 32768)))
    long = prompts(LONG_PROMPTS, LONGEST)
    yield f"prefill, {LONG_PROMPTS} x 128K", speed(LONG_PROMPTS * LONGEST / seconds(long))
    yield f"decode, {LONG_PROMPTS} x 128K", speed(decode(long))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--attention", choices=CLASSES, help="Only this one.")
    parser.add_argument("--layers", type=int, default=CONFIG["num_hidden_layers"])
    parser.add_argument(
        "--fp8", action="store_true", help="FP8 weights, and for vLLM's own attention an FP8 cache."
    )
    parser.add_argument(
        "--flash-attention", type=int, choices=[3, 4], default=3, help="vLLM's own version."
    )
    arguments = parser.parse_args()
    if arguments.attention is None:
        for attention in CLASSES:  # a process for each, since vLLM keeps its memory
            subprocess.run(
                [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--attention", attention],
                check=True,
            )
        return
    os.environ.update(ENVIRONMENT)
    with tempfile.TemporaryDirectory() as folder:
        llm = start(
            arguments.attention,
            arguments.layers,
            Path(folder),
            fp8=arguments.fp8,
            flash_attention=arguments.flash_attention,
        )
        for case, figure in measure(llm):
            print(f"{arguments.attention:<5} {case:<18} {figure:>13}", flush=True)


if __name__ == "__main__":
    main()
