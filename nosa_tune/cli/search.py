"""`nosa-tune search`."""

import sys
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from nosa_tune.cli import common
from nosa_tune.cli.flags import Checkpoint

if TYPE_CHECKING:
    from nosa_tune.search.plans.tune import TuneResult


def search(
    checkpoint: Checkpoint,
    method: common.MethodsFlag = None,
    seqlen: common.LengthsFlag = None,
    cached: Annotated[
        str, Option(help="Tokens that the cache holds before those of --seqlen, such as 128K.")
    ] = "0",
    chunk: Annotated[
        str | None, Option(help="For vLLM: its --max-num-batched-tokens, such as 8K.")
    ] = None,
    template: common.TemplatesFlag = None,
    size: common.SizesFlag = None,
    decode: common.DecodeFlag = False,
    offload: common.OffloadsFlag = None,
    budget: common.BudgetsFlag = None,
    batch: Annotated[
        list[int] | None,
        Option(help="Sequences per call; may be repeated. Default: 4 on a GPU, else 1."),
    ] = None,
    trials: Annotated[
        int | None, Option(help="Configs per template and workload. Default: 24 on a GPU, else 2.")
    ] = None,
    time_limit: Annotated[
        float | None, Option(help="Stop after this many seconds; the same command continues.")
    ] = None,
    max_memory: Annotated[
        float | None, Option(help="Skip plans whose prefill needs more GiB than this.")
    ] = None,
    seed: Annotated[int, Option(help="Optuna's seed.")] = 0,
    ray: Annotated[
        str | None, Option(help="A Ray cluster's address. Its GPUs replace the local ones.")
    ] = None,
    as_json: common.JsonFlag = False,
) -> None:
    """Tune and store plans from a model's config, then run a short prefill on one of them."""
    from nosa_tune.evaluation.trial import trial_run
    from nosa_tune.report.prefill import print_prefill
    from nosa_tune.search.plans.tune import tune

    try:
        result = tune(
            # RoPE has no say in a search.
            **{name: value for name, value in vars(checkpoint).items() if name != "rope_theta"},
            methods=common.comma_list(method),
            seqlens=common.comma_list(seqlen),
            cached=cached,
            decode=decode,
            templates=template or (),
            offload=offload,
            batch=batch,
            budget=budget,
            trials=trials,
            seed=seed,
            ray=ray,
            time_limit=time_limit,
            max_memory=max_memory,
            chunk=chunk,
            sizes=list(map(common.named_sizes, size or ())),
        )
    except KeyboardInterrupt:
        print(
            "Interrupted. Every measurement so far is stored; run the same command to continue.",
            file=sys.stderr,
        )
        raise Exit(130) from None
    if not as_json:
        _print_summary(result)
    prefill = None
    if result.complete and result.plans and ray is None and not decode:
        target = min(
            result.plans,
            key=lambda target: (target.seqlen, target.method != "sparse", target.offload),
        )
        source, _, where = replace(checkpoint, indexer=None).resolved()
        prefill = None if target.cached else trial_run(source, target, result.db, where)
    if as_json:
        records = {
            "plans": list(map(asdict, result.plans.values())),
            "winners": list(map(asdict, result.winners)),
        }
        skipped = {str(target): reason for target, reason in result.skipped.items()}
        common.print_json(
            vars(result) | records | {"db": str(result.db), "skipped": skipped, "prefill": prefill}
        )
    elif prefill:
        print()
        print_prefill(prefill)


def _print_summary(result: "TuneResult") -> None:
    from nosa_tune.report.listing import describe_winner

    for target, reason in result.skipped.items():
        print(f"skipped {target}: {reason}")
    for target, plan in result.plans.items():
        print(f"{target}: {plan.default_us / plan.time_us:.2f}x the default configs")
    for winner in result.winners:
        print(describe_winner(winner))
    outcomes = ", ".join(f"{count} {status}" for status, count in result.outcomes.items()) or "none"
    print(f"New measurements: {outcomes}. Stored in {result.db}")
    if any(not record.arch for record in (*result.plans.values(), *result.winners)):
        print("These times are from Triton's interpreter on the CPU, and say nothing about a GPU.")
    if not result.complete:
        print("The time limit came first. Run the same command to continue.")
