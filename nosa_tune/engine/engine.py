"""The engine: a model as the search, the benchmarks and `Model` run it, on checked calls."""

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
from nosa_tune.engine.overflow import LayerKernels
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
# Receives logits [n, vocab], after their n indices into the flattened kept positions.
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
        """Describes all that a saved cache depends on. Offload is no part of that."""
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
        """Returns an engine whose method has worked out what it needs from the weights."""
        with computing_on(self.device):
            return replace(
                self, method=self.method.prepared(self.weights, self.budget, calibration)
            )

    def shortened(self) -> "Engine":
        """Keeps three layers, for warming up. They launch and allocate all that the rest do."""
        return replace(self, weights=self.weights.first_layers(3))

    def new_storage(self, lengths: Sequence[int]) -> Storage:
        """Makes an empty storage, with room for sequences of these lengths."""
        storage = Storage(self.layout, len(lengths))
        self.reserve(storage, lengths)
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
        layer_kernels: LayerKernels | None = None,
    ) -> Tensor:
        """Does what `read` does, and returns logits [batch, kept, vocab], with 0 at position -1."""
        with computing_on(self.device):
            logits = torch.zeros(*kept.shape, self.shape.vocab, device=self.device)
            take = logits.flatten(0, 1).__setitem__
        self.read(kernels, storage, sequences, kept, take, layer_kernels)
        return logits

    def read(
        self,
        kernels: Kernels,
        storage: Storage,
        sequences: Sequence[np.ndarray],
        kept: np.ndarray,
        take: Take,
        layer_kernels: LayerKernels | None = None,
    ) -> None:
        """Appends the sequences to the storage, and gives `take` the `kept` positions' logits."""
        counts = list(map(len, sequences))
        lengths = [held + count for held, count in zip(storage.lengths, counts, strict=True)]
        with computing_on(self.device):
            storage.reserve(lengths)
            layer_kernels = layer_kernels or LayerKernels(kernels, self.shape.layers, self.device)
            wave_class = OffloadedWave if self.offload else Wave
            for members in split_into_waves(counts):
                with wave_class(storage, members, counts, layer_kernels) as wave:
                    self._read_wave(wave, sequences, kept, take)
            if self.offload and self.device.type == "cuda":
                # The host now holds every layer's K and V.
                torch.cuda.current_stream().synchronize()
        storage.lengths = lengths

    def _read_wave(
        self, wave: Wave, sequences: Sequence[np.ndarray], kept: np.ndarray, take: Take
    ) -> None:
        part = slice(wave.sequences.start, wave.sequences.stop)
        first_rows = np.array([rows.start for rows, _ in wave.batch])  # [sequences]
        is_kept = np.flatnonzero(kept[part] >= 0)  # [logits], into this wave's kept positions
        kept_rows = (first_rows[:, None] + kept[part]).flat[is_kept]  # [logits], into its tokens
        last_layer_rows = self.method.last_rows(wave.batch, np.unique(kept_rows))
        state_indices = last_layer_rows.searchsorted(kept_rows)  # [logits], into `states`
        result_indices = is_kept + part.start * kept.shape[1]  # [logits], into all of `kept`

        ids = upload(np.concatenate(sequences[part]), self.device)
        attention = self.method.prefill(self.weights, wave, last_layer_rows)
        states = forward(attention, ids)  # [last_layer_rows, hidden]

        for start in range(0, len(result_indices), LOGIT_ROWS):
            sources = upload(state_indices[start : start + LOGIT_ROWS], self.device)
            targets = upload(result_indices[start : start + LOGIT_ROWS], self.device)
            take(targets, self.weights.logits(wave.kernels, states[sources]).float())
