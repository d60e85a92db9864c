"""The engine: a model as the search, the benchmarks and `Model` run it, on calls that have been
checked.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from nosa_tune.checkpoint.architecture import Architecture
from nosa_tune.dispatch.kernels import Kernels
from nosa_tune.engine.memory import Need
from nosa_tune.engine.methods.method import Method, layout_of
from nosa_tune.engine.overflow import Watch
from nosa_tune.engine.wave import OffloadedWave, Wave, split_into_waves
from nosa_tune.kernel_templates.cache.batch import upload
from nosa_tune.kernel_templates.selection.budget import Budget
from nosa_tune.kernel_templates.workload import dtype_name
from nosa_tune.kv_cache.file import RULE_BEHAVIOUR, Owner
from nosa_tune.kv_cache.storage import Layout, Storage
from nosa_tune.models.forward import forward
from nosa_tune.models.weights import Weights
from nosa_tune.utils.gpu import computing_on

LOGIT_ROWS = 512  # at a time, so that the result is the only large tensor
# Some indices into the flattened kept positions, and their logits.
Take = Callable[[Tensor, Tensor], None]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Engine:
    """Weights with a method, run under whichever kernels it is given."""

    weights: Weights
    method: Method
    offload: bool
    budget: Budget

    @property
    def shape(self) -> Architecture:
        return self.weights.architecture

    @property
    def device(self) -> torch.device:
        return self.weights.embedding.device

    @property
    def dtype(self) -> torch.dtype:
        return self.weights.embedding.dtype

    @property
    def layout(self) -> Layout:
        return layout_of(self.shape, self.dtype, self.device, self.method, offload=self.offload)

    @cached_property
    def as_owner(self) -> Owner:
        """Of saved caches. Offload has no say."""
        shape = self.shape
        method = self.method
        rope = self.shape.rope
        settings = {
            "method": method.name,
            "budget": str(self.budget) if method.selects else None,
            "threshold": method.backend.threshold,
            "dense_len": shape.dense_len if method.selects and shape.coarse else None,
            "dtype": dtype_name(self.dtype),
            "quantization": shape.quantization or None,
            "attention_bits": shape.attention_bits,
            "rms_norm_eps": shape.eps,
            "layers without RoPE": sorted(shape.layers_without_rope) or None,
            "muP scaling": [shape.embedding_scale, round(shape.residual_scale, 9)],
            "calibration": method.calibration_digest,
            "rule's summaries": method.rule_digest,
            RULE_BEHAVIOUR: method.rule_behaviour(shape, self.dtype, self.device),
            "weights": self.weights.digest(forecasts=method.forecasts),
        }
        frequencies = torch.tensor(
            [rope.attention_factor, *rope.frequencies, *rope.short_frequencies]
        )
        looks_ahead = method.for_continuations is not None
        return Owner(settings, frequencies, shape.vocab, method.backend.has_windows, looks_ahead)

    def prepared(self, calibration: np.ndarray | None = None) -> "Engine":
        """Ready to run: with whatever its method works out from the weights."""
        with computing_on(self.device):
            return replace(
                self, method=self.method.prepared(self.weights, self.budget, calibration)
            )

    def shortened(self) -> "Engine":
        """For warming up: three layers launch and allocate everything that all of them do."""
        return replace(self, weights=self.weights.first_layers(3))

    def new_storage(self, lengths: Sequence[int]) -> Storage:
        """An empty one, with room for sequences of these lengths."""
        self.reserve(storage := Storage(self.layout, len(lengths)), lengths)
        return storage

    def reserve(self, storage: Storage, lengths: Sequence[int], more_bytes: int = 0) -> None:
        """Grows a storage, once that is seen to fit beside so many more bytes."""
        on_device, pinned = storage.bytes_to_reserve(lengths)
        Need(cache=on_device + more_bytes, pinned=pinned).check(self.device)
        with computing_on(self.device):
            storage.reserve(lengths)

    def run(
        self,
        kernels: Kernels,
        storage: Storage,
        sequences: Sequence[np.ndarray],
        kept: np.ndarray,
        watch: Watch | None = None,
    ) -> Tensor:
        """As `read`, but returns the logits [batch, kept, vocab], which are 0 where a position is
        -1.
        """
        with computing_on(self.device):
            logits = torch.zeros(*kept.shape, self.shape.vocab, device=self.device)
            take = logits.flatten(0, 1).__setitem__
        self.read(kernels, storage, sequences, kept, take, watch)
        return logits

    def read(
        self,
        kernels: Kernels,
        storage: Storage,
        sequences: Sequence[np.ndarray],
        kept: np.ndarray,
        take: Take,
        watch: Watch | None = None,
    ) -> None:
        """Appends the sequences to the storage, and gives `take` the `kept` positions' logits, a
        few at a time.
        """
        counts = list(map(len, sequences))
        lengths = [held + count for held, count in zip(storage.lengths, counts, strict=True)]
        with computing_on(self.device):
            storage.reserve(lengths)
            watch = watch or Watch(kernels, self.shape.layers, self.device)
            for members in split_into_waves(counts):
                with (OffloadedWave if self.offload else Wave)(
                    storage, members, counts, watch
                ) as wave:
                    self._read_wave(wave, sequences, kept, take)
            if self.offload and self.device.type == "cuda":
                # The host now holds every layer's K and V.
                torch.cuda.current_stream().synchronize()
        storage.lengths = lengths

    def _read_wave(
        self, wave: Wave, sequences: Sequence[np.ndarray], kept: np.ndarray, take: Take
    ) -> None:
        part = slice(wave.sequences.start, wave.sequences.stop)
        first_rows = np.array([r.start for r, _ in wave.batch])
        targets = np.flatnonzero(kept[part] >= 0)
        rows = (first_rows[:, None] + kept[part]).flat[targets]
        sources = (wanted := self.method.last_rows(wave.batch, np.unique(rows))).searchsorted(rows)
        ids = upload(np.concatenate(sequences[part]), self.device)
        targets = targets + part.start * kept.shape[1]
        states = forward(self.method.prefill(self.weights, wave, wanted), ids)
        for start in range(0, len(targets), LOGIT_ROWS):
            source, target = (
                upload(some[start : start + LOGIT_ROWS], self.device) for some in (sources, targets)
            )
            take(target, self.weights.logits(wave.kernels, states[source]).float())
