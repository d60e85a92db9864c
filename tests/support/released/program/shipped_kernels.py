"""The kernels whose winners are in `tuned-0003.sql`. An edit would make those stale."""

import triton
import triton.language as tl


@triton.autotune([triton.Config({"BLOCK": block}) for block in (4, 16, 256)], key=["n"])
@triton.jit
def triple(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 3 * tl.load(x + at, at < n), at < n)


@triton.jit
def row_sum(x, out, n, TILE: tl.constexpr):
    row = tl.program_id(0)
    total = tl.zeros([TILE], tl.float32)
    for start in range(0, n, TILE):
        at = start + tl.arange(0, TILE)
        total += tl.load(x + row * n + at, mask=at < n, other=0.0)
    tl.store(out + row, tl.sum(total))


@triton.jit
def negate(x, out, N: tl.constexpr):
    at = tl.arange(0, N)
    tl.store(out + at, -tl.load(x + at))
