"""A report's sections on what `bench` measured."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from statistics import median

from nosa_tune.checkpoint.source import RANDOM_NOTE
from nosa_tune.evaluation.decode import TIMED_STEPS, WARM_STEPS, DecodeCell
from nosa_tune.evaluation.prefill import Cell, Throughput
from nosa_tune.evaluation.results import Measured
from nosa_tune.evaluation.stages import Stages
from nosa_tune.report.document import Heading, Part, Plot, Table
from nosa_tune.report.words import (
    budget_in_words,
    density_in_words,
    method_in_words,
    stages_in_words,
)
from nosa_tune.utils.arguments import format_length

PREFILL_METHOD = (
    "A prefill's time is synchronised wall clock, from token ids to last-token logits with all "
    "host copies finished, after a three-layer warm-up. It leaves out loading, pinning, compiling "
    "and InfiniGen's calibration. The cold time adds allocating and pinning the cache. The floor "
    "is the speed of every layer's matrix products, attention and one scoring pass at 685 TFLOP/s. "
    "A prefill skips the last layer's unwanted rows, so it can just pass that."
)
DECODE_METHOD = (
    f"Decode's time is synchronised wall clock over {TIMED_STEPS} steps with their sampling at "
    f"temperature 1, after a prefill and {WARM_STEPS} steps that fill the pool. Blocks are counted "
    "for each step, layer, sequence and KV head."
)
RANDOM_MISSES = (
    "Random weights miss the pool far more often than trained ones, so their decode with offload "
    "is not comparable with the published figures."
)
PUBLISHED = "Published figures are from SparDA (arXiv 2606.04511)."


def throughput_parts(measured: Measured, *, with_plots: bool) -> Iterator[Part]:
    if measured.cells or measured.decode:
        yield from _method(measured)

    by_table = groupby(measured.cells, lambda cell: cell.table)
    for index, (_, cells) in enumerate(by_table):
        yield from _prefill(list(cells), f"throughput{index or ''}.svg" if with_plots else None)

    by_model = groupby(measured.stages, lambda profile: (profile.gpu, profile.model))
    for index, (_, profiles) in enumerate(by_model):
        yield from _stages(list(profiles), f"stages{index or ''}.svg" if with_plots else None)

    by_setting = groupby(measured.decode, lambda cell: (cell.gpu, cell.setting))
    for _, decoded in by_setting:
        yield from _decode(list(decoded))


def _method(measured: Measured) -> Iterator[Part]:
    yield Heading("How speed is measured", 1)
    if measured.cells:
        yield PREFILL_METHOD
    if measured.decode:
        yield DECODE_METHOD
    if any(cell.random_weights for cell in measured.decode):
        yield RANDOM_MISSES
    yield PUBLISHED


def _prefill(cells: list[Cell], plot_file: str | None) -> Iterator[Part]:
    first = cells[0]
    setting = f"{first.setting}, batch {first.batch}"
    yield Heading(f"Prefill of {setting}, on {first.gpu}", 1)
    yield _about(cells)
    yield Heading(f"Tokens per second: {setting}")
    if plot_file:
        from nosa_tune.report import plots  # matplotlib is slow to import

        yield Plot(plot_file, "Tokens per second, by length", plots.throughput(cells))
    yield _grid(
        cells, lambda cell: f"{cell.tokens_per_second:,.0f}{density_in_words(cell.density)}"
    )

    for title, explanation, describe in _DETAILS:
        shown = [cell for cell in cells if describe(cell)]
        if shown:
            yield Heading(f"{title}: {setting}")
            yield explanation
            yield _grid(shown, describe)


def _stages(profiles: list[Stages], plot_file: str | None) -> Iterator[Part]:
    yield Heading(f"Where the time goes: {profiles[0].model} on {profiles[0].gpu}", 1)
    yield (
        "Microseconds per token over all layers, within one sequence's prefill. "
        "Floors are in brackets."
    )
    if plot_file:
        from nosa_tune.report import plots

        yield Plot(plot_file, "Microseconds per token, by stage", plots.stages(profiles))
    yield _stage_table(profiles)


def _decode(cells: list[DecodeCell]) -> Iterator[Part]:
    first = cells[0]
    yield Heading(f"Decode of {first.setting}, on {first.gpu}", 1)
    yield _about(cells)
    yield _decode_table(cells)


def _about(cells: Sequence[Throughput]) -> str:
    facts = {"torch": "torch", "Triton": "triton", "commit": "commit", "plans from": "plan_source"}
    parts = []
    for label, field in facts.items():
        values = sorted({getattr(cell, field) for cell in cells})
        parts.append(f"{label} {', '.join(values)}")
    about = f"Measured with {'; '.join(parts)}."
    return f"{about} The model has {RANDOM_NOTE}." if cells[0].random_weights else about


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


# Each further table of a prefill: its title, what it shows, and its text for one cell.
_DETAILS: list[tuple[str, str, Callable[[Cell], str | None]]] = [
    (
        "Against the published table",
        "The published tokens per second, with our speed-up in brackets.",
        lambda cell: _beside(cell, cell.published, "{:,.0f} ({:.2f}×)"),
    ),
    (
        "Against the floor",
        "The floor's tokens per second, with our share of that in brackets.",
        lambda cell: _beside(cell, cell.floor, "{:,.0f} ({:.0%})"),
    ),
    (
        "Seconds",
        "Warm / cold.",
        lambda cell: f"{median(cell.seconds):.2f} / {cell.cold_seconds:.2f}",
    ),
    (
        "Memory",
        "In GiB: the GPU's peak allocated / its peak reserved / pinned on the host.",
        _memory,
    ),
    (
        "Agreement",
        "The picks that the next token keeps, and the union of eight tokens' picks over one's.",
        lambda cell: str(cell.agreement or ""),
    ),
    (
        "Unions",
        "The share of tiles that attend to the union of their tokens' picks.",
        lambda cell: None if cell.united_share is None else f"{cell.united_share:.0%}",
    ),
    (
        "Redone tiles",
        "The tiles that were computed twice, for their large logits.",
        lambda cell: f"{cell.redone_tiles:,}" if cell.redone_tiles else None,
    ),
]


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
    times = [profile.microseconds_per_token for profile in profiles]
    names = dict.fromkeys(name for spent in sorted(times, key=len, reverse=True) for name in spent)

    def beside_floor(time: float | None, floor: float | None) -> str:
        if time is None:
            return ""
        return f"{time:.2f} ({floor:.2f})" if floor else f"{time:.2f}"

    def stage_cell(profile: Stages, name: str) -> str:
        return beside_floor(profile.microseconds_per_token.get(name), profile.floors.get(name))

    rows = [[name, *(stage_cell(profile, name) for profile in profiles)] for name in names]
    totals = (
        beside_floor(sum(profile.microseconds_per_token.values()), sum(profile.floors.values()))
        for profile in profiles
    )
    rows.append(["total", *totals])
    kept = (f"{profile.tail_overlap:.0%}" if profile.tail_overlap else "" for profile in profiles)
    rows.append(["picks that the next token keeps", *kept])
    return Table(["", *(stages_in_words(profile) for profile in profiles)], rows)
