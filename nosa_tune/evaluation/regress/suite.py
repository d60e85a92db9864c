"""Running the suite: what it needs reaches the tests as a pytest plugin."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from nosa_tune.api.model import Model
from nosa_tune.evaluation.regress.baseline import Baseline
from nosa_tune.evaluation.regress.cases import Case


@dataclass(eq=False)
class Suite:
    device: torch.device
    cases: list[Case]
    baseline: Baseline
    save: bool
    slowdown: float  # the share of the baseline's time at which a benchmark fails
    model: Model | None = None  # whose dispatcher's lookup is timed too

    def run(self, pytest_arguments: Sequence[str]) -> int:
        """Runs the suite, and returns pytest's exit code.

        The user's pytest settings have no say.
        """
        folder = Path(__file__).parent
        isolated = [
            "-c",
            os.devnull,
            f"--rootdir={folder}",
            "--noconftest",
            "-p",
            "no:cacheprovider",
        ]
        quiet = ["-q", "--assert=plain", "--disable-warnings", "--tb=short", "-rs"]
        table = ["--benchmark-columns=median,iqr,rounds", "--benchmark-time-unit=us"]
        return pytest.main(
            [str(folder / "test_speed.py"), *isolated, *quiet, *table, *pytest_arguments],
            plugins=[self],
        )

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "case" in metafunc.fixturenames:
            metafunc.parametrize("case", self.cases, ids=[case.name for case in self.cases])

    @pytest.fixture
    def suite(self) -> "Suite":
        return self
