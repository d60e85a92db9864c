"""`nosa-tune quality`."""

import itertools
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nosa_tune.cli import common
from nosa_tune.cli.flags import Checkpoint
from nosa_tune.errors import InputError


def quality(
    checkpoint: Checkpoint,
    text: Annotated[Path, Argument(help="UTF-8 text like that which the model is to read.")],
    method: Annotated[
        str, Option(help="Some of sparse,infinigen,sparda,adaptive,module:Rule.")
    ] = "sparse",
    budget: common.BudgetsFlag = None,
    threshold: Annotated[list[float] | None, Option(help="For adaptive; may be repeated.")] = None,
    seqlen: Annotated[
        str | None, Option(help="The tokens of the text to read. Default: all, up to 32K.")
    ] = None,
    scored: Annotated[int, Option(help="How many of the last of them are judged.")] = 2048,
    needles: Annotated[
        str | None, Option(help="Lengths for questions, or none. Default: half and all.")
    ] = None,
    documents: Annotated[
        int, Option(help="Of each kind at each of those lengths. More give less noise.")
    ] = 1,
    out: Annotated[
        Path | None,
        Option(help="A folder for quality.json, quality.md and a plot, written as each row ends."),
    ] = None,
    as_json: common.JsonFlag = False,
) -> None:
    """Measure what methods, budgets and 8 bits cost against dense attention, on your text."""
    from dataclasses import asdict, replace

    from nosa_tune.api import options
    from nosa_tune.api.options import table_rows
    from nosa_tune.checkpoint.vocabulary import Vocabulary
    from nosa_tune.cli.prompt_file import read_text
    from nosa_tune.db.documents import updating, write_document
    from nosa_tune.evaluation.prefill import label_of
    from nosa_tune.evaluation.quality import FILE, FORMAT, Examiner, Quality
    from nosa_tune.report.document import Plot, to_markdown
    from nosa_tune.report.quality import in_one_line, quality_parts
    from nosa_tune.utils import arguments
    from nosa_tune.utils.drafts import write_file

    source, _, _ = checkpoint.resolved()
    name = source.name
    formats = dict.fromkeys([("", 16), (source.quantization, source.attention_bits)])
    rows = table_rows(["dense", *(common.comma_list(method) or ())], offload=False)
    thresholds = list(dict.fromkeys(arguments.as_list(threshold)))
    for value in thresholds:
        options.check_threshold(value, rows)
    ids = Vocabulary(source).encode_document(read_text(text))
    length = min(len(ids), 32768, source.describe(None, open_weights=False)[0].trained_length)
    if seqlen is not None:
        length = arguments.parse_length(seqlen)
    given = (
        []
        if needles == "none"
        else common.comma_list(needles) or [str(max(length // 2, 1)), str(length)]
    )
    lengths = list(map(arguments.parse_length, given))
    if not 2 <= length <= len(ids) or max(lengths, default=0) > length:
        raise InputError(
            f"{text} has {len(ids):,} tokens; --seqlen must be 2 to that, "
            "and --needles at most --seqlen"
        )
    scored = arguments.check_count("--scored", scored)
    examiner = Examiner(
        ids[:length], scored, lengths, arguments.check_count("--documents", documents)
    )
    results: list[Quality] = []
    in_force = (
        source.describe(options.parse_budget(value), open_weights=True)[1]
        for value in arguments.as_list(budget)
    )
    budgets = list(dict.fromkeys(in_force))
    if out is not None:
        # A folder that cannot be written is refused before any work.
        with updating(out / FILE):
            pass

    title = f"{name} over the last {examiner.scored:,} of {length:,} tokens of {text.name}"
    about = {"model": name, "tokens": length, "scored": examiner.scored}

    def as_document() -> dict[str, object]:
        return about | {"results": list(map(asdict, results))}

    def save(folder: Path) -> None:
        write_document(folder / FILE, {"format": FORMAT} | as_document())
        parts = list(quality_parts(title, results, with_plots=True))
        write_file(folder / "quality.md", to_markdown(parts).encode())
        for plot in (part for part in parts if isinstance(part, Plot)):
            write_file(folder / plot.file, plot.svg)

    for quantization, bits in formats:
        bench = replace(checkpoint, quantization=quantization, attention_bits=bits).bench(
            rows, budgets[0]
        )
        for row, chosen, chosen_threshold in itertools.product(rows, budgets, thresholds):
            bench.threshold = chosen_threshold
            model = bench.model(row, chosen)
            if any(result.label == label_of(model) for result in results):
                continue
            results.append(examiner.examine(model))
            print(in_one_line(results[-1]), file=sys.stderr)
            # Dense alone compares nothing, so it does not replace an earlier run's results.
            if out is not None and len(results) > 1:
                save(out)
        del bench, model  # before the next weights are read

    if out is not None and len(results) == 1:  # any other run is saved by now
        save(out)
    if as_json:
        common.print_json(as_document())
    else:
        print(to_markdown(list(quality_parts(title, results, with_plots=False))), end="")
