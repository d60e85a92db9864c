"""The tiles of one launch: those that are free, and why each of the others stays."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nosa_tune.search.autotune.analysis.tiles import algebra
from nosa_tune.search.autotune.analysis.tiles.grouping import Grouping, grouping_of
from nosa_tune.search.autotune.analysis.tiles.judging import ONLY_COVERS, Freedom, freedom_of
from nosa_tune.search.autotune.analysis.tiles.positions import Doubt
from nosa_tune.search.autotune.analysis.tiles.terms import Op, Term, as_term
from nosa_tune.search.autotune.analysis.tiles.trace import Trace, Unfollowed
from nosa_tune.search.autotune.analysis.tiles.tracing import tile_atom, trace_of


class Multiple(NamedTuple):
    """A constant that is so many times a free tile, as a block's rows are of its tokens."""

    of: str
    times: int


@dataclass(frozen=True)
class Tiles:
    # The launch's value of each constant that is a length, a step or a group's size.
    written: dict[str, int] = field(default_factory=dict)
    free: dict[str, Freedom] = field(default_factory=dict)
    multiples: dict[str, Multiple] = field(default_factory=dict)
    groupings: dict[str, Grouping] = field(default_factory=dict)
    # Those that are a length and a step, and yet not free, with the reason.
    staying: dict[str, str] = field(default_factory=dict)
    unfollowed: str = ""  # what kept the source from being followed at all
    multiplies: bool = False  # whether the kernel has a matrix product

    @property
    def movable(self) -> list[str]:
        return [*self.free, *self.multiples, *self.groupings]

    def are_free_to_be(self, values: Mapping[str, Any]) -> bool:
        """Whether these are all free tiles, at sizes that go together.

        Those left out are as written.
        """
        if not values.keys() <= {*self.movable} or not all(map(_is_power_of_two, values.values())):
            return False
        sizes = self.written | dict(values)
        return all(sizes[name] == times * sizes[of] for name, (of, times) in self.multiples.items())


def find_tiles(jit: Any, arguments: Mapping[str, Any], constants: Collection[str]) -> Tiles:
    """Analyses a launch, from all its arguments. Of any but constants, only the type counts."""
    integers = {
        name: arguments[name]
        for name in constants
        if type(arguments[name]) is int and arguments[name] > 0
    }
    try:
        survey = trace_of(
            jit, arguments, constants, {name: tile_atom(name).term for name in integers}
        )
        lengths = [name for name in integers if tile_atom(name).term in survey.lengths]
        symbols = {name: tile_atom(name).term for name in lengths}
        trace = trace_of(jit, arguments, constants, symbols)
    except Unfollowed as obstacle:
        return Tiles(unfollowed=str(obstacle))

    multiples = {}
    steps = [name for name in integers if name not in lengths and _is_a_step(name, lengths, survey)]
    for length in lengths:
        for step in steps:
            times = integers[length] // integers[step]
            if (
                times * integers[step] == integers[length]
                and step not in symbols
                and _reason_to_stay(length, trace) == ONLY_COVERS
            ):
                tied = symbols | {step: tile_atom(step).term, length: tile_atom(step).term * times}
                with suppress(Unfollowed):
                    tied_trace = trace_of(jit, arguments, constants, tied)
                    if _reason_to_stay(step, tied_trace) is None:
                        symbols = tied
                        trace = tied_trace
                        multiples[length] = Multiple(step, times)

    reasons = {name: _reason_to_stay(name, trace) for name in symbols if name not in multiples}
    free = {
        name: freedom_of(tile_atom(name), trace)
        for name, reason in reasons.items()
        if reason is None
    }
    groupings = _groupings(survey, integers, tiles=symbols)
    return Tiles(
        written={name: integers[name] for name in (*symbols, *steps, *groupings)},
        free=free,
        multiples=multiples,
        groupings=groupings,
        staying={
            name: reason for name, reason in reasons.items() if reason and reason != ONLY_COVERS
        },
        multiplies=any(_has_product(access.other) for access in trace.accesses),
    )


def _groupings(
    survey: Trace, integers: Mapping[str, int], tiles: Collection[str]
) -> dict[str, Grouping]:
    """Finds the constants that set a grouped order. In the survey, every integer is a symbol."""
    others = [name for name in integers if name not in tiles]
    as_written = {tile_atom(name): as_term(integers[name]) for name in others}
    groupings = {}
    for name in others:
        grouping = grouping_of(tile_atom(name), survey)
        if grouping:
            programs = algebra.substituted(grouping.programs, as_written)
            groupings[name] = Grouping(grouping.axis, programs)
    return groupings


def _reason_to_stay(name: str, trace: Trace) -> str | None:
    try:
        freedom_of(tile_atom(name), trace)
    except Doubt as doubt:
        return str(doubt)
    return None


def _is_a_step(name: str, lengths: list[str], trace: Trace) -> bool:
    """Whether it is in a loop's bounds or a block's size, or steps a program's index.

    A stride that multiplies that index is no step.
    """
    tile = tile_atom(name)
    extents = [
        *trace.lengths,
        *(bound for loop in trace.loops.values() for bound in (loop.stop, loop.step)),
    ]
    if any(tile in extent.atoms for extent in extents):
        return True
    other_tiles = set(map(tile_atom, lengths))
    stepped = (access.address.coefficient_of(tile) for access in trace.accesses)
    return any(
        term.axes and other_tiles.isdisjoint(term.factors) and not any(term.having(Op.LANE))
        for term in stepped
    )


def _has_product(stored: Term) -> bool:
    return any(call.arguments[0] == "multiply" for call in stored.having(Op.CALL))


def _is_power_of_two(value: Any) -> bool:
    return type(value) is int and value > 0 and value & (value - 1) == 0
