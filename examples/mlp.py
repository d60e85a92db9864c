"""A small program with two Triton kernels and no autotuner. It knows nothing of nosa-tune.

    nosa-tune run --find mlp.py

Without a GPU, set TRITON_INTERPRET=1.
"""

import torch
import triton
import triton.language as tl

TILE = 32


@triton.jit
def product_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    m: int,
    n: int,
    k: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Computes one tile of out [m, n] = x [m, k] @ weight [k, n]. All three are contiguous."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, k, DEPTH):
        inner = start + tl.arange(0, DEPTH)
        x_mask = (rows < m) & (inner[None, :] < k)
        weight_mask = (inner[:, None] < k) & (columns < n)
        x_tile = tl.load(x + rows * k + inner[None, :], x_mask, 0.0)
        weight_tile = tl.load(weight + inner[:, None] * n + columns, weight_mask, 0.0)
        total = tl.dot(x_tile, weight_tile, total)
    tl.store(out + rows * n + columns, total, (rows < m) & (columns < n))


@triton.jit
def relu_kernel(x: tl.tensor, out: tl.tensor, count: int, BLOCK: tl.constexpr) -> None:
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < count
    tl.store(out + offsets, tl.maximum(tl.load(x + offsets, mask), 0.0), mask)


def product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    m, k = x.shape
    n = weight.shape[1]
    out = x.new_empty(m, n)
    grid = triton.cdiv(m, TILE), triton.cdiv(n, TILE)
    product_kernel[grid](x, weight, out, m, n, k, ROWS=TILE, COLUMNS=TILE, DEPTH=TILE)
    return out


def relu(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    relu_kernel[(triton.cdiv(x.numel(), 1024),)](x, out, x.numel(), BLOCK=1024)
    return out


if __name__ == "__main__":
    on_gpu = torch.cuda.is_available()
    size = 4096 if on_gpu else 100
    torch.manual_seed(0)
    x, weight = torch.randn(2, size, size, dtype=torch.float16, device="cuda" if on_gpu else "cpu")
    got = product(relu(product(x, weight)), weight).float()
    expected = (x.float() @ weight.float()).relu() @ weight.float()
    print(f"relative error: {(got - expected).norm() / expected.norm():.1e}")
