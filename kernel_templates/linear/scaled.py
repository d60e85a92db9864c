"""The FP8 number format: e4m3 values, with a scale for each row."""

from typing import NamedTuple

import torch
from torch import Tensor

E4M3 = torch.float8_e4m3fn
E4M3_MAX = 448.0
LEAST_PEAK = 1e-30  # so that a row of zeros has a scale too
FIRST_ARCH = 89


class Scaled(NamedTuple):
    """A matrix that stands for `values * scales`."""

    values: Tensor  # [rows, columns] e4m3
    scales: Tensor  # [rows, 1] float32

    @classmethod
    def of(cls, matrix: Tensor) -> "Scaled":
        """Quantises so that each row's largest magnitude becomes 448. The kernels round alike."""
        scales = matrix.abs().amax(1, keepdim=True).float().clamp(min=LEAST_PEAK) * (1 / E4M3_MAX)
        return cls((matrix * scales.reciprocal()).to(E4M3), scales)

    @classmethod
    def empty(cls, rows: int, columns: int, device: torch.device) -> "Scaled":
        values = torch.empty(rows, columns, dtype=E4M3, device=device)
        return cls(values, torch.empty(rows, 1, dtype=torch.float32, device=device))

    def float(self) -> Tensor:
        return self.values.float() * self.scales


def values_of(weight: Tensor | Scaled) -> Tensor:
    return weight.values if isinstance(weight, Scaled) else weight
