"""A storage's steps, with the pool and the CUDA graph that they use. It lasts from call to call."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from nosa_tune.dispatch.kernels import Kernels
from nosa_tune.engine.decode import Decode, Stepping
from nosa_tune.engine.engine import Engine
from nosa_tune.engine.graphs import captured
from nosa_tune.engine.pool_size import pool_slots
from nosa_tune.kernel_templates.cache.batch import upload
from nosa_tune.kernel_templates.cache.view import BLOCK_TOKENS, blocks_for
from nosa_tune.kernel_templates.decode.step import RECENT_BLOCKS, Pool, Step, scored_blocks
from nosa_tune.kv_cache.storage import MOST_ROOM, Storage
from nosa_tune.models.forward import forward
from nosa_tune.utils.buckets import bucket


def step_blocks(longest: int, steps: int) -> int:
    """The blocks that size a step's grids and lists.

    The number is the same throughout a bucket, so that kernels compile once.
    """
    return blocks_for(bucket(max(longest, longest + steps - MOST_ROOM, 1)) + MOST_ROOM)


class Decoder:
    """Appends tokens to each sequence in a storage.

    The caller sees to the storage's room and its `lengths`.
    """

    def __init__(
        self,
        engine: Engine,
        kernels: Kernels,
        storage: Storage,
        blocks: int,
        pool_blocks: int | None = None,
    ) -> None:
        device = engine.device
        self._tensors = storage.tensors
        self._pool_blocks = pool_blocks
        step = Step.at(storage.lengths, storage.first_entries[:-1], blocks, device)
        slots = pool_slots(engine, blocks, pool_blocks)
        self.pools: list[Pool] = []
        if slots:
            self.pools = [
                Pool.empty(storage.view(0), step, slots) for _ in range(engine.shape.layers)
            ]
        stepping = Stepping(kernels, storage, step, self.pools)
        self.attention = engine.method.decode(engine.weights, stepping)
        # The latest step's logits, [batch, vocab].
        self.logits = torch.empty(len(step), engine.shape.vocab, device=device)
        self._tokens = torch.zeros(len(step), dtype=torch.int64, device=device)
        self._replay: Callable[[], object] | None = None
        self._starts = storage.lengths
        self._steps = 0
        self.resume()

    def serves(self, lengths: Sequence[int], pool_blocks: int | None) -> bool:
        """Whether it can take its storage to these lengths.

        It cannot once the storage has moved. Without `pool_blocks`, any size of pool will do.
        """
        storage = self.attention.storage
        step = self.attention.step
        in_place = (
            storage.tensors is self._tensors
            and storage.capacities_for(lengths) == storage.capacities
        )
        return (
            in_place
            and blocks_for(max(lengths)) <= step.blocks
            and pool_blocks in (None, self._pool_blocks)
        )

    def resume(self) -> None:
        """Goes on from the storage's lengths.

        The pools keep their blocks, unless one may have been rewritten.
        """
        storage = self.attention.storage
        step = self.attention.step
        newest_pooled = (np.array(self._starts) + self._steps) // BLOCK_TOKENS - RECENT_BLOCKS
        oldest_changed = np.array(storage.take_lowest()) // BLOCK_TOKENS
        rewritten = (oldest_changed <= newest_pooled).any()
        self._starts = storage.lengths
        self._steps = 0
        step.positions.copy_(upload(np.array(storage.lengths, np.int32), storage.device))
        for pool, pages in zip(self.pools, storage.tensors["pages"], strict=False):
            if rewritten:
                pool.held.fill_(-1)
                pool.slot_of.fill_(-1)
            for slots, first_entry, position in zip(
                pool.pages, storage.first_entries, storage.lengths, strict=False
            ):
                for block in range(scored_blocks(position), position // BLOCK_TOKENS + 1):
                    slots[:, block % RECENT_BLOCKS].copy_(
                        pages[first_entry + block], non_blocking=True
                    )

    def __call__(self, tokens: Tensor, advance: Tensor | bool = True) -> Tensor:
        """Queues a step, and returns its logits [batch, vocab], which the next step overwrites.

        A sequence that does not `advance` only writes past its end, where nothing has any meaning.
        """
        self._tokens.copy_(tokens)
        self._steps += 1
        if self._replay is None:
            self._replay = captured(
                partial(_step, self.attention, self._tokens, self.logits), tokens.device
            )
        else:
            self._replay()
        self.attention.step.positions.add_(advance)
        return self.logits

    def pages_fetched(self) -> int:
        return int(sum(pool.fetched.sum() for pool in self.pools))


def stepping_in_place(
    engine: Engine, kernels: Kernels, storage: Storage, ids: np.ndarray
) -> Callable[[], Tensor]:
    """Makes a step for timing, which stays at the storage's lengths.

    Each call takes the next column of `ids`, so that the pool misses.
    """
    decoder = Decoder(engine, kernels, storage, step_blocks(max(storage.lengths), 1))
    tokens = itertools.cycle(upload(ids.T.copy(), engine.device))
    return lambda: decoder(next(tokens), advance=False)


def _step(attention: Decode, tokens: Tensor, logits: Tensor) -> None:
    """One step, which needs no word from the host.

    It does not refer to the decoder, which can thus be freed at once.
    """
    logits.copy_(attention.weights.logits(attention.kernels, forward(attention, tokens)))
