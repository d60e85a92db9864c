"""Settings as a reader would name them."""

from nosa_tune.bench.stages import Stages
from nosa_tune.errors import InputError
from nosa_tune.kernel_templates.selection.budget import Budget
from nosa_tune.utils.arguments import format_length


def method_in_words(method: str, offload: bool) -> str:
    return method + ", offload" * offload


def budget_in_words(text: str) -> str:
    """From its four numbers. Anything else, such as dense's empty budget, stays as it is."""
    try:
        budget = Budget.parse(text)
    except InputError:
        return text
    if name := {Budget.PAPER: "paper", Budget.RELEASE: "release"}.get(budget):
        return f"{name} ({budget.total} blocks)"
    first = f"{budget.init} first, " * (budget.init != 1)
    return f"{budget.total} blocks ({first}{budget.local} local, {budget.tail} by query)"


def stages_in_words(one: Stages) -> str:
    parts = f"{one.method} at {format_length(one.seqlen)}", budget_in_words(one.budget)
    return ", ".join(filter(None, parts)) + density_in_words(one.density)


def density_in_words(density: float | None) -> str:
    """A figure under a threshold means nothing without it."""
    return "" if density is None else f" (density {density:.0%})"
