"""`nosa-tune report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from nosa_tune.cli import common
from nosa_tune.db.exchange import shipped
from nosa_tune.db.store import Store
from nosa_tune.errors import InputError
from nosa_tune.kernel_templates.workload import Gpu
from nosa_tune.reporting.document import Plot, to_html, to_markdown
from nosa_tune.reporting.folder import Measured
from nosa_tune.reporting.throughput import throughput_parts


def report(
    folder: Annotated[Path, Argument(help="Where `bench --out` put its results, and where the report goes.")] = Path(
        "report"
    ),
    db: common.DbFlag = None,
) -> None:
    """Write report.md and report.html, on the benchmarks in a folder and the search in the database."""
    from nosa_tune.reporting.tuning import tuning_parts  # only this command needs matplotlib

    store, measured = Store.if_any(db), Measured.read(folder)
    results, parts = store.results() if store else shipped(), list(throughput_parts(measured, with_plots=True))
    if not measured.cells or not measured.stages:
        parts.append("nosa-tune bench --out adds the throughput to this folder, and with --stages where the time goes.")
    for index, (name, arch) in enumerate(sorted({(winner.gpu, winner.arch) for winner in results.winners})):
        measurements = store.measurements(gpu=name) if store else []
        parts += tuning_parts(Gpu(name, arch), results, measurements, str(index or ""))

    files = {part.file: part.svg for part in parts if isinstance(part, Plot)}
    files |= {"report.md": to_markdown(parts).encode(), "report.html": to_html(parts, "nosa-tune report").encode()}
    try:
        for name, contents in files.items():
            (folder / name).write_bytes(contents)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from error
    print(folder / "report.html")
