"""The saved times of one GPU and one Triton, as a JSON file with one benchmark a line."""

import re
from dataclasses import dataclass
from pathlib import Path

import triton

from nosa_tune.db.documents import read_document, updating, write_document
from nosa_tune.db.records import Positive, Text

FORMAT = 1


@dataclass
class _Times:
    microseconds: dict[Text, Positive]


@dataclass
class Baseline:
    path: Path
    microseconds: dict[str, float]

    @classmethod
    def read(cls, folder: Path, gpu: str) -> "Baseline":
        """A file that names no Triton supplies the times that this one's lacks."""
        name = re.sub(r"[^a-z0-9]+", "-", gpu.lower())
        version = ".".join(triton.__version__.split(".")[:2])
        path = folder / f"{name}-triton-{version}.json"
        return cls(path, _times_in(folder / f"{name}.json") | _times_in(path))

    def save(self, name: str, microseconds: float) -> None:
        """Saves one time, beside whatever the file holds by now."""
        with updating(self.path):
            self.microseconds = _times_in(self.path) | {name: round(microseconds, 3)}
            write_document(
                self.path, {"format": FORMAT, "microseconds": self.microseconds}, sort_keys=True
            )


def _times_in(path: Path) -> dict[str, float]:
    return read_document(path, _Times, "the baseline", FORMAT).microseconds if path.exists() else {}
