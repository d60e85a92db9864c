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
    """Says the most that any of a config's kernels takes, if that is known."""
    labels = {"registers": "registers", "spills": "B spilled", "shared": "B shared"}
    return ", ".join(f"{facts[name]} {label}" for name, label in labels.items() if name in facts)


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


def _describe_measurement(measurement: Measurement) -> str:
    outcome = (
        f"{measurement.status}: {measurement.detail}" if measurement.detail else measurement.status
    )
    time = f"{median(measurement.times_us):g} µs" if measurement.times_us else None
    return _joined(
        f"{name_winner(measurement)}: {pairs(measurement.config)}",
        outcome,
        time,
        describe_compiled(measurement.compiled),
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
        """Lists the plans and, unless those are narrowed, the winners in none of them.

        `named` templates, or `kernels` as parts of their names, list just their winners.
        """

        def is_named(name: str) -> bool:
            is_template = any(name == template.name for template in named)
            return is_template or any(part in name for part in kernels)

        results = store.results() if store else shipped()
        known = tunables() | {template.name: template for template in named}
        plans = []
        winners = []
        if named or kernels:
            winners = [winner for winner in results.winners if is_named(winner.template)]
        else:
            plans = stored_plans(results, Origin.DATABASE if store else Origin.SHIPPED)
            if not (methods or lengths):
                used = {identity for stored in plans for identity in stored.winners()}
                winners = [winner for winner in results.winners if winner.identity not in used]
        if methods:
            plans = [stored for stored in plans if stored.plan.method in methods]
        if lengths:
            plans = [stored for stored in plans if stored.plan.workload.keys in lengths]

        measurements = store.measurements() if store and (every or failures) else []
        if named or kernels:
            measurements = [row for row in measurements if is_named(row.template)]
        if not every:
            measurements = [row for row in measurements if row.status != Status.OK]

        return cls(
            title=f"Plans in {store.path}" if store else "Plans that ship with nosa-tune",
            plans=plans,
            winners=[(winner, _why_stale(winner, known)) for winner in winners],
            measurements=measurements,
            every_winner={winner.identity: winner for winner in results.winners},
            known=known,
        )

    @property
    def has_stale(self) -> bool:
        return any(entry.stale for entry in self.plans) or any(stale for _, stale in self.winners)

    def as_json(self) -> dict[str, Any]:
        def plan(entry: StoredPlan) -> dict[str, Any]:
            configs = {name: vars(choice.config) for name, choice in entry.plan.choices.items()}
            about = {"source": entry.source, "stale": entry.stale, "configs": configs}
            facts = {name: winner.compiled for name, winner in self._own(entry).items()}
            return vars(entry.record) | about | {"compiled": facts}

        winners = [
            asdict(winner)
            | {"stale": stale, "bound": bound_of(winner, self.known.get(winner.template))}
            for winner, stale in self.winners
        ]
        return {
            "gpu": Gpu.of(parse_device(None)).name,
            "plans": list(map(plan, self.plans)),
            "winners": winners,
            "failures": [asdict(row) for row in self.measurements if row.status != Status.OK],
            "measurements": list(map(asdict, self.measurements)),
        }

    def _own(self, entry: StoredPlan) -> dict[str, Winner]:
        winners = filter(None, map(self.every_winner.get, entry.winners()))
        return {
            winner.template: winner for winner in winners if winner.template in entry.plan.choices
        }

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
            description = describe_winner(winner, self.known.get(winner.template))
            yield f"{description}; stale: {stale}" if stale else description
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
        others = {record.gpu for record in records} - {here}
        if others:
            yield (
                f"This machine's device is {here}, so those for {', '.join(sorted(others))} are no "
                "exact match."
            )
        if self.measurements:
            yield from ("", "Candidates", *map(_describe_measurement, self.measurements))


def _row(entry: StoredPlan) -> tuple[str, ...]:
    record = entry.record
    workload = entry.plan.workload
    size = format_length(workload.keys)
    if workload.phase == "prefill" and workload.queries != workload.keys:
        size = f"{format_length(workload.queries)} of {size}"
    return (
        record.gpu,
        record.model,
        f"{record.method}+offload" if record.offload else record.method,
        record.workload.get("budget", ""),
        workload.precision,
        f"{workload.batch}x{size}",
        "decode" if workload.phase == "decode" else str(entry.plan.schedule),
        f"{record.default_us / record.time_us:.2f}x",
        entry.stale or "",
    )
