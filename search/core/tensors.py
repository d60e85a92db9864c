"""Finding the tensors among a launch's arguments."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor


def tensors_in(arguments: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
    for name, value in arguments.items():
        if isinstance(value, Tensor):
            yield name, value
        elif isinstance(value, tuple | list):
            yield from tensors_in({f"{name}[{index}]": item for index, item in enumerate(value)})
        elif dataclasses.is_dataclass(value) and not hasattr(value, "base"):
            yield from tensors_in({f"{name}.{one.name}": getattr(value, one.name) for one in dataclasses.fields(value)})
        elif hasattr(value, "base"):  # a tensor descriptor, or a tensor under another type
            yield from tensors_in({name: value.base})
