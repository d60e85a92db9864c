"""What `bench` has measured, kept in a folder as `bench.json`."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from nosa_tune.bench.decode import DecodeCell
from nosa_tune.bench.prefill import Cell
from nosa_tune.bench.stages import Stages
from nosa_tune.db.documents import read_document, updating, write_document
from nosa_tune.engine.methods import METHODS, stored_method

FORMAT = 1
FILE = "bench.json"


@dataclass
class Measured:
    cells: list[Cell] = field(default_factory=list)
    stages: list[Stages] = field(default_factory=list)
    decode: list[DecodeCell] = field(default_factory=list)

    @classmethod
    def read(cls, folder: Path) -> "Measured":
        """What the folder holds so far, so that cells can be run apart."""
        if not (folder / FILE).exists():
            return cls()
        measured = read_document(folder / FILE, cls, "the results", FORMAT)
        measured.cells.sort(key=_table_order)
        return measured

    @classmethod
    def add_to(cls, folder: Path, *results: Cell | Stages | DecodeCell) -> "Measured":
        """What the folder then holds, with whatever other runs have added.

        With no results, it tests the folder.
        """
        with updating(folder / FILE):
            measured = cls.read(folder)
            for result in results:
                measured.add(result)
            write_document(folder / FILE, measured.as_json())
        return measured

    @property
    def gpus(self) -> set[str]:
        return {one.gpu for kind in vars(self).values() for one in kind}

    def add(self, result: Cell | Stages | DecodeCell) -> None:
        """In place of any earlier result for the same thing."""
        kinds: dict[type, list[Any]] = {
            Cell: self.cells,
            Stages: self.stages,
            DecodeCell: self.decode,
        }
        held = kinds[type(result)]
        order: Any = _table_order if isinstance(result, Cell) else lambda one: one.key
        held[:] = sorted([result, *(one for one in held if one.key != result.key)], key=order)

    def as_json(self) -> dict[str, object]:
        return {"format": FORMAT} | asdict(self)


def _table_order(cell: Cell) -> tuple[object, ...]:
    budgets = bool(cell.budget), not cell.budget.startswith("96,"), cell.budget
    rank = [*METHODS, name := stored_method(cell.method).name].index(name)
    return (
        cell.gpu,
        cell.model != "nosa-8b",
        cell.table,
        budgets,
        rank,
        name,
        cell.offload,
        cell.seqlen,
    )
