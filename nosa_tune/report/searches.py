"""The searches that a report is about, kept in its folder so that no later report loses one."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from nosa_tune.db import upgrades
from nosa_tune.db.documents import read_document
from nosa_tune.db.exchange import shipped
from nosa_tune.db.records import Measurement, Results, TunedPlan, Winner
from nosa_tune.db.store import Store
from nosa_tune.utils.drafts import write_file

FORMAT = 2
FILE = "search.json"


@dataclass(frozen=True)
class Searches:
    winners: tuple[Winner, ...]
    plans: tuple[TunedPlan, ...]
    measurements: tuple[Measurement, ...]

    @classmethod
    def gather(cls, folder: Path, store: Store | None, benchmarked: set[str]) -> "Searches":
        """Merges the database's over the folder's, over the package's.

        The package adds only the `benchmarked` GPUs that the others lack, or all if they have none.
        """
        layers = []
        if (folder / FILE).exists():
            layers.append(
                read_document(folder / FILE, cls, "the searches", FORMAT, upgrades.document)
            )
        if store:
            layers.append(cls(**vars(store.results()), measurements=tuple(store.measurements())))
        known = {winner.gpu for layer in layers for winner in layer.winners}
        wanted = benchmarked - known if known else {winner.gpu for winner in shipped().winners}
        winners = tuple(winner for winner in shipped().winners if winner.gpu in wanted)
        plans = tuple(plan for plan in shipped().plans if plan.gpu in wanted)
        layers.insert(0, cls(winners, plans, ()))

        def merged(kind: str) -> tuple[Any, ...]:
            return tuple(
                {
                    record.identity: record for layer in layers for record in getattr(layer, kind)
                }.values()
            )

        return cls(merged("winners"), merged("plans"), merged("measurements"))

    @property
    def results(self) -> Results:
        return Results(self.winners, self.plans)

    def write(self, folder: Path) -> None:
        """Writes the folder's file, with one record a line."""
        lists = []
        for name, records in vars(self).items():
            lines = ",\n".join(
                json.dumps(asdict(record), separators=(",", ":")) for record in records
            )
            lists.append(f'"{name}": [\n{lines}\n]')
        write_file(folder / FILE, (f'{{"format": {FORMAT},\n' + ",\n".join(lists) + "}\n").encode())
