"""Records that earlier releases wrote, in today's form.

Migrations, older databases and older exports all use these.
"""

from collections.abc import Callable, Mapping
from typing import Any

Fields = dict[str, Any]


def winner(fields: Fields) -> Fields:
    """Up to database 0003 and export 1, the evidence was a flat object called `basis`."""
    workload = fields.get("workload")
    basis = fields.get("basis", {})
    if fields.get("evidence") or not isinstance(basis, dict) or not isinstance(workload, dict):
        return fields
    if "(dtypes)" not in workload:  # a template's
        return fields
    is_plain = "(others)" in workload
    blank = _names(basis.get("(blank)", ""))
    evidence = {
        "standard": "as written" if is_plain else "vote",
        "unchecked": blank,
        "needs_new_check": is_plain or bool(blank) or not basis,
        "measured_as": basis.get("(measured as)", ""),
        "trial_limit": basis.get("(budget)", 0),
        "time_limit": basis.get("(seconds)"),
    }
    return fields | {"evidence": evidence}


def measurement(fields: Fields) -> Fields:
    """In database 0003, what a check saw was a flat object called `evidence`."""
    evidence = fields.get("evidence")
    if not isinstance(evidence, dict):
        return fields
    results = [
        _result(name, str(tag)) for name, tag in evidence.items() if not name.startswith("(")
    ]
    observed = {"results": results, "blank": _names(evidence.get("(blank)", ""))}
    return fields | {"observed": observed, "time_limit": evidence.get("(seconds)", 0)}


def plan(fields: Fields) -> Fields:
    """A plan that had lost to the defaults used to be stored, and run, like any other."""
    tuned_us = fields.get("time_us")
    default_us = fields.get("default_us")
    if (
        "defaults_won" in fields
        or not isinstance(tuned_us, int | float)
        or not isinstance(default_us, int | float)
    ):
        return fields
    return fields | {"defaults_won": tuned_us > default_us}


BY_TABLE: Mapping[str, Callable[[Fields], Fields]] = {
    "winners": winner,
    "measurements": measurement,
    "plans": plan,
}


def document(fields: Fields) -> Fields:
    """Upgrades a file's lists of records.

    Whatever is malformed is left for the reader to refuse.
    """
    upgraded = dict(fields)
    for name, upgrade in BY_TABLE.items():
        if isinstance(fields.get(name), list):
            upgraded[name] = [
                upgrade(record) if isinstance(record, dict) else record for record in fields[name]
            ]
    return upgraded


def _names(listed: object) -> list[str]:
    return [name for name in str(listed).split(",") if name]


def _result(name: str, tag: str) -> Fields:
    place = {"tensor": name.removeprefix("around "), "is_outside": name.startswith("around ")}
    return {
        "place": place,
        "tag": None if tag == "varies" else tag.removesuffix("~"),
        "is_rearranged": tag.endswith("~"),
    }
