"""Stored plans and winners, as `show` lists them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from nosa_tune.db.exchange import shipped
from nosa_tune.db.records import Json, Measurement, Status, Winner
from nosa_tune.db.store import Store
from nosa_tune.dispatch.dispatcher import staleness
from nosa_tune.dispatch.plan import Origin
from nosa_tune.kernel_templates.template import Template
from nosa_tune.kernel_templates.workload import Gpu
from nosa_tune.runtime.methods import tunables
from nosa_tune.runtime.options import format_length, parse_device
from nosa_tune.search.catalogue import Entry, entries

HEADER = ("GPU", "model", "method", "budget", "dtype", "size", "schedule", "gain", "stale")


def _pairs(values: Json) -> str:
    return " ".join(f"{name}={value}" for name, value in values.items())


def name_winner(winner: Winner) -> str:
    return f"{winner.template} on {winner.gpu}, {_pairs(winner.workload)}"


def describe_winner(winner: Winner) -> str:
    gain = winner.default_us / winner.time_us
    return f"{name_winner(winner)}: {_pairs(winner.config)}; {winner.time_us:g} µs, {gain:.2f}x the default"


@dataclass(frozen=True)
class Listing:
    title: str
    plans: list[Entry]
    winners: list[tuple[Winner, str | None]]  # each with why it is stale
    failures: list[Measurement]

    @classmethod
    def of(
        cls, store: Store | None, methods: Sequence[str], lengths: Sequence[int], named: Sequence[Template], *,
        failures: bool,
    ) -> "Listing":  # fmt: skip
        """The `named` templates' winners, or else the plans and, unless those are narrowed, the winners in none."""
        results, known = store.results() if store else shipped(), tunables() | {one.name: one for one in named}
        plans = [] if named else entries(results, Origin.DATABASE if store else Origin.SHIPPED)
        if named:
            winners = [one for template in named for one in results.winners if one.template == template.name]
        else:
            used = {identity for entry in plans for identity in entry.winners()}
            winners = [] if methods or lengths else [one for one in results.winners if one.identity not in used]
        plans = [entry for entry in plans if not methods or entry.plan.method in methods]
        plans = [entry for entry in plans if not lengths or entry.plan.workload.keys in lengths]
        return cls(
            f"Plans in {store.path}" if store else "Plans that ship with nosa-tune",
            plans,
            [(one, staleness(one, known[one.template]) if one.template in known else None) for one in winners],
            [one for one in store.measurements() if one.status != Status.OK] if store and failures else [],
        )

    @property
    def has_stale(self) -> bool:
        return any(entry.stale for entry in self.plans) or any(stale for _, stale in self.winners)

    def as_json(self) -> dict[str, Any]:
        def plan(entry: Entry) -> dict[str, Any]:
            configs = {name: vars(choice.config) for name, choice in entry.plan.choices.items()}
            return vars(entry.record) | {"source": entry.source, "stale": entry.stale, "configs": configs}

        return {
            "gpu": Gpu.of(parse_device(None)).name,
            "plans": list(map(plan, self.plans)),
            "winners": [vars(winner) | {"stale": stale} for winner, stale in self.winners],
            "failures": list(map(vars, self.failures)),
        }

    def lines(self, *, configs: bool) -> Iterator[str]:
        yield self.title
        rows = list(map(_row, self.plans))
        if configs:
            yield from (f"\n{' '.join(row[:6])}\n{entry.plan}" for row, entry in zip(rows, self.plans, strict=True))
        elif rows:
            widths = [max(map(len, column)) for column in zip(HEADER, *rows, strict=True)]
            yield from ("  ".join(map(str.ljust, row, widths)).rstrip() for row in (HEADER, *rows))
        yield from (describe_winner(winner) + f"; stale: {stale}" * bool(stale) for winner, stale in self.winners)
        records = [*(entry.record for entry in self.plans), *(winner for winner, _ in self.winners)]
        if not records:
            yield "None. `nosa-tune search` finds some."
        if self.has_stale:
            yield "`nosa-tune refresh` makes stale winners fresh where they still hold."
        if any(not record.arch for record in records):
            yield "Times on the device cpu are from Triton's interpreter, and say nothing about a GPU."
        here = Gpu.of(parse_device(None)).name
        if others := {record.gpu for record in records} - {here}:
            yield f"This machine's device is {here}, so those for {', '.join(sorted(others))} are no exact match."
        yield from (f"{one.template} {one.config}: {one.status}: {one.detail}" for one in self.failures)


def _row(entry: Entry) -> tuple[str, ...]:
    record, workload = entry.record, entry.plan.workload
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
