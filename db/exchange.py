"""Results as JSON with one record a line, in a stable order, so that a change makes a small diff."""

import json
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path

from nosa_tune.db.documents import read_document
from nosa_tune.db.records import Record, Results, Winner
from nosa_tune.utils.drafts import write_file

FORMAT = 1
SHIPPED = Path(__file__).parent / "shipped"


def dumps(results: Results) -> str:
    def lines(records: tuple[Record, ...], *leading: str) -> str:
        ordered = (
            dict.fromkeys(("gpu", *leading, "workload")) | json.loads(json.dumps(asdict(r), sort_keys=True))
            for r in records
        )
        return ",\n".join(sorted(f"  {json.dumps(record)}" for record in ordered))

    winners, plans = lines(results.winners, "template"), lines(results.plans, "method", "offload")
    return f'{{\n"format": {FORMAT},\n"winners": [\n{winners}\n],\n"plans": [\n{plans}\n]\n}}\n'


def read(path: Path) -> Results:
    return read_document(path, Results, "the export", FORMAT)


@cache
def shipped() -> Results:
    return ShippedFiles().results()


class ShippedFiles:
    """The package's plans, as a store whose winners can be replaced."""

    def __init__(self) -> None:
        self._files = {path: read(path) for path in sorted(SHIPPED.glob("*.json"))}

    def results(self) -> Results:
        files = self._files.values()
        return Results(sum((file.winners for file in files), ()), sum((file.plans for file in files), ()))

    def save(self, winner: Winner) -> None:
        for path, file in self._files.items():
            winners = tuple(winner if held.identity == winner.identity else held for held in file.winners)
            if winners != file.winners:
                self._files[path] = replace(file, winners=winners)
                write_file(path, dumps(self._files[path]).encode())
