"""The opening of a report: one table of what its figures come to."""

from collections.abc import Iterator

from nosa_tune.bench.prefill import Throughput
from nosa_tune.bench.results import Measured
from nosa_tune.report.document import Heading, Part, Table
from nosa_tune.report.words import budget_in_words, method_in_words
from nosa_tune.utils.arguments import format_length

MOST_ROWS = 12
TERMS = (
    "Tokens per second. Prefill is reading a prompt, and decode is generating after it. "
    "Dense attention sees every "
    "token, and a sparse method a budget of 64-token blocks. "
    "The sections below have every figure, and the method."
)


def summary_parts(measured: Measured) -> Iterator[Part]:
    """Of the first model, which is the published table's if that was measured.

    A method has offload only if it must.
    """
    if not (cells := measured.cells or measured.decode):
        return
    first = cells[0]
    rows: dict[tuple[str, str, str], dict[int, Throughput]] = {}
    for phase, kind in (("prefill", measured.cells), ("decode", measured.decode)):
        for one in kind:
            if (one.gpu, one.model, one.dtype, one.batch) == (
                first.gpu,
                first.model,
                first.dtype,
                first.batch,
            ):
                rows.setdefault((phase, one.method, budget_in_words(one.budget)), {}).setdefault(
                    one.seqlen, one
                )
    lengths = sorted({length for row in rows.values() for length in row})
    lengths = lengths[(len(lengths) - 1) % 3 :: 3] if len(lengths) > 4 else lengths

    def line(phase: str, method: str, budget: str, row: dict[int, Throughput]) -> list[str]:
        speeds = (
            f"{row[length].tokens_per_second:,.0f}" if length in row else "" for length in lengths
        )
        ahead = _overtakes(row, rows.get((phase, "dense", ""), {})) if budget else ""
        name = method_in_words(method, all(one.offload for one in row.values()))
        return [phase, name, budget, *speeds, ahead, str(row[max(row)].agreement or "")]

    header = [
        "phase",
        "method",
        "budget",
        *map(format_length, lengths),
        "faster than dense",
        "picks",
    ]
    yield Heading("Summary", 1)
    weights = ", with random weights" * first.random_weights
    yield f"{first.model} in {first.dtype} on {first.gpu}, at batch {first.batch}{weights}. {TERMS}"
    yield Table(
        header, [line(*key, row) for key, row in rows.items()][:MOST_ROWS]
    ).without_empty_columns()


def _overtakes(row: dict[int, Throughput], dense: dict[int, Throughput]) -> str:
    """The shortest measured length from which it is the faster at every one."""
    lengths = sorted(row.keys() & dense.keys())
    behind = [
        length
        for length in lengths
        if row[length].tokens_per_second <= dense[length].tokens_per_second
    ]
    ahead = [length for length in lengths if length > max(behind, default=0)]
    return f"from {format_length(ahead[0])}" if ahead else "no" * bool(lengths)
