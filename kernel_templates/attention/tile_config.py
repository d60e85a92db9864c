"""The space that core and dense attention share."""

from dataclasses import dataclass
from typing import Literal

import torch

from nosa_tune.kernel_templates.cache.layout import BLOCK_TOKENS
from nosa_tune.kernel_templates.template import Config
from nosa_tune.kernel_templates.tiles import gluon_flaw
from nosa_tune.kernel_templates.workload import Workload
from nosa_tune.utils.gpu import Gpu


@dataclass(frozen=True)
class TileConfig(Config):
    kernel: Literal["triton", "gluon"] = "triton"
    rows: Literal[64, 128, 256] = 64
    shifted: bool = True
    q_in_registers: bool = True
    warps: Literal[4, 8, 16] = 4  # those that compute
    stages: Literal[2, 3, 4, 5, 6] = 2

    def flaw(self, workload: Workload, gpu: Gpu) -> str | None:
        if not self.shifted and workload.dtype == torch.float16:
            return "unshifted weights need more range than float16 has"
        if self.rows // self.warps not in (16, 32):
            return "a warp needs 16 or 32 rows"
        if self.q_in_registers and self.rows > 16 * min(self.warps, 8) and workload.head_dim > 64:
            return "q and the accumulator do not both fit the registers"
        if self.kernel == "gluon":
            if self != GLUON.but(stages=self.stages) or self.stages < 3:
                return "the Gluon kernel has one shape"
            if not 2 <= workload.group <= 64:
                return "the group size does not fill both warpgroups"
        elif self.stages > 4:
            return "Triton's loop gains nothing from more stages"
        rows = self.stages * 2 * BLOCK_TOKENS + self.rows * (self.kernel == "gluon" or not self.q_in_registers)
        if rows * workload.head_dim * workload.dtype.itemsize > gpu.shared_memory:
            return "the tiles do not fit shared memory"
        return gluon_flaw(gpu) if self.kernel == "gluon" else None


GLUON = TileConfig(kernel="gluon", rows=128, shifted=False, warps=8, stages=5)
STARTING_POINTS: list[Config] = [TileConfig(), GLUON, GLUON.but(stages=4), GLUON.but(stages=6)]
REDO = TileConfig(rows=256, q_in_registers=False, warps=16)  # for the tiles that the Gluon kernel leaves out of range
