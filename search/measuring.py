"""The calls that a measuring worker answers."""

from collections.abc import Sequence

import torch

from nosa_tune.db.records import Status
from nosa_tune.kernel_templates.template import Config
from nosa_tune.search.layers import Job
from nosa_tune.search.subjects import Subject
from nosa_tune.search.timing import BALLAST_SECONDS, time_interleaved
from nosa_tune.search.workers import Failure

FEWEST_ROUNDS, MOST_ROUNDS = 4, 100

# Several templates' studies take turns on the worker, so it keeps the latest subject of each while there is room.
_subjects: dict[str, tuple[Job, Subject]] = {}


def start(device: torch.device) -> None:
    torch.empty(1, device=device)


def prepare(job: Job) -> None:
    """Builds the inputs and the reference's answer. A failure here is no candidate's fault."""
    if job.name in _subjects and _subjects[job.name][0] == job:
        return
    _subjects.pop(job.name, None)
    if job.device.type == "cuda":
        torch.cuda.set_device(job.device)
        room = torch.cuda.get_device_properties(job.device).total_memory // 3
        while _subjects and torch.cuda.memory_allocated() > room:
            del _subjects[next(iter(_subjects))]
    _subjects[job.name] = job, job.build()


def _subject(job: Job) -> Subject:
    prepare(job)
    return _subjects[job.name][1]


def verify(job: Job, config: Config | None) -> None:
    subject = _subject(job)
    if not (error := subject.error(config)) <= subject.tolerance:
        raise Failure(Status.WRONG, f"relative error {error:.3g}, above {subject.tolerance:g}")


def measure(job: Job, config: Config, hopeless_us: float) -> list[float]:
    """Checks the config, which also warms it up, and times it: only briefly if it is that slow."""
    verify(job, config)
    subject = _subject(job)
    run, first_rounds = subject.run(config), min(subject.rounds, 2)
    [times] = time_interleaved([run], first_rounds, job.device)
    if min(times) < hopeless_us and subject.rounds > first_rounds:
        times += time_interleaved([run], subject.rounds - first_rounds, job.device)[0]
    return times


def race(job: Job, configs: Sequence[Config | None], seconds: float) -> list[list[float]]:
    """Times verified configs side by side, under a load that lasts about so long. Two rounds warm up."""
    runs = [_subject(job).run(config) for config in configs]
    first = time_interleaved(runs, 1, job.device)
    if job.device.type != "cuda":
        return first
    again = time_interleaved(runs, 1, job.device)  # the first may have captured a graph
    rounds = round(seconds / sum(1e-6 * times[0] + BALLAST_SECONDS for times in again))
    return time_interleaved(runs, min(max(rounds, FEWEST_ROUNDS), MOST_ROUNDS), job.device)
