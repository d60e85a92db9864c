"""Times what users wait for besides a prefill or a step.

    python -m nosa_tune.benchmarks.calls first-token cache

Each measure runs twice, and gives the second run unless it says otherwise.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

import nosa_tune
from nosa_tune.api.options import BATCH, default_model, parse_dtype
from nosa_tune.checkpoint.source import RANDOM_NOTE, Source
from nosa_tune.evaluation.passages import random_ids
from nosa_tune.evaluation.prefill import timed
from nosa_tune.kernel_templates.cache.pinned import pinned_bytes
from nosa_tune.utils.arguments import parse_length
from nosa_tune.utils.gpu import Gpu, parse_device
from nosa_tune.utils.text import pairs

Figures = dict[str, float]
QUESTION_TOKENS = 64
ANSWER_TOKENS = 256
TRANSFORMERS_LAYERS = 4


def second_run_seconds(run: Callable[[], object], device: torch.device) -> float:
    run()
    return timed(run, device)


def prompts(model: nosa_tune.Model, seqlen: int, batch: int = 1) -> np.ndarray:
    return random_ids(model.engine.shape.vocab, batch, seqlen)


def start(name: str, seqlen: int) -> Figures:
    """Times a model's first and second answers.

    The first is a cold start if this measure comes first and `TRITON_CACHE_DIR` is an empty folder.
    """
    model = nosa_tune.load(name)
    run = partial(model.generate, prompts(model, seqlen), max_new_tokens=8, stop_ids=[])
    return {"first_s": timed(run, model.device), "second_s": timed(run, model.device)}


def first_token(name: str, seqlen: int) -> Figures:
    """Times `generate`'s first token on an offloaded cache, and counts what the answer pins."""
    model = nosa_tune.load(name, offload=True)

    def measure(tokens: int) -> Figures:
        cache = model.prefill(prompts(model, seqlen, BATCH)).cache
        arrivals: list[float] = []
        torch.get_device_module(model.device).synchronize(model.device)
        pinned = pinned_bytes()
        started = time.perf_counter()
        model.generate(
            cache=cache,
            max_new_tokens=tokens,
            stop_ids=[],
            on_token=lambda *_: arrivals.append(time.perf_counter()),
        )
        return {
            "first_token_s": arrivals[0] - started,
            "newly_pinned_bytes": pinned_bytes() - pinned,
        }

    measure(2)
    return measure(ANSWER_TOKENS)


def question(name: str, seqlen: int) -> Figures:
    model = nosa_tune.load(name)
    document = model.prefill(prompts(model, seqlen)).cache

    def ask() -> None:
        model.prefill(prompts(model, QUESTION_TOKENS), cache=document)
        document.truncate(seqlen)

    return {"question_s": second_run_seconds(ask, model.device)}


def saved_cache(name: str, seqlen: int) -> Figures:
    """Times saving and loading a cache. Saving runs once, and leaves the file in the page cache."""
    with tempfile.TemporaryDirectory() as folder:
        model = nosa_tune.load(name)
        path = Path(folder, "document.safetensors")
        prefill = partial(model.prefill, prompts(model, seqlen))
        figures = {"prefill_s": second_run_seconds(prefill, model.device)}
        figures["save_s"] = timed(partial(prefill().cache.save, path), model.device)
        figures["load_s"] = second_run_seconds(partial(model.load_cache, path), model.device)
        model = nosa_tune.load(name, offload=True)
        figures["load_with_offload_s"] = second_run_seconds(
            partial(model.load_cache, path), model.device
        )
        return figures | {"file_gib": path.stat().st_size / 2**30}


def in_transformers(name: str, seqlen: int) -> Figures:
    """Times a prefill by a few seeded Llama layers of the model's shape.

    The two attentions take turns.
    """
    from transformers import AutoModelForCausalLM, LlamaConfig

    shape = Source(name).describe(None, open_weights=False)[0]
    device = parse_device(None)
    sizes = {
        "hidden_size": shape.hidden,
        "intermediate_size": shape.mlp,
        "num_hidden_layers": TRANSFORMERS_LAYERS,
    }
    heads = {
        "num_attention_heads": shape.q_heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
    }
    config = LlamaConfig.from_dict(
        sizes | heads | {"vocab_size": shape.vocab, "max_position_embeddings": seqlen}
    )
    nosa_tune.register_transformers()
    torch.manual_seed(0)
    with device:
        llama = AutoModelForCausalLM.from_config(config, dtype=parse_dtype(None, device))
        llama.requires_grad_(False)
        ids = torch.tensor(random_ids(shape.vocab, 1, seqlen))
        figures = Figures()
    for attention in 2 * ("sdpa", "nosa_tune"):
        llama.set_attn_implementation(attention)
        figures[f"{attention}_s"] = timed(partial(llama, ids, logits_to_keep=1), device)
    return figures


MEASURES = {
    "start": start,
    "first-token": first_token,
    "question": question,
    "cache": saved_cache,
    "transformers": in_transformers,
}


def main(argv: list[str] | None = None) -> None:
    device = parse_device(None)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="+", choices=MEASURES)
    parser.add_argument("--model", default=default_model(device))
    parser.add_argument("--seqlen", default="128K", type=parse_length)
    arguments = parser.parse_args(argv)
    title = f"{arguments.model} on {Gpu.of(device).name}"
    if Source(arguments.model).is_preset:
        title += f"; {RANDOM_NOTE}"
    print(title)
    for name in arguments.measures:
        figures = MEASURES[name](arguments.model, arguments.seqlen)
        print(
            f"{name:<13}",
            pairs({label: round(value, 4) for label, value in figures.items()}),
            flush=True,
        )


if __name__ == "__main__":
    main()
