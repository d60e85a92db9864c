"""What takes the place of `Autotuner`'s methods. A launch whose key is known gets no further than this module.

It imports neither PyTorch nor Triton, so that patching costs a program nothing until it imports them itself.
"""

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import ModuleType
from typing import Any

import wrapt

from nosa_tune.search.autotune import options

replaced: dict[str, Callable[..., Any]] = {}  # Triton's own methods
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
        return chosen.widen or chosen.reference is not None

    def watch(self, key: Key, blank: frozenset[str]) -> None:
        earlier = self.watched.pop(key, Watch(blank))
        if blank:
            self.watched[key] = Watch(blank, earlier.launches)


def state_of(tuner: Any) -> State:
    return vars(tuner).get("nosa_tune") or vars(tuner).setdefault("nosa_tune", State())


def patch_triton(
    *,
    tolerance: float | None = None,
    buckets: bool | Sequence[str] | None = None,
    widen: bool | None = None,
    trials: int | None = None,
    tune: bool | None = None,
    timeout: float | None = None,
    db: str | os.PathLike[str] | None = None,
) -> None:
    """Tunes every `triton.autotune` kernel as `nosa_tune.autotune` does, whether it is defined yet or not.

    The options are `autotune`'s, and replace those of an earlier call.
    """
    options.for_all_kernels = options.given(
        tolerance=tolerance, buckets=buckets, widen=widen, trials=trials, tune=tune, timeout=timeout, db=db
    )
    wrapt.register_post_import_hook(_patch, "triton.runtime.autotuner")


def _patch(module: ModuleType) -> None:
    for name, method in (("run", run), ("_bench", bench)):
        if name not in replaced:
            replaced[name] = getattr(module.Autotuner, name)
            setattr(module.Autotuner, name, method)


def run(tuner: Any, *args: Any, **kwargs: Any) -> Any:
    state = state_of(tuner)
    if len(tuner.configs) == 1 and not state.examines_a_lone_config:
        return launch(tuner, tuner.configs[0], args, kwargs)
    config = tuner.cache.get(key := key_of(tuner, args, kwargs))
    if config is None or (state.watched and key in state.watched and state.watched[key].is_due()):
        return _slow_path("first_launch")(tuner, args, kwargs)
    return launch(tuner, config, args, kwargs)


def bench(tuner: Any, *args: Any, config: Any, **kwargs: Any) -> Any:
    """A subclass with a `run` of its own calls this for each config, and takes the fastest."""
    return _slow_path("timings")(tuner, config, args, kwargs)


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


def _slow_path(name: str) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        from nosa_tune.search.autotune import choosing

        return getattr(choosing, name)(*arguments)

    return sys.modules["torch"].compiler.disable(call) if "torch._dynamo" in sys.modules else call
