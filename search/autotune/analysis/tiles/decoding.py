"""How a program's index becomes a tile's counter. That says how the grid must follow the tile."""

from enum import Enum, auto
from typing import NamedTuple

from nosa_tune.search.autotune.analysis.tiles.positions import Doubt
from nosa_tune.search.autotune.analysis.tiles.terms import ONE, Atom, Op, Term

DIVISIONS = (Op.FLOOR_DIVIDED, Op.CEIL_DIVIDED)
UNCLEAR = "it is not clear how the grid would have to follow it"


class Kind(Enum):
    # The counter is `program // divisor`, so only the grid says how many tiles there are.
    SCALED = auto()
    COUNTED = auto()  # the kernel works that out itself, as `cdiv(length, tile)`
    SEARCHED = auto()  # each program looks for its tile among sequences of any lengths


class Decoding(NamedTuple):
    kind: Kind
    axis: int
    counter: Atom
    divisor: Term = ONE  # if it is scaled
    number: Atom | None = None  # of tiles, if it is counted

    def is_other_index(self, atom: Atom, tile: Atom) -> bool:
        """Whether this is another part of the program's index, such as a head or a column."""
        if (
            self.axis not in atom.axes
            or self.counter in atom.parts
            or any(atom.term.having(Op.LANE))
        ):
            return False
        if self.kind == Kind.SCALED:
            return (
                atom.op == Op.REMAINDER
                and Atom.of(Op.FLOOR_DIVIDED, *atom.operands) in self.counter.term.atoms
            )
        return atom.op in (Op.FLOOR_DIVIDED, Op.REMAINDER, Op.SEARCHED) and bool(
            counts_in(atom.term, tile)
        )


def counts_in(term: Term, tile: Atom) -> list[Atom]:
    """Finds the numbers of tiles in a term: lengths that are divided by the tile."""
    quotients = (
        atom for atom in term.atoms if atom.op in DIVISIONS and atom.operands[1] is tile.term
    )
    return [atom for atom in quotients if not atom.axes and tile not in atom.operands[0].atoms]


def decoding_of(counter: Atom, tile: Atom) -> Decoding:
    if len(counter.axes) > 1:
        raise Doubt(UNCLEAR)
    [axis] = counter.axes
    program = Atom.of(Op.PROGRAM, axis)
    if (
        counter.op == Op.NAMED
        and counter.operands[0] is Atom.of(Op.PROGRAMS, axis).term - 1 - program.term
    ):
        return Decoding(Kind.SCALED, axis, counter)

    divisor = ONE
    quotient: Atom | None = counter
    while quotient and quotient.op == Op.FLOOR_DIVIDED and not quotient.operands[1].axes:
        divisor *= quotient.operands[1]
        quotient = quotient.operands[0].atom
    if quotient is program and tile not in divisor.atoms:
        return Decoding(Kind.SCALED, axis, counter, divisor=divisor)

    searches = list(counter.term.having(Op.SEARCHED))
    is_an_offset = counter.op == Op.NAMED and counter.operands[0].coefficient_of(program) is ONE
    if searches and is_an_offset and all(counts_in(search.term, tile) for search in searches):
        return Decoding(Kind.SEARCHED, axis, counter)
    counts = counts_in(counter.term, tile)
    if len(counts) == 1 and not searches and _is_an_index(counter.term, counts[0]):
        return Decoding(Kind.COUNTED, axis, counter, number=counts[0])
    raise Doubt(UNCLEAR)


def _is_an_index(term: Term, count: Atom) -> bool:
    """Whether it is made of the program's index alone.

    An offset from the host would be in tiles as it wrote them.
    """
    reversed_index = count.term - 1 - term
    if count in term.factors and count not in reversed_index.factors:
        term = reversed_index
    return all(
        any(_is_part_of_index(factor, count) for factor in product) for product in term.products
    )


def _is_part_of_index(atom: Atom, count: Atom) -> bool:
    takes_apart = atom.op in (Op.FLOOR_DIVIDED, Op.REMAINDER, Op.NAMED)
    return atom.op == Op.PROGRAM or (takes_apart and _is_an_index(atom.operands[0], count))
