"""Stored plans as the dispatcher would resolve them, and merging results from elsewhere."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import get_args

import torch

from nosa_tune.db.records import Json, Results, TunedPlan, Winner
from nosa_tune.dispatch.dispatcher import SIZES, Dispatcher, staleness
from nosa_tune.dispatch.plan import Origin, Plan
from nosa_tune.dispatch.schedule import tunables
from nosa_tune.errors import InputError
from nosa_tune.kernel_templates.budget import Budget
from nosa_tune.kernel_templates.template import TOLERANCE, Template
from nosa_tune.kernel_templates.workload import Gpu, Phase, Workload, dtype_name
from nosa_tune.runtime.options import parse_method


@dataclass(frozen=True)
class Entry:
    record: TunedPlan
    source: Origin
    plan: Plan

    @property
    def stale(self) -> str | None:
        """The first reason that the plan needs a new search."""
        for name, choice in self.plan.choices.items():
            if choice.stale or not choice.exact:
                return f"{name}: {choice.stale or 'no valid tuned config'}"
        return None


def entries(results: Results, source: Origin) -> list[Entry]:
    winners = ([], results.winners) if source == Origin.SHIPPED else (results.winners, [])
    dispatchers = {gpu: Dispatcher(gpu, *winners) for gpu in {Gpu(plan.gpu, plan.arch) for plan in results.plans}}
    found = [
        Entry(
            plan,
            source,
            dispatchers[Gpu(plan.gpu, plan.arch)].plan(
                workload_of(plan.workload), parse_method(plan.method), plan.offload
            ),
        )
        for plan in results.plans
    ]

    def order(entry: Entry) -> tuple[object, ...]:
        record, workload = entry.record, entry.plan.workload
        return (
            record.gpu,
            record.model,
            workload.phase != "prefill",
            record.workload.get("budget", ""),
            record.method,
            record.offload,
            workload.batch,
            workload.keys,
        )

    return sorted(found, key=order)


def workload_of(key: Json) -> Workload:
    """A workload with this key. What the key leaves out makes no difference to its template."""
    try:
        fields: Json = dict.fromkeys(("hidden", "mlp", "q_heads", "kv_heads", "head_dim", "batch"), 1) | key
        tokens = fields.pop("tokens", 1)
        parsed: Json = {"dtype": getattr(torch, key["dtype"]), "budget": Budget.parse(key.get("budget", "release"))}
        return Workload(**{"queries": tokens, "keys": tokens} | fields | parsed)
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"a stored workload is malformed: {error}") from error


def worth_importing(incoming: Results, held: Results, custom: Iterable[Template] = ()) -> Results:
    """The incoming records that are new, or better than those held. Raises if any is invalid."""
    known = tunables() | {template.name: template for template in custom}
    for winner in incoming.winners:
        if winner.template not in known:
            raise InputError(f"there is no template named {winner.template!r}; if it is yours, give --template")
        try:
            known[winner.template].config.parse(winner.config)
        except InputError as error:
            raise InputError(f"invalid config for {winner.template}: {error}") from None
    records: list[Winner | TunedPlan] = [*incoming.winners, *incoming.plans]
    for key in (record.workload for record in records):
        named = key.get("phase") in get_args(Phase) and key.get("dtype") in list(map(dtype_name, TOLERANCE))
        if not named or not all(type(size := key.get(name, 1)) is int and size > 0 for name in SIZES):
            raise InputError(f"invalid workload: {key}")
    entries(incoming, Origin.DATABASE)

    def identity(record: Winner | TunedPlan) -> tuple[object, ...]:
        name = record.template if isinstance(record, Winner) else (record.method, record.offload)
        return record.gpu, name, *sorted(record.workload.items())

    def merit(record: Winner | TunedPlan) -> tuple[bool, float]:
        return isinstance(record, Winner) and staleness(record, known[record.template]) is None, -record.time_us

    records = [*held.winners, *held.plans]
    ours = {identity(record): record for record in records}

    def better(record: Winner | TunedPlan) -> bool:
        return identity(record) not in ours or merit(record) > merit(ours[identity(record)])

    return Results(tuple(filter(better, incoming.winners)), tuple(filter(better, incoming.plans)))
