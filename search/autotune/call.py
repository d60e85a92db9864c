"""One launch of an autotuned kernel whose key is new."""

import copy
import inspect
import itertools
import random
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import torch
from triton import Config
from triton.runtime import Heuristics, JITFunction
from triton.runtime.interpreter import InterpretedFunction

from nosa_tune.db.records import Json
from nosa_tune.errors import InputError
from nosa_tune.search.autotune import options
from nosa_tune.search.autotune.arguments import is_blank
from nosa_tune.search.autotune.naming import DTYPES, as_label, kernel_name, label_of, plain
from nosa_tune.search.autotune.patch import state_of
from nosa_tune.search.autotune.replay.launches import Launches
from nosa_tune.search.autotune.spaces import WIDENED, Variations, changed, check_names, declared_for
from nosa_tune.search.core.checking import tensors_in
from nosa_tune.utils.buckets import bucket
from nosa_tune.utils.fingerprint import STATE, VALUES, digest, fingerprint
from nosa_tune.utils.space import Space
from nosa_tune.utils.text import pairs

DRAWN = 8  # configs of a declared space that are chosen blindly, and stand for the author's list
OPTION_TRIALS, SPACE_TRIALS = 24, 40


class Call:
    is_plain = False

    def __init__(self, tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.tuner, self.args, self.kwargs, self.state = tuner, args, kwargs, state_of(tuner)
        self.options = options.in_force(self.state.options)
        self.positional = dict(zip(tuner.arg_names, args, strict=False))
        self.kernel, self._heuristics = tuner.fn, list[tuple[str, Any]]()
        while isinstance(self.kernel, Heuristics):
            self._heuristics += self.kernel.values.items()
            self.kernel = self.kernel.fn

    @cached_property
    def device(self) -> torch.device | None:
        """None for what is left to Triton: another maker's GPU, or a kernel inside a wrapper that we do not know."""
        if isinstance(self.kernel, InterpretedFunction):
            return torch.device("cpu")
        if isinstance(self.kernel, JITFunction) and torch.version.cuda and torch.cuda.is_available():
            return torch.device("cuda", torch.cuda.current_device())
        return None

    @property
    def is_captured(self) -> bool:
        return self.device is not None and self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """Those that the caller gave, in the kernel's order."""
        given = self.positional | self.kwargs
        return {name: given[name] for name in self.tuner.arg_names if name in given}

    @cached_property
    def defaults(self) -> dict[str, Any]:
        parameters = inspect.signature(self.kernel.fn).parameters.values()
        return {one.name: one.default for one in parameters if one.default is not one.empty}

    @cached_property
    def blank(self) -> frozenset[str]:
        return frozenset(name for name, tensor in tensors_in(self.arguments) if is_blank(tensor))

    def fills(self, blank: Iterable[str]) -> bool:
        """Whether any of these tensors has data now. Nothing can be read while a graph is captured."""
        tensors = dict(tensors_in(self.arguments))
        return not self.is_captured and any(name in tensors and not is_blank(tensors[name]) for name in blank)

    @cached_property
    def code(self) -> str:
        source = getattr(self.kernel, "src", "")
        if source not in self.state.codes:
            self.state.codes[source] = fingerprint(self.tuner.fn)
        return self.state.codes[source]

    @cached_property
    def name(self) -> str:
        return kernel_name(self.kernel.fn, self.code)

    @property
    def title(self) -> str:
        return f"{self.name} for {pairs(self.key)}"

    @cached_property
    def exact_key(self) -> Json:
        key = {name: plain(self.arguments[name]) for name in self.tuner.keys if name in self.arguments}
        return key | {DTYPES: self.dtypes}

    @property
    def dtypes(self) -> str:
        dtypes = (str(value.dtype) for value in self.arguments.values() if hasattr(value, "dtype"))
        return ",".join(dtypes).replace("torch.", "")

    @cached_property
    def key(self) -> Json:
        key, buckets = dict(self.exact_key), self.options.buckets
        for name in key if buckets is True else set(buckets or ()) & key.keys():
            key[name] = bucket(key[name]) if type(key[name]) is int and key[name] > 0 else key[name]
        return key

    @property
    def timer(self) -> Callable[..., Any] | None:
        """The author's. `warmup`, `rep` and `use_cuda_graph` are settings of one that needs a GPU."""
        tuner = self.tuner
        needs_a_gpu = tuner.num_warmups is not None or tuner.num_reps is not None or tuner.use_cuda_graph
        return None if needs_a_gpu and self.device == torch.device("cpu") else tuner._do_bench  # noqa: SLF001

    @cached_property
    def _judged_code(self) -> str:
        """All the code that decides a config's result or its time."""
        tuner, reference = self.tuner, self.options.reference
        hooks = tuner.user_defined_pre_hook and tuner.pre_hook, tuner.user_defined_post_hook and tuner.post_hook
        helpers = [value for value in (self.defaults | self.arguments).values() if callable(value)]
        grid = self.kwargs.get("grid")
        return digest(
            [
                self.code,
                str([reference and fingerprint(reference), self.options.tolerance]),
                str([tuner.reset_to_zero, tuner.restore_value, *map(fingerprint, helpers)]),
                *(fingerprint(one, ignoring=STATE) for one in (self.timer, *hooks) if one),
                fingerprint(grid, ignoring=VALUES) if callable(grid) else "",  # the sizes that it holds are the call's
            ]
        )

    @cached_property
    def fingerprint(self) -> str:
        """A winner holds for one list of configs, pruned in one way. A measurement outlives it."""
        tuner = self.tuner
        pruning = (fingerprint(one, ignoring=STATE) for one in (tuner.early_config_prune, tuner.perf_model) if one)
        configs = [*sorted(map(label_of, tuner.configs)), *pruning, str(tuner.configs_top_k)]
        if space := self.declared:
            configs += [f"{name} {plain(choices)}" for name, choices in space.axes.items()]
            configs += [*space.derived, *map(fingerprint, space.functions)]
        return digest([self._judged_code, *configs])

    @cached_property
    def measured_as(self) -> str:
        """Times compare only between calls with the same sizes and compile-time arguments, which a key may omit."""
        parameters = inspect.signature(self.kernel.fn).parameters
        fixed = (
            f"{name}={plain(value)}"
            for name, value in self.arguments.items()
            if not isinstance(value, int | float) or "constexpr" in str(parameters[name].annotation)
        )
        return f"{self.code}-{digest([self._judged_code, as_label(self.exact_key), *fixed])}"

    def pruner(self) -> Any:
        """A copy of the autotuner that is in the middle of this call. Another thread may be launching the real one."""
        pruner = copy.copy(self.tuner)
        pruner.nargs = self.positional
        return pruner

    @cached_property
    def declared(self) -> Space | None:
        """By the kernel's author, or else by the user."""
        if space := self.options.space or declared_for(self.kernel.fn, self.options.spaces):
            check_names(space, self.kernel.fn.__name__, self.tuner.arg_names, self.tuner.keys)
        return space

    @property
    def searches(self) -> bool:
        """Whether it tries configs that are not listed."""
        return self.options.widen or self.declared is not None

    @property
    def budget(self) -> int:
        """The configs that a search may measure, if that is more than the listed ones."""
        trials = self.options.trials or (SPACE_TRIALS if self.declared else OPTION_TRIALS)
        return trials if self.options.space else len(self.listed) + trials if self.searches else 0

    @cached_property
    def _given(self) -> dict[str, Any]:
        """What a space's functions may read. It is all in the key, so their answers hold for every launch of it."""
        return {name: value for name, value in (self.defaults | self.arguments).items() if name in self.tuner.keys}

    @cached_property
    def pruned(self) -> list[Config]:
        """The author's configs after pruning."""
        pruner = self.pruner()
        if space := self.options.space:
            pruner.configs = self._drawn(space)
        configs = list((len(pruner.configs) > 1 and pruner.prune_configs(self.kwargs)) or pruner.configs)
        tuned = {name for config in configs for name in config.all_kwargs()} | {*(self.declared or Space({})).names}
        if conflicts := (self.positional | self.kwargs).keys() & tuned:
            raise InputError(f"Conflicting meta-parameters: {', '.join(sorted(conflicts))} are both given and tuned")
        return configs

    @cached_property
    def listed(self) -> dict[str, Config]:
        """The same by their labels."""
        return {label_of(config): config for config in self.pruned}

    def _drawn(self, space: Space) -> list[Config]:
        """Each name's first choice, and then all of a space that the budget covers, or else a few."""
        first = space.completed({name: choices[0] for name, choices in space.axes.items()}, self._given)
        others = (point for point in space.points(random.Random(0), self._given) if point != first)
        points = [*filter(None, [first]), *itertools.islice(others, self.budget + 1)]
        if not points:
            raise InputError(f"no config in the space of {self.name} meets its constraint, with {self._given}")
        count = len(points) if len(points) <= self.budget else min(DRAWN, self.budget)
        return [changed(Config({}), point) for point in points[:count]]

    @property
    def _movable(self) -> Space:
        return self.declared or WIDENED

    @cached_property
    def variations(self) -> Variations:
        def is_pruned(base: Config, variant: Config) -> bool:
            """Beside its base, since many a rule keeps the last config that is left."""
            prune = self.tuner.early_config_prune
            return bool(prune) and variant not in prune([base, variant], self.positional, **self.kwargs)

        return Variations(self.listed, self._movable, self._given, plain, is_pruned)

    def config_of(self, values: Json, fingerprint: str) -> Config | None:
        """A winner's config, if this call may use it. One that is not listed may have been struck off the list."""
        may_be_unlisted = self.searches or fingerprint == self.fingerprint
        return self.listed.get(as_label(values)) or (self.variations.config_at(values) if may_be_unlisted else None)

    def launches(self, configs: dict[str, Config]) -> Launches:
        kwargs = {label: self.kwargs | config.all_kwargs() | {"warmup": False} for label, config in configs.items()}
        hooks = {label: config.pre_hook for label, config in configs.items()}
        return Launches(self.kernel, self.args, kwargs, hooks, self._heuristics)
