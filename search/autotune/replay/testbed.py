"""Checking and timing a kernel's configs on a snapshot of a real call."""

from collections.abc import Mapping, Sequence
from functools import partial
from statistics import median

import numpy as np
import torch
import triton

from nosa_tune.db.evidence import Observation, Standard
from nosa_tune.search.autotune.launch import Hook
from nosa_tune.search.autotune.replay.call import SentConfig
from nosa_tune.search.autotune.replay.checking import Checker, Strictness
from nosa_tune.search.autotune.replay.comparing import bits
from nosa_tune.search.autotune.replay.launching import Replayer
from nosa_tune.search.autotune.replay.memory import Area
from nosa_tune.search.autotune.replay.snapshot import Snapshot
from nosa_tune.search.core.problem import Testbed
from nosa_tune.search.core.timing import Run, quantiles_of, time_interleaved

QUANTILES = (0.5, 0.2, 0.8)  # that Triton asks of `do_bench`
ROUNDS = 5


class KernelTestbed(Testbed):
    def __init__(self, snapshot: Snapshot, device: torch.device, strictness: Strictness) -> None:
        self.device = device
        if device.type == "cuda":
            triton.set_allocator(
                lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device=device)
            )
            # For a `do_bench` that wraps Triton's default timer, which takes six times as long as
            # ours.
            triton.runtime.driver.active.get_benchmarker = lambda: partial(
                quantiles_of, device=device
            )
        self._replayer = Replayer(snapshot, device)
        self._checker = Checker(self._replayer, strictness)
        self._memory = self._replayer.memory

        judging = self._replayer.judging
        self._do_bench = judging.hooks.do_bench
        needs_sure_times = device.type == "cuda" or judging.standard == Standard.AS_WRITTEN
        self.rounds = ROUNDS if needs_sure_times and not self._do_bench else 1

    def run(self, config: SentConfig) -> Run:
        return partial(self._replayer.run, config)

    def check(self, config: SentConfig, peers: Mapping[SentConfig, Observation]) -> Observation:
        return self._checker.check(config, peers)

    def repeat(self, config: SentConfig, observed: Observation) -> None:
        self._checker.repeat(config, observed)

    def time(self, runs: Sequence[Run], rounds: int) -> list[list[float]]:
        if self._do_bench is None:
            return time_interleaved(runs, rounds, self.device, self._restore)
        return [[self._time_with(self._do_bench, run) for _ in range(rounds)] for run in runs]

    def memory_time(self, config: SentConfig) -> float | None:
        """Times a copy with as much traffic.

        A tensor that a second launch changes again is both read and written.
        """
        if self.device.type != "cuda" or self._do_bench:
            return None
        working = self._memory.working
        after_one = self._replayer.outcome(config, self._memory.real).contents
        self._replayer.run(config)
        updated = {
            area
            for area in after_one
            if not torch.equal(bits(after_one[area]), bits(working.areas[area]))
        }
        traffic = {
            tensor.data_ptr(): tensor.nbytes * (2 if Area(name) in updated else 1)
            for name, tensor in working.tensors.items()
        }
        aligned_half = sum(traffic.values()) // 32 * 16
        source, target = torch.empty(2, aligned_half, dtype=torch.uint8, device=self.device)
        return median(self.time([partial(target.copy_, source)], ROUNDS)[0])

    def _restore(self) -> None:
        self._memory.restore(self._memory.real)

    def _time_with(self, do_bench: Hook, run: Run) -> float:
        self._restore()
        milliseconds = np.ravel(do_bench(run, quantiles=QUANTILES))[0]
        return float(np.clip(np.nan_to_num(1e3 * milliseconds, nan=np.inf), 1e-6, 1e12))
