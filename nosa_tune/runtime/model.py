"""The model: checks a call, plans it, and hands it to the engine."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from nosa_tune.checkpoint.source import RANDOM_NOTE
from nosa_tune.dispatch.dispatcher import Dispatcher
from nosa_tune.dispatch.kernels import Kernels
from nosa_tune.dispatch.plan import Plan
from nosa_tune.errors import InputError
from nosa_tune.runtime.cache import Cache, Contents
from nosa_tune.runtime.decode.decoder import Decoder, pool_slots
from nosa_tune.runtime.decode.generation import OnToken, Sampling, generate_tokens
from nosa_tune.runtime.engine import Engine
from nosa_tune.runtime.memory import Need, check_cache_fits, computing_on
from nosa_tune.runtime.options import check_count, check_length
from nosa_tune.runtime.overflow import Overflows
from nosa_tune.runtime.prompts import Prompts, parse_stop_ids
from nosa_tune.runtime.storage import Storage

Value = TypeVar("Value")
TokenIds = Tensor | np.ndarray | Sequence[Sequence[int] | Tensor | np.ndarray]


@dataclass(frozen=True)
class PrefillOutput:
    logits: Tensor  # [batch, kept, vocab] float32
    cache: Cache
    plan: Plan = field(repr=False)
    random_weights: bool
    quantization: str | None = None


class _Setting(Generic[Value]):
    """One of `load`'s options, which is fixed from then on."""

    def __init__(self, read: Callable[[Engine], Value]) -> None:
        self._read = read

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, model: "Model", owner: type) -> Value:
        return self._read(model.engine) if model else self  # type: ignore[return-value]

    def __set__(self, model: "Model", value: Value) -> None:
        raise InputError(f"a model's {self._name} cannot change; load it again with {self._name}={value!r}")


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
        # These three are for nosa-tune's other packages, and are not public.
        self.engine, self.dispatcher, self.overflows = engine, dispatcher, Overflows()
        self._strict, self._stop_ids, self._warn_above = strict, stop_ids, warn_above

    method = _Setting(lambda engine: engine.method.name)
    offload = _Setting(lambda engine: engine.offload)
    budget = _Setting(lambda engine: engine.budget)
    device = _Setting(lambda engine: engine.device)
    quantization = _Setting(lambda engine: engine.shape.quantization or None)
    dtype = _Setting(lambda engine: engine.dtype)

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
        prompts = Prompts.parse(input_ids, attention_mask, self.engine.shape.vocab)
        kept, cache = prompts.kept_positions(logits_to_keep), self._or_new(cache, len(prompts.counts))
        with cache.opened_by(self.engine) as contents:
            held = np.array(cache.lengths)[:, None]
            contents.keep(_joined(contents.ids, prompts.sequences))
            logits, plan = self._read(contents, np.where(kept < 0, -1, held + kept))
        return PrefillOutput(logits, cache, plan, self.random_weights, self.quantization)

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
        stops = parse_stop_ids(self._stop_ids() if stop_ids is None else stop_ids, self.engine.shape.vocab)
        if pool_blocks is not None and not (self.offload and self.engine.method.selects):
            raise InputError("pool_blocks is for a sparse method with offload")
        if pool_blocks is not None:
            pool_blocks = check_count("pool_blocks", pool_blocks, least=self.budget.total)
        if input_ids is not None:
            sequences = Prompts.parse(input_ids, attention_mask, self.engine.shape.vocab).sequences
        elif isinstance(cache, Cache) and all(cache.lengths):
            sequences = [np.empty(0, np.int64)] * len(cache.lengths)
        else:
            raise InputError("generate needs input_ids, or a cache with at least one token in each sequence")

        with self._or_new(cache, len(sequences)).opened_by(self.engine) as contents:
            contents.keep(_joined(contents.ids, sequences))
            storage, read = contents.storage, list(map(len, contents.ids))
            kernels = self._prepare_to_decode(storage, read, most, pool_blocks)
            try:
                logits, _ = self._read(contents, np.array(read)[:, None] - 1)
                with computing_on(self.device):
                    decoder = Decoder(self.engine, kernels, storage, most, pool_blocks)
                    new_ids = generate_tokens(decoder, logits[:, 0], sampling, most, stops, on_token)
            finally:
                torch.get_device_module(self.device).synchronize(self.device)  # the last step may still be writing
            contents.keep(_joined(contents.ids, new_ids))
            if self.engine.method.steps_equal_prefill:
                storage.lengths = list(map(len, contents.ids))
            if max(read) <= self._warn_above:
                self._warn_if_long(max(map(len, contents.ids)), stacklevel=3)
        return new_ids

    def plan(self, seqlen: int, *, batch: int = 1, cached: int = 0, phase: str = "prefill") -> Plan:
        """The configs that would run `seqlen` new tokens after `cached` earlier ones, and where each came from.

        With `phase="decode"`, those of the steps that would follow.
        """
        seqlen, cached = check_count("seqlen", seqlen), check_count("cached", cached, least=0)
        total = check_length(seqlen + cached)
        common = self.dtype, self.budget, check_count("batch", batch)
        if phase == "prefill":
            workload = self.engine.shape.workload(*common, seqlen, cached)
        elif phase == "decode":
            workload = self.engine.shape.step_workload(*common, total)
        else:
            raise InputError(f"the phase must be 'prefill' or 'decode', not {phase!r}")
        return self.dispatcher.plan(workload, self.engine.method, self.offload, strict=self._strict)

    def new_cache(self, *, batch: int = 1, max_len: int) -> Cache:
        """An empty cache with room for `batch` sequences of `max_len` tokens, allocated and pinned once."""
        length, batch = check_length(check_count("max_len", max_len)), check_count("batch", batch)
        check_cache_fits(self.engine.shape, self.dtype, self.device, offload=self.offload, tokens=batch * length)
        return Cache(self.engine.new_storage([length] * batch), self.engine)

    def _or_new(self, cache: Cache | None, batch: int) -> Cache:
        """The caller's cache, once it is seen to fit the call, or a new one."""
        if cache is None:
            return Cache(self.engine.new_storage([0] * batch), self.engine)
        if not isinstance(cache, Cache):
            raise InputError("the cache does not come from this model")
        if len(cache.lengths) != batch:
            raise InputError(f"the cache holds {len(cache.lengths)} sequences, but input_ids has {batch}")
        return cache

    def _read(self, contents: Contents, positions: np.ndarray) -> tuple[Tensor, Plan]:
        """Brings the storage up to the tokens, and returns the logits at `positions` [batch, kept], or 0 at -1."""
        storage, method, lengths = contents.storage, self.engine.method, list(map(len, contents.ids))
        # A last token that the storage has already is read again, for its logits.
        storage.lengths = [
            method.resume_at(min(n, total - 1)) for n, total in zip(storage.lengths, lengths, strict=True)
        ]
        unread = [ids[start:] for ids, start in zip(contents.ids, storage.lengths, strict=True)]
        counts, kept = list(map(len, unread)), np.maximum(positions - np.array(storage.lengths)[:, None], -1)
        plan = self.plan(max(counts), batch=len(counts), cached=max(lengths) - max(counts))
        Need.of_prefill(storage, method.schedule, plan, counts, kept.size).check(self.device)
        self._warn_if_long(max(lengths), stacklevel=4)
        logits = self.engine.run(Kernels.on(plan, self.device), storage, unread, kept, self.overflows)
        if not logits.sum().isfinite():
            raise self.engine.weights.not_finite()
        return logits, plan

    def _prepare_to_decode(self, storage: Storage, lengths: list[int], steps: int, pool_blocks: int | None) -> Kernels:
        """Plans and makes room for the steps that follow a prefill, so that neither can fail after it."""
        plan, longest = self.plan(max(lengths), batch=len(lengths), phase="decode"), check_length(max(lengths) + steps)
        slots = self.engine.shape.layers * len(lengths) * pool_slots(self.engine, longest, pool_blocks)
        self.engine.reserve(storage, [length + steps for length in lengths], slots * storage.block_bytes)
        return Kernels.on(plan, self.device)

    def _warn_if_long(self, length: int, stacklevel: int) -> None:
        if length > self._warn_above:
            warnings.warn(
                f"{self.name}'s config provides for {self._warn_above} tokens, and RoPE is not stretched further. "
                "rope_theta= changes it (SparDA's benchmark sets 40000 for NOSA-8B).",
                stacklevel=stacklevel,
            )

    def __repr__(self) -> str:
        note = f", in {self.quantization}" * bool(self.quantization) + f"; {RANDOM_NOTE}" * self.random_weights
        return (
            f"<Model {self.name}: {self.method}, offload={self.offload}, budget {self.budget}, on {self.device}{note}>"
        )


def _joined(held: list[np.ndarray], new: Sequence[np.ndarray | list[int]]) -> list[np.ndarray]:
    return [np.concatenate([ids, np.asarray(more, np.int64)]) for ids, more in zip(held, new, strict=True)]
