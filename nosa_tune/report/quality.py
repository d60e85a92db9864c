"""What `quality` found."""

from collections.abc import Iterator, Sequence

from nosa_tune.evaluation.quality import Quality
from nosa_tune.evaluation.questions import KINDS
from nosa_tune.report.document import Heading, Part, Plot, Table
from nosa_tune.utils.arguments import format_length


def _row(result: Quality) -> list[str]:
    divergences = (
        "" if kl is None else f"{kl:.4f}"
        for kl in (result.kl_divergence, result.decoded_kl_divergence)
    )
    reading = f"{result.seconds:.3f}", f"{result.density:.0%}"
    return [
        result.label,
        *reading,
        f"{result.perplexity:.3f}",
        *divergences,
        f"{result.top_agreement:.1%}",
    ]


def _answers_row(result: Quality) -> list[str]:
    total = result.answers["all"]
    right = str(total.right)
    probability = f"{total.probability:.3f}"
    if result.verdict is not None:
        right += f" ± {total.right_noise:.0f}"
        probability += f" ± {total.probability_noise:.3f}"
    return [result.label, *(str(result.answers[kind].right) for kind in KINDS), right, probability]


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
            [
                [result.label, *("yes" if needle.found else "NO" for needle in result.needles)]
                for result in results
            ],
        )
    if results[0].answers:
        yield from _answers(results)
    if with_plots:
        from nosa_tune.report import plots  # matplotlib is slow to import

        shares = {
            result.label: sum(needle.found for needle in result.needles) / len(result.needles)
            for result in results
            if result.needles
        }
        panels = {
            "KL divergence from the first": {
                result.label: result.kl_divergence for result in results
            }
        }
        yield Plot(
            "quality.svg",
            "Divergence and needles found",
            plots.bars(panels | {"share of needles found": shares}),
        )
    if len(results) > 1:
        yield Heading("Verdict")
        yield from (f"{result.label}. {result.verdict}" for result in results[1:])
