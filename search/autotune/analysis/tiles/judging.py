"""Whether one tile is free, and what each launch must then see to."""

from dataclasses import dataclass

from nosa_tune.search.autotune.analysis.tiles import algebra
from nosa_tune.search.autotune.analysis.tiles.decoding import UNCLEAR, Decoding, Kind, decoding_of
from nosa_tune.search.autotune.analysis.tiles.formulas import is_known_to_host, upper_bound
from nosa_tune.search.autotune.analysis.tiles.invariance import PER_TILE, Invariance
from nosa_tune.search.autotune.analysis.tiles.padding import adds_nothing
from nosa_tune.search.autotune.analysis.tiles.positions import Doubt, Positions
from nosa_tune.search.autotune.analysis.tiles.terms import ONE, ZERO, Atom, Op, Term
from nosa_tune.search.autotune.analysis.tiles.trace import Loop, MemoryAccess, Trace

ONLY_COVERS = "it covers a dimension, and is no step"
UNMASKED = "its last piece is not masked, and its length is not known to the host"
VECTOR = 16  # elements. An alignment beyond this changes no code, so a hint of it cannot be wrong.


@dataclass(frozen=True)
class Freedom:
    """What a launch must see to, if the tile moves."""

    decoding: Decoding | None = None  # for a tile that steps from one program to the next
    # Lengths that the tile must divide, both as written and as moved.
    multiples: tuple[Term, ...] = ()
    is_masked: bool = True  # if not, the programs must cover exactly what they covered
    bounds: tuple[Term, ...] = ()  # of its stores' masks. The grid as written must reach them.


def freedom_of(tile: Atom, trace: Trace) -> Freedom:
    """Shows that the tile is free, or raises `Doubt`."""
    if tile in trace.doubts:
        raise Doubt(trace.doubts[tile])
    positions = Positions(tile, trace)
    if not positions.counters:
        raise Doubt(ONLY_COVERS)
    if tile in trace.hinted and (trace.written[tile].number or 0) < VECTOR:
        raise Doubt("the compiler is told that something is aligned to it")
    if all(counter.op == Op.ITERATION for counter in positions.counters):
        return _in_loops(positions, trace)
    if len(positions.counters) > 1:
        raise Doubt("it is the step of more than one range")
    return _on_the_grid(positions, trace)


def _check_values(access: MemoryAccess, invariance: Invariance, own_loops: list[Loop]) -> None:
    for term in access.address, access.mask, access.other:
        invariance.check(term)
    for loop in access.loops:
        if loop not in own_loops:
            invariance.check_bounds(loop)


def _in_loops(positions: Positions, trace: Trace) -> Freedom:
    loops = [trace.loops[counter.arguments[0]] for counter in positions.counters]
    invariance = Invariance(positions, trace, None)
    for access in trace.accesses:
        _check_values(access, invariance, loops)
        for condition in access.conditions:
            invariance.check(condition)
        own = [loop for loop in access.loops if loop in loops]
        if len(own) > 1:
            raise Doubt("it is the step of more than one range")
        if own and access.writes and not positions.can_overrun(access.address):
            raise Doubt(PER_TILE)

    multiples = []
    for loop in loops:
        length, rounds_up = _length_of(loop, positions.tile)
        invariance.check(loop.start)
        invariance.check(length)
        if _reads_what_it_wrote(loop, trace):
            raise Doubt("an iteration may read what an earlier one wrote")
        if not (rounds_up and _ends_exactly(loop, length, positions, trace)):
            if not is_known_to_host(length):
                raise Doubt(UNMASKED)
            multiples.append(length)
    return Freedom(multiples=tuple(multiples))


def _reads_what_it_wrote(loop: Loop, trace: Trace) -> bool:
    """Whether it loads from a tensor that it stores to, other than from the very place."""
    inside = [access for access in trace.accesses if loop in access.loops]
    stored = [access.address for access in inside if access.writes]
    loaded = [
        access.address for access in inside if not access.writes and access.address not in stored
    ]
    return any(_tensors_of(target) & _tensors_of(source) for target in stored for source in loaded)


def _tensors_of(address: Term) -> set[Atom]:
    sums = [factor.operands[0] for factor in address.factors if factor.op in (Op.NAMED, Op.CARRIED)]
    return {factor for factor in address.factors if factor.op == Op.UNKNOWN}.union(
        *map(_tensors_of, sums)
    )


def _length_of(loop: Loop, tile: Atom) -> tuple[Term, bool]:
    """Returns the positions that the loop covers, and whether it runs for a shorter last piece."""
    if loop.step is tile.term:
        return loop.stop - loop.start, True
    count = loop.stop.atom
    if (
        loop.start is ZERO
        and loop.step is ONE
        and count
        and count.op in (Op.CEIL_DIVIDED, Op.FLOOR_DIVIDED)
    ):
        length, divisor = count.operands
        if divisor is tile.term:
            return length, count.op == Op.CEIL_DIVIDED
    raise Doubt("its loop's bounds do not follow it")


def _ends_exactly(loop: Loop, length: Term, positions: Positions, trace: Trace) -> bool:
    """Whether the lanes past the length touch no memory, and add nothing."""
    for access in trace.accesses:
        needs_a_mask = loop in access.loops and positions.can_overrun(access.address)
        if needs_a_mask and length not in positions.bounds_in(access.mask, loop.iteration):
            return False
    is_inside = algebra.is_negative(positions.position(loop.iteration) - length)
    return adds_nothing(loop, positions.lane, is_inside)


def _on_the_grid(positions: Positions, trace: Trace) -> Freedom:
    [counter] = positions.counters
    decoding = decoding_of(counter, positions.tile)
    invariance = Invariance(positions, trace, decoding)
    is_masked = True
    store_bounds = []
    for access in trace.accesses:
        _check_values(access, invariance, [])
        bounds = positions.bounds_in(access.mask, counter)
        can_overrun = positions.can_overrun(access.address)
        is_masked = is_masked and bool(bounds or not can_overrun)
        exits = _early_exits(access, positions, invariance)
        if access.writes:
            if not can_overrun or not set(exits) <= set(bounds):
                raise Doubt(PER_TILE)
            if decoding.kind == Kind.SEARCHED and not exits:
                raise Doubt(UNCLEAR)
            if all(map(is_known_to_host, bounds)):
                store_bounds += bounds[:1]

    lengths = decoding.number.operands[:1] if decoding.number else [decoding.divisor]
    is_exact = is_known_to_host(lengths[0]) and decoding.kind != Kind.SEARCHED
    if not is_known_to_host(upper_bound(lengths[0])):
        raise Doubt(UNCLEAR)
    if not (is_exact or is_masked):
        raise Doubt(UNMASKED)
    must_divide = decoding.number and not (is_masked and decoding.number.op == Op.CEIL_DIVIDED)
    if must_divide and not is_exact:
        raise Doubt(UNMASKED)
    return Freedom(
        decoding,
        tuple(lengths) if must_divide else (),
        is_masked,
        tuple(dict.fromkeys(store_bounds)),
    )


def _early_exits(access: MemoryAccess, positions: Positions, invariance: Invariance) -> list[Term]:
    """Finds the bounds at which a program returns, if its tile starts there.

    Any other condition must not mind the tile.
    """
    [counter] = positions.counters
    exits = []
    for condition in access.conditions:
        bounds = [
            positions.origin(counter) - integer for integer in condition.operands_if(Op.NEGATIVE)
        ]
        if bounds and counter not in bounds[0].factors:
            invariance.check(bounds[0])
            exits += bounds
        else:
            invariance.check(condition)
    return exits
