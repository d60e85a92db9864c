"""Terms as Python's source, in the kernel's arguments, for the host to work out at each launch."""

from collections.abc import Mapping

from nosa_tune.search.autotune.analysis.tiles import algebra
from nosa_tune.search.autotune.analysis.tiles.terms import Atom, Op, Term, as_term

FORMS = {
    Op.INTEGER: "{}",
    Op.MIN: "min({}, {})",
    Op.MAX: "max({}, {})",
    Op.CEIL_DIVIDED: "cdiv({}, {})",
    Op.FLOOR_DIVIDED: "({} // {})",
    Op.REMAINDER: "({} % {})",
}
# The names in a formula, which an argument of the same name would hide.
OWN_NAMES = {"grid", "cdiv", "min", "max"}


def is_known_to_host(term: Term) -> bool:
    is_hidden = any(
        atom.arguments[0].partition("[")[0] in OWN_NAMES for atom in term.having(Op.INTEGER)
    )
    return not is_hidden and all(atom.op in FORMS or atom.op == Op.TILE for atom in term.atoms)


def upper_bound(term: Term) -> Term:
    """Leaves whole each length that the kernel cuts down to a loaded one, as the host had to."""
    lengths = {}
    for least in term.having(Op.MIN):
        known = [operand for operand in least.operands if is_known_to_host(operand)]
        if len(known) == 1:
            lengths[least] = known[0]
    return algebra.substituted(term, lengths)


def source_of(term: Term, tiles: Mapping[str, int]) -> str:
    """Writes an expression that can stand beside any operator."""
    values = {tile: as_term(tiles[tile.arguments[0]]) for tile in term.having(Op.TILE)}
    return _term(algebra.substituted(term, values))


def _term(term: Term) -> str:
    products = []
    for product, coefficient in term.products.items():
        factors = list(map(_atom, product))
        products.append(
            " * ".join(factors if factors and coefficient == 1 else [str(coefficient), *factors])
        )
    text = " + ".join(sorted(products)) or "0"
    return text if term.atom or term.number is not None else f"({text})"


def _atom(atom: Atom) -> str:
    return FORMS[atom.op].format(
        *(
            _term(argument) if isinstance(argument, Term) else argument
            for argument in atom.arguments
        )
    )
