"""Making stale winners fresh without a search, where they still hold."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from statistics import geometric_mean

import triton

from nosa_tune.db.records import Winner
from nosa_tune.db.values import Json
from nosa_tune.dispatch.dispatcher import Dispatcher
from nosa_tune.dispatch.schedule import Schedule, ScheduleConfig
from nosa_tune.dispatch.winners import staleness, unmet_choices
from nosa_tune.engine.methods import METHODS, tunables
from nosa_tune.errors import InputError
from nosa_tune.kernel_templates.template import Config, Template, Tunable, template_of
from nosa_tune.search.autotune.keys import is_autotuned
from nosa_tune.search.autotune.sources import why_stale
from nosa_tune.search.core import measuring
from nosa_tune.search.core.compiler.examining import examine
from nosa_tune.search.core.timing import is_slower
from nosa_tune.search.core.workers.gpus import PATIENCE_SECONDS, GpuWorkers, compiler_pool
from nosa_tune.search.core.workers.worker import Failure
from nosa_tune.search.plans.catalogue import workload_of
from nosa_tune.search.plans.templates import TemplateProblem
from nosa_tune.utils import host
from nosa_tune.utils.gpu import Gpu
from nosa_tune.utils.text import pairs

RACE_SECONDS = 0.08
# Hears of each stale winner: as it now is, and why if it stays stale.
Report = Callable[[Winner, str | None], None]


class Refresher:
    """A winner holds if it compiles and launches exactly what it did, which takes no GPU to see.

    Failing that, on the workers' own GPU, it holds if its result is right and it is as fast as it
    was.
    """

    def __init__(self, workers: GpuWorkers, custom: Iterable[Template] = ()) -> None:
        self.workers = workers
        self.compilers = workers.compilers or compiler_pool(host.cores())
        self.known = tunables() | {template.name: template for template in custom}

    def run(self, winners: Sequence[Winner], report: Report) -> None:
        """Refreshes them. Schedules come last, since their templates' winners decide for them."""
        for winner in filter(is_autotuned, winners):
            reason = why_stale(winner)
            if reason:
                report(
                    winner,
                    f"{reason}. Only its program has its arguments, "
                    "and tunes it again when it next runs",
                )
        current = {winner.identity: winner for winner in winners}
        stale = [
            winner
            for winner in winners
            if winner.template in self.known and staleness(winner, self.known[winner.template])
        ]
        stale.sort(key=lambda winner: isinstance(self.known[winner.template], Schedule))
        with ThreadPoolExecutor(len(self.compilers)) as threads:
            try:
                for winner, facts in zip(stale, threads.map(self._facts, stale), strict=True):
                    if isinstance(facts, Exception):
                        report(winner, str(facts))
                        continue
                    launches = facts.pop("launches", "")
                    doubt = self._doubt(winner, launches, current)
                    if doubt is None:
                        compiled = (
                            facts if isinstance(self.known[winner.template], Template) else {}
                        )
                        current[winner.identity] = replace(
                            self._restamped(winner, launches), compiled=compiled
                        )
                    report(current[winner.identity], doubt)
            finally:
                self.compilers.close()

    def _problem(self, winner: Winner) -> TemplateProblem:
        """Rebuilds a winner's problem. A schedule's can be traced, though not measured."""
        return TemplateProblem(
            self.known[winner.template], workload_of(winner.workload), device=self.workers.device
        )

    def _facts(self, winner: Winner) -> Json | Exception:
        tunable = self.known[winner.template]
        gpu = Gpu(winner.gpu, winner.arch)
        try:
            config = tunable.config.parse(winner.config)
            problem = self._problem(winner)
            if not gpu.arch:
                return {}
            with self.compilers.borrow() as worker:
                if isinstance(tunable, Template) and gpu.name == self.workers.gpu.name:
                    # The default is compiled too, since the winner may have to race it.
                    worker.call(PATIENCE_SECONDS, examine, problem, tunable.config(), gpu)
                facts, flaw = worker.call(PATIENCE_SECONDS, examine, problem, config, gpu)
            return flaw or facts
        except (InputError, Failure) as error:
            return error

    def _doubt(
        self, winner: Winner, launches: str, current: dict[tuple[object, ...], Winner]
    ) -> str | None:
        """Says why the winner stays stale, or returns None if it holds."""
        tunable = self.known[winner.template]
        unmet = unmet_choices(winner, tunable)
        if unmet:
            return f"it has not met {pairs(dict(unmet))}, so it needs a new search"
        if (
            isinstance(tunable, Schedule)
            and not winner.choices
            and winner.fingerprint != tunable.fingerprint
        ):
            return "the algorithms that it beat were not recorded, so it needs a new search"
        if launches and launches in winner.confirmed.values():
            return None
        config = tunable.config.parse(winner.config)
        if not isinstance(tunable, Template):
            return _doubt_of_schedule(winner, tunable, config, current.values())
        if winner.gpu != self.workers.gpu.name:
            recorded = bool(winner.confirmed.get(triton.__version__))
            cause = (
                "it launches something else now"
                if recorded
                else "its launches on this Triton are not recorded"
            )
            return f"{cause}, so it must be timed on {winner.gpu}"
        return self._doubt_by_measuring(winner, tunable, config)

    def _doubt_by_measuring(self, winner: Winner, template: Template, config: Config) -> str | None:
        problem = self._problem(winner)
        entrants = list(dict.fromkeys([config, template.config()]))
        try:
            with self.workers.measurer.borrow() as worker:
                worker.call(PATIENCE_SECONDS, measuring.verify, problem, config)
                if not winner.arch:  # the interpreter's times say nothing
                    return None
                raced = worker.call(
                    PATIENCE_SECONDS, measuring.race, problem, entrants, RACE_SECONDS
                )
        except Failure as failure:
            return str(failure)
        now = geometric_mean(raced[0])
        default = geometric_mean(raced[-1])
        if is_slower(now, min(winner.time_us, default)):
            return (
                f"it takes {now:.1f} µs, where it took {winner.time_us:.1f} and the default takes "
                f"{default:.1f}"
            )
        return None

    def _restamped(self, winner: Winner, launches: str) -> Winner:
        """Marks it fresh. Its other Triton versions still count, unless the code really changed."""
        fingerprint = self.known[winner.template].fingerprint
        same = winner.fingerprint == fingerprint or (
            launches and launches in winner.confirmed.values()
        )
        kept = winner if same else replace(winner, triton=triton.__version__, confirmed={})
        return replace(
            kept, fingerprint=fingerprint, confirmed=kept.confirmed | {triton.__version__: launches}
        )


def _doubt_of_schedule(
    winner: Winner, schedule: Tunable, config: Config, winners: Iterable[Winner]
) -> str | None:
    """A schedule has no kernel of its own. It holds where the winners that it launches do."""
    assert isinstance(schedule, Schedule)
    assert isinstance(config, ScheduleConfig)
    workload = workload_of(winner.workload)
    dispatcher = Dispatcher(Gpu(winner.gpu, winner.arch), winners)
    backend = next(method.backend for method in METHODS.values() if method.schedule == schedule)
    for template in backend.prefill_templates(config, workload):
        if dispatcher.choose(template_of(template), workload).stale:
            return f"its template {template.name} is stale"
    return None
