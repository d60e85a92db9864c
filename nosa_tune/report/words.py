"""Settings as a reader would name them."""

from nosa_tune.errors import InputError
from nosa_tune.evaluation.stages import Stages
from nosa_tune.kernel_templates.selection.budget import Budget
from nosa_tune.utils.arguments import format_length


def method_in_words(method: str, offload: bool) -> str:
    return f"{method}, offload" if offload else method


def budget_in_words(text: str) -> str:
    """Names a budget from its four numbers. Anything else, such as dense's, stays as it is."""
    try:
        budget = Budget.parse(text)
    except InputError:
        return text
    name = {Budget.PAPER: "paper", Budget.RELEASE: "release"}.get(budget)
    if name:
        return f"{name} ({budget.total} blocks)"
    first = "" if budget.init == 1 else f"{budget.init} first, "
    return f"{budget.total} blocks ({first}{budget.local} local, {budget.tail} by query)"


def stages_in_words(profile: Stages) -> str:
    parts = f"{profile.method} at {format_length(profile.seqlen)}", budget_in_words(profile.budget)
    return ", ".join(filter(None, parts)) + density_in_words(profile.density)


def density_in_words(density: float | None) -> str:
    """Gives the density, without which a figure under a threshold means nothing."""
    return "" if density is None else f" (density {density:.0%})"
