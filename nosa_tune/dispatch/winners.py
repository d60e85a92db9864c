"""Finding the stored winners that suit a key: its own, and then its neighbours'."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from enum import StrEnum
from typing import Protocol

import triton

from nosa_tune.db.records import Winner
from nosa_tune.db.values import Choices, Json, Scalar
from nosa_tune.utils.gpu import Gpu


class Origin(StrEnum):
    """Where a config came from, from the most trustworthy to the least."""

    DATABASE = "database"
    SHIPPED = "shipped"
    NEAR = "near"  # this GPU, a similar workload
    ARCHITECTURE = "architecture"  # another GPU of the same architecture
    DEFAULT = "default"


class Tuned(Protocol):
    """Anything that has winners."""

    @property
    def name(self) -> str: ...

    @property
    def fingerprint(self) -> str: ...

    @property
    def choices(self) -> Choices:
        """The space that a search would try now."""


def staleness(winner: Winner, tuned: Tuned | None) -> str | None:
    """Says why the winner no longer stands, or returns None if it does.

    Without the code at hand, only the record itself can tell.
    """
    if winner.evidence and winner.evidence.needs_new_check:
        return "it was tuned before configs were checked as they are now"
    if tuned and winner.fingerprint != tuned.fingerprint:
        return "the kernel has changed"
    unmet = unmet_choices(winner, tuned) if tuned else []
    if unmet:
        name, value = unmet[0]
        return f"it has not met {name}={value}"
    if triton.__version__ not in winner.tritons:
        return f"tuned with Triton {', '.join(winner.tritons)}"
    return None


def unmet_choices(winner: Winner, tuned: Tuned) -> list[tuple[str, Scalar]]:
    """Lists the choices that the space has gained since the winner's search."""
    met = winner.choices
    if winner.evidence and not winner.evidence.trial_limit:  # it beat a list, and no space
        met = {name: [value] for name, value in winner.config.items()}
    # An earlier release did not record them, so only a name that its config lacks shows as new.
    elif not met:
        met = {name: tuned.choices.get(name, []) for name in winner.config}
    choices = ((name, value) for name, values in tuned.choices.items() for value in values)
    return [(name, value) for name, value in choices if value not in met.get(name, ())]


def distance(
    wanted: Json, stored: Json, is_size: Callable[[str], object], must_match: Collection[str]
) -> float:
    """Counts the doublings between two keys' sizes, and one for each other difference."""
    total = 0.0
    for name in wanted.keys() | stored.keys():
        ours = wanted.get(name)
        theirs = stored.get(name)
        if ours == theirs:
            continue
        if name in must_match and None not in (ours, theirs):
            return math.inf
        if (
            is_size(name)
            and isinstance(ours, int)
            and isinstance(theirs, int)
            and min(ours, theirs) > 0
        ):
            total += abs(math.log2(ours) - math.log2(theirs))
        else:
            total += 1
    return total


class Winners:
    """The winners for one GPU's architecture, in memory."""

    def __init__(
        self, gpu: Gpu, own: Iterable[Winner] = (), packaged: Iterable[Winner] = ()
    ) -> None:
        self.gpu = gpu
        self._by_name: dict[str, list[Winner]] = defaultdict(list)
        self._exact: dict[tuple[object, ...], list[tuple[Winner, Origin]]] = defaultdict(list)
        for winners, origin in ((own, Origin.DATABASE), (packaged, Origin.SHIPPED)):
            for winner in winners:
                if winner.arch == gpu.arch:
                    self._by_name[winner.template].append(winner)
                    self._exact[winner.identity].append((winner, origin))

    def exact(self, tuned: Tuned, key: Json) -> list[tuple[Winner, Origin]]:
        """Finds the winners for this very key and GPU. A fresh one comes first."""
        found = self._exact.get((self.gpu.name, tuned.name, frozenset(key.items())), [])
        return sorted(found, key=lambda match: staleness(match[0], tuned) is not None)

    def nearest(
        self, tuned: Tuned, gap_to: Callable[[Json], float], farthest: float
    ) -> Iterator[tuple[Winner, Origin]]:
        """Yields the winners within `farthest`, from the nearest. Another GPU adds one to the gap.

        Among the equally close, this GPU's come first, and then fresh ones.
        """
        ranked = []
        for winner in self._by_name[tuned.name]:
            gap = gap_to(winner.workload)
            if gap <= farthest:
                is_foreign = winner.gpu != self.gpu.name
                is_stale = staleness(winner, tuned) is not None
                ranked.append(((gap + is_foreign, is_foreign, is_stale), winner))
        for _, winner in sorted(ranked, key=lambda pair: pair[0]):
            yield winner, Origin.NEAR if winner.gpu == self.gpu.name else Origin.ARCHITECTURE
