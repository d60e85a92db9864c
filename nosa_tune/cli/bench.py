"""`nosa-tune bench`."""

import itertools
import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from nosa_tune import __version__
from nosa_tune.cli import common
from nosa_tune.cli.flags import Checkpoint
from nosa_tune.errors import CapacityError, InputError


def bench(
    checkpoint: Checkpoint,
    method: common.MethodsFlag = None,
    seqlen: common.LengthsFlag = None,
    offload: common.OffloadsFlag = None,
    budget: common.BudgetsFlag = None,
    threshold: common.ThresholdFlag = None,
    batch: common.BatchFlag = None,
    text: Annotated[
        Path | None,
        Option(help="A UTF-8 text to take the prompts from, in place of random tokens."),
    ] = None,
    repeats: Annotated[int, Option(help="Timed runs per cell. A length's cells take turns.")] = 1,
    stages: Annotated[
        bool, Option("--stages", help="Time each template within one sequence's prefill instead.")
    ] = False,
    decode: common.DecodeFlag = False,
    pool_blocks: common.PoolFlag = None,
    out: Annotated[
        Path | None, Option(help="A folder that each cell is added to as it ends.")
    ] = None,
    commit: Annotated[
        str, Option(help="The commit to record with the results.")
    ] = f"v{__version__}",
    strict: common.StrictFlag = False,
    as_json: common.JsonFlag = False,
) -> None:
    """Measure the throughput table, beside the published figures and the floor."""
    from nosa_tune.api import options
    from nosa_tune.api.options import BATCH, default_lengths, table_rows
    from nosa_tune.checkpoint.vocabulary import Vocabulary
    from nosa_tune.cli.prompt_file import read_text
    from nosa_tune.engine.methods import parse_method
    from nosa_tune.evaluation.decode import DecodeCell, decode_cell
    from nosa_tune.evaluation.passages import RealText
    from nosa_tune.evaluation.prefill import Cell
    from nosa_tune.evaluation.results import Measured
    from nosa_tune.evaluation.stages import Stages, profile
    from nosa_tune.report.document import to_markdown
    from nosa_tune.report.throughput import throughput_parts
    from nosa_tune.report.words import density_in_words
    from nosa_tune.utils import arguments

    source, _, where = checkpoint.resolved()
    rows = table_rows(common.comma_list(method), offload)
    lengths = list(map(arguments.parse_length, common.comma_list(seqlen) or default_lengths(where)))
    batch = arguments.check_count(
        "--batch", (BATCH if where.type == "cuda" else 1) if batch is None else batch
    )
    arguments.check_count("--repeats", repeats)
    if not rows:
        raise InputError("--method must name a method")
    if stages and (decode or where.type != "cuda"):
        raise InputError("--stages is for prefill on a GPU")
    if (pool_blocks is not None and not decode) or (repeats > 1 and (decode or stages)):
        raise InputError("--pool-blocks is for --decode, and --repeats for whole prefills")
    options.check_threshold(threshold, rows)
    real_text = None
    if text is not None:
        real_text = RealText(text.name, Vocabulary(source).encode_document(read_text(text)))
        real_text.check_length(max(lengths))
    measured = Measured() if out is None else Measured.add_to(out)
    budgets = [
        source.describe(options.parse_budget(given), open_weights=True)[1]
        for given in arguments.as_list(budget)
    ]
    if pool_blocks is not None:
        arguments.check_count(
            "--pool-blocks", pool_blocks, least=max(in_force.total for in_force in budgets)
        )
    runner = checkpoint.bench(rows, budgets[0], strict=strict, commit=commit)
    runner.threshold = threshold
    runner.text = real_text
    cells: dict[str, Cell] = {}
    for length, _, row, in_force in itertools.product(lengths, range(repeats), rows, budgets):
        name, is_offloaded = row
        selects = parse_method(name).selects
        if not selects and in_force != budgets[0]:
            continue
        label = f"{name} with offload" if is_offloaded else name
        label += f", {arguments.format_length(length)}"
        if selects:
            label += f", budget {in_force}"
        if runner.engine.shape.lossy:
            label += f", {runner.engine.shape.lossy}"
        result: Cell | Stages | DecodeCell
        try:
            if stages:
                result = profile(runner.model(row, in_force), length, batch, real_text)
            elif decode:
                result = decode_cell(
                    runner, row, in_force, batch, seqlen=length, pool_blocks=pool_blocks
                )
            else:
                result = runner.cell(row, in_force, batch, length).after(cells.get(label))
                cells[label] = result
        except CapacityError as error:
            print(f"skipped {label}: {error}", file=sys.stderr)
            continue
        speed = "" if isinstance(result, Stages) else f": {result.tokens_per_second:,.0f} tok/s"
        print(label + speed + density_in_words(getattr(result, "density", None)), file=sys.stderr)
        if out is None:
            measured.add(result)
        else:
            measured = Measured.add_to(out, result)
    if as_json:
        common.print_json(measured.as_json())
    else:
        print(to_markdown(list(throughput_parts(measured, with_plots=False))), end="")
