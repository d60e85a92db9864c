"""`nosa-tune run --check`: whether a launch's winner is right, and as fast as it was."""

from functools import partial
from pathlib import Path

from nosa_tune.db.records import Status, Winner
from nosa_tune.errors import SearchError
from nosa_tune.search.autotune import findings, session, tuning
from nosa_tune.search.autotune.candidates import Candidate
from nosa_tune.search.autotune.decision import Untunable
from nosa_tune.search.autotune.exports import Exports
from nosa_tune.search.autotune.findings import Finding, Verdict
from nosa_tune.search.autotune.launch import Launch
from nosa_tune.search.autotune.replay.call import SentConfig
from nosa_tune.search.autotune.replay.problem import KernelProblem
from nosa_tune.search.core.study import Study
from nosa_tune.search.core.tuner import Tuner

SLOWER = 1.1
NOISE_US = 2.0


def report(launch: Launch, verdict: Verdict, detail: str = "") -> None:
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
    return verdict in (Verdict.PASS, Verdict.UNCHECKED)


def _judge(launch: Launch, winner: Winner, candidate: Candidate) -> tuple[Verdict, str]:
    if launch.is_plain and candidate.listed_as is None:  # the launch as written is its own standard
        return Verdict.PASS, ""
    if launch.is_captured:
        return Verdict.UNCHECKED, "unchecked: its first launch is in a CUDA graph's capture"
    # It is measured into a database of its own, so that no earlier result can stand in.
    scratch = session.current().database(Path(str(launch.options.check), "measurements.db"))
    try:
        with session.current().tuner(scratch, launch.device) as tuner:
            return tuning.with_problem(
                launch, tuner, partial(_measure, tuner, winner, candidate), [candidate]
            )
    except (Untunable, SearchError) as error:
        return Verdict.UNCHECKED, f"unchecked: {error}"


def _measure(
    tuner: Tuner, winner: Winner, candidate: Candidate, problem: KernelProblem
) -> tuple[Verdict, str]:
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
            return Verdict.NO_WINNER, "its winner is not used at these sizes"
        if entry.status in (Status.WRONG, Status.DISAGREES) or study.trials.ranking():
            tuning.warn_of_rejected(launch, study.trials)
            return Verdict.FAULT, f"wrong: {entry.detail}"
        raise

    if slowdown := _slowdown(study, launch, winner, config):
        return Verdict.FAULT, slowdown
    observed = study.trials.entries[config].observed
    if unchecked := tuning.unchecked_in(study.trials, config):
        return (
            Verdict.UNCHECKED,
            f"unchecked: nothing shows that its {', '.join(unchecked)} is right",
        )
    if not observed.shown:
        return Verdict.UNCHECKED, "unchecked: it wrote nothing"
    if len(study.trials.entries) == 1 and not launch.options.reference:
        return (
            Verdict.UNCHECKED,
            "unchecked: it has no reference, and no other config to be compared with",
        )
    return Verdict.PASS, ""


def _slowdown(study: Study, launch: Launch, winner: Winner, config: SentConfig) -> str | None:
    """Against the default, and against its own stored time if that was for such a call."""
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
    return f"slower: {now:.1f} µs, against {bound:.1f}" if now > SLOWER * bound + NOISE_US else None
