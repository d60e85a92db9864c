"""compute-sanitizer on a small case of every template.

Run as a module, this file is the program that it watches.
"""

import os
import shutil
import subprocess
import sys

import pytest
import torch

from nosa_tune.dispatch.dispatcher import Dispatcher
from nosa_tune.kernel_templates import TEMPLATES
from tests.support.kernels import DEVICE, GPU, workload


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_no_template_touches_memory_that_is_not_its_own():
    sanitizer = [
        "timeout",
        "--kill-after=5",
        "600",
        "compute-sanitizer",
        "--tool=memcheck",
        "--error-exitcode=1",
    ]
    # Triton 3.8 probes for newer drivers' features; real errors still raise.
    sanitizer.append("--report-api-errors=no")
    # After a hang, the output says how far it came.
    command = [*sanitizer, sys.executable, "-u", "-m", __name__]
    # Or an overrun would land in PyTorch's pool.
    unpooled = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    result = subprocess.run(command, env=unpooled, capture_output=True, text=True, check=False)
    assert "ERROR SUMMARY: 0 errors" in result.stdout, result.stdout[-3000:] + result.stderr[-3000:]
    assert result.returncode == 0, result.stderr[-3000:]
    assert all(f"launched {name}\n" in result.stdout for name in TEMPLATES)


if __name__ == "__main__":
    work = workload(q_heads=32, head_dim=128, hidden=256, mlp=512, queries=192, keys=451)
    for name, template in TEMPLATES.items():
        arguments = template.example(work, DEVICE)
        tuned = (
            Dispatcher.open(GPU)
            .choose(template, workload(**vars(work) | {"queries": 8192, "keys": 32768}))
            .config
        )
        for config in dict.fromkeys([*template.starting_points()[:2], tuned]):
            if config.flaw(work, GPU) is None:
                template.launch(config, *arguments)
        torch.cuda.synchronize()
        print("launched", name)
