"""A plain Triton matmul.

Its only change is the decorator: `nosa_tune.autotune` for `triton.autotune`.

Without a GPU, run it with TRITON_INTERPRET=1.
"""

import torch
import triton
import triton.language as tl

import nosa_tune

CONFIGS = [
    triton.Config({"ROWS": rows, "COLUMNS": columns, "DEPTH": 64}, num_warps=warps, num_stages=3)
    for rows, columns, warps in [
        (64, 64, 4),
        (128, 64, 4),
        (128, 128, 4),
        (128, 128, 8),
        (128, 256, 8),
    ]
]


@nosa_tune.autotune(configs=CONFIGS, key=["m", "n", "k"])
@triton.jit
def matmul_kernel(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    m: int,
    n: int,
    k: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """One tile of c [m, n] = a [m, k] @ b [k, n]. All three are contiguous."""
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, k, DEPTH):
        inner = (start + tl.arange(0, DEPTH)).to(tl.int64)
        left = tl.load(a + rows * k + inner[None, :], (rows < m) & (inner[None, :] < k), 0.0)
        right = tl.load(b + inner[:, None] * n + columns, (inner[:, None] < k) & (columns < n), 0.0)
        total = tl.dot(left, right, total)
    tl.store(c + rows * n + columns, total, (rows < m) & (columns < n))


def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    (m, k) = a.shape
    n = b.shape[1]
    c = a.new_empty(m, n)
    matmul_kernel[lambda meta: (triton.cdiv(m, meta["ROWS"]), triton.cdiv(n, meta["COLUMNS"]))](
        a, b, c, m, n, k
    )
    return c


if __name__ == "__main__":
    device, size = ("cuda", 4096) if torch.cuda.is_available() else ("cpu", 150)
    a, b = torch.randn(2, size, size, dtype=torch.float16, device=device)
    c = matmul(a, b).float()
    expected = a.float() @ b.float()
    print(
        f"{matmul_kernel.best_config}\nrelative error: "
        f"{(c - expected).norm() / expected.norm():.1e}"
    )
