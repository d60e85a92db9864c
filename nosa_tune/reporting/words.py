"""Settings as a reader would name them."""

from nosa_tune.errors import InputError
from nosa_tune.kernel_templates.budget import Budget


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
