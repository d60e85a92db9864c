"""The engine runs a checked call, wave by wave."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from nosa_tune.checkpoint.weights import Weights
from nosa_tune.dispatch.dispatcher import assemble
from nosa_tune.dispatch.plan import Choice, Kernels
from nosa_tune.dispatch.schedule import MethodName
from nosa_tune.kernel_templates.batch import upload
from nosa_tune.kernel_templates.budget import Budget
from nosa_tune.kernel_templates.workload import Gpu
from nosa_tune.runtime.forward import forward
from nosa_tune.runtime.infinigen import CALIBRATION_TOKENS, Calibration, InfiniGen, built_in_calibration
from nosa_tune.runtime.memory import computing_on
from nosa_tune.runtime.methods import Dense, Method, Sparda, Sparse
from nosa_tune.runtime.storage import Storage
from nosa_tune.runtime.wave import OffloadedWave, Wave, split_into_waves

LOGIT_ROWS = 512  # at a time, so that the result is the only large tensor


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Engine:
    """Weights with a method, run under whichever kernels it is given. The search and the benchmarks use it too."""

    weights: Weights
    method: MethodName
    offload: bool
    budget: Budget
    basis: Tensor | None = None  # InfiniGen's

    @property
    def device(self) -> torch.device:
        return self.weights.embedding.device

    @property
    def dtype(self) -> torch.dtype:
        return self.weights.embedding.dtype

    def new_storage(self, batch: int) -> Storage:
        return Storage(self.weights.architecture, self.dtype, self.device, self.offload, [0] * batch)

    def calibrated(self, ids: np.ndarray | None = None) -> "Engine":
        """With InfiniGen's basis, if the method needs one. The references compute it, so that no plan has a say."""
        if self.method != "infinigen":
            return self
        shape = self.weights.architecture
        ids = built_in_calibration(shape.vocab) if ids is None else ids[:CALIBRATION_TOKENS]
        workload = shape.workload(self.dtype, self.budget, 1, len(ids))
        plan = assemble(workload, Gpu.of(self.device), "sparse", False, lambda tunable: Choice(tunable.config()))
        with computing_on(self.device):
            storage = replace(self, offload=False).new_storage(1)
            storage.reserve([len(ids)], partial_keys=False)
            calibration = Calibration(Wave(storage, range(1), [len(ids)], Kernels(plan, launch=False)))
            forward(self.weights, calibration, ids, np.zeros(1, np.int64))
            return replace(self, basis=calibration.basis())

    def run(self, kernels: Kernels, storage: Storage, sequences: list[np.ndarray], kept: np.ndarray) -> Tensor:
        """Appends the sequences to the storage, and returns the logits at the `kept` positions, or 0 at -1."""
        counts = list(map(len, sequences))
        lengths = [held + count for held, count in zip(storage.lengths, counts, strict=True)]
        with computing_on(self.device):
            storage.reserve(lengths, partial_keys=self.method == "infinigen")
            logits = torch.zeros(*kept.shape, self.weights.architecture.vocab, device=self.device)
            for members in split_into_waves(counts):
                part = slice(members.start, members.stop)
                with (OffloadedWave if self.offload else Wave)(storage, members, counts, kernels) as wave:
                    self._run_wave(wave, sequences[part], kept[part], logits[part])
            if self.offload and self.device.type == "cuda":
                torch.cuda.current_stream().synchronize()  # the host now holds every layer's K and V
        storage.lengths = lengths
        return logits

    def _run_wave(self, wave: Wave, sequences: list[np.ndarray], kept: np.ndarray, logits: Tensor) -> None:
        first_rows = np.array([rows.start for rows, _ in wave.batch])
        targets = np.flatnonzero(kept >= 0)
        wanted, sources = np.unique((first_rows[:, None] + kept).flat[targets], return_inverse=True)
        states = forward(self.weights, self._method(wave), np.concatenate(sequences), wanted)
        for start in range(0, len(targets), LOGIT_ROWS):
            source, target = (upload(rows[start : start + LOGIT_ROWS], self.device) for rows in (sources, targets))
            logits.flatten(0, 1)[target] = F.linear(states[source], self.weights.lm_head).float()

    def _method(self, wave: Wave) -> Method:
        if self.method == "infinigen":
            assert self.basis is not None
            return InfiniGen(wave, self.basis)
        return {"dense": Dense, "sparse": Sparse, "sparda": Sparda}[self.method](wave)
