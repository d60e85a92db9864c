"""What programs can see of Triton's own autotuner, done as it does it."""

from collections.abc import Callable
from typing import Any

import triton
from triton.runtime import Autotuner

from nosa_tune.search.autotune.autotuned.state import Key, tritons_own
from nosa_tune.search.autotune.decision import Basis, Decision
from nosa_tune.search.autotune.launch import Launch
from nosa_tune.search.autotune.replay.launching import reset
from nosa_tune.search.autotune.stored import Stored

# Whether Triton tunes, and so resets the caller's tensors, when pruning has left one config.
TUNES_A_LONE_SURVIVOR = tuple(map(int, triton.__version__.split(".")[:2])) < (3, 8)


def method(name: str) -> Callable[..., Any]:
    return tritons_own.get(name) or getattr(Autotuner, name)


def publish_timings(autotuner: Any, launch: Launch, decision: Decision) -> None:
    """Sets each config's three quantiles in milliseconds, infinite for one that cannot win."""
    if decision.source == Basis.TUNED:
        times_us = decision.times_us
        autotuner.bench_time = decision.seconds
    elif decision.source == Basis.STORED and decision.winner:
        times_us = {decision.candidate: decision.winner.time_us}
        times_us |= Stored(launch).times_in_search_of(decision.winner)
    else:
        return
    autotuner.configs_timings = {
        candidate.config: [time_us / 1000] * 3 for candidate, time_us in times_us.items()
    }


def finish_tuning(autotuner: Any, launch: Launch, key: Key, decision: Decision) -> None:
    """Does what Triton does between choosing a new key's config and launching it."""
    competitors = autotuner.configs if TUNES_A_LONE_SURVIVOR else launch.candidates.listed
    if len(competitors) == 1 and not launch.options.space:
        return
    config = decision.candidate.config
    named = launch.kernel.named(launch.args, launch.kwargs | config.all_kwargs())
    if launch.hooks.pre_hook:
        launch.hooks.pre_hook(named, reset_only=True)
    else:
        reset(launch.hooks, named)

    was_tuned = decision.source == Basis.TUNED
    listener = getattr(triton.knobs.autotuning, "listener", None)  # Triton 3.6 has none
    if listener and decision.source in (Basis.TUNED, Basis.STORED):
        listener(
            fn=launch.kernel.jit,
            key=key,
            best_config=config,
            configs_timings=autotuner.configs_timings,
            duration=autotuner.bench_time if was_tuned else None,
            cache_hit=not was_tuned,
        )
    if triton.knobs.autotuning.print and was_tuned:
        print(
            f"Triton autotuning for function {autotuner.base_fn.__name__},\nwith key as {key},\n"
            f"finished after {autotuner.bench_time:.2f}s,\nbest config selected: {config};"
        )
