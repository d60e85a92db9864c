"""What programs can see of Triton's own autotuner, done as it does it."""

import math
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from statistics import median
from typing import Any

import triton
from triton import Config
from triton.runtime import Autotuner

from nosa_tune.db.records import Measurement, Status, Winner
from nosa_tune.search.autotune import patch
from nosa_tune.search.autotune.arguments import writable
from nosa_tune.search.autotune.call import Call
from nosa_tune.search.autotune.database import Database
from nosa_tune.search.autotune.naming import MEASURED_AS, as_label
from nosa_tune.search.core.checking import tensors_in
from nosa_tune.search.core.timing import quantiles_of

# Whether Triton tunes, and so resets the caller's tensors, when pruning has left one config.
TUNES_A_LONE_SURVIVOR = tuple(map(int, triton.__version__.split(".")[:2])) < (3, 8)


def method(name: str) -> Callable[..., Any]:
    return patch.replaced.get(name) or getattr(Autotuner, name)


def timings_of(configs: Mapping[str, Config], measurements: Iterable[Measurement]) -> dict[Config, list[float]]:
    """Three quantiles in milliseconds, which are infinite for a config that cannot win."""
    return {
        configs[label]: [median(one.times_us) / 1000 if one.status == Status.OK else math.inf] * 3
        for one in measurements
        if (label := as_label(one.config)) in configs
    }


def publish_timings(call: Call, winner: Winner, database: Database) -> None:
    """An imported winner comes without the other configs' times."""
    key = {name: getattr(winner, name) for name in ("gpu", "template", "workload", "triton")}
    timings = timings_of(call.listed, database.measurements(**key, fingerprint=winner.basis.get(MEASURED_AS)))
    own = {call.config_of(winner.config, winner.fingerprint): [winner.time_us / 1000] * 3}
    call.tuner.configs_timings = own | timings


def finish_tuning(call: Call, key: tuple[Any, ...], config: Config, winner: Winner | None, *, was_tuned: bool) -> None:
    """What comes between choosing a new key's config and launching it, wherever the config came from."""
    tuner, knobs = call.tuner, triton.knobs.autotuning
    if len(tuner.configs if TUNES_A_LONE_SURVIVOR else call.pruned) == 1 and not call.options.space:
        return
    named = call.positional | call.kwargs | config.all_kwargs()
    if tuner.user_defined_pre_hook:
        tuner.pre_hook(named, reset_only=True)
    else:
        for name in tuner.reset_to_zero:
            if named.get(name) is not None:
                named[name].zero_()
    if (listener := getattr(knobs, "listener", None)) and (winner or was_tuned):  # Triton 3.6 has none
        listener(
            fn=call.kernel, key=key, best_config=config, configs_timings=tuner.configs_timings,
            duration=tuner.bench_time if was_tuned else None, cache_hit=not was_tuned,
        )  # fmt: skip
    if knobs.print and was_tuned:
        print(
            f"Triton autotuning for function {tuner.base_fn.__name__},\nwith key as {key},\n"
            f"finished after {tuner.bench_time:.2f}s,\nbest config selected: {config};"
        )


def time_in_this_process(call: Call, configs: Iterable[Config]) -> Config:
    """For a call that no worker can take. Its tensors are put back afterwards."""
    assert call.device
    timer, started = call.pruner(), time.monotonic()
    if call.device.type == "cpu":
        timer.do_bench = call.timer or partial(quantiles_of, device=call.device)
    kept = [(writable(one), writable(one).to("cpu", copy=True)) for _, one in tensors_in(call.arguments)]
    try:
        timings = {config: method("_bench")(timer, *call.args, config=config, **call.kwargs) for config in configs}
    finally:
        for tensor, contents in kept:
            tensor.copy_(contents)
    call.tuner.configs_timings, call.tuner.bench_time = timings, time.monotonic() - started
    return min(timings, key=timings.__getitem__)
