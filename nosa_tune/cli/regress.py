"""`nosa-tune regress`."""

import itertools
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from nosa_tune.cli import common
from nosa_tune.cli.flags import Checkpoint
from nosa_tune.errors import InputError


def regress(
    checkpoint: Checkpoint,
    for_pytest: Annotated[
        list[str] | None, Argument(help="After --, for pytest: such as -k core.")
    ] = None,
    baselines: Annotated[Path, Option(help="The folder with each GPU's saved times.")] = Path(
        "baselines"
    ),
    save: Annotated[
        bool, Option("--save", help="Save the times, instead of comparing them.")
    ] = False,
    slowdown: Annotated[float, Option(help="The percentage at which a benchmark fails.")] = 5.0,
    template: common.TemplatesFlag = None,
    size: common.SizesFlag = None,
    method: common.MethodsFlag = None,
    seqlen: Annotated[
        str | None, Option(help="Such as 32K,64K. Default: 32K on a GPU, else 512.")
    ] = None,
    offload: common.OffloadsFlag = None,
    budget: common.BudgetFlag = None,
    batch: Annotated[int, Option(help="Sequences per call.")] = 1,
) -> None:
    """Time each template, a prefill and a decode step.

    Exit 1 if one is slower than its baseline, or has none.
    """
    from nosa_tune.api import options
    from nosa_tune.api.options import default_lengths, table_rows
    from nosa_tune.api.tuned import TunedKernel
    from nosa_tune.db.documents import updating
    from nosa_tune.evaluation.regress.baseline import Baseline
    from nosa_tune.evaluation.regress.cases import case_for, cases_for
    from nosa_tune.evaluation.regress.suite import Suite
    from nosa_tune.utils import arguments
    from nosa_tune.utils.gpu import Gpu

    where = checkpoint.resolved()[2]
    rows = table_rows(common.comma_list(method), offload)
    lengths = list(
        map(arguments.parse_length, common.comma_list(seqlen) or default_lengths(where)[:1])
    )
    arguments.check_count("--batch", batch)
    if not slowdown > 0 or not rows:
        raise InputError("--slowdown must be positive, and --method must name a method")
    if template and (
        method or offload is not None or checkpoint.quantization or checkpoint.attention_bits == 8
    ):
        raise InputError(
            "a template is timed alone, with no --method, --offload, "
            "--quantization or --attention-bits"
        )
    if size and not template:
        raise InputError("sizes are a template's own, so they need --template")
    baseline = Baseline.read(baselines, Gpu.of(where).name)
    if save:
        with updating(baseline.path):  # a folder that cannot be written is refused before any work
            pass
    if template:
        given = {
            name: getattr(checkpoint, name)
            for name in ("model", "revision", "device", "dtype", "db")
        }
        kernels = [TunedKernel(name, budget=budget, **given) for name in template]
        every = itertools.product(kernels, [batch], lengths, map(common.named_sizes, size or [""]))
        model = None
        cases = list(itertools.starmap(case_for, every))
    else:
        bench = checkpoint.bench(rows, options.parse_budget(budget))
        models = [bench.model(row, bench.engine.budget) for row in rows]
        model = models[0]
        cases = [
            case
            for each_model in models
            for length in lengths
            for case in cases_for(each_model, batch, length)
        ]
    distinct = list({case.name: case for case in cases}.values())
    suite = Suite(where, distinct, baseline, save, slowdown=slowdown / 100, model=model)
    raise Exit(suite.run(for_pytest or ()))
