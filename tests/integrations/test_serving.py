"""A real `vllm serve` on loopback, with compilation and graphs, against `nosa_tune.load` and
upstream's logits.
"""

import json
import os
import re
import socket
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from urllib.request import urlopen

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models

import nosa_tune
from nosa_tune.attention.adaptive import THRESHOLD
from nosa_tune.search.plans.layers import logits_error
from tests.integrations import seeded_models
from tests.support import golden

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.skipif(find_spec("vllm") is None, reason="needs vLLM"),
]
ENVIRONMENT = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
ENVIRONMENT |= {"HF_HUB_OFFLINE": "1", "VLLM_USE_FLASHINFER_SAMPLER": "0"}
MINICPM = {
    "architectures": ["MiniCPMForCausalLM"],
    "rope_scaling": None,
    "tie_word_embeddings": False,
}
MINICPM |= {"scale_emb": 1.5, "scale_depth": 1.4, "dim_model_base": 320}
MINICPM["sparse_config"] = {"topk": 8, "window_size": 192, "init_blocks": 1, "dense_len": 900}
TOLERANCE = 0.06  # the golden test's: rounding flips near-tied picks


def checkpoint(folder, family):
    golden.write(folder)
    tokenizer = Tokenizer(
        models.WordLevel({f"t{token}": token for token in range(golden.VOCAB)}, "t0")
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"})
    )
    config = json.loads((folder / "config.json").read_text()) | {"eos_token_id": 2}
    if family == "minicpm":
        # Its heads make up its width.
        config |= MINICPM | {"head_dim": 64, "num_attention_heads": 4}
        cuts = {
            "q_proj": np.s_[:256],
            "k_proj": np.s_[:128],
            "v_proj": np.s_[:128],
            "o_proj": np.s_[:, :256],
        }
        named = load_file(folder / "model.safetensors").items()
        kept = {name: one[cuts.get(name.split(".")[-2], ...)].contiguous() for name, one in named}
        kept = {name: one * 4 if "o_proj" in name else one for name, one in kept.items()}
        save_file(
            {name: kept[name] for name in kept if not re.search("delta|A$", name)},
            folder / "model.safetensors",
        )
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@contextmanager
def serving(folder, longest, blocks, *flags):
    """The server's address."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    usual = (
        f"--served-model-name model --host 127.0.0.1 --port {port} --max-num-seqs 16 "
        "--max-num-batched-tokens 2048 "
        f"--max-model-len {longest} --num-gpu-blocks-override {blocks} --kv-cache-memory-bytes "
        f"{2**30} "
        "--gpu-memory-utilization 0.02 --max-logprobs 512 --return-tokens-as-token-ids "
        "--enable-prompt-tokens-details "
        '--kernel-config {"enable_jit_warmup":false,"enable_cutedsl_warmup":false}'
    )
    command = [
        sys.executable,
        "-m",
        "vllm.entrypoints.cli.main",
        "serve",
        folder,
        *usual.split(),
        *flags,
    ]
    server = psutil.Popen(command, env=os.environ | ENVIRONMENT, stdin=subprocess.DEVNULL)
    try:
        for _ in range(600):
            assert server.poll() is None, "the server has ended"
            with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/health"):
                break
            time.sleep(1)
        yield f"http://127.0.0.1:{port}"
    finally:
        with suppress(psutil.NoSuchProcess):
            for process in [*server.children(recursive=True), server]:
                process.kill()
        server.wait()


def ask(address, prompts, tokens, *, top=20, shared=True, logprobs_of_prompt=False):
    """All at once.

    For each: the new tokens, the likeliest ones at each step, and the tokens found in the cache.
    """
    from openai import OpenAI

    client = OpenAI(base_url=f"{address}/v1", api_key="none", max_retries=0)

    def one(prompt):
        extra = {"ignore_eos": True} | ({} if shared else {"cache_salt": uuid.uuid4().hex})
        options = {
            "model": "model",
            "prompt": prompt,
            "max_tokens": tokens,
            "seed": 0,
            "logprobs": top,
        }
        if logprobs_of_prompt:  # which cannot be streamed
            last = client.completions.create(
                **options, temperature=1, extra_body=extra | {"prompt_logprobs": 0}
            )
            chunks = [last]
        else:
            streaming = {"stream": True, "stream_options": {"include_usage": True}}
            *chunks, last = client.completions.create(
                **options, **streaming, temperature=1, extra_body=extra
            )
        steps = [chunk.choices[0].logprobs for chunk in chunks]
        new = [token_of(name) for step in steps for name in step.tokens]
        tops = [
            {token_of(name): p for name, p in found.items()}
            for step in steps
            for found in step.top_logprobs
        ]
        assert len(new) == tokens
        return new, tops, getattr(last.usage.prompt_tokens_details, "cached_tokens", 0)

    with ThreadPoolExecutor(len(prompts)) as threads:
        return list(threads.map(one, prompts))


def token_of(name):
    return int(name.removeprefix("token_id:"))


def worst(model, prompts, answers):
    """The worst request's median step.

    Logits are about 1 in size, so this is a relative error too.
    """
    errors = []
    for prompt, (new, tops, _) in zip(prompts, answers, strict=True):
        expected = (
            model.prefill([prompt + new[:-1]], logits_to_keep=len(new))
            .logits[0]
            .float()
            .log_softmax(1)
            .cpu()
        )
        gaps = [
            want[list(top)] - torch.tensor(list(top.values()))
            for want, top in zip(expected, tops, strict=True)
        ]
        errors.append(torch.stack([gap.square().mean().sqrt() for gap in gaps]).median().item())
    print(f"{model.method}: median {np.median(errors):.4f}, worst {max(errors):.4f}")
    return max(errors)


def preemptions(address):
    with urlopen(f"{address}/metrics") as page:
        return float(
            re.search(r"^vllm:num_preemptions_total\S* (\S+)", page.read().decode(), re.MULTILINE)[
                1
            ]
        )


@pytest.mark.parametrize(
    ("family", "case", "scale"), [("nosa", "L1500", 1), ("nosa", "L14000", 5), ("minicpm", "", 1)]
)
def test_answers_are_our_engines_with_and_without_prefix_hits_and_under_preemption(
    tmp_path, family, case, scale
):
    folder, random = checkpoint(tmp_path, family), np.random.default_rng(0)
    budget = ",".join(map(str, golden.LOGITS[f"{case}_budget"])) if family == "nosa" else None
    flags = ("--additional-config", json.dumps({"nosa_tune": {"budget": budget}}))
    flags = flags if budget else ("--attention-backend", "NOSA_TUNE")
    model, dense = nosa_tune.load(folder, budget=budget), nosa_tune.load(folder, method="dense")

    def text(length):
        return random.integers(3, golden.VOCAB, length).tolist()

    document = text(1500 * scale)
    mixed = [document + text(length) for length in (1, 7, 36, 37, 64, 100, 200, 300)]
    mixed += [text(length * scale) for length in (1, 63, 64, 300, 760, 1000, 2049, 2500)]
    with serving(folder, 3200 * scale, 6 * 40 * scale + 12, *flags) as address:
        apart, together = ask(address, mixed, 24, shared=False), ask(address, mixed, 24)
        assert not any(hits for *_, hits in apart)
        assert sum(hits >= len(document) - 64 for *_, hits in together) >= 4
        assert worst(model, mixed, apart) < TOLERANCE
        assert worst(model, mixed, together) < TOLERANCE < worst(dense, mixed, together)

        # They fit only at first.
        before, growing = preemptions(address), [text(40 * 64 * scale) for _ in range(6)]
        assert worst(model, growing, ask(address, growing, 400, top=5)) < TOLERANCE
        assert preemptions(address) > before

        if family == "nosa":
            ids, positions = (
                golden.LOGITS[f"{case}_{part}"].tolist() for part in ("ids", "positions")
            )
            answers = ask(
                address, [ids[: position + 1] for position in positions], 1, top=golden.VOCAB
            )
            got = torch.tensor(
                [[top[token] for token in range(golden.VOCAB)] for _, [top], _ in answers]
            )
            want = torch.tensor(golden.LOGITS[f"{case}_sparse"]).float()
            error = logits_error(got - got.mean(1, keepdim=True), want - want.mean(1, keepdim=True))
            print(f"against upstream: {error:.4f}")
            assert error < TOLERANCE


@pytest.mark.parametrize("threshold", [0, THRESHOLD])
@pytest.mark.parametrize("kind", seeded_models.KINDS)
def test_in_front_of_other_models_it_gives_vllms_logprobs_at_0_and_our_operators_by_default(
    tmp_path, kind, threshold
):
    model = seeded_models.seeded(kind)
    folder = seeded_models.write(model, tmp_path / "model")
    prompts = [seeded_models.prompt(seed) for seed in range(4)]
    model = model.cuda()
    dense, sparse = (
        torch.stack([seeded_models.logprobs(model, ids, rule) for ids in prompts])
        for rule in (0, THRESHOLD)
    )

    flags = [
        "--additional-config",
        json.dumps({"nosa_tune": {"threshold": threshold}}),
        "--enforce-eager",
    ]
    flags += [
        "--max-num-batched-tokens",
        "20480",
        "--gdn-prefill-backend",
        "triton",
        "--tokenizer-mode",
        "hf",
    ]
    with serving(folder, 20480, 6000, "--attention-backend", "NOSA_TUNE", *flags) as address:

        def served(**extra):
            answers = [
                ask(address, [ids], 1, top=seeded_models.VOCAB, shared=False, **extra)[0]
                for ids in prompts
            ]
            return torch.tensor([[top[token] for token in sorted(top)] for _, [top], _ in answers])

        ours = served()
        vllms_own = served(logprobs_of_prompt=True)  # such a request stays with its attention

    def gap(got, want):
        return (got - want).square().mean().sqrt().item()

    print(
        f"{kind} at {threshold}: {gap(ours, vllms_own)=:.4f} {gap(ours, sparse)=:.4f} "
        f"{gap(vllms_own, dense)=:.4f}"
    )
    assert not torch.equal(ours, vllms_own)
    assert gap(vllms_own, dense) < min(TOLERANCE, gap(vllms_own, sparse))
    if threshold:
        assert gap(ours, sparse) < min(TOLERANCE, gap(ours, dense))
    else:
        assert gap(ours, vllms_own) < min(TOLERANCE, gap(ours, sparse))
