"""The latest job, as a page for the maintainers of the kernels that it launched."""

from collections.abc import Iterator

from nosa_tune.db.jobs import Job
from nosa_tune.report.document import Heading, Part, Table
from nosa_tune.search.autotune.table import cells

TERMS = (
    "The share is of the time in all Triton kernels that were timed. "
    "Sizes are rounded up to a power of two. The times "
    "are of one launch, and the bound is the time that a copy of its tensors takes."
)
HOW_CHECKED = (
    "Each change gave the result of the launch as written, "
    "on the call's own data and on redrawn data. A formula's "
    "`grid` is the one that the launch has today. Where a condition is false, "
    "the launch must stay as it is."
)


def job_parts(job: Job) -> Iterator[Part]:
    yield Heading("The kernels of the latest run")
    yield f"{job.command}, at {job.created}. {TERMS}"
    header, *rows = cells(job.lines)
    yield Table(header, rows)

    gaining = [line for line in job.lines if line.before_us > line.after_us > 0]
    if gaining:
        yield Heading("Changes to make in the source")
        yield HOW_CHECKED
        changes = [
            [
                line.kernel,
                line.site,
                line.sizes,
                f"{line.before_us / line.after_us:.2f}×",
                line.outcome,
                "; ".join(line.grid) or "unchanged",
                " and ".join(line.guards) or "always",
            ]
            for line in gaining
        ]
        yield Table(
            ["kernel", "launched at", "sizes", "gain", "change", "grid", "condition"], changes
        )
