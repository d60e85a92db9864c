"""`nosa-tune generate`."""

import sys
import time
from typing import Annotated

from typer import Argument, Option

from nosa_tune.cli import common
from nosa_tune.cli.flags import Loading, SamplingFlags
from nosa_tune.errors import InputError


def generate(
    loading: Loading,
    sampling: SamplingFlags,
    prompt: Annotated[
        str | None, Argument(help="The text to continue, in place of a file.")
    ] = None,
    prompt_file: common.PromptFileFlag = None,
    max_new_tokens: Annotated[int, Option(help="For each prompt.")] = 64,
    stop: common.StopFlag = None,
    pool_blocks: common.PoolFlag = None,
    as_json: common.JsonFlag = False,
) -> None:
    """Continue a prompt, printing the text as it comes. A batch is printed at the end."""
    from nosa_tune.api.prompts import Prompts
    from nosa_tune.checkpoint.vocabulary import Vocabulary
    from nosa_tune.cli.prompt_file import read_prompts
    from nosa_tune.engine.sampling import Sampling
    from nosa_tune.utils.arguments import check_count, check_length

    if (prompt is None) == (prompt_file is None):
        raise InputError("give either a prompt or --prompt-file")
    (source, _, where) = loading.resolved()
    sampling_options = sampling.given()
    vocabulary = Vocabulary(source)
    vocab = source.describe(None, open_weights=False)[0].vocab
    ids = (
        read_prompts(prompt_file, vocabulary, vocab)
        if prompt_file
        else [vocabulary.encode_prompt(prompt or "")]
    )
    # These are all checked before the weights are read.
    check_length(
        max(Prompts.parse(ids, None, vocab).counts)
        + check_count("--max-new-tokens", max_new_tokens)
    )
    Sampling(where, **sampling_options)
    loaded = loading.load()
    common.say_how_it_runs(loaded)

    new_ids: list[list[int]] = [[] for _ in ids]
    texts = [""] * len(ids)
    live = len(ids) == 1 and not as_json
    start = time.perf_counter()
    for token in loaded.stream(
        ids, max_new_tokens=max_new_tokens, stop=stop, pool_blocks=pool_blocks, **sampling_options
    ):
        new_ids[token.sequence].append(token.id)
        texts[token.sequence] += token.text
        if live:
            print(token.text, end="", flush=True)
    seconds = round(time.perf_counter() - start, 3)
    if as_json:
        outputs = [
            {"ids": tokens, "text": text} for tokens, text in zip(new_ids, texts, strict=True)
        ]
        about = {
            "model": loaded.name,
            "random_weights": loaded.random_weights,
            "method": loaded.method,
            "quantization": loaded.quantization,
            "attention_bits": loaded.attention_bits,
        }
        common.print_json(about | {"seconds": seconds, "outputs": outputs})
    else:
        print(
            ""
            if live
            else "\n".join(f"--- prompt {index}\n{text}" for index, text in enumerate(texts))
        )
    if not all(map(str.strip, texts)) and vocabulary.template:
        print(
            f"An answer is empty. {loaded.name} is a chat model: try `nosa-tune chat`.",
            file=sys.stderr,
        )
