"""The values of a kernel's expressions.

Those that are known at compile time are worked out by Python.
"""

import ast
import builtins
import operator
from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import Any, NamedTuple

import triton.language as tl
from triton.runtime import KernelInterface

from nosa_tune.search.autotune.analysis.tiles import algebra
from nosa_tune.search.autotune.analysis.tiles.language import Descriptor, Language
from nosa_tune.search.autotune.analysis.tiles.terms import FALSE, ONE, TRUE, Atom, Op, Term
from nosa_tune.search.autotune.analysis.tiles.trace import Trace, Unfollowed, Value, as_value
from nosa_tune.utils.syntax import package_of


def _both(first: Term, second: Term) -> Term:
    """Applies `&`, which joins conditions unless it is of integers' bits."""
    is_logical = any(algebra.is_condition(term) or term is FALSE for term in (first, second))
    return algebra.all_of(first, second) if is_logical else algebra.call("and", first, second)


def _equal(first: Term, second: Term) -> Term:
    difference = first - second
    if difference.factors:
        return algebra.call("is zero", difference)
    return FALSE if difference.number else TRUE


# For each operator: what it does at compile time, and to terms.
OPERATORS: Mapping[type, tuple[Callable[..., Any], Callable[..., Term]]] = {
    ast.Add: (operator.add, operator.add),
    ast.Sub: (operator.sub, operator.sub),
    ast.Mult: (operator.mul, operator.mul),
    ast.Div: (operator.truediv, lambda a, b: a * algebra.call("reciprocal", b)),
    ast.FloorDiv: (operator.floordiv, algebra.floor_divided),
    ast.Mod: (operator.mod, algebra.remainder),
    ast.Pow: (operator.pow, partial(algebra.call, "power")),
    ast.LShift: (operator.lshift, partial(algebra.call, "shift left")),
    ast.RShift: (operator.rshift, partial(algebra.call, "shift right")),
    ast.BitAnd: (operator.and_, _both),
    ast.BitOr: (operator.or_, partial(algebra.call, "or")),
    ast.BitXor: (operator.xor, partial(algebra.call, "xor")),
    ast.Lt: (operator.lt, lambda a, b: algebra.is_negative(a - b)),
    ast.LtE: (operator.le, lambda a, b: algebra.is_negative(a - b - 1)),
    ast.Gt: (operator.gt, lambda a, b: algebra.is_negative(b - a)),
    ast.GtE: (operator.ge, lambda a, b: algebra.is_negative(b - a - 1)),
    ast.Eq: (operator.eq, _equal),
    ast.NotEq: (operator.ne, lambda a, b: algebra.negation(_equal(a, b))),
    ast.USub: (operator.neg, operator.neg),
    ast.UAdd: (operator.pos, lambda a: a),
    ast.Not: (operator.not_, algebra.negation),
    ast.Invert: (operator.invert, algebra.negation),
}
TYPE_ATTRIBUTES = {"dtype", "type"}
BUILTINS_ON_VALUES = {
    "min": "minimum",
    "max": "maximum",
    "abs": "abs",
    "float": "cast",
    "int": "cast",
}
LOOP_FUNCTIONS = (range, tl.range, tl.static_range)


class Range(NamedTuple):
    start: Term
    stop: Term
    step: Term


class BoundMethod(NamedTuple):
    name: str
    receiver: Any


class Expressions:
    """Evaluates for one call of one function. `call_helper` runs another `@triton.jit` function."""

    def __init__(
        self, trace: Trace, scope: Mapping[str, Any], call_helper: Callable[..., Any]
    ) -> None:
        self.variables: dict[str, Any] = {}
        self._trace = trace
        self._scope = scope
        self._call_helper = call_helper
        self._language = Language(trace)

    def evaluate(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return (
                    self.variables[name]
                    if name in self.variables
                    else _unwrapped(self._global(name))
                )
            case ast.Tuple(items) | ast.List(items):
                return tuple(self._each(items))
            case ast.Attribute(owner, name):
                return self._attribute(self.evaluate(owner), name)
            case ast.Subscript(owner, index):
                return self._subscript(self.evaluate(owner), self.evaluate(index))
            case ast.Slice(lower, upper, step):
                return slice(*(part and self.evaluate(part) for part in (lower, upper, step)))
            case ast.UnaryOp(op, operand):
                return self.apply(op, self.evaluate(operand))
            case ast.BinOp(left, op, right):
                return self.apply(op, self.evaluate(left), self.evaluate(right))
            case ast.Compare(left, [op], [right]):
                return self._compare(op, self.evaluate(left), self.evaluate(right))
            case ast.BoolOp(op, operands):
                return self._logic(operands, is_and=isinstance(op, ast.And))
            case ast.IfExp(test, body, otherwise):
                return self._choice(self.condition(test), body, otherwise)
            case ast.Call(function, arguments, keywords):
                named = {str(keyword.arg): self.evaluate(keyword.value) for keyword in keywords}
                return self._call(self.evaluate(function), self._each(arguments), named)
            case ast.JoinedStr():
                return ""
        raise Unfollowed(f"`{ast.unparse(node)}`")

    def condition(self, node: ast.expr) -> Any:
        return self._trace.at_compile_time(self.evaluate(node))

    def apply(self, op: ast.AST, *operands: Any) -> Any:
        at_compile_time, on_terms = OPERATORS[type(op)]
        if any(isinstance(operand, Value) for operand in operands):
            return self._language.elementwise(on_terms, *operands)
        return at_compile_time(*operands)

    def merged(self, condition: Value, chosen: Any, otherwise: Any) -> Any:
        """Chooses one of two things, by a condition that is known only at run time."""
        if chosen is otherwise:
            return chosen
        if type(chosen) is type(otherwise) is tuple:
            return tuple(
                self.merged(condition, *pair) for pair in zip(chosen, otherwise, strict=True)
            )
        if isinstance(chosen, Descriptor) or isinstance(otherwise, Descriptor):
            raise Unfollowed("a descriptor that is chosen at run time")
        return self._language.where(condition, chosen, otherwise)

    def _global(self, name: str) -> Any:
        return self._scope[name] if name in self._scope else getattr(builtins, name)

    def _each(self, nodes: list[ast.expr]) -> list[Any]:
        values: list[Any] = []
        for node in nodes:
            values += (
                self.evaluate(node.value)
                if isinstance(node, ast.Starred)
                else [self.evaluate(node)]
            )
        return values

    def _attribute(self, owner: Any, name: str) -> Any:
        if not isinstance(owner, Value | Descriptor):
            return _unwrapped(getattr(owner, name))
        if name in TYPE_ATTRIBUTES or _is_a_type(owner):
            return Value(Atom.of(Op.UNKNOWN, "type", name, id(owner)).term)
        if isinstance(owner, Descriptor):
            return owner.block_shape if name == "block_shape" else BoundMethod(name, owner)
        if name == "shape":
            return tuple(
                Value(length) if length.factors else length.number for length in owner.shape
            )
        if name == "value":  # of a constant
            return owner
        return self._language.trans(owner) if name == "T" else BoundMethod(name, owner)

    def _subscript(self, owner: Any, index: Any) -> Any:
        if not isinstance(owner, Value):
            return owner[self._trace.at_compile_time(index)]
        lengths = iter(owner.shape)
        shape = [
            ONE if item is None else next(lengths)
            for item in (index if isinstance(index, tuple) else [index])
        ]
        return Value(owner.term, (*shape, *lengths))

    def _compare(self, op: ast.cmpop, left: Any, right: Any) -> Any:
        if isinstance(op, ast.Is | ast.IsNot) or left is None or right is None:
            return (left is right) == isinstance(op, ast.Is | ast.Eq)
        return self.apply(op, left, right)

    def _logic(self, operands: list[ast.expr], *, is_and: bool) -> Any:
        at_run_time = []
        for operand in operands:
            value = self.condition(operand)
            if isinstance(value, Value):
                at_run_time.append(value)
            elif bool(value) != is_and:
                return value
        return reduce(
            partial(self.apply, ast.BitAnd() if is_and else ast.BitOr()), at_run_time or [value]
        )

    def _choice(self, condition: Any, body: ast.expr, otherwise: ast.expr) -> Any:
        if isinstance(condition, Value):
            return self.merged(condition, self.evaluate(body), self.evaluate(otherwise))
        return self.evaluate(body if condition else otherwise)

    def _call(self, function: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        if isinstance(function, Value):  # a question about a type
            return function
        if isinstance(function, BoundMethod):
            return self._language.call(
                function.name, [function.receiver, *arguments], keywords, is_from_libdevice=False
            )
        if function in LOOP_FUNCTIONS:
            return _range(arguments, keywords)

        is_helper = isinstance(function, KernelInterface)
        definition = function.fn if is_helper else function
        name = getattr(definition, "__name__", "")
        module = getattr(definition, "__module__", None) or ""
        if package_of(module) == "triton" and (
            module.startswith("triton.language") or name == "cdiv"
        ):
            if is_helper and name == "swizzle2d":
                return self._call_helper(function, arguments, keywords)
            return self._language.call(
                name, arguments, keywords, is_from_libdevice="libdevice" in module
            )
        if is_helper:
            return self._call_helper(function, arguments, keywords)
        if (
            module == "builtins"
            and name in BUILTINS_ON_VALUES
            and any(isinstance(argument, Value) for argument in arguments)
        ):
            return self._language.call(
                BUILTINS_ON_VALUES[name], arguments, keywords, is_from_libdevice=False
            )
        return self._call_at_compile_time(function, name, arguments, keywords)

    def _call_at_compile_time(
        self, function: Any, name: str, arguments: list[Any], keywords: dict[str, Any]
    ) -> Any:
        if function is print:
            return None
        known = list(map(self._trace.at_compile_time, arguments))
        if any(isinstance(argument, Value) for argument in (*known, *keywords.values())):
            raise Unfollowed(f"`{name}`")
        return _unwrapped(function(*known, **keywords))


def _range(arguments: list[Any], keywords: dict[str, Any]) -> Range:
    bounds = [as_value(bound).term for bound in arguments[:3]]
    if len(bounds) == 1:
        bounds.insert(0, as_value(0).term)
    step = bounds[2] if len(bounds) > 2 else as_value(keywords.get("step", 1)).term
    return Range(bounds[0], bounds[1], step)


def _is_a_type(owner: Value | Descriptor) -> bool:
    atom = owner.term.atom if isinstance(owner, Value) else None
    return atom is not None and atom.op == Op.UNKNOWN and atom.arguments[0] == "type"


def _unwrapped(thing: Any) -> Any:
    return thing.value if isinstance(thing, tl.constexpr) else thing
