"""`nosa-tune prefill`."""

from typing import Annotated, Any

from typer import Option

from nosa_tune.cli import common
from nosa_tune.cli.flags import Loading
from nosa_tune.errors import InputError


def prefill(
    loading: Loading,
    prompt_file: common.PromptFileFlag = None,
    seqlen: Annotated[
        str | None,
        Option(help="Random tokens, in place of a file. Default: 32K on a GPU, else 512."),
    ] = None,
    batch: Annotated[int | None, Option(help="Sequences of random tokens. Default: 1.")] = None,
    as_json: common.JsonFlag = False,
) -> None:
    """Run one prefill, and print the likeliest next tokens, the speed and the plan's source."""
    from nosa_tune.api.options import default_lengths
    from nosa_tune.api.prompts import Prompts
    from nosa_tune.checkpoint.vocabulary import Vocabulary
    from nosa_tune.cli.prompt_file import read_prompts
    from nosa_tune.engine.memory import check_cache_fits
    from nosa_tune.evaluation.passages import random_ids
    from nosa_tune.evaluation.trial import run_prefill
    from nosa_tune.kernel_templates.cache.view import blocks_for
    from nosa_tune.kv_cache.storage import Layout
    from nosa_tune.report.prefill import print_prefill
    from nosa_tune.utils.arguments import check_count, check_length, parse_length

    source, precision, where = loading.resolved()
    vocabulary = Vocabulary(source)
    (shape, _) = source.describe(None, open_weights=False)
    vocab = shape.vocab
    if prompt_file is None:
        length = default_lengths(where)[0] if seqlen is None else parse_length(seqlen)
        batch = check_count("--batch", 1 if batch is None else batch)
        layout = Layout(
            layers=shape.layers,
            kv_heads=shape.kv_heads,
            head_dim=shape.head_dim,
            dtype=precision,
            device=where,
            offload=loading.offload,
        )
        check_cache_fits(layout, [batch * blocks_for(length)])
        ids: Any = random_ids(vocab, batch, length)
    elif seqlen is None and batch is None:
        ids = read_prompts(prompt_file, vocabulary, vocab)
        check_length(max(Prompts.parse(ids, None, vocab).counts))
    else:
        raise InputError(
            "--seqlen and --batch are for random tokens, and do not go with --prompt-file"
        )
    loaded = loading.load()
    result = run_prefill(loaded, ids, vocabulary)
    if as_json:
        common.print_json(result)
    else:
        print_prefill(result)
