"""The benchmarks of plain launches run, on a small kernel in place of a library's.

Their times are not judged.
"""

import sys

import pytest
import torch

from nosa_tune.benchmarks import awkward, recording, replays
from nosa_tune.benchmarks import plain as gains
from tests.search.autotune.conftest import plain  # noqa: F401
from tests.search.autotune.kernels import grid
from tests.search.autotune.plain_kernels import tripling
from tests.support.kernels import DEVICE

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("plain")]


def triple(count=100):
    out = torch.empty(count, device=DEVICE)
    tripling()[grid(count)](torch.randn(count, device=DEVICE), out, count, BLOCK=64)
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


def test_a_winner_is_then_tried_on_awkward_calls(monkeypatch, capsys):
    monkeypatch.setitem(gains.CALLS, "mine", triple)
    monkeypatch.setitem(awkward.CALLS, "mine", lambda random: triple(random.randrange(1, 300)))
    monkeypatch.setattr(sys, "argv", ["plain", "mine"])
    gains.main()
    name, calls, _, error = capsys.readouterr().out.splitlines()[-1].strip("| ").split(" | ")
    assert (name, int(calls), float(error)) == ("mine", len(awkward.SEEDS), 0)


@pytest.mark.parametrize(("left_in_row", "error"), [(0.0, 1), (torch.nan, torch.inf)])
def test_one_dropped_row_among_thousands_shows_in_full(left_in_row, error):
    want = torch.randn(5000, 8)
    got = want.clone()
    got[17] = left_in_row
    assert awkward.worst_row_error(got, want) == error


def test_a_recording_has_every_config_and_can_be_replayed(monkeypatch, tmp_path):
    monkeypatch.setitem(recording.CALLS, "mine", triple)
    monkeypatch.setattr(sys, "argv", ["recording", "mine", str(tmp_path / "new")])
    recording.main()
    recorded = replays.Recording(tmp_path / "new/mine.json")
    assert recorded.points[0]["num_warps"] == 4  # as written
    assert sorted(point["num_warps"] for point in recorded.points) == [2, 4, 8, 16]
    assert recorded.shortfall(replays.replay(recorded, replays.ENTRANTS["Ours"], 0)) == 1
