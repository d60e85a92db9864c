"""Compiling a launch for a GPU without touching one.

It fills Triton's disk cache for the process that measures.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.compiler import CompiledKernel
from triton.runtime import Autotuner, JITFunction, driver

from nosa_tune.utils.launches import intercepting


class _AbsentGpu:
    """As much of a Triton driver as compiling needs."""

    def __init__(self, arch: int) -> None:
        self.arch = arch

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self) -> str:
        return f"absent sm_{self.arch}"  # Triton keeps each device's kernels apart by this value

    def get_current_stream(self, device: str) -> None:
        return None


class CompiledLaunch(NamedTuple):
    kernel: CompiledKernel
    grid: tuple[int, ...]
    arguments: list[Any]  # those that are not compiled in, in the kernel's order


@contextmanager
def compile_only(
    arch: int, on_launch: Callable[[CompiledLaunch], None] = lambda launch: None
) -> Iterator[list[CompiledKernel]]:
    """Makes launches compile as they would on `arch`, and run nothing. It yields their kernels."""
    kernels: list[CompiledKernel] = []

    def compile_instead(
        compile_kernel: Any, kernel: JITFunction, *arguments: Any, grid: Any, **options: Any
    ) -> None:
        kernels.append(compile_kernel())
        named = {parameter.name: parameter.default for parameter in kernel.params}
        named |= zip(kernel.arg_names, arguments, strict=False)
        named |= options
        passed = [
            named[parameter.name] for parameter in kernel.params if not parameter.is_constexpr
        ]
        on_launch(
            CompiledLaunch(kernels[-1], tuple(grid(named) if callable(grid) else grid), passed)
        )

    def compile_every_config(autotuner: Autotuner, *arguments: Any, **options: Any) -> None:
        """Triton's own autotuner could time nothing here."""
        for config in autotuner.configs:
            autotuner.fn.run(*arguments, **options, **config.all_kwargs())

    with (
        intercepting(compile_instead),
        mock.patch.object(Autotuner, "run", compile_every_config),
        mock.patch.object(driver, "_active", _AbsentGpu(arch)),
    ):
        yield kernels


def triton_ir_of(launch: Callable[[], object], arch: int) -> str:
    """Returns the IR of the kernel that this launches, before any layout is chosen.

    The slow stages are left out.
    """

    class Lowered(Exception):
        pass

    def stop(module: Any, *arguments: Any) -> None:
        raise Lowered(str(module))

    try:
        with (
            mock.patch.object(CUDABackend, "make_ttgir", staticmethod(stop)),
            compile_only(arch) as kernels,
        ):
            launch()
    except Lowered as lowered:
        return str(lowered)
    return kernels[0].asm["ttir"]  # it was in Triton's cache
