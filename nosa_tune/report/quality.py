"""What `quality` found."""

from collections.abc import Iterator, Sequence

from nosa_tune.evaluation.answers import Score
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


def _right_and_probability(score: Score, *, with_noise: bool) -> list[str]:
    right = str(score.right)
    probability = f"{score.probability:.3f}"
    if with_noise:
        right += f" ± {score.right_noise:.0f}"
        probability += f" ± {score.probability_noise:.3f}"
    return [right, probability]


def _row_by_kind(result: Quality) -> list[str]:
    counts = [str(result.answers[kind].right) for kind in KINDS]
    total = _right_and_probability(result.answers["all"], with_noise=result.verdict is not None)
    return [result.label, *counts, *total]


def _row_by_length(result: Quality) -> list[str]:
    row = [result.label]
    for score in result.answers_by_length.values():
        row += _right_and_probability(score, with_noise=result.verdict is not None)
    return row


def _answers(results: Sequence[Quality]) -> Iterator[Part]:
    baseline = results[0]
    yield Heading("Questions answered")
    yield "After ± is the noise: twice the standard error of the difference from the first row."
    counts = [f"{kind}, of {baseline.answers[kind].asked}" for kind in (*KINDS, "all")]
    yield Table(["", *counts, "right answer's probability"], list(map(_row_by_kind, results)))
    if len(baseline.answers_by_length) > 1:
        header = [""]
        for length, score in baseline.answers_by_length.items():
            header += [f"at {length}, of {score.asked}", f"probability at {length}"]
        yield Table(header, list(map(_row_by_length, results)))


def in_one_line(result: Quality) -> str:
    """Sums a row up as it ends. Each can take minutes, and the run may be interrupted."""
    line = f"{result.label}: perplexity {result.perplexity:.3f}"
    for length, score in result.answers_by_length.items():
        line += f"; {score.right} of {score.asked} at {length}"
    return f"{line}. {result.verdict}" if result.verdict else line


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
