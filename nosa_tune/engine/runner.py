"""Carries out a model's calls, once their arguments are checked: plans them, makes room, and runs
the engine.
"""

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nosa_tune.checkpoint.text_stream import TextStream
from nosa_tune.dispatch.dispatcher import Dispatcher
from nosa_tune.dispatch.kernels import Kernels
from nosa_tune.dispatch.plan import Plan
from nosa_tune.engine import warming
from nosa_tune.engine.decoder import Decoder, pool_slots, step_blocks
from nosa_tune.engine.engine import Engine
from nosa_tune.engine.memory import Need
from nosa_tune.engine.methods.method import Method
from nosa_tune.engine.overflow import Overflows, Watch
from nosa_tune.engine.request import Ending, Request, Token
from nosa_tune.engine.sampling import draw_tokens
from nosa_tune.kernel_templates.cache.batch import Batch, Piece, upload
from nosa_tune.kernel_templates.cache.view import BLOCK_TOKENS, blocks_for
from nosa_tune.kv_cache.contents import Contents
from nosa_tune.kv_cache.storage import Storage, with_room
from nosa_tune.utils.arguments import MAX_LENGTH, check_length
from nosa_tune.utils.gpu import computing_on

Rehearsals = dict[object, Callable[[], None]]  # each under what decides its kernels


class Reading(NamedTuple):
    logits: Tensor
    plan: Plan
    density: float  # the share of their earlier blocks that the tokens attended to


class Runner:
    def __init__(self, engine: Engine, dispatcher: Dispatcher, *, strict: bool) -> None:
        self.engine = engine
        self.dispatcher = dispatcher
        self.strict = strict
        self.overflows = Overflows()
        self._compiled: set[object] = set()
        self.decoders = weakref.WeakKeyDictionary[Contents, Decoder]()

    def prefill_plan(
        self, batch: int, queries: int, cached: int, method: Method | None = None
    ) -> Plan:
        engine = self.engine
        _ = self._checked(queries + cached)
        workload = engine.shape.workload(engine.dtype, engine.budget, batch, queries, cached)
        return self.dispatcher.plan(
            workload, method or engine.method, engine.offload, strict=self.strict
        )

    def decode_plan(self, batch: int, cached: int) -> Plan:
        engine = self.engine
        workload = engine.shape.step_workload(
            engine.dtype, engine.budget, batch, self._checked(cached)
        )
        return self.dispatcher.plan(workload, engine.method, engine.offload, strict=self.strict)

    def warm_up(self, storage: Storage, sequences: Sequence[np.ndarray]) -> None:
        """Leaves a prefill of these sequences nothing to compile, load or allocate.

        The storage stays empty.
        """
        short = Runner(self.engine.shortened(), self.dispatcher, strict=self.strict)
        short.read(
            Contents(list(sequences), storage), np.array([[len(ids) - 1] for ids in sequences])
        )
        self._compiled |= short._compiled
        storage.lengths = [0] * len(sequences)

    def read(
        self, contents: Contents, positions: np.ndarray, later: Rehearsals | None = None
    ) -> Reading:
        """Brings the storage up to the tokens, and returns the logits at `positions` [batch, kept],
        or 0 at -1.
        """
        engine = self.engine
        storage = contents.storage
        lengths = contents.lengths
        # A last token that the storage has already is read again, for its logits.
        storage.rewind([length - 1 for length in lengths], lengths)
        starts = list(map(engine.method.resume_at, storage.lengths))
        storage.lengths = starts
        unread = [ids[start:] for ids, start in zip(contents.ids, starts, strict=True)]
        counts = list(map(len, unread))
        kept = np.maximum(positions - np.array(starts)[:, None], -1)
        plan = self.prefill_plan(len(counts), max(counts), max(lengths) - max(counts))
        Need.of_prefill(
            engine.shape, storage, engine.method.schedule, plan, counts, kept.size
        ).check(engine.device)
        self._make_room(contents, lengths)
        for sequence, (start, stop) in enumerate(zip(starts, lengths, strict=True)):
            is_joint = engine.method.backend.looks_ahead(
                Batch((Piece(0, start, stop),), engine.device)
            )
            contents.note_read(sequence, range(start, stop), is_joint=is_joint)
        with self.watching(plan, counts, later) as watch:
            logits = engine.run(watch.kernels, storage, unread, kept, watch)
        if not logits.sum().isfinite():
            raise engine.weights.not_finite()
        if (is_last := positions == np.array(lengths)[:, None] - 1).any(1).all():
            with computing_on(engine.device):
                contents.logits = logits[list(range(len(lengths))), is_last.argmax(1).tolist()]
        return Reading(logits, plan, self._density(watch, starts, lengths))

    def generate(
        self, contents: Contents, request: Request, streams: Sequence[TextStream | None]
    ) -> Iterator[Token]:
        """However it ends, the contents then hold the tokens that it has given."""
        endings = [Ending(request, index, stream) for index, stream in enumerate(streams)]
        request.sampling.start(contents.ids, self.engine.shape.vocab)
        while not all(ending.reached for ending in endings):
            # A sequence that outgrows longrope's short length is read again, so the steps pause
            # there.
            short = self.engine.shape.rope.short_length
            lengths = contents.lengths
            going = (
                length
                for length, ending in zip(lengths, endings, strict=True)
                if not ending.reached
            )
            most = min(
                (short + 1 - length for length in going if length <= short), default=MAX_LENGTH
            )
            limits = [1 if ending.reached else min(ending.left, most) for ending in endings]
            yield from self._steps(contents, replace(request, limits=limits), endings)

    def _steps(
        self, contents: Contents, request: Request, endings: Sequence[Ending]
    ) -> Iterator[Token]:
        engine = self.engine
        storage = contents.storage
        lengths = contents.lengths
        start_decoder, rehearsal = self._prepare_steps(contents, request)
        logits = self._next_logits(contents, start_decoder, rehearsal)
        new_ids = contents.drawn = [[] for _ in lengths]
        try:
            for drawn in draw_tokens(logits, start_decoder, request.sampling, request.limits):
                for index, (token, logprob) in enumerate(drawn):
                    if not endings[index].reached:
                        if not math.isfinite(logprob):
                            raise engine.weights.not_finite()
                        new_ids[index].append(token)
                        yield Token(index, token, endings[index].text_of(token), logprob)
                if all(ending.reached for ending in endings):
                    break
        finally:
            contents.drawn = []
            # The last step may still be writing.
            torch.get_device_module(engine.device).synchronize(engine.device)
            contents.hold(joined(contents.ids, new_ids))
            # All but each one's last token have had a step.
            if engine.method.steps_equal_prefill and any(new_ids):
                storage.lengths = [
                    length + max(len(new) - 1, 0)
                    for length, new in zip(lengths, new_ids, strict=True)
                ]

    def _prepare_steps(
        self, contents: Contents, request: Request
    ) -> tuple[Callable[[], Decoder], Rehearsals]:
        """Plans and makes room for the steps, so that neither can fail after a long prefill."""
        engine = self.engine
        storage = contents.storage
        lengths = contents.lengths
        final = [
            self._checked(length + limit)
            for length, limit in zip(lengths, request.limits, strict=True)
        ]
        if contents in self.decoders and self.decoders[contents].serves(final, request.pool_blocks):
            return partial(_resumed, self.decoders[contents]), {}
        self.decoders.pop(contents, None)
        blocks = step_blocks(max(lengths), max(final) - max(lengths))
        kernels = Kernels.on(self.decode_plan(len(lengths), max(lengths)), engine.device)
        slots = engine.shape.layers * len(lengths) * pool_slots(engine, blocks, request.pool_blocks)
        self._make_room(contents, final, slots * storage.layout.block_bytes)
        sizes = len(lengths), blocks, request.pool_blocks
        rehearsal: Rehearsals = {
            (str(kernels.plan), sizes): partial(warming.rehearse_step, engine, kernels, *sizes)
        }

        def start() -> Decoder:
            if contents in self.decoders:
                return _resumed(self.decoders[contents])
            self._compile(rehearsal)
            return self.decoders.setdefault(
                contents, Decoder(engine, kernels, storage, blocks, request.pool_blocks)
            )

        return start, rehearsal

    def _next_logits(
        self, contents: Contents, start_decoder: Callable[[], Decoder], rehearsal: Rehearsals
    ) -> Tensor:
        """Those that the cache has kept or, where it lacks only a last token, a step's.

        Otherwise a prefill's.
        """
        storage = contents.storage
        lengths = contents.lengths
        device = self.engine.device
        if contents.logits is not None:
            return contents.logits
        storage.rewind(before_last := [length - 1 for length in lengths], lengths)
        if not (
            all(before_last)
            and storage.lengths == before_last
            and self.engine.method.steps_equal_prefill
        ):
            return self.read(contents, np.array(lengths)[:, None] - 1, rehearsal).logits[:, 0]
        with computing_on(device):
            logits = start_decoder()(upload(np.array([ids[-1] for ids in contents.ids]), device))
        storage.lengths = lengths
        return logits

    def _checked(self, length: int) -> int:
        self.engine.shape.check_window(length)
        return check_length(length)

    def _make_room(self, contents: Contents, lengths: Sequence[int], more_bytes: int = 0) -> None:
        """A storage that has to grow gets room for some more tokens, so that the next call need not
        copy it.
        """
        storage = contents.storage
        if storage.capacities_for(lengths) != storage.capacities:
            self.decoders.pop(contents, None)
            self.engine.reserve(storage, list(map(with_room, lengths)), more_bytes)
        elif more_bytes:
            Need(cache=more_bytes).check(storage.device)

    @contextmanager
    def watching(
        self,
        plan: Plan,
        counts: Sequence[int],
        later: Rehearsals | None = None,
        method: Method | None = None,
    ) -> Iterator[Watch]:
        """A prefill's kernels, compiled on first use, side by side with any that will be needed
        `later`.
        """
        engine = replace(self.engine, method=method or self.engine.method)
        kernels = Kernels.on(plan, engine.device)
        self._compile(
            {str(plan): partial(warming.rehearse_prefill, engine, kernels)} | (later or {})
        )
        with computing_on(engine.device):
            watch = Watch(kernels, engine.shape.layers, engine.device, self.overflows.shifted)
        yield watch
        self.overflows.learn(watch, sum(counts) * engine.shape.q_heads)

    def _density(self, watch: Watch, starts: Sequence[int], stops: Sequence[int]) -> float:
        if not self.engine.method.selects:
            return watch.share_kept()
        kernels = watch.kernels
        own = np.arange(blocks_for(max(stops)))
        # For each sequence and block: where its new tokens begin and end, and where they stop being
        # dense.
        edge = own * BLOCK_TOKENS
        first, last = (
            np.clip(np.array(ends)[:, None], edge, edge + BLOCK_TOKENS) for ends in (starts, stops)
        )
        dense = np.clip(kernels.dense_len, first, last)
        attended = (dense - first) * own + (last - dense) * own.clip(max=kernels.budget.total - 1)
        earlier = ((last - first) * own).sum()
        return float(attended.sum() / earlier) if earlier else 1.0

    def _compile(self, rehearsals: Rehearsals) -> None:
        if self.engine.device.type == "cuda" and (
            new := [key for key in rehearsals if key not in self._compiled]
        ):
            with warming.compiling(self.engine.device):
                for key in new:
                    rehearsals[key]()
            self._compiled.update(new)


def _resumed(decoder: Decoder) -> Decoder:
    decoder.resume()
    return decoder


def joined(held: Sequence[np.ndarray], new: Sequence[np.ndarray | list[int]]) -> list[np.ndarray]:
    return [
        np.concatenate([ids, np.asarray(more, np.int64)])
        for ids, more in zip(held, new, strict=True)
    ]
