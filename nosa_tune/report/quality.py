"""What `quality` found."""

from collections.abc import Iterator, Sequence

from nosa_tune.bench.quality import Quality
from nosa_tune.report.document import Heading, Part, Plot, Table
from nosa_tune.utils.arguments import format_length


def _row(one: Quality) -> list[str]:
    divergences = ("" if kl is None else f"{kl:.4f}" for kl in (one.kl_divergence, one.decoded_kl_divergence))
    return [one.label, f"{one.density:.0%}", f"{one.perplexity:.3f}", *divergences, f"{one.top_agreement:.1%}"]


def quality_parts(title: str, results: Sequence[Quality], *, with_plots: bool) -> Iterator[Part]:
    yield Heading(title, 1)
    header = ["", "density", "perplexity", "KL divergence", "the same, decoded after it", "same top token"]
    yield Table(header, list(map(_row, results))).without_empty_columns()
    if results[0].needles:
        yield Heading("Needles found")
        yield "A number is hidden at some depth in the text, and the model is asked for it at the end."
        header = ["", *(f"{format_length(needle.length)} at {needle.depth:.0%}" for needle in results[0].needles)]
        yield Table(header, [[one.label, *("yes" if n.found else "NO" for n in one.needles)] for one in results])
    if with_plots:
        from nosa_tune.report import plots  # matplotlib is slow to import

        shares = {one.label: sum(n.found for n in one.needles) / len(one.needles) for one in results if one.needles}
        panels = {"KL divergence from the first": {one.label: one.kl_divergence for one in results}}
        yield Plot(
            "quality.svg", "Divergence and needles found", plots.bars(panels | {"share of needles found": shares})
        )
