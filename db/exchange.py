"""Exports: JSON with one record a line, in a stable order, so that changes make small diffs."""

import json
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import TypeVar

from nosa_tune.db import upgrades
from nosa_tune.db.documents import read_document
from nosa_tune.db.records import Record, Results, TunedPlan, Winner
from nosa_tune.errors import InputError
from nosa_tune.utils.drafts import write_file

FORMAT = 2
SHIPPED = Path(__file__).parent / "shipped"
Kind = TypeVar("Kind", bound=Winner | TunedPlan)


def dumps(results: Results) -> str:
    winners = _lines(results.winners, leading=("gpu", "template", "workload"))
    plans = _lines(results.plans, leading=("gpu", "method", "offload", "workload"))
    return f'{{\n"format": {FORMAT},\n"winners": [\n{winners}\n],\n"plans": [\n{plans}\n]\n}}\n'


def _lines(records: tuple[Record, ...], leading: tuple[str, ...]) -> str:
    """Each line begins with the fields that identify its record, and is sorted by them."""
    lines = []
    for record in records:
        sorted_fields = json.loads(json.dumps(asdict(record), sort_keys=True))
        fields = dict.fromkeys(leading) | sorted_fields
        lines.append(f"  {json.dumps(fields)}")
    return ",\n".join(sorted(lines))


def read(path: Path) -> Results:
    return read_document(path, Results, "the export", FORMAT, upgrades.document)


def update(path: Path, results: Results) -> None:
    """Adds the results to an export, in place of any older ones with their keys.

    The file need not exist yet.
    """
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
    held = read(path) if path.exists() and path.stat().st_size else Results((), ())
    merged = Results(_latest(held.winners, results.winners), _latest(held.plans, results.plans))
    write_file(path, dumps(merged).encode())


def _latest(held: tuple[Kind, ...], incoming: tuple[Kind, ...]) -> tuple[Kind, ...]:
    by_age = sorted([*held, *incoming], key=lambda record: record.created)
    return tuple({record.identity: record for record in by_age}.values())


def without_local_paths(winner: Winner) -> Winner:
    """Drops the sources that only this machine has, for a winner that is to be shipped."""
    sources = {
        file: digest for file, digest in winner.sources.items() if not Path(file).is_absolute()
    }
    return replace(winner, sources=sources)


@cache
def shipped() -> Results:
    return ShippedFiles().results()


class ShippedFiles:
    """The package's plans, as a store whose winners can be replaced."""

    def __init__(self) -> None:
        self._files = {path: read(path) for path in sorted(SHIPPED.glob("*.json"))}

    def results(self) -> Results:
        files = self._files.values()
        winners = tuple(winner for file in files for winner in file.winners)
        plans = tuple(plan for file in files for plan in file.plans)
        return Results(winners, plans)

    def save(self, winner: Winner) -> None:
        for path, file in self._files.items():
            winners = tuple(
                winner if held.identity == winner.identity else held for held in file.winners
            )
            if winners != file.winners:
                self._files[path] = replace(file, winners=winners)
                write_file(path, dumps(self._files[path]).encode())
