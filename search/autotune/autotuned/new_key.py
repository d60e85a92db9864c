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


def first_launch(tuner: Any, args: tuple[Any, ...], kwargs: Keywords) -> Any:
    """A stored winner may not fit this call, whose compile-time arguments need not all be in the
    key.
    """
    launch = describe(tuner, args, kwargs)
    if launch is None:
        return as_triton.method("run")(tuner, *args, **kwargs)
    key = key_of(tuner, args, kwargs)
    is_real = not kwargs.get("warmup")
    is_new_key = key not in tuner.cache
    while True:
        decision = decide(launch)
        if is_real:
            as_triton.publish_timings(tuner, launch, decision)
        if is_real and is_new_key:
            as_triton.finish_tuning(tuner, launch, key, decision)
        try:
            result = launch_with(tuner, decision.candidate.config, args, kwargs)
        except UNLAUNCHABLE:
            refused = launch.refused | {decision.candidate}
            if decision.candidate in launch.refused or refused.issuperset(launch.candidates.listed):
                raise
            launch = replace(launch, refused=refused)
            continue
        if is_real:
            _remember(tuner, launch, key, decision)
        return result


def timings(tuner: Any, config: Config, args: tuple[Any, ...], kwargs: Keywords) -> Any:
    """The whole list is tuned when the first config is asked for.

    The times say only which one won.
    """
    launch = describe(tuner, args, kwargs)
    if launch is None or Candidate.of(config) not in launch.candidates.listed:
        return as_triton.method("_bench")(tuner, *args, config=config, **kwargs)
    chosen = state_of(tuner).chosen
    key = key_of(tuner, args, kwargs)
    if key not in chosen:
        listed_only = replace(launch, candidates=launch.candidates.only_moving(), budget=0)
        candidate = decide(listed_only).candidate
        chosen[key] = (candidate.listed_as or candidate).config
    return [0.0 if Candidate.of(config) == Candidate.of(chosen[key]) else math.inf] * 3


def _remember(tuner: Any, launch: Launch, key: Key, decision: Decision) -> None:
    state = state_of(tuner)
    config = decision.candidate.config
    if decision.scope == Scope.KEY:
        state.by_sizes.pop(key, None)
    else:
        state.sizes_of = partial(_sizes_of, launch.kernel)
        by_sizes = state.by_sizes.setdefault(key, {})
        if decision.scope == Scope.SIZES:
            by_sizes[state.sizes_of(launch.args, launch.kwargs)] = config
    tuner.cache[key] = config
    if launch.options.job or launch.options.takes_plain_launches:
        if key not in state.rows or decision.scope != Scope.CALL:
            state.rows[key] = summary.row_of(launch, decision)
        state.rows[key].count[0] += 1


def _sizes_of(kernel: Kernel, args: tuple[Any, ...], kwargs: Keywords) -> Hashable:
    """It differs whenever `Launch.sizes` does, and is cheaper."""
    named = kernel.named(args, kwargs)
    constants = [named.get(name) for name in kernel.constants]
    shapes = [tensor.shape for _, tensor in tensors_in(named)]
    hashable_constants = [
        value if isinstance(value, Hashable) else repr(value) for value in constants
    ]
    return *exact_sizes(kernel, named).values(), *hashable_constants, *shapes
