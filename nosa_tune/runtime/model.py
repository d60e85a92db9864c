"""The model: checks a call, plans it, and hands it to the engine."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from nosa_tune.checkpoint.source import RANDOM_NOTE
from nosa_tune.dispatch.dispatcher import Dispatcher
from nosa_tune.dispatch.plan import Kernels, Plan
from nosa_tune.errors import InputError
from nosa_tune.runtime.cache import Cache
from nosa_tune.runtime.decode.decoder import Decoder, pool_slots
from nosa_tune.runtime.decode.generation import OnToken, Sampling, generate_tokens
from nosa_tune.runtime.engine import Engine
from nosa_tune.runtime.memory import Need, computing_on
from nosa_tune.runtime.options import check_count, check_length
from nosa_tune.runtime.prompts import Prompts, parse_stop_ids
from nosa_tune.runtime.storage import Storage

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
        stop_ids: Callable[[], Sequence[int]] = list,
        warn_above: float = math.inf,
    ) -> None:
        self.name, self.random_weights = name, random_weights
        self.method, self.offload, self.budget = engine.method, engine.offload, engine.budget
        self.device, self.dtype = engine.device, engine.dtype
        self._engine, self._dispatcher, self._strict, self._warn_above = engine, dispatcher, strict, warn_above
        self._shape, self._identity, self._stop_ids = engine.weights.architecture, object(), stop_ids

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
        cache = self._own(cache, len(counts))
        longest = max(map(sum, zip(cache.lengths, counts, strict=True)))
        plan = self.plan(max(counts), batch=len(counts), cached=longest - max(counts))
        Need.of_prefill(cache._storage, plan, counts, kept.size).check(self.device)
        self._warn_if_long(longest)
        kernels, held = Kernels.on(plan, self.device), cache.lengths
        logits = self._engine.run(kernels, cache._storage, prompts.sequences, kept)
        cache._note(held, prompts.sequences)
        return PrefillOutput(logits, cache, plan, self.random_weights)

    def generate(
        self,
        input_ids: TokenIds | None = None,
        *,
        attention_mask: Tensor | None = None,
        max_new_tokens: int = 64,
        cache: Cache | None = None,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop_ids: Sequence[int] | None = None,
        pool_blocks: int | None = None,
        on_token: OnToken | None = None,
    ) -> list[list[int]]:
        """Reads the prompts as `prefill` does, and returns each sequence's new tokens, with any stop token last.

        With `cache` the prompts may be left out. It then holds the new tokens too, or on an error is left as it was.

        Args:
            temperature: 0 takes the likeliest token. Above that, tokens are drawn from the likeliest `top_p`.
            stop_ids: by default, the checkpoint's end tokens.
            pool_blocks: with offload, the blocks on the GPU per layer, sequence and KV head. By default, the budget.
            on_token: called with a sequence's index and each token, as soon as that is known.
        """
        most, sampling = check_count("max_new_tokens", max_new_tokens), Sampling(temperature, top_p, seed, self.device)
        stops = parse_stop_ids(self._stop_ids() if stop_ids is None else stop_ids, self._shape.vocab)
        if pool_blocks is not None and (not self.offload or self.method == "dense"):
            raise InputError("pool_blocks is for a sparse method with offload")
        if pool_blocks is not None:
            check_count("pool_blocks", pool_blocks, least=self.budget.total)
        if input_ids is not None:
            sequences = Prompts.parse(input_ids, attention_mask, self._shape.vocab).sequences
            cache = self._own(cache, len(sequences))
            starts = cache.lengths
        elif isinstance(cache, Cache) and all(self._own(cache, len(cache.lengths)).lengths):
            starts = [length - 1 for length in cache.lengths]  # the last token is read again, for its logits
            sequences = [ids[start : start + 1] for ids, start in zip(cache._ids, starts, strict=True)]
        else:
            raise InputError("generate needs input_ids, or a cache with at least one token in each sequence")

        storage, before = cache._storage, cache.lengths
        read = [start + len(ids) for start, ids in zip(starts, sequences, strict=True)]
        kernels = self._prepare_to_decode(storage, read, most, pool_blocks)
        try:
            cache.truncate(starts)
            logits = self.prefill(sequences, cache=cache).logits[:, 0]
            with computing_on(self.device):
                decoder = Decoder(self._engine, kernels, storage, most, pool_blocks)
                new_ids = generate_tokens(decoder, logits, sampling, most, stops, on_token)
            cache._note(read, new_ids)
        except BaseException:
            storage.lengths = before
            raise
        finally:
            torch.get_device_module(self.device).synchronize(self.device)  # the last step may still be writing
        if max(read) <= self._warn_above:
            self._warn_if_long(max(cache.lengths))
        return new_ids

    def plan(self, seqlen: int, *, batch: int = 1, cached: int = 0, phase: str = "prefill") -> Plan:
        """The configs that would run `seqlen` new tokens after `cached` earlier ones, and where each came from.

        With `phase="decode"`, those of the steps that would follow.
        """
        total = check_length(check_count("seqlen", seqlen) + check_count("cached", cached, least=0))
        common = self.dtype, self.budget, check_count("batch", batch)
        if phase == "prefill":
            workload = self._shape.workload(*common, int(seqlen), int(cached))
        elif phase == "decode":
            workload = self._shape.step_workload(*common, total)
        else:
            raise InputError(f"the phase must be 'prefill' or 'decode', not {phase!r}")
        return self._dispatcher.plan(workload, self.method, self.offload, strict=self._strict)

    def new_cache(self, *, batch: int = 1, max_len: int) -> Cache:
        """An empty cache with room for `batch` sequences of `max_len` tokens, allocated and pinned once."""
        return self._cache_for([check_length(check_count("max_len", max_len))] * check_count("batch", batch))

    def _cache_for(self, lengths: list[int]) -> Cache:
        cache = self._own(None, len(lengths))
        self._reserve(cache._storage, lengths)
        return cache

    def _own(self, cache: Cache | None, batch: int) -> Cache:
        """The caller's cache, once it is seen to fit the call, or a new one."""
        if cache is None:
            return Cache(self._engine.new_storage(batch), self._identity)
        if not isinstance(cache, Cache) or cache._owner is not self._identity:
            raise InputError("the cache does not come from this model")
        if len(cache.lengths) != batch:
            raise InputError(f"the cache holds {len(cache.lengths)} sequences, but input_ids has {batch}")
        return cache

    def _reserve(self, storage: Storage, lengths: list[int], pool_bytes: int = 0) -> None:
        partial_keys = self.method == "infinigen"
        on_device, pinned = storage.bytes_to_reserve(lengths, partial_keys=partial_keys)
        Need(cache=on_device + pool_bytes, pinned=pinned).check(self.device)
        with computing_on(self.device):
            storage.reserve(lengths, partial_keys=partial_keys)

    def _prepare_to_decode(self, storage: Storage, lengths: list[int], steps: int, pool_blocks: int | None) -> Kernels:
        """Plans and makes room for the steps that follow a prefill, so that neither can fail after it."""
        plan, longest = self.plan(max(lengths), batch=len(lengths), phase="decode"), check_length(max(lengths) + steps)
        pool = self._shape.layers * len(lengths) * pool_slots(self._engine, longest, pool_blocks) * storage.block_bytes
        self._reserve(storage, [length + steps for length in lengths], pool)
        return Kernels.on(plan, self.device)

    def _warn_if_long(self, length: int) -> None:
        if length > self._warn_above:
            warnings.warn(
                f"{self.name} was trained on at most {self._warn_above} tokens, and its RoPE is unchanged. "
                "rope_theta= changes it (SparDA's benchmark sets 40000 for NOSA-8B).",
                stacklevel=3,
            )

    def __repr__(self) -> str:
        note = f"; {RANDOM_NOTE}" if self.random_weights else ""
        return (
            f"<Model {self.name}: {self.method}, offload={self.offload}, budget {self.budget}, on {self.device}{note}>"
        )
