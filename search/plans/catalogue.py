"""Stored plans as the dispatcher would resolve them, and merging results from elsewhere."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Literal

import msgspec
import torch

from nosa_tune.db.records import Results, TunedPlan, Winner
from nosa_tune.db.values import Json
from nosa_tune.dispatch.dispatcher import Dispatcher
from nosa_tune.dispatch.plan import Plan
from nosa_tune.dispatch.winners import Origin, staleness
from nosa_tune.engine.methods import stored_method, tunables
from nosa_tune.errors import InputError
from nosa_tune.kernel_templates.selection.budget import Budget
from nosa_tune.kernel_templates.template import Template
from nosa_tune.kernel_templates.workload import OPTIONAL, OWN, Phase, Sizes, Workload
from nosa_tune.search.autotune.keys import is_autotuned
from nosa_tune.utils.gpu import Gpu

Size = Annotated[int, msgspec.Meta(ge=1, le=2**31)]


@dataclass(frozen=True)
class StoredPlan:
    """A plan's record, with the plan that the dispatcher makes for it today."""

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

    def winners(self) -> Iterator[tuple[object, ...]]:
        """Yields the identities of all that its search found, even for algorithms that lost."""
        plan = self.plan
        method = stored_method(self.plan.method)
        for tunable in (method.schedule, *method.templates_to_search(plan.workload, plan.offload)):
            yield plan.gpu.name, tunable.name, frozenset(tunable.key(plan.workload).items())


def stored_plans(results: Results, source: Origin) -> list[StoredPlan]:
    nothing = Results((), ())
    own, packaged = (nothing, results) if source == Origin.SHIPPED else (results, nothing)
    gpus = {Gpu(plan.gpu, plan.arch) for plan in results.plans}
    dispatchers = {gpu: Dispatcher.over(gpu, own, packaged) for gpu in gpus}

    def stored_plan(record: TunedPlan) -> StoredPlan:
        dispatcher = dispatchers[Gpu(record.gpu, record.arch)]
        method = stored_method(record.method)
        return StoredPlan(
            record, source, dispatcher.plan(workload_of(record.workload), method, record.offload)
        )

    def order(stored_plan: StoredPlan) -> tuple[object, ...]:
        record = stored_plan.record
        workload = stored_plan.plan.workload
        setting = (
            record.gpu,
            record.model,
            workload.phase != "prefill",
            record.workload.get("budget", ""),
        )
        return *setting, record.method, record.offload, workload.batch, workload.keys

    return sorted(map(stored_plan, results.plans), key=order)


class _Key(msgspec.Struct):
    """What a stored key may hold. Whatever it leaves out makes no difference to its template."""

    phase: Phase
    dtype: Literal["bfloat16", "float16", "float32"]
    budget: str = "release"
    q_heads: Size | None = None
    kv_heads: Size = 1
    group: Size = 1
    head_dim: Size = 128
    batch: Size = 1
    tokens: Size = 1
    queries: Size | None = None
    keys: Size | None = None


def workload_of(key: Json) -> Workload:
    """Makes a workload that has this key."""
    try:
        fields = msgspec.structs.asdict(msgspec.convert(key, _Key))
        fields |= {
            name: msgspec.convert(key.get(name, usual), type(usual))
            for name, usual in OPTIONAL.items()
        }
        own = {name.removeprefix(OWN): size for name, size in key.items() if name.startswith(OWN)}
        fields["sizes"] = Sizes(msgspec.convert(own, dict[str, Annotated[int, msgspec.Meta(ge=1)]]))
        tokens = fields.pop("tokens")
        group = fields.pop("group")
        implied = {"q_heads": fields["kv_heads"] * group, "queries": tokens, "keys": tokens}
        fields |= {name: fields[name] or value for name, value in implied.items()}
        if (
            fields["q_heads"] < fields["kv_heads"]
            or not 0 <= min(fields["hidden"], fields["mlp"]) <= 2**31
        ):
            raise ValueError("it has fewer query heads than KV heads, or an impossible width")
        fields["dtype"] = getattr(torch, key["dtype"])
        fields["budget"] = Budget.parse(fields["budget"])
        return Workload(**fields)
    except (ValueError, msgspec.ValidationError) as error:
        raise InputError(f"invalid workload {key}: {error}") from error


# Templates of earlier releases. Their winners are kept but never run, as are schedules with them.
RETIRED = {"block_weights", "token_tail"}


def check_records(incoming: Results, custom: Iterable[Template] = ()) -> None:
    """Raises unless every winner and plan is one that could be dispatched."""
    known = tunables() | {template.name: template for template in custom}
    # A user's kernel checks its own winners as it launches.
    for winner in itertools.filterfalse(is_autotuned, incoming.winners):
        if winner.template in RETIRED or winner.config.get("attention") in RETIRED:
            continue
        if winner.template not in known:
            raise InputError(
                f"there is no template named {winner.template!r}; if it is yours, give --template"
            )
        try:
            known[winner.template].config.parse(winner.config)
        except InputError as error:
            raise InputError(f"invalid config for {winner.template}: {error}") from None
        workload_of(winner.workload)
    for plan in incoming.plans:
        stored_method(plan.method)
        workload_of(plan.workload)


def worth_importing(incoming: Results, held: Results, custom: Iterable[Template] = ()) -> Results:
    """Picks the incoming records that are new, or better than any other with their key."""
    known = tunables() | {template.name: template for template in custom}

    def is_better(record: Winner | TunedPlan, rival: Winner | TunedPlan) -> bool:
        # Its code is not at hand, so of two versions the later counts as fresh.
        if is_autotuned(record):
            alike = (record.fingerprint, record.triton) == (rival.fingerprint, rival.triton)
            return record.time_us < rival.time_us if alike else record.created > rival.created
        return merit(record) > merit(rival)

    def merit(record: Winner | TunedPlan) -> tuple[bool, float]:
        is_fresh = isinstance(record, Winner) and not staleness(record, known.get(record.template))
        return is_fresh, -record.time_us

    records: list[Winner | TunedPlan] = [*held.winners, *held.plans]
    best = {record.identity: record for record in records}
    taken = {}
    records = [*incoming.winners, *incoming.plans]
    for record in records:
        rival = best.get(record.identity)
        kept = rival
        if rival is None or is_better(record, rival):
            kept = record
        if isinstance(record, Winner) and isinstance(rival, Winner) and isinstance(kept, Winner):
            kept = replace(kept, confirmed=kept.confirmed_with(rival) | kept.confirmed_with(record))
        if kept and kept != rival:
            best[record.identity] = taken[record.identity] = kept
    winners = tuple(record for record in taken.values() if isinstance(record, Winner))
    return Results(
        winners, tuple(record for record in taken.values() if isinstance(record, TunedPlan))
    )
