"""Measures the host's time for a tuned launch, beside Triton's own.

    python -m nosa_tune.benchmarks.launch_cost

Without a GPU the launch itself is left out, so the times are those of what comes before it.
"""

import platform
import timeit
from collections.abc import Callable
from functools import partial
from statistics import median

import torch
import triton
import triton.language as tl

from nosa_tune.search.autotune import options, patch
from nosa_tune.search.autotune.autotuned.state import key_of
from nosa_tune.search.autotune.decorator import autotune

ROUNDS = 41
LAUNCHES = 500


@triton.jit
def add(x: tl.tensor, y: tl.tensor, out: tl.tensor, n: int, BLOCK: tl.constexpr) -> None:
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < n
    tl.store(out + offsets, tl.load(x + offsets, mask) + tl.load(y + offsets, mask), mask)


def main() -> None:
    on_gpu = torch.cuda.is_available()
    configs = [triton.Config({"BLOCK": block}) for block in (128, 256)]
    arguments = (*torch.ones(3, 128, device="cuda" if on_gpu else "cpu"), 128)
    if not on_gpu:
        add.run = lambda *arguments, **keywords: None
    launches: dict[str, Callable[[], object]] = {}
    for name, decorator in (("triton.autotune", triton.autotune), ("nosa_tune.autotune", autotune)):
        kernel = decorator(configs, ["n"])(add)
        kernel.cache[key_of(kernel, arguments, {})] = configs[0]  # the same config for both
        launches[name] = partial(kernel[(1,)], *arguments)
    options.for_all_kernels = {"plain": True, "tune": False}
    launches["a plain launch"] = lambda: add[(1,)](*arguments, BLOCK=128)
    launches["the same, tuned"] = lambda: patch.with_grid(add, (1,))(*arguments, BLOCK=128)
    launches["the same, tuned"]()
    _, launcher = patch.launchers[id(add)]
    [treatment] = launcher.treatments.values()
    treatment.changes = {"num_warps": 2}
    rounds = [
        {name: timeit.timeit(launch, number=LAUNCHES) for name, launch in launches.items()}
        for _ in range(ROUNDS)
    ]
    print(
        torch.cuda.get_device_name()
        if on_gpu
        else f"{platform.machine()} CPU, without the launch itself"
    )
    for name in launches:
        print(f"{name:<19} {1e6 * median(times[name] for times in rounds) / LAUNCHES:.2f} µs")


if __name__ == "__main__":
    main()
