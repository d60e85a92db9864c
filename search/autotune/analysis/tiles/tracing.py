"""Running a kernel's source on symbols.

Branches on constants take one side, and all others take both.
"""

import ast
import inspect
import itertools
import textwrap
from collections.abc import Collection, Mapping
from functools import partial
from numbers import Integral
from typing import Any

import triton.language as tl

from nosa_tune.search.autotune.analysis.tiles import algebra
from nosa_tune.search.autotune.analysis.tiles.expressions import Expressions, Range
from nosa_tune.search.autotune.analysis.tiles.language import Descriptor
from nosa_tune.search.autotune.analysis.tiles.terms import Atom, Op, Term, as_term
from nosa_tune.search.autotune.analysis.tiles.trace import (
    Carried,
    Loop,
    Trace,
    Unfollowed,
    Value,
    as_value,
)

_loop_numbers = itertools.count()


def tile_atom(name: str) -> Atom:
    return Atom.of(Op.TILE, name)


def trace_of(
    jit: Any, arguments: Mapping[str, Any], constants: Collection[str], symbols: Mapping[str, Term]
) -> Trace:
    """Runs the kernel, or raises `Unfollowed`. `symbols` has a term for each movable constant."""
    tiles = {tile for term in symbols.values() for tile in term.having(Op.TILE)}
    trace = Trace(written={tile: as_term(arguments[tile.arguments[0]]) for tile in tiles})
    values = {}
    for name in jit.arg_names:
        if name in symbols:
            values[name] = Value(symbols[name])
        else:
            values[name] = _argument(name, arguments[name], is_constant=name in constants)
    try:
        _call(trace, jit, [], values)
    except Unfollowed:
        raise
    # The source is anyone's, and may use Triton in ways that are not known here.
    except Exception as error:
        raise Unfollowed(f"its source ({type(error).__name__}: {error})") from error
    return trace


def _argument(name: str, given: Any, *, is_constant: bool) -> Any:
    if isinstance(given, tl.constexpr):
        return given.value
    if is_constant or given is None:
        return given
    if isinstance(given, tuple):
        items = [
            _argument(f"{name}[{nth}]", item, is_constant=False) for nth, item in enumerate(given)
        ]
        return type(given)(*items) if hasattr(given, "_fields") else tuple(items)
    unknown = Value(Atom.of(Op.UNKNOWN, name).term)
    if hasattr(given, "block_shape"):
        each_axis = [unknown] * len(given.block_shape)
        return Descriptor(
            unknown, sizes=each_axis, strides=each_axis, block_shape=given.block_shape
        )
    return Value(Atom.of(Op.INTEGER, name).term) if isinstance(given, Integral) else unknown


def _call(trace: Trace, jit: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
    bound = inspect.signature(jit.fn).bind(*arguments, **keywords)
    bound.apply_defaults()
    function = _Function(trace, jit)
    function.expressions.variables |= {
        name: value.value if isinstance(value, tl.constexpr) else value
        for name, value in bound.arguments.items()
    }
    return function.run()


class _Function:
    """One call of one function."""

    def __init__(self, trace: Trace, jit: Any) -> None:
        scope = jit.fn.__globals__ | inspect.getclosurevars(jit.fn).nonlocals
        source = getattr(jit, "src", None) or textwrap.dedent(inspect.getsource(jit.fn))
        definition = ast.parse(source).body[0]
        assert isinstance(definition, ast.FunctionDef)
        self.expressions = Expressions(trace, scope, partial(_call, trace))
        self._trace = trace
        self._body = definition.body
        self._outer_conditions = trace.conditions
        # Each with the condition under which it is reached.
        self._returns: list[tuple[Value, Any]] = []

    def run(self) -> Any:
        self._block(self._body)
        self._trace.conditions = self._outer_conditions
        result = self._returns[-1][1] if self._returns else None
        for condition, earlier in reversed(self._returns[:-1]):
            result = self.expressions.merged(condition, earlier, result)
        return result

    def _block(self, statements: list[ast.stmt]) -> bool:
        """Whether it returns on every path."""
        return any(map(self._statement, statements))

    def _statement(self, statement: ast.stmt) -> bool:
        evaluate = self.expressions.evaluate
        match statement:
            case ast.Assign(targets, value):
                result = evaluate(value)
                for target in targets:
                    self._assign(target, result)
            case ast.AnnAssign(target=target, value=ast.expr() as value):
                self._assign(target, evaluate(value))
            case ast.AugAssign(target, op, value):
                self._assign(target, self.expressions.apply(op, evaluate(target), evaluate(value)))
            case ast.Expr(value):
                evaluate(value)
            case ast.If(test, body, otherwise):
                return self._if(self.expressions.condition(test), body, otherwise)
            case ast.For(target=ast.Name(name), iter=bounds, body=body):
                self._for(name, evaluate(bounds), body)
            case ast.While(test, body):
                self._while(test, body)
            case ast.Return(value):
                own_conditions = self._trace.conditions[len(self._outer_conditions) :]
                self._returns.append(
                    (Value(algebra.all_of(*own_conditions)), value and evaluate(value))
                )
                return True
            case ast.Pass() | ast.Assert():
                pass
            case _:
                raise Unfollowed(f"`{ast.unparse(statement).splitlines()[0]}`")
        return False

    def _assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self.expressions.variables[target.id] = _kept_whole(value)
        elif isinstance(target, ast.Tuple):
            for part, its_value in zip(target.elts, value, strict=True):
                self._assign(part, its_value)
        else:
            raise Unfollowed(f"`{ast.unparse(target)} = …`")

    def _if(self, condition: Any, body: list[ast.stmt], otherwise: list[ast.stmt]) -> bool:
        if not isinstance(condition, Value):
            return self._block(body if condition else otherwise)
        before = self.expressions.variables
        conditions_before = self._trace.conditions
        going_on = []
        for holds, statements in (
            (condition.term, body),
            (algebra.negation(condition.term), otherwise),
        ):
            self.expressions.variables = dict(before)
            self._trace.conditions = (*conditions_before, *algebra.conjuncts(holds))
            if not self._block(statements):
                going_on.append((self.expressions.variables, self._trace.conditions))
        if len(going_on) == 1:
            self.expressions.variables, self._trace.conditions = going_on[0]
        elif going_on:
            (chosen, _), (other, _) = going_on
            both = {
                name: self.expressions.merged(condition, chosen[name], other[name])
                for name in chosen.keys() & other
            }
            self.expressions.variables = chosen | other | both
            self._trace.conditions = (
                *conditions_before,
                *self._survival(condition.term, conditions_before, going_on),
            )
        return not going_on

    def _survival(
        self, condition: Term, before: tuple[Term, ...], branches: list[Any]
    ) -> list[Term]:
        """Finds what holds after an `if` whose branches both go on, but for inner returns."""
        own = (len(algebra.conjuncts(holds)) for holds in (condition, algebra.negation(condition)))
        inner = [
            algebra.all_of(*after[len(before) + count :])
            for (_, after), count in zip(branches, own, strict=True)
        ]
        return algebra.conjuncts(algebra.where(condition, *inner))

    def _for(self, name: str, bounds: Any, body: list[ast.stmt]) -> None:
        """Runs the body twice: to find what advances by a fixed step, then with its formulas."""
        if not isinstance(bounds, Range):
            raise Unfollowed("a loop over something other than a range")
        number = next(_loop_numbers)
        loop = self._trace.loops[number] = Loop(Atom.of(Op.ITERATION, number), *bounds)
        before = self.expressions.variables
        firsts = {
            variable: first
            for variable, first in self._changed_by(body).items()
            if variable != name
        }
        atoms = {
            variable: Atom.of(Op.CARRIED, number, variable, first.term)
            for variable, first in firsts.items()
        }

        def run_body(starts: dict[str, Term]) -> dict[str, Value]:
            carried = {
                variable: Value(term, firsts[variable].shape) for variable, term in starts.items()
            }
            self.expressions.variables = before | carried | {name: Value(loop.index)}
            self._trace.open_loops += (loop,)
            self._block(body)
            self._trace.open_loops = self._trace.open_loops[:-1]
            return {variable: as_value(self.expressions.variables[variable]) for variable in starts}

        accesses_before = len(self._trace.accesses)
        ends = run_body({variable: atom.term for variable, atom in atoms.items()})
        del self._trace.accesses[accesses_before:]
        changing = {loop.iteration, *atoms.values()}
        steps = {variable: ends[variable].term - atom.term for variable, atom in atoms.items()}
        steps = {
            variable: step for variable, step in steps.items() if changing.isdisjoint(step.atoms)
        }

        def after(variable: str, iterations: Term) -> Term:
            return firsts[variable].term + steps[variable] * iterations

        ends = run_body(
            {
                variable: after(variable, loop.iteration.term)
                if variable in steps
                else atoms[variable].term
                for variable in atoms
            }
        )
        iterations = algebra.ceil_divided(loop.stop - loop.start, loop.step)
        self.expressions.variables = dict(before)  # what the body made is its own
        for variable, end in ends.items():
            if variable in steps:
                result = after(variable, iterations)
            else:
                loop.carried[variable] = Carried(atoms[variable], end.term, end.shape)
                result = Atom.of(Op.RESULT, atoms[variable].term, end.term).term
            self.expressions.variables[variable] = Value(result, end.shape)

    def _while(self, test: ast.expr, body: list[ast.stmt]) -> None:
        """Follows only a search: a loop of scalars that stores nothing."""
        firsts = self._changed_by(body)
        unknown = {
            variable: Value(Atom.of(Op.UNKNOWN, "searching", variable).term) for variable in firsts
        }
        self.expressions.variables |= unknown
        accesses_before = len(self._trace.accesses)
        condition = as_value(self.expressions.evaluate(test))
        self._block(body)
        ends = [as_value(self.expressions.variables[variable]) for variable in firsts]
        if any(access.writes for access in self._trace.accesses[accesses_before:]) or any(
            end.shape for end in ends
        ):
            raise Unfollowed("a `while` loop over blocks")
        del self._trace.accesses[accesses_before:]
        inputs = [value.term for value in (condition, *firsts.values(), *ends)]
        self.expressions.variables |= {
            variable: Value(Atom.of(Op.SEARCHED, variable, *inputs).term) for variable in firsts
        }

    def _changed_by(self, body: list[ast.stmt]) -> dict[str, Value]:
        """The variables that a loop carries, with their values before it."""
        nodes = (node for statement in body for node in ast.walk(statement))
        names = {
            node.id
            for node in nodes
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
        }
        variables = self.expressions.variables
        carried = {name: variables[name] for name in sorted(names & variables.keys())}
        if any(
            isinstance(value, tuple) and not isinstance(value, Value) for value in carried.values()
        ):
            raise Unfollowed("a loop that carries a tuple")
        return {name: as_value(value) for name, value in carried.items()}


def _kept_whole(value: Any) -> Any:
    """Makes a sum of a program's indices one atom, so that a tile multiplies it as a whole."""
    if (
        not isinstance(value, Value)
        or value.shape
        or len(value.term.products) < 2
        or not value.term.axes
    ):
        return value
    is_a_position = any(
        factor.op in (Op.TILE, Op.CARRIED, Op.ITERATION) for factor in value.term.factors
    )
    return value if is_a_position else Value(Atom.of(Op.NAMED, value.term).term)
