"""A plain launch as a call of an autotuner whose one config is the launch as written."""

from functools import cached_property
from typing import Any

import triton
from torch import Tensor
from triton.runtime import Autotuner, Heuristics

from nosa_tune.db.records import Json
from nosa_tune.errors import InputError
from nosa_tune.search.autotune.call import Call
from nosa_tune.search.autotune.naming import DTYPES, as_label, plain
from nosa_tune.search.autotune.plain.keys import grid_bucket, kind_of
from nosa_tune.search.autotune.plain.launcher import Keywords, Launcher
from nosa_tune.search.autotune.spaces import changed
from nosa_tune.utils.fingerprint import digest
from nosa_tune.utils.space import Space

CHOICES = {"num_warps": (1, 2, 4, 8, 16, 32), "num_stages": (1, 2, 3, 4, 5, 6)}
USUAL = {"num_warps": 4, "num_stages": 3}  # Triton's


class PlainCall(Call):
    is_plain = searches = True

    def __init__(self, launcher: Launcher, grid: Any, args: tuple[Any, ...], kwargs: Keywords) -> None:
        kernel, declared = launcher.kernel, launcher.declared or Space({})
        # An option that the kernel also takes as an argument is a constant, and no constant moves unasked.
        free = {name: choices for name, choices in CHOICES.items() if name not in kernel.arg_names}
        self.launcher, self._space = launcher, Space(free | declared.axes | declared.derived, declared.constraint)
        first = min(map(kernel.arg_names.index, launcher.moved), default=len(kernel.arg_names))
        args, kwargs = args[:first], dict(zip(kernel.arg_names[first:], args[first:], strict=False)) | kwargs
        defaults = {name: one.default for name, one in launcher.parameters.items() if one.default is not one.empty}
        given = USUAL | defaults | {name: value for name, value in kwargs.items() if value is not None}
        written = {name: given.get(name) for name in self._space.names}
        self.written = changed(triton.Config({}, num_warps=None, num_stages=None, num_ctas=None), written)
        wrapped = Heuristics(kernel, kernel.arg_names, dict(launcher.following)) if launcher.following else kernel
        readable = [name for name in declared.needs if name in kernel.arg_names]
        tuner = Autotuner(wrapped, kernel.arg_names, [self.written], readable, None, None)
        tuner.nosa_tune, rest = launcher.state, {name: kwargs[name] for name in kwargs if name not in written}
        super().__init__(tuner, args, rest | {"grid": grid, "warmup": False})
        if tensors := [name for name in readable if isinstance(self.arguments.get(name), Tensor)]:
            raise InputError(f"a function in the space of {self.name} takes {tensors[0]!r}, which is a tensor")

    @property
    def title(self) -> str:
        return self.name

    @property
    def _movable(self) -> Space:
        return self._space

    @cached_property
    def key(self) -> Json:
        """Its sizes, each rounded up to a power of two, and a digest of all else that the launcher's key holds."""
        key: Json = {}
        others = [as_label({name: plain(value) for name, value in self.written.all_kwargs().items()})]
        for name, value in sorted((self.positional | self.kwargs).items()):
            parameter = self.launcher.parameters.get(name)
            if name == "grid":
                key |= {} if callable(value) else {"(programs)": 1 << grid_bucket(value)}
            elif parameter is None or "constexpr" in str(parameter.annotation):
                others.append(f"{name}={plain(value)}")
            elif type(value) is int and "stride" not in name:
                key[name] = 1 << (value - 1).bit_length()
            else:
                others.append(f"{name}={kind_of(value)}")
        others += self._space.names  # so that the winners with and without a declared space are both kept
        return key | {DTYPES: self.dtypes, "(others)": digest(others)[:8]}

    @cached_property
    def exact_key(self) -> Json:
        """A constant may be right for one size and not the next, so its check holds for the very sizes alone."""
        sizes = {name: value for name, value in self.arguments.items() if type(value) is int}
        return self.key | sizes if self.launcher.declared else self.key
