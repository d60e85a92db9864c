"""Tuning or checking one call in the workers, and telling the user how it goes."""

import json
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from triton import Config

from nosa_tune.db.records import Json, Status, Winner
from nosa_tune.errors import SearchError
from nosa_tune.search.autotune.arguments import holds_addresses
from nosa_tune.search.autotune.as_triton import timings_of
from nosa_tune.search.autotune.call import Call
from nosa_tune.search.autotune.database import HARMFUL
from nosa_tune.search.autotune.naming import BLANK, BUDGET, MEASURED_AS, as_label, blank_in, label_of
from nosa_tune.search.autotune.replay.problem import problem_of
from nosa_tune.search.autotune.replay.snapshot import copied_bytes
from nosa_tune.search.autotune.sources import sources_of
from nosa_tune.search.autotune.summary import say, totals
from nosa_tune.search.core.checking import tensors_in
from nosa_tune.search.core.study import Study
from nosa_tune.search.core.trials import TIME_LIMIT, Trials
from nosa_tune.search.core.tuner import Tuner
from nosa_tune.search.core.workers.worker import Result
from nosa_tune.utils import host
from nosa_tune.utils.text import counted, pairs

PROGRESS_SECONDS = 5
SPARE_BYTES = 2 << 30  # for the measuring worker's CUDA context and its ballast
COPIES = 8  # of the arguments, that it may hold while it compares results


class Unreplayable(Exception):
    """No worker can launch the call, which says nothing against any config."""


def tune(call: Call, tuner: Tuner, stored: Winner | None) -> Winner:
    started = time.monotonic()
    held = stored and call.config_of(stored.config, stored.fingerprint)
    goal = call.budget or len(call.listed)
    say(f"tuning {call.title}: {'up to ' * call.searches}{goal} configs")

    def search(study: Study) -> Winner:
        winner = study.best(call.budget, stored)
        basis: Json = {MEASURED_AS: call.measured_as, BUDGET: call.budget}
        if any(one.status == Status.TIMEOUT for one in study.trials.entries.values()):
            basis[TIME_LIMIT] = call.options.timeout
        if blank := study.trials.entries[as_label(winner.config)].evidence.get(BLANK):
            basis[BLANK] = blank
        tuner.store.save(winner := replace(winner, basis=basis, sources=sources_of(call.tuner.fn)))
        return winner

    winner, trials = with_study(call, tuner, [held] if held else [], goal, search)
    call.tuner.bench_time = seconds = time.monotonic() - started
    tried = {label: call.variations.config_at(one.config) for label, one in trials.entries.items()}
    call.tuner.configs_timings = timings_of(tried | call.listed, trials.entries.values())
    totals.update(tuned=1, measurements=len(tuner.outcomes), milliseconds=round(1000 * seconds))
    outcomes = counted(one.status for one in trials.entries.values())
    say(f"  chose {pairs(winner.config)}: {winner.time_us:g} µs. Configs: {outcomes}; {seconds:.1f} s")
    return winner


def first_right(call: Call, configs: Sequence[Config], tuner: Tuner) -> tuple[Config, frozenset[str]]:
    """The first of these that passes the checks, and the tensors that had no data for them."""
    say(f"checking {call.name}" + f" for {pairs(call.exact_key)}" * (not call.is_plain))
    labels = {label_of(config): config for config in configs}

    def check(study: Study) -> str:
        return study.first_right([study.problem.parse(json.loads(label)) for label in labels])

    label, trials = with_study(call, tuner, configs, len(labels), check)
    return labels[label], blank_in(trials.entries[label].evidence)


def has_room(call: Call) -> bool:
    """For the copies of its arguments that a worker makes."""
    needed = COPIES * copied_bytes(tensor for _, tensor in tensors_in(call.arguments))
    if call.device == torch.device("cpu"):
        return needed < host.free_memory()
    if torch.cuda.mem_get_info()[0] < needed + SPARE_BYTES:
        torch.cuda.empty_cache()
    return needed + SPARE_BYTES < torch.cuda.mem_get_info()[0]


def with_study(
    call: Call, tuner: Tuner, borrowed: Sequence[Config], goal: int, task: Callable[[Study], Result]
) -> tuple[Result, Trials]:
    if holds_addresses(call.arguments):
        raise Unreplayable("its arguments hold addresses, which mean nothing to another process")
    spoke, studies = time.monotonic(), list[Study]()

    def progress() -> None:
        nonlocal spoke
        if time.monotonic() > spoke + PROGRESS_SECONDS:
            spoke = time.monotonic()
            say(f"  {len(studies[0].trials.entries)} of {goal}")

    def run(call: Call) -> Result:
        if tuner.device.type == "cuda":
            torch.cuda.set_device(tuner.device)  # for this thread
        if not has_room(call) and call.is_plain:  # an autotuned kernel has no launch to fall back on, so it tries
            raise Unreplayable("its arguments are too large to copy")
        with problem_of(call, borrowed) as problem:
            studies.append(Study(tuner, tuner.gpus[0], problem))
            return task(studies[0])

    tuner.on_measurement, tuner.measure_seconds = progress, call.options.timeout
    try:  # In a thread, the caller's modes of PyTorch see nothing of the search, and Ctrl-C ends it at once.
        [result] = tuner.in_threads(run, [call], 1)
    except SearchError as error:
        if studies and any(one.status in HARMFUL for one in studies[0].trials.entries.values()):
            raise
        raise Unreplayable(error) from error
    if not call.is_plain:
        _warn(call, studies[0].trials)
    return result, studies[0].trials


def _warn(call: Call, trials: Trials) -> None:
    faults = Status.WRONG, Status.DISAGREES
    if bad := [one for one in trials.entries.values() if one.status in faults and as_label(one.config) in call.listed]:
        how = "give another result than the reference" if call.options.reference else "disagree with the others"
        warnings.warn(
            f"{len(bad)} of the {len(call.listed)} configs of {call.name} {how}, and were not chosen. "
            f"The first is {pairs(bad[0].config)}: {bad[0].detail}. `nosa-tune show --failures` lists them all.",
            stacklevel=1,
        )
    if unchecked := [name for name in trials.unchecked if name not in call.state.unchecked]:
        call.state.unchecked.update(unchecked)
        warnings.warn(
            f"{', '.join(unchecked)} of {call.name} went unchecked: no one result is that of most configs, as with "
            "partial sums and scratch space. The fastest config was taken. A reference would settle it.",
            stacklevel=1,
        )
