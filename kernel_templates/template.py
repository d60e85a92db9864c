"""What every template declares, and what the search and the dispatcher may ask of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cache, cached_property, partial
from typing import Any, ClassVar, Literal, NamedTuple, Self, get_args, get_type_hints

import torch
from torch import Tensor

from nosa_tune.errors import InputError
from nosa_tune.kernel_templates.workload import OPTIONAL, OWN, Phase, Workload, dtype_name
from nosa_tune.utils.fingerprint import fingerprint
from nosa_tune.utils.gpu import Gpu
from nosa_tune.utils.text import pairs

Value = int | bool | str
Key = dict[str, int | str]
Arguments = tuple[Any, ...]
Rehearsal = tuple[Callable[..., Any], Arguments]


@dataclass(frozen=True)
class Config:
    """A point in a template's space.

    Each field's type, `Literal[...]` or `bool`, lists its choices.

    The fields' defaults must be valid for every supported workload and GPU.
    """

    def flaw(self, workload: Workload, gpu: Gpu) -> str | None:
        """Says why this config is not worth compiling here, or returns None if it is."""
        return None

    @classmethod
    @cache
    def space(cls) -> dict[str, tuple[Value, ...]]:
        """Lists each field's choices."""
        return {
            name: (False, True) if kind is bool else get_args(kind)
            for name, kind in get_type_hints(cls).items()
        }

    @classmethod
    def parse(cls, values: Mapping[str, Value]) -> Self:
        """Checks that stored values lie in the space. A field that they lack takes its default."""
        space = cls.space()
        if not values.keys() <= space.keys():
            raise InputError(
                f"expected the parameters {', '.join(space)}, but got {', '.join(values)}"
            )
        for name, value in values.items():
            if not any(value == choice and type(value) is type(choice) for choice in space[name]):
                raise InputError(f"{name}={value!r} is not one of {space[name]}")
        return cls(**values)

    def but(self, **changes: Value) -> Self:
        """Makes a copy with some fields changed."""
        return replace(self, **changes)

    def __str__(self) -> str:
        return pairs(asdict(self))


class Cost(NamedTuple):
    """The least work that one launch on the example must do."""

    flops: float
    bytes: float


class Tunable(ABC):
    """Anything with a space to search and a winner to store."""

    name: str
    config: type[Config]
    depends_on: tuple[str, ...]  # the attributes of a workload that its speed depends on
    # Any sizes that a model does not have, with their defaults.
    own_sizes: Mapping[str, int] = {}

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Changes when the code that is timed does, which makes earlier results stale."""

    @cached_property
    def choices(self) -> dict[str, list[Value]]:
        """Its space, as it is stored. A winner is stale once this has grown."""
        return {name: list(values) for name, values in self.config.space().items()}

    @abstractmethod
    def rehearsal(self, config: Config, workload: Workload, device: torch.device) -> Rehearsal:
        """A function that launches what the config does, and realistic arguments for it."""

    def __eq__(self, other: object) -> bool:
        """A copy sent to a worker is the same tunable."""
        return isinstance(other, Tunable) and self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)

    def starting_points(self) -> list[Config]:
        """The configs that a search tries first: the default, and one of each algorithm."""
        return [self.config()]

    def key(self, workload: Workload) -> Key:
        """Workloads with equal keys share their measurements and their winner."""
        key: Key = {"dtype": dtype_name(workload.dtype), "phase": workload.phase}
        for name in self.depends_on:
            value = getattr(workload, name)
            if value != OPTIONAL.get(name):
                key[name] = value if isinstance(value, int) else str(value)
        for name, default in self.own_sizes.items():
            key[OWN + name] = workload.sizes.get(name, default)
        return key


class Template(Tunable):
    """A kernel with its space, reference, example and cost.

    `launch(config, *arguments)` and `reference(*arguments)` compute the same thing, so either can
    run a model.
    """

    launch: ClassVar[Callable[..., Any]]
    reference: ClassVar[Callable[..., Any]]
    # A background template runs beside other kernels, and is judged by how long both take together.
    stream: ClassVar[Literal["main", "background"]] = "main"
    phase: ClassVar[Phase | None] = None  # if it is of use in only one
    first_arch: ClassVar[int] = 80  # the oldest GPU that it compiles for
    crosses_pcie: ClassVar[bool] = False  # then the GPU's own memory sets it no roofline

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(type(self).launch, self, self.config)

    def rehearsal(self, config: Config, workload: Workload, device: torch.device) -> Rehearsal:
        return partial(self.launch, config), self.example(workload, device)

    @abstractmethod
    def example(self, workload: Workload, device: torch.device) -> Arguments:
        """Makes realistic arguments, which depend on `key(workload)` alone.

        `device` may be `meta`.
        """

    @abstractmethod
    def cost(self, workload: Workload) -> Cost:
        """The least work that one launch on the example must do."""

    def overwrites(self, arguments: Arguments) -> list[Tensor]:
        """The arguments that are outputs. A check fills them with NaN first."""
        return []

    def restore(self, arguments: Arguments) -> None:
        """Refills those outputs that are inputs too, after a check has filled them with NaN."""

    def written(self, arguments: Arguments) -> list[Tensor]:
        """Reads the outputs after a launch, in a form that can be compared with the reference's."""
        return self.overwrites(arguments)

    def comparable(self, result: Any) -> list[Tensor]:
        """Puts a result into a form that every config shares with the reference."""
        if result is None:
            return []
        return list(result) if isinstance(result, tuple) else [result]


@cache
def template_of(kind: type[Template]) -> Template:
    """Returns the class's one instance, so that its fingerprint is taken once."""
    return kind()
