"""The dispatcher reads the stored winners once, and then answers from memory. It never tunes."""

import itertools
import os
import re
import warnings
from collections.abc import Callable, Iterable
from functools import partial

from nosa_tune.db.exchange import shipped
from nosa_tune.db.records import Results, TunedPlan, Winner
from nosa_tune.db.store import Store
from nosa_tune.db.values import Json
from nosa_tune.dispatch.plan import Choice, Plan
from nosa_tune.dispatch.schedule import Recipe
from nosa_tune.dispatch.winners import Origin, Winners, distance, staleness
from nosa_tune.errors import DatabaseError, InputError, NotTunedError
from nosa_tune.kernel_templates.template import Tunable, template_of
from nosa_tune.kernel_templates.workload import OPTIONAL, OWN, Workload
from nosa_tune.utils.gpu import Gpu

FARTHEST = 12.0  # past this distance a winner says less than the default does
MUST_MATCH = ("phase", "head_dim", "quantization")
SIZES = ("tokens", "batch", "queries", "keys")


class Dispatcher:
    def __init__(
        self,
        gpu: Gpu,
        own: Iterable[Winner] = (),
        packaged: Iterable[Winner] = (),
        *,
        own_plans: Iterable[TunedPlan] = (),
        packaged_plans: Iterable[TunedPlan] = (),
    ) -> None:
        self.gpu = gpu
        self._plans: dict[tuple[Workload, str, bool], Plan] = {}
        self._winners = Winners(gpu, own, packaged)
        self._timed = {plan.identity: (plan, Origin.SHIPPED) for plan in packaged_plans}
        self._timed |= {plan.identity: (plan, Origin.DATABASE) for plan in own_plans}

    @classmethod
    def over(cls, gpu: Gpu, own: Results, packaged: Results) -> "Dispatcher":
        """Makes one over the user's own results and the package's."""
        return cls(
            gpu, own.winners, packaged.winners, own_plans=own.plans, packaged_plans=packaged.plans
        )

    @classmethod
    def open(cls, gpu: Gpu, db: str | os.PathLike[str] | None = None) -> "Dispatcher":
        """Makes one over the user's database and the shipped plans.

        A database that cannot be read costs one warning.
        """
        own = Results((), ())
        try:
            store = Store.if_any(db)
            if store:
                own = store.results()
        except DatabaseError as error:
            warnings.warn(f"{error}. Using the shipped or default configs.", stacklevel=3)
        return cls.over(gpu, own, shipped())

    def plan(
        self, workload: Workload, method: Recipe, offload: bool, *, strict: bool = False
    ) -> Plan:
        key = workload, method.name, offload
        if key not in self._plans:
            self._plans[key] = self._assemble(workload, method, offload)
        plan = self._plans[key]
        if strict and not plan.exact:
            raise _not_tuned(plan)
        return plan

    def choose(self, tunable: Tunable, workload: Workload) -> Choice:
        """Takes an exact winner, else the nearest on this GPU or architecture, else the default."""
        key = tunable.key(workload)
        near = self._winners.nearest(tunable, partial(_distance, key), FARTHEST)
        for winner, source in itertools.chain(self._winners.exact(tunable, key), near):
            try:
                config = tunable.config.parse(winner.config)
            except InputError:
                continue  # tuned for a version of the template with another space
            if config.flaw(workload, self.gpu) is None:
                return Choice(config, source, staleness(winner, tunable))
        return Choice(tunable.config())

    def _assemble(self, workload: Workload, method: Recipe, offload: bool) -> Plan:
        """Plans with the winners, unless a search found the defaults to be faster together."""
        plan = assemble(
            workload, self.gpu, method, offload, partial(self.choose, workload=workload)
        )
        plan_key = method.schedule.plan_key(workload)
        identity = (self.gpu.name, method.name, offload, frozenset(plan_key.items()))
        if identity not in self._timed:
            return plan
        timed, origin = self._timed[identity]
        has_own_winners = any(choice.source == Origin.DATABASE for choice in plan.choices.values())
        if not timed.defaults_won or (origin == Origin.SHIPPED and has_own_winners):
            return plan

        def default(tunable: Tunable) -> Choice:
            return Choice(tunable.config(), origin, self.choose(tunable, workload).stale)

        return assemble(workload, self.gpu, method, offload, default)


def assemble(
    workload: Workload,
    gpu: Gpu,
    method: Recipe,
    offload: bool,
    choose: Callable[[Tunable], Choice] = lambda tunable: Choice(tunable.config()),
) -> Plan:
    """Plans with the chosen schedule, and a choice for each template that it launches.

    Without `choose`, every config is the default.
    """
    choices = {method.schedule.name: choose(method.schedule)} if workload.phase == "prefill" else {}
    plan = Plan(workload, gpu, method.name, offload, choices)
    schedule = plan.schedule if choices else None
    for kind in method.templates(workload, offload, schedule):
        template = template_of(kind)
        choices[template.name] = choose(template)
        plan.templates[template.name] = template
    return plan


def _not_tuned(plan: Plan) -> NotTunedError:
    """Makes the error for a plan that is not exact, with the search that would tune it."""
    workload = plan.workload
    offload = "--offload" if plan.offload else "--no-offload"
    flags = f"--method {plan.method} {offload} --batch {workload.batch}"
    if workload.phase == "decode":
        flags += f" --seqlen {workload.keys} --decode"
    else:
        flags += f" --seqlen {workload.queries}"
        if workload.keys > workload.queries:
            flags += f" --cached {workload.keys - workload.queries}"

    untuned = ", ".join(name for name, choice in plan.choices.items() if not choice.exact)
    return NotTunedError(
        f"no exact plan for {plan.method} {workload.phase} at {workload.batch} x {workload.keys} "
        f"tokens on {plan.gpu.name} ({untuned} not tuned); run `nosa-tune search {flags}` "
        "with the same model, budget, dtype, quantization and attention bits, or drop strict"
    )


def _distance(wanted: Json, stored: Json) -> float:
    is_size = re.compile("|".join([*SIZES, f"{OWN}.*"])).fullmatch
    return distance(OPTIONAL | wanted, OPTIONAL | stored, is_size, MUST_MATCH)
