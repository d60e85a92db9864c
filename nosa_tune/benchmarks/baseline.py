"""One GPU's saved times, as a JSON file with one benchmark a line."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

from nosa_tune.db.documents import reading, write_document

FORMAT = 1


@dataclass
class Baseline:
    path: Path
    microseconds: dict[str, float]

    @classmethod
    def read(cls, folder: Path, gpu: str) -> "Baseline":
        path = folder / f"{re.sub(r'[^a-z0-9]+', '-', gpu.lower())}.json"
        if not path.exists():
            return cls(path, {})
        with reading(path, "the baseline", FORMAT) as document:
            times = document["microseconds"]
            if not all(type(time) in (int, float) and 0 < time < math.inf for time in times.values()):
                raise ValueError("its times must be positive numbers")
        return cls(path, times)

    def save(self, name: str, microseconds: float) -> None:
        self.microseconds[name] = round(microseconds, 3)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        write_document(self.path, {"format": FORMAT, "microseconds": self.microseconds}, sort_keys=True)
