"""`nosa-tune generate`."""

import sys
import time
from typing import Annotated

from typer import Argument, Option

from nosa_tune.cli import common
from nosa_tune.errors import InputError


def generate(
    prompt: Annotated[str | None, Argument(help="The text to continue, in place of a file.")] = None,
    model: common.ModelFlag = None,
    revision: common.RevisionFlag = None,
    prompt_file: common.PromptFileFlag = None,
    max_new_tokens: Annotated[int, Option(help="For each prompt.")] = 64,
    temperature: Annotated[float, Option(help="0 takes the likeliest token.")] = 0.0,
    top_p: Annotated[float, Option(help="Draw from the likeliest tokens with this much of the probability.")] = 1.0,
    seed: Annotated[int | None, Option(help="Makes a sample repeat.")] = None,
    method: common.MethodFlag = "sparse",
    offload: common.OffloadFlag = False,
    pool_blocks: common.PoolFlag = None,
    budget: common.BudgetFlag = None,
    indexer: common.IndexerFlag = None,
    rope_theta: common.RopeThetaFlag = None,
    dtype: common.DtypeFlag = None,
    quantization: common.QuantizationFlag = None,
    device: common.DeviceFlag = None,
    db: common.DbFlag = None,
    strict: common.StrictFlag = False,
    as_json: common.JsonFlag = False,
) -> None:
    """Continue a prompt, printing the text as it comes. A batch is printed at the end."""
    from nosa_tune.checkpoint.source import RANDOM_NOTE, Source
    from nosa_tune.checkpoint.vocabulary import TextStream, Vocabulary
    from nosa_tune.cli.prompt_file import read_prompts
    from nosa_tune.runtime.decode.generation import Sampling
    from nosa_tune.runtime.loading import load
    from nosa_tune.runtime.options import check_count, check_length, default_model, parse_device
    from nosa_tune.runtime.prompts import Prompts

    if (prompt is None) == (prompt_file is None):
        raise InputError("give either a prompt or --prompt-file")
    where = parse_device(device)
    source = Source(model or default_model(where), revision=revision)
    vocabulary, vocab = Vocabulary(source), source.describe(None, open_weights=False)[0].vocab
    ids = [vocabulary.encode(prompt or "")] if prompt_file is None else read_prompts(prompt_file, vocabulary, vocab)
    # These are all checked before the weights are read.
    check_length(max(Prompts.parse(ids, None, vocab).counts) + check_count("--max-new-tokens", max_new_tokens))
    Sampling(temperature, top_p, seed, where)
    loaded = load(
        source.name, method=method, offload=offload, budget=budget, indexer=indexer, rope_theta=rope_theta,
        dtype=dtype, device=where, db=db, strict=strict, revision=revision, quantization=quantization,
    )  # fmt: skip
    if loaded.quantization:
        print(f"{loaded.name} runs in {loaded.quantization}", file=sys.stderr)
    if loaded.random_weights:
        print(f"{loaded.name} has {RANDOM_NOTE}", file=sys.stderr)

    streams, texts = [TextStream(vocabulary.tokenizer, one) for one in ids], [""] * len(ids)
    live = len(ids) == 1 and not as_json

    def show(index: int, piece: str) -> None:
        texts[index] += piece
        if live:
            print(piece, end="", flush=True)

    start = time.perf_counter()
    new_ids = loaded.generate(
        ids, max_new_tokens=max_new_tokens, temperature=temperature, top_p=top_p, seed=seed,
        pool_blocks=pool_blocks, on_token=lambda index, token: show(index, streams[index].step(token)),
    )  # fmt: skip
    for index, stream in enumerate(streams):
        show(index, stream.finish())
    seconds = round(time.perf_counter() - start, 3)
    if as_json:
        outputs = [{"ids": one, "text": text} for one, text in zip(new_ids, texts, strict=True)]
        about = {"model": loaded.name, "random_weights": loaded.random_weights, "method": loaded.method}
        common.print_json(about | {"quantization": loaded.quantization, "seconds": seconds, "outputs": outputs})
    else:
        print("" if live else "\n".join(f"--- prompt {index}\n{text}" for index, text in enumerate(texts)))
