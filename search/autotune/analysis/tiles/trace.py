"""What a run of a kernel on symbols leaves: its accesses to memory, and its loops."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, NamedTuple

from nosa_tune.search.autotune.analysis.tiles.algebra import substituted
from nosa_tune.search.autotune.analysis.tiles.terms import ONE, Atom, Op, Term, as_term

Shape = tuple[Term, ...]


class Unfollowed(Exception):
    """The kernel does something that the run cannot follow. The message names it."""


class Value(NamedTuple):
    """A scalar or a block. Whatever is known at compile time stays the Python object that it is."""

    term: Term
    shape: Shape = ()


class Carried(NamedTuple):
    """A variable that a loop changes by more than a fixed step."""

    atom: Atom  # its value as an iteration starts
    update: Term  # and as that ends
    shape: Shape


@dataclass(eq=False)
class Loop:
    """`for index in range(start, stop, step)`."""

    iteration: Atom
    start: Term
    stop: Term
    step: Term
    carried: dict[str, Carried] = field(default_factory=dict)

    @property
    def index(self) -> Term:
        return self.start + self.step * self.iteration.term


class MemoryAccess(NamedTuple):
    address: Term
    mask: Term
    other: Term  # what a store writes, or what a load gives where its mask is false
    writes: bool
    conditions: tuple[Term, ...]  # under which it is reached
    loops: tuple[Loop, ...]


@dataclass
class Trace:
    written: Mapping[Atom, Term]  # the launch's own value of each tile
    accesses: list[MemoryAccess] = field(default_factory=list)
    loops: dict[int, Loop] = field(default_factory=dict)  # by their numbers
    lengths: set[Term] = field(default_factory=set)  # of each `arange`
    doubts: dict[Atom, str] = field(default_factory=dict)  # of tiles, that arose on the way
    # The tiles that the compiler is told some value is a multiple of.
    hinted: set[Atom] = field(default_factory=set)

    # Where the run is.
    conditions: tuple[Term, ...] = ()
    open_loops: tuple[Loop, ...] = ()

    def access(self, address: Term, mask: Term, other: Term, *, writes: bool) -> None:
        self.accesses.append(
            MemoryAccess(
                address, mask, other, writes, conditions=self.conditions, loops=self.open_loops
            )
        )

    def at_compile_time(self, value: Any) -> Any:
        """Gives the Python value if the launch's tiles settle it, and otherwise the `Value`.

        Tiles that settle a value must then stay.
        """
        if not isinstance(value, Value) or any(atom.op in RUN_TIME for atom in value.term.atoms):
            return value
        number = substituted(value.term, self.written).number
        if number is None:
            return value
        for tile in value.term.having(Op.TILE):
            self.doubts.setdefault(tile, "the kernel chooses its code by it")
        return number

    def shaped(self, term: Term, shape: Shape) -> Value:
        """Makes a value, and doubts any tile that spans two of its axes.

        Such a tile makes blocks along a diagonal, which differ with the tile.
        """
        tiles = [tile for length in shape for tile in length.having(Op.TILE)]
        for tile in tiles:
            if tiles.count(tile) > 1:
                self.doubts.setdefault(tile, "it spans two axes of one block")
        return Value(term, shape)


RUN_TIME = {Op.INTEGER, Op.UNKNOWN, Op.LANE, Op.PROGRAM, Op.PROGRAMS, Op.ITERATION, Op.CARRIED}


def as_value(thing: Any) -> Value:
    if isinstance(thing, Value):
        return thing
    if isinstance(thing, int | float):
        return Value(as_term(int(thing) if isinstance(thing, bool) else thing))
    return Value(Atom.of(Op.UNKNOWN, repr(thing)).term)


def broadcast(*values: Value) -> Shape:
    axes = zip_longest(*(reversed(value.shape) for value in values), fillvalue=ONE)
    return tuple(
        reversed(
            [next((length for length in lengths if length is not ONE), ONE) for lengths in axes]
        )
    )
