"""What the compiler says of a config before it is measured."""

import math
import os
import re
import subprocess
import tempfile
from contextlib import suppress

import triton
from triton.backends.nvidia import driver
from triton.compiler import CompiledKernel

from nosa_tune.db.records import Status
from nosa_tune.db.values import Json
from nosa_tune.search.core.compiler.compiling import CompiledLaunch
from nosa_tune.search.core.compiler.tracing import trace
from nosa_tune.search.core.problem import Candidate, Problem
from nosa_tune.search.core.workers.worker import Failure
from nosa_tune.utils.gpu import MOST_REGISTERS, Gpu, allotted_registers

# The limits of one program.
MOST_THREADS = 1024
MOST_TENSOR_COLUMNS = 512
MATRIX_INSTRUCTIONS = {"tcgen05": "tcgen05.mma", "wgmma": "wgmma.mma_async", "mma": "mma.sync"}
LARGEST_GRID = (2**31 - 1, 65535, 65535)


def examine(problem: Problem, config: Candidate, gpu: Gpu) -> tuple[Json, Failure | None]:
    """Compiles the config. Returns its facts, and any reason why it could not be launched.

    The facts are the most that any of its kernels takes: `registers` and bytes of `spills` for a
    thread, and bytes of `shared` memory for a program. Of the kernel with the most shared memory,
    they are its `matrix` instruction, its `programs`, and its `occupancy`: the warps that fit a
    multiprocessor. `launches` is the digest of its trace.
    """
    os.nice(19)  # the worker that measures must never wait for a core
    launches, launch_digest = trace(problem, config, gpu.arch)
    usages = {kernel: _usage(kernel) for kernel in {launch.kernel for launch in launches}}
    names = {name for usage in usages.values() for name in usage}
    facts: Json = {name: max(usage[name] for usage in usages.values()) for name in sorted(names)}
    if launches:
        main = max(launches, key=lambda launch: launch.kernel.metadata.shared)
        facts |= _shape(main, usages[main.kernel].get("registers", 1), gpu)
    flaws = (_flaw(launch, usages[launch.kernel].get("registers", 0), gpu) for launch in launches)
    flaw = next(filter(None, flaws), None)
    if problem.device.type == "cuda" and not flaw and hasattr(driver, "make_launcher"):
        for kernel in usages:
            # Triton 3.6 compiles a C stub for each signature.
            driver.CudaLauncher(kernel.src, kernel.metadata)
    return facts | {"launches": launch_digest}, flaw


def _usage(kernel: CompiledKernel) -> dict[str, int]:
    usage = {"shared": kernel.metadata.shared}
    # A build of Triton may lack the tool.
    with suppress(RuntimeError), tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        output = subprocess.run(command, capture_output=True, text=True).stdout
        found = re.search(r"REG:(\d+) STACK:(\d+)", output)
        if found:
            usage |= {"registers": int(found[1]), "spills": int(found[2])}
    return usage


def _shape(launch: CompiledLaunch, registers: int, gpu: Gpu) -> Json:
    warps = launch.kernel.metadata.num_warps
    ptx = launch.kernel.asm["ptx"]
    resident = gpu.resident_programs(warps, registers, launch.kernel.metadata.shared)
    matrix = next(
        (name for name, instruction in MATRIX_INSTRUCTIONS.items() if instruction in ptx), ""
    )
    return {"matrix": matrix, "programs": math.prod(launch.grid), "occupancy": resident * warps}


def _flaw(launch: CompiledLaunch, registers: int, gpu: Gpu) -> Failure | None:
    name = launch.kernel.name
    metadata = launch.kernel.metadata
    if metadata.shared > gpu.shared_memory:
        return Failure(Status.SHARED_MEMORY, f"{name} needs {metadata.shared} bytes")
    needs = [
        ("threads", 32 * metadata.num_warps, MOST_THREADS),
        ("registers", allotted_registers(metadata.num_warps, registers), MOST_REGISTERS),
        (
            "columns of tensor memory",
            getattr(metadata, "tmem_size", None) or 0,
            MOST_TENSOR_COLUMNS,
        ),
    ]
    for size, most in zip(launch.grid, LARGEST_GRID, strict=False):
        needs.append(("programs along one axis", size, most))
    for what, need, most in needs:
        if need > most:
            return Failure(Status.CANNOT_LAUNCH, f"{name} needs {need} {what}, of {most}")
    return None
