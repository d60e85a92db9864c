"""An autotuner's call as a `Launch`."""

import copy
import itertools
import json
import random
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from triton import Config

from nosa_tune.db.evidence import Standard
from nosa_tune.errors import InputError
from nosa_tune.search.autotune import options
from nosa_tune.search.autotune.autotuned.state import state_of
from nosa_tune.search.autotune.autotuned.tiles import tiles_around
from nosa_tune.search.autotune.candidates import FIXED, Candidates, changed
from nosa_tune.search.autotune.kernel import Kernel, Keywords
from nosa_tune.search.autotune.keys import DTYPES
from nosa_tune.search.autotune.launch import (
    OPTION_TRIALS,
    SPACE_TRIALS,
    TILE_TRIALS,
    Launch,
    TrialHooks,
    bucketed,
    fingerprint_of_grid,
    wants_equal_bits,
)
from nosa_tune.search.autotune.moving import space_of
from nosa_tune.search.autotune.naming import dtypes_of, full_name, stored_form, values_of
from nosa_tune.search.autotune.spaces import declared_for
from nosa_tune.utils.fingerprint import STATE, digest, fingerprint
from nosa_tune.utils.space import Space

WIDENED = Space({"num_warps": (1, 2, 4, 8, 16), "num_stages": (1, 2, 3, 4, 5)})
DRAWN = 8  # configs of an author's space that are chosen blindly, and stand for a list


def describe(autotuner: Any, args: tuple[Any, ...], kwargs: Keywords) -> Launch | None:
    """Describes the call, or returns None for a kernel that is left to Triton."""
    state = state_of(autotuner)
    if state.kernel is None or state.kernel.wrapped is not autotuner.fn:
        state.kernel = Kernel(autotuner.fn)
    kernel = state.kernel
    device = kernel.device
    if device is None:
        return None

    chosen = options.in_force(state.options).for_kernel(full_name(kernel.jit.fn))
    positional = kernel.named(args, {})
    named = positional | kwargs
    arguments = {name: named[name] for name in autotuner.arg_names if name in named}
    # What a space's functions may read. It is all in the key, so their answers hold for every
    # launch of it.
    readable = {
        name: value
        for name, value in (kernel.defaults | arguments).items()
        if name in autotuner.keys
    }
    declared = chosen.space or declared_for(
        kernel.jit.fn, chosen.spaces, autotuner.arg_names, autotuner.keys
    )
    trials = chosen.trials or (SPACE_TRIALS if declared else OPTION_TRIALS)

    configs = (
        _drawn(chosen.space, readable, trials, kernel.name) if chosen.space else autotuner.configs
    )
    listed = _pruned(autotuner, configs, positional, kwargs)
    tuned_names = {name for config in listed for name in config.all_kwargs()} | {
        *(declared or FIXED).names
    }
    conflicts = named.keys() & tuned_names
    if conflicts:
        raise InputError(
            f"Conflicting meta-parameters: {', '.join(sorted(conflicts))} are both given and tuned"
        )

    find_tiles = cache(partial(tiles_around, kernel, named, listed))
    movable = declared or (WIDENED if chosen.widen else FIXED)
    if chosen.find and not declared:
        movable = Space(WIDENED.axes | space_of(find_tiles()).axes)
        trials = chosen.trials or (TILE_TRIALS if find_tiles().free else OPTION_TRIALS)
    if wants_equal_bits() and not chosen.space:  # its author vouches for the listed configs alone
        movable = FIXED
    candidates = Candidates.of(
        listed, movable=movable, given=readable, is_pruned=_pruning(autotuner, positional, kwargs)
    )
    added_to = 0 if chosen.space else len(candidates.listed)

    exact_key = {name: stored_form(arguments[name]) for name in autotuner.keys if name in arguments}
    bucketed_names = sorted(
        exact_key if chosen.buckets is True else set(chosen.buckets or ()) & exact_key.keys()
    )
    hooks = _hooks(autotuner, device)
    judged_code = _judged_code(
        autotuner, kernel, hooks, kernel.defaults | arguments, kwargs.get("grid")
    )
    return Launch(
        kernel=kernel,
        args=args,
        kwargs=kwargs,
        device=device,
        key=bucketed(exact_key, bucketed_names) | {DTYPES: dtypes_of(arguments.values())},
        scalable=frozenset(exact_key),
        bucketed_names=bucketed_names,
        fingerprint=_fingerprint(autotuner, judged_code, chosen.space),
        judged_code=digest([judged_code, str(exact_key)]),
        candidates=candidates,
        find_tiles=find_tiles,
        declares_space=declared is not None,
        trial_limit=0 if movable is FIXED else added_to + trials,
        standard=Standard.REFERENCE if chosen.reference else Standard.VOTE,
        hooks=hooks,
        options=chosen,
        history=state.history,
    )


def _drawn(space: Space, readable: Keywords, trials: int, kernel: str) -> list[Config]:
    """Lists each name's first choice, then all of a space that the trials cover, or a few."""
    first = space.completed({name: choices[0] for name, choices in space.axes.items()}, readable)
    others = (point for point in space.points(random.Random(0), readable) if point != first)
    points = [*filter(None, [first]), *itertools.islice(others, trials + 1)]
    if not points:
        raise InputError(
            f"no config in the space of {kernel} meets its constraint, with {readable}"
        )
    count = len(points) if len(points) <= trials else min(DRAWN, trials)
    return [changed(Config({}), point) for point in points[:count]]


def _pruned(
    autotuner: Any, configs: list[Config], positional: Keywords, kwargs: Keywords
) -> list[Config]:
    if len(configs) == 1:
        return configs
    pruner = copy.copy(autotuner)  # another thread may be launching the real one
    pruner.nargs = positional
    pruner.configs = configs
    return list(pruner.prune_configs(kwargs) or configs)


def _pruning(
    autotuner: Any, positional: Keywords, kwargs: Keywords
) -> Callable[[Config, Config], bool]:
    def is_pruned(listed: Config, variation: Config) -> bool:
        """Asks about it beside a listed config, since many a rule keeps the last one left."""
        prune = autotuner.early_config_prune
        return bool(prune) and variation not in prune([listed, variation], positional, **kwargs)

    return is_pruned


def _hooks(autotuner: Any, device: torch.device) -> TrialHooks:
    # These three are settings of a timer that needs a GPU.
    timer_needs_a_gpu = (
        autotuner.num_warmups is not None
        or autotuner.num_reps is not None
        or autotuner.use_cuda_graph
    )
    return TrialHooks(
        reset_to_zero=autotuner.reset_to_zero,
        restore_value=autotuner.restore_value,
        pre_hook=autotuner.pre_hook if autotuner.user_defined_pre_hook else None,
        post_hook=autotuner.post_hook if autotuner.user_defined_post_hook else None,
        do_bench=None if timer_needs_a_gpu and device.type == "cpu" else autotuner._do_bench,  # noqa: SLF001
    )


def _judged_code(
    autotuner: Any, kernel: Kernel, hooks: TrialHooks, arguments: Keywords, grid: Any
) -> str:
    """Digests all that the author wrote which decides a config's result or its time."""
    own_options = state_of(autotuner).options
    reference = own_options.get("reference")
    tolerance = own_options.get("tolerance")
    helpers = [value for value in arguments.values() if callable(value)]
    functions = [
        function for function in (hooks.do_bench, hooks.pre_hook, hooks.post_hook) if function
    ]
    return digest(
        [
            kernel.code,
            str(
                [
                    reference and fingerprint(reference),
                    None if tolerance is None else float(tolerance),
                ]
            ),
            str([hooks.reset_to_zero, hooks.restore_value, *map(fingerprint, helpers)]),
            *(fingerprint(function, ignoring=STATE) for function in functions),
            fingerprint_of_grid(grid),
        ]
    )


def _fingerprint(autotuner: Any, judged_code: str, space: Space | None) -> str:
    """A winner holds for one list of configs, pruned in one way. A measurement outlives it."""
    parts = sorted(json.dumps(values_of(config)) for config in autotuner.configs)
    parts += [
        fingerprint(rule, ignoring=STATE)
        for rule in (autotuner.early_config_prune, autotuner.perf_model)
        if rule
    ]
    parts.append(str(autotuner.configs_top_k))
    if space:
        parts += [f"{name} {stored_form(choices)}" for name, choices in space.axes.items()]
        parts += [*space.derived, *map(fingerprint, space.functions)]
    return digest([judged_code, *parts])
