"""One launch of an autotuned kernel whose key is new."""

import copy
import inspect
import itertools
from functools import cached_property
from typing import Any

import torch
from triton import Config
from triton.runtime import Heuristics, JITFunction
from triton.runtime.interpreter import InterpretedFunction

from nosa_tune.basics.buckets import bucket
from nosa_tune.basics.fingerprint import digest, fingerprint
from nosa_tune.db.records import Json
from nosa_tune.errors import InputError
from nosa_tune.search.autotune import options
from nosa_tune.search.autotune.naming import DTYPES, as_label, kernel_name, label_of, plain

WARPS, STAGES = (1, 2, 4, 8, 16), (1, 2, 3, 4, 5)  # that `widen` adds


class Call:
    def __init__(self, tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.tuner, self.args, self.kwargs = tuner, args, kwargs
        self.options = options.in_force(getattr(tuner, "nosa_options", {}))
        self._positional = dict(zip(tuner.arg_names, args, strict=False))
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

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """Those that the caller gave, in the kernel's order."""
        given = self._positional | self.kwargs
        return {name: given[name] for name in self.tuner.arg_names if name in given}

    @cached_property
    def _code(self) -> str:
        if "nosa_code" not in vars(self.tuner):
            self.tuner.nosa_code = fingerprint(self.tuner.fn)
        return self.tuner.nosa_code

    @cached_property
    def name(self) -> str:
        return kernel_name(self.kernel.fn, self._code)

    @cached_property
    def key(self) -> Json:
        key = {name: plain(self.arguments[name]) for name in self.tuner.keys if name in self.arguments}
        buckets = self.options.buckets
        for name in key if buckets is True else set(buckets or ()) & key.keys():
            key[name] = bucket(key[name]) if type(key[name]) is int and key[name] > 0 else key[name]
        dtypes = (str(value.dtype) for value in self.arguments.values() if hasattr(value, "dtype"))
        return key | {DTYPES: ",".join(dtypes).replace("torch.", "")}

    @cached_property
    def _judged_code(self) -> str:
        reference, timer = self.options.reference, self.tuner._do_bench  # noqa: SLF001
        return digest([self._code, str([reference and fingerprint(reference), self.options.tolerance, plain(timer)])])

    @cached_property
    def fingerprint(self) -> str:
        """A winner holds for one list of configs. A measurement outlives it."""
        return digest([self._judged_code, *sorted(map(label_of, self.tuner.configs))])

    @property
    def measured_as(self) -> str:
        """Times compare only between calls with the same shapes and compile-time arguments, which a key may omit."""
        parameters = inspect.signature(self.kernel.fn).parameters
        fixed = (
            f"{name}={plain(value)}"
            for name, value in self.arguments.items()
            if value is None or isinstance(value, torch.Tensor) or "constexpr" in str(parameters[name].annotation)
        )
        return digest([self._judged_code, *fixed])

    @cached_property
    def listed(self) -> dict[str, Config]:
        """The author's configs after pruning, by their labels."""
        pruner = copy.copy(self.tuner)  # another thread may be launching the real one
        pruner.nargs = self._positional
        configs = list(pruner.prune_configs(self.kwargs) or self.tuner.configs)
        if conflicts := self.kwargs.keys() & {name for config in configs for name in config.kwargs}:
            raise InputError(f"Conflicting meta-parameters: {', '.join(sorted(conflicts))} are both given and tuned")
        return {label_of(config): config for config in configs}

    @cached_property
    def widened(self) -> dict[str, Config]:
        """The listed configs with other warps and stages, as far as the author's early pruning allows."""
        variants = {}
        for config, warps, stages in itertools.product(self.listed.values(), WARPS, STAGES):
            variant = copy.copy(config)
            variant.num_warps, variant.num_stages = warps, stages
            variants[label_of(variant)] = variant
        if prune := self.tuner.early_config_prune:
            allowed = set(map(label_of, prune(list(variants.values()), self._positional, **self.kwargs)))
            variants = {label: variant for label, variant in variants.items() if label in allowed}
        return {label: variant for label, variant in variants.items() if label not in self.listed}

    def config_with(self, values: Json) -> Config | None:
        """The config with these stored values, if this call may use it."""
        return self.listed.get(as_label(values)) or self.widened.get(as_label(values))

    def launch_with(self, config: Config) -> dict[str, Any]:
        """The keywords that the kernel itself gets. Heuristics and the grid are worked out here, so need not travel."""
        kwargs = self.kwargs | config.all_kwargs()
        for name, rule in self._heuristics:
            kwargs[name] = rule(self._positional | kwargs)
        grid = kwargs["grid"]
        grid = grid(self.defaults | self._positional | kwargs) if callable(grid) else grid
        return kwargs | {"grid": tuple(map(int, grid)), "warmup": False}

    @cached_property
    def defaults(self) -> dict[str, Any]:
        parameters = inspect.signature(self.kernel.fn).parameters.values()
        return {one.name: one.default for one in parameters if one.default is not one.empty}
