"""Triton's functions on symbolic values.

Each method has the name and the parameters of the one that it stands for.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nosa_tune.search.autotune.analysis.tiles import algebra
from nosa_tune.search.autotune.analysis.tiles.terms import ONE, TRUE, ZERO, Atom, Op, Term
from nosa_tune.search.autotune.analysis.tiles.trace import (
    Shape,
    Trace,
    Unfollowed,
    Value,
    as_value,
    broadcast,
)

# They leave a value as it is, for all that matters here.
TRANSPARENT = {"to", "cast", "constexpr", "max_contiguous", "max_constancy", "to_tensor"}
IGNORED = {
    "static_assert",
    "static_print",
    "device_assert",
    "device_print",
    "debug_barrier",
    "assume",
    "gdc_wait",
    "gdc_launch_dependents",
}
ELEMENTWISE = {
    "abs",
    "ceil",
    "clamp",
    "cos",
    "div_rn",
    "erf",
    "exp",
    "exp2",
    "fdiv",
    "floor",
    "fma",
    "log",
    "log2",
    "rsqrt",
    "sigmoid",
    "sin",
    "sqrt",
    "sqrt_rn",
    "umulhi",
    "rand",
    "randn",
    "randint",
}
ALONG_AN_AXIS = {"cumsum", "cumprod", "associative_scan"}
OTHER_REDUCTIONS = {"argmax", "argmin", "xor_sum", "reduce", "reduce_or"}


class Descriptor(NamedTuple):
    base: Value
    sizes: Sequence[Any]
    strides: Sequence[Any]
    block_shape: Sequence[Any]


class Language:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace

    def call(
        self, name: str, arguments: list[Any], keywords: dict[str, Any], *, is_from_libdevice: bool
    ) -> Any:
        if name in IGNORED:
            return None
        if name in TRANSPARENT:
            return arguments[0]
        if name in ELEMENTWISE or is_from_libdevice:
            return self.elementwise(
                lambda *terms: algebra.call(name, *terms), *arguments, *keywords.values()
            )
        if name.startswith("atomic_") and name != "atomic_cas":
            return self._atomic(*arguments, **keywords)
        if name in ALONG_AN_AXIS:
            return self._scan(name, *arguments, **keywords)
        if name in OTHER_REDUCTIONS:
            return self._reduce(name, *arguments[:2], **keywords)
        if arguments and isinstance(arguments[0], Descriptor):
            name = {"load": "load_tensor_descriptor", "store": "store_tensor_descriptor"}.get(
                name, name
            )
        if name.startswith("_") or name in ("call", "elementwise") or not hasattr(self, name):
            raise Unfollowed(f"`{name}`")
        return getattr(self, name)(*arguments, **keywords)

    def elementwise(self, operation: Callable[..., Term], *operands: Any) -> Value:
        values = list(map(as_value, operands))
        return self._trace.shaped(operation(*(value.term for value in values)), broadcast(*values))

    # Indices

    def program_id(self, axis: Any) -> Value:
        return Value(Atom.of(Op.PROGRAM, self._trace.at_compile_time(axis)).term)

    def num_programs(self, axis: Any) -> Value:
        return Value(Atom.of(Op.PROGRAMS, self._trace.at_compile_time(axis)).term)

    def arange(self, start: Any, end: Any) -> Value:
        length = as_value(end).term - as_value(start).term
        self._trace.lengths.add(length)
        return Value(as_value(start).term + algebra.lanes(length), (length,))

    def cdiv(self, x: Any, div: Any) -> Value:
        return self.elementwise(algebra.ceil_divided, x, div)

    def multiple_of(self, input: Any, values: Any) -> Any:  # noqa: A002
        for multiple in values if isinstance(values, list | tuple) else [values]:
            self._trace.hinted.update(as_value(multiple).term.having(Op.TILE))
        return input

    # Blocks

    def full(self, shape: Sequence[Any], value: Any, dtype: Any = None) -> Value:
        return self._trace.shaped(as_value(value).term, _shape(shape))

    def zeros(self, shape: Sequence[Any], dtype: Any = None) -> Value:
        return self.full(shape, 0)

    def zeros_like(self, input: Value) -> Value:  # noqa: A002
        return Value(ZERO, input.shape)

    def broadcast_to(self, block: Any, *shape: Any) -> Value:
        return self.full(_unpacked(shape), block)

    def expand_dims(self, block: Value, axis: int) -> Value:
        shape = list(block.shape)
        shape.insert(axis % (len(shape) + 1), ONE)
        return Value(block.term, tuple(shape))

    def trans(self, block: Value, *dims: Any) -> Value:
        order = _unpacked(dims) or (*range(len(block.shape) - 2), -1, -2)
        return Value(block.term, tuple(block.shape[axis] for axis in order))

    permute = trans

    def reshape(self, block: Value, *shape: Any, can_reorder: bool = False) -> Value:
        """An axis that is split or merged mixes its lanes with others."""
        new = _shape(_unpacked(shape))
        before = [length for length in block.shape if length is not ONE]
        after = [length for length in new if length is not ONE]
        for end in 0, -1:
            while before and after and before[end] is after[end]:
                del before[end], after[end]
        term = algebra.call("reshape", block.term, *before, *after) if before else block.term
        return self._trace.shaped(term, new)

    # Arithmetic

    def where(self, condition: Any, x: Any, y: Any) -> Value:
        return self.elementwise(algebra.where, condition, x, y)

    def minimum(self, x: Any, y: Any, propagate_nan: Any = None) -> Value:
        return self.elementwise(algebra.least, x, y)

    def maximum(self, x: Any, y: Any, propagate_nan: Any = None) -> Value:
        return self.elementwise(algebra.greatest, x, y)

    def inline_asm_elementwise(
        self, asm: str, constraints: str, args: Any, dtype: Any, is_pure: bool, pack: int
    ) -> Any:
        if not is_pure or isinstance(dtype, list | tuple):
            raise Unfollowed("assembly with side effects or several results")
        return self.elementwise(lambda *terms: algebra.call(asm, *terms), *args)

    def dot(self, a: Value, b: Value, acc: Any = None, *precision: Any, **options: Any) -> Value:
        products = algebra.reduced("sum", algebra.call("multiply", a.term, b.term), a.shape[-1])
        total = products if acc is None else products + as_value(acc).term
        return self._trace.shaped(total, (*a.shape[:-1], b.shape[-1]))

    def sum(self, *arguments: Any, **options: Any) -> Value:
        return self._reduce("sum", *arguments, **options)

    def max(self, *arguments: Any, **options: Any) -> Value:
        return self._reduce("max", *arguments, **options)

    def min(self, *arguments: Any, **options: Any) -> Value:
        return self._reduce("min", *arguments, **options)

    def _reduce(
        self, kind: str, block: Any, axis: Any = None, *, keep_dims: bool = False, **options: Any
    ) -> Value:
        if options.get("return_indices") or not isinstance(block, Value):
            raise Unfollowed("a reduction with several results")
        rank = len(block.shape)
        axes = range(rank) if axis is None else [self._trace.at_compile_time(axis) % rank]
        term = block.term
        for reduced_axis in axes:
            term = algebra.reduced(kind, term, block.shape[reduced_axis])
        kept = [
            ONE if nth in axes else length
            for nth, length in enumerate(block.shape)
            if keep_dims or nth not in axes
        ]
        return Value(term, tuple(kept))

    def _scan(self, name: str, block: Any, axis: Any = 0, *others: Any, **options: Any) -> Value:
        if not isinstance(block, Value):
            raise Unfollowed("a scan of several blocks")
        length = block.shape[self._trace.at_compile_time(axis)]
        return Value(algebra.reduced(name, block.term, length), block.shape)

    # Memory

    def load(
        self,
        pointer: Value,
        mask: Any = None,
        other: Any = None,
        boundary_check: Any = (),
        *hints: Any,
        **options: Any,
    ) -> Value:
        if options.get("padding_option") == "nan":
            other = float("nan")
        pointer = as_value(pointer)
        inside = as_value(True if mask is None else mask)
        padding = as_value(other or 0)
        condition = algebra.all_of(inside.term, _within_bounds(pointer, boundary_check))
        self._trace.access(pointer.term, condition, padding.term, writes=False)
        return self._trace.shaped(
            algebra.loaded(pointer.term, condition, padding.term), broadcast(pointer, inside)
        )

    def store(
        self,
        pointer: Value,
        value: Any,
        mask: Any = None,
        boundary_check: Any = (),
        *hints: Any,
        **options: Any,
    ) -> None:
        inside = TRUE if mask is None else as_value(mask).term
        condition = algebra.all_of(inside, _within_bounds(pointer, boundary_check))
        self._trace.access(pointer.term, condition, as_value(value).term, writes=True)

    def _atomic(
        self, pointer: Value, val: Any, mask: Any = None, *ordering: Any, **options: Any
    ) -> Value:
        """What it gives depends on the programs' order, and so on every tile."""
        self.store(pointer, val, mask)
        return Value(
            algebra.call("atomic", pointer.term, *(tile.term for tile in self._trace.written)),
            pointer.shape,
        )

    def make_block_ptr(
        self,
        base: Value,
        shape: Any,
        strides: Any,
        offsets: Any,
        block_shape: Any,
        order: Any = None,
    ) -> Value:
        """Makes an address in which each dimension's positions multiply an atom for its stride."""
        address = base.term
        for nth, (size, stride, offset, length) in enumerate(
            zip(shape, strides, offsets, block_shape, strict=True)
        ):
            dimension = Atom.of(Op.DIMENSION, nth, as_value(size).term, as_value(stride).term)
            address += dimension.term * (as_value(offset).term + self.arange(0, length).term)
        return self._trace.shaped(address, _shape(block_shape))

    def advance(self, base: Value, offsets: Sequence[Any]) -> Value:
        address = base.term
        for nth, dimension in _dimensions(base).items():
            address += dimension.term * as_value(offsets[nth]).term
        return Value(address, base.shape)

    def make_tensor_descriptor(
        self, base: Value, shape: Any, strides: Any, block_shape: Any
    ) -> Descriptor:
        return Descriptor(base, shape, strides, block_shape)

    def load_tensor_descriptor(self, desc: Descriptor, offsets: Sequence[Any]) -> Value:
        return self.load(self._block_of(desc, offsets), boundary_check=range(len(offsets)))

    def store_tensor_descriptor(self, desc: Descriptor, offsets: Sequence[Any], value: Any) -> None:
        self.store(self._block_of(desc, offsets), value, boundary_check=range(len(offsets)))

    def _block_of(self, descriptor: Descriptor, offsets: Sequence[Any]) -> Value:
        base, sizes, strides, block_shape = descriptor
        return self.make_block_ptr(base, sizes, strides, offsets, block_shape)


def _shape(lengths: Sequence[Any]) -> Shape:
    return tuple(as_value(length).term for length in lengths)


def _unpacked(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Triton takes a shape as one sequence, or as several arguments."""
    is_sequence = (
        len(arguments) == 1
        and isinstance(arguments[0], list | tuple)
        and not isinstance(arguments[0], Value)
    )
    return tuple(arguments[0]) if is_sequence else arguments


def _dimensions(pointer: Value) -> dict[int, Atom]:
    """Finds a block pointer's dimensions. One that a loop carries has them in its first value."""
    terms = [pointer.term]
    for term in terms:
        terms += [
            factor.operands[0] for factor in term.factors if factor.op in (Op.CARRIED, Op.RESULT)
        ]
    return {
        factor.arguments[0]: factor
        for term in terms
        for factor in term.factors
        if factor.op == Op.DIMENSION
    }


def _within_bounds(pointer: Value, checked: Any) -> Term:
    dimensions = _dimensions(pointer)
    conditions = []
    for nth in [checked] if isinstance(checked, int) else checked:
        size = dimensions[nth].operands[0]
        conditions.append(algebra.is_negative(pointer.term.coefficient_of(dimensions[nth]) - size))
    return algebra.all_of(*conditions)
