"""`nosa-tune chat`."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from typer import Option

from nosa_tune.cli import common
from nosa_tune.errors import InputError


def chat(
    model: common.ModelFlag = None,
    revision: common.RevisionFlag = None,
    document: Annotated[Path | None, Option(help="UTF-8 text to ask about. It is read once.")] = None,
    cache: Annotated[Path | None, Option(help="A file that keeps the document, once read, for later runs.")] = None,
    system: Annotated[str | None, Option(help="The system message, in place of the chat template's own.")] = None,
    max_new_tokens: Annotated[int, Option(help="For each answer.")] = 512,
    temperature: common.TemperatureFlag = 0.0,
    top_p: common.TopPFlag = 1.0,
    top_k: common.TopKFlag = None,
    stop: common.StopFlag = None,
    seed: common.SampleSeedFlag = None,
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
) -> None:
    """A conversation in the terminal, or one answer to what comes from stdin."""
    from nosa_tune.basics.gpu import parse_device
    from nosa_tune.checkpoint.source import Source
    from nosa_tune.checkpoint.vocabulary import Vocabulary
    from nosa_tune.cli.prompt_file import read_text
    from nosa_tune.runtime.cache_file import read_notes
    from nosa_tune.runtime.conversation import Conversation
    from nosa_tune.runtime.decode.generation import Sampling
    from nosa_tune.runtime.loading import load
    from nosa_tune.runtime.options import check_count, default_model

    # These are all checked before the weights are read.
    where = parse_device(device)
    Sampling(temperature, top_p, seed, where, top_k)
    check_count("--max-new-tokens", max_new_tokens)
    saved = read_notes(cache) if cache and cache.exists() else None
    notes = (
        (saved or {}) | ({"document": read_text(document)} if document else {}) | ({"system": system} if system else {})
    )
    if cache and not ("document" in notes and cache.parent.is_dir()):
        raise InputError(f"{cache} holds no document, so --cache needs --document, and a folder that exists")
    Vocabulary(Source(model or default_model(where), revision=revision)).encode_chat([{"role": "user", "content": "?"}])

    loaded = load(
        model or default_model(where), method=method, offload=offload, budget=budget, indexer=indexer,
        rope_theta=rope_theta, dtype=dtype, device=where, db=db, strict=strict, revision=revision,
        quantization=quantization,
    )  # fmt: skip
    common.say_how_it_runs(loaded)
    conversation = Conversation(loaded, notes.get("document"), notes.get("system"))
    if cache and notes == saved:
        conversation.cache = loaded.load_cache(cache)
        print(f"Loaded {conversation.cache.lengths[0]:,} tokens from {cache}.", file=sys.stderr)
    elif "document" in notes:
        print(f"Read {conversation.read_document():,} tokens.", file=sys.stderr)
        if cache:
            conversation.cache.save(cache, notes=notes)
    for question in _questions():
        for piece in conversation.ask(
            question, max_new_tokens=max_new_tokens, temperature=temperature, top_p=top_p, top_k=top_k, stop=stop,
            seed=seed, pool_blocks=pool_blocks,
        ):  # fmt: skip
            print(piece, end="", flush=True)
        print()


def _questions() -> Iterator[str]:
    """Line by line from a terminal, until Ctrl-D. Otherwise all of stdin is one, if there is any."""
    from nosa_tune.cli.prompt_file import read_stream

    if not sys.stdin.isatty():
        yield from filter(None, [read_stream(sys.stdin.buffer, "stdin").strip()])
        return
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        yield from filter(None, [line.strip()])
