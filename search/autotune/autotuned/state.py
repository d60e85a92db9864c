"""What is kept on each autotuner, and the launch itself.

A known key needs no more, so this imports nothing heavy.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from nosa_tune.search.autotune import options
from nosa_tune.search.autotune.decision import KernelHistory

if TYPE_CHECKING:
    from nosa_tune.search.autotune.kernel import Kernel
    from nosa_tune.search.autotune.summary import TableRow

Key = tuple[Any, ...]
Config = Any  # Triton's
# The methods of its autotuner that have been replaced.
tritons_own: dict[str, Callable[..., Any]] = {}
# Triton's own `run` of a kernel, by what has taken its place to see direct calls. Our launches need
# not be seen again.
unwatched: dict[Callable[..., Any], Callable[..., Any]] = {}


@dataclass
class State:
    options: dict[str, Any] = field(default_factory=dict)  # the decorator's
    kernel: "Kernel | None" = None
    history: KernelHistory = field(default_factory=KernelHistory)
    # For the keys whose config in the autotuner's `cache` does not hold for every call: the config
    # for each size.
    by_sizes: dict[Key, dict[Hashable, Config]] = field(default_factory=dict)
    sizes_of: Callable[[tuple[Any, ...], dict[str, Any]], Hashable] = lambda args, kwargs: None
    rows: "dict[Key, TableRow]" = field(default_factory=dict)  # of the job's table, if there is one
    # For a subclass that asks about one config at a time.
    chosen: dict[Key, Config] = field(default_factory=dict)

    @cached_property
    def examines_a_lone_config(self) -> bool:
        chosen = options.in_force(self.options)
        return any(
            (
                chosen.widen,
                chosen.find,
                chosen.reference,
                chosen.space,
                chosen.spaces,
                chosen.winners,
            )
        )


def state_of(autotuner: Any) -> State:
    return vars(autotuner).get("nosa_tune") or vars(autotuner).setdefault("nosa_tune", State())


def key_of(autotuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Key:
    """Makes the same key as Triton does, since libraries read and fill `cache`."""
    named = dict(zip(autotuner.arg_names, args, strict=False), **kwargs)
    dtypes = [str(value.dtype) for value in named.values() if hasattr(value, "dtype")]
    return *[named[name] for name in autotuner.keys if name in named], *dtypes


def launch_with(
    autotuner: Any, config: Config, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    autotuner.best_config = config
    chosen = config.all_kwargs()
    if config.pre_hook is not None:
        config.pre_hook(dict(zip(autotuner.arg_names, args, strict=False)) | kwargs | chosen)
    return autotuner.fn.run(*args, **kwargs, **chosen)
