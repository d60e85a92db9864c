"""How one layer's keys and values lie in memory.

A sequence owns consecutive blocks of 64 tokens. A *page* is one block of one KV head, its keys and then its
values: the unit that attention loads and that offload moves. Page number = block * kv_heads + head.
"""

import math
from dataclasses import dataclass

import torch
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

BLOCK_TOKENS, WINDOW_TOKENS, STRIDE_TOKENS = 64, 32, 16
WINDOWS_PER_BLOCK = BLOCK_TOKENS // STRIDE_TOKENS
PARTIAL_CHANNELS = 32  # of InfiniGen's partial keys
LOG2_E = math.log2(math.e)

# The same sizes for use inside kernels.
BLOCK, WINDOW, STRIDE = tl.constexpr(BLOCK_TOKENS), tl.constexpr(WINDOW_TOKENS), tl.constexpr(STRIDE_TOKENS)
PER_BLOCK, CHANNELS = tl.constexpr(WINDOWS_PER_BLOCK), tl.constexpr(PARTIAL_CHANNELS)


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def windows_seen(length: int) -> int:
    """The complete windows among a sequence's first `length` tokens."""
    return max(length // STRIDE_TOKENS - 1, 0)


def logit_scale(head_dim: int, scale: float | None = None) -> float:
    """The factor on q·k. Every logit, bias and log-sum-exp in the kernels is in base 2, which the GPU has natively."""
    return (head_dim**-0.5 if scale is None else scale) * LOG2_E


@dataclass(frozen=True)
class LayerKV:
    """One layer's cache. Slots that no token has reached hold anything, NaN included."""

    pages: Tensor  # [blocks, kv_heads, 2, 64, head_dim]
    bias: Tensor  # [blocks, kv_heads, 64] float32: cis * log2(e)
    windows: Tensor  # [4 * blocks, kv_heads, head_dim]: the mean key of the window that starts at each 16th slot
    importance: Tensor  # [blocks, kv_heads] float32: the largest mean bias among the windows that touch the block

    @classmethod
    def empty(cls, blocks: int, kv_heads: int, head_dim: int, dtype: torch.dtype, device: torch.device) -> "LayerKV":
        return cls.around(torch.empty(blocks, kv_heads, 2, BLOCK_TOKENS, head_dim, dtype=dtype, device=device), device)

    @classmethod
    def around(cls, pages: Tensor, device: torch.device) -> "LayerKV":
        """A cache with these pages, which may be on the host, and everything else on `device`."""
        blocks, kv_heads, _, _, head_dim = pages.shape
        return cls(
            pages,
            torch.empty(blocks, kv_heads, BLOCK_TOKENS, dtype=torch.float32, device=device),
            torch.empty(blocks * WINDOWS_PER_BLOCK, kv_heads, head_dim, dtype=pages.dtype, device=device),
            torch.empty(blocks, kv_heads, dtype=torch.float32, device=device),
        )

    @property
    def heads(self) -> int:
        return self.pages.shape[1]

    @property
    def head_dim(self) -> int:
        return self.pages.shape[-1]

    def blocks(self, start: int, stop: int) -> "LayerKV":
        windows = self.windows[start * WINDOWS_PER_BLOCK : stop * WINDOWS_PER_BLOCK]
        return LayerKV(self.pages[start:stop], self.bias[start:stop], windows, self.importance[start:stop])

    def copy_(self, source: "LayerKV") -> None:
        for name, tensor in vars(self).items():
            tensor.copy_(getattr(source, name))

    def page_tiles(self) -> TensorDescriptor:
        """The pages as [64, head_dim] tiles, for `load_page`."""
        return TensorDescriptor.from_tensor(self.pages.view(-1, self.head_dim), [BLOCK_TOKENS, self.head_dim])

    def write(self, slots: Tensor, k: Tensor, v: Tensor, cis: Tensor | None) -> None:
        """Stores k, v [tokens, kv_heads, head_dim] and cis [tokens, kv_heads] at `slots`."""
        block, offset = slots // BLOCK_TOKENS, slots % BLOCK_TOKENS
        self.pages[block, :, 0, offset] = k
        self.pages[block, :, 1, offset] = v
        self.bias[block, :, offset] = 0.0 if cis is None else cis.float() * LOG2_E

    def read(self, first_block: int, length: int) -> tuple[Tensor, Tensor, Tensor]:
        """A sequence's k, v [length, kv_heads, head_dim] and bias [length, kv_heads]."""
        blocks = slice(first_block, first_block + blocks_for(length))
        k, v = self.pages[blocks].permute(2, 0, 3, 1, 4).flatten(1, 2)[:, :length]
        return k, v, self.bias[blocks].transpose(1, 2).flatten(0, 1)[:length]
