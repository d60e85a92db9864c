"""Carries out a model's checked calls: plans them, makes room, and runs the engine."""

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
from nosa_tune.engine.decoder import Decoder, step_blocks
from nosa_tune.engine.engine import Engine
from nosa_tune.engine.memory import Need
from nosa_tune.engine.methods.method import Method
from nosa_tune.engine.overflow import LayerKernels, Overflows
from nosa_tune.engine.pool_size import default_pool_blocks, pool_bytes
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
        self._checked(queries + cached)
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
        last_positions = np.array([[len(ids) - 1] for ids in sequences])
        short.read(Contents(list(sequences), storage), last_positions)
        self._compiled |= short._compiled
        storage.lengths = [0] * len(sequences)

    def read(
        self, contents: Contents, positions: np.ndarray, later: Rehearsals | None = None
    ) -> Reading:
        """Reads what the storage lacks.

        Returns the logits at `positions` [batch, kept], 0 at -1.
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
        plan = self.prefill_plan(
            batch=len(counts), queries=max(counts), cached=max(lengths) - max(counts)
        )
        need = Need.of_prefill(
            shape=engine.shape,
            storage=storage,
            schedule=engine.method.schedule,
            plan=plan,
            counts=counts,
            logit_rows=kept.size,
        )
        need.check(engine.device)
        self._make_room(contents, lengths)
        for sequence, (start, stop) in enumerate(zip(starts, lengths, strict=True)):
            piece = Batch((Piece(0, start, stop),), engine.device)
            is_joint = engine.method.backend.looks_ahead(piece)
            contents.note_read(sequence, range(start, stop), is_joint=is_joint)
        with self.prefill_kernels(plan, counts, later) as layer_kernels:
            logits = engine.run(layer_kernels.kernels, storage, unread, kept, layer_kernels)
        if not logits.sum().isfinite():
            raise engine.weights.not_finite()
        is_last = positions == np.array(lengths)[:, None] - 1  # [batch, kept]
        if is_last.any(1).all():
            with computing_on(engine.device):
                contents.logits = logits[list(range(len(lengths))), is_last.argmax(1).tolist()]
        return Reading(logits, plan, self._density(layer_kernels, starts, lengths))

    def generate(
        self, contents: Contents, request: Request, streams: Sequence[TextStream | None]
    ) -> Iterator[Token]:
        """Yields new tokens. However it ends, the contents then hold those that it has given."""
        endings = [Ending(request, index, stream) for index, stream in enumerate(streams)]
        request.sampling.start(contents.ids, self.engine.shape.vocab)
        while not all(ending.reached for ending in endings):
            # A sequence that outgrows longrope's short length is read again, so the steps pause
            # there.
            short = self.engine.shape.rope.short_length
            lengths = contents.lengths
            unfinished = (
                length
                for length, ending in zip(lengths, endings, strict=True)
                if not ending.reached
            )
            most_steps = min(
                (short + 1 - length for length in unfinished if length <= short), default=MAX_LENGTH
            )
            limits = [1 if ending.reached else min(ending.left, most_steps) for ending in endings]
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
        final_lengths = [
            self._checked(length + limit)
            for length, limit in zip(lengths, request.limits, strict=True)
        ]
        if contents in self.decoders and self.decoders[contents].serves(
            final_lengths, request.pool_blocks
        ):
            return partial(_resumed, self.decoders[contents]), {}
        self.decoders.pop(contents, None)
        blocks = step_blocks(max(lengths), max(final_lengths) - max(lengths))
        kernels = Kernels.on(self.decode_plan(len(lengths), max(lengths)), engine.device)
        pool_blocks = request.pool_blocks or default_pool_blocks(engine, storage, blocks)
        self._make_room(contents, final_lengths, pool_bytes(engine, storage, blocks, pool_blocks))
        sizes = len(lengths), blocks, pool_blocks
        rehearsal: Rehearsals = {
            (str(kernels.plan), sizes): partial(warming.rehearse_step, engine, kernels, *sizes)
        }

        def start() -> Decoder:
            if contents in self.decoders:
                return _resumed(self.decoders[contents])
            self._compile(rehearsal)
            return self.decoders.setdefault(
                contents, Decoder(engine, kernels, storage, blocks, pool_blocks)
            )

        return start, rehearsal

    def _next_logits(
        self, contents: Contents, start_decoder: Callable[[], Decoder], rehearsal: Rehearsals
    ) -> Tensor:
        """Finds the logits after the last tokens.

        They are those that the cache has kept, or a step's if it lacks only a last token, or a
        prefill's.
        """
        storage = contents.storage
        lengths = contents.lengths
        device = self.engine.device
        if contents.logits is not None:
            return contents.logits
        before_last = [length - 1 for length in lengths]
        storage.rewind(before_last, lengths)
        lacks_only_last = all(before_last) and storage.lengths == before_last
        if not (lacks_only_last and self.engine.method.steps_equal_prefill):
            return self.read(contents, np.array(lengths)[:, None] - 1, rehearsal).logits[:, 0]
        with computing_on(device):
            decoder = start_decoder()
            logits = decoder(upload(np.array([ids[-1] for ids in contents.ids]), device))
        storage.lengths = lengths
        return logits

    def _checked(self, length: int) -> int:
        self.engine.shape.check_window(length)
        return check_length(length)

    def _make_room(self, contents: Contents, lengths: Sequence[int], more_bytes: int = 0) -> None:
        """Grows the storage if it must, with room to spare, so the next call need not copy it."""
        storage = contents.storage
        if storage.capacities_for(lengths) != storage.capacities:
            self.decoders.pop(contents, None)
            self.engine.reserve(storage, list(map(with_room, lengths)), more_bytes)
        elif more_bytes:
            Need(cache=more_bytes).check(storage.device)

    @contextmanager
    def prefill_kernels(
        self,
        plan: Plan,
        counts: Sequence[int],
        later: Rehearsals | None = None,
        method: Method | None = None,
    ) -> Iterator[LayerKernels]:
        """Gives a prefill's kernels. On first use they compile, beside any needed `later`."""
        engine = replace(self.engine, method=method or self.engine.method)
        kernels = Kernels.on(plan, engine.device)
        self._compile(
            {str(plan): partial(warming.rehearse_prefill, engine, kernels)} | (later or {})
        )
        with computing_on(engine.device):
            layer_kernels = LayerKernels(
                kernels, engine.shape.layers, engine.device, self.overflows.shifted
            )
        yield layer_kernels
        self.overflows.learn(layer_kernels, sum(counts) * engine.shape.q_heads)

    def _density(
        self, layer_kernels: LayerKernels, starts: Sequence[int], stops: Sequence[int]
    ) -> float:
        if not self.engine.method.selects:
            return layer_kernels.share_kept()
        kernels = layer_kernels.kernels
        blocks = np.arange(blocks_for(max(stops)))  # also how many blocks lie before each
        block_starts = blocks * BLOCK_TOKENS

        # Each is [sequences, blocks]: where the new tokens begin, stop being dense, and end.
        first = np.clip(np.array(starts)[:, None], block_starts, block_starts + BLOCK_TOKENS)
        last = np.clip(np.array(stops)[:, None], block_starts, block_starts + BLOCK_TOKENS)
        dense_end = np.clip(kernels.dense_len, first, last)

        selected = blocks.clip(max=kernels.budget.total - 1)
        attended = (dense_end - first) * blocks + (last - dense_end) * selected
        earlier = ((last - first) * blocks).sum()
        return float(attended.sum() / earlier) if earlier else 1.0

    def _compile(self, rehearsals: Rehearsals) -> None:
        new = [key for key in rehearsals if key not in self._compiled]
        if new and self.engine.device.type == "cuda":
            with warming.compiling(self.engine.device):
                for key in new:
                    rehearsals[key]()
            self._compiled.update(new)


def _resumed(decoder: Decoder) -> Decoder:
    decoder.resume()
    return decoder


def joined(held: Sequence[np.ndarray], new: Sequence[np.ndarray | list[int]]) -> list[np.ndarray]:
    """Appends the new tokens to each sequence."""
    return [
        np.concatenate([ids, np.asarray(more, np.int64)])
        for ids, more in zip(held, new, strict=True)
    ]
