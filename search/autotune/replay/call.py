"""A call as a worker makes it: the steps of a launch under each config, in Triton's order."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from nosa_tune.search.autotune.kernel import Keywords, Rule, placed
from nosa_tune.search.autotune.launch import Hook, evaluated
from nosa_tune.search.autotune.spaces import LAUNCH_OPTIONS

# A helper that is a choice must be the same function at each launch.
_unpickled = lru_cache(pickle.loads)


@dataclass(frozen=True)
class SentConfig:
    """A candidate in the form that goes to a worker.

    The listed configs are already there, in the call.
    """

    items: tuple[tuple[str, Any], ...]  # its stored values
    # Its own place in the list, or that of the config that it is a variation of.
    listed_index: int = field(compare=False)
    changes: bytes | None = field(compare=False, default=None)  # to that one's keywords, pickled

    @property
    def is_listed(self) -> bool:
        return self.changes is None

    @property
    def family(self) -> tuple[tuple[str, Any], ...]:
        """Is equal for configs that differ only in how they are compiled."""
        return tuple((name, value) for name, value in self.items if name not in LAUNCH_OPTIONS)


class Call(NamedTuple):
    jit: Any
    args: tuple[Any, ...]
    defaults: Keywords
    # Each listed config's keywords with the caller's, or None if they are not known.
    listed: Sequence[Keywords | None]
    pre_hooks: Sequence[Hook | None]  # each listed config's
    rules: Sequence[Rule] = ()

    def keywords(self, config: SentConfig) -> Keywords:
        listed = self.listed[config.listed_index]
        if listed is None:
            raise ValueError("its grid or its heuristics fail until its hook has run")
        return listed if config.changes is None else listed | _unpickled(config.changes)

    def named(self, config: SentConfig) -> Keywords:
        return dict(zip(self.jit.arg_names, self.args, strict=False)) | self.keywords(config)

    def prepare(self, config: SentConfig) -> None:
        hook = self.pre_hooks[config.listed_index]
        if hook:
            hook(self.named(config))

    def resolved(self, config: SentConfig) -> Keywords:
        """Runs the heuristics and the grid, and returns the keywords that the kernel gets."""
        named = self.named(config)
        keywords = dict(self.keywords(config))
        for name, rule in self.rules:
            named[name] = keywords[name] = rule(named)
        return keywords | {"grid": evaluated(keywords["grid"], self.defaults | named)}

    def launch(self, keywords: Keywords) -> None:
        args, kwargs = placed(self.jit.arg_names, self.args, keywords)
        self.jit.run(*args, **kwargs)
