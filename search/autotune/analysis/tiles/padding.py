"""Whether lanes that a condition switches off leave a loop's sums and maxima as they are."""

from nosa_tune.search.autotune.analysis.tiles import algebra
from nosa_tune.search.autotune.analysis.tiles.terms import FALSE, ZERO, Atom, Op, Term
from nosa_tune.search.autotune.analysis.tiles.trace import Carried, Loop


def adds_nothing(loop: Loop, lane: Atom, condition: Term) -> bool:
    """Whether the lanes at which the condition is false have no say in what the loop carries."""
    switch = condition.atom
    assert switch
    for carried in loop.carried.values():
        if lane.operands[0] in carried.shape:
            if not _stays(carried, algebra.substituted(carried.update, {switch: FALSE})):
                return False
            continue
        for reduction in carried.update.having(Op.REDUCED):
            kind, operand, length = reduction.arguments
            is_of_this_loop = length is lane.operands[0] and loop.iteration in operand.atoms
            if is_of_this_loop and not _is_neutral(
                kind, algebra.substituted(operand, {switch: FALSE})
            ):
                return False
    return True


def _is_neutral(kind: str, term: Term) -> bool:
    if kind == "sum":
        return term is ZERO
    return kind in ("max", "min") and algebra.is_very_negative(term if kind == "max" else -term)


def _stays(carried: Carried, update: Term) -> bool:
    """Whether an update leaves a variable alone, if that has an element for each lane."""
    for kind, op in ("max", Op.MAX), ("min", Op.MIN):
        operands = update.operands_if(op)
        if operands:
            return all(
                operand is carried.atom.term or _is_neutral(kind, operand) for operand in operands
            )
    return update is carried.atom.term
