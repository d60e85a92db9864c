"""What `bench` has measured, kept in a folder as `bench.json`."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from nosa_tune.db.documents import reading, typed_records, write_document
from nosa_tune.errors import InputError
from nosa_tune.reporting.bench import Cell
from nosa_tune.reporting.decode import DecodeCell
from nosa_tune.reporting.stages import Stages
from nosa_tune.runtime.options import METHODS, parse_method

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
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot use the folder {folder}: {error.strerror}") from error
        if not (folder / FILE).exists():
            return cls()
        with reading(folder / FILE, "the results", FORMAT) as document:
            return cls(
                sorted(typed_records(Cell, document["cells"]), key=_table_order),
                list(typed_records(Stages, document["stages"])),
                list(typed_records(DecodeCell, document.get("decode", []))),
            )

    def add(self, result: Cell | Stages | DecodeCell) -> None:
        """In place of any earlier result for the same thing."""
        kinds: dict[type, list[Any]] = {Cell: self.cells, Stages: self.stages, DecodeCell: self.decode}
        held = kinds[type(result)]
        order: Any = _table_order if isinstance(result, Cell) else lambda one: one.key
        held[:] = sorted([result, *(one for one in held if one.key != result.key)], key=order)

    def write(self, folder: Path) -> None:
        write_document(folder / FILE, self.as_json())

    def as_json(self) -> dict[str, object]:
        return {"format": FORMAT} | asdict(self)


def _table_order(cell: Cell) -> tuple[object, ...]:
    budgets = cell.method != "dense", not cell.budget.startswith("96,"), cell.budget
    return cell.table, budgets, METHODS.index(parse_method(cell.method)), cell.offload, cell.seqlen
