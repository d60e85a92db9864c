"""The calls that a measuring worker answers."""

from collections.abc import Sequence

import torch

from nosa_tune.db.records import Status
from nosa_tune.kernel_templates.template import Config
from nosa_tune.search.subjects import Job, Subject
from nosa_tune.search.timing import time_interleaved
from nosa_tune.search.workers import Failure

# Several templates' studies take turns on the worker, so it keeps the latest subject of each while there is room.
_subjects: dict[str, tuple[Job, Subject]] = {}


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


def verify(name: str, config: Config | None) -> None:
    subject = _subjects[name][1]
    if not (error := subject.error(config)) <= subject.tolerance:
        raise Failure(Status.WRONG, f"relative error {error:.3g}, above {subject.tolerance:g}")


def measure(name: str, config: Config, hopeless_us: float) -> list[float]:
    """Checks the config, which also warms it up, and times it: only briefly if it is that slow."""
    verify(name, config)
    job, subject = _subjects[name]
    run, first_rounds = subject.run(config), min(subject.rounds, 2)
    [times] = time_interleaved([run], first_rounds, job.device)
    if min(times) < hopeless_us and subject.rounds > first_rounds:
        times += time_interleaved([run], subject.rounds - first_rounds, job.device)[0]
    return times


def race(name: str, configs: Sequence[Config | None]) -> list[list[float]]:
    """Times verified configs side by side."""
    job, subject = _subjects[name]
    rounds = 2 * subject.rounds + 1 if job.device.type == "cuda" else 1
    return time_interleaved([subject.run(config) for config in configs], rounds, job.device)
