"""The steps of a launch under each config, in Triton's order."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

Hook = Callable[..., Any]


class Launches(NamedTuple):
    kernel: Any
    args: tuple[Any, ...]
    kwargs: dict[str, dict[str, Any]]  # by each config's label
    hooks: dict[str, Hook | None]
    heuristics: Sequence[tuple[str, Hook]] = ()

    def named(self, config: str) -> dict[str, Any]:
        return dict(zip(self.kernel.arg_names, self.args, strict=False)) | self.kwargs[config]

    def prepare(self, config: str) -> None:
        if hook := self.hooks[config]:
            hook(self.named(config))

    def resolved(self, config: str, defaults: dict[str, Any]) -> dict[str, Any]:
        """The keywords that the kernel itself gets, once the heuristics and the grid have run."""
        named, kwargs = self.named(config), dict(self.kwargs[config])
        for name, rule in self.heuristics:
            named[name] = kwargs[name] = rule(named)
        grid = kwargs["grid"]
        return kwargs | {"grid": tuple(map(int, grid(defaults | named) if callable(grid) else grid))}

    def launch(self, keywords: dict[str, Any]) -> None:
        self.kernel.run(*self.args, **keywords)
