"""Stored plans and winners, as `show` lists them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from statistics import median
from typing import Any

from nosa_tune.db.exchange import shipped
from nosa_tune.db.records import Measurement, Status, Winner
from nosa_tune.db.store import Store
from nosa_tune.db.values import Json
from nosa_tune.dispatch.winners import Origin, staleness
from nosa_tune.engine.methods import tunables
from nosa_tune.kernel_templates.template import Template, Tunable
from nosa_tune.report.bounds import bound_of
from nosa_tune.search.autotune.keys import is_autotuned
from nosa_tune.search.autotune.sources import why_stale
from nosa_tune.search.plans.catalogue import StoredPlan, stored_plans
from nosa_tune.utils.arguments import format_length
from nosa_tune.utils.gpu import Gpu, parse_device
from nosa_tune.utils.text import aligned, pairs

HEADER = ("GPU", "model", "method", "budget", "dtype", "size", "schedule", "gain", "stale")


def describe_compiled(facts: Json) -> str:
    """The most that any of a config's kernels takes, if that is known."""
    units = {"registers": "registers", "spills": "B spilled", "shared": "B shared"}
    return ", ".join(f"{facts[name]} {unit}" for name, unit in units.items() if name in facts)


def _joined(*parts: str | None) -> str:
    return "; ".join(filter(None, parts))


def name_winner(winner: Winner | Measurement) -> str:
    return f"{winner.template} on {winner.gpu}, {pairs(winner.workload)}"


def describe_winner(winner: Winner, template: Tunable | None = None) -> str:
    gain = winner.default_us / winner.time_us
    speed = (
        f"{winner.time_us:g} µs, {gain:.2f}x the "
        f"{'first config' if is_autotuned(winner) else 'default'}"
    )
    return _joined(
        f"{name_winner(winner)}: {pairs(winner.config)}", speed, _facts_and_bound(winner, template)
    )


def _facts_and_bound(winner: Winner, template: Tunable | None) -> str:
    return _joined(describe_compiled(winner.compiled), bound_of(winner, template))


def _why_stale(winner: Winner, known: Mapping[str, Tunable]) -> str | None:
    if is_autotuned(winner):
        return why_stale(winner)
    return staleness(winner, known[winner.template]) if winner.template in known else None


def _describe_measurement(one: Measurement) -> str:
    outcome = f"{one.status}: {one.detail}" if one.detail else one.status
    time = f"{median(one.times_us):.5g} µs" if one.times_us else None
    return _joined(
        f"{name_winner(one)}: {pairs(one.config)}", outcome, time, describe_compiled(one.compiled)
    )


@dataclass(frozen=True)
class Listing:
    title: str
    plans: list[StoredPlan]
    winners: list[tuple[Winner, str | None]]  # each with why it is stale
    measurements: list[Measurement]
    every_winner: dict[tuple[object, ...], Winner]  # by its identity
    known: Mapping[str, Tunable]

    @classmethod
    def of(
        cls,
        store: Store | None,
        methods: Sequence[str],
        lengths: Sequence[int],
        named: Sequence[Template],
        *,
        kernels: Sequence[str],
        every: bool,
        failures: bool,
    ) -> "Listing":
        """The plans and, unless those are narrowed, the winners in none of them.

        `named` templates, or `kernels` as parts of their names, list just their winners.
        """

        def is_named(name: str) -> bool:
            return any(name == one.name for one in named) or any(part in name for part in kernels)

        results = store.results() if store else shipped()
        known = tunables() | {one.name: one for one in named}
        plans = (
            []
            if named or kernels
            else stored_plans(results, Origin.DATABASE if store else Origin.SHIPPED)
        )
        if named or kernels:
            winners = [one for one in results.winners if is_named(one.template)]
        else:
            used = {identity for entry in plans for identity in entry.winners()}
            winners = (
                []
                if methods or lengths
                else [one for one in results.winners if one.identity not in used]
            )
        plans = [entry for entry in plans if not methods or entry.plan.method in methods]
        plans = [entry for entry in plans if not lengths or entry.plan.workload.keys in lengths]
        measured = store.measurements() if store and (every or failures) else []
        measured = [one for one in measured if is_named(one.template) or not (named or kernels)]
        return cls(
            f"Plans in {store.path}" if store else "Plans that ship with nosa-tune",
            plans,
            [(one, _why_stale(one, known)) for one in winners],
            [one for one in measured if every or one.status != Status.OK],
            {one.identity: one for one in results.winners},
            known,
        )

    @property
    def has_stale(self) -> bool:
        return any(entry.stale for entry in self.plans) or any(stale for _, stale in self.winners)

    def as_json(self) -> dict[str, Any]:
        def plan(entry: StoredPlan) -> dict[str, Any]:
            configs = {name: vars(choice.config) for name, choice in entry.plan.choices.items()}
            about = {"source": entry.source, "stale": entry.stale, "configs": configs}
            facts = {name: one.compiled for name, one in self._own(entry).items()}
            return vars(entry.record) | about | {"compiled": facts}

        return {
            "gpu": Gpu.of(parse_device(None)).name,
            "plans": list(map(plan, self.plans)),
            "winners": [
                asdict(one) | {"stale": stale, "bound": bound_of(one, self.known.get(one.template))}
                for one, stale in self.winners
            ],
            "failures": [asdict(one) for one in self.measurements if one.status != Status.OK],
            "measurements": list(map(asdict, self.measurements)),
        }

    def _own(self, entry: StoredPlan) -> dict[str, Winner]:
        winners = filter(None, map(self.every_winner.get, entry.winners()))
        return {one.template: one for one in winners if one.template in entry.plan.choices}

    def _configs(self, entry: StoredPlan) -> Iterator[str]:
        own = self._own(entry)
        for name, line in zip(entry.plan.choices, str(entry.plan).splitlines(), strict=True):
            yield _joined(
                line, _facts_and_bound(own[name], self.known.get(name)) if name in own else ""
            )

    def lines(self, *, configs: bool) -> Iterator[str]:
        yield self.title
        rows = list(map(_row, self.plans))
        if configs:
            for row, entry in zip(rows, self.plans, strict=True):
                yield from ("", " ".join(row[:6]), *self._configs(entry))
        elif rows:
            yield from aligned([HEADER, *rows])
        for winner, stale in self.winners:
            yield describe_winner(
                winner, self.known.get(winner.template)
            ) + f"; stale: {stale}" * bool(stale)
        records = [*(entry.record for entry in self.plans), *(winner for winner, _ in self.winners)]
        if not records:
            yield "None. `nosa-tune search` finds some."
        if self.has_stale:
            yield "`nosa-tune refresh` makes stale winners fresh where they still hold."
        if any(not record.arch for record in records):
            yield (
                "Times on the device cpu are from Triton's interpreter, "
                "and say nothing about a GPU."
            )
        here = Gpu.of(parse_device(None)).name
        if others := {record.gpu for record in records} - {here}:
            yield (
                f"This machine's device is {here}, so those for {', '.join(sorted(others))} are no "
                "exact match."
            )
        if self.measurements:
            yield from ("", "Candidates", *map(_describe_measurement, self.measurements))


def _row(entry: StoredPlan) -> tuple[str, ...]:
    record = entry.record
    workload = entry.plan.workload
    continued = workload.phase == "prefill" and workload.queries != workload.keys
    return (
        record.gpu,
        record.model,
        record.method + "+offload" * record.offload,
        record.workload.get("budget", ""),
        workload.precision,
        f"{workload.batch}x{f'{format_length(workload.queries)} of ' * continued}{format_length(workload.keys)}",
        "decode" if workload.phase == "decode" else str(entry.plan.schedule),
        f"{record.default_us / record.time_us:.2f}x",
        entry.stale or "",
    )
