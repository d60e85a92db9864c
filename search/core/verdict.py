"""Which configs may win, going by what they wrote. Only evidence overrules the fastest.

A config's evidence gives a *result* for each tensor that it wrote: a tag that is the same for configs that agree.

1. A config that writes around a tensor, where another that does some work does not, is rejected.
2. Configs with the same meta-parameters are a *family*, which has one vote. Warps and stages add no votes.
3. Where more than half the votes are for one result, any other is rejected.
4. Elsewhere the tensor goes unchecked, but a config must still agree with more than half of its own family.
5. A config that its author did not list has no vote. Its results must repeat, and match a standing voter's.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping
from fractions import Fraction
from typing import NamedTuple

from nosa_tune.db.records import Json

AROUND = "around "  # starts the name of the memory beside a tensor, which belongs to no argument
VARIES = "varies"  # a result that changes from one launch to the next
REARRANGED = "~"  # ends the tag of partial sums that lie differently but have the same total
NOTE = "("  # starts the name of evidence that is no result


class Witness(NamedTuple):
    family: Hashable
    evidence: Json

    @property
    def tensors(self) -> set[str]:
        return {name for name in self.evidence if not name.startswith(NOTE)}

    def result(self, tensor: str) -> str:
        """Empty if it left the tensor alone."""
        return self.evidence.get(tensor, "").removesuffix(REARRANGED)


class Verdict(NamedTuple):
    rejected: dict[Hashable, str]  # with the reason
    unchecked: list[str]  # tensors


def judge(witnesses: Mapping[Hashable, Witness], voters: Collection[Hashable]) -> Verdict:
    strays = _strays(witnesses)
    standing = {config: one for config, one in witnesses.items() if config in voters and config not in strays}
    outvoted, unchecked = dict[Hashable, str](), list[str]()
    for tensor in (tensors := sorted({name for one in witnesses.values() for name in one.tensors})):
        families = defaultdict[Hashable, list[str]](list)
        for one in standing.values():
            families[one.family].append(one.result(tensor))
        most = _majority(list(families.values()))
        if most in (None, VARIES) or any(one.evidence.get(tensor, "")[-1:] == REARRANGED for one in standing.values()):
            unchecked.append(tensor)
        for config, one in standing.items():
            if most is None and one.result(tensor) != _majority([families[one.family]]):
                outvoted.setdefault(config, f"its {tensor} changes with the warps or stages alone")
            elif most not in (None, VARIES, one.result(tensor)):
                outvoted.setdefault(config, f"its {tensor} differs from that of most configs")
    if len(outvoted) == len(standing):  # then the evidence is for none of them
        outvoted, unchecked = {}, tensors

    trusted = [one for config, one in standing.items() if config not in outvoted]
    for config in witnesses.keys() - standing.keys():
        if not tensors:
            outvoted[config] = "nothing was written that could be compared"
        for tensor in tensors:
            if (result := witnesses[config].evidence.get(tensor)) == VARIES:
                outvoted.setdefault(config, f"its {tensor} changes from launch to launch")
            elif all(result != one.evidence.get(tensor) for one in trusted):
                outvoted.setdefault(config, f"its {tensor} differs from that of the listed configs")
    return Verdict(outvoted | strays, unchecked)


def _strays(witnesses: Mapping[Hashable, Witness]) -> dict[Hashable, str]:
    around = {config: {name for name in one.tensors if name.startswith(AROUND)} for config, one in witnesses.items()}
    working = [around[config] for config, one in witnesses.items() if one.tensors]
    allowed = set.intersection(*working) if working else set()
    return {
        config: f"it writes outside {min(names - allowed).removeprefix(AROUND)}"
        for config, names in around.items()
        if names - allowed
    }


def _majority(families: list[list[str]]) -> str | None:
    """A family that is of two minds splits its vote."""
    votes = Counter[str]()
    for results in families:
        for result in results:
            votes[result] += Fraction(1, len(results))  # type: ignore[assignment]
    return next((result for result, count in votes.items() if 2 * count > len(families)), None)
