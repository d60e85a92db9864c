"""Symbolic values: polynomials in *atoms*, which are all operations but sums and products.

Equal values are the same object, so that `k * TILE + lane < K` and `lane < K - k * TILE` are one
condition.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from enum import StrEnum, auto
from typing import Any, ClassVar
from weakref import WeakValueDictionary

Number = int | float
Product = tuple["Atom", ...]
MOST_PRODUCTS = 256  # of a polynomial, beyond which a multiplication is left as it is


class Op(StrEnum):
    """An atom's operation, with its arguments."""

    INTEGER = auto()  # its name: an argument that the host knows
    UNKNOWN = auto()  # a description: any other argument, or a type
    TILE = auto()  # its name
    LANE = auto()  # a length: the elements of `arange(0, length)`
    PROGRAM = auto()  # an axis of the grid
    PROGRAMS = auto()  # an axis of the grid
    # A sum that is made of a program's index, and is kept whole so that it can count tiles.
    NAMED = auto()
    SEARCHED = auto()  # all that a `while` loop's result depends on
    ITERATION = auto()  # a loop's number: how many times its body has run before
    CARRIED = auto()  # a loop's number, a variable's name, and its value before the loop
    RESULT = auto()  # that atom, and the variable's value after one more iteration
    DIMENSION = auto()  # of a block pointer: its number, size and stride
    LOAD = auto()  # an address, a mask, and the value where that is false
    # "sum", "max", "min" or another kind, the operand, and the length of the reduced axis.
    REDUCED = auto()
    CALL = auto()  # a function's name, and its operands
    NEGATIVE = auto()  # an integer: whether that is below 0
    ALL = auto()
    WHERE = auto()
    MIN = auto()
    MAX = auto()
    FLOOR_DIVIDED = auto()
    CEIL_DIVIDED = auto()
    REMAINDER = auto()


class Atom:
    _existing: ClassVar["WeakValueDictionary[Hashable, Atom]"] = WeakValueDictionary()
    _serials = itertools.count()

    def __init__(self, op: Op, arguments: tuple[Any, ...]) -> None:
        self.op = op
        self.arguments = arguments
        self.serial = next(Atom._serials)
        self.operands = [argument for argument in arguments if isinstance(argument, Term)]
        self.parts: frozenset[Atom] = frozenset().union(
            *(operand.atoms for operand in self.operands)
        )
        # The grid's axes that it is computed from by arithmetic. What is loaded from memory is only
        # data.
        self.axes: frozenset[int] = frozenset()
        if op == Op.PROGRAM:
            self.axes = frozenset(arguments)
        elif op != Op.LOAD:
            self.axes = frozenset().union(*(operand.axes for operand in self.operands))

    @classmethod
    def of(cls, op: Op, *arguments: Any) -> "Atom":
        return cls._existing.get((op, arguments)) or cls._existing.setdefault(
            (op, arguments), cls(op, arguments)
        )

    @property
    def term(self) -> "Term":
        return Term.of({(self,): 1})


class Term:
    """A sum of products of atoms, each with a coefficient."""

    _existing: ClassVar["WeakValueDictionary[Hashable, Term]"] = WeakValueDictionary()

    def __init__(self, products: dict[Product, Number]) -> None:
        self.products = products
        self.factors = frozenset(itertools.chain(*products))  # the atoms that it is a polynomial in
        # Its atoms at any depth.
        self.atoms: frozenset[Atom] = self.factors.union(*(factor.parts for factor in self.factors))
        self.axes: frozenset[int] = frozenset().union(*(factor.axes for factor in self.factors))

    @classmethod
    def of(cls, products: Mapping[Product, Number]) -> "Term":
        kept = {product: coefficient for product, coefficient in products.items() if coefficient}
        key = frozenset(kept.items())
        existing = cls._existing.get(key)
        return cls._existing.setdefault(key, cls(kept)) if existing is None else existing

    @property
    def number(self) -> Number | None:
        """Its value, if it has no atom."""
        return None if self.factors else self.products.get((), 0)

    @property
    def atom(self) -> Atom | None:
        """The one atom that it is, if it is one."""
        if len(self.products) != 1:
            return None
        [(product, coefficient)] = self.products.items()
        return product[0] if len(product) == 1 and coefficient == 1 else None

    def operands_if(self, op: Op) -> list["Term"]:
        """Gives the operands of the atom that it is, if that has this operation, and else none."""
        atom = self.atom
        return atom.operands if atom and atom.op == op else []

    def having(self, op: Op) -> Iterator[Atom]:
        """Yields its atoms of one operation, at any depth, from the oldest."""
        return iter(
            sorted((atom for atom in self.atoms if atom.op == op), key=lambda atom: atom.serial)
        )

    def coefficient_of(self, atom: Atom) -> "Term":
        with_it = {
            product: coefficient
            for product, coefficient in self.products.items()
            if atom in product
        }
        return Term.of(
            {_without(product, atom): coefficient for product, coefficient in with_it.items()}
        )

    def __add__(self, other: "Term | Number") -> "Term":
        total = defaultdict[Product, Number](int, self.products)
        for product, coefficient in as_term(other).products.items():
            total[product] += coefficient
        return Term.of(total)

    def __neg__(self) -> "Term":
        return self * -1

    def __sub__(self, other: "Term | Number") -> "Term":
        return self + -as_term(other)

    def __mul__(self, other: "Term | Number") -> "Term":
        other = as_term(other)
        if len(self.products) * len(other.products) > MOST_PRODUCTS:
            return Atom.of(Op.CALL, "multiply", self, other).term
        total = defaultdict[Product, Number](int)
        pairs = itertools.product(self.products.items(), other.products.items())
        for (ours, our_coefficient), (theirs, their_coefficient) in pairs:
            total[tuple(sorted(ours + theirs, key=lambda atom: atom.serial))] += (
                our_coefficient * their_coefficient
            )
        return Term.of(total)


def _without(product: Product, atom: Atom) -> Product:
    place = product.index(atom)
    return product[:place] + product[place + 1 :]


def as_term(value: Term | Number) -> Term:
    return value if isinstance(value, Term) else Term.of({(): value})


def product_of(product: Product, coefficient: Number = 1) -> Term:
    return math.prod((atom.term for atom in product), start=as_term(coefficient))


ZERO = FALSE = as_term(0)
ONE = TRUE = as_term(1)
