"""Results as JSON with one record a line, in a stable order, so that a change makes a small diff."""

import json
from dataclasses import asdict
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from nosa_tune.db.records import Record, Results, TunedPlan, Winner
from nosa_tune.errors import InputError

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
    try:
        document = json.loads(path.read_bytes())
        if document["format"] > FORMAT:
            raise ValueError(f"its format {document['format']} is from a newer nosa-tune")
        results = Results(typed_records(Winner, document["winners"]), typed_records(TunedPlan, document["plans"]))
        if not all(one.time_us > 0 and one.default_us > 0 for kind in (results.winners, results.plans) for one in kind):
            raise ValueError("times must be positive")
        return results
    except KeyError as error:
        raise InputError(f"cannot read the export {path}: it lacks {error}") from error
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"cannot read the export {path}: {error}") from error


def typed_records(kind: type, entries: list[dict[str, Any]]) -> tuple[Any, ...]:
    """Dataclasses from JSON objects. Raises `TypeError` for a value that is not of its field's type."""
    for name, hint in get_type_hints(kind).items():
        options = get_args(hint) if get_origin(hint) is UnionType else (hint,)
        allowed = tuple(int | float if option is float else get_origin(option) or option for option in options)
        if wrong := [entry[name] for entry in entries if not isinstance(entry[name], allowed)]:
            raise TypeError(f"{name} cannot be {wrong[0]!r}")
    return tuple(kind(**entry) for entry in entries)


@cache
def shipped() -> Results:
    files = [read(path) for path in sorted(SHIPPED.glob("*.json"))]
    return Results(sum((file.winners for file in files), ()), sum((file.plans for file in files), ()))
