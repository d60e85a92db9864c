"""`nosa-tune prefill`."""

from dataclasses import asdict
from typing import Annotated, Any

from typer import Option

from nosa_tune.checkpoint.source import RANDOM_NOTE, Source
from nosa_tune.cli import common
from nosa_tune.cli.prompt_file import Vocabulary, read_prompts
from nosa_tune.dispatch.kernels import Kernels
from nosa_tune.errors import InputError
from nosa_tune.reporting.bench import random_ids, timed
from nosa_tune.runtime.cache import Cache
from nosa_tune.runtime.loading import load
from nosa_tune.runtime.model import Model
from nosa_tune.runtime.options import check_count, check_length, default_model, parse_device, parse_length
from nosa_tune.runtime.prompts import Prompts
from nosa_tune.runtime.table import default_lengths

TOP = 5


def prefill(
    model: common.ModelFlag = None,
    prompt_file: common.PromptFileFlag = None,
    seqlen: Annotated[
        str | None, Option(help="Random tokens, in place of a file. Default: 32K on a GPU, else 512.")
    ] = None,
    batch: Annotated[int | None, Option(help="Sequences of random tokens. Default: 1.")] = None,
    method: common.MethodFlag = "sparse",
    offload: common.OffloadFlag = False,
    budget: common.BudgetFlag = None,
    indexer: common.IndexerFlag = None,
    rope_theta: common.RopeThetaFlag = None,
    dtype: common.DtypeFlag = None,
    device: common.DeviceFlag = None,
    db: common.DbFlag = None,
    strict: common.StrictFlag = False,
    as_json: common.JsonFlag = False,
) -> None:
    """Run one prefill, and print the likeliest next tokens, the throughput and the plan's source."""
    where = parse_device(device)
    source = Source(model or default_model(where))
    vocabulary, vocab = Vocabulary(source), source.describe(None, open_weights=False)[0].vocab
    if prompt_file is None:
        length = default_lengths(where)[0] if seqlen is None else parse_length(seqlen)
        ids: Any = random_ids(vocab, check_count("--batch", 1 if batch is None else batch), length)
    elif seqlen is None and batch is None:
        ids = read_prompts(prompt_file, vocabulary)
        check_length(max(Prompts.parse(ids, None, vocab).counts))
    else:
        raise InputError("--seqlen and --batch are for random tokens, and do not go with --prompt-file")
    loaded = load(
        source.name, method=method, offload=offload, budget=budget, indexer=indexer, rope_theta=rope_theta,
        dtype=dtype, device=where, db=db, strict=strict,
    )  # fmt: skip
    result = run_prefill(loaded, ids, vocabulary)
    if as_json:
        common.print_json(result)
    else:
        print_prefill(result)


def run_prefill(model: Model, ids: Any, vocabulary: Vocabulary | None = None) -> dict[str, Any]:
    prompts, outputs = Prompts.parse(ids, None, model.engine.shape.vocab), []
    plan, storage = model.plan(max(prompts.counts), batch=len(ids)), model.engine.new_storage(prompts.counts)
    if model.device.type == "cuda":
        model.engine.warm_up(Kernels.on(plan, model.device), storage, prompts.sequences)
    cache = Cache(storage, model.engine)
    seconds = timed(lambda: outputs.append(model.prefill(ids, cache=cache)), model.device)
    likeliest = outputs[0].logits[:, -1].softmax(-1).topk(min(TOP, model.engine.shape.vocab))
    return {
        "model": model.name,
        "random_weights": model.random_weights,
        "method": model.method,
        "offload": model.offload,
        "budget": str(model.budget),
        "gpu": plan.gpu.name,
        "tokens": prompts.counts,
        "seconds": round(seconds, 4),
        "tokens_per_second": round(sum(prompts.counts) / seconds, 1),
        "plan_source": plan.source,
        "plan": {name: asdict(choice) for name, choice in plan.choices.items()},
        "next_tokens": [
            [
                {"id": token, "text": vocabulary and vocabulary.decode(token), "probability": round(probability, 5)}
                for token, probability in zip(*row, strict=True)
            ]
            for row in zip(likeliest.indices.tolist(), likeliest.values.tolist(), strict=True)
        ],
    }


def print_prefill(result: dict[str, Any]) -> None:
    print(f"{result['model']}: {result['method']}{' with offload' * result['offload']} on {result['gpu']}", end="")
    print(f" ({RANDOM_NOTE})" * result["random_weights"])
    for index, (count, tokens) in enumerate(zip(result["tokens"], result["next_tokens"], strict=True)):
        shown = (
            f"{token['id'] if token['text'] is None else token['text']!r} {token['probability']:.1%}"
            for token in tokens
        )
        print(f"prompt {index}, {count:,} tokens, next: {', '.join(shown)}")
    stale = ", stale" * any(choice["stale"] for choice in result["plan"].values())
    print(
        f"{result['tokens_per_second']:,.0f} tok/s in {result['seconds']:.2f} s; plan: {result['plan_source']}{stale}"
    )
