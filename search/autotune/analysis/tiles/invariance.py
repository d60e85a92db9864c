"""Showing that a value is the same whatever the tile is.

Each check raises `Doubt` where it cannot.
"""

from nosa_tune.search.autotune.analysis.tiles import algebra
from nosa_tune.search.autotune.analysis.tiles.decoding import Decoding
from nosa_tune.search.autotune.analysis.tiles.padding import adds_nothing
from nosa_tune.search.autotune.analysis.tiles.positions import Doubt, Positions
from nosa_tune.search.autotune.analysis.tiles.terms import ONE, ZERO, Atom, Op, Term, product_of
from nosa_tune.search.autotune.analysis.tiles.trace import Carried, Loop, Trace

PER_TILE = "something is kept or looked up for each tile, such as a scale or a partial result"
WITHIN_TILE = "a result depends on which elements share a tile"
EXTREMES = {Op.MAX: "max", Op.MIN: "min"}


class Invariance:
    """Checks terms for one tile.

    `decoding` is for a tile that steps from one program to the next. Any other steps in its own
    loops.
    """

    def __init__(self, positions: Positions, trace: Trace, decoding: Decoding | None) -> None:
        self._positions = positions
        self._tile = positions.tile
        self._trace = trace
        self._decoding = decoding
        self._shown: set[tuple[Atom, Loop | None]] = set()
        self._causal_ends = {
            end for loop in trace.loops.values() for end in self._causal_ends_of(loop)
        }

    def check(self, term: Term, inside: Loop | None = None) -> None:
        """Checks a term.

        `inside` is the tile's own loop, if the term is part of what that carries.
        """
        located = self._positions.locate(term)
        factors = located.stride.factors | located.rest.factors
        for atom in sorted(factors, key=lambda atom: atom.serial):
            if (atom, inside) not in self._shown:
                # First, since what a loop carries is made of itself.
                self._shown.add((atom, inside))
                self._check_atom(atom, inside)

    def check_bounds(self, loop: Loop) -> None:
        """Checks the bounds of a loop that is not the tile's own."""
        self.check(loop.start)
        self.check(loop.step)
        if loop.stop not in self._causal_ends:
            self.check(loop.stop)

    def _check_atom(self, atom: Atom, inside: Loop | None) -> None:
        positions = self._positions
        decoding = self._decoding
        if atom is positions.lane:
            raise Doubt(WITHIN_TILE)
        if atom is self._tile or atom in positions.counters:
            raise Doubt(PER_TILE)
        if decoding and decoding.is_other_index(atom, self._tile):
            return
        if decoding and atom.op in (Op.PROGRAM, Op.PROGRAMS) and atom.arguments[0] == decoding.axis:
            raise Doubt(PER_TILE)

        if atom.op == Op.ITERATION:
            self.check_bounds(self._trace.loops[atom.arguments[0]])
        elif atom.op == Op.CARRIED:
            self._check_carried(atom, inside)
        elif atom.op == Op.RESULT:
            self._check_result(atom, inside)
        elif atom.op == Op.REDUCED and self._tile in atom.operands[1].atoms:
            self._check_final_reduction(atom, inside)
        elif inside and self._is_running_extreme(atom, inside):
            self._check_running_extreme(atom, inside)
        else:
            for operand in self._operands_that_matter(atom):
                self.check(operand, inside)

    def _operands_that_matter(self, atom: Atom) -> list[Term]:
        """Leaves out a causal loop's end, which only saves work."""
        if atom.op == Op.NEGATIVE:
            without_end = (atom.operands[0] + end for end in self._causal_ends)
            return [
                next(
                    (term for term in without_end if self._tile not in term.factors),
                    atom.operands[0],
                )
            ]
        may_be_an_end = atom.op in (Op.MIN, Op.CEIL_DIVIDED)
        return [
            operand
            for operand in atom.operands
            if not (may_be_an_end and operand in self._causal_ends)
        ]

    # What loops carry

    def _loop_and_variable(self, carried: Atom) -> tuple[Loop, Carried]:
        number, name, _ = carried.arguments
        loop = self._trace.loops[number]
        return loop, loop.carried[name]

    def _is_own(self, loop: Loop) -> bool:
        return loop.iteration in self._positions.counters

    def _check_carried(self, atom: Atom, inside: Loop | None) -> None:
        loop, variable = self._loop_and_variable(atom)
        if not self._is_own(loop):
            self.check_bounds(loop)
            self.check(atom.operands[0], inside)
            self.check(variable.update, inside)
        elif loop is not inside or not self._is_an_extreme(variable, loop):
            raise Doubt(WITHIN_TILE)

    def _check_result(self, atom: Atom, inside: Loop | None) -> None:
        carried = atom.operands[0].atom
        assert carried
        loop, variable = self._loop_and_variable(carried)
        if not self._is_own(loop):
            self._check_carried(carried, inside)
        elif any(self._tile in length.atoms for length in variable.shape):
            raise Doubt(WITHIN_TILE)  # it has yet to be reduced
        else:
            self.check(carried.operands[0], inside)
            self._check_accumulator(variable, loop)

    def _check_accumulator(self, variable: Carried, loop: Loop) -> None:
        """Checks for a running maximum, or for a running sum that one rescales, as in a softmax."""
        if self._is_an_extreme(variable, loop):
            self.check(variable.update, loop)
            return
        decay = variable.update.coefficient_of(variable.atom)
        if decay is not ONE and not any(
            self._is_running_extreme(atom, loop) for atom in decay.atoms
        ):
            raise Doubt(WITHIN_TILE)
        self.check(decay, loop)
        for product in (variable.update - decay * variable.atom.term).products:
            sums = [atom for atom in product if self._is_partial(atom, "sum")]
            if len(sums) != 1:
                raise Doubt(WITHIN_TILE)
            self.check(sums[0].operands[0], loop)
            self.check(product_of(product).coefficient_of(sums[0]), loop)

    def _is_partial(self, atom: Atom, kind: str) -> bool:
        """Whether it reduces the lanes of one tile."""
        return (
            atom.op == Op.REDUCED
            and atom.arguments[0] == kind
            and atom.operands[1] is self._tile.term
        )

    def _is_running_extreme(self, atom: Atom, loop: Loop) -> bool:
        carried = {variable.atom.term for variable in loop.carried.values()}
        return atom.op in EXTREMES and not carried.isdisjoint(atom.operands)

    def _is_an_extreme(self, variable: Carried, loop: Loop) -> bool:
        """Whether it is updated to the greater of itself and something else, guarded or not."""
        choices = variable.update.operands_if(Op.WHERE)[1:] or [variable.update]
        atoms = [choice.atom for choice in choices if choice.number is None]
        return all(
            atom and atom.op in EXTREMES and variable.atom.term in atom.operands for atom in atoms
        )

    def _check_running_extreme(self, atom: Atom, loop: Loop) -> None:
        for operand in atom.operands:
            partials = [
                reduction
                for reduction in operand.having(Op.REDUCED)
                if self._is_partial(reduction, EXTREMES[atom.op])
            ]
            for partial in partials:
                self.check(partial.operands[0], loop)
            whole = Atom.of(Op.UNKNOWN, "the extreme of all tiles").term
            self.check(algebra.substituted(operand, dict.fromkeys(partials, whole)), loop)

    def _check_final_reduction(self, atom: Atom, inside: Loop | None) -> None:
        """Checks that it reduces what the tile's loop has added to lane by lane.

        Any other reduction over the tile is a partial result.
        """
        kind, operand, length = atom.arguments
        result = operand.operands_if(Op.RESULT)
        if not result or length is not self._tile.term:
            raise Doubt(WITHIN_TILE)
        loop, variable = self._loop_and_variable(result[0].atom)
        first = variable.atom.operands[0]
        if kind == "sum":
            added = [variable.update - variable.atom.term]
            starts_right = first is ZERO
        else:
            operands = variable.update.operands_if(Op.MAX if kind == "max" else Op.MIN)
            added = [part for part in operands if part is not variable.atom.term]
            starts_right = (
                kind in EXTREMES.values() and first.number is not None and len(added) == 1
            )
        if not (self._is_own(loop) and starts_right) or self._positions.lane not in added[0].atoms:
            raise Doubt(WITHIN_TILE)
        self.check(added[0])

    # Causal attention

    def _causal_ends_of(self, loop: Loop) -> list[Term]:
        """Finds the ends at which a loop over keys may stop, after the tile's last query.

        It may if a mask hides all later keys from each query.
        """
        if self._decoding is None or any(
            access.writes and loop in access.loops for access in self._trace.accesses
        ):
            return []
        positions = self._positions
        origin = positions.origin(self._decoding.counter)
        counted = loop.stop.operands_if(Op.CEIL_DIVIDED)
        stop = counted[0] if counted else loop.stop
        first_key = loop.index * counted[1] if counted else loop.index
        ends = []
        for end in stop.operands_if(Op.MIN) or [stop]:
            shift = end - origin - self._tile.term
            if self._tile in shift.factors:
                continue
            query = positions.position(self._decoding.counter) + shift
            for length in self._trace.lengths:
                key_lane = Atom.of(Op.LANE, length)
                is_seen = algebra.is_negative(first_key + key_lane.term - query - 1)
                is_used = any(
                    is_seen.atom in variable.update.atoms for variable in loop.carried.values()
                )
                if is_used and adds_nothing(loop, key_lane, is_seen):
                    ends.append(end)
        return ends
