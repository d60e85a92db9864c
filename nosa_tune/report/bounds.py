"""What limits a winner's speed, going by its rates and by what the compiler said of it."""

from typing import NamedTuple

from nosa_tune.db.records import Winner
from nosa_tune.kernel_templates.linear.fp8_products import Product
from nosa_tune.kernel_templates.template import Template, Tunable
from nosa_tune.search.autotune.keys import is_autotuned
from nosa_tune.search.core.timing import is_at_memory_speed
from nosa_tune.search.plans.catalogue import workload_of


class Peaks(NamedTuple):
    """A GPU's rates, from its data sheet."""

    flops: float  # dense, in 16 bits
    bytes: float
    multiprocessors: int


PEAKS = {
    "H100 80GB HBM3": Peaks(989e12, 3.35e12, 132),
    "H200": Peaks(989e12, 4.8e12, 132),
    "A100-SXM4-80GB": Peaks(312e12, 2.039e12, 108),
}
NEAR = 0.5  # of a data sheet's rate, of which cuBLAS sustains 70%
LAUNCH_US = 10
FEW_WARPS = 8


def peaks_of(gpu: str) -> Peaks | None:
    return next((peaks for name, peaks in PEAKS.items() if name in gpu), None)


def rates_of(winner: Winner, template: Template) -> tuple[float, float]:
    """Computes its FLOPs and bytes per second, counting only the work that the result needs."""
    cost = template.cost(workload_of(winner.workload))
    seconds = winner.time_us / 1e6
    return cost.flops / seconds, cost.bytes / seconds


def shares_of_peak(winner: Winner, template: Tunable | None) -> tuple[float, float] | None:
    """Computes its shares of the peak arithmetic and of the peak memory bandwidth."""
    peaks = peaks_of(winner.gpu)
    if not peaks or not isinstance(template, Template) or template.crosses_pcie:
        return None
    flops, moved = rates_of(winner, template)
    peak_flops = 2 * peaks.flops if isinstance(template, Product) else peaks.flops  # FP8 has twice
    return flops / peak_flops, moved / peaks.bytes


def bound_of(winner: Winner, template: Tunable | None) -> str:
    """Says what limits it, or nothing if too little is known.

    A rate is measured, but any other cause is only the likeliest.
    """
    facts = winner.compiled
    peaks = peaks_of(winner.gpu)
    if getattr(template, "crosses_pcie", False):
        return "bound by PCIe"
    arithmetic, memory = shares_of_peak(winner, template) or (0, 0)
    share, resource = max((arithmetic, "arithmetic"), (memory, "memory"))
    if share > NEAR:
        return f"bound by {resource}, at {share:.0%} of its peak"
    if winner.arch and winner.time_us < LAUNCH_US:
        return "bound by the latency of a launch"
    if is_at_memory_speed(winner.time_us, facts.get("memory_us")):
        return f"bound by memory, at {facts['memory_us'] / winner.time_us:.0%} of a copy's speed"
    if "occupancy" not in facts:
        return f"far from both peaks, at {share:.0%} of its {resource}'s" if share else ""
    # A template is compiled away from its GPU, so the grid of a persistent one is not the real one.
    if peaks and is_autotuned(winner) and facts["programs"] < peaks.multiprocessors:
        return (
            f"likely bound by its grid: {facts['programs']} programs for {peaks.multiprocessors} "
            "multiprocessors"
        )
    causes = {
        f"its {facts['matrix']} products": facts["matrix"],
        "its spills": facts.get("spills"),
        "latency": facts["occupancy"] <= FEW_WARPS,
    }
    cause = next((cause for cause, applies in causes.items() if applies), "its instructions")
    return f"likely bound by {cause}, with {facts['occupancy']} warps to a multiprocessor"
