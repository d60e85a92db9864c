"""The steps of a launch under each config, in Triton's order."""

import pickle
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

Hook = Callable[..., Any]
_unpickled = lru_cache(pickle.loads)  # a helper that is a choice must be the same function at each launch


class Variant(str):
    """The label of a config that is not listed. It carries what a worker needs to make it from one that is."""

    base: str
    changes: bytes  # to the base's keywords, pickled


class Launches(NamedTuple):
    kernel: Any
    args: tuple[Any, ...]
    kwargs: dict[str, dict[str, Any]]  # by each listed config's label
    hooks: dict[str, Hook | None]
    heuristics: Sequence[tuple[str, Hook]] = ()

    def keywords(self, config: str) -> dict[str, Any]:
        if isinstance(config, Variant):
            return self.kwargs[config.base] | _unpickled(config.changes)
        return self.kwargs[config]

    def named(self, config: str) -> dict[str, Any]:
        return dict(zip(self.kernel.arg_names, self.args, strict=False)) | self.keywords(config)

    def prepare(self, config: str) -> None:
        if hook := self.hooks[config.base if isinstance(config, Variant) else config]:
            hook(self.named(config))

    def resolved(self, config: str, defaults: dict[str, Any]) -> dict[str, Any]:
        """The keywords that the kernel itself gets, once the heuristics and the grid have run."""
        named, kwargs = self.named(config), dict(self.keywords(config))
        for name, rule in self.heuristics:
            named[name] = kwargs[name] = rule(named)
        grid = kwargs["grid"]
        return kwargs | {"grid": tuple(map(int, grid(defaults | named) if callable(grid) else grid))}

    def launch(self, keywords: dict[str, Any]) -> None:
        self.kernel.run(*self.args, **keywords)
