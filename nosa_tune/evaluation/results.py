"""What `bench` has measured, kept in a folder as `bench.json`."""

from dataclasses import asdict, dataclass, field
from operator import attrgetter
from pathlib import Path
from typing import Any

from nosa_tune.db.documents import read_document, updating, write_document
from nosa_tune.engine.methods import METHODS, stored_method
from nosa_tune.evaluation.decode import DecodeCell
from nosa_tune.evaluation.prefill import Cell
from nosa_tune.evaluation.stages import Stages

FORMAT = 1
FILE = "bench.json"


@dataclass
class Measured:
    cells: list[Cell] = field(default_factory=list)
    stages: list[Stages] = field(default_factory=list)
    decode: list[DecodeCell] = field(default_factory=list)

    @classmethod
    def read(cls, folder: Path) -> "Measured":
        """Reads what the folder holds so far, so that cells can be run apart."""
        if not (folder / FILE).exists():
            return cls()
        measured = read_document(folder / FILE, cls, "the results", FORMAT)
        measured.cells.sort(key=_table_order)
        return measured

    @classmethod
    def add_to(cls, folder: Path, *results: Cell | Stages | DecodeCell) -> "Measured":
        """Adds results to the folder, and returns all that it then holds.

        With no results, it only tests that the folder can be written.
        """
        with updating(folder / FILE):
            measured = cls.read(folder)
            for result in results:
                measured.add(result)
            write_document(folder / FILE, measured.as_json())
        return measured

    @property
    def gpus(self) -> set[str]:
        return {result.gpu for results in vars(self).values() for result in results}

    def add(self, result: Cell | Stages | DecodeCell) -> None:
        """Adds a result, in place of any earlier one for the same thing."""
        kinds: dict[type, list[Any]] = {
            Cell: self.cells,
            Stages: self.stages,
            DecodeCell: self.decode,
        }
        held = kinds[type(result)]
        order: Any = _table_order if isinstance(result, Cell) else attrgetter("key")
        others = [other for other in held if other.key != result.key]
        held[:] = sorted([result, *others], key=order)

    def as_json(self) -> dict[str, object]:
        return {"format": FORMAT} | asdict(self)


def _table_order(cell: Cell) -> tuple[object, ...]:
    paper_first = bool(cell.budget), not cell.budget.startswith("96,"), cell.budget
    name = stored_method(cell.method).name
    rank = [*METHODS, name].index(name)
    return (
        cell.gpu,
        cell.model != "nosa-8b",
        cell.table,
        paper_first,
        rank,
        name,
        cell.offload,
        cell.seqlen,
    )
