"""An autotuner's launch whose config is not known yet."""

import math
from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import Any

from triton import Config

from nosa_tune.search.autotune import summary
from nosa_tune.search.autotune.autotuned import as_triton
from nosa_tune.search.autotune.autotuned.describing import describe
from nosa_tune.search.autotune.autotuned.state import Key, key_of, launch_with, state_of
from nosa_tune.search.autotune.candidates import Candidate
from nosa_tune.search.autotune.deciding import decide
from nosa_tune.search.autotune.decision import Decision, Scope
from nosa_tune.search.autotune.in_process import UNLAUNCHABLE
from nosa_tune.search.autotune.kernel import Kernel, Keywords
from nosa_tune.search.autotune.launch import Launch, exact_sizes
from nosa_tune.search.core.checking import tensors_in


def first_launch(autotuner: Any, args: tuple[Any, ...], kwargs: Keywords) -> Any:
    """Decides and launches. A stored winner may not fit, since a key may leave constants out."""
    launch = describe(autotuner, args, kwargs)
    if launch is None:
        return as_triton.method("run")(autotuner, *args, **kwargs)
    key = key_of(autotuner, args, kwargs)
    is_real = not kwargs.get("warmup")
    is_new_key = key not in autotuner.cache
    while True:
        decision = decide(launch)
        if is_real:
            as_triton.publish_timings(autotuner, launch, decision)
        if is_real and is_new_key:
            as_triton.finish_tuning(autotuner, launch, key, decision)
        try:
            result = launch_with(autotuner, decision.candidate.config, args, kwargs)
        except UNLAUNCHABLE:
            refused = launch.refused | {decision.candidate}
            if decision.candidate in launch.refused or refused.issuperset(launch.candidates.listed):
                raise
            launch = replace(launch, refused=refused)
            continue
        if is_real:
            _remember(autotuner, launch, key, decision)
        return result


def timings(autotuner: Any, config: Config, args: tuple[Any, ...], kwargs: Keywords) -> Any:
    """The whole list is tuned when the first config is asked for.

    The times say only which one won.
    """
    launch = describe(autotuner, args, kwargs)
    if launch is None or Candidate.of(config) not in launch.candidates.listed:
        return as_triton.method("_bench")(autotuner, *args, config=config, **kwargs)
    chosen = state_of(autotuner).chosen
    key = key_of(autotuner, args, kwargs)
    if key not in chosen:
        listed_only = replace(launch, candidates=launch.candidates.only_moving(), trial_limit=0)
        candidate = decide(listed_only).candidate
        chosen[key] = (candidate.listed_as or candidate).config
    return [0.0 if Candidate.of(config) == Candidate.of(chosen[key]) else math.inf] * 3


def _remember(autotuner: Any, launch: Launch, key: Key, decision: Decision) -> None:
    state = state_of(autotuner)
    config = decision.candidate.config
    if decision.scope == Scope.KEY:
        state.by_sizes.pop(key, None)
    else:
        state.sizes_of = partial(_sizes_of, launch.kernel)
        by_sizes = state.by_sizes.setdefault(key, {})
        if decision.scope == Scope.SIZES:
            by_sizes[state.sizes_of(launch.args, launch.kwargs)] = config
    autotuner.cache[key] = config
    if launch.options.job or launch.options.takes_plain_launches:
        if key not in state.rows or decision.scope != Scope.CALL:
            state.rows[key] = summary.row_of(launch, decision)
        state.rows[key].count[0] += 1


def _sizes_of(kernel: Kernel, args: tuple[Any, ...], kwargs: Keywords) -> Hashable:
    """Makes a value that differs whenever `Launch.sizes` does, and is cheaper."""
    named = kernel.named(args, kwargs)
    constants = [named.get(name) for name in kernel.constants]
    shapes = [tensor.shape for _, tensor in tensors_in(named)]
    hashable_constants = [
        value if isinstance(value, Hashable) else repr(value) for value in constants
    ]
    return *exact_sizes(kernel, named).values(), *hashable_constants, *shapes
