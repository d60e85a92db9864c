"""`nosa-tune report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from nosa_tune.cli import common


def report(
    folder: Annotated[
        Path | None,
        Argument(
            help="Where `bench --out` put its results, and where the report goes. Default: report."
        ),
    ] = None,
    db: common.DbFlag = None,
) -> None:
    """Write report.md and report.html, on a folder's benchmarks, the latest run and the search."""
    from nosa_tune.db.documents import updating
    from nosa_tune.db.store import Store
    from nosa_tune.errors import InputError
    from nosa_tune.evaluation.results import Measured
    from nosa_tune.report.answers import QualityResults, real_text_parts
    from nosa_tune.report.document import Plot, to_html, to_markdown
    from nosa_tune.report.job import job_parts
    from nosa_tune.report.searches import Searches
    from nosa_tune.report.summary import summary_parts
    from nosa_tune.report.throughput import throughput_parts
    from nosa_tune.report.winners import tuning_parts
    from nosa_tune.utils.drafts import write_file
    from nosa_tune.utils.gpu import Gpu

    store = Store.if_any(db)
    job = store.latest_job() if store else None
    if folder is not None and db is None and job is None and not folder.exists():
        raise InputError(f"there is no folder {folder}; `nosa-tune bench --out {folder}` makes one")
    folder = folder or Path("report")
    with updating(folder / "report.md"):
        measured = Measured.read(folder)
        searches = Searches.gather(folder, store, measured.gpus)
        parts = [
            *summary_parts(measured),
            *real_text_parts(measured, QualityResults.read(folder)),
            *throughput_parts(measured, with_plots=True),
        ]
        if job and not measured.cells:
            parts += job_parts(job)
        elif not measured.cells or not measured.stages:
            parts.append(
                "nosa-tune bench --out adds the throughput to this folder, "
                "and with --stages where the time goes."
            )
        gpus = sorted({(winner.gpu, winner.arch) for winner in searches.winners})
        for index, (name, arch) in enumerate(gpus):
            measurements = [row for row in searches.measurements if row.gpu == name]
            parts += tuning_parts(Gpu(name, arch), searches.results, measurements, str(index or ""))

        searches.write(folder)
        files = {part.file: part.svg for part in parts if isinstance(part, Plot)}
        files |= {
            "report.md": to_markdown(parts).encode(),
            "report.html": to_html(parts, "nosa-tune report").encode(),
        }
        for name, contents in files.items():
            write_file(folder / name, contents)
    print(folder / "report.html")
