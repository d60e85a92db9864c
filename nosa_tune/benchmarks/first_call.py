"""Times a library's first call under each autotuner, from empty caches.

    python -m nosa_tune.benchmarks.first_call gla

It needs a GPU, and `fla-core` or `liger-kernel`. It starts itself again for each row of its table.
"""

import argparse
import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import torch
import triton
from torch.nn.functional import logsigmoid, normalize

from nosa_tune.search.core.timing import Run, keep_busy, time_interleaved

SHAPE = 2, 4096, 16, 128  # batch, tokens, heads, head dim
CHECKED_TOKENS = 256  # the naive versions step through every token
# The cache that each row uses, and what comes before `-m` in its command.
ROWS = {
    "triton": ("triton", []),
    "nosa-tune": ("ours", ["-m", "nosa_tune", "run"]),
    "again": ("ours", ["-m", "nosa_tune", "run"]),
}
Inputs = dict[str, torch.Tensor]


# The library's function and a plain one, with inputs to time and to check.
class Case(NamedTuple):
    function: Any  # the library's
    reference: Any  # the same in PyTorch
    timed_inputs: Inputs
    checked_inputs: Inputs


def inputs_for(operation: str, tokens: int) -> dict[str, torch.Tensor]:
    torch.manual_seed(0)
    q, k, v, gate = torch.randn(4, SHAPE[0], tokens, *SHAPE[2:], device="cuda")
    if operation == "gla":
        inputs = {"q": q, "k": k, "v": v, "g": logsigmoid(gate) / 16}
    else:
        inputs = {"q": normalize(q, dim=-1), "k": normalize(k, dim=-1), "v": v}
        inputs |= {"g": logsigmoid(gate[..., 0]) / 16, "beta": gate[..., 1].sigmoid()}
    return {name: value.bfloat16().requires_grad_() for name, value in inputs.items()}


def gradients(function: Any, inputs: dict[str, torch.Tensor]) -> tuple[torch.Tensor, ...]:
    out = function(**inputs)[0]
    return torch.autograd.grad(out, list(inputs.values()), inputs["v"].detach().to(out.dtype))


def gpu_milliseconds(run: Run) -> float:
    """Times the GPU alone. The host's time passes under matrix products that are queued first."""
    device = torch.device("cuda")
    return median(time_interleaved([run], 100, device, partial(keep_busy, device, 3))[0]) / 1e3


def fla(operation: str) -> Case:
    chunked = getattr(importlib.import_module(f"fla.ops.{operation}"), f"chunk_{operation}")
    naive = getattr(
        importlib.import_module(f"fla.ops.{operation}.naive"), f"naive_recurrent_{operation}"
    )
    reference = (lambda g, **rest: naive(gk=g, **rest)) if operation == "gla" else naive
    return Case(
        chunked,
        reference,
        timed_inputs=inputs_for(operation, SHAPE[1]),
        checked_inputs=inputs_for(operation, CHECKED_TOKENS),
    )


def dyt() -> Case:
    fused = importlib.import_module("liger_kernel.ops.dyt").LigerDyTFunction.apply
    shapes = {"v": (16384, 4096), "alpha": (1,), "gamma": (4096,), "beta": (4096,)}
    inputs = {
        name: torch.randn(shape, device="cuda").bfloat16().requires_grad_()
        for name, shape in shapes.items()
    }

    def reference(
        v: torch.Tensor, alpha: torch.Tensor, gamma: torch.Tensor, beta: torch.Tensor
    ) -> list[torch.Tensor]:
        return [gamma.float() * torch.tanh(alpha.float() * v.float()) + beta.float()]

    return Case(lambda **named: [fused(*named.values())], reference, inputs, inputs)


def measure(operation: str) -> dict[str, float]:
    function, reference, inputs, checked = dyt() if operation == "dyt" else fla(operation)
    call = partial(gradients, function, inputs)
    started = time.perf_counter()
    call()
    torch.cuda.synchronize()
    first_seconds = time.perf_counter() - started
    later_ms = triton.testing.do_bench(call, warmup=200, rep=500, return_mode="median")
    figures = {
        "first call, s": round(first_seconds, 1),
        "later calls, ms": round(later_ms, 3),
        "of the GPU alone, ms": round(gpu_milliseconds(call), 4),
    }
    pairs = zip(gradients(function, checked), gradients(reference, checked), strict=True)
    error = max(
        ((got.float() - want.float()).norm() / want.float().norm()).item() for got, want in pairs
    )
    return figures | {"gradients' error": round(error, 5)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operation", choices=["gla", "gated_delta_rule", "dyt"])
    parser.add_argument(
        "--rows", nargs="*", choices=ROWS, default=list(ROWS), help="With none, measure right here."
    )
    arguments = parser.parse_args()
    if not arguments.rows:
        print(json.dumps(measure(arguments.operation)))
        return
    with tempfile.TemporaryDirectory() as folder:
        for row in arguments.rows:
            cache, runner = ROWS[row]
            command = [sys.executable, *runner, "-m", __spec__.name, arguments.operation, "--rows"]
            caches = {"TRITON_CACHE_DIR": f"{folder}/{cache}", "NOSA_TUNE_DB": f"{folder}/tuned.db"}
            result = subprocess.run(
                command, env=os.environ | caches, stdout=subprocess.PIPE, text=True, check=True
            )
            print(f"{row:<10} {result.stdout.strip()}", flush=True)


if __name__ == "__main__":
    main()
