"""A folder of benchmark results: `prefill.json` holds them, and `prefill.md` is written from it."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from itertools import groupby
from pathlib import Path
from statistics import median

from nosa_tune.checkpoint.source import RANDOM_NOTE
from nosa_tune.errors import InputError
from nosa_tune.reporting.bench import Cell
from nosa_tune.reporting.stages import Stages
from nosa_tune.runtime.options import METHODS, format_length

FORMAT = 1
METHOD = (
    "Times are synchronised wall clock, from token ids to last-token logits with all host copies finished, after a "
    "three-layer warm-up. They leave out loading, pinning, compiling and InfiniGen's calibration. The cold time adds "
    "allocating and pinning the cache. Published figures are from SparDA (arXiv 2606.04511). The floor is every "
    "layer's matrix products, attention and one scoring pass at 685 TFLOP/s."
)


@dataclass
class Report:
    cells: list[Cell] = field(default_factory=list)
    stages: list[Stages] = field(default_factory=list)

    @classmethod
    def read(cls, folder: Path) -> "Report":
        """What the folder holds so far, so that cells can be run apart."""
        path = folder / "prefill.json"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if not path.exists():
                return cls()
            document = json.loads(path.read_bytes())
            if document["format"] > FORMAT:
                raise ValueError("it is from a newer nosa-tune")
            return cls([Cell(**cell) for cell in document["cells"]], [Stages(**one) for one in document["stages"]])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"cannot add to the report {path}: {error}") from error

    def add(self, result: Cell | Stages) -> None:
        if isinstance(result, Cell):
            self.cells = sorted([result, *(c for c in self.cells if c.key != result.key)], key=_table_order)
        else:
            self.stages = sorted([result, *(s for s in self.stages if s.key != result.key)], key=lambda one: one.key)

    def write(self, folder: Path) -> None:
        for name, text in (
            ("prefill.json", json.dumps(self.as_json(), indent=1) + "\n"),
            ("prefill.md", self.markdown()),
        ):
            (draft := folder / f".{name}").write_text(text, encoding="utf-8")
            draft.replace(folder / name)

    def as_json(self) -> dict[str, object]:
        return {"format": FORMAT} | asdict(self)

    def markdown(self) -> str:
        parts = []
        for (gpu, model, dtype, batch), group in groupby(self.cells, lambda cell: cell.table):
            cells = list(group)
            facts = {"torch": "torch", "Triton": "triton", "commit": "commit", "plans from": "plan_source"}
            about = "; ".join(
                f"{label} {', '.join(sorted({getattr(c, name) for c in cells}))}" for label, name in facts.items()
            )
            parts += [
                f"# Prefill of {model} on {gpu}",
                f"Batch {batch}, {dtype}; {about}." + f" The model has {RANDOM_NOTE}." * cells[0].random_weights,
                METHOD,
                "## Tokens per second",
                _grid(cells, lambda c: f"{c.tokens_per_second:,.0f}"),
            ]
            for title, describe in _DETAILS.items():
                if shown := [cell for cell in cells if describe(cell)]:
                    parts += [f"## {title}", _grid(shown, describe)]
        if self.stages:
            parts += ["## Microseconds per token, by stage", _stage_table(self.stages)]
        return "\n\n".join(parts) + "\n"


def _beside(cell: Cell, other: float | None, form: str) -> str | None:
    return form.format(other, cell.tokens_per_second / other) if other else None


def _memory(cell: Cell) -> str | None:
    sizes = (cell.peak_gpu_gib, cell.peak_reserved_gib, cell.pinned_gib)
    return " / ".join(f"{size:.1f}" for size in sizes) if cell.peak_gpu_gib else None


_DETAILS: dict[str, Callable[[Cell], str | None]] = {
    "Published, and our speed-up": lambda cell: _beside(cell, cell.published, "{:,.0f} ({:.2f}×)"),
    "Floor, and our share of its speed": lambda cell: _beside(cell, cell.floor, "{:,.0f} ({:.0%})"),
    "Seconds, warm / cold": lambda cell: f"{median(cell.seconds):.2f} / {cell.cold_seconds:.2f}",
    "GiB: peak GPU allocated / reserved / pinned": _memory,
}


def _table_order(cell: Cell) -> tuple[object, ...]:
    return (
        cell.table,
        cell.method != "dense",
        not cell.budget.startswith("96,"),
        cell.budget,
        METHODS.index(cell.method),
        cell.offload,
        cell.seqlen,
    )


def _grid(cells: Sequence[Cell], describe: Callable[[Cell], str | None]) -> str:
    lengths, rows = sorted({cell.seqlen for cell in cells}), []
    for (method, offload, budget), row in groupby(cells, lambda cell: (cell.method, cell.offload, cell.budget)):
        by_length = {cell.seqlen: describe(cell) for cell in row}
        rows.append([method + ", offload" * offload, budget, *(by_length.get(length) or "" for length in lengths)])
    return _table(["method", "budget", *map(format_length, lengths)], rows)


def _stage_table(profiles: Sequence[Stages]) -> str:
    times = [one.microseconds_per_token for one in profiles]
    names = dict.fromkeys(name for spent in sorted(times, key=len, reverse=True) for name in spent)
    rows = [[name, *(f"{spent[name]:.2f}" if name in spent else "" for spent in times)] for name in names]
    rows.append(["total", *(f"{sum(spent.values()):.2f}" for spent in times)])
    rows.append(
        ["tail shared with the next token", *(f"{p.tail_overlap:.0%}" if p.tail_overlap else "" for p in profiles)]
    )
    return _table(["", *(f"{one.method} {format_length(one.seqlen)} {one.budget}".strip() for one in profiles)], rows)


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [header, *rows]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
