"""A launch as a problem for the tuner."""

import io
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import torch

from nosa_tune.db.evidence import Standard
from nosa_tune.db.values import Choices, Json
from nosa_tune.errors import SearchError
from nosa_tune.search.autotune.analysis.hazards import Hazards, hazards_of
from nosa_tune.search.autotune.candidates import Candidate, Candidates
from nosa_tune.search.autotune.decision import Uncopyable
from nosa_tune.search.autotune.kernel import Keywords
from nosa_tune.search.autotune.launch import Launch, reference_inputs
from nosa_tune.search.autotune.replay.call import Call, SentConfig
from nosa_tune.search.autotune.replay.checking import Strictness
from nosa_tune.search.autotune.replay.launching import Judging
from nosa_tune.search.autotune.replay.pickling import KernelPickler
from nosa_tune.search.autotune.replay.snapshot import MARGIN, Snapshot, snapshot_of
from nosa_tune.search.autotune.replay.testbed import KernelTestbed
from nosa_tune.search.core.checking import tensors_in
from nosa_tune.search.core.compiler.compiling import triton_ir_of
from nosa_tune.search.core.problem import Problem
from nosa_tune.search.core.timing import LEAST_GAIN
from nosa_tune.utils.gpu import Gpu
from nosa_tune.utils.space import Space

CLEAR_GAIN = 0.03  # for which a launch that its author wrote gives way
VARIATION_SECONDS = 20  # to compile. One that takes longer is spilling.
ORDINARY_INTEGER = 3  # Triton compiles nothing special for it


@dataclass(frozen=True, kw_only=True)
class KernelProblem(Problem):
    # These three stay in the caller's process.
    launch: Launch = field(compare=False)
    candidates: Candidates = field(compare=False)
    # Candidates besides those, as another key's winner may be.
    admitted: tuple[Candidate, ...] = field(compare=False)

    kernel_name: str
    snapshot: Snapshot
    strictness: Strictness
    has_reference: bool
    needs_its_default: bool
    least_gain: float

    race_seconds = 0.1
    knows_its_traffic = True
    may_wait_for_others = True
    rehearses_exactly = False  # a hook may need the tensors' contents

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(("launch", "candidates", "admitted"))

    @property
    def name(self) -> str:
        return self.kernel_name

    @property
    def key(self) -> Json:
        return self.launch.key

    @property
    def fingerprint(self) -> str:
        return self.launch.fingerprint

    @property
    def choices(self) -> Choices:
        return self.launch.choices

    @property
    def measured_as(self) -> str:
        return self.launch.measured_as

    def compile_seconds(self, config: SentConfig) -> float:
        return super().compile_seconds(config) if config.is_listed else VARIATION_SECONDS

    def space(self, gpu: Gpu) -> Space:
        return self.candidates.space

    def admits(self, config: SentConfig, space: Space) -> bool:
        return True  # `parse` gives no other

    def values(self, config: SentConfig) -> Json:
        return dict(config.items)

    def parse(self, values: Json) -> SentConfig | None:
        candidate = self.candidate_at(values)
        return self.sent(candidate) if candidate else None

    def candidate_at(self, values: Json) -> Candidate | None:
        admitted = next(
            (candidate for candidate in self.admitted if candidate.values == values), None
        )
        if admitted:
            return admitted
        return self.candidates.at(values)

    def sent(self, candidate: Candidate) -> SentConfig:
        """Packs a candidate for a worker.

        A variation's changes include its grid and its heuristics, unless a hook has to run before
        those.
        """
        index = self.candidates.listed.index(candidate.listed_as or candidate)
        if candidate.listed_as is None:
            return SentConfig(candidate.items, index)
        changes = self.launch.keywords_of(candidate)
        if not self.launch.is_plain:
            changes |= candidate.changes
        if not candidate.config.pre_hook:
            with suppress(Exception):  # the measuring worker will say why
                call = _call_of(self.launch, [candidate])
                resolved = call.resolved(SentConfig(candidate.items, 0))
                changes |= {name: resolved[name] for name in ("grid", *dict(call.rules))}
        pickled = io.BytesIO()
        KernelPickler(pickled).dump(changes)
        return SentConfig(candidate.items, index, pickled.getvalue())

    def starting_points(self) -> list[SentConfig]:
        return list(map(self.sent, self.candidates.listed))

    def required(self) -> list[SentConfig]:
        return self.starting_points()

    def voters(self, configs: Sequence[SentConfig]) -> Sequence[SentConfig]:
        """Returns the configs that vote, which are the listed ones.

        A search is drawn to configs that are fast because they are wrong.
        """
        listed = [config for config in configs if config.is_listed]
        return configs if self.has_reference or not (listed or self.needs_its_default) else listed

    def family(self, config: SentConfig) -> Hashable:
        return config.family

    def must_repeat(self, config: SentConfig) -> bool:
        return not (config.is_listed and self.launch.is_plain)

    def rehearsal(self, config: SentConfig) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        call, tensors = _on_meta(self.snapshot)

        def launch(*tensors: torch.Tensor) -> None:
            call.prepare(config)
            call.launch(call.keywords(config))

        return launch, tensors

    def testbed(self) -> KernelTestbed:
        return KernelTestbed(self.snapshot, self.device, self.strictness)


def read_hazards(snapshot: Snapshot, config: SentConfig, switches: set[str], arch: int) -> Hazards:
    """Runs in a compiling worker. Triton compiles a 1 in, so such a switch is changed."""
    call, _ = _on_meta(snapshot)
    call.prepare(config)
    named = call.named(config)
    ones = [name for name in switches if type(named.get(name)) is int and named[name] == 1]
    hooks = call.jit.pre_run_hooks
    call.jit.pre_run_hooks = []
    try:
        text = triton_ir_of(
            partial(call.launch, call.keywords(config) | dict.fromkeys(ones, ORDINARY_INTEGER)),
            arch,
        )
    finally:
        call.jit.pre_run_hooks = hooks
    arguments = {name: named[name] for name in call.jit.arg_names if name in named}
    return hazards_of(text, list(tensors_in(arguments)))


@lru_cache(1)
def _on_meta(snapshot: Snapshot) -> tuple[Call, tuple[torch.Tensor, ...]]:
    tensors = snapshot.tensors(snapshot.buffers(torch.device("meta")))
    return snapshot.part(0, tensors), tuple(tensors)


@contextmanager
def problem_of(launch: Launch, admitted: Sequence[Candidate] = ()) -> Iterator[KernelProblem]:
    with _snapshot_of(launch) as snapshot:
        yield KernelProblem(
            device=launch.device,
            launch=launch,
            candidates=launch.candidates.only_where(partial(_is_worth_trying, launch)),
            admitted=tuple(admitted),
            kernel_name=launch.name,
            snapshot=snapshot,
            strictness=Strictness(launch.options.tolerance),
            has_reference=launch.standard == Standard.REFERENCE,
            needs_its_default=not (launch.options.space or launch.options.reference),
            least_gain=CLEAR_GAIN if launch.is_plain else LEAST_GAIN,
        )


def _is_worth_trying(launch: Launch, candidate: Candidate) -> bool:
    """A tile that was found, and not declared, moves only on the analysis's word."""
    if not candidate.moves_constants:
        return True
    is_vouched_for = launch.declares_space or not launch.checked_moves(candidate)
    return is_vouched_for and launch.permits(candidate) and bool(launch.keywords_of(candidate))


@contextmanager
def _snapshot_of(launch: Launch) -> Iterator[Snapshot]:
    """Copies the call, with its heuristics and grid worked out.

    Compilers then need not import the package that those come from.
    """
    live = _call_of(launch, launch.candidates.listed)
    resolved = [_resolved(live, index) for index in range(len(live.listed))]
    fixed = live._replace(listed=resolved, rules=())
    judging = _judging(launch, resolved[0] or live.listed[0] or {})
    has_pre_hooks = any(live.pre_hooks)
    with ExitStack() as stack:
        try:
            try:
                # The measuring worker loads both from one pickle, so that hooks which share a
                # global still do.
                most_added = float("inf") if has_pre_hooks else MARGIN
                snapshot = stack.enter_context(
                    snapshot_of(fixed, (live, judging), most_added=most_added)
                )
            except SearchError:  # a grid often holds a whole module, only to read a size from it
                if None in resolved or has_pre_hooks:
                    raise
                snapshot = stack.enter_context(snapshot_of(fixed, (fixed, judging)))
        except SearchError as error:
            raise Uncopyable(str(error)) from error
        yield snapshot


def _call_of(launch: Launch, candidates: Sequence[Candidate]) -> Call:
    return Call(
        jit=launch.kernel.jit,
        args=launch.args,
        defaults=launch.kernel.defaults,
        listed=[
            launch.kwargs | launch.keywords_of(candidate) | {"warmup": False}
            for candidate in candidates
        ],
        pre_hooks=[candidate.config.pre_hook for candidate in candidates],
        rules=() if launch.is_plain else launch.kernel.rules,
    )


def _resolved(call: Call, index: int) -> Keywords | None:
    try:
        return call.resolved(SentConfig((), index))
    # The measuring worker will say why, if it still fails after the config's hook.
    except Exception:
        return None


def _judging(launch: Launch, default_keywords: Keywords) -> Judging:
    kernel = launch.kernel
    reference = launch.options.reference
    values = kernel.defaults | kernel.named(launch.args, default_keywords)
    taken = reference_inputs(reference, kernel.jit.arg_names) if reference else []

    # A heuristic may have chosen its code by a zero, and the reference would not follow.
    may_vary = (
        []
        if reference and kernel.rules
        else launch.arguments.keys() - launch.key.keys() - {*kernel.constants}
    )
    tensors = dict(tensors_in(launch.arguments))
    return Judging(
        standard=launch.standard,
        default=SentConfig(launch.candidates.default.items, 0),
        hooks=launch.hooks,
        reference=reference,
        reference_inputs={name: values[name] for name in taken if name in values},
        indices={name for name in tensors if launch.holds_indices(name)},
        has_zero_indices=bool(launch.zero_indices),
        zero_scalars=sorted(
            name for name in may_vary if type(values[name]) is float and values[name] == 0
        ),
    )
