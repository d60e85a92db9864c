"""Launching configs, or the reference, on a worker's copy of a call."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nosa_tune.db.evidence import Standard
from nosa_tune.errors import InputError
from nosa_tune.search.autotune.launch import Hook, TrialHooks
from nosa_tune.search.autotune.replay.call import Call, SentConfig
from nosa_tune.search.autotune.replay.comparing import finite, wide
from nosa_tune.search.autotune.replay.memory import Area, Effect, Memory, MemoryState
from nosa_tune.search.autotune.replay.redrawing import JITTER, jitter
from nosa_tune.search.autotune.replay.snapshot import Snapshot
from nosa_tune.search.core.checking import tensors_in

Subject = SentConfig | None  # None is the reference
KEPT_PEERS = 2  # whose whole outcomes stay in memory, for each start
SMALL_BYTES = 4 << 20


class Judging(NamedTuple):
    """What only the measuring worker needs, and so has to import."""

    standard: Standard
    default: SentConfig
    hooks: TrialHooks
    reference: Hook | None
    reference_inputs: dict[str, Any]
    indices: set[str]  # the arguments whose contents steer the kernel
    has_zero_indices: bool
    # The float arguments that are zero here, and may not be in a later call.
    zero_scalars: list[str]


class Replayer:
    def __init__(self, snapshot: Snapshot, device: torch.device) -> None:
        self.memory = Memory(snapshot, device)
        parts: tuple[Call, Judging] = snapshot.part(1, self.memory.call_tensors)
        self.call, self.judging = parts
        self.arguments = dict(tensors_in(self.call.named(self.judging.default)))
        self.memory.name(self.arguments)
        hooks = self.judging.hooks
        self._has_hooks = bool(hooks.pre_hook or hooks.reset_to_zero or any(self.call.pre_hooks))
        self._outcomes: dict[MemoryState, dict[Subject, Effect]] = {}
        self._dropped: dict[tuple[Subject, MemoryState], set[Area]] = {}
        self._spreads: dict[tuple[Subject, MemoryState, Area], tuple[Tensor, int]] = {}

    def run(self, config: SentConfig) -> None:
        with self._between_hooks(config):
            self.call.launch(self.call.resolved(config))

    def outcome(
        self, subject: Subject, start: MemoryState, jitter_seed: int | None = None
    ) -> Effect:
        self.memory.restore(start)
        if jitter_seed is not None:
            jitter(self.memory.working, jitter_seed)
        # The outcome is taken before a hook hides it.
        with self._between_hooks(subject or self.judging.default):
            if subject is None:
                return self._by_reference(start)
            launch = partial(self.call.launch, self.call.resolved(subject) | start.scalars)
            return self.memory.outcome_of(launch, start, after_hooks=self._has_hooks)

    def remembered(self, subject: Subject, start: MemoryState, areas: Collection[Area]) -> Effect:
        """Gives its outcome in these areas at least.

        Small results are always kept, and so are the first few large ones.
        """
        kept = self._outcomes.setdefault(start, {})
        if subject in kept and not self._dropped.get((subject, start), set()).intersection(areas):
            return kept[subject]
        outcome = self.outcome(subject, start)
        if subject not in kept and len(kept) < KEPT_PEERS:
            kept[subject] = outcome
        else:
            small = {
                area: contents
                for area, contents in outcome.contents.items()
                if contents.nbytes <= SMALL_BYTES
            }
            kept[subject] = Effect(small, outcome.written)
            self._dropped[subject, start] = outcome.contents.keys() - small.keys()
        return outcome

    def spread(
        self, subject: Subject, start: MemoryState, area: Area, steady: Tensor, draws: int
    ) -> Tensor:
        """Measures how far each element moves from `steady` over at least `draws` jitters.

        The result is scaled up to a jitter of 100%.
        """
        key = subject, start, area
        spread, done = self._spreads.get(key) or (torch.zeros_like(wide(steady)), 0)
        for seed in range(done, draws):
            moved = self.outcome(subject, start, seed).contents.get(area, start.areas[area])
            spread = torch.maximum(spread, finite(wide(moved) - wide(steady)).abs_().div_(JITTER))
        self._spreads[key] = spread, max(done, draws)
        return spread

    def _by_reference(self, start: MemoryState) -> Effect:
        reference = self.judging.reference
        assert reference
        inputs = {
            name: start.scalars.get(name, value)
            for name, value in self.judging.reference_inputs.items()
        }
        returned = {}

        def compute() -> None:
            returned["result"] = reference(**inputs)

        outcome = self.memory.outcome_of(compute, start, after_hooks=self._has_hooks)
        ours = {tensor.untyped_storage().data_ptr() for tensor in self.memory.call_tensors}
        returns_new_tensors = any(
            tensor.untyped_storage().data_ptr() not in ours for _, tensor in tensors_in(returned)
        )
        if returns_new_tensors and not outcome.written:
            raise InputError(
                "the reference must write its results into the kernel's outputs, not return them"
            )
        return outcome

    @contextmanager
    def _between_hooks(self, config: SentConfig) -> Iterator[None]:
        self.call.prepare(config)
        with around_a_trial(self.judging.hooks, self.call.named(config)):
            yield


@contextmanager
def around_a_trial(hooks: TrialHooks, named: dict[str, Any]) -> Iterator[None]:
    """As in Triton, an author's own hook takes the place of resetting or restoring."""
    saved: dict[str, Tensor] = {}
    if hooks.pre_hook:
        hooks.pre_hook(named)
    else:
        reset(hooks, named)
        saved = {
            name: named[name].clone() for name in hooks.restore_value if named.get(name) is not None
        }

    def restore(named: dict[str, Any], exception: Exception | None) -> None:
        for name, contents in saved.items():
            named[name].copy_(contents)

    post_hook: Callable[..., Any] = hooks.post_hook or restore
    try:
        yield
    except Exception as error:
        post_hook(named, exception=error)
        raise
    post_hook(named, exception=None)


def reset(hooks: TrialHooks, named: dict[str, Any]) -> None:
    for name in hooks.reset_to_zero:
        if named.get(name) is not None:
            named[name].zero_()
