"""A call as a problem for the tuner."""

import io
import json
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import torch
from triton import Config

from nosa_tune.db.records import Json
from nosa_tune.errors import SearchError
from nosa_tune.search.autotune.call import Call
from nosa_tune.search.autotune.decorator import inputs_of
from nosa_tune.search.autotune.naming import as_label, blank_in, label_of
from nosa_tune.search.autotune.replay.launches import Launches, Variant
from nosa_tune.search.autotune.replay.pickling import KernelPickler
from nosa_tune.search.autotune.replay.snapshot import MARGIN, Snapshot, snapshot_of
from nosa_tune.search.autotune.replay.testbed import Judging, KernelTestbed
from nosa_tune.search.autotune.spaces import LAUNCH_OPTIONS
from nosa_tune.search.core.problem import Problem
from nosa_tune.search.core.timing import LEAST_GAIN
from nosa_tune.utils.gpu import Gpu
from nosa_tune.utils.space import Space

CLEAR_GAIN = 0.03  # for which a launch that its author wrote gives way
VARIANT_SECONDS = 20  # to compile. One that takes longer is spilling.


@dataclass(frozen=True, kw_only=True)
class KernelProblem(Problem):
    """Its configs are labels."""

    call: Call = field(compare=False)  # which stays in the caller's process
    borrowed: tuple[str, ...]  # unlisted configs that may be used though the call searches for none
    identity: tuple[str, Json, str, str]
    listed: tuple[str, ...]
    snapshot: Snapshot
    tolerance: float | None
    has_reference: bool
    blank: frozenset[str]
    needs_its_default: bool
    least_gain: float
    race_seconds, knows_its_traffic = 0.1, True
    rehearses_exactly = False  # a hook may need the tensors' contents

    name = property(lambda self: self.identity[0])
    key = property(lambda self: self.identity[1])
    fingerprint = property(lambda self: self.identity[2])
    measured_as = property(lambda self: self.identity[3])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"call": None}

    def compile_seconds(self, config: str) -> float:
        return VARIANT_SECONDS if isinstance(config, Variant) else super().compile_seconds(config)

    def space(self, gpu: Gpu) -> Space:
        return self.call.variations.space

    def values(self, config: str) -> Json:
        return json.loads(config)

    def parse(self, values: Json) -> str | None:
        if (config := self.call.variations.config_at(values)) is None:
            return None
        if (label := label_of(config)) in self.listed:
            return label
        return _variant(self.call, config) if self.call.searches or label in self.borrowed else None

    def starting_points(self) -> list[str]:
        return list(self.listed)

    def required(self) -> list[str]:
        return list(self.listed)

    def voters(self, configs: Sequence[str]) -> Sequence[str]:
        """A search is drawn to configs that are fast because they are wrong, so those that it finds have no vote."""
        nothing_listed_works = not self.needs_its_default and set(self.listed).isdisjoint(configs)
        return configs if self.has_reference or nothing_listed_works else self.listed

    def family(self, config: str) -> Hashable:
        return as_label({name: value for name, value in json.loads(config).items() if name not in LAUNCH_OPTIONS})

    def still_shows(self, evidence: Json) -> bool:
        return blank_in(evidence) <= self.blank

    def rehearsal(self, config: str) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        launches, tensors = _on_meta(self.snapshot)

        def launch(*tensors: torch.Tensor) -> None:
            launches.prepare(config)
            launches.launch(launches.keywords(config))

        return launch, tensors

    def testbed(self) -> KernelTestbed:
        return KernelTestbed(self.snapshot, self.device, self.tolerance)


def _variant(call: Call, config: Config) -> Variant:
    """Its changes include the grid's and the heuristics', unless a hook has to run before those."""
    variant = Variant(label_of(config))
    variant.base = call.variations.base_of(json.loads(variant)) or ""
    changes, launches = config.all_kwargs(), call.launches({label_of(config): config})
    with suppress(Exception):  # the measuring worker will say why
        if not config.pre_hook:
            resolved = launches.resolved(label_of(config), call.defaults)
            changes |= {name: resolved[name] for name in ("grid", *dict(launches.heuristics))}
    KernelPickler(file := io.BytesIO()).dump(changes)
    variant.changes = file.getvalue()
    return variant


@lru_cache(1)
def _on_meta(snapshot: Snapshot) -> tuple[Launches, tuple[torch.Tensor, ...]]:
    tensors = snapshot.tensors(snapshot.buffers(torch.device("meta")))
    return snapshot.part(0, tensors), tuple(tensors)


@contextmanager
def problem_of(call: Call, borrowed: Sequence[Config]) -> Iterator[KernelProblem]:
    """Compilers get the heuristics and the grid worked out, and so need not import the package that they come from."""
    assert call.device
    live, resolved = call.launches(call.listed), {}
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
            call=call,
            borrowed=tuple(map(label_of, borrowed)),
            needs_its_default=not (call.options.space or call.options.reference),
            least_gain=CLEAR_GAIN if call.is_plain else LEAST_GAIN,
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
        is_plain=call.is_plain,
    )
