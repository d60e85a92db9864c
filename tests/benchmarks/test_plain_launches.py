"""The benchmarks of plain launches run, on a small kernel in place of a library's.

Their times are not judged.
"""

import sys

import pytest
import torch

from nosa_tune.benchmarks import plain as gains
from nosa_tune.benchmarks import recording, replays
from tests.search.autotune.conftest import plain  # noqa: F401
from tests.search.autotune.kernels import grid
from tests.search.autotune.plain_kernels import tripling
from tests.support.kernels import DEVICE

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("plain")]


def triple():
    tripling()[grid(100)](
        torch.randn(100, device=DEVICE), out := torch.zeros(100, device=DEVICE), 100, BLOCK=64
    )
    return [out]


def test_each_kernel_has_a_row_with_its_gain_and_its_error(monkeypatch, capsys):
    monkeypatch.setitem(gains.CALLS, "mine", triple)
    monkeypatch.setattr(sys, "argv", ["plain", "mine"])
    gains.main()
    names, _, cells = (
        [cell.strip() for cell in line.split("|")] for line in capsys.readouterr().out.splitlines()
    )
    row = dict(zip(names, cells, strict=True))
    assert (row["Call"], float(row["Error"])) == ("mine", 0)
    assert row["Kernel"].endswith("triple`")


def test_a_recording_has_every_config_and_can_be_replayed(monkeypatch, tmp_path):
    monkeypatch.setitem(recording.CALLS, "mine", triple)
    monkeypatch.setattr(sys, "argv", ["recording", "mine", str(tmp_path / "new")])
    recording.main()
    recorded = replays.Recording(tmp_path / "new/mine.json")
    assert recorded.points[0]["num_warps"] == 4  # as written
    assert sorted(point["num_warps"] for point in recorded.points) == [2, 4, 8, 16]
    assert recorded.shortfall(replays.replay(recorded, replays.ENTRANTS["Ours"], 0)) == 1
