"""Checking a config against the reference or other configs, on real and on redrawn data."""

import math
import time
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import NamedTuple

from nosa_tune.db.evidence import Observation, Place, Result, Standard
from nosa_tune.db.records import Status
from nosa_tune.search.autotune.replay.call import SentConfig
from nosa_tune.search.autotune.replay.comparing import (
    LENIENT,
    STRICT,
    Comparison,
    finite,
    rounding_of,
    tolerance_of,
    wide,
)
from nosa_tune.search.autotune.replay.launching import Replayer, Subject
from nosa_tune.search.autotune.replay.memory import Area, Effect, MemoryState
from nosa_tune.search.autotune.replay.redrawing import is_blank, redrawn
from nosa_tune.search.core.checking import tensors_in
from nosa_tune.search.core.workers.worker import Failure
from nosa_tune.utils.fingerprint import digest

REDUCED = 4  # a tensor can hold sums only if another is so many times its size
SPREAD_DRAWS = 2, 8  # jitters for a first look at an element's spread, and for a sure one
GROSS = 100  # tolerances after the first look, from which a second would not help
FEWEST_REPEATS = 20
MOST_REPEATS = 200
REPEAT_SECONDS = 0.3  # after which a config that its author did not list has been repeated enough
LONGEST_REPEATS_SECONDS = 5
# The draws of other data on which bits must be equal. A few sums can be equal by chance.
BIT_DRAWS = 16


class Strictness(NamedTuple):
    tolerance: float | None = None  # the user's
    keeps_all_bits: bool = False
    keeps_wide_bits: bool = False  # those of float32 and float64 outputs, unless a constant moves


class Checker:
    def __init__(self, replayer: Replayer, strictness: Strictness) -> None:
        self._replayer = replayer
        self._strictness = strictness
        self._memory = replayer.memory
        self._judging = replayer.judging
        self._largest = max(
            (tensor.numel() for tensor in self._memory.real.tensors.values()), default=0
        )
        self._redrawn: MemoryState | None = None

        taken = {id(tensor) for _, tensor in tensors_in(self._judging.reference_inputs)}
        names = [name for name, tensor in replayer.arguments.items() if id(tensor) in taken]
        self._taken_by_reference = {*map(Area, names), *map(self._memory.outside_of, names)}
        if self._judging.reference:
            # The reference runs first, so that a fault of its own is no config's.
            replayer.remembered(None, self._memory.real, ())

    def check(self, config: SentConfig, peers: Mapping[SentConfig, Observation]) -> Observation:
        results: list[Result] = []
        doubts: list[str] = []
        written: set[str] = set()
        shown: set[str] = set()
        for start, outcome in self._outcomes(config):
            if self._judging.reference:
                doubts += self._against_reference(
                    config, start, outcome, own_data_showed=bool(shown)
                )
                results += [
                    Result(_place(area, start), "written")
                    for area in outcome.written
                    if area.is_outside
                ]
                outcome = self._replayer.remembered(None, start, start.areas)
            else:
                results += self._against_peers(config, start, outcome, peers)
            written |= {area.tensor for area in outcome.written}
            shown |= {
                area.tensor for area in outcome.written if self._shows_data(start, outcome, area)
            }
        return Observation(
            results=tuple(sorted(results, key=lambda result: result.place)),
            shown=tuple(sorted(shown)),
            blank=tuple(sorted(written - shown)),
            doubt=doubts[0] if doubts else "",
        )

    def repeat(self, config: SentConfig, observed: Observation) -> None:
        """Raises unless launch after launch gives one result."""
        start = self._redrawn_for(config)
        areas = self._taken_by_reference if self._judging.reference else set(start.areas)
        varying = {
            Area(result.place.tensor, result.place.is_outside)
            for result in observed.results
            if result.tag is None
        }
        began = time.monotonic()
        for count in range(MOST_REPEATS):
            seconds = time.monotonic() - began
            is_enough = count >= FEWEST_REPEATS and (config.is_listed or seconds > REPEAT_SECONDS)
            if is_enough or seconds > LONGEST_REPEATS_SECONDS:
                break
            peer = config if config.is_listed else self._standard_for(config)
            outcome = self._replayer.outcome(config, start)
            differences = self._differences(config, outcome, peer, start, areas - varying)
            if differences:
                raise Failure(
                    Status.WRONG,
                    f"its {min(differences).tensor} changes from launch to launch",
                    harmless=True,
                )
        self._insist_on_bits(config, start)

    def _outcomes(self, config: SentConfig) -> Iterator[tuple[MemoryState, Effect]]:
        """Yields the outcomes on the call's own data, and then on redrawn data.

        In that order, a config that fails on the first has no part in drawing the second.
        """
        yield self._memory.real, self._replayer.outcome(config, self._memory.real)
        start = self._redrawn_for(config)
        yield start, self._replayer.outcome(config, start)

    def _redrawn_for(self, config: SentConfig) -> MemoryState:
        if self._redrawn is None:
            self._redrawn = redrawn(
                self._memory,
                partial(self._probe, config),
                indices=self._judging.indices,
                zero_scalars=self._judging.zero_scalars,
                keeps_zero_outputs=self._judging.standard != Standard.AS_WRITTEN,
            )
            if self._judging.reference and not self._reference_runs_on(self._redrawn):
                self._redrawn = self._memory.real
        return self._redrawn

    def _probe(self, config: SentConfig, start: MemoryState) -> Effect:
        if self._judging.reference:
            return (
                self._replayer.outcome(None, start)
                if self._reference_runs_on(start)
                else Effect({}, set())
            )
        return self._replayer.outcome(self._standard_for(config), start)

    def _reference_runs_on(self, start: MemoryState) -> bool:
        try:
            self._replayer.outcome(None, start)
        # It may insist on something of its inputs, such as a matrix that can be inverted.
        except Exception:
            return False
        return True

    def _standard_for(self, config: SentConfig) -> SentConfig:
        return self._judging.default if self._judging.standard == Standard.AS_WRITTEN else config

    def _shows_data(self, start: MemoryState, outcome: Effect, area: Area) -> bool:
        contents = outcome.contents.get(area)
        if contents is None:
            return False
        if not is_blank(contents, start.areas[area]):
            return True
        # Zeros that come out whatever goes in are the kernel's real work, unless a length of zero
        # explains them.
        return (
            start.is_redrawn
            and not self._judging.has_zero_indices
            and not wide(contents).isnan().any()
        )

    def _against_reference(
        self, config: SentConfig, start: MemoryState, outcome: Effect, *, own_data_showed: bool
    ) -> list[str]:
        """Raises if the config is wrong, and returns any doubts.

        Doubts count only if some other config is free of them. A reference's formula may differ
        where the results are tiny, and redrawn data may lack what the kernel assumes, such as zeros
        above a diagonal.
        """
        doubts = []
        differences = self._differences(config, outcome, None, start, self._taken_by_reference)
        for area, comparison in differences.items():
            tolerance = self._tolerance(config, area, quantile=LENIENT)
            error = self._error(
                comparison, peer=None, start=start, area=area, tolerance=tolerance, quantile=LENIENT
            )
            data = " on redrawn data" if start.is_redrawn else ""
            if error <= tolerance:
                doubts.append(f"some elements of its {area.tensor} are off{data}")
                continue
            fault = f"relative error {error:.3g} in its {area.tensor}{data}, above {tolerance:g}"
            if not own_data_showed:
                raise Failure(Status.WRONG, fault, harmless=True)
            doubts.append(fault)
        return doubts

    def _against_peers(
        self,
        config: SentConfig,
        start: MemoryState,
        outcome: Effect,
        peers: Mapping[SentConfig, Observation],
    ) -> list[Result]:
        """A result that a peer shares gets that peer's tag."""
        places = (result.place for observed in peers.values() for result in observed.results)
        unmatched = outcome.written | {
            Area(place.tensor, place.is_outside)
            for place in places
            if place.is_redrawn == start.is_redrawn
        }
        results = []
        rearranged: dict[Area, Result] = {}
        for peer, observed in peers.items():
            if not unmatched:
                break
            differences = self._differences(config, outcome, peer, start, unmatched)
            for area in sorted(unmatched):
                theirs = observed.result_at(_place(area, start))
                if theirs and theirs.tag is None:
                    continue
                if area.is_outside and bool(theirs) != (area in outcome.written):
                    continue
                if area not in differences:
                    unmatched.remove(area)
                    results += [theirs] if theirs else []
                elif (
                    theirs and area in outcome.written and self._are_partial_sums(differences[area])
                ):
                    rearranged[area] = Result(theirs.place, theirs.tag, is_rearranged=True)

        new = unmatched & outcome.written
        varying = self._differences(config, outcome, config, start, new) if new else {}
        for area in new:
            own = Result(
                _place(area, start), None if area in varying else digest([str(config.items)])
            )
            results.append(own if area in varying else rearranged.get(area, own))
        return results

    def _are_partial_sums(self, comparison: Comparison) -> bool:
        return self._may_hold_sums(comparison) and comparison.has_the_same_total()

    def _may_hold_sums(self, comparison: Comparison) -> bool:
        return REDUCED * comparison.before.numel() <= self._largest

    def _differences(
        self,
        config: SentConfig,
        got: Effect,
        peer: Subject,
        start: MemoryState,
        areas: Collection[Area],
    ) -> dict[Area, Comparison]:
        """Finds where the config's outcome is not the peer's, among the areas that either wrote."""
        want = self._replayer.remembered(peer, start, areas)
        differences = {}
        for area in (got.written | want.written).intersection(areas):
            comparison = Comparison(
                start.areas[area], got.contents.get(area), want.contents.get(area)
            )
            tolerance = self._tolerance(config, area)
            if (
                not self._error(comparison, peer, start, area, tolerance, quantile=STRICT)
                <= tolerance
            ):
                differences[area] = comparison
        return differences

    def _error(
        self,
        comparison: Comparison,
        peer: Subject,
        start: MemoryState,
        area: Area,
        tolerance: float,
        quantile: float,
    ) -> float:
        """Measures the error, only until it is clear on which side of the tolerance that lies."""
        if comparison.is_exact or tolerance == math.inf:
            return 0.0
        if not comparison.before.is_floating_point() or tolerance == 0:
            return math.inf
        may_cancel = self._may_hold_sums(comparison)
        if comparison.overall_error > tolerance and not may_cancel:
            return comparison.overall_error
        if (
            start.is_redrawn
            and quantile == STRICT
            and self._strictness.tolerance is None
            and comparison.loses_updates()
        ):
            return math.inf

        error = comparison.elementwise_error()
        for draws in SPREAD_DRAWS:
            if error <= tolerance:
                break
            spread = self._replayer.spread(peer, start, area, comparison.want, draws)
            if not may_cancel:  # an exponential's spread can be far beyond any of its values
                spread = spread.clamp(max=finite(wide(comparison.want)).abs().max())
            error = comparison.elementwise_error(spread, quantile)
            if error > GROSS * tolerance:
                break
        return error

    def _tolerance(self, config: SentConfig, area: Area, quantile: float = STRICT) -> float:
        strictness = self._strictness
        tensors = self._memory.real.tensors
        output = tensors[area.tensor].dtype
        if strictness.keeps_all_bits:
            return 0.0
        if strictness.tolerance is not None:
            return strictness.tolerance
        if self._judging.standard == Standard.AS_WRITTEN:
            is_wide = output.itemsize >= 4 and config.family == self._judging.default.family
            return 0.0 if is_wide and strictness.keeps_wide_bits else rounding_of(output)
        # An 8-bit input is exact in any wider type. Only a reference's verdict allows for a kernel
        # that rounds to it.
        dtypes = [
            tensor.dtype
            for tensor in tensors.values()
            if tensor.itemsize > 1 or quantile == LENIENT
        ]
        return tolerance_of([output, *dtypes])

    def _insist_on_bits(self, config: SentConfig, start: MemoryState) -> None:
        if self._judging.standard != Standard.AS_WRITTEN:
            return
        exact = [area for area in map(Area, start.floats) if self._tolerance(config, area) == 0]
        for seed in range(BIT_DRAWS if exact else 0):
            got = self._replayer.outcome(config, start, seed)
            want = self._replayer.outcome(self._judging.default, start, seed)
            for area in exact:
                comparison = Comparison(
                    start.areas[area], got.contents.get(area), want.contents.get(area)
                )
                if not comparison.is_exact:
                    raise Failure(
                        Status.WRONG,
                        f"the bits of its {area.tensor} are not as written",
                        harmless=True,
                    )


def _place(area: Area, start: MemoryState) -> Place:
    return Place(area.tensor, area.is_outside, start.is_redrawn)
