"""Recognises the constant of a *grouped order*, which only says which program takes which tile.

Most matrix products walk down a group of rows of tiles before they move to the next column, so that
programs which run together share their loads:

    first_row = program // (GROUP * columns) * GROUP
    height = min(rows - first_row, GROUP)
    row = first_row + program % height
    column = program % (GROUP * columns) // height

With `rows * columns` programs, each tile is taken once, whatever `GROUP` is.
"""

from collections.abc import Iterator
from typing import NamedTuple

from nosa_tune.search.autotune.analysis.tiles import algebra
from nosa_tune.search.autotune.analysis.tiles.formulas import is_known_to_host
from nosa_tune.search.autotune.analysis.tiles.terms import Atom, Op, Term
from nosa_tune.search.autotune.analysis.tiles.trace import Trace

ROW = Atom.of(Op.UNKNOWN, "the tile's row").term
COLUMN = Atom.of(Op.UNKNOWN, "the tile's column").term


class Grouping(NamedTuple):
    axis: int
    programs: Term  # that the grid must have on this axis, if the constant moves


def grouping_of(group: Atom, trace: Trace) -> Grouping | None:
    """Returns the grouped order that this constant sets, if it does nothing else."""
    if group in trace.doubts or group in trace.hinted:
        return None
    terms = list(_terms_of(trace))
    heights = {
        least for term in terms for least in term.having(Op.MIN) if group.term in least.operands
    }
    if len(heights) != 1:
        return None
    [height] = heights
    left, right = height.operands
    rows_left = right if left is group.term else left

    # rows_left is `rows - group_index * GROUP`.
    group_index = (-rows_left.coefficient_of(group)).atom
    if group_index is None or group_index.op != Op.FLOOR_DIVIDED:
        return None
    index, programs_in_group = group_index.operands
    program = index.atom
    if program is None or program.op != Op.PROGRAM:
        return None
    first_row = group_index.term * group.term
    rows = rows_left + first_row
    columns = programs_in_group.coefficient_of(group)
    programs = rows * columns
    if programs_in_group is not group.term * columns:
        return None
    if group in programs.atoms or not is_known_to_host(programs):
        return None

    # The row has two usual spellings. They differ in a short last group, so a kernel may use one.
    index_in_group = algebra.remainder(index, programs_in_group)
    for dividend in index, index_in_group:
        named = {
            Atom.of(Op.REMAINDER, dividend, height.term): ROW - first_row,
            Atom.of(Op.FLOOR_DIVIDED, index_in_group, height.term): COLUMN,
        }
        rewritten = (algebra.substituted(term, named) for term in terms)
        if all(term.atoms.isdisjoint({group, program}) for term in rewritten):
            return Grouping(axis=program.arguments[0], programs=programs)
    return None


def _terms_of(trace: Trace) -> Iterator[Term]:
    """Yields everything that a program's results could depend on."""
    for access in trace.accesses:
        yield from (access.address, access.mask, access.other, *access.conditions)
    for loop in trace.loops.values():
        yield from (loop.start, loop.stop, loop.step)
        yield from (variable.update for variable in loop.carried.values())
    yield from trace.lengths
