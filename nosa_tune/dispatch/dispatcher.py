"""The dispatcher reads the stored winners once, and then answers from memory. It never tunes."""

import math
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable

import triton

from nosa_tune.db.exchange import shipped
from nosa_tune.db.records import Json, Results, Winner
from nosa_tune.db.store import Store
from nosa_tune.dispatch.plan import Choice, Origin, Plan
from nosa_tune.dispatch.schedule import SCHEDULES, MethodName, ScheduleConfig, step_templates
from nosa_tune.errors import DatabaseError, InputError, NotTunedError
from nosa_tune.kernel_templates import TEMPLATES
from nosa_tune.kernel_templates.template import Key, Tunable
from nosa_tune.kernel_templates.workload import Gpu, Workload

FARTHEST = 12.0  # past this distance a winner says less than the default does
MUST_MATCH = ("phase", "head_dim")
SIZES = ("tokens", "batch", "queries", "keys")


class Dispatcher:
    def __init__(self, gpu: Gpu, own: Iterable[Winner] = (), packaged: Iterable[Winner] = ()) -> None:
        self.gpu = gpu
        self._plans: dict[tuple[Workload, MethodName, bool], Plan] = {}
        self._winners: dict[str, list[tuple[Winner, Origin]]] = defaultdict(list)
        for winners, origin in ((own, Origin.DATABASE), (packaged, Origin.SHIPPED)):
            for winner in winners:
                if winner.arch == gpu.arch:
                    self._winners[winner.template].append((winner, origin))

    @classmethod
    def open(cls, gpu: Gpu, db: str | os.PathLike[str] | None = None) -> "Dispatcher":
        """Over the user's database and the shipped configs. A database that cannot be read costs one warning."""
        own = Results()
        try:
            if store := Store.if_any(db):
                own = store.results()
        except DatabaseError as error:
            warnings.warn(f"{error}. Using the shipped or default configs.", stacklevel=3)
        return cls(gpu, own.winners, shipped().winners)

    def plan(self, workload: Workload, method: MethodName, offload: bool, *, strict: bool = False) -> Plan:
        if (plan := self._plans.get((workload, method, offload))) is None:
            plan = assemble(workload, self.gpu, method, offload, lambda tunable: self.choose(tunable, workload))
            self._plans[workload, method, offload] = plan
        if strict and not plan.exact:
            untuned = ", ".join(name for name, choice in plan.choices.items() if not choice.exact)
            raise NotTunedError(
                f"no exact plan for {method} {workload.phase} at {workload.batch} x {workload.keys} tokens "
                f"on {self.gpu.name} ({untuned} not tuned); run `nosa-tune search` for it, or drop strict"
            )
        return plan

    def choose(self, tunable: Tunable, workload: Workload) -> Choice:
        """An exact winner, else the nearest on this GPU, else on its architecture, else the default."""
        key, candidates = tunable.key(workload), []
        for winner, origin in self._winners[tunable.name]:
            gap, foreign = _distance(key, winner.workload), winner.gpu != self.gpu.name
            if gap <= FARTHEST:
                source = Origin.ARCHITECTURE if foreign else Origin.NEAR if gap else origin
                stale = staleness(winner, tunable)
                candidates.append(((foreign, gap, stale is not None), winner, source, stale))
        for _, winner, source, stale in sorted(candidates, key=lambda candidate: candidate[0]):
            try:
                config = tunable.config.parse(winner.config)
            except InputError:
                continue  # tuned for a version of the template with another space
            if config.flaw(workload, self.gpu) is None:
                return Choice(config, source, stale)
        return Choice(tunable.config())


def assemble(
    workload: Workload, gpu: Gpu, method: MethodName, offload: bool, choose: Callable[[Tunable], Choice]
) -> Plan:
    """The plan of the chosen schedule, with a choice for each template that it launches."""
    if workload.phase == "decode":
        choices = {name: choose(TEMPLATES[name]) for name in step_templates(method, offload)}
        return Plan(workload, gpu, method, offload, choices)
    schedule = SCHEDULES[method]
    choices = {schedule.name: choose(schedule)}
    config = choices[schedule.name].config
    assert isinstance(config, ScheduleConfig)
    choices |= {name: choose(TEMPLATES[name]) for name in schedule.templates(config, workload, offload)}
    return Plan(workload, gpu, method, offload, choices)


def staleness(winner: Winner, tunable: Tunable) -> str | None:
    if winner.fingerprint != tunable.fingerprint:
        return "the kernel has changed"
    return None if winner.triton == triton.__version__ else f"tuned with Triton {winner.triton}"


def _distance(wanted: Key, stored: Json) -> float:
    """Doublings between two keys' sizes, plus one for each other thing in which they differ."""
    if wanted.keys() != stored.keys() or any(wanted.get(name) != stored.get(name) for name in MUST_MATCH):
        return math.inf
    return sum(
        abs(math.log2(int(value) / stored[name])) if name in SIZES else value != stored[name]
        for name, value in wanted.items()
    )
