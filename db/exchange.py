"""Results as JSON with one record a line, in a stable order, so that a change makes a small diff."""

import json
from dataclasses import asdict
from functools import cache
from pathlib import Path

from nosa_tune.db.documents import reading, typed_records
from nosa_tune.db.records import Record, Results, TunedPlan, Winner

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
    with reading(path, "the export", FORMAT) as document:
        results = Results(typed_records(Winner, document["winners"]), typed_records(TunedPlan, document["plans"]))
        if not all(one.time_us > 0 and one.default_us > 0 for kind in (results.winners, results.plans) for one in kind):
            raise ValueError("times must be positive")
    return results


@cache
def shipped() -> Results:
    files = [read(path) for path in sorted(SHIPPED.glob("*.json"))]
    return Results(sum((file.winners for file in files), ()), sum((file.plans for file in files), ()))
