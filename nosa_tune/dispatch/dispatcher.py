"""The dispatcher reads the stored winners once, and then answers from memory. It never tunes."""

import math
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import triton

from nosa_tune.db.exchange import shipped
from nosa_tune.db.records import Json, Results, Winner
from nosa_tune.db.store import Store
from nosa_tune.dispatch.plan import Choice, Origin, Plan
from nosa_tune.dispatch.schedule import Recipe
from nosa_tune.errors import DatabaseError, InputError, NotTunedError
from nosa_tune.kernel_templates import TEMPLATES
from nosa_tune.kernel_templates.template import Key, Tunable
from nosa_tune.kernel_templates.workload import OPTIONAL, Gpu, Workload

FARTHEST = 12.0  # past this distance a winner says less than the default does
MUST_MATCH = ("phase", "head_dim", "quantization")
SIZES = ("tokens", "batch", "queries", "keys")


class Dispatcher:
    def __init__(self, gpu: Gpu, own: Iterable[Winner] = (), packaged: Iterable[Winner] = ()) -> None:
        self.gpu = gpu
        self._plans: dict[tuple[Workload, str, bool], Plan] = {}
        self._winners: dict[str, list[tuple[Winner, Origin]]] = defaultdict(list)
        self._exact: dict[tuple[object, ...], list[tuple[Winner, Origin]]] = defaultdict(list)
        for winners, origin in ((own, Origin.DATABASE), (packaged, Origin.SHIPPED)):
            for winner in winners:
                if winner.arch == gpu.arch:
                    self._winners[winner.template].append((winner, origin))
                    self._exact[winner.identity].append((winner, origin))

    @classmethod
    def open(cls, gpu: Gpu, db: str | os.PathLike[str] | None = None) -> "Dispatcher":
        """Over the user's database and the shipped configs. A database that cannot be read costs one warning."""
        own = Results((), ())
        try:
            if store := Store.if_any(db):
                own = store.results()
        except DatabaseError as error:
            warnings.warn(f"{error}. Using the shipped or default configs.", stacklevel=3)
        return cls(gpu, own.winners, shipped().winners)

    def plan(self, workload: Workload, method: Recipe, offload: bool, *, strict: bool = False) -> Plan:
        if (plan := self._plans.get((workload, method.name, offload))) is None:
            plan = assemble(workload, self.gpu, method, offload, lambda tunable: self.choose(tunable, workload))
            self._plans[workload, method.name, offload] = plan
        if strict and not plan.exact:
            untuned = ", ".join(name for name, choice in plan.choices.items() if not choice.exact)
            decode = workload.phase == "decode"
            cached = f" --cached {workload.keys - workload.queries}" * (workload.keys > workload.queries)
            size = f"{workload.keys} --decode" if decode else f"{workload.queries}{cached}"
            flags = f"--method {method.name} --{'no-' * (not offload)}offload --batch {workload.batch} --seqlen {size}"
            raise NotTunedError(
                f"no exact plan for {method.name} {workload.phase} at {workload.batch} x {workload.keys} tokens "
                f"on {self.gpu.name} ({untuned} not tuned); run `nosa-tune search {flags}` "
                "with the same model, budget, dtype and quantization, or drop strict"
            )
        return plan

    def choose(self, tunable: Tunable, workload: Workload) -> Choice:
        """An exact winner, else the nearest on this GPU, else on its architecture, else the default."""
        for winner, source in self._candidates(tunable, tunable.key(workload)):
            try:
                config = tunable.config.parse(winner.config)
            except InputError:
                continue  # tuned for a version of the template with another space
            if config.flaw(workload, self.gpu) is None:
                return Choice(config, source, staleness(winner, tunable))
        return Choice(tunable.config())

    def _candidates(self, tunable: Tunable, key: Key) -> Iterator[tuple[Winner, Origin]]:
        """The best first. Of two that are equally close, a fresh one is better."""
        exact = self._exact.get((self.gpu.name, tunable.name, frozenset(key.items())), [])
        yield from sorted(exact, key=lambda candidate: staleness(candidate[0], tunable) is not None)
        ranked = [
            ((winner.gpu != self.gpu.name, gap, staleness(winner, tunable) is not None), winner)
            for winner, _ in self._winners[tunable.name]
            if (gap := _distance(key, winner.workload)) <= FARTHEST
        ]
        for (foreign, _, _), winner in sorted(ranked, key=lambda candidate: candidate[0]):
            yield winner, Origin.ARCHITECTURE if foreign else Origin.NEAR


def assemble(
    workload: Workload, gpu: Gpu, method: Recipe, offload: bool,
    choose: Callable[[Tunable], Choice] = lambda tunable: Choice(tunable.config()),
) -> Plan:  # fmt: skip
    """The plan of the chosen schedule, with a choice for each template that it launches. By default, the defaults."""
    choices = {method.schedule.name: choose(method.schedule)} if workload.phase == "prefill" else {}
    plan = Plan(workload, gpu, method.name, offload, choices)
    for template in method.templates(workload, offload, plan.schedule if choices else None):
        choices[template.name] = choose(TEMPLATES[template.name])
    return plan


def staleness(winner: Winner, tunable: Tunable) -> str | None:
    if winner.fingerprint != tunable.fingerprint:
        return "the kernel has changed"
    return None if triton.__version__ in winner.tritons else f"tuned with Triton {', '.join(winner.tritons)}"


def _distance(wanted: Key, stored: Json) -> float:
    """Doublings between two keys' sizes, plus one for each other thing in which they differ."""
    distance = 0.0
    for name in wanted.keys() | stored.keys():
        ours, theirs = wanted.get(name, OPTIONAL.get(name)), stored.get(name, OPTIONAL.get(name))
        if ours == theirs:
            continue
        if name in MUST_MATCH and None not in (ours, theirs):
            return math.inf
        sized = name in SIZES and isinstance(ours, int) and isinstance(theirs, int) and theirs > 0
        distance += abs(math.log2(ours) - math.log2(theirs)) if sized else 1  # type: ignore[arg-type]
    return distance
