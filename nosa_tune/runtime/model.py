"""The model: checks a call, plans it, and hands it to the engine."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from nosa_tune.checkpoint.source import RANDOM_NOTE
from nosa_tune.dispatch.dispatcher import Dispatcher
from nosa_tune.dispatch.plan import Kernels, Plan, launches_kernels
from nosa_tune.errors import InputError
from nosa_tune.runtime.cache import Cache
from nosa_tune.runtime.engine import Engine
from nosa_tune.runtime.memory import Need, computing_on
from nosa_tune.runtime.options import check_count, check_length
from nosa_tune.runtime.prompts import Prompts

TokenIds = Tensor | np.ndarray | Sequence[Sequence[int] | Tensor | np.ndarray]


@dataclass(frozen=True)
class PrefillOutput:
    logits: Tensor  # [batch, kept, vocab] float32
    cache: Cache
    plan: Plan = field(repr=False)
    random_weights: bool


class Model:
    """A loaded model. `nosa_tune.load` makes one."""

    def __init__(
        self,
        name: str,
        engine: Engine,
        dispatcher: Dispatcher,
        *,
        strict: bool,
        random_weights: bool,
        warn_above: float = math.inf,
    ) -> None:
        self.name, self.random_weights = name, random_weights
        self.method, self.offload, self.budget = engine.method, engine.offload, engine.budget
        self.device, self.dtype = engine.device, engine.dtype
        self._engine, self._dispatcher, self._strict, self._warn_above = engine, dispatcher, strict, warn_above
        self._shape, self._identity = engine.weights.architecture, object()

    def prefill(
        self,
        input_ids: TokenIds,
        *,
        attention_mask: Tensor | None = None,
        cache: Cache | None = None,
        logits_to_keep: int | Tensor = 1,
    ) -> PrefillOutput:
        """Reads the prompts, or with `cache` their new tokens only, and returns the logits and the cache.

        `input_ids` is a [batch, length] tensor, padded on either side if it has an `attention_mask`, or a list of
        sequences of any lengths. `logits_to_keep` is a count of last tokens, 0 for all, or a 1-D tensor of positions.
        The cache is updated in place, and left as it was on an error.
        """
        prompts = Prompts.parse(input_ids, attention_mask, self._shape.vocab)
        counts, kept = prompts.counts, prompts.kept_positions(logits_to_keep)
        cache = Cache(self._engine.new_storage(len(counts)), self._identity) if cache is None else cache
        if not isinstance(cache, Cache) or cache._owner is not self._identity:
            raise InputError("the cache does not come from this model")
        if len(cache.lengths) != len(counts):
            raise InputError(f"the cache holds {len(cache.lengths)} sequences, but input_ids has {len(counts)}")
        longest = max(map(sum, zip(cache.lengths, counts, strict=True)))
        plan = self.plan(max(counts), batch=len(counts), cached=longest - max(counts))
        Need.of_prefill(cache._storage, plan, counts, kept.size).check(self.device)
        if longest > self._warn_above:
            warnings.warn(
                f"{self.name} was trained on at most {self._warn_above} tokens, and its RoPE is unchanged. "
                "rope_theta= changes it (SparDA's benchmark sets 40000 for NOSA-8B).",
                stacklevel=2,
            )
        kernels = Kernels(plan, launch=launches_kernels(self.device))
        logits = self._engine.run(kernels, cache._storage, prompts.sequences, kept)
        return PrefillOutput(logits, cache, plan, self.random_weights)

    def plan(self, seqlen: int, *, batch: int = 1, cached: int = 0, phase: str = "prefill") -> Plan:
        """The configs that would run `seqlen` new tokens after `cached` earlier ones, and where each came from."""
        if phase != "prefill":
            raise InputError(f"the phase must be 'prefill', not {phase!r}")
        check_length(check_count("seqlen", seqlen) + check_count("cached", cached, least=0))
        workload = self._shape.workload(self.dtype, self.budget, check_count("batch", batch), int(seqlen), int(cached))
        return self._dispatcher.plan(workload, self.method, self.offload, strict=self._strict)

    def new_cache(self, *, batch: int = 1, max_len: int) -> Cache:
        """An empty cache with room for `batch` sequences of `max_len` tokens, allocated and pinned once."""
        return self._cache_for([check_length(check_count("max_len", max_len))] * check_count("batch", batch))

    def _cache_for(self, lengths: list[int]) -> Cache:
        storage, partial_keys = self._engine.new_storage(len(lengths)), self.method == "infinigen"
        on_device, pinned = storage.bytes_to_reserve(lengths, partial_keys=partial_keys)
        Need(cache=on_device, pinned=pinned).check(self.device)
        with computing_on(self.device):
            storage.reserve(lengths, partial_keys=partial_keys)
        return Cache(storage, self._identity)

    def __repr__(self) -> str:
        note = f"; {RANDOM_NOTE}" if self.random_weights else ""
        return (
            f"<Model {self.name}: {self.method}, offload={self.offload}, budget {self.budget}, on {self.device}{note}>"
        )
