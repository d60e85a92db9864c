"""What takes the place of Triton's own methods. A launch whose key is known gets no further than this module.

It imports neither PyTorch nor Triton, so that patching costs a program nothing until it imports them itself.
"""

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import wrapt

from nosa_tune.search.autotune import options, summary
from nosa_tune.search.autotune.spaces import read_spaces

replaced: dict[str, Callable[..., Any]] = {}  # Triton's own methods
launchers: dict[int, tuple[Any, Any]] = {}  # by a kernel's id: it, and its `Launcher` if it is plain
EAGER_LOOKS = 32
Key = tuple[Any, ...]


@dataclass
class Watch:
    """A key whose check had no data in these tensors. Looking at them waits for the GPU, so it is done ever less."""

    blank: frozenset[str]
    launches: int = 0

    def is_due(self) -> bool:
        self.launches += 1
        return self.launches < EAGER_LOOKS or self.launches.bit_count() == 1


@dataclass
class State:
    """What is kept on each autotuner."""

    options: dict[str, Any] = field(default_factory=dict)  # the decorator's
    codes: dict[str, str] = field(default_factory=dict)  # the kernel's fingerprint, by its source
    chosen: dict[Key, str] = field(default_factory=dict)  # for a subclass that asks about one config at a time
    watched: dict[Key, Watch] = field(default_factory=dict)
    unchecked: set[str] = field(default_factory=set)  # the tensors that the user has been told of

    @cached_property
    def examines_a_lone_config(self) -> bool:
        chosen = options.in_force(self.options)
        return any((chosen.widen, chosen.reference, chosen.space, chosen.spaces))

    def watch(self, key: Key, blank: frozenset[str]) -> None:
        earlier = self.watched.pop(key, Watch(blank))
        if blank:
            self.watched[key] = Watch(blank, earlier.launches)


def state_of(tuner: Any) -> State:
    return vars(tuner).get("nosa_tune") or vars(tuner).setdefault("nosa_tune", State())


def patch_triton(
    *,
    plain: bool | None = None,
    spaces: str | os.PathLike[str] | None = None,
    winners: options.Paths | None = None,
    tolerance: float | None = None,
    buckets: bool | Sequence[str] | None = None,
    widen: bool | None = None,
    trials: int | None = None,
    tune: bool | None = None,
    timeout: float | None = None,
    db: str | os.PathLike[str] | None = None,
) -> None:
    """Tunes every `triton.autotune` kernel as `nosa_tune.autotune` does, whether it is defined yet or not.

    The options replace those of an earlier call. They are `autotune`'s, and:
        plain: also tunes the warps and stages of kernels that have no autotuner.
        spaces: a Python file whose `SPACES` maps kernels' names to the constants that may move too.
    """
    chosen = options.given(
        tolerance=tolerance, buckets=buckets, widen=widen, trials=trials, tune=tune, timeout=timeout, db=db,
        plain=plain, winners=options.paths(winners, Path()), spaces=spaces and Path(spaces).absolute(),
    )  # fmt: skip
    if spaces:
        read_spaces(chosen["spaces"])
    if plain:
        summary.print_at_exit()
    options.for_all_kernels = chosen
    launchers.clear()
    wrapt.register_post_import_hook(_patch, "triton.runtime.autotuner")


def _patch(module: ModuleType) -> None:
    for name, method in (("run", run), ("_bench", bench)):
        if name not in replaced:
            replaced[name] = getattr(module.Autotuner, name)
            setattr(module.Autotuner, name, method)
    own = replaced.setdefault("__getitem__", module.KernelInterface.__getitem__)
    module.KernelInterface.__getitem__ = with_grid if options.in_force({}).plain else own


def with_grid(kernel: Any, grid: Any) -> Callable[..., Any]:
    """`kernel[grid]`. An autotuner launches its kernel without this, so only plain launches are seen here."""
    if (known := launchers.get(id(kernel))) is None:
        known = launchers[id(kernel)] = kernel, slow_path("plain.launcher", "launcher_of")(kernel)
    return known[1].on(grid) if known[1] else replaced["__getitem__"](kernel, grid)


def run(tuner: Any, *args: Any, **kwargs: Any) -> Any:
    state = state_of(tuner)
    if len(tuner.configs) == 1 and not state.examines_a_lone_config:
        return launch(tuner, tuner.configs[0], args, kwargs)
    config = tuner.cache.get(key := key_of(tuner, args, kwargs))
    if config is None or (state.watched and key in state.watched and state.watched[key].is_due()):
        return slow_path("choosing", "first_launch")(tuner, args, kwargs)
    return launch(tuner, config, args, kwargs)


def bench(tuner: Any, *args: Any, config: Any, **kwargs: Any) -> Any:
    """A subclass with a `run` of its own calls this for each config, and takes the fastest."""
    return slow_path("choosing", "timings")(tuner, config, args, kwargs)


def key_of(tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Key:
    """The same as Triton's, since libraries read and fill `cache`."""
    named = dict(zip(tuner.arg_names, args, strict=False), **kwargs)
    dtypes = [str(value.dtype) for value in named.values() if hasattr(value, "dtype")]
    return *[named[name] for name in tuner.keys if name in named], *dtypes


def launch(tuner: Any, config: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tuner.best_config, chosen = config, config.all_kwargs()
    if config.pre_hook is not None:
        config.pre_hook(dict(zip(tuner.arg_names, args, strict=False)) | kwargs | chosen)
    return tuner.fn.run(*args, **kwargs, **chosen)


def slow_path(module: str, name: str) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        return getattr(import_module(f"{__package__}.{module}"), name)(*arguments)

    return sys.modules["torch"].compiler.disable(call) if "torch._dynamo" in sys.modules else call
