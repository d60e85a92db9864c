"""A report's sections on real text, with each method's answers beside its speed."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nosa_tune.db.documents import read_document
from nosa_tune.engine.methods import stored_method
from nosa_tune.evaluation.answers import Score
from nosa_tune.evaluation.decode import DecodeCell
from nosa_tune.evaluation.prefill import Throughput
from nosa_tune.evaluation.quality import FILE, FORMAT
from nosa_tune.evaluation.results import Measured
from nosa_tune.report.document import Heading, Part, Table
from nosa_tune.report.words import budget_in_words, method_in_words
from nosa_tune.utils.arguments import format_length

TRAINED_DENSE = (
    "This model was trained dense. Under a budget its decode sees only some of the blocks, "
    "and it loses answers."
)


@dataclass(frozen=True)
class Judged:
    """What this report needs of one row of `quality`."""

    label: str
    answers: dict[str, Score] = field(default_factory=dict)
    answers_by_length: dict[str, Score] = field(default_factory=dict)


@dataclass(frozen=True)
class QualityResults:
    model: str
    results: list[Judged]

    @classmethod
    def read(cls, folder: Path) -> "QualityResults":
        """Reads what `quality --out` left in the folder, if anything."""
        if not (folder / FILE).exists():
            return cls("", [])
        return read_document(folder / FILE, cls, "the results of quality", FORMAT)

    def row(self, model: str, label: str) -> Judged:
        """Finds the row. One that was not judged has no answers."""
        for row in self.results:
            if (self.model, row.label) == (model, label):
                return row
        return Judged(label)

    def answers_in_words(self, cell: Throughput) -> str:
        """Gives the answers at the cell's length, or else those at the lengths that were asked."""
        by_length = self.row(cell.model, cell.label).answers_by_length
        own = by_length.get(format_length(cell.seqlen))
        if own:
            return f"{own.right} of {own.asked}"
        return "; ".join(
            f"{score.right} of {score.asked} at {length}" for length, score in by_length.items()
        )

    def loses_answers(self, cell: Throughput) -> bool:
        """Whether the cell's method answers fewer questions than dense, beyond the noise."""
        score = self.row(cell.model, cell.label).answers.get("all")
        dense = self.row(cell.model, "dense").answers.get("all")
        if score is None or dense is None:
            return False
        return score.right + score.right_noise < dense.right


def real_text_parts(measured: Measured, quality: QualityResults) -> Iterator[Part]:
    by_setting = defaultdict(list)
    for cell in (*measured.cells, *measured.decode):
        if cell.text:
            by_setting[cell.table].append(cell)

    for cells in by_setting.values():
        first = cells[0]
        yield Heading(f"Speed and answers: {first.setting}, batch {first.batch}, on {first.gpu}", 1)
        yield (
            "Prefill and decode are in tokens per second. The answers are to the questions of "
            "nosa-tune quality."
        )
        with_a_budget = [cell for cell in cells if stored_method(cell.method).selects]
        if first.trained_dense and any(map(quality.loses_answers, with_a_budget)):
            yield TRAINED_DENSE
        yield _table(cells, quality)


def _table(cells: Sequence[Throughput], quality: QualityResults) -> Table:
    rows: dict[tuple[int, str, bool, str], dict[str, str]] = {}
    for cell in cells:
        row = rows.setdefault((cell.seqlen, cell.method, cell.offload, cell.budget), {})
        row |= {
            "length": format_length(cell.seqlen),
            "method": method_in_words(cell.method, cell.offload),
            "budget": budget_in_words(cell.budget),
            "agreement": str(cell.agreement or ""),
            "right answers": quality.answers_in_words(cell),
        }
        speed = f"{cell.tokens_per_second:,.0f}"
        if isinstance(cell, DecodeCell):  # of several pools, the largest comes last and is shown
            row["decode"] = speed
            row["pool"] = str(cell.pool_blocks or "")
            row["blocks fetched"] = f"{cell.blocks_fetched:.1f}" if cell.offload else ""
        else:
            row["prefill"] = speed

    header = ["length", "method", "budget", "prefill", "decode"]
    header += ["agreement", "pool", "blocks fetched", "right answers"]
    by_length = sorted(rows, key=lambda key: key[0])
    lines = [[rows[key].get(column, "") for column in header] for key in by_length]
    return Table(header, lines).without_empty_columns()
