"""Whether other warps or stages could change a kernel's result, going by its IR.

Triton does not order one thread's memory accesses against another's. So a kernel that reads what it
wrote may be right only because of how its elements fall to threads, and other warps change that.
More stages move loads ahead of stores. No test can rule out such a race, since it may show in one
launch of thousands.
"""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from nosa_tune.search.autotune.analysis.program import Operation, Program, Value
from nosa_tune.search.autotune.arguments import span_of

WARP_THREADS = 32
LOADS = "tt.load", "tt.descriptor_load", "tt.descriptor_gather"
STORES = "tt.store", "tt.descriptor_store", "tt.descriptor_scatter"
ATOMICS = "tt.atomic_", "tt.descriptor_reduce"
OPAQUE = "tt.elementwise_inline_asm", "tt.extern_elementwise"
BARRIERS = "gpu.barrier", "ttg.barrier"
PRODUCTS = "tt.dot"
REDUCTIONS = "tt.reduce", "tt.scan"
POINTER_STEPS = "tt.addptr", "tt.splat", "tt.broadcast", "tt.expand_dims"


@dataclass(frozen=True)
class Hazards:
    race: str = ""  # why nothing may change, if that is so
    # With more warps, several threads would load an element that one of them overwrites.
    most_warps: int | None = None
    stores_twice: bool = False  # to one tensor, in an order that only a single warp is sure to keep
    multiplies: bool = False  # it has a matrix product
    reduces: bool = False  # it combines floats across threads, so their order follows the warps
    has_atomics: bool = False

    def objection(self, listed_warps: int, warps: int) -> str | None:
        """Says why a config that its author did not list may not run, or returns None."""
        if self.race:
            return self.race
        if self.stores_twice and listed_warps == 1 < warps:
            return "it stores to one tensor twice, and only a single warp keeps those in order"
        if self.most_warps is not None and warps > self.most_warps:
            return "several threads would load an element that one of them overwrites"
        return None


class Access(NamedTuple):
    operation: Operation
    tensors: frozenset[str]  # the arguments that its pointer may come from

    @property
    def is_load(self) -> bool:
        return self.operation.name.startswith(LOADS)

    @property
    def is_atomic(self) -> bool:
        return self.operation.name.startswith(ATOMICS)


def hazards_of(text: str, tensors: Sequence[tuple[str, Tensor]]) -> Hazards:
    """Analyses the IR. The launch's named `tensors`, in order, say which share memory."""
    return _Analysis(Program(text), tensors).hazards()


class _Analysis:
    def __init__(self, program: Program, tensors: Sequence[tuple[str, Tensor]]) -> None:
        self._program = program
        self._tensors = dict(tensors)
        pointers = list(filter(program.is_pointer, program.parameters))
        self._knows_every_pointer = len(pointers) == len(tensors)
        self._names = dict(zip(pointers, self._tensors, strict=False))
        derived = {
            name: program.computed_from(value, only_pointers=True)
            for value, name in self._names.items()
        }
        self._accesses = [
            Access(
                operation,
                frozenset(name for name in derived if operation.operands[0] in derived[name]),
            )
            for operation in program.named(*LOADS, *STORES, *ATOMICS)
        ]

    def hazards(self) -> Hazards:
        program = self._program
        race = self._hidden_accesses() or self._signalling()
        stores_twice = False
        warp_limits = []
        for first, second in self._unordered_pairs():
            if first.is_load == second.is_load and first.is_atomic == second.is_atomic:
                stores_twice |= not (first.is_load or first.is_atomic)
            elif not self._is_update(first, second):
                race = race or (
                    "it may read what it wrote to "
                    f"{min((second if first.is_load else first).tensors)}"
                )
            elif self._has_other_uses(first, second):
                warp_limits.append(program.elements(first.operation.results[0]) // WARP_THREADS)

        reductions = program.named(*REDUCTIONS)
        return Hazards(
            race=race,
            most_warps=min(warp_limits, default=None),
            stores_twice=stores_twice,
            multiplies=bool(program.named(PRODUCTS)),
            reduces=any(
                program.is_float(value) for operation in reductions for value in operation.results
            ),
            has_atomics=bool(program.named(*ATOMICS)),
        )

    def _hidden_accesses(self) -> str:
        program = self._program
        if program.named("tt.int_to_ptr") or not self._knows_every_pointer:
            return "it follows addresses that are not among its tensors"
        opaque_operands = (
            value for operation in program.named(*OPAQUE) for value in operation.operands
        )
        takes_addresses = program.named("tt.ptr_to_int") and program.named(*OPAQUE)
        if (
            program.named("tt.call")
            or takes_addresses
            or any(map(program.is_pointer, opaque_operands))
        ):
            return "it calls code whose accesses to memory cannot be seen"
        return ""

    def _signalling(self) -> str:
        """Looks for a lock or flag that one thread sets without waiting for the others' stores."""
        used = {value for operation in self._program.operations for value in operation.operands}
        for access in self._accesses:
            if access.operation.is_volatile or (
                access.is_atomic and used.intersection(access.operation.results)
            ):
                return f"it may exchange signals with other threads through {min(access.tensors)}"
        return ""

    def _unordered_pairs(self) -> Iterator[tuple[Access, Access]]:
        """Yields, in order, the pairs that may touch the same memory with no barrier between."""
        for first, second in itertools.combinations(self._accesses, 2):
            overlap = any(
                self._overlap(*names) for names in itertools.product(first.tensors, second.tensors)
            )
            if overlap and not self._has_barrier_between(first.operation, second.operation):
                yield first, second

    def _overlap(self, name: str, other_name: str) -> bool:
        tensor = self._tensors[name]
        other = self._tensors[other_name]
        start, stop = span_of(tensor)
        other_start, other_stop = span_of(other)
        return (
            tensor.untyped_storage() is other.untyped_storage()
            and start < other_stop
            and other_start < stop
        )

    def _has_barrier_between(self, first: Operation, second: Operation) -> bool:
        if first.loops & second.loops:  # the first also comes after the second
            return False
        always_passed = {*first.enclosing_blocks(), *second.enclosing_blocks()}
        return any(
            first.position < barrier.position < second.position and barrier.block in always_passed
            for barrier in self._program.named(*BARRIERS)
        )

    def _is_update(self, load: Access, store: Access) -> bool:
        """Whether it loads a tile, and then stores to the very same addresses.

        No element then changes threads.
        """
        if (load.operation.name, store.operation.name) != ("tt.load", "tt.store"):
            return False
        if load.operation.loops & store.operation.loops:
            return False
        return self._address(load.operation.operands[0]) == self._address(
            store.operation.operands[0]
        )

    def _has_other_uses(self, load: Access, store: Access) -> bool:
        """Whether a loaded tile goes anywhere but to this store.

        Only one of the threads that hold an element stores it. The others' copies matter if it
        does.
        """
        dependent = self._program.computed_from(load.operation.results[0])
        others = [access.operation for access in self._accesses if access is not store]
        branches = self._program.named("scf.if", "scf.for", "scf.condition", "cf.cond_br")
        return any(dependent.intersection(operation.operands) for operation in (*others, *branches))

    def _address(self, pointer: Value) -> Hashable:
        """Is equal for pointers that are computed alike from one place, even by two arguments."""
        if pointer in self._names:
            tensor = self._tensors[self._names[pointer]]
            return id(tensor.untyped_storage()), span_of(tensor)[0], tensor.itemsize
        step = self._program.definitions.get(pointer)
        if step is None or step.name not in POINTER_STEPS:
            return pointer
        return step.name, self._address(step.operands[0]), *step.operands[1:]
