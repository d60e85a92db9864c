"""Which configs may win, going by what their checks saw. Only evidence overrules the fastest.

A check gives a *result* for each *place* that a config wrote: a tag that is the same for configs
that agree.

1. A config that writes outside a tensor is rejected, if another that does some work does not.
2. A config that the reference casts doubt on is rejected, if another is free of doubt.
3. Configs with the same meta-parameters are a *family*, which has one vote. Warps and stages add no
   votes.
4. Where more than half the votes are for one result, any other is rejected.
5. Elsewhere the tensor goes unchecked, but a config must still agree with more than half of its own
   family.
6. A config that its author did not list has no vote. Its results must repeat, and match a standing
   voter's.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping
from fractions import Fraction
from typing import NamedTuple

from nosa_tune.db.evidence import Observation, Place

Ballot = str | None  # a result's tag
UNTOUCHED: Ballot = ""
VARYING: Ballot = None
Reasons = dict[Hashable, str]  # for each config that is rejected


class Witness(NamedTuple):
    family: Hashable
    observed: Observation

    @property
    def places(self) -> set[Place]:
        return {result.place for result in self.observed.results}

    def ballot(self, place: Place) -> Ballot:
        result = self.observed.result_at(place)
        return result.tag if result else UNTOUCHED


Witnesses = Mapping[Hashable, Witness]


class Verdict(NamedTuple):
    rejected: Reasons
    unchecked: list[str]  # tensors


def judge(witnesses: Witnesses, voters: Collection[Hashable]) -> Verdict:
    barred = _strays(witnesses) | _doubted(witnesses)
    standing = {
        config: witness
        for config, witness in witnesses.items()
        if config in voters and config not in barred
    }
    places = sorted({place for witness in witnesses.values() for place in witness.places})

    outvoted: Reasons = {}
    unsettled: set[Place] = set()
    for place in places:
        majority = _majority(standing.values(), place)
        outvoted = _outvoted_at(place, standing) | outvoted
        if majority in ([], [VARYING]):
            unsettled.add(place)
    if len(outvoted) == len(standing):  # then the evidence is for none of them
        outvoted = {}
        unsettled = set(places)

    trusted = [witness for config, witness in standing.items() if config not in outvoted]
    for witness in trusted:
        unsettled |= {result.place for result in witness.observed.results if result.is_rearranged}
    for config, witness in witnesses.items():
        if config in standing:
            continue
        fault = _fault_of_unlisted(witness, trusted, places)
        if fault:
            outvoted[config] = fault
    return Verdict(outvoted | barred, sorted({place.tensor for place in unsettled}))


def _strays(witnesses: Witnesses) -> Reasons:
    overruns = {
        config: {place.tensor for place in witness.places if place.is_outside}
        for config, witness in witnesses.items()
        if witness.places
    }
    made_by_all = set.intersection(*overruns.values()) if overruns else set()
    return {
        config: f"it writes outside {min(tensors - made_by_all)}"
        for config, tensors in overruns.items()
        if tensors - made_by_all
    }


def _doubted(witnesses: Witnesses) -> Reasons:
    doubts = {
        config: witness.observed.doubt
        for config, witness in witnesses.items()
        if witness.observed.doubt
    }
    return doubts if len(doubts) < len(witnesses) else {}


def _outvoted_at(place: Place, standing: Witnesses) -> Reasons:
    majority = _majority(standing.values(), place)
    if majority == [VARYING]:
        return {}
    if majority:
        reason = f"{_describe(place)} differs from that of most configs"
        return {
            config: reason
            for config, witness in standing.items()
            if witness.ballot(place) not in majority
        }

    families = _families(standing.values())
    within_family = {family: _majority(members, place) for family, members in families.items()}
    return {
        config: f"{_describe(place)} changes with the warps or stages alone"
        for config, witness in standing.items()
        if witness.ballot(place) not in within_family[witness.family]
    }


def _fault_of_unlisted(witness: Witness, trusted: list[Witness], places: list[Place]) -> str | None:
    if not places:
        return "nothing was written that could be compared"
    for place in places:
        if witness.ballot(place) == VARYING:
            return f"{_describe(place)} changes from launch to launch"
        result = witness.observed.result_at(place)
        if all(result != voter.observed.result_at(place) for voter in trusted):
            return f"{_describe(place)} differs from that of the listed configs"
    return None


def _majority(witnesses: Iterable[Witness], place: Place) -> list[Ballot]:
    """Finds the ballot with more than half the votes. The list is empty if there is none.

    A family that is of two minds splits its vote.
    """
    families = _families(witnesses)
    votes = defaultdict[Ballot, Fraction](Fraction)
    for members in families.values():
        for witness in members:
            votes[witness.ballot(place)] += Fraction(1, len(members))
    return [ballot for ballot, count in votes.items() if 2 * count > len(families)]


def _families(witnesses: Iterable[Witness]) -> dict[Hashable, list[Witness]]:
    families = defaultdict[Hashable, list[Witness]](list)
    for witness in witnesses:
        families[witness.family].append(witness)
    return families


def _describe(place: Place) -> str:
    what = f"what it writes around {place.tensor}" if place.is_outside else f"its {place.tensor}"
    return f"on redrawn data, {what}" if place.is_redrawn else what
