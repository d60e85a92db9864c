"""The options that `load`, `tune` and the commands share, checked and put into one form."""

import operator
import re
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

import numpy as np
import torch
import triton

from nosa_tune.basics.gpu import Gpu
from nosa_tune.dispatch.kernels import launches_kernels
from nosa_tune.errors import InputError
from nosa_tune.kernel_templates.budget import Budget
from nosa_tune.kernel_templates.fp8.scaled import FIRST_ARCH
from nosa_tune.kernel_templates.workload import dtype_name

MAX_LENGTH = 4 * 1024 * 1024
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def plain(value: Any) -> Any:
    """A numpy or PyTorch value as Python's own number or list."""
    return value.tolist() if hasattr(value, "tolist") else value


def check_count(name: str, value: Any, least: int = 1) -> int:
    if not hasattr(value := plain(value), "__index__") or value < least:
        raise InputError(f"{name} must be an integer of at least {least}, not {value!r}")
    return operator.index(value)


def check_length(tokens: int) -> int:
    if tokens > MAX_LENGTH:
        raise InputError(f"a sequence of {tokens:,} tokens is above the limit of {MAX_LENGTH:,}")
    return tokens


def parse_size(text: str | int, least: int = 1, what: str = "a size is a whole number") -> int:
    """Reads 32768, 32K, 32k or 1M. K is 1024."""
    match = re.fullmatch(r"(\d{1,20}(?:\.\d{1,20})?)\s*([km]?)", str(text).strip().lower())
    size = Decimal(match[1]) * {"": 1, "k": 1024, "m": 1024**2}[match[2]] if match else Decimal(-1)
    if size < least or size != int(size):
        raise InputError(f"{what} such as 4096 or 32K, not {text!r}")
    return int(size)


def parse_length(text: str | int, least: int = 1) -> int:
    return check_length(parse_size(text, least, "a length is a whole number of tokens"))


def format_length(tokens: int) -> str:
    return str(tokens) if tokens % 1024 or not tokens else f"{tokens // 1024}K"


def parse_budget(budget: Budget | str | None) -> Budget | None:
    return budget if budget is None or isinstance(budget, Budget) else Budget.parse(str(budget))


def parse_dtype(name: torch.dtype | str | None, device: torch.device) -> torch.dtype:
    """bfloat16 by default on a GPU, and float32 on the CPU."""
    if name is None:
        return torch.bfloat16 if device.type == "cuda" else torch.float32
    text = str(name).strip().lower().removeprefix("torch.")
    dtype = next((dtype for short, dtype in _DTYPES.items() if text in (short, dtype_name(dtype))), None)
    if dtype is None:
        raise InputError(f"the dtype must be bfloat16, float16 or float32, not {name!r}")
    if device.type == "cuda" and dtype == torch.float32:
        raise InputError("the GPU kernels compute in bfloat16 or float16; float32 runs on the CPU only")
    if device.type == "cpu" and launches_kernels(device):
        check_interpreter(dtype)
    return dtype


def check_interpreter(dtype: torch.dtype) -> None:
    if dtype == torch.bfloat16:
        raise InputError("Triton's interpreter multiplies bfloat16 wrongly; use float32 or float16")
    if triton.__version__.startswith("3.6.") and np.lib.NumpyVersion(np.__version__) >= "2.4.0":
        raise InputError(
            f"Triton 3.6's interpreter does not work with numpy {np.__version__}; install 'numpy<2.4' or a newer Triton"
        )


def parse_quantization(name: str | None, gpu: Gpu) -> str:
    """Its name, which for none is empty."""
    if (text := str(name).strip().lower()) in ("none", ""):
        return ""
    if text != "fp8":
        raise InputError(f"the quantization must be fp8 or none, not {name!r}")
    if 0 < gpu.arch < FIRST_ARCH:
        raise InputError(f"{gpu.name} is too old for FP8, which needs sm_{FIRST_ARCH} or later")
    return text


def default_model(device: torch.device) -> str:
    return "nosa-8b" if device.type == "cuda" else "tiny"


def listed(value: Any) -> list[Any]:
    """One value or several, as a list."""
    value = plain(value)
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
