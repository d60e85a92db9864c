"""What `quality` found."""

from collections.abc import Iterator, Sequence

from nosa_tune.bench.quality import Quality
from nosa_tune.bench.questions import KINDS
from nosa_tune.report.document import Heading, Part, Plot, Table
from nosa_tune.utils.arguments import format_length


def _row(one: Quality) -> list[str]:
    divergences = (
        "" if kl is None else f"{kl:.4f}" for kl in (one.kl_divergence, one.decoded_kl_divergence)
    )
    reading = f"{one.seconds:.3f}", f"{one.density:.0%}"
    return [one.label, *reading, f"{one.perplexity:.3f}", *divergences, f"{one.top_agreement:.1%}"]


def _answers_row(one: Quality) -> list[str]:
    total = one.answers["all"]
    right = str(total.right)
    probability = f"{total.probability:.3f}"
    if one.verdict is not None:
        right += f" ± {total.right_noise:.0f}"
        probability += f" ± {total.probability_noise:.3f}"
    return [one.label, *(str(one.answers[kind].right) for kind in KINDS), right, probability]


def _answers(results: Sequence[Quality]) -> Iterator[Part]:
    yield Heading("Questions answered")
    yield "After ± is the noise: twice the standard error of the difference from the first row."
    counts = [f"{kind}, of {results[0].answers[kind].asked}" for kind in (*KINDS, "all")]
    yield Table(["", *counts, "right answer's probability"], list(map(_answers_row, results)))


def quality_parts(title: str, results: Sequence[Quality], *, with_plots: bool) -> Iterator[Part]:
    yield Heading(title, 1)
    header = [
        "",
        "read in, s",
        "density",
        "perplexity",
        "KL divergence",
        "of the first 256",
        "same top token",
    ]
    yield Table(header, list(map(_row, results))).without_empty_columns()
    if results[0].needles:
        yield Heading("Single needles found")
        yield (
            "A number is hidden at some depth in the text, "
            "and the model is asked for it at the end."
        )
        header = [
            "",
            *(
                f"{format_length(needle.length)} at {needle.depth:.0%}"
                for needle in results[0].needles
            ),
        ]
        yield Table(
            header,
            [[one.label, *("yes" if n.found else "NO" for n in one.needles)] for one in results],
        )
    if results[0].answers:
        yield from _answers(results)
    if with_plots:
        from nosa_tune.report import plots  # matplotlib is slow to import

        shares = {
            one.label: sum(n.found for n in one.needles) / len(one.needles)
            for one in results
            if one.needles
        }
        panels = {"KL divergence from the first": {one.label: one.kl_divergence for one in results}}
        yield Plot(
            "quality.svg",
            "Divergence and needles found",
            plots.bars(panels | {"share of needles found": shares}),
        )
    if len(results) > 1:
        yield Heading("Verdict")
        yield from (f"{one.label}. {one.verdict}" for one in results[1:])
