"""A call as a problem for the tuner."""

import json
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from triton import Config

from nosa_tune.db.records import Json
from nosa_tune.errors import SearchError
from nosa_tune.search.autotune.call import Call
from nosa_tune.search.autotune.decorator import inputs_of
from nosa_tune.search.autotune.naming import LAUNCH_OPTIONS, as_label, blank_in
from nosa_tune.search.autotune.replay.launches import Launches
from nosa_tune.search.autotune.replay.snapshot import MARGIN, Snapshot, snapshot_of
from nosa_tune.search.autotune.replay.testbed import Judging, KernelTestbed
from nosa_tune.search.core.problem import Problem
from nosa_tune.utils.gpu import Gpu


@dataclass(frozen=True, kw_only=True)
class KernelProblem(Problem):
    """Its configs are labels."""

    identity: tuple[str, Json, str, str]
    listed: tuple[str, ...]
    widened: tuple[str, ...]
    snapshot: Snapshot
    tolerance: float | None
    has_reference: bool
    blank: frozenset[str]
    race_seconds = 0.1
    rehearses_exactly = False  # a hook may need the tensors' contents

    name = property(lambda self: self.identity[0])
    key = property(lambda self: self.identity[1])
    fingerprint = property(lambda self: self.identity[2])
    measured_as = property(lambda self: self.identity[3])

    def space(self, gpu: Gpu) -> dict[str, Json]:
        return {label: json.loads(label) for label in (*self.listed, *self.widened)}

    def parse(self, values: Json) -> str:
        return as_label(values)

    def starting_points(self) -> list[str]:
        return list(self.listed)

    def required(self) -> list[str]:
        return list(self.listed)

    def voters(self, configs: Sequence[str]) -> Sequence[str]:
        return configs if self.has_reference else self.listed

    def family(self, config: str) -> Hashable:
        return as_label({name: value for name, value in json.loads(config).items() if name not in LAUNCH_OPTIONS})

    def still_shows(self, evidence: Json) -> bool:
        return blank_in(evidence) <= self.blank

    def rehearsal(self, config: str) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        launches, tensors = _on_meta(self.snapshot)

        def launch(*tensors: torch.Tensor) -> None:
            launches.prepare(config)
            launches.launch(launches.kwargs[config])

        return launch, tensors

    def testbed(self) -> KernelTestbed:
        return KernelTestbed(self.snapshot, self.device, self.tolerance)


@lru_cache(1)
def _on_meta(snapshot: Snapshot) -> tuple[Launches, tuple[torch.Tensor, ...]]:
    tensors = snapshot.tensors(snapshot.buffers(torch.device("meta")))
    return snapshot.part(0, tensors), tuple(tensors)


@contextmanager
def problem_of(call: Call, widened: dict[str, Config]) -> Iterator[KernelProblem]:
    """Compilers get the heuristics and the grid worked out, and so need not import the package that they come from."""
    assert call.device
    live, resolved = call.launches(call.listed | widened), {}
    for label in live.kwargs:
        with suppress(Exception):  # the measuring worker will say why, if it still fails after the config's hook
            resolved[label] = live.resolved(label, call.defaults)
    fixed, judging = live._replace(kwargs=resolved, heuristics=()), _judging(call, live, resolved)
    with ExitStack() as stack:
        # The measuring worker loads both from one pickle, so that hooks which share a global still do.
        try:
            snapshot = stack.enter_context(snapshot_of(fixed, (live, judging), most_added=_most_added(call)))
        except SearchError:  # a grid often holds a whole module, only to read a size from it
            if resolved.keys() != live.kwargs.keys() or any(live.hooks.values()):
                raise
            snapshot = stack.enter_context(snapshot_of(fixed, (fixed, judging)))
        yield KernelProblem(
            device=call.device,
            identity=(call.name, call.key, call.fingerprint, call.measured_as),
            listed=tuple(call.listed),
            widened=tuple(widened),
            snapshot=snapshot,
            tolerance=call.options.tolerance,
            has_reference=call.options.reference is not None,
            blank=call.blank,
        )


def _most_added(call: Call) -> float:
    return float("inf") if any(config.pre_hook for config in call.listed.values()) else MARGIN


def _judging(call: Call, launches: Launches, resolved: dict[str, dict[str, Any]]) -> Judging:
    tuner, reference, first = call.tuner, call.options.reference, next(iter(call.listed))
    values = call.defaults | launches.named(first) | resolved.get(first, {})
    inputs = inputs_of(reference, tuner.arg_names) if reference else []
    return Judging(
        reset_to_zero=[name for name in tuner.reset_to_zero if values.get(name) is not None],
        restore_value=[name for name in tuner.restore_value if values.get(name) is not None],
        pre_hook=tuner.pre_hook if tuner.user_defined_pre_hook else None,
        post_hook=tuner.post_hook if tuner.user_defined_post_hook else None,
        do_bench=call.timer,
        reference=reference,
        reference_inputs={name: values[name] for name in inputs if name in values},
        defaults=call.defaults,
    )
