"""Every plain launch comes through here, so a known key must cost next to nothing."""

import inspect
import os
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any

import torch
from triton.backends.nvidia.compiler import CUDAOptions
from triton.compiler import CompilationError
from triton.runtime import Heuristics, JITFunction
from triton.runtime.errors import OutOfResources, PTXASError
from triton.runtime.interpreter import InterpretedFunction

from nosa_tune.search.autotune import options, patch
from nosa_tune.search.autotune.plain.keys import binder
from nosa_tune.search.autotune.spaces import LAUNCH_OPTIONS, declared_for
from nosa_tune.search.autotune.summary import Row
from nosa_tune.search.core.workers.fork_server import IN_A_WORKER

Keywords = dict[str, Any]


@dataclass(slots=True)
class Entry:
    """What is done with one key's launches."""

    row: Row
    changes: Keywords = field(default_factory=dict)
    watch: patch.Watch | None = None  # if it is to be looked at again


def launcher_of(kernel: Any) -> "Launcher | None":
    """None for an autotuner, for a wrapper or a subclass that we do not know, and for our own templates."""
    rules = list[tuple[str, Any]]()
    while type(kernel) is Heuristics:
        rules, kernel = [*rules, *kernel.values.items()], kernel.fn
    if type(kernel) not in (JITFunction, InterpretedFunction) or IN_A_WORKER in os.environ:
        return None
    return None if kernel.fn.__module__.startswith("nosa_tune.kernel_templates.") else Launcher(kernel, rules)


class Launcher:
    def __init__(self, kernel: Any, rules: Sequence[tuple[str, Any]]) -> None:
        self.kernel, self.rules, self.state = kernel, rules, patch.State()
        self.declared = declared_for(kernel.fn, options.in_force({}).spaces)
        self.entries, self.searches = dict[Hashable, Entry](), 0
        moved = [name for name in (self.declared.names if self.declared else ()) if name in kernel.arg_names]
        # With constants that move, the heuristics run again.
        self.following = [(name, rule) for name, rule in rules if moved and name not in (*moved, *LAUNCH_OPTIONS)]
        self.moved, self._places = moved, {name: place for place, name in enumerate(kernel.arg_names) if moved}
        self.parameters = inspect.signature(kernel.fn).parameters
        exact = [name for name, one in self.parameters.items() if "constexpr" in str(one.annotation)]
        exact += [*moved, *(self.declared.needs if self.declared else ())]
        self._bind = binder(kernel.fn, exact, by_divisors=bool(moved))
        # An argument that is named like an option also sets it, but only if it goes by name.
        knows_the_options = not (torch.version.hip or torch.version.xpu)
        self._needs_names = not knows_the_options or any(one.name in self.parameters for one in fields(CUDAOptions))

    def on(self, grid: Any) -> Callable[..., Any]:
        """`kernel[grid]`. A function with `**kwargs` copies them, so most launches go straight to `_bind`."""
        if self.rules or self._needs_names or self.kernel.pre_run_hooks:
            return partial(self._launch_by_name, grid)
        return partial(self._bind, self._launch, grid)

    def _launch_by_name(self, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        kwargs = self._ruled(self.rules, args, kwargs)
        if self._needs_names or self.kernel.pre_run_hooks:
            return self._bind(lambda grid, key, *_: self._launch(grid, key, args, kwargs), grid, *args, **kwargs)
        return self._bind(self._launch, grid, *args, **kwargs)

    def _launch(self, grid: Any, key: Hashable, args: tuple[Any, ...], kwargs: Keywords) -> Any:
        try:
            entry = self.entries.get(key)
        except TypeError:  # a constant that cannot be hashed
            return self.kernel.run(*args, grid=grid, warmup=False, **kwargs)
        if entry is None or (entry.watch and entry.watch.is_due()):
            entry = self.entries[key] = patch.slow_path("plain.choosing", "entry_for")(self, entry, grid, args, kwargs)
        entry.row.calls += 1
        if changes := entry.changes:
            if self.following:
                changes = self._ruled(self.following, args, kwargs | changes)
            placed, named = self._changed(args, kwargs, changes) if self._places else (args, kwargs | changes)
            try:
                return self.kernel.run(*placed, grid=grid, warmup=False, **named)
            except (CompilationError, OutOfResources, PTXASError):  # before anything ran
                entry.changes = {}
                entry.row.as_written("its winner does not compile for every size in its bucket")
        return self.kernel.run(*args, grid=grid, warmup=False, **kwargs)

    def _changed(self, args: tuple[Any, ...], kwargs: Keywords, changes: Keywords) -> tuple[list[Any], Keywords]:
        """Each value takes the place of the one that it replaces."""
        placed, named, count = list(args), kwargs.copy(), len(args)
        for name, value in changes.items():
            if (place := self._places.get(name, count)) < count:
                placed[place] = value
            else:
                named[name] = value
        return placed, named

    def _ruled(self, rules: Sequence[tuple[str, Any]], args: tuple[Any, ...], kwargs: Keywords) -> Keywords:
        if rules:
            named = dict(zip(self.kernel.arg_names, args, strict=False)) | kwargs
            for name, rule in rules:
                named[name] = kwargs[name] = rule(named)
        return kwargs
