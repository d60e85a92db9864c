"""`nosa-tune show`."""

from dataclasses import asdict
from typing import Annotated

from rich.console import Console
from rich.table import Table
from typer import Exit, Option

from nosa_tune.cli import common
from nosa_tune.db.exchange import shipped
from nosa_tune.db.records import Status
from nosa_tune.db.store import Store, database_path
from nosa_tune.dispatch.catalogue import Entry, entries
from nosa_tune.dispatch.plan import Origin
from nosa_tune.kernel_templates.workload import bucket
from nosa_tune.runtime.options import format_length, parse_length, parse_method


def show(
    method: common.MethodsFlag = None,
    seqlen: Annotated[str | None, Option(help="Only these lengths, such as 32K,64K.")] = None,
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
    methods = list(map(parse_method, common.comma_list(method) or ()))
    lengths = [bucket(parse_length(length)) for length in common.comma_list(seqlen) or ()]
    path = database_path(db)
    store = Store(path, writable=False) if not packaged and (db is not None or path.exists()) else None
    found = entries(store.results(), Origin.DATABASE) if store else entries(shipped(), Origin.SHIPPED)
    found = [
        e
        for e in found
        if (not methods or e.plan.method in methods) and (not lengths or e.plan.workload.keys in lengths)
    ]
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
        common.print_json({"plans": plans, "failures": list(map(asdict, failed))})
    else:
        print(f"Plans in {path}" if store else "Plans that ship with nosa-tune")
        _print_plans(found, configs=configs)
        for one in failed:
            print(f"{one.template} {one.config}: {one.status}: {one.detail}")
    if check and any(entry.stale for entry in found):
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
            str(entry.plan.schedule),
            f"{record.default_us / record.time_us:.2f}x",
            entry.stale or "",
        )
        table.add_row(*row)
        if configs:
            print(f"\n{' '.join(row[:6])}\n{entry.plan}")
    if not found:
        print("None. `nosa-tune search` finds some.")
    elif not configs:
        Console(markup=False, highlight=False, emoji=False, width=400).print(table)
    if any(not entry.record.arch for entry in found):
        print("Times on the device cpu are from Triton's interpreter, and say nothing about a GPU.")
