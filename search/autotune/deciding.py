"""Which config a launch gets: a stored, newly tuned or borrowed winner, or the one as written.

Whatever goes wrong on the way, the launch still runs. Only a reference that cannot be met stops it.
"""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from nosa_tune.db.evidence import Standard
from nosa_tune.db.records import Status, Winner
from nosa_tune.errors import InputError, NotTunedError, SearchError
from nosa_tune.search.autotune import gate, in_process, session, summary, tuning
from nosa_tune.search.autotune.arguments import holds_addresses
from nosa_tune.search.autotune.candidates import Candidate
from nosa_tune.search.autotune.decision import Basis, Decision, Scope, Uncopyable, Untunable
from nosa_tune.search.autotune.findings import CheckStatus
from nosa_tune.search.autotune.launch import Launch
from nosa_tune.search.autotune.stored import Held, Stored
from nosa_tune.search.core.tuner import Tuner

MOST_KEYS = 16  # of one plain kernel that a process tunes, in case its sizes never repeat
MOST_CHECKS = 32  # of one plain kernel's winners at other sizes, for the same reason
# The launches that wait for a key's first real work. Each has to read the GPU's memory.
MOST_IDLE_LAUNCHES = 1024


def decide(launch: Launch) -> Decision:
    if not (launch.has_a_choice or launch.options.winners):
        return Decision(launch.candidates.default, Basis.AS_WRITTEN)
    stored = Stored(launch)
    try:
        decision = _decide(launch, stored)
    except Untunable as obstacle:
        if launch.options.reference and obstacle.scope != Scope.CALL:
            raise SearchError(
                f"{launch.name} cannot be checked against its reference: {obstacle}"
            ) from obstacle
        decision = _untuned(launch, stored, str(obstacle), obstacle.scope)
    except (InputError, NotTunedError):
        raise
    except Exception as error:  # tuning is a favour, and must not end the program
        if launch.options.reference:
            raise
        decision = _untuned(launch, stored, str(error).partition("\n")[0], Scope.KEY)
    if decision.scope != Scope.CALL and (launch.has_a_choice or decision.winner):
        summary.count(decision)
    _warn_of_unchecked(launch, decision.winner)
    return decision


def _decide(launch: Launch, stored: Stored) -> Decision:
    _wait_while_idle(launch)
    is_within_limit = launch.history.place_of(launch.identity) < MOST_KEYS or not launch.is_plain
    may_tune = launch.may_tune and is_within_limit
    held = stored.own()
    if launch.options.check and launch.may_use_workers:
        return _gated(launch, stored, held, is_within_limit=is_within_limit)
    if held and held.is_usable and not (may_tune and _could_improve(launch, held.winner)):
        if launch.may_tune and stored.database.path.exists():
            stored.keep_exported()
        return _from_winner(launch, stored, held)
    if not launch.has_a_choice:
        return Decision(launch.candidates.default, Basis.AS_WRITTEN)
    if may_tune:
        return _tuned(launch, stored)

    reason = (
        "tuning is off"
        if is_within_limit
        else f"{MOST_KEYS} of its keys have been tuned in this process"
    )
    if held and not held.is_usable:
        reason += f", and its winner is stale: {_why_unusable(held)}"
    return _borrowed(launch, stored, reason)


def _could_improve(launch: Launch, winner: Winner) -> bool:
    """Whether a search would now be allowed more than the winner's was, or judge otherwise."""
    evidence = winner.evidence
    if evidence is None:
        return True
    return (
        evidence.trial_limit < launch.trial_limit
        or (evidence.time_limit or math.inf) < launch.options.timeout
        or (bool(evidence.sizes) and evidence.tolerance != launch.stored_tolerance)
    )


def _why_unusable(held: Held) -> str:
    return held.stale or "its config is not one that this launch may run"


def _tuned(launch: Launch, stored: Stored) -> Decision:
    if stored.has_only_hung():
        raise Untunable(tuning.HANGS)
    try:
        with _workers(launch, stored) as tuner:
            held = stored.own()  # another thread or process may have tuned it meanwhile
            if not (held and held.is_usable) or _could_improve(launch, held.winner):
                stored.keep_exported()
                return tuning.tune(launch, tuner, held.winner if held else None)
    except Uncopyable as obstacle:
        if launch.is_plain or launch.options.reference:
            raise
        _warn_once(launch, f"{launch.name} is timed in this process, unchecked: {obstacle}")
        return in_process.fastest(launch, _harmless_first(stored, launch.candidates.listed))
    return _from_winner(launch, stored, held)


def _from_winner(launch: Launch, stored: Stored, held: Held) -> Decision:
    """Uses the key's own winner, which may have been checked at other sizes than this call's."""
    winner, candidate, _ = held
    assert candidate
    decision = Decision(candidate, Basis.STORED, winner, scope=launch.scope_of(candidate))
    shares_a_bucket = bool(winner.evidence and winner.evidence.buckets) or bool(
        launch.options.buckets
    )
    needs_a_check = decision.scope == Scope.SIZES or (
        shares_a_bucket and not launch.is_plain and bool(stored.harmful)
    )
    if not needs_a_check or stored.has_seen_these_sizes(winner):
        return decision

    times = stored.times_in_search_of(winner)
    others = sorted(launch.candidates.listed, key=lambda other: times.get(other, math.inf))
    fallbacks = [
        Decision(other, Basis.AS_WRITTEN, reason="its winner is wrong at these sizes")
        for other in others
    ]
    try:
        return _first_right(launch, stored, [decision, *fallbacks])
    except SearchError:
        if not (launch.may_tune and launch.trial_limit):
            raise
        # A config that is right here may lie elsewhere in its space.
        with _workers(launch, stored) as tuner:
            return tuning.tune(launch, tuner, winner)


def _borrowed(
    launch: Launch, stored: Stored, reason: str, *, shunned: Candidate | None = None
) -> Decision:
    """Takes the nearest key's winner, or else a listed config. Any that did harm comes last."""
    options = [
        Decision(held.candidate, Basis.BORROWED, held.winner)
        for held in stored.nearest()
        if held.candidate
    ]
    options = options[:1] if launch.is_plain else options
    options += [
        Decision(candidate, Basis.AS_WRITTEN, reason=reason)
        for candidate in launch.candidates.listed
    ]
    options = [
        option for option in options if option.candidate not in {shunned, *launch.refused}
    ] or options[-1:]
    if not launch.is_plain:
        options.sort(key=lambda option: option.candidate.values in stored.harmful)

    first = options[0]
    scope = launch.scope_of(first.candidate)
    if scope == Scope.SIZES or (stored.harmful and not launch.is_plain):
        return _first_right(launch, stored, [replace(first, scope=scope), *options[1:]])
    return first


def _first_right(launch: Launch, stored: Stored, options: Sequence[Decision]) -> Decision:
    """Takes the first option that passes its checks at this call's sizes."""
    if not launch.may_use_workers:
        return options[0]
    by_candidate = {option.candidate: option for option in reversed(options)}
    candidates = [*dict.fromkeys(option.candidate for option in options)]
    candidates = [candidate for candidate in candidates if candidate not in launch.refused]

    chosen = _known_right(launch, stored, candidates)
    if chosen is None:
        if launch.is_plain and launch.history.checks >= MOST_CHECKS:
            raise Untunable(
                f"{MOST_CHECKS} of its sizes have been checked in this process", Scope.SIZES
            )
        if launch.is_captured and not (launch.options.reference or launch.is_plain):
            listed = [
                candidate for candidate in candidates if launch.scope_of(candidate) == Scope.KEY
            ]
            return replace(by_candidate[_harmless_first(stored, listed)[0]], scope=Scope.CALL)
        launch.history.checks += 1
        with _workers(launch, stored) as tuner:
            chosen = tuning.first_right(launch, tuner, candidates)
            winner = by_candidate[chosen].winner
            if winner:
                stored.note_these_sizes(winner)
    is_for_these_sizes = Scope.SIZES in (options[0].scope, launch.scope_of(chosen))
    return replace(by_candidate[chosen], scope=Scope.SIZES if is_for_these_sizes else Scope.KEY)


def _known_right(
    launch: Launch, stored: Stored, candidates: Sequence[Candidate]
) -> Candidate | None:
    """Finds the first that the database shows to be right here, with all before it wrong."""
    known = stored.measurements(launch.key, launch.measured_as)
    vote_is_complete = launch.standard == Standard.REFERENCE or known.keys() >= {
        *launch.candidates.listed
    }
    for candidate in candidates:
        if candidate not in known or not vote_is_complete:
            return None
        if known[candidate].status == Status.OK:
            return candidate if known[candidate].observed.shown else None
    return None


def _gated(launch: Launch, stored: Stored, held: Held | None, *, is_within_limit: bool) -> Decision:
    """Decides for `run --check`. A winner that fails is not launched."""
    gate.report_unreadable(launch, stored.exports)
    if held and held.candidate and held.is_usable:
        if gate.may_launch(launch, held.winner, held.candidate):
            return Decision(
                held.candidate, Basis.STORED, held.winner, scope=launch.scope_of(held.candidate)
            )
        if launch.is_plain:
            raise Untunable("its winner did not pass the check", launch.scope_of(held.candidate))
        return _borrowed(
            launch, stored, "its winner did not pass the check", shunned=held.candidate
        )

    if held:
        gate.report(launch, CheckStatus.FAULT, f"stale: {_why_unusable(held)}")
    elif not is_within_limit:
        gate.report(launch, CheckStatus.NO_WINNER, f"only its first {MOST_KEYS} keys are tuned")
    elif launch.is_plain:
        obstacle = _lasting_obstacle(launch, stored)
        if obstacle:
            gate.report(launch, CheckStatus.NO_WINNER, obstacle)
        elif launch.has_a_choice:
            gate.report(launch, CheckStatus.FAULT, "missing")
    elif launch.has_a_choice:
        gate.report(launch, CheckStatus.FAULT, "missing")
    return _borrowed(launch, stored, "it has no fresh winner")


def _lasting_obstacle(launch: Launch, stored: Stored) -> str | None:
    """Says why tuning would have left this plain launch without a winner, if it would."""
    if launch.is_captured:
        return "it was in a CUDA graph's capture"
    if holds_addresses(launch.arguments) or not tuning.has_room(launch):
        return "it cannot be copied to a worker"
    if launch.candidates.default.values in stored.harmful:
        return "it fails in a worker"
    known = stored.measurements(launch.key, launch.measured_as).get(launch.candidates.default)
    return "it writes nothing" if known and not known.observed.shown else None


def _untuned(launch: Launch, stored: Stored, reason: str, scope: Scope) -> Decision:
    if not launch.is_plain:  # whose reason is in the table
        _warn_once(launch, f"{launch.name} runs untuned and unchecked: {reason}")
    candidates = [
        candidate for candidate in launch.candidates.listed if candidate not in launch.refused
    ]
    return Decision(
        _harmless_first(stored, candidates)[0], Basis.AS_WRITTEN, reason=reason, scope=scope
    )


def _harmless_first(stored: Stored, candidates: Sequence[Candidate]) -> list[Candidate]:
    """Leaves out those that have crashed, hung or been wrong, unless all have."""
    harmless = [candidate for candidate in candidates if candidate.values not in stored.harmful]
    return harmless or list(candidates)


def _wait_while_idle(launch: Launch) -> None:
    """Puts tuning off while a warm-up's lengths are all zero, since that shows nothing."""
    idle = launch.history.idle.get(launch.identity)
    if idle is None or launch.is_captured:
        return
    if idle.zero_indices != launch.zero_indices:
        del launch.history.idle[launch.identity]
        return
    idle.launches += 1
    is_hopeless = idle.launches >= MOST_IDLE_LAUNCHES and not launch.options.reference
    raise Untunable(tuning.WRITES_NOTHING, Scope.KEY if is_hopeless else Scope.CALL)


@contextmanager
def _workers(launch: Launch, stored: Stored) -> Iterator[Tuner]:
    if launch.is_captured and launch.is_plain:
        raise Untunable("it was in a CUDA graph's capture", Scope.CALL)
    if launch.is_captured:
        raise NotTunedError(
            f"{launch.name} cannot be tuned or checked while a CUDA graph is captured; "
            "call it once with these sizes before the capture"
        )
    with session.current().tuner(stored.database, launch.device) as tuner:
        yield tuner


def _warn_of_unchecked(launch: Launch, winner: Winner | None) -> None:
    if launch.is_plain or not (winner and winner.evidence and winner.evidence.unchecked):
        return
    if launch.standard == Standard.REFERENCE:
        cause = (
            "no config matched the reference in every element and on redrawn data, "
            "or the results were all zeros."
        )
    else:
        cause = (
            "no one result is that of most configs, as with partial sums and scratch space. "
            "The fastest config was taken. A reference would settle it."
        )
    _warn_once(
        launch, f"{', '.join(winner.evidence.unchecked)} of {launch.name} went unchecked: {cause}"
    )


def _warn_once(launch: Launch, message: str) -> None:
    if message not in launch.history.warnings:
        launch.history.warnings.add(message)
        warnings.warn(message, stacklevel=1)
