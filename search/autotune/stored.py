"""What the database and the exports hold for one launch."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from statistics import median
from typing import NamedTuple

import triton

from nosa_tune.db.records import Measurement, Status, Winner
from nosa_tune.db.store import database_path
from nosa_tune.db.values import Json
from nosa_tune.dispatch.winners import distance, staleness
from nosa_tune.search.autotune import session
from nosa_tune.search.autotune.candidates import Candidate
from nosa_tune.search.autotune.exports import read_exports
from nosa_tune.search.autotune.keys import DTYPES, SPACE
from nosa_tune.search.autotune.launch import Launch, bucketed, wants_equal_bits
from nosa_tune.search.autotune.spaces import LAUNCH_OPTIONS
from nosa_tune.utils.gpu import Gpu

HARMFUL = Status.WRONG, Status.DISAGREES, Status.CRASH, Status.TIMEOUT
MOST_SIZES = 64  # that a winner's evidence lists. Any more are known from their measurements alone.


class Held(NamedTuple):
    """A stored winner, as one launch sees it."""

    winner: Winner
    candidate: Candidate | None  # None if this launch may not run its config
    stale: str | None

    @property
    def is_usable(self) -> bool:
        return self.candidate is not None and self.stale is None


class Stored:
    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.gpu = Gpu.of(launch.device)
        self.database = session.current().database(database_path(launch.options.db))
        self.exports = read_exports(launch.options.winners)
        self._exported = [
            winner for winner in self.exports.winners if winner.template == launch.name
        ]

    def own(self) -> Held | None:
        """Finds this key's winner: a usable one first, then by its gain, and then the latest."""
        launch = self.launch
        in_database = self.database.winners(
            gpu=self.gpu.name, template=launch.name, workload=launch.key
        )
        if not launch.may_tune:
            in_database += self._near_in_database()
        # A library's check is of its own files alone.
        if launch.options.check and launch.options.winners:
            in_database = []
        held = [
            self._held(winner)
            for winner in (*in_database, *self._exported)
            if self._is_for_this_key(winner)
        ]

        def merit(held: Held) -> tuple[bool, float, str]:
            gain = held.winner.default_us / held.winner.time_us if launch.is_plain else 1
            return held.is_usable, gain, held.winner.created

        return max(held, key=merit, default=None)

    def nearest(self) -> Iterator[Held]:
        """Yields other keys' winners that this launch could run, from the closest.

        Another GPU counts as one doubling.
        """
        launch = self.launch
        ranked = []
        for winner in (*self._near_in_database(), *self._exported):
            if winner.arch == self.gpu.arch and self._differs_only_in_scale(winner.workload):
                is_foreign = winner.gpu != self.gpu.name
                gap = distance(
                    launch.key, winner.workload, launch.scalable.__contains__, must_match=()
                )
                ranked.append(
                    (gap + is_foreign, is_foreign, staleness(winner, launch) is not None, winner)
                )
        for *_, winner in sorted(ranked, key=lambda entry: entry[:3]):
            held = self._held(winner)
            # An author vouches for a listed config. Any other rests on its check alone, which must
            # still stand.
            if held.candidate and (
                held.stale is None or (held.candidate.listed_as is None and not launch.is_plain)
            ):
                yield held

    def has_seen_these_sizes(self, winner: Winner) -> bool:
        checked_sizes = winner.evidence.sizes if winner.evidence else []
        return self._is_for_this_key(winner) and self.launch.sizes in checked_sizes

    def note_these_sizes(self, winner: Winner) -> None:
        """Adds them to the evidence of this key's winner, so that an export carries the check."""
        for latest in self.database.winners(
            gpu=winner.gpu, template=winner.template, workload=winner.workload
        ):
            evidence = latest.evidence
            is_same = latest.config == winner.config and latest.fingerprint == winner.fingerprint
            if (
                is_same
                and evidence
                and self._is_for_this_key(latest)
                and len(evidence.sizes) < MOST_SIZES
            ):
                sizes = [*evidence.sizes, self.launch.sizes]
                self.database.save(replace(latest, evidence=replace(evidence, sizes=sizes)))

    def keep_exported(self) -> None:
        """Copies the exports' winners that the database lacks, so that a new export has them."""
        exported = {winner.identity: winner for winner in self.exports.winners}
        kernels = {winner.template for winner in exported.values()} - session.current().kept(
            self.database
        )
        held = {
            winner.identity: winner
            for kernel in kernels
            for winner in self.database.winners(template=kernel)
        }
        missing = [
            winner
            for identity, winner in exported.items()
            if winner.template in kernels
            and (identity not in held or held[identity].created < winner.created)
        ]
        if missing:
            self.database.save(*missing)
        session.current().kept(self.database).update(kernels)

    def measurements(self, workload: Json, measured_as: str) -> dict[Candidate, Measurement]:
        launch = self.launch
        rows = self.database.measurements(
            gpu=self.gpu.name,
            template=launch.name,
            workload=workload,
            triton=triton.__version__,
            fingerprint=measured_as,
        )
        candidates = (
            self._candidate(row.config, may_adopt=launch.kernel.jit.arg_names) for row in rows
        )
        return {
            candidate: row for candidate, row in zip(candidates, rows, strict=True) if candidate
        }

    def times_in_search_of(self, winner: Winner) -> dict[Candidate, float]:
        """Reads each config's microseconds, which are infinite if it cannot win.

        An imported winner comes without them.
        """
        rows = self.measurements(
            winner.workload, winner.evidence.measured_as if winner.evidence else ""
        )
        return {
            candidate: median(row.times_us) if row.status == Status.OK else float("inf")
            for candidate, row in rows.items()
        }

    @cached_property
    def harmful(self) -> list[Json]:
        """The configs that have crashed, hung or been wrong under any key."""
        return self._configs_with(*HARMFUL)

    def has_only_hung(self) -> bool:
        """Whether it has run out of this much time under some key, and has worked under none."""
        launch = self.launch
        hangs = self.database.measurements(
            gpu=self.gpu.name, template=launch.name, status=Status.TIMEOUT
        )
        same_code = (row for row in hangs if row.fingerprint.startswith(launch.kernel.code))
        has_hung = any(row.time_limit >= launch.options.timeout for row in same_code)
        return has_hung and not self._configs_with(Status.OK)

    def _configs_with(self, *statuses: str) -> list[Json]:
        return self.database.configs_with(
            statuses, self.gpu.name, self.launch.name, self.launch.kernel.code
        )

    def _near_in_database(self) -> list[Winner]:
        return self.database.winners_near(
            self.launch.key, template=self.launch.name, arch=self.gpu.arch
        )

    def _is_for_this_key(self, winner: Winner) -> bool:
        """A program in production need not repeat the options that shaped the key."""
        if winner.gpu != self.gpu.name:
            return False
        if not self._stands_alone(winner):
            return winner.workload == self.launch.key
        rounded = bucketed(self.launch.key, winner.evidence.buckets if winner.evidence else ())
        return _without_space(winner.workload) == _without_space(rounded)

    def _stands_alone(self, winner: Winner) -> bool:
        """Whether it counts without the options and the spaces file that it was tuned with."""
        return not self.launch.may_tune or any(winner is exported for exported in self._exported)

    def _differs_only_in_scale(self, workload: Json) -> bool:
        key = self.launch.key
        fixed = (key.keys() | workload.keys()) - self.launch.scalable - {SPACE}
        return all(key.get(name) == workload.get(name) for name in (DTYPES, *fixed))

    def _held(self, winner: Winner) -> Held:
        launch = self.launch
        stale = staleness(winner, launch)
        # An earlier release's winner has no sizes, and was not checked for races.
        has_hazard_check = bool(winner.evidence and winner.evidence.sizes)
        may_adopt: tuple[str, ...] = ()
        if (
            winner.fingerprint == launch.fingerprint
            and has_hazard_check
            and not launch.declares_space
        ):
            constants = launch.kernel.jit.arg_names if self._stands_alone(winner) else ()
            may_adopt = (*LAUNCH_OPTIONS, *constants)
        candidate = self._candidate(winner.config, may_adopt)

        if candidate and candidate.listed_as and not (launch.is_plain or launch.options.space):
            is_trusted = has_hazard_check and not wants_equal_bits()
            candidate = candidate if is_trusted else None
        if candidate and not launch.permits(candidate):
            candidate = None
        return Held(winner, None if candidate in launch.refused else candidate, stale)

    def _candidate(self, values: Json, may_adopt: tuple[str, ...] | list[str]) -> Candidate | None:
        launch = self.launch
        candidate = launch.candidates.at(values)
        if candidate and candidate.values == values:
            return candidate
        if not may_adopt:
            return None
        written = launch.kernel.defaults | launch.arguments if launch.is_plain else {}
        return launch.candidates.adopt(values, [*LAUNCH_OPTIONS, *may_adopt], written)


def _without_space(key: Json) -> Json:
    return {name: value for name, value in key.items() if name != SPACE}
