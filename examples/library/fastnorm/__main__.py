"""Launches the sizes that the library ships winners for."""

import torch

from fastnorm import normalise

device, rows = ("cuda", 16384) if torch.cuda.is_available() else ("cpu", 12)
x = torch.randn(rows, 768, device=device)
torch.testing.assert_close(normalise(x), torch.nn.functional.normalize(x))
