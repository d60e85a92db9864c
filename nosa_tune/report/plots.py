"""A report's plots, as SVG."""

import io
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from nosa_tune.engine.methods import METHODS
from nosa_tune.evaluation.prefill import Cell
from nosa_tune.evaluation.stages import Stages
from nosa_tune.report.words import budget_in_words, method_in_words, stages_in_words
from nosa_tune.utils.arguments import format_length

COLOURS = [
    *matplotlib.colormaps["tab20"](range(0, 20, 2)),
    *matplotlib.colormaps["tab20"](range(1, 20, 2)),
]


@contextmanager
def _drawing(height: float) -> Iterator[Figure]:
    """Gives a figure in which names stay text, and for which equal data give equal files."""
    files: Any = {"text.parse_math": False, "svg.hashsalt": "", "svg.fonttype": "none"}
    with matplotlib.rc_context(
        files | {"legend.frameon": False, "axes.spines.top": False, "axes.spines.right": False}
    ):
        yield Figure(figsize=(9, height), layout="constrained")


def _svg(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()


def throughput(cells: Sequence[Cell]) -> bytes:
    """Draws a panel for each budget, with dense in every one.

    A method has one colour, and is hollow with offload.
    """
    budgets = list(dict.fromkeys(cell.budget for cell in cells if cell.budget)) or [""]
    methods = list(dict.fromkeys([*METHODS, *(cell.method for cell in cells)]))
    lengths = sorted({cell.seqlen for cell in cells})
    rows = math.ceil(len(budgets) / 2)
    with _drawing(1.2 + 3.4 * rows) as figure:
        grid = figure.subplots(rows, min(len(budgets), 2), sharey=True, squeeze=False)
        lines: dict[str, Line2D] = {}
        for axes, budget in zip(grid.flat, budgets, strict=False):
            panel = (cell for cell in cells if cell.budget in ("", budget))
            for (method, offload), group in groupby(
                panel, lambda cell: (cell.method, cell.offload)
            ):
                row = list(group)
                colour = COLOURS[methods.index(method) % len(COLOURS)]
                marker: Any = (
                    {"marker": "o", "markersize": 7, "fillstyle": "none"}
                    if offload
                    else {"marker": ".", "zorder": 3}
                )
                [lines[method_in_words(method, offload)]] = axes.plot(
                    *_points(row, "tokens_per_second", lengths), color=colour, **marker
                )
                if any(cell.published for cell in row):
                    axes.plot(*_points(row, "published", lengths), ".:", color=colour)
                    lines["published"] = Line2D([], [], color="grey", marker=".", linestyle=":")
                if (method, offload) == ("sparse", False) and any(cell.floor for cell in row):
                    [lines["sparse's floor"]] = axes.plot(
                        *_points(row, "floor", lengths), "--", color="black", linewidth=0.8
                    )
            axes.set(xlabel="tokens in a prompt")
            axes.set_title(budget_in_words(budget), fontsize="medium")
            axes.set_xticks(range(len(lengths)), map(format_length, lengths))
            axes.grid(axis="y", alpha=0.3)
        for axes in grid.flat[len(budgets) :]:
            axes.set_visible(False)
        grid[0, 0].set(ylim=(0, None), ylabel="tokens per second")
        grid[0, 0].yaxis.set_major_formatter("{x:,.0f}")
        order = sorted(lines, key=lambda label: label in ("published", "sparse's floor"))
        figure.legend([lines[label] for label in order], order, loc="outside lower center", ncols=4)
        return _svg(figure)


def _points(
    row: Sequence[Cell], field: str, lengths: Sequence[int]
) -> tuple[list[int], list[float]]:
    known = [cell for cell in row if getattr(cell, field)]
    return [lengths.index(cell.seqlen) for cell in known], [getattr(cell, field) for cell in known]


def stages(profiles: Sequence[Stages]) -> bytes:
    names = dict.fromkeys(name for profile in profiles for name in profile.microseconds_per_token)
    with _drawing(1.8 + 0.4 * len(profiles)) as figure:
        axes = figure.subplots()
        left = np.zeros(len(profiles))
        for index, name in enumerate(names):
            spent = np.array(
                [profile.microseconds_per_token.get(name, 0.0) for profile in profiles]
            )
            axes.barh(
                list(map(stages_in_words, profiles)),
                spent,
                left=left,
                label=name,
                color=COLOURS[index % len(COLOURS)],
            )
            left += spent
        axes.set(xlabel="microseconds per token")
        axes.invert_yaxis()
        figure.legend(loc="outside lower center", ncols=5)
        return _svg(figure)


def convergence(curves: Mapping[str, Sequence[float]]) -> bytes:
    with _drawing(4.5) as figure:
        axes = figure.subplots()
        for index, (name, curve) in enumerate(curves.items()):
            axes.step(
                range(1, len(curve) + 1),
                curve,
                where="post",
                label=name,
                color=COLOURS[index % len(COLOURS)],
            )
        axes.set(xlabel="configs measured", ylabel="best time so far, of the first")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        figure.legend(loc="outside right center")
        return _svg(figure)


def bars(panels: Mapping[str, Mapping[str, float]]) -> bytes:
    """Draws a panel for each measure that has values, with the same names in each."""
    shown = {measure: values for measure, values in panels.items() if values}
    with _drawing(1.2 + 0.4 * max(map(len, shown.values()))) as figure:
        grid = figure.subplots(1, len(shown), sharey=True, squeeze=False)[0]
        for axes, (measure, values) in zip(grid, shown.items(), strict=True):
            axes.bar_label(axes.barh(list(values), list(values.values())), fmt=" %.3g")
            axes.set(xlabel=measure, xmargin=0.15)
        grid[0].invert_yaxis()
        return _svg(figure)
