"""A report's sections on what `bench` measured."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from statistics import median

from nosa_tune.bench.decode import TIMED_STEPS, WARM_STEPS, DecodeCell
from nosa_tune.bench.prefill import Cell, Throughput
from nosa_tune.bench.results import Measured
from nosa_tune.bench.stages import Stages
from nosa_tune.checkpoint.source import RANDOM_NOTE
from nosa_tune.report.document import Heading, Part, Plot, Table
from nosa_tune.report.words import (
    budget_in_words,
    density_in_words,
    method_in_words,
    stages_in_words,
)
from nosa_tune.utils.arguments import format_length

METHOD = (
    "Times are synchronised wall clock, from token ids to last-token logits with all host copies "
    "finished, after a "
    "three-layer warm-up. They leave out loading, pinning, compiling and InfiniGen's calibration. "
    "The cold time adds "
    "allocating and pinning the cache. Published figures are from SparDA (arXiv 2606.04511). "
    "The floor is every "
    "layer's matrix products, attention and one scoring pass at 685 TFLOP/s; "
    "a prefill skips the last layer's "
    "unwanted rows, so it can just pass that."
)
DECODE_METHOD = (
    f"Times are synchronised wall clock over {TIMED_STEPS} steps with their sampling, "
    "at temperature 1, after a "
    f"prefill and {WARM_STEPS} steps that fill the pool. Blocks are counted per step, layer, "
    "sequence and KV head. "
    "Published figures are from SparDA (arXiv 2606.04511)."
)
RANDOM_MISSES = (
    " Random weights miss the pool far more often than trained ones, "
    "so the figures with offload are not comparable "
    "with the published ones."
)


def throughput_parts(measured: Measured, *, with_plots: bool) -> Iterator[Part]:
    if with_plots:
        from nosa_tune.report import plots  # matplotlib is slow to import

    for index, ((gpu, model, dtype, batch), group) in enumerate(
        groupby(measured.cells, lambda cell: cell.table)
    ):
        cells = list(group)
        yield Heading(f"Prefill of {model} on {gpu}", 1)
        yield f"Batch {batch}, {dtype}; {_about(cells)}"
        yield METHOD
        yield Heading("Tokens per second")
        if with_plots:
            yield Plot(
                f"throughput{index or ''}.svg",
                "Tokens per second, by length",
                plots.throughput(cells),
            )
        yield _grid(
            cells, lambda cell: f"{cell.tokens_per_second:,.0f}{density_in_words(cell.density)}"
        )
        for title, describe in _DETAILS.items():
            if shown := [cell for cell in cells if describe(cell)]:
                yield from (Heading(title), _grid(shown, describe))
    for index, ((gpu, model), stages) in enumerate(
        groupby(measured.stages, lambda one: (one.gpu, one.model))
    ):
        profiles = list(stages)
        yield Heading(f"Where the time goes: {model} on {gpu}", 1)
        yield (
            "Microseconds per token over all layers, within one sequence's prefill. "
            "Floors are in brackets."
        )
        if with_plots:
            yield Plot(
                f"stages{index or ''}.svg",
                "Microseconds per token, by stage",
                plots.stages(profiles),
            )
        yield _stage_table(profiles)
    for (gpu, model, dtype), decoded in groupby(
        measured.decode, lambda one: (one.gpu, one.model, one.dtype)
    ):
        steps = list(decoded)
        yield Heading(f"Decode of {model} on {gpu}", 1)
        yield from (
            f"In {dtype}; {_about(steps)}",
            DECODE_METHOD + RANDOM_MISSES * steps[0].random_weights,
        )
        yield _decode_table(steps)


def _about(cells: Sequence[Throughput]) -> str:
    facts = {"torch": "torch", "Triton": "triton", "commit": "commit", "plans from": "plan_source"}
    about = (
        f"{label} {', '.join(sorted({getattr(c, name) for c in cells}))}"
        for label, name in facts.items()
    )
    return f"{'; '.join(about)}." + f" The model has {RANDOM_NOTE}." * cells[0].random_weights


def _decode_table(cells: Sequence[DecodeCell]) -> Table:
    rows = [
        [
            f"{cell.batch} x {format_length(cell.seqlen)}",
            method_in_words(cell.method, cell.offload),
            budget_in_words(cell.budget),
            f"{cell.tokens_per_second:,.0f}",
            _beside(cell, cell.published, "{:,.0f} ({:.2f}×)") or "",
            str(cell.pool_blocks or ""),
            f"{cell.blocks_fetched:.1f}" if cell.offload else "",
            str(cell.agreement or ""),
        ]
        for cell in cells
    ]
    header = [
        "size",
        "method",
        "budget",
        "tok/s",
        "published",
        "pool",
        "blocks fetched",
        "agreement",
    ]
    return Table(header, rows).without_empty_columns()


def _beside(cell: Throughput, other: float | None, form: str) -> str | None:
    return form.format(other, cell.tokens_per_second / other) if other else None


def _memory(cell: Cell) -> str | None:
    sizes = (cell.peak_gpu_gib, cell.peak_reserved_gib, cell.pinned_gib)
    return " / ".join(f"{size:.1f}" for size in sizes) if cell.peak_gpu_gib else None


_DETAILS: dict[str, Callable[[Cell], str | None]] = {
    "Published, and our speed-up": lambda cell: _beside(cell, cell.published, "{:,.0f} ({:.2f}×)"),
    "Floor, and our share of its speed": lambda cell: _beside(cell, cell.floor, "{:,.0f} ({:.0%})"),
    "Seconds, warm / cold": lambda cell: f"{median(cell.seconds):.2f} / {cell.cold_seconds:.2f}",
    "GiB: peak GPU allocated / reserved / pinned": _memory,
    "Agreement: picks that the next token keeps, and the union of eight tokens' over one's": lambda cell: (
        str(cell.agreement or "")
    ),
    "Tiles that attend to the union of their picks": lambda cell: (
        None if cell.united_share is None else f"{cell.united_share:.0%}"
    ),
    "Tiles computed twice, for their large logits": lambda cell: (
        None if cell.redone_tiles is None else f"{cell.redone_tiles:,}"
    ),
}


def _grid(cells: Sequence[Cell], describe: Callable[[Cell], str | None]) -> Table:
    lengths = sorted({cell.seqlen for cell in cells})
    rows = []
    for (method, offload, budget), row in groupby(
        cells, lambda cell: (cell.method, cell.offload, cell.budget)
    ):
        by_length = {cell.seqlen: describe(cell) for cell in row}
        figures = (by_length.get(length) or "" for length in lengths)
        rows.append([method_in_words(method, offload), budget_in_words(budget), *figures])
    return Table(["method", "budget", *map(format_length, lengths)], rows)


def _stage_table(profiles: Sequence[Stages]) -> Table:
    times = [one.microseconds_per_token for one in profiles]
    names = dict.fromkeys(name for spent in sorted(times, key=len, reverse=True) for name in spent)

    def beside_floor(time: float | None, floor: float | None) -> str:
        return "" if time is None else f"{time:.2f}" + (f" ({floor:.2f})" if floor else "")

    rows = [
        [n, *(beside_floor(p.microseconds_per_token.get(n), p.floors.get(n)) for p in profiles)]
        for n in names
    ]
    totals = (
        beside_floor(sum(p.microseconds_per_token.values()), sum(p.floors.values()))
        for p in profiles
    )
    rows.append(["total", *totals])
    kept = (f"{one.tail_overlap:.0%}" if one.tail_overlap else "" for one in profiles)
    rows.append(["picks that the next token keeps", *kept])
    return Table(["", *(stages_in_words(one) for one in profiles)], rows)
