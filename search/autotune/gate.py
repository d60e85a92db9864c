"""`nosa-tune run --check`: whether a launch's winner is right, and as fast as it was."""

from functools import partial
from pathlib import Path

from nosa_tune.db.records import Status, Winner
from nosa_tune.errors import SearchError
from nosa_tune.search.autotune import findings, session, tuning
from nosa_tune.search.autotune.candidates import Candidate
from nosa_tune.search.autotune.decision import Untunable
from nosa_tune.search.autotune.exports import Exports
from nosa_tune.search.autotune.findings import CheckStatus, Finding
from nosa_tune.search.autotune.launch import Launch
from nosa_tune.search.autotune.replay.call import SentConfig
from nosa_tune.search.autotune.replay.problem import KernelProblem
from nosa_tune.search.core.study import Study
from nosa_tune.search.core.timing import is_slower
from nosa_tune.search.core.tuner import Tuner


def report(launch: Launch, verdict: CheckStatus, detail: str = "") -> None:
    findings.add(
        Path(str(launch.options.check)),
        Finding(launch.title, verdict, detail, str(launch.identity)),
    )


def report_unreadable(launch: Launch, exports: Exports) -> None:
    findings.add_unreadable(Path(str(launch.options.check)), exports.faults)


def may_launch(launch: Launch, winner: Winner, candidate: Candidate) -> bool:
    """Reports the winner's verdict.

    One that could not be checked still runs, as it would in production.
    """
    verdict, detail = _judge(launch, winner, candidate)
    report(launch, verdict, detail)
    return verdict in (CheckStatus.PASS, CheckStatus.UNCHECKED)


def _judge(launch: Launch, winner: Winner, candidate: Candidate) -> tuple[CheckStatus, str]:
    if launch.is_plain and candidate.listed_as is None:  # the launch as written is its own standard
        return CheckStatus.PASS, ""
    if launch.is_captured:
        return CheckStatus.UNCHECKED, "unchecked: its first launch is in a CUDA graph's capture"
    # It is measured into a database of its own, so that no earlier result can stand in.
    scratch = session.current().database(Path(str(launch.options.check), "measurements.db"))
    try:
        with session.current().tuner(scratch, launch.device) as tuner:
            return tuning.with_problem(
                launch, tuner, partial(_measure, tuner, winner, candidate), [candidate]
            )
    except (Untunable, SearchError) as error:
        return CheckStatus.UNCHECKED, f"unchecked: {error}"


def _measure(
    tuner: Tuner, winner: Winner, candidate: Candidate, problem: KernelProblem
) -> tuple[CheckStatus, str]:
    launch = problem.launch
    study = Study(tuner, tuner.gpus[0], problem)
    config = problem.sent(candidate)
    try:
        study.first_right([config])
    except SearchError:
        if config not in study.trials.entries:
            raise
        entry = study.trials.entries[config]
        was_right_here = winner.evidence is not None and launch.sizes in winner.evidence.sizes
        if launch.is_plain and launch.checked_moves(candidate) and not was_right_here:
            return CheckStatus.NO_WINNER, "its winner is not used at these sizes"
        if entry.status in (Status.WRONG, Status.DISAGREES) or study.trials.ranking():
            tuning.warn_of_rejected(launch, study.trials)
            return CheckStatus.FAULT, f"wrong: {entry.detail}"
        raise

    slowdown = _slowdown(study, launch, winner, config)
    if slowdown:
        return CheckStatus.FAULT, slowdown
    observed = study.trials.entries[config].observed
    unchecked = tuning.unchecked_in(study.trials, config)
    if unchecked:
        return (
            CheckStatus.UNCHECKED,
            f"unchecked: nothing shows that its {', '.join(unchecked)} is right",
        )
    if not observed.shown:
        return CheckStatus.UNCHECKED, "unchecked: it wrote nothing"
    if len(study.trials.entries) == 1 and not launch.options.reference:
        return (
            CheckStatus.UNCHECKED,
            "unchecked: it has no reference, and no other config to be compared with",
        )
    return CheckStatus.PASS, ""


def _slowdown(study: Study, launch: Launch, winner: Winner, config: SentConfig) -> str | None:
    """Says if it is slower than the default, or than its stored time for such a call."""
    # The interpreter's times say nothing.
    if launch.device.type == "cpu" and not launch.hooks.do_bench:
        return None
    default = study.problem.starting_points()[0]
    now, *bounds = study.trialler.time_again(
        [config, default] if study.trials.time(default) else [config]
    )
    if winner.evidence and winner.evidence.measured_as == launch.measured_as:
        bounds.append(winner.time_us)
    bound = min(bounds, default=now)
    return f"slower: {now:.1f} µs, against {bound:.1f}" if is_slower(now, bound) else None
