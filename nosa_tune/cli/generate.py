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
    temperature: common.TemperatureFlag = None,
    top_p: common.TopPFlag = None,
    top_k: common.TopKFlag = None,
    repetition_penalty: common.PenaltyFlag = None,
    stop: common.StopFlag = None,
    seed: common.SampleSeedFlag = None,
    method: common.MethodFlag = None,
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
    from nosa_tune.api.loading import load
    from nosa_tune.api.options import default_model
    from nosa_tune.api.prompts import Prompts
    from nosa_tune.checkpoint.source import Source
    from nosa_tune.checkpoint.vocabulary import Vocabulary
    from nosa_tune.cli.prompt_file import read_prompts
    from nosa_tune.engine.sampling import Sampling
    from nosa_tune.utils.arguments import check_count, check_length
    from nosa_tune.utils.gpu import parse_device

    if (prompt is None) == (prompt_file is None):
        raise InputError("give either a prompt or --prompt-file")
    where = parse_device(device)
    source = Source(model or default_model(where), revision=revision)
    vocabulary, vocab = Vocabulary(source), source.describe(None, open_weights=False)[0].vocab
    ids = read_prompts(prompt_file, vocabulary, vocab) if prompt_file else [vocabulary.encode_prompt(prompt or "")]
    # These are all checked before the weights are read.
    check_length(max(Prompts.parse(ids, None, vocab).counts) + check_count("--max-new-tokens", max_new_tokens))
    drawing = common.given(
        temperature=temperature, top_p=top_p, top_k=top_k, repetition_penalty=repetition_penalty, seed=seed
    )
    Sampling(where, **drawing)
    loaded = load(
        source.name, method=method, offload=offload, budget=budget, indexer=indexer, rope_theta=rope_theta,
        dtype=dtype, device=where, db=db, strict=strict, revision=revision, quantization=quantization,
    )  # fmt: skip
    common.say_how_it_runs(loaded)

    new_ids, texts = [list[int]() for _ in ids], [""] * len(ids)
    live, start = len(ids) == 1 and not as_json, time.perf_counter()
    for token in loaded.stream(ids, max_new_tokens=max_new_tokens, stop=stop, pool_blocks=pool_blocks, **drawing):
        new_ids[token.sequence].append(token.id)
        texts[token.sequence] += token.text
        if live:
            print(token.text, end="", flush=True)
    seconds = round(time.perf_counter() - start, 3)
    if as_json:
        outputs = [{"ids": one, "text": text} for one, text in zip(new_ids, texts, strict=True)]
        about = {"model": loaded.name, "random_weights": loaded.random_weights, "method": loaded.method}
        common.print_json(about | {"quantization": loaded.quantization, "seconds": seconds, "outputs": outputs})
    else:
        print("" if live else "\n".join(f"--- prompt {index}\n{text}" for index, text in enumerate(texts)))
    if not all(map(str.strip, texts)) and vocabulary.template:
        print(f"An answer is empty. {loaded.name} is a chat model: try `nosa-tune chat`.", file=sys.stderr)
