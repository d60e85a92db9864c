"""Which rotation each layer gives its queries and keys.

In some families, some layers have no RoPE.
"""

import torch
from torch import Tensor

from nosa_tune.checkpoint.architecture import Architecture


class Rotations:
    """The rotations of one call's tokens, each [tokens, head_dim]: cosines, and then sines."""

    def __init__(self, shape: Architecture, rope: Tensor) -> None:
        self._without_rope = shape.layers_without_rope
        self._rope = rope
        if self._without_rope:
            self._identity = torch.zeros_like(rope)
            self._identity[:, : shape.head_dim // 2].fill_(1)

    def of(self, layer: int) -> Tensor:
        return self._identity if layer in self._without_rope else self._rope

    def for_next_layer(self, layer: int, forecast: Tensor, rows: slice = slice(None)) -> Tensor:
        """Gives a forecast [tokens, heads, head_dim] the rotation of the next layer's keys.

        Its own layer has rotated it like its own keys.
        """
        is_rotated = layer not in self._without_rope
        if is_rotated == (layer + 1 not in self._without_rope):
            return forecast
        turn = unrotated if is_rotated else rotated
        return turn(forecast, self._rope[rows]).to(forecast.dtype)


def rotated(heads: Tensor, rotation: Tensor) -> Tensor:
    """Applies RoPE to [tokens, heads, head_dim], in float32."""
    return _as_halves(_as_complex(heads) * _as_complex(rotation[:, None]))


def unrotated(heads: Tensor, rotation: Tensor) -> Tensor:
    """The inverse of `rotated`."""
    return _as_halves(_as_complex(heads) / _as_complex(rotation[:, None]))


def _as_complex(halves: Tensor) -> Tensor:
    return torch.complex(*halves.float().chunk(2, -1))


def _as_halves(pairs: Tensor) -> Tensor:
    return torch.cat([pairs.real, pairs.imag], -1)
