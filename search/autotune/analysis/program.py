"""A compiled kernel's Triton IR as a graph of operations and values.

Helpers are already inlined there.
"""

import math
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from triton._C.libtriton import ir

Value = int
LOOPS = {"scf.for", "scf.while"}
LOOP_BOUNDS = 3  # operands of `scf.for` that come before what it carries


@dataclass(eq=False)
class Block:
    arguments: list[Value]
    operations: list["Operation"] = field(default_factory=list)
    owner: "Operation | None" = None


@dataclass(eq=False)
class Operation:
    name: str
    operands: list[Value]
    results: list[Value]
    position: int  # in the order of the source
    block: Block
    inner_blocks: list[Block]
    is_volatile: bool

    def enclosing_blocks(self) -> Iterator[Block]:
        """Yields the blocks around it, from the innermost."""
        yield self.block
        if self.block.owner:
            yield from self.block.owner.enclosing_blocks()

    @property
    def loops(self) -> set["Operation"]:
        owners = (block.owner for block in self.enclosing_blocks())
        return {owner for owner in owners if owner and owner.name in LOOPS}


class Program:
    def __init__(self, text: str) -> None:
        self.operations: list[Operation] = []
        self.definitions: dict[Value, Operation] = {}
        self._types: dict[Value, str] = {}
        self._blocks: dict[int, Block] = {}
        self._blocks_by_region = defaultdict[int, list[Block]](list)

        context = ir.context()
        ir.load_dialects(context)
        with tempfile.NamedTemporaryFile("w", suffix=".ttir", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            # Inner operations come before their owner.
            ir.parse_mlir_module(file.name, context).walk(self._add)

        entry = next(operation for operation in self.operations if operation.name == "tt.func")
        self.parameters = entry.inner_blocks[0].arguments
        self._successors = defaultdict[Value, list[Value]](list)
        for operation in self.operations:
            for source, target in _flows(operation):
                self._successors[source].append(target)

    def named(self, *prefixes: str) -> list[Operation]:
        return [operation for operation in self.operations if operation.name.startswith(prefixes)]

    def is_pointer(self, value: Value) -> bool:
        return "!tt.ptr" in self._types[value] or "!tt.tensordesc" in self._types[value]

    def is_float(self, value: Value) -> bool:
        return re.search(r"(^|[<x])b?f\d+", self._types[value]) is not None

    def elements(self, value: Value) -> int:
        shape = re.match(r"tensor<((\d+x)+)", self._types[value])
        return math.prod(map(int, shape[1].split("x")[:-1])) if shape else 1

    def computed_from(self, value: Value, *, only_pointers: bool = False) -> set[Value]:
        """Finds the value, and all that depend on it."""
        reached = {value}
        pending = [value]
        while pending:
            for successor in self._successors[pending.pop()]:
                if successor not in reached and (self.is_pointer(successor) or not only_pointers):
                    reached.add(successor)
                    pending.append(successor)
        return reached

    def _add(self, raw: Any) -> None:
        if raw.get_block() is None:  # the module
            return
        regions = [raw.get_region(index).id() for index in range(raw.get_num_regions())]
        operation = Operation(
            name=raw.get_name(),
            operands=self._values(map(raw.get_operand, range(raw.get_num_operands()))),
            results=self._values(map(raw.get_result, range(raw.get_num_results()))),
            position=len(self.operations),
            block=self._block(raw.get_block()),
            inner_blocks=[block for region in regions for block in self._blocks_by_region[region]],
            is_volatile=bool(raw.get_bool_attr("isVolatile")),
        )
        self.operations.append(operation)
        self.definitions |= dict.fromkeys(operation.results, operation)
        operation.block.operations.append(operation)
        for block in operation.inner_blocks:
            block.owner = operation

    def _block(self, raw: Any) -> Block:
        if raw.id() not in self._blocks:
            block = Block(self._values(map(raw.get_argument, range(raw.get_num_arguments()))))
            self._blocks[raw.id()] = block
            self._blocks_by_region[raw.get_parent().id()].append(block)
        return self._blocks[raw.id()]

    def _values(self, raw_values: Iterable[Any]) -> list[Value]:
        types = [(raw.id(), str(raw.get_type())) for raw in raw_values]
        self._types.update(types)
        return [value for value, _ in types]


def _flows(operation: Operation) -> Iterator[tuple[Value, Value]]:
    """Yields each value with one that is computed from it. What a loop carries keeps its place."""
    blocks = operation.inner_blocks
    yielded = [block.operations[-1].operands for block in blocks]
    if operation.name == "scf.for":
        counter, *carried = blocks[0].arguments
        yield from _each_to_each(operation.operands[:LOOP_BOUNDS], [counter])
        for values in (operation.operands[LOOP_BOUNDS:], yielded[0]):
            yield from zip(values, carried, strict=True)
        yield from zip(carried, operation.results, strict=True)
    elif operation.name == "scf.while":
        test, body = blocks
        for values in (operation.operands, yielded[1]):
            yield from zip(values, test.arguments, strict=True)
        for targets in (body.arguments, operation.results):
            yield from zip(yielded[0][1:], targets, strict=True)
    elif operation.name == "scf.if":
        yield from _each_to_each(operation.operands, operation.results)
        for values in yielded:
            yield from zip(values, operation.results, strict=True)
    # A jump, to a block that the bindings hide.
    elif operation.name.startswith("cf.") and operation.block.owner:
        later_blocks = operation.block.owner.inner_blocks[1:]
        yield from _each_to_each(
            operation.operands, [value for block in later_blocks for value in block.arguments]
        )
    else:
        yield from _each_to_each(operation.operands, operation.results)


def _each_to_each(
    sources: Sequence[Value], targets: Sequence[Value]
) -> Iterator[tuple[Value, Value]]:
    return ((source, target) for source in sources for target in targets)
