"""How a kernel, its key and its configs are written in the database."""

import json
import math
import re
import sys
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
import triton
import triton.language as tl

from nosa_tune.db.records import Json, Record

DTYPES = "(dtypes)"  # in a key. No argument can have this name, and no template's key has it.
_codes: dict[str, list[str]] = {}


def is_autotuned(record: Record) -> bool:
    return DTYPES in record.workload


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
    """A JSON value that is the same in every process."""
    if isinstance(value, tl.constexpr):
        return plain(value.value)
    if value is None or type(value) in (bool, int) or (type(value) is float and math.fabs(value) < 1e300):
        return value
    if isinstance(value, torch.Tensor):
        return f"tensor{list(value.shape)}"
    text = getattr(value, "__name__", None) or str(value)
    return re.sub(" at 0x[0-9a-f]+", "", text).encode(errors="backslashreplace").decode()
