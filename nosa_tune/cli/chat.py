"""`nosa-tune chat`."""

import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Annotated

from typer import Option

from nosa_tune.cli import common
from nosa_tune.cli.flags import Loading, SamplingFlags


def chat(
    loading: Loading,
    sampling: SamplingFlags,
    document: Annotated[
        Path | None, Option(help="UTF-8 text to ask about. It is read once.")
    ] = None,
    cache: Annotated[
        Path | None, Option(help="A file that keeps the document, once read, for later runs.")
    ] = None,
    system: Annotated[
        str | None, Option(help="The system message, in place of the chat template's own.")
    ] = None,
    max_new_tokens: Annotated[int, Option(help="For each answer.")] = 512,
    enable_thinking: Annotated[
        bool | None, Option(help="For a chat template that has the choice.")
    ] = None,
    stop: common.StopFlag = None,
    pool_blocks: common.PoolFlag = None,
) -> None:
    """A conversation in the terminal, or one answer to what comes from stdin.

    It samples as the checkpoint says.
    """
    from nosa_tune.api.conversation import Conversation
    from nosa_tune.api.generating import with_checkpoints_sampling
    from nosa_tune.checkpoint.vocabulary import Vocabulary
    from nosa_tune.cli.document_cache import DocumentCache
    from nosa_tune.cli.prompt_file import read_text
    from nosa_tune.engine.sampling import Sampling
    from nosa_tune.utils.arguments import check_count

    # These are all checked before the weights are read.
    (source, _, where) = loading.resolved()
    sampling_options = sampling.given()
    Sampling(where, **with_checkpoints_sampling(source.generation_config, sampling_options))
    check_count("--max-new-tokens", max_new_tokens)
    text = read_text(document) if document else None
    document_cache = cache and DocumentCache(cache, text, system)
    if document_cache:
        text = document_cache.document
        system = document_cache.system
    Vocabulary(source).encode_chat([{"role": "user", "content": "?"}])

    loaded = loading.load()
    common.say_how_it_runs(loaded)
    conversation = Conversation(
        loaded, text, system, **common.given(enable_thinking=enable_thinking)
    )
    if document_cache:
        print(document_cache.fill(conversation), file=sys.stderr)
    elif text:
        print(f"Read {conversation.read_document():,} tokens.", file=sys.stderr)
    for question in _questions():
        answer = conversation.ask(
            question,
            max_new_tokens=max_new_tokens,
            stop=stop,
            pool_blocks=pool_blocks,
            **sampling_options,
        )
        try:
            with closing(answer):
                for piece in answer:
                    print(piece, end="", flush=True)
        except KeyboardInterrupt:  # in a terminal, Ctrl-C stops the answer alone
            if not sys.stdin.isatty():
                raise
        finally:
            print(flush=True)


def _questions() -> Iterator[str]:
    """Yields line by line from a terminal, until Ctrl-D. Otherwise all of stdin is one."""
    from nosa_tune.cli.prompt_file import read_stream

    if not sys.stdin.isatty():
        yield from filter(None, [read_stream(sys.stdin.buffer, "stdin").strip()])
        return
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        if not line:
            return
        yield from filter(None, [line.strip()])
