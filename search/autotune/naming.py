"""How a kernel, its key and its configs are written in the database."""

import math
import re
import sys
from collections.abc import Iterable
from enum import Enum
from numbers import Number
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
import triton
import triton.language as tl

from nosa_tune.db.values import Json, Scalar
from nosa_tune.utils.fingerprint import STATE, digest, fingerprint

_codes: dict[str, list[str]] = {}  # the fingerprints that have been seen under each name


def full_name(function: FunctionType) -> str:
    module = function.__module__ or "generated"  # one that `exec` made may have none
    if module in ("__main__", "__mp_main__"):
        module = Path(getattr(sys.modules[module], "__file__", "main")).stem
    return stored_form(f"{module}.{function.__qualname__.replace('.<locals>', '')}")


def numbered_name(function: FunctionType, code: str) -> str:
    """Numbers kernels that share a name but not their code, as those from one factory do."""
    name = full_name(function)
    codes = _codes.setdefault(name, [])
    if code not in codes:
        codes.append(code)
    return name if code == codes[0] else f"{name}#{codes.index(code) + 1}"


def values_of(config: triton.Config) -> Json:
    """Spells a config as it is stored."""
    hook = {"pre_hook": config.pre_hook} if config.pre_hook else {}
    return {
        name: stored_form(value) for name, value in sorted((config.all_kwargs() | hook).items())
    }


def dtypes_of(arguments: Iterable[Any]) -> str:
    dtypes = (str(value.dtype) for value in arguments if hasattr(value, "dtype"))
    return ",".join(dtypes).replace("torch.", "")


def stored_form(value: Any) -> Scalar:
    """Makes a JSON value that is the same in every process, without any tensor's contents."""
    if isinstance(value, tl.constexpr):
        return stored_form(value.value)
    if (
        value is None
        or type(value) in (bool, int)
        or (type(value) is float and math.fabs(value) < 1e300)
    ):
        return value
    if isinstance(value, torch.Tensor):
        return f"tensor{list(value.shape)}"
    if isinstance(value, tuple | list):
        return f"({', '.join(str(stored_form(item)) for item in value)})"
    if hasattr(value, "base") and isinstance(value.base, torch.Tensor):
        return f"{type(value).__name__} of {stored_form(value.base)}"
    if callable(value) and not isinstance(value, type | tl.dtype):
        name = getattr(value, "__name__", type(value).__name__)
        return f"{name}@{fingerprint(value, ignoring=STATE)[:8]}"
    text = re.sub(" at 0x[0-9a-f]+", "", str(value)).encode(errors="backslashreplace").decode()
    is_a_name = isinstance(value, str | Number | Enum | type | torch.dtype | tl.dtype)
    return text if is_a_name else f"{type(value).__name__}@{digest([text])[:8]}"
