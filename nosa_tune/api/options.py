"""The options that `load`, `tune` and the commands share, and their defaults.

On a GPU, the defaults are those of the published table.
"""

from collections.abc import Sequence

import numpy as np
import torch
import triton

from nosa_tune.dispatch.kernels import launches_kernels
from nosa_tune.engine.methods import PUBLISHED, parse_method
from nosa_tune.errors import InputError
from nosa_tune.kernel_templates.linear.scaled import FIRST_ARCH
from nosa_tune.kernel_templates.selection.budget import Budget
from nosa_tune.kernel_templates.workload import dtype_name
from nosa_tune.utils.arguments import as_list
from nosa_tune.utils.gpu import Gpu

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def parse_budget(budget: Budget | str | None) -> Budget | None:
    return budget if budget is None or isinstance(budget, Budget) else Budget.parse(str(budget))


def parse_dtype(name: torch.dtype | str | None, device: torch.device) -> torch.dtype:
    """Checks a dtype. The default is bfloat16 on a GPU, and float32 on the CPU."""
    if name is None:
        return torch.bfloat16 if device.type == "cuda" else torch.float32
    text = str(name).strip().lower().removeprefix("torch.")
    dtype = next(
        (dtype for short, dtype in _DTYPES.items() if text in (short, dtype_name(dtype))), None
    )
    if dtype is None:
        raise InputError(f"the dtype must be bfloat16, float16 or float32, not {name!r}")
    if device.type == "cuda" and dtype == torch.float32:
        raise InputError(
            "the GPU kernels compute in bfloat16 or float16; float32 runs on the CPU only"
        )
    if device.type == "cpu" and launches_kernels(device):
        check_interpreter(dtype)
    return dtype


def check_interpreter(dtype: torch.dtype) -> None:
    if dtype == torch.bfloat16:
        raise InputError("Triton's interpreter multiplies bfloat16 wrongly; use float32 or float16")
    if triton.__version__.startswith("3.6.") and np.lib.NumpyVersion(np.__version__) >= "2.4.0":
        raise InputError(
            f"Triton 3.6's interpreter does not work with numpy {np.__version__}; "
            "install 'numpy<2.4' or a newer Triton"
        )


def parse_quantization(name: str | None, gpu: Gpu) -> str:
    """Checks a quantization, and returns its name, which for none is empty."""
    text = str(name).strip().lower()
    if text in ("none", ""):
        return ""
    if text != "fp8":
        raise InputError(f"the quantization must be fp8 or none, not {name!r}")
    if 0 < gpu.arch < FIRST_ARCH:
        raise InputError(f"{gpu.name} is too old for FP8, which needs sm_{FIRST_ARCH} or later")
    return text


def default_model(device: torch.device) -> str:
    return "nosa-8b" if device.type == "cuda" else "tiny"


Row = tuple[str, bool]  # a method, with offload or not

BATCH = 4
LENGTHS = (32768, 65536, 98304, 131072)


def default_lengths(device: torch.device) -> list[int]:
    return list(LENGTHS) if device.type == "cuda" else [512]


def table_rows(methods: Sequence[str] | None, offload: bool | None) -> list[Row]:
    """Lists the methods, by default the published table's, each with or without offload.

    Unless `offload` says, that is as is usual for the method.
    """
    rows = []
    for method in map(parse_method, PUBLISHED if methods is None else as_list(methods)):
        offloads = method.usual_offloads if offload is None else [offload]
        rows += [(method.name, is_offloaded) for is_offloaded in offloads]
    return list(dict.fromkeys(rows))


def check_threshold(threshold: float | None, rows: Sequence[Row]) -> None:
    """Raises unless the threshold is valid, and one of the rows takes it."""
    backends = [parse_method(name).backend for name, _ in rows]
    taking = [backend for backend in backends if backend.threshold is not None]
    (taking or backends)[0].with_threshold(threshold)
