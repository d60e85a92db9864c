"""`nosa-tune show`."""

from dataclasses import asdict
from typing import Annotated

from rich.console import Console
from rich.table import Table
from typer import Exit, Option

from nosa_tune.cli import common
from nosa_tune.db.exchange import shipped
from nosa_tune.db.records import Status
from nosa_tune.db.store import Store
from nosa_tune.dispatch.dispatcher import staleness
from nosa_tune.dispatch.plan import Origin
from nosa_tune.kernel_templates.workload import Gpu, bucket
from nosa_tune.runtime.custom import find_template
from nosa_tune.runtime.methods import parse_method
from nosa_tune.runtime.options import format_length, parse_device, parse_length
from nosa_tune.search.catalogue import Entry, entries


def show(
    method: common.MethodsFlag = None,
    seqlen: Annotated[str | None, Option(help="Only these lengths, such as 32K,64K.")] = None,
    template: common.TemplatesFlag = None,
    packaged: Annotated[
        bool, Option("--shipped", help="The plans that ship with the package, not the database's.")
    ] = False,
    configs: Annotated[bool, Option("--configs", help="Print each plan's configs.")] = False,
    failures: Annotated[bool, Option("--failures", help="List the candidates that failed, and why.")] = False,
    check: Annotated[bool, Option("--check", help="Exit 1 if a plan is stale.")] = False,
    db: common.DbFlag = None,
    as_json: common.JsonFlag = False,
) -> None:
    """List stored plans, their gain over the default configs, and what is stale."""
    methods = [parse_method(name).name for name in common.comma_list(method) or ()]
    lengths = [bucket(parse_length(length)) for length in common.comma_list(seqlen) or ()]
    store = None if packaged else Store.if_any(db)
    results, named = store.results() if store else shipped(), list(map(find_template, template or ()))
    winners = [(one, staleness(one, kind)) for kind in named for one in results.winners if one.template == kind.name]
    found = [
        e
        for e in ([] if named else entries(results, Origin.DATABASE if store else Origin.SHIPPED))
        if (not methods or e.plan.method in methods) and (not lengths or e.plan.workload.keys in lengths)
    ]
    here = Gpu.of(parse_device(None)).name
    failed = [one for one in store.measurements() if one.status != Status.OK] if store and failures else []

    if as_json:
        plans = [
            asdict(e.record)
            | {
                "source": e.source,
                "stale": e.stale,
                "configs": {n: asdict(c.config) for n, c in e.plan.choices.items()},
            }
            for e in found
        ]
        listed = [asdict(winner) | {"stale": stale} for winner, stale in winners]
        common.print_json({"gpu": here, "plans": plans, "winners": listed, "failures": list(map(asdict, failed))})
    else:
        print(f"Plans in {store.path}" if store else "Plans that ship with nosa-tune")
        _print_plans(found, configs=configs)
        for winner, stale in winners:
            print(common.describe_winner(winner) + f"; stale: {stale}" * bool(stale))
        if not found and not winners:
            print("None. `nosa-tune search` finds some.")
        if others := {record.gpu for record in (*(e.record for e in found), *(w for w, _ in winners))} - {here}:
            print(f"This machine's device is {here}, so those for {', '.join(sorted(others))} are no exact match.")
        for one in failed:
            print(f"{one.template} {one.config}: {one.status}: {one.detail}")
    if check and any([*(entry.stale for entry in found), *(stale for _, stale in winners)]):
        raise Exit(1)


def _print_plans(found: list[Entry], *, configs: bool) -> None:
    table = Table(
        "GPU", "model", "method", "budget", "dtype", "size", "schedule", "gain", "stale", box=None, pad_edge=False
    )
    for entry in found:
        record, workload = entry.record, entry.plan.workload
        row = (
            record.gpu,
            record.model,
            record.method + "+offload" * record.offload,
            record.workload.get("budget", ""),
            record.workload["dtype"],
            f"{workload.batch}x{format_length(workload.keys)}",
            "decode" if workload.phase == "decode" else str(entry.plan.schedule),
            f"{record.default_us / record.time_us:.2f}x",
            entry.stale or "",
        )
        table.add_row(*row)
        if configs:
            print(f"\n{' '.join(row[:6])}\n{entry.plan}")
    if found and not configs:
        Console(markup=False, highlight=False, emoji=False, width=400).print(table)
    if any(not entry.record.arch for entry in found):
        print("Times on the device cpu are from Triton's interpreter, and say nothing about a GPU.")
