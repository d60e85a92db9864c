"""Checking and timing a kernel's configs on a snapshot of a real call."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from nosa_tune.db.records import Json
from nosa_tune.errors import InputError
from nosa_tune.search.autotune.arguments import is_blank
from nosa_tune.search.autotune.naming import BLANK
from nosa_tune.search.autotune.replay.comparing import Comparison, bits, usual_tolerance
from nosa_tune.search.autotune.replay.launches import Hook, Launches
from nosa_tune.search.autotune.replay.memory import Memory, Outcome
from nosa_tune.search.autotune.replay.snapshot import Snapshot
from nosa_tune.search.core.checking import tensors_in
from nosa_tune.search.core.problem import Testbed
from nosa_tune.search.core.timing import Run, quantiles_of, time_interleaved
from nosa_tune.search.core.verdict import AROUND, REARRANGED, VARIES
from nosa_tune.utils.fingerprint import digest

QUANTILES = (0.5, 0.2, 0.8)  # that Triton asks of `do_bench`
KEPT_PEERS = 2  # whose results stay in memory; any others are launched again
REDUCED = 4  # a tensor can hold partial sums only if another is so many times its size
# A result that cancels to nearly zero has a large relative error, however right it is. So a difference is put down
# to rounding if it is within NOISE times what jittering the inputs by JITTER tolerances makes.
JITTER, NOISE, DRAWS = 1 / 64, 4, 3


class Judging(NamedTuple):
    """What only the measuring worker needs, and so has to import."""

    reset_to_zero: list[str]
    restore_value: list[str]
    pre_hook: Hook | None
    post_hook: Hook | None
    do_bench: Hook | None
    reference: Hook | None
    reference_inputs: dict[str, Any]
    defaults: dict[str, Any]
    is_plain: bool


class KernelTestbed(Testbed):
    """None stands for the reference wherever a config can."""

    def __init__(self, snapshot: Snapshot, device: torch.device, tolerance: float | None) -> None:
        self.device, self.memory = device, Memory(snapshot, device)
        parts: tuple[Launches, Judging] = snapshot.part(1, self.memory.tensors)
        self.launches, self.judging = parts
        self._first = next(iter(self.launches.kwargs))
        arguments = dict(tensors_in(self.launches.named(self._first)))
        self.memory.name(arguments)
        self.tolerance = usual_tolerance(arguments.values()) if tolerance is None else tolerance
        self.rounds = 5 if (device.type == "cuda" or self.judging.is_plain) and not self.judging.do_bench else 1
        if self.judging.is_plain:  # the launch as written is the reference, on any data
            self.memory.fill_blanks()
        self._largest = max(map(Tensor.numel, arguments.values()), default=0)
        self._blank = {name for name, tensor in arguments.items() if is_blank(tensor)}
        taken = {id(tensor) for _, tensor in tensors_in(self.judging.reference_inputs)}
        self._judged = {name for name, tensor in arguments.items() if id(tensor) in taken}
        self._judged |= {self.memory.around[name] for name in self._judged}
        kernel = self.launches.kernel
        self._hooks = triton.runtime.Autotuner(kernel, kernel.arg_names, [], [], *self.judging[:4])
        self._outcomes: dict[str | None, Outcome] = {}
        self._noise = cache(self._measure_noise)
        if device.type == "cuda":
            triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device=device))
            # For a `do_bench` that wraps Triton's default timer, which takes six times as long as ours.
            triton.runtime.driver.active.get_benchmarker = lambda: partial(quantiles_of, device=device)
        if self.judging.reference:
            self._outcomes[None] = self._outcome(None)

    def run(self, config: str) -> Run:
        def launch() -> None:
            with self._between_hooks(config):
                self.launches.launch(self.launches.resolved(config, self.judging.defaults))

        return launch

    def time(self, runs: Sequence[Run], rounds: int) -> list[list[float]]:
        if self.judging.do_bench is None:
            return time_interleaved(runs, rounds, self.device, self.memory.restore)
        return [[self._do_bench(run) for _ in range(rounds)] for run in runs]

    def memory_time(self, config: str) -> float | None:
        """Of a copy with as much traffic. A tensor that a second launch changes again is both read and written."""
        if self.device.type != "cuda" or self.judging.do_bench:
            return None
        once, now = self._launched(config).contents, self.memory.now
        self.run(config)()
        twice = {name for name in once if not torch.equal(bits(once[name]), bits(now[name]))}
        sizes = {now[name].data_ptr(): now[name].nbytes * (1 + (name in twice)) for name in self.memory.around}
        source, target = torch.empty(2, sum(sizes.values()) // 32 * 16, dtype=torch.uint8, device=self.device)
        return median(self.time([partial(target.copy_, source)], 5)[0])

    def check(self, config: str, peers: Mapping[str, Json]) -> Json:
        outcome = self._outcome(config)
        blank = self._blank_in(outcome)
        if self.judging.reference:
            differences = self._differences(outcome, None, self._judged)
            self.insist_on(max((one.error for one in differences.values()), default=0.0))
            return {name: "written" for name in outcome.written if name.startswith(AROUND)} | blank

        results, rearranged = dict[str, str](), dict[str, str]()
        unmatched = outcome.written | {name for evidence in peers.values() for name in evidence} - {BLANK}
        for peer, evidence in peers.items():
            if not unmatched:
                break
            differences = self._differences(outcome, peer, unmatched)
            for name in unmatched.copy():
                theirs = evidence.get(name, "")
                if theirs == VARIES or (name.startswith(AROUND) and bool(theirs) != (name in outcome.written)):
                    continue
                if name not in differences:
                    results[name] = theirs
                    unmatched.remove(name)
                elif theirs and name in outcome.written and self._are_partial_sums(differences[name]):
                    rearranged[name] = theirs.removesuffix(REARRANGED) + REARRANGED
        if new := unmatched & outcome.written:
            varying = self._differences(outcome, config, new)
            results |= {name: VARIES if name in varying else rearranged.get(name, digest([config])) for name in new}
        return {name: result for name, result in results.items() if result} | blank

    def _are_partial_sums(self, comparison: Comparison) -> bool:
        return REDUCED * comparison.before.numel() <= self._largest and comparison.has_the_same_total()

    def _blank_in(self, outcome: Outcome) -> Json:
        """The tensors that had no data to show a fault with: blank ones that the launch did not fill, or else all."""
        floats = {name for name in self.memory.around if self.memory.before[name].is_floating_point()}
        blank = self._blank.copy()
        if not floats or floats - blank:
            for name in blank & outcome.written & outcome.contents.keys():
                contents = outcome.contents[name]
                if not is_blank(contents.where(bits(contents) != bits(self.memory.before[name]), 0)):
                    blank.remove(name)
        return {BLANK: ",".join(sorted(blank))} if blank else {}

    def _differences(self, got: Outcome, peer: str | None, names: set[str]) -> dict[str, Comparison]:
        """Where the outcome is not the peer's, among the tensors that either kernel wrote."""
        want, differences = self._remembered(peer), {}
        for name in names & (got.written | want.written):
            comparison = Comparison(self.memory.before[name], got.contents.get(name), want.contents.get(name))
            if not comparison.error <= self.tolerance and not self._is_rounding(comparison, peer, name):
                differences[name] = comparison
        return differences

    def _is_rounding(self, comparison: Comparison, peer: str | None, name: str) -> bool:
        if not comparison.before.is_floating_point() or REDUCED * comparison.before.numel() > self._largest:
            return False
        return name in self._noise(peer) and bool((comparison.gap <= NOISE * self._noise(peer)[name]).all())

    def _measure_noise(self, config: str | None) -> dict[str, Tensor]:
        """How far each small result moves when the inputs are jittered, unless it moves without that too."""
        steady, again = self._remembered(config).contents, self._launched(config).contents
        small = {name: one for name, one in steady.items() if REDUCED * one.numel() <= self._largest}
        unsteady = {name: Comparison(self.memory.before[name], again.get(name), one).gap for name, one in small.items()}
        gaps = {name: list[Tensor]() for name in small}
        for _ in range(DRAWS):
            with self.memory.jittered(JITTER * self.tolerance) as share:
                moved = self._launched(config).contents
            for name, one in small.items():
                gap = Comparison(self.memory.before[name], moved.get(name), one).gap
                gaps[name].append(gap * JITTER * self.tolerance / share if share else 0 * gap)
        noise = {name: torch.stack(some).amax(0) for name, some in gaps.items()}
        return {name: gap for name, gap in noise.items() if NOISE * unsteady[name][0] <= gap[0]}

    def _remembered(self, config: str | None) -> Outcome:
        if (outcome := self._outcomes.get(config)) is None:
            outcome = self._launched(config)
            if len(self._outcomes) < KEPT_PEERS:
                self._outcomes[config] = outcome
        return outcome

    def _outcome(self, config: str | None) -> Outcome:
        launched = partial(self._launched, config)
        outcome = launched()
        changes = (Comparison(self.memory.before[name], one, None).error for name, one in outcome.contents.items())
        if all(error <= self.tolerance for error in changes) and self.memory.spoil_answers(launched, self.tolerance):
            self._outcomes.clear()
            return launched()
        return outcome

    def _launched(self, config: str | None) -> Outcome:
        self.memory.restore()
        with self._between_hooks(config):  # the outcome is taken before `restore_value` hides it
            if config is None:
                return self._by_reference()
            keywords = self.launches.resolved(config, self.judging.defaults)
            return self.memory.outcome_of(partial(self.launches.launch, keywords))

    def _by_reference(self) -> Outcome:
        reference, returned = self.judging.reference, dict[str, Any]()
        assert reference
        outcome = self.memory.outcome_of(lambda: returned.update(result=reference(**self.judging.reference_inputs)))
        ours = {one.untyped_storage().data_ptr() for one in self.memory.tensors}
        if not outcome.written and any(one.untyped_storage().data_ptr() not in ours for _, one in tensors_in(returned)):
            raise InputError("the reference must write its results into the kernel's outputs, not return them")
        return outcome

    @contextmanager
    def _between_hooks(self, config: str | None) -> Iterator[None]:
        named = self.launches.named(config or self._first)
        self.launches.prepare(config or self._first)
        self._hooks.pre_hook(named)
        try:
            yield
        except Exception as error:
            self._hooks.post_hook(named, exception=error)
            raise
        self._hooks.post_hook(named, exception=None)

    def _do_bench(self, run: Run) -> float:
        do_bench: Callable[..., Any] | None = self.judging.do_bench
        assert do_bench
        self.memory.restore()
        milliseconds = np.ravel(do_bench(run, quantiles=QUANTILES))[0]
        return float(np.clip(np.nan_to_num(1e3 * milliseconds, nan=np.inf), 1e-6, 1e12))
