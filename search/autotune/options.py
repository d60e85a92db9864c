"""The options that `triton.autotune` does not have.

A decorator's outrank `patch_triton`'s and the environment's.
"""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec

from nosa_tune.errors import InputError
from nosa_tune.utils.arguments import checked_options

VARIABLE = "NOSA_TUNE_AUTOTUNE"  # a JSON object
for_all_kernels: dict[str, Any] = {}
Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


class Options(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    reference: Any = None
    tolerance: Annotated[float, msgspec.Meta(ge=0)] | None = None
    buckets: bool | tuple[str, ...] = False
    widen: bool = False
    space: Any = None
    spaces: str | None = None  # a file
    plain: bool = False
    find: bool = False
    only: tuple[str, ...] = ()  # texts, one of which a kernel's name must hold
    skip: tuple[str, ...] = ()  # and those that it must not
    profile: bool = False
    job: str | None = None  # the folder in which `run` collects its table
    trials: Annotated[int, msgspec.Meta(ge=1)] | None = None
    tune: bool = True
    timeout: Annotated[float, msgspec.Meta(gt=0, le=1e6)] = 30
    db: str | None = None
    winners: tuple[str, ...] = ()
    check: str | None = None  # the folder in which `run --check` collects its findings

    @property
    def takes_plain_launches(self) -> bool:
        return self.plain or self.find

    @property
    def keeps_its_table(self) -> bool:
        return self.profile or (self.tune and not self.check)

    def for_kernel(self, name: str) -> "Options":
        """A kernel that is left out, or is only being timed, runs as it would in production."""
        is_named = not self.only or any(text in name for text in self.only)
        if is_named and not self.profile and not any(text in name for text in self.skip):
            return self
        return msgspec.structs.replace(self, tune=False)


def given(**options: Any) -> dict[str, Any]:
    """Checks the options, and returns those that are not None."""
    chosen = {name: value for name, value in options.items() if value is not None}
    chosen |= {
        name: os.fspath(value) for name, value in chosen.items() if isinstance(value, os.PathLike)
    }
    checked_options(Options, chosen)
    return chosen


def paths(named: Paths | None, folder: Path) -> list[str] | None:
    """Resolves one path or several, each from the folder unless it is absolute."""
    if named is None:
        return None
    try:
        several = [named] if isinstance(named, str | os.PathLike) else named
        return [str((folder / Path(path).expanduser()).absolute()) for path in several]
    except TypeError:
        raise InputError(f"expected a path or a list of paths, not {named!r}") from None


def inherited() -> dict[str, Any]:
    try:
        return given(**json.loads(os.environ.get(VARIABLE) or "{}"))
    except (ValueError, TypeError) as error:
        raise InputError(
            f"{VARIABLE} must be a JSON object of autotune's options: {error}"
        ) from None


def in_force(own: dict[str, Any]) -> Options:
    return msgspec.convert(inherited() | for_all_kernels | own, Options)
