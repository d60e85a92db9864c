"""The operations on terms that make atoms.

Each works out what it can, so that equal values come out equal.
"""

import math
from collections.abc import Callable, Mapping

from nosa_tune.search.autotune.analysis.tiles.terms import (
    FALSE,
    TRUE,
    ZERO,
    Atom,
    Op,
    Term,
    as_term,
)

VERY_NEGATIVE = -1e5  # as a logit, which kernels use in place of minus infinity
EXPONENTIALS = {"exp", "exp2", "fast_expf"}
KEEPING_ZERO = {"abs", "sqrt", "tanh", "multiply"}


def lanes(length: Term) -> Term:
    """Stands for `arange(0, length)`. A tile's multiple is so many lanes for each of the tile's."""
    if len(length.products) == 1:
        [(product, multiple)] = length.products.items()
        if multiple != 1 and [atom.op for atom in product] == [Op.TILE]:
            return lanes(product[0].term) * multiple + lanes(as_term(multiple))
    return Atom.of(Op.LANE, length).term


def is_negative(integer: Term) -> Term:
    return (
        Atom.of(Op.NEGATIVE, integer).term
        if integer.number is None
        else as_term(int(integer.number < 0))
    )


def negation(condition: Term) -> Term:
    if condition.number is not None:
        return as_term(int(not condition.number))
    for integer in condition.operands_if(Op.NEGATIVE):
        return is_negative(-integer - 1)
    return call("not", condition)


def conjuncts(condition: Term) -> list[Term]:
    return [] if condition is TRUE else condition.operands_if(Op.ALL) or [condition]


def all_of(*conditions: Term) -> Term:
    parts = list(dict.fromkeys(part for condition in conditions for part in conjuncts(condition)))
    if FALSE in parts:
        return FALSE
    return Atom.of(Op.ALL, *parts).term if len(parts) > 1 else next(iter(parts), TRUE)


def is_condition(term: Term) -> bool:
    atom = term.atom
    return atom is not None and atom.op in (Op.NEGATIVE, Op.ALL)


def where(condition: Term, chosen: Term, otherwise: Term) -> Term:
    if condition.number is not None:
        return chosen if condition.number else otherwise
    if chosen is otherwise:
        return chosen
    if chosen is TRUE and otherwise is FALSE and is_condition(condition):
        return condition
    return Atom.of(Op.WHERE, condition, chosen, otherwise).term


def least(first: Term, second: Term) -> Term:
    if first.number is not None and second.number is not None:
        return as_term(min(first.number, second.number))
    return first if first is second else Atom.of(Op.MIN, first, second).term


def greatest(first: Term, second: Term) -> Term:
    if first.number is not None and second.number is not None:
        return as_term(max(first.number, second.number))
    return first if first is second else Atom.of(Op.MAX, first, second).term


def floor_divided(dividend: Term, divisor: Term) -> Term:
    exact = _divided_exactly(dividend, divisor)
    if exact:
        return exact[0]
    rounded_down = dividend - divisor + 1
    if divisor.factors and not divisor.factors & rounded_down.factors:  # (n + tile - 1) // tile
        return ceil_divided(rounded_down, divisor)
    return Atom.of(Op.FLOOR_DIVIDED, dividend, divisor).term


def ceil_divided(dividend: Term, divisor: Term) -> Term:
    if dividend.number is not None and divisor.number:
        return as_term(math.ceil(dividend.number / divisor.number))
    return Atom.of(Op.CEIL_DIVIDED, dividend, divisor).term


def remainder(dividend: Term, divisor: Term) -> Term:
    exact = _divided_exactly(dividend, divisor)
    return exact[1] if exact else Atom.of(Op.REMAINDER, dividend, divisor).term


def _divided_exactly(dividend: Term, divisor: Term) -> tuple[Term, Term] | None:
    """Returns quotient and remainder, if a number divides all but a number or its own lanes."""
    size = divisor.number
    if not size or size < 0:
        return None
    whole = {
        product: coefficient
        for product, coefficient in dividend.products.items()
        if coefficient % size == 0
    }
    quotient = Term.of({product: coefficient // size for product, coefficient in whole.items()})
    left = dividend - Term.of(whole)
    if left.number is not None:
        return quotient + left.number // size, as_term(left.number % size)
    return (quotient, left) if left is lanes(divisor) else None


def is_very_negative(term: Term) -> bool:
    """A scale that multiplies minus infinity is taken to be positive."""
    return term.products.get((), 0) <= VERY_NEGATIVE or -math.inf in term.products.values()


def call(name: str, *operands: Term) -> Term:
    """Applies a function that works on each element alone."""
    if name in EXPONENTIALS and is_very_negative(operands[0]):
        return ZERO
    if name in KEEPING_ZERO and ZERO in operands:
        return ZERO
    if name == "reciprocal" and operands[0].number:
        return as_term(1 / operands[0].number)
    return Atom.of(Op.CALL, name, *operands).term


def loaded(address: Term, mask: Term, other: Term) -> Term:
    return other if mask is FALSE else Atom.of(Op.LOAD, address, mask, other).term


def reduced(kind: str, operand: Term, length: Term) -> Term:
    return (
        ZERO
        if operand is ZERO and kind == "sum"
        else Atom.of(Op.REDUCED, kind, operand, length).term
    )


_MAKERS: Mapping[Op, Callable[..., Term]] = {
    Op.NEGATIVE: is_negative,
    Op.ALL: all_of,
    Op.WHERE: where,
    Op.MIN: least,
    Op.MAX: greatest,
    Op.FLOOR_DIVIDED: floor_divided,
    Op.CEIL_DIVIDED: ceil_divided,
    Op.REMAINDER: remainder,
    Op.CALL: call,
    Op.LOAD: loaded,
    Op.REDUCED: reduced,
}


def substituted(term: Term, values: Mapping[Atom, Term]) -> Term:
    """Puts these values in for some atoms, and works the term out again."""
    known = dict(values)

    def of_atom(atom: Atom) -> Term:
        if atom not in known and atom.parts.isdisjoint(values):
            return atom.term
        if atom not in known:
            arguments = [
                of_term(argument) if isinstance(argument, Term) else argument
                for argument in atom.arguments
            ]
            known[atom] = (
                _MAKERS[atom.op](*arguments)
                if atom.op in _MAKERS
                else Atom.of(atom.op, *arguments).term
            )
        return known[atom]

    def of_term(term: Term) -> Term:
        total = ZERO
        for product, coefficient in term.products.items():
            total += math.prod(map(of_atom, product), start=as_term(coefficient))
        return total

    return of_term(term)
