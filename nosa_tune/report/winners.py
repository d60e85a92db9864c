"""A report's sections on one GPU's search: the winners, and how they were found."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from nosa_tune.db.records import Measurement, Results, TunedPlan, Winner
from nosa_tune.db.values import Json
from nosa_tune.engine.methods import tunables
from nosa_tune.kernel_templates import TEMPLATES
from nosa_tune.kernel_templates.workload import OWN
from nosa_tune.report import plots
from nosa_tune.report.bounds import peaks_of, rates_of, shares_of_peak
from nosa_tune.report.document import Heading, Part, Plot, Table
from nosa_tune.report.listing import describe_compiled
from nosa_tune.report.words import budget_in_words, method_in_words
from nosa_tune.search.autotune.keys import is_autotuned
from nosa_tune.search.plans.catalogue import RETIRED, workload_of
from nosa_tune.search.plans.history import History, histories
from nosa_tune.utils.arguments import format_length
from nosa_tune.utils.gpu import Gpu
from nosa_tune.utils.text import counted, pairs

Items = frozenset[tuple[str, object]]


def tuning_parts(
    gpu: Gpu, results: Results, measurements: Sequence[Measurement], prefix: str
) -> Iterator[Part]:
    """Yields the sections on one GPU. `prefix` starts the names of the plots' files."""
    yield Heading(f"The search on {gpu.name}", 1)
    for part in _sections(gpu, results, measurements, prefix):
        yield Heading(f"{part.text}: {gpu.name}") if isinstance(part, Heading) else part


def _sections(
    gpu: Gpu, results: Results, measurements: Sequence[Measurement], prefix: str
) -> Iterator[Part]:
    if not gpu.arch:
        yield "These times are from Triton's interpreter, and say nothing about a GPU."
    winners = [winner for winner in results.winners if winner.gpu == gpu.name]
    yield from _kernels(list(filter(is_autotuned, winners)), measurements)
    winners = [winner for winner in winners if not is_autotuned(winner)]
    if not winners:
        return
    yield from _gains([plan for plan in results.plans if plan.gpu == gpu.name])
    yield from _rooflines(gpu, winners)
    studies = [
        history for tunable in tunables().values() for history in histories(tunable, measurements)
    ]
    if not studies:
        yield (
            "Convergence and parameter importance need the search's own database, "
            "which has its measurements."
        )
        return
    by_fullness = sorted(studies, key=lambda history: (len(history.times), _size(history.workload)))
    fullest = {history.tunable.name: history for history in by_fullness}
    yield from _convergence(dict(sorted(fullest.items())), prefix)


def _kernels(winners: Sequence[Winner], measurements: Sequence[Measurement]) -> Iterator[Part]:
    latest = defaultdict[tuple[str, Items], dict[Items, str]](dict)
    for measured in measurements:
        key = measured.template, frozenset(measured.workload.items())
        latest[key][frozenset(measured.config.items())] = measured.status
    rows = []
    for winner in sorted(winners, key=lambda winner: winner.template):
        counts = counted(
            latest[winner.template, frozenset(winner.workload.items())].values()
        ) or str(winner.trials)
        speed = f"{winner.time_us:,.1f}", f"{winner.default_us / winner.time_us:.2f}×"
        rows.append(
            [
                winner.template,
                pairs(winner.workload),
                pairs(winner.config),
                *speed,
                describe_compiled(winner.compiled),
                counts,
            ]
        )
    if rows:
        yield Heading("Autotuned kernels")
        yield (
            "Each kernel's winner for each key, with its gain over the first config in the "
            "kernel's list."
        )
        yield Table(["kernel", "key", "winner", "µs", "gain", "compiled", "configs"], rows)


def _size(workload: Json) -> tuple[int, ...]:
    """Orders workloads by their work, so that a few tokens on a long cache come early."""
    sizes = workload_of(workload)
    return (
        sizes.tokens * sizes.keys,
        sizes.keys,
        sizes.mlp,
        sizes.hidden,
        sizes.q_heads,
        sizes.batch,
        sizes.budget.total,
    )


def _describe(workload: Json) -> str:
    sizes = [
        f"{format_length(workload[name])} {name}"
        for name in ("tokens", "keys")
        if workload.get(name)
    ]
    sizes += [
        f"{name.removeprefix(OWN)} {size}"
        for name, size in workload.items()
        if name.startswith(OWN)
    ]
    if "batch" in workload:
        sizes.append(f"batch {workload['batch']}")
    return ", ".join(
        filter(
            None,
            [*sizes, budget_in_words(str(workload.get("budget", ""))), workload_of(workload).lossy],
        )
    )


def _gains(plans: Sequence[TunedPlan]) -> Iterator[Part]:
    lengths = sorted({workload_of(plan.workload).keys for plan in plans})
    gains: dict[tuple[str, ...], dict[int, str]] = {}
    for plan in plans:
        key = plan.workload
        sizes = workload_of(plan.workload)
        model = f"{plan.model} in {sizes.lossy}" if sizes.lossy else plan.model
        phase: str = sizes.phase
        if 1 < sizes.queries < sizes.keys:
            phase += f" of {format_length(sizes.queries)}"
        budget = budget_in_words(str(key.get("budget", "")))
        method = method_in_words(plan.method, plan.offload)
        row = model, phase, str(sizes.batch), budget, method
        gains.setdefault(row, {})[sizes.keys] = f"{plan.default_us / plan.time_us:.2f}×"
    if gains:
        yield Heading("Tuned against default")
        yield "Each plan's speed over the plan of all defaults, on one real layer, timed in turns."
        rows = [
            [*row, *(gains[row].get(length, "") for length in lengths)] for row in sorted(gains)
        ]
        yield Table(
            ["model", "phase", "batch", "budget", "method", *map(format_length, lengths)], rows
        )


def _rooflines(gpu: Gpu, winners: Sequence[Winner]) -> Iterator[Part]:
    peaks = peaks_of(gpu.name)
    rows = []
    by_size = sorted(winners, key=lambda winner: _size(winner.workload))
    largest = {
        (winner.workload["phase"], winner.template): winner
        for winner in by_size
        if winner.template not in RETIRED
    }
    for (phase, name), winner in sorted(largest.items()):
        rates = ["", "", ""]
        if name in TEMPLATES and TEMPLATES[name].stream == "main":
            flops, moved = rates_of(winner, TEMPLATES[name])
            shares = shares_of_peak(winner, TEMPLATES[name])
            share = f"{max(shares):.0%}" if shares else ""
            rates = [f"{flops / 1e12:,.0f}", f"{moved / 1e9:,.0f}", share]
        gain = f"{winner.default_us / winner.time_us:.2f}×"
        rows.append(
            [phase, name, _describe(winner.workload), f"{winner.time_us:,.1f}", gain, *rates]
        )
    yield Heading("Templates and their rooflines")
    yield (
        "Each template's winner on the workload with the most work, and its gain over the default "
        "config. The rates count only the work that the result needs. Transfers are bound by PCIe, "
        "and those of prefill are timed with the products that they run beside."
    )
    if peaks:
        yield (
            f"The roofline is the most that the data sheet allows: {peaks.flops / 1e12:,.0f} "
            f"TFLOP/s, twice that in FP8, or {peaks.bytes / 1e9:,.0f} GB/s."
        )
    else:
        yield "This device's peak rates are not known, so no share of them is given."
    yield Table(
        ["phase", "template", "workload", "µs", "gain", "TFLOP/s", "GB/s", "of roofline"], rows
    )


def _convergence(studies: dict[str, History], prefix: str) -> Iterator[Part]:
    firsts = {name: next(filter(None, history.times.values())) for name, history in studies.items()}
    curves = {
        name: [best / firsts[name] for best in history.best_so_far()]
        for name, history in studies.items()
    }
    yield Heading("Convergence")
    yield (
        "Each template's longest study. It starts from the default, "
        "and from one config of each algorithm."
    )
    yield Plot(
        f"{prefix}convergence.svg",
        "The best time so far, by configs measured",
        plots.convergence(curves),
    )
    yield Heading("Parameter importance")
    yield (
        "Optuna's PED-ANOVA on the same studies: each parameter's share in setting the fastest "
        "configs apart."
    )
    rows = []
    for name, history in studies.items():
        shares = ", ".join(f"{key} {share:.0%}" for key, share in history.importance().items())
        rows.append([name, str(len(history.times)), shares])
    yield Table(["template", "configs", "importance"], rows)
