"""`nosa-tune show`."""

from typing import Annotated

from typer import Exit, Option

from nosa_tune.cli import common


def show(
    method: common.MethodsFlag = None,
    seqlen: Annotated[str | None, Option(help="Only these lengths, such as 32K,64K.")] = None,
    template: common.TemplatesFlag = None,
    kernel: Annotated[
        list[str] | None,
        Option(help="Only the kernels whose names hold this text; may be repeated."),
    ] = None,
    packaged: Annotated[
        bool, Option("--shipped", help="The plans that ship with the package, not the database's.")
    ] = False,
    configs: Annotated[bool, Option("--configs", help="Print each plan's configs.")] = False,
    failures: Annotated[
        bool, Option("--failures", help="List the candidates that failed, and why.")
    ] = False,
    measurements: Annotated[
        bool,
        Option(
            "--measurements",
            help="List every candidate, with its time, registers and shared memory.",
        ),
    ] = False,
    check: Annotated[bool, Option("--check", help="Exit 1 if a plan is stale.")] = False,
    db: common.DbFlag = None,
    as_json: common.JsonFlag = False,
) -> None:
    """List stored plans and winners, their gain over the default configs, and what is stale."""
    from nosa_tune.api.custom import find_template
    from nosa_tune.db.store import Store
    from nosa_tune.engine.methods import parse_method
    from nosa_tune.report.listing import Listing
    from nosa_tune.utils.arguments import parse_length
    from nosa_tune.utils.buckets import bucket

    methods = [parse_method(name).name for name in common.comma_list(method) or ()]
    lengths = [bucket(parse_length(length)) for length in common.comma_list(seqlen) or ()]
    named = list(map(find_template, template or ()))
    store = None if packaged else Store.if_any(db)
    listing = Listing.of(
        store, methods, lengths, named, kernels=kernel or (), every=measurements, failures=failures
    )
    if as_json:
        common.print_json(listing.as_json())
    else:
        print(*listing.lines(configs=configs), sep="\n")
    if check and listing.has_stale:
        raise Exit(1)
