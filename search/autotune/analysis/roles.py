"""What each of a kernel's arguments is for, going by its source and that of its helpers.

The analysis follows values through assignments and calls, but ignores the order of statements. So
it may give an argument a role that it does not have, which costs only some extra tuning or
checking.
"""

import ast
import inspect
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from triton.runtime import KernelInterface

from nosa_tune.utils.syntax import package_of

LOOPS = {"range", "static_range"}
POINTER_MAKERS = {"make_block_ptr", "make_tensor_descriptor"}
MASK_POSITIONS = {"load": 1, "store": 2}  # an atomic operation has it third, as a store does
COMPILE_TIME_ATTRIBUTES = {"dtype", "type", "shape", "block_shape"}


class Ancestor(NamedTuple):
    """An argument that a value is computed from."""

    name: str
    is_loaded: bool = False  # its contents, and not the argument itself


Ancestors = frozenset[Ancestor]
NONE = Ancestors()


@dataclass
class Roles:
    """Sets of the kernel's parameters.

    An integer in none of them, such as a step or a seed, is only data.
    """

    # They bound a loop or a mask, and so set the amount of work.
    sizes: set[str] = field(default_factory=set)
    offsets: set[str] = field(default_factory=set)  # they go into an address, as strides do
    switches: set[str] = field(default_factory=set)  # they are compared, or choose a branch
    indices: set[str] = field(default_factory=set)  # tensors whose contents have any of those roles

    @property
    def steering(self) -> set[str]:
        """The arguments that have a say in which elements the kernel touches."""
        return self.sizes | self.offsets | self.switches


def roles_of(kernel: Any) -> Roles:
    roles = Roles()
    try:
        ancestors = {name: Ancestors({Ancestor(name)}) for name in kernel.arg_names}
        _Flow(kernel, ancestors, roles, {}).follow()
    # Its source cannot be read, so any argument may be anything.
    except (OSError, SyntaxError, RecursionError):
        return Roles(*(set(kernel.arg_names) for _ in range(4)))
    return roles


class _Flow:
    """One call of one function.

    `calls` has the results of the helpers' calls that have been followed.
    """

    def __init__(
        self,
        kernel: Any,
        arguments: dict[str, Ancestors],
        roles: Roles,
        calls: dict[Any, Ancestors],
    ) -> None:
        self._variables = dict(arguments)
        self._roles = roles
        self._calls = calls
        self._returned = NONE
        self._scope = kernel.fn.__globals__ | inspect.getclosurevars(kernel.fn).nonlocals
        self._tree = ast.parse(
            getattr(kernel, "src", None) or textwrap.dedent(inspect.getsource(kernel.fn))
        )

    def follow(self) -> Ancestors:
        """Notes the roles that it finds, and gives the ancestors of what the function returns."""
        statements = [node for node in ast.walk(self._tree) if isinstance(node, ast.stmt)]
        known = None
        while known != self._variables:
            known = dict(self._variables)
            for statement in statements:
                self._run(statement)
        return self._returned

    def _run(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign(targets, value):
                for target in targets:
                    self._assign(target, value)
            case (
                ast.AugAssign(target=target, value=value)
                | ast.AnnAssign(target=target, value=ast.expr() as value)
            ):
                self._assign(target, value)
            case ast.For(target=target, iter=value):
                self._assign(target, value)
            case ast.While(test=test):
                self._note(self._roles.sizes, self._ancestors(test))
            case ast.If(test=test):
                self._note(self._roles.switches, self._ancestors(test))
            case ast.Return(ast.expr() as value):
                self._returned |= self._ancestors(value)
            case ast.Expr(value):
                self._ancestors(value)

    def _assign(self, target: ast.expr, value: ast.expr) -> None:
        if (
            isinstance(target, ast.Tuple)
            and isinstance(value, ast.Tuple)
            and len(target.elts) == len(value.elts)
        ):
            for part, its_value in zip(target.elts, value.elts, strict=True):
                self._assign(part, its_value)
            return
        ancestors = self._ancestors(value)
        for node in ast.walk(target):
            if isinstance(node, ast.Name):
                self._variables[node.id] = self._variables.get(node.id, NONE) | ancestors

    def _ancestors(self, node: ast.AST) -> Ancestors:
        if isinstance(node, ast.Name):
            return self._variables.get(node.id, NONE)
        if isinstance(node, ast.Attribute) and node.attr in COMPILE_TIME_ATTRIBUTES:
            return NONE
        if isinstance(node, ast.Call):
            return self._call(node)
        ancestors = self._union(ast.iter_child_nodes(node))
        if isinstance(node, ast.Compare):
            loaded = Ancestors(ancestor for ancestor in ancestors if ancestor.is_loaded)
            # A step that scales a compared gradient is still data.
            self._note(self._roles.switches, loaded or ancestors)
        return ancestors

    def _call(self, call: ast.Call) -> Ancestors:
        callee = self._resolve(call.func)
        if isinstance(callee, KernelInterface) and package_of(callee.fn.__module__) != "triton":
            return self._helper(callee, call)

        name = getattr(call.func, "attr", getattr(call.func, "id", ""))
        # A descriptor, a tensor, or a function that is an argument.
        receiver = self._ancestors(call.func)
        ancestors = receiver | self._union([*call.args, *call.keywords])
        if name in MASK_POSITIONS or name.startswith("atomic_"):
            return self._access(name, call, receiver)
        if name.startswith("rand"):  # what is drawn says nothing of its seed
            return NONE
        if (
            name in LOOPS
            or name in POINTER_MAKERS
            or (receiver and isinstance(call.func, ast.Name))
        ):
            self._note(self._roles.sizes, ancestors)
        return ancestors

    def _access(self, name: str, call: ast.Call, receiver: Ancestors) -> Ancestors:
        """Follows a load, store or atomic operation, and gives the ancestors of what it reads."""
        keywords = {keyword.arg: keyword.value for keyword in call.keywords}
        addresses = [
            *call.args[:1],
            *(keywords[key] for key in ("pointer", "offsets") if key in keywords),
        ]
        address = receiver | self._union(addresses)
        self._note(self._roles.offsets, address)

        position = MASK_POSITIONS.get(name, 2)
        masks = [keywords["mask"]] if "mask" in keywords else call.args[position : position + 1]
        self._note(self._roles.sizes, self._union(masks))
        return Ancestors(
            Ancestor(ancestor.name, is_loaded=True)
            for ancestor in address
            if not ancestor.is_loaded
        )

    def _helper(self, helper: Any, call: ast.Call) -> Ancestors:
        if any(isinstance(argument, ast.Starred) for argument in call.args):
            arguments = dict.fromkeys(helper.arg_names, self._union([*call.args, *call.keywords]))
        else:
            arguments = dict(zip(helper.arg_names, map(self._ancestors, call.args), strict=False))
            arguments |= {
                str(keyword.arg): self._ancestors(keyword.value) for keyword in call.keywords
            }
        key = helper.fn, frozenset(arguments.items())
        if key not in self._calls:
            self._calls[key] = NONE  # for a helper that calls itself
            self._calls[key] = _Flow(helper, arguments, self._roles, self._calls).follow()
        return self._calls[key]

    def _resolve(self, node: ast.expr) -> Any:
        """Looks up what a name from outside the function stands for."""
        if isinstance(node, ast.Name) and node.id not in self._variables:
            return self._scope.get(node.id)
        if isinstance(node, ast.Attribute):
            return getattr(self._resolve(node.value), node.attr, None)
        return None

    def _union(self, nodes: Iterable[ast.AST]) -> Ancestors:
        return NONE.union(*map(self._ancestors, nodes))

    def _note(self, role: set[str], ancestors: Ancestors) -> None:
        for ancestor in ancestors:
            (self._roles.indices if ancestor.is_loaded else role).add(ancestor.name)
