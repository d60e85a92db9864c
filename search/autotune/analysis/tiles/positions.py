"""How one tile cuts a range of positions.

A tile's *counter* says which piece is being worked on: it is a loop's iteration, or comes from the
program's index. A lane's *position* is `counter * tile + lane`. Whatever is computed from positions
alone is the same for any tile.
"""

from typing import NamedTuple

from nosa_tune.search.autotune.analysis.tiles import algebra
from nosa_tune.search.autotune.analysis.tiles.terms import ONE, ZERO, Atom, Op, Term
from nosa_tune.search.autotune.analysis.tiles.trace import Trace


class Doubt(Exception):
    """The tile has to stay. The message says why."""


class Located(NamedTuple):
    """A term as `stride * position + rest`."""

    counter: Atom | None
    stride: Term
    rest: Term


class Positions:
    def __init__(self, tile: Atom, trace: Trace) -> None:
        self.tile = tile
        self.lane = Atom.of(Op.LANE, tile.term)
        self.counters: list[Atom] = []
        for access in trace.accesses:
            for term in _terms_in(access.address):
                self._note_counter(term)
        self._is_exposed: dict[Atom, bool] = {}

    def origin(self, counter: Atom) -> Term:
        return counter.term * self.tile.term

    def position(self, counter: Atom) -> Term:
        return self.origin(counter) + self.lane.term

    def locate(self, term: Term) -> Located:
        """Takes a term apart. With no position in it, all of it is the rest."""
        stride = term.coefficient_of(self.lane)
        if stride is not ZERO:
            for counter in self.counters:
                rest = term - stride * self.position(counter)
                if counter not in rest.factors:
                    return Located(counter, stride, rest)
        return Located(None, ZERO, term)

    def bounds_in(self, condition: Term, counter: Atom) -> list[Term]:
        """Finds the scalars that the condition keeps this counter's positions below."""
        bounds = []
        for conjunct in algebra.conjuncts(condition):
            for integer in conjunct.operands_if(Op.NEGATIVE):
                located = self.locate(integer)
                is_scalar = not any(located.rest.having(Op.LANE))
                if located.counter is counter and located.stride is ONE and is_scalar:
                    bounds.append(-located.rest)
        return bounds

    def can_overrun(self, address: Term) -> bool:
        """Whether an address goes on growing with the position.

        One that wraps around, or is clamped, does not.
        """
        return any(map(self._exposes, address.factors))

    def _exposes(self, atom: Atom) -> bool:
        if atom not in self._is_exposed:
            is_limited = atom.op in (Op.REMAINDER, Op.MIN) and any(
                self.lane not in operand.atoms for operand in atom.operands
            )
            has_lane = (
                self.lane in atom.parts
                and not is_limited
                and any(map(self.can_overrun, atom.operands))
            )
            self._is_exposed[atom] = atom is self.lane or has_lane
        return self._is_exposed[atom]

    def _note_counter(self, term: Term) -> None:
        stride = term.coefficient_of(self.lane)
        if stride is ZERO:
            return
        stepped = term.coefficient_of(self.tile)
        for factor in sorted(stepped.factors, key=lambda atom: atom.serial):
            can_count = factor.op == Op.ITERATION or factor.axes
            if (
                can_count
                and stepped.coefficient_of(factor) is stride
                and factor not in self.counters
            ):
                self.counters.append(factor)


def _terms_in(term: Term) -> list[Term]:
    atoms = sorted(term.atoms, key=lambda atom: atom.serial)
    return [term, *(operand for atom in atoms for operand in atom.operands)]
