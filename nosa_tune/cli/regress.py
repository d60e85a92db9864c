"""`nosa-tune regress`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from nosa_tune.cli import common
from nosa_tune.cli.flags import Checkpoint
from nosa_tune.errors import InputError


def regress(
    checkpoint: Checkpoint,
    for_pytest: Annotated[list[str] | None, Argument(help="After --, for pytest: such as -k core.")] = None,
    baselines: Annotated[Path, Option(help="The folder with each GPU's saved times.")] = Path("baselines"),
    save: Annotated[bool, Option("--save", help="Save the times, instead of comparing them.")] = False,
    slowdown: Annotated[float, Option(help="The percentage at which a benchmark fails.")] = 5.0,
    method: common.MethodsFlag = None,
    seqlen: Annotated[str | None, Option(help="Such as 32K,64K. Default: 32K on a GPU, else 512.")] = None,
    offload: common.OffloadsFlag = None,
    budget: common.BudgetFlag = None,
    batch: Annotated[int, Option(help="Sequences per call.")] = 1,
) -> None:
    """Time each template, a prefill and a decode step. Exit 1 if one is slower than its baseline, or has none."""
    from nosa_tune.api import options
    from nosa_tune.api.options import default_lengths, table_rows
    from nosa_tune.bench.regress.baseline import Baseline
    from nosa_tune.bench.regress.cases import cases_for
    from nosa_tune.bench.regress.suite import Suite
    from nosa_tune.db.documents import updating
    from nosa_tune.utils import arguments
    from nosa_tune.utils.gpu import Gpu

    where, rows = checkpoint.resolved()[2], table_rows(common.comma_list(method), offload)
    lengths = list(map(arguments.parse_length, common.comma_list(seqlen) or default_lengths(where)[:1]))
    arguments.check_count("--batch", batch)
    if not slowdown > 0 or not rows:
        raise InputError("--slowdown must be positive, and --method must name a method")
    baseline = Baseline.read(baselines, Gpu.of(where).name)
    if save:
        with updating(baseline.path):  # a folder that cannot be written is refused before any work
            pass
    bench = checkpoint.bench(rows, options.parse_budget(budget))
    models = [bench.model(row, bench.engine.budget) for row in rows]
    cases = {case.name: case for one in models for length in lengths for case in cases_for(one, batch, length)}
    raise Exit(Suite(models[0], list(cases.values()), baseline, save, slowdown / 100).run(for_pytest or ()))
