"""The opening of a report: one table of what its figures come to."""

from collections.abc import Iterator

from nosa_tune.evaluation.prefill import Throughput
from nosa_tune.evaluation.results import Measured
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
    """Sums up the first model, which is the published table's if that was measured.

    A method has offload only if it must.
    """
    cells = measured.cells or measured.decode
    if not cells:
        return
    first = cells[0]
    rows: dict[tuple[str, str, str], dict[int, Throughput]] = {}
    for phase, kind in (("prefill", measured.cells), ("decode", measured.decode)):
        for cell in kind:
            if cell.table == first.table:
                row = rows.setdefault((phase, cell.method, budget_in_words(cell.budget)), {})
                row.setdefault(cell.seqlen, cell)
    lengths = sorted({length for row in rows.values() for length in row})
    if len(lengths) > 4:  # every third is enough, ending with the longest
        lengths = lengths[(len(lengths) - 1) % 3 :: 3]

    def line(phase: str, method: str, budget: str, row: dict[int, Throughput]) -> list[str]:
        speeds = (
            f"{row[length].tokens_per_second:,.0f}" if length in row else "" for length in lengths
        )
        ahead = _overtakes(row, rows.get((phase, "dense", ""), {})) if budget else ""
        name = method_in_words(method, all(cell.offload for cell in row.values()))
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
    weights = ", with random weights" if first.random_weights else ""
    yield f"{first.setting} on {first.gpu}, at batch {first.batch}{weights}. {TERMS}"
    lines = [line(*key, row) for key, row in rows.items()]
    yield Table(header, lines[:MOST_ROWS]).without_empty_columns()


def _overtakes(row: dict[int, Throughput], dense: dict[int, Throughput]) -> str:
    """Names the shortest measured length from which it is the faster at every one."""
    lengths = sorted(row.keys() & dense.keys())
    behind = [
        length
        for length in lengths
        if row[length].tokens_per_second <= dense[length].tokens_per_second
    ]
    ahead = [length for length in lengths if length > max(behind, default=0)]
    if ahead:
        return f"from {format_length(ahead[0])}"
    return "no" if lengths else ""
