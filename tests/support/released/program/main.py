"""The program that `nosa-tune run --plain --spaces spaces.py --trials 4` tuned into `tuned-0003.sql`."""

import torch
import triton
from shipped_kernels import negate, row_sum, triple

x = torch.rand(256, generator=torch.Generator().manual_seed(0))
out = torch.zeros(256)

triple[lambda meta: (triton.cdiv(256, meta["BLOCK"]),)](x, out, 256)
torch.testing.assert_close(out, 3 * x)

row_sum[(1,)](x, out, 256, TILE=4)
torch.testing.assert_close(out[0], x.sum())

negate[(1,)](x, out, N=256)
torch.testing.assert_close(out, -x)
