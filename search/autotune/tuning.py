"""Tuning or checking one launch in the workers, and telling the user how it goes."""

import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch

from nosa_tune.db.evidence import Evidence
from nosa_tune.db.records import Status, Winner
from nosa_tune.errors import SearchError
from nosa_tune.search.autotune import limits
from nosa_tune.search.autotune.arguments import holds_addresses
from nosa_tune.search.autotune.candidates import Candidate
from nosa_tune.search.autotune.decision import Basis, Decision, Idle, Scope, Uncopyable, Untunable
from nosa_tune.search.autotune.launch import Launch
from nosa_tune.search.autotune.moving import (
    LENGTHS_IN_TENSORS,
    constants_in,
    doubted,
    reasons_to_stay,
)
from nosa_tune.search.autotune.replay.call import SentConfig
from nosa_tune.search.autotune.replay.problem import KernelProblem, problem_of
from nosa_tune.search.autotune.replay.snapshot import copied_bytes
from nosa_tune.search.autotune.sources import sources_of
from nosa_tune.search.autotune.stages import after_first_stages
from nosa_tune.search.autotune.summary import say, totals
from nosa_tune.search.core.checking import tensors_in
from nosa_tune.search.core.study import Study
from nosa_tune.search.core.trials import Trials
from nosa_tune.search.core.tuner import Tuner
from nosa_tune.search.core.workers.worker import Result
from nosa_tune.utils import host
from nosa_tune.utils.text import counted, pairs

PROGRESS_SECONDS = 5
SPARE_BYTES = 2 << 30  # for the measuring worker's CUDA context and its ballast
COPIES = 12  # of the arguments, that it may hold while it compares results
HANGS = "it hangs in a worker, as a kernel that waits for another process does"
WRITES_NOTHING = "it has had nothing to do yet, as in a warm-up whose lengths are zero"


def tune(launch: Launch, tuner: Tuner, stored: Winner | None) -> Decision:
    """Finds the key's winner, and stores it."""
    started = time.monotonic()
    count = (
        f"up to {launch.trial_limit}" if launch.trial_limit else str(len(launch.candidates.listed))
    )
    say(f"tuning {launch.title}: {count} configs")
    decision, trials = with_problem(launch, tuner, partial(_search, tuner, stored))

    seconds = time.monotonic() - started
    totals.update(measurements=len(tuner.outcomes))
    outcomes = counted(entry.status for entry in trials.entries.values())
    assert decision.winner
    say(
        f"  chose {pairs(decision.winner.config)}: {decision.winner.time_us:g} µs. Configs: "
        f"{outcomes}; {seconds:.1f} s"
    )
    warn_of_rejected(launch, trials)
    return replace(decision, seconds=seconds)


def first_right(launch: Launch, tuner: Tuner, candidates: Sequence[Candidate]) -> Candidate:
    """Finds the first of these that passes the checks at this call's sizes."""
    say(f"checking {launch.name} for {pairs(launch.sizes or launch.key)}")

    def check(problem: KernelProblem) -> tuple[SentConfig, Trials]:
        study = Study(tuner, tuner.gpus[0], problem)
        right = _explaining(study.trials, lambda: study.first_right(map(problem.sent, candidates)))
        _insist_on_work(launch, study.trials)
        return right, study.trials

    right, trials = with_problem(launch, tuner, check, admitted=candidates)
    warn_of_rejected(launch, trials)
    return next(candidate for candidate in candidates if candidate.items == right.items)


def with_problem(
    launch: Launch,
    tuner: Tuner,
    task: Callable[[KernelProblem], Result],
    admitted: Sequence[Candidate] = (),
) -> Result:
    """Copies the call for the workers, and runs the task on it."""

    def run(launch: Launch) -> Result:
        if tuner.device.type == "cuda":
            torch.cuda.set_device(tuner.device)  # for this thread
        # An autotuned kernel has no launch to fall back on, so it tries.
        if not has_room(launch) and launch.is_plain:
            raise Uncopyable("its arguments are too large to copy")
        with problem_of(launch, admitted) as problem:
            return task(problem)

    if holds_addresses(launch.arguments):
        raise Untunable("its arguments hold addresses, which mean nothing to another process")
    tuner.measure_seconds = launch.options.timeout
    tuner.on_measurement = _Progress(tuner)
    # In a thread, the caller's modes of PyTorch see nothing of the search, and Ctrl-C ends it at
    # once.
    return tuner.in_threads(run, [launch], 1)[0]


def has_room(launch: Launch) -> bool:
    """Whether there is memory for the copies of its arguments that a worker makes."""
    needed = COPIES * copied_bytes(tensor for _, tensor in tensors_in(launch.arguments))
    if launch.device.type == "cpu":
        return needed < host.free_memory()
    if torch.cuda.mem_get_info()[0] < needed + SPARE_BYTES:
        torch.cuda.empty_cache()
    return needed + SPARE_BYTES < torch.cuda.mem_get_info()[0]


def unchecked_in(trials: Trials, config: SentConfig) -> list[str]:
    """Lists the tensors of which the config's check says nothing sure."""
    observed = trials.entries[config].observed
    doubted = observed.shown if observed.doubt else ()
    return sorted({*trials.unchecked, *observed.blank, *doubted})


def _search(tuner: Tuner, stored: Winner | None, problem: KernelProblem) -> tuple[Decision, Trials]:
    launch = problem.launch
    problem, restriction = limits.restricted(problem, tuner)
    problem, dropped = after_first_stages(problem, tuner)
    study = Study(tuner, tuner.gpus[0], problem)
    trials = study.trials
    objection_to = partial(limits.objection_to, problem, tuner)
    winner = _explaining(
        trials, lambda: study.best(launch.trial_limit, stored, objection_to=objection_to)
    )
    _insist_on_work(launch, trials)

    candidate = problem.candidate_at(winner.config)
    assert candidate
    ran_out_of_time = any(entry.status == Status.TIMEOUT for entry in trials.entries.values())
    formulas = launch.following(candidate)
    evidence = Evidence(
        standard=launch.standard,
        sizes=[launch.sizes],
        unchecked=unchecked_in(trials, problem.sent(candidate)),
        tolerance=launch.stored_tolerance,
        measured_as=launch.measured_as,
        trial_limit=launch.trial_limit,
        time_limit=launch.options.timeout if ran_out_of_time else None,
        buckets=launch.bucketed_names,
        restriction=restriction or _why_constants_stay(launch, dropped),
        written={
            name: candidate.listed_as.values.get(name)
            for name in candidate.changes
            if candidate.listed_as
        },
        grid=formulas.changed_axes if formulas else [],
        guards=formulas.guards if formulas else [],
    )
    winner = replace(winner, evidence=evidence, sources=sources_of(launch.kernel.wrapped))
    tuner.store.save(winner)

    measured = {
        problem.candidate_at(entry.config): trials.time(config)
        for config, entry in trials.entries.items()
    }
    times = {other: time_us or float("inf") for other, time_us in measured.items() if other}
    return Decision(
        candidate, Basis.TUNED, winner, scope=launch.scope_of(candidate), times_us=times
    ), trials


def _why_constants_stay(launch: Launch, dropped: list[str]) -> str:
    reasons = [f"{name} stays: it changed the result" for name in dropped]
    if launch.declares_space and not launch.options.space:
        declared = constants_in(launch.candidates.choices)
        unsafe = [name for name in declared if name not in launch.tiles.movable]
        reasons += [
            f"{name} stays: {LENGTHS_IN_TENSORS}"
            for name in unsafe
            if doubted(name, launch.kernel, launch.tiles)
        ]
    elif launch.options.find and not launch.declares_space:
        reasons.append(reasons_to_stay(launch.tiles))
    return "; ".join(filter(None, reasons))


def _explaining(trials: Trials, search: Callable[[], Result]) -> Result:
    """Runs a search. If nothing works, only a wrong result is the kernel's own fault.

    All else may be due to the worker.
    """
    try:
        return search()
    except SearchError as error:
        statuses = {entry.status for entry in trials.entries.values()}
        if Status.WRONG in statuses:
            raise
        if statuses <= {Status.OUT_OF_MEMORY}:  # no config has run
            raise Uncopyable(str(error)) from error
        if Status.TIMEOUT in statuses:
            raise Untunable(HANGS) from error
        raise Untunable(str(error)) from error


def _insist_on_work(launch: Launch, trials: Trials) -> None:
    """Leaves the judging to a later call, if indices of zero may be why nothing was written."""
    if launch.zero_indices and not any(entry.observed.shown for entry in trials.entries.values()):
        launch.history.idle[launch.identity] = Idle(launch.zero_indices)
        raise Untunable(WRITES_NOTHING, Scope.CALL)


def warn_of_rejected(launch: Launch, trials: Trials) -> None:
    faults = Status.WRONG, Status.DISAGREES
    rejected = [
        entry
        for config, entry in trials.entries.items()
        if config.is_listed and entry.status in faults
    ]
    if not rejected or launch.is_plain:
        return
    how = (
        "give another result than the reference"
        if launch.options.reference
        else "disagree with the others"
    )
    warnings.warn(
        f"{len(rejected)} of the {len(launch.candidates.listed)} configs of {launch.name} {how}, "
        "and were not chosen. "
        f"The first is {pairs(rejected[0].config)}: {rejected[0].detail}. "
        "`nosa-tune show --failures` lists them all.",
        stacklevel=1,
    )


class _Progress:
    def __init__(self, tuner: Tuner) -> None:
        self._outcomes = tuner.outcomes
        self._last_spoke = time.monotonic()

    def __call__(self) -> None:
        if time.monotonic() > self._last_spoke + PROGRESS_SECONDS:
            self._last_spoke = time.monotonic()
            say(f"  {len(self._outcomes)} measured")
