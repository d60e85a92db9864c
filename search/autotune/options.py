"""The options that `triton.autotune` does not have. A decorator's outrank `patch_triton`'s and the environment's."""

import json
import os
from typing import Annotated, Any

import msgspec

from nosa_tune.errors import InputError
from nosa_tune.utils.arguments import checked

VARIABLE = "NOSA_TUNE_AUTOTUNE"  # a JSON object
for_all_kernels: dict[str, Any] = {}


class Options(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    reference: Any = None
    tolerance: Annotated[float, msgspec.Meta(ge=0)] | None = None
    buckets: bool | tuple[str, ...] = False
    widen: bool = False
    trials: Annotated[int, msgspec.Meta(ge=1)] = 24
    tune: bool = True
    timeout: Annotated[float, msgspec.Meta(gt=0, le=1e6)] = 30
    db: str | None = None


def given(**options: Any) -> dict[str, Any]:
    """Those that are not None, checked."""
    chosen = {name: value for name, value in options.items() if value is not None}
    chosen |= {name: os.fspath(value) for name, value in chosen.items() if isinstance(value, os.PathLike)}
    checked(Options, chosen)
    return chosen


def inherited() -> dict[str, Any]:
    try:
        return given(**json.loads(os.environ.get(VARIABLE) or "{}"))
    except (ValueError, TypeError) as error:
        raise InputError(f"{VARIABLE} must be a JSON object of autotune's options: {error}") from None


def in_force(own: dict[str, Any]) -> Options:
    return msgspec.convert(inherited() | for_all_kernels | own, Options)
