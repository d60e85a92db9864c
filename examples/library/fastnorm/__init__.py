"""A library that ships its winners, so that its users tune nothing. From the folder above:

    python -m fastnorm                                                   # tune, on each GPU model
    mkdir -p fastnorm/tuned
    nosa-tune export --kernel fastnorm --out fastnorm/tuned/my-gpu.json  # keep the winners
    nosa-tune run --check -m fastnorm                                    # the gate for CI
    pip wheel --no-deps .                                                # ship them

Without a GPU, set TRITON_INTERPRET=1.
"""

import torch
import triton
import triton.language as tl

import nosa_tune

SPACE = nosa_tune.Space(
    {
        "ROWS": [1, 2, 4, 8],
        "num_warps": [4, 8],
        "COLUMNS": lambda width: triton.next_power_of_2(width),
    },
    constraint=lambda ROWS, COLUMNS, num_warps: ROWS == 1 or ROWS * COLUMNS // num_warps <= 2048,
)


@nosa_tune.autotune(space=SPACE, key=["width"], winners="tuned")
@triton.jit
def _normalise(
    x: tl.tensor, out: tl.tensor, rows: int, width: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """One program: ROWS whole rows."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < width)
    values = tl.load(x + row * width + column, inside, 0.0).to(tl.float32)
    tl.store(
        out + row * width + column,
        values * tl.rsqrt(tl.sum(values * values, 1)[:, None] + 1e-12),
        inside,
    )


def normalise(x: torch.Tensor) -> torch.Tensor:
    """Each row of a contiguous matrix, scaled to a length of 1."""
    out = torch.empty_like(x)
    _normalise[lambda meta: (triton.cdiv(len(x), meta["ROWS"]),)](x, out, *x.shape)
    return out
