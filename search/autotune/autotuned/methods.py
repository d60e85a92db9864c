"""What takes the place of an autotuner's `run` and `_bench`.

The slow path is imported only once a key is new.
"""

from typing import Any

from nosa_tune.search.autotune.autotuned.state import key_of, launch_with, state_of
from nosa_tune.search.autotune.dynamo import untraced


def run(autotuner: Any, *args: Any, **kwargs: Any) -> Any:
    state = state_of(autotuner)
    if len(autotuner.configs) == 1 and not state.examines_a_lone_config:
        return launch_with(autotuner, autotuner.configs[0], args, kwargs)
    key = key_of(autotuner, args, kwargs)
    config = autotuner.cache.get(key)
    if config is not None and state.by_sizes and key in state.by_sizes:
        config = state.by_sizes[key].get(state.sizes_of(args, kwargs))
    if config is None:
        return untraced(_first_launch)(autotuner, args, kwargs)
    if state.rows and key in state.rows:
        state.rows[key].count[0] += 1
    return launch_with(autotuner, config, args, kwargs)


def bench(autotuner: Any, *args: Any, config: Any, **kwargs: Any) -> Any:
    """A subclass with a `run` of its own calls this for each config, and takes the fastest."""
    from nosa_tune.search.autotune.autotuned.new_key import timings

    return untraced(timings)(autotuner, config, args, kwargs)


def _first_launch(autotuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    from nosa_tune.search.autotune.autotuned.new_key import first_launch

    return first_launch(autotuner, args, kwargs)
