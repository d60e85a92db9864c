"""Checking and timing a kernel's configs on a snapshot of a real call."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
import triton

from nosa_tune.errors import InputError
from nosa_tune.search.autotune.memory import Changes, Memory
from nosa_tune.search.autotune.snapshot import Snapshot
from nosa_tune.search.core.problem import Testbed
from nosa_tune.search.core.timing import Run, time_interleaved

QUANTILES = (0.5, 0.2, 0.8)  # that Triton asks of `do_bench`
KEPT_PEERS = 2  # whose results stay in memory; any others are launched again


class Launches(NamedTuple):
    """All that a compiler needs: a snapshot's first part."""

    kernel: Any
    args: tuple[Any, ...]
    kwargs: dict[str, dict[str, Any]]  # by each config's label
    hooks: dict[str, Callable[..., Any] | None]

    def named(self, config: str) -> dict[str, Any]:
        return dict(zip(self.kernel.arg_names, self.args, strict=False)) | self.kwargs[config]

    def prepare(self, config: str) -> None:
        if hook := self.hooks[config]:
            hook(self.named(config))

    def launch(self, config: str) -> None:
        self.kernel.run(*self.args, **self.kwargs[config])


class Judging(NamedTuple):
    """What only the measuring worker needs, and so has to import."""

    reset_to_zero: list[str]
    restore_value: list[str]
    pre_hook: Callable[..., Any] | None
    post_hook: Callable[..., Any] | None
    do_bench: Callable[..., Any] | None
    reference: Callable[..., Any] | None
    reference_inputs: dict[str, Any]


class KernelTestbed(Testbed):
    def __init__(self, snapshot: Snapshot, device: torch.device, tolerance: float | None) -> None:
        self.device, self.memory = device, Memory(snapshot, device, tolerance)
        parts: tuple[Launches, Judging] = snapshot.part(1, self.memory.tensors)
        self.launches, self.judging = parts
        self.tolerance = self.memory.tolerance
        self.rounds = 5 if device.type == "cuda" and not self.judging.do_bench else 1
        kernel = self.launches.kernel
        self._hooks = triton.runtime.Autotuner(kernel, kernel.arg_names, [], [], *self.judging[:4])
        self._results: dict[str | None, Changes] = {}  # None stands for the reference
        self._unsteady = cache(lambda config: self.memory.differences(self._launched(config), self._launched(config)))
        if device.type == "cuda":
            triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device=device))
            triton.runtime.driver.active.get_benchmarker = lambda: partial(_benchmark, device)
        if self.judging.reference:
            self._results[None] = self._result(None)

    def run(self, config: str) -> Run:
        def launch() -> None:
            with self._between_hooks(config):
                self.launches.launch(config)

        return launch

    def time(self, runs: Sequence[Run], rounds: int) -> list[list[float]]:
        if self.judging.do_bench is None:
            return time_interleaved(runs, rounds, self.device, self.memory.restore)
        return [[self._do_bench(run) for _ in range(rounds)] for run in runs]

    def error(self, config: str) -> float:
        """In the tensors that the reference takes, and in the guards."""
        differences = self.memory.differences(self._result(config), self._remembered(None))
        given = set(map(id, _leaves(list(self.judging.reference_inputs.values()))))
        judged = {index for index, one in enumerate(self.memory.tensors) if id(one) in given} | self.memory.guards
        return max((error for index, error in differences.items() if index in judged), default=0.0)

    def check(self, config: str, peers: Sequence[str]) -> str | None:
        """A tensor that differs from one launch to the next under both configs is scratch space, and says nothing."""
        if self.judging.reference:
            return super().check(config, peers)
        result = self._result(config)
        for peer in peers:
            differing = self.memory.differences(result, self._remembered(peer))
            if all(index in self._unsteady(config) and index in self._unsteady(peer) for index in differing):
                return peer
        return None

    def _remembered(self, config: str | None) -> Changes:
        if (result := self._results.get(config)) is None:
            result = self._launched(config)
            if len(self._results) < KEPT_PEERS:
                self._results[config] = result
        return result

    def _result(self, config: str | None) -> Changes:
        launched = partial(self._launched, config)
        result = launched()
        if not self.memory.differences(result, {}) and self.memory.spoil_answers(launched):
            self._results.clear()
            return launched()
        return result

    def _launched(self, config: str | None) -> Changes:
        self.memory.restore()
        with self._between_hooks(config):
            if config is None:
                return self._by_reference()
            self.launches.launch(config)
            return self.memory.changes()  # before `restore_value` hides them

    def _by_reference(self) -> Changes:
        assert self.judging.reference
        returned = self.judging.reference(**self.judging.reference_inputs)
        changes, ours = self.memory.changes(), {one.untyped_storage().data_ptr() for one in self.memory.tensors}
        if not changes and any(one.untyped_storage().data_ptr() not in ours for one in _leaves(returned)):
            raise InputError("the reference must write its results into the kernel's outputs, not return them")
        return changes

    @contextmanager
    def _between_hooks(self, config: str | None) -> Iterator[None]:
        named = self.launches.named(config or next(iter(self.launches.kwargs)))
        if config:
            self.launches.prepare(config)
        self._hooks.pre_hook(named)
        try:
            yield
        except Exception as error:
            self._hooks.post_hook(named, exception=error)
            raise
        self._hooks.post_hook(named, exception=None)

    def _do_bench(self, run: Run) -> float:
        assert self.judging.do_bench
        self.memory.restore()
        milliseconds = np.ravel(self.judging.do_bench(run, quantiles=QUANTILES))[0]
        return float(np.clip(np.nan_to_num(1e3 * milliseconds, nan=np.inf), 1e-6, 1e12))


def _benchmark(device: torch.device, run: Run, quantiles: Sequence[float] = QUANTILES, **_: Any) -> list[float]:
    """For a `do_bench` that wraps Triton's default timer, which takes six times as long as this one."""
    return (np.quantile(time_interleaved([run], 9, device)[0], quantiles) / 1e3).tolist()


def _leaves(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _leaves(item)
    elif hasattr(value, "base"):  # a tensor descriptor, or a tensor under another type
        yield from _leaves(value.base)
