"""A digest of what a config really compiles and launches, made without a GPU.

No name is part of it, so it shows that two configs are twins, and that a winner still holds after
an edit that changed its code's fingerprint.
"""

import re
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from triton.compiler import CompiledKernel

from nosa_tune.search.core.checking import tensors_in
from nosa_tune.search.core.compiler.compiling import CompiledLaunch, compile_only
from nosa_tune.search.core.problem import Candidate, Problem
from nosa_tune.utils.fingerprint import digest

_DEBUG_INFO = re.compile(
    r"//.*|^\s*\.(loc|file)\s.*|^\$L__(tmp|func_\w+?)\d+:|^\s*\.section\s+\.debug[^}]*}", re.M
)
_OPTIONS = ("num_warps", "num_ctas", "shared", "maxnreg", "launch_pdl", "launch_cooperative_grid")


def trace(problem: Problem, config: Candidate, arch: int) -> tuple[list[CompiledLaunch], str]:
    """Returns the config's launches, and their digest.

    It covers each kernel's PTX, grid and arguments, PyTorch's operations, and every table sent from
    the host.
    """
    with _Trace() as traced:
        function, arguments = problem.rehearsal(config)
        traced.begin(arguments)
        with compile_only(arch, traced.launched):
            traced.events.append(traced.describe(function(*arguments)))
    return traced.launches, digest(traced.events)


def _machine_code(kernel: CompiledKernel) -> str:
    """Returns the PTX without its debug information, the kernel's name and its layout."""
    ptx = _DEBUG_INFO.sub("", kernel.asm["ptx"])
    ptx = re.sub(rf"\b{kernel.name}(?=\(|_param)", "", ptx)
    return " ".join(ptx.split())


class _Trace(TorchDispatchMode):
    """Names memory by where it comes from, so that the trace shows which tensor goes where."""

    def __init__(self) -> None:
        super().__init__()
        self.events: list[str] = []
        self.launches: list[CompiledLaunch] = []
        self._names: dict[Any, str] = {}
        self._started = False
        self._made = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Skipping it would make each compiler spend seconds importing it."""
        return False

    def begin(self, arguments: Any) -> None:
        for index, (_, tensor) in enumerate(tensors_in({"": arguments})):
            self._names.setdefault(tensor.untyped_storage(), f"argument {index}")
        self._started = True

    def launched(self, launch: CompiledLaunch) -> None:
        self.launches.append(launch)
        options = [getattr(launch.kernel.metadata, name, None) for name in _OPTIONS]
        self.events += [
            _machine_code(launch.kernel),
            self.describe([options, launch.grid, launch.arguments]),
        ]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        source = args[0] if args else None
        if (
            isinstance(source, Tensor)
            and isinstance(result, Tensor)
            and not source.is_meta
            and result.is_meta
        ):
            self._names[result.untyped_storage()] = f"table {digest([str(source.tolist())])}"
        elif self._started and not func.is_view and "empty" not in func.name():
            call = self.describe([args, sorted((kwargs or {}).items()), result])
            self.events.append(f"{func.name()} {call}")
        return result

    def describe(self, value: Any) -> str:
        if isinstance(value, Tensor):
            storage = value.untyped_storage()
            if storage not in self._names:
                self._names[storage] = f"new {self._made}"
                self._made += 1
            return (
                f"{self._names[storage]} {value.dtype} {value.storage_offset()} {[*value.shape]} "
                f"{value.stride()}"
            )
        if hasattr(value, "block_shape"):  # a tensor descriptor
            return self.describe([value.base, value.shape, value.strides, value.block_shape])
        if isinstance(value, tuple | list):
            return f"[{', '.join(self.describe(item) for item in value if item is not None)}]"
        return str(value)
