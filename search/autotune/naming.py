"""How a kernel, its key and its configs are written in the database."""

import json
import math
import re
import sys
from enum import Enum
from numbers import Number
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
import triton
import triton.language as tl

from nosa_tune.db.records import Json, Record
from nosa_tune.utils.fingerprint import STATE, digest, fingerprint

DTYPES = "(dtypes)"  # in a key. No argument can have this name, and no template's key has it.
BLANK = "(blank)"  # in evidence, and in a winner's basis: the tensors that had no data for the check
MEASURED_AS = "(measured as)"  # in a winner's basis: the fingerprint of its search's measurements
BUDGET = "(budget)"  # in a winner's basis: the configs that its search was allowed
_codes: dict[str, list[str]] = {}


def is_autotuned(record: Record) -> bool:
    return DTYPES in record.workload


def blank_in(notes: Json) -> frozenset[str]:
    return frozenset(filter(None, str(notes.get(BLANK, "")).split(",")))


def kernel_name(function: FunctionType, code: str) -> str:
    """Kernels that share a name but not their code, as those from one factory do, are numbered as they come."""
    module = function.__module__
    if module in ("__main__", "__mp_main__"):
        module = Path(getattr(sys.modules[module], "__file__", "main")).stem
    name = plain(f"{module}.{function.__qualname__.replace('.<locals>', '')}")
    if code not in (codes := _codes.setdefault(name, [])):
        codes.append(code)
    return name + f"#{codes.index(code) + 1}" * (codes[0] != code)


def label_of(config: triton.Config) -> str:
    hook = {"pre_hook": config.pre_hook} if config.pre_hook else {}
    return as_label({name: plain(value) for name, value in (config.all_kwargs() | hook).items()})


def as_label(values: Json) -> str:
    """The tuner knows a config by this text."""
    return json.dumps(values, sort_keys=True)


def plain(value: Any) -> Any:
    """A JSON value that is the same in every process, and holds nothing of any tensor's contents."""
    if isinstance(value, tl.constexpr):
        return plain(value.value)
    if value is None or type(value) in (bool, int) or (type(value) is float and math.fabs(value) < 1e300):
        return value
    if isinstance(value, torch.Tensor):
        return f"tensor{list(value.shape)}"
    if isinstance(value, tuple | list):
        return f"({', '.join(str(plain(item)) for item in value)})"
    if hasattr(value, "base") and isinstance(value.base, torch.Tensor):
        return f"{type(value).__name__} of {plain(value.base)}"
    if callable(value) and not isinstance(value, type | tl.dtype):
        return f"{getattr(value, '__name__', type(value).__name__)}@{fingerprint(value, ignoring=STATE)[:8]}"
    text = re.sub(" at 0x[0-9a-f]+", "", str(value)).encode(errors="backslashreplace").decode()
    is_a_name = isinstance(value, str | Number | Enum | type | torch.dtype | tl.dtype)
    return text if is_a_name else f"{type(value).__name__}@{digest([text])[:8]}"
