"""The opening of a report: what its figures come to."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from nosa_tune.bench.prefill import Cell, Throughput
from nosa_tune.bench.results import Measured
from nosa_tune.db.records import Results
from nosa_tune.report.document import Heading, Part, Table
from nosa_tune.report.words import budget_in_words, method_in_words
from nosa_tune.utils.arguments import format_length

TERMS = (
    "Prefill is reading a prompt, and decode is generating after it. Dense attention sees every token. A sparse method "
    "sees a budget of 64-token blocks. With offload, the cache of keys and values is in the host's memory."
)


def summary_parts(measured: Measured, searched: Results) -> Iterator[Part]:
    yield Heading("Summary", 1)
    yield from [TERMS] if measured.cells or measured.decode else []
    for (gpu, model, dtype, batch), group in groupby(measured.cells, lambda cell: cell.table):
        cells = list(group)
        weights = ", with random weights" * cells[0].random_weights
        yield Heading(f"{model} in {dtype} on {gpu}", 3)
        yield f"Prefill in tokens per second, at batch {batch}{weights}.{_agreement(cells)}"
        yield _against_dense(cells)
    for (gpu, model, dtype), steps in groupby(measured.decode, lambda one: (one.gpu, one.model, one.dtype)):
        best = max(steps, key=lambda one: one.tokens_per_second)
        yield (
            f"Decode of {model} on {gpu} in {dtype} reaches {best.tokens_per_second:,.0f} tokens per second: "
            f"{best.method}{' with offload' * best.offload}, at {best.batch} x {format_length(best.seqlen)}."
            + _agreement([best])
        )
    for gpu in sorted({winner.gpu for winner in searched.winners}):
        winners, plans = (sum(one.gpu == gpu for one in kind) for kind in (searched.winners, searched.plans))
        yield f"The search on {gpu} has {winners:,} tuned configs, in {plans:,} plans."


def _agreement(cells: Sequence[Throughput]) -> str:
    if not (kept := [cell.agreement.kept for cell in cells if cell.agreement]):
        return ""
    return f" The next token keeps {_span(kept, '.0%')} of a token's picks by query score."


def _span(values: Sequence[float], style: str, unit: str = "") -> str:
    return " to ".join(dict.fromkeys(f"{value:{style}}{unit}" for value in (min(values), max(values))))


def _against_dense(cells: Sequence[Cell]) -> Table:
    """One row for each method and budget, without offload where both were measured."""
    rows: dict[tuple[str, str], dict[int, Cell]] = {}
    for cell in cells:
        rows.setdefault((cell.method, cell.budget), {}).setdefault(cell.seqlen, cell)
    dense, lengths = rows.get(("dense", ""), {}), sorted({cell.seqlen for cell in cells})
    shown = lengths[(len(lengths) - 1) % 3 :: 3] if len(lengths) > 4 else lengths

    def line(method: str, budget: str, row: dict[int, Cell]) -> list[str]:
        speeds = (f"{row[length].tokens_per_second:,.0f}" if length in row else "" for length in shown)
        gains = [cell.tokens_per_second / cell.published for cell in row.values() if cell.published]
        published = _span(gains, ".1f", "×") if gains else ""
        name = method_in_words(method, all(cell.offload for cell in row.values()))
        return [name, budget_in_words(budget), *speeds, _overtakes(row, dense) if budget else "", published]

    header = ["method", "budget", *map(format_length, shown), "faster than dense", "against published"]
    return Table(header, [line(*key, row) for key, row in rows.items()]).without_empty_columns()


def _overtakes(row: dict[int, Cell], dense: dict[int, Cell]) -> str:
    """The shortest measured length from which it is the faster at every one."""
    lengths = sorted(row.keys() & dense.keys())
    behind = [length for length in lengths if row[length].tokens_per_second <= dense[length].tokens_per_second]
    ahead = [length for length in lengths if length > max(behind, default=0)]
    return f"from {format_length(ahead[0])}" if ahead else "no" * bool(lengths)
