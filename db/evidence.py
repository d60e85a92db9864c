"""What checks have seen of a user's kernel.

Templates need none of this, since each has a reference.
"""

from dataclasses import dataclass, field
from enum import StrEnum

from nosa_tune.db.values import Amount, Count, Json, Text


class Standard(StrEnum):
    """What counts as the right result."""

    REFERENCE = "reference"
    AS_WRITTEN = "as written"
    VOTE = "vote"


@dataclass(frozen=True, order=True)
class Place:
    """Where a check looks for a result."""

    tensor: Text
    is_outside: bool = False  # the memory around the tensor, which belongs to no argument
    is_redrawn: bool = False  # after a launch on redrawn data, and not on the call's own


@dataclass(frozen=True)
class Result:
    """What one config left in one place."""

    place: Place
    # Configs that agree share it. It is None if the result changes from launch to launch.
    tag: Text | None
    is_rearranged: bool = False  # partial sums that lie differently, but have the same total


@dataclass(frozen=True)
class Observation:
    """What the check of one config saw."""

    results: tuple[Result, ...] = ()
    shown: tuple[Text, ...] = ()  # outputs that held data to compare
    # Outputs that held only zeros or NaN, on which right and wrong code agree.
    blank: tuple[Text, ...] = ()
    # How it misses its reference, where the kernel and the reference may both be right.
    doubt: Text = ""

    def result_at(self, place: Place) -> Result | None:
        """What the config left in that place, or None if it left the place alone."""
        return next((result for result in self.results if result.place == place), None)


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """What a kernel's winner rests on."""

    standard: Standard
    sizes: list[Json] = field(default_factory=list)  # of each call on which it was checked
    unchecked: list[Text] = field(default_factory=list)  # tensors on which the checks say nothing
    tolerance: Amount | None = None  # None for the default
    # It was checked by an earlier release, in a way that could miss a wrong result.
    needs_new_check: bool = False

    measured_as: Text = ""  # the fingerprint of its search's measurements
    trial_limit: Count = 0  # the configs that its search was allowed
    time_limit: Amount | None = None  # in seconds, if some config ran out of it
    buckets: list[Text] = field(default_factory=list)  # the names in its key that were rounded up
    restriction: Text = ""  # why its search tried fewer configs than were asked for

    # For whoever reads an export. A launch works the last two out again from its kernel's source.
    written: Json = field(default_factory=dict)  # the values that the winner's took the place of
    grid: list[Text] = field(default_factory=list)  # how the grid follows the tiles that have moved
    # A launch for which one is false runs as written.
    guards: list[Text] = field(default_factory=list)
