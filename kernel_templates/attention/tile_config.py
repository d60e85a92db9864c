"""The space that core and dense attention share."""

from dataclasses import dataclass
from typing import Literal

import torch

from nosa_tune.kernel_templates.layout import BLOCK_TOKENS
from nosa_tune.kernel_templates.template import Config
from nosa_tune.kernel_templates.tiles import Tile
from nosa_tune.kernel_templates.workload import Gpu, Workload


@dataclass(frozen=True)
class TileConfig(Config):
    kernel: Literal["triton", "gluon"] = "triton"
    rows: Literal[64, 128, 256] = 64
    shifted: bool = True
    q_in_registers: bool = True
    warps: Literal[4, 8, 16] = 4  # those that compute
    stages: Literal[2, 3, 4] = 2

    def flaw(self, workload: Workload, gpu: Gpu) -> str | None:
        if not self.shifted and workload.dtype == torch.float16:
            return "unshifted weights need more range than float16 has"
        if self.rows // self.warps not in (16, 32):
            return "a warp needs 16 or 32 rows"
        if self.q_in_registers and self.rows > 16 * min(self.warps, 8) and workload.head_dim > 64:
            return "q and the accumulator do not both fit the registers"
        if self.kernel == "gluon":
            tile = Tile.of(self.rows, workload.group)
            if gpu.arch != 90 or self.shifted or self.warps != 8:
                return "the Gluon kernel is two warpgroups of unshifted softmax on Hopper"
            if tile.rows != self.rows or tile.tokens < 2:
                return "the group size does not fill both warpgroups"
        rows = self.stages * 2 * BLOCK_TOKENS + self.rows * (2 if self.kernel == "gluon" else not self.q_in_registers)
        if rows * workload.head_dim * workload.dtype.itemsize > gpu.shared_memory:
            return "the tiles do not fit shared memory"
        return None


STARTING_POINTS: list[Config] = [
    TileConfig(),
    TileConfig(rows=128, warps=8, stages=3),
    TileConfig(kernel="gluon", rows=256, shifted=False, q_in_registers=False, warps=8, stages=3),
    TileConfig(kernel="gluon", rows=128, shifted=False, warps=8, stages=4),
]
REDO = TileConfig(rows=128, q_in_registers=False, warps=8)  # for the tiles that the Gluon kernel leaves out of range
