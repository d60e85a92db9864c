"""Tuning one call, and telling the user how it goes."""

import math
import time
import warnings

import torch
from triton import Config

from nosa_tune.basics.text import counted, pairs
from nosa_tune.db.records import Status, Winner
from nosa_tune.search.autotune.call import Call
from nosa_tune.search.autotune.naming import as_label, label_of
from nosa_tune.search.autotune.problem import problem_of
from nosa_tune.search.autotune.summary import say, totals
from nosa_tune.search.core.ledger import Ledger
from nosa_tune.search.core.study import Study
from nosa_tune.search.core.tuner import Tuner

PROGRESS_SECONDS = 5
SPARE_BYTES = 2 << 30  # for the measuring worker's CUDA context and its ballast
COPIES = 8  # of the arguments, that it may hold while it compares results


def trials_for(call: Call) -> int:
    """The configs that must be known before a winner counts, beyond the listed ones' being measured."""
    return len(call.listed) + min(call.options.trials, len(call.widened)) if call.options.widen else 0


def tune(call: Call, tuner: Tuner, stored: Winner | None) -> Winner:
    started = spoke = time.monotonic()
    held = call.config_with(stored.config) if stored else None
    widened = call.widened if call.options.widen else {}
    if held and label_of(held) not in call.listed:
        widened = widened | {label_of(held): held}
    goal = trials_for(call) or len(call.listed)
    say(f"tuning {call.name} for {pairs(call.key)}: {goal} configs")

    def search(call: Call) -> tuple[Winner, Ledger]:
        if on_gpu := tuner.device.type == "cuda":
            torch.cuda.set_device(tuner.device)  # for this thread
        with problem_of(call, widened) as problem:
            if on_gpu:
                _make_room(sum(region.size for region in problem.snapshot.regions))
            study = Study(tuner, tuner.gpus[0], problem)

            def progress() -> None:
                nonlocal spoke
                if time.monotonic() > spoke + PROGRESS_SECONDS:
                    spoke = time.monotonic()
                    say(f"  {len(study.ledger.entries)} of {goal}")

            tuner.on_measurement, tuner.measure_seconds = progress, call.options.timeout
            return study.run(trials_for(call), stored), study.ledger

    # In a thread, the caller's modes of PyTorch see nothing of the search, and Ctrl-C ends it at once.
    [(winner, ledger)] = tuner.in_threads(search, [call], 1)
    call.tuner.bench_time = seconds = time.monotonic() - started
    call.tuner.configs_timings = _timings(call.listed | widened, ledger)
    totals.update(tuned=1, measurements=len(tuner.outcomes), milliseconds=round(1000 * seconds))
    outcomes = counted(one.status for one in ledger.entries.values())
    say(f"  chose {pairs(winner.config)}: {winner.time_us:g} µs. Configs: {outcomes}; {seconds:.1f} s")
    _warn_of_wrong_results(call, ledger)
    return winner


def _make_room(argument_bytes: int) -> None:
    if torch.cuda.mem_get_info()[0] < COPIES * argument_bytes + SPARE_BYTES:
        torch.cuda.empty_cache()


def _timings(configs: dict[str, Config], ledger: Ledger) -> dict[Config, list[float]]:
    """As Triton keeps them: three quantiles in milliseconds, which are infinite for a config that cannot win."""
    return {configs[label]: [(ledger.time(label) or math.inf) / 1000] * 3 for label in ledger.entries}


def _warn_of_wrong_results(call: Call, ledger: Ledger) -> None:
    faults = Status.WRONG, Status.DISAGREES
    if bad := [one for one in ledger.entries.values() if one.status in faults and as_label(one.config) in call.listed]:
        how = "give another result than the reference" if call.options.reference else "disagree with the others"
        warnings.warn(
            f"{len(bad)} of the {len(call.listed)} configs of {call.name} {how}, and were not chosen. "
            f"The first is {pairs(bad[0].config)}; `nosa-tune show --failures` lists them all.",
            stacklevel=1,
        )
