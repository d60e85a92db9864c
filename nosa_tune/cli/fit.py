"""`nosa-tune fit`."""

import statistics
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nosa_tune.cli import common


def fit(
    texts: Annotated[list[Path], Argument(help="UTF-8 text like that which the model is to read.")],
    model: Annotated[str, Option(help="A hub id or a folder.")],
    out: Annotated[Path, Option(help="The file to write, such as indexer.safetensors.")],
    seqlen: Annotated[
        str | None, Option(help="The most tokens in a passage. Default: up to 32K.")
    ] = None,
    budget: common.BudgetFlag = None,
    revision: common.RevisionFlag = None,
    rope_theta: common.RopeThetaFlag = None,
    dtype: common.DtypeFlag = None,
    device: common.DeviceFlag = None,
    db: common.DbFlag = None,
    as_json: common.JsonFlag = False,
) -> None:
    """Fit SparDA's projections to a model on your own text, and write a file for --indexer."""
    from nosa_tune.api.fitting import fit_indexer
    from nosa_tune.cli.prompt_file import read_text
    from nosa_tune.report.document import Table, to_markdown

    accuracies = fit_indexer(
        model,
        [read_text(path) for path in texts],
        out=out,
        seqlen=seqlen,
        budget=budget,
        rope_theta=rope_theta,
        device=device,
        dtype=dtype,
        db=db,
        revision=revision,
    )
    if as_json:
        common.print_json(
            {"model": model, "layers": [accuracy._asdict() for accuracy in accuracies]}
        )
        return

    rows = [
        [str(layer), f"{picks:.0%}", f"{weight:.0%}"]
        for layer, (picks, weight) in enumerate(accuracies)
    ]
    means = [f"{statistics.mean(column):.0%}" for column in zip(*accuracies, strict=True)]
    table = Table(
        ["Layer", "Share of sparse's picks", "Share of their weight"], [*rows, ["Mean", *means]]
    )
    print(to_markdown([f"Wrote {out}. On the passage that was held out:", table]), end="")
