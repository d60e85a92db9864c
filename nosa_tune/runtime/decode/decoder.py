"""The steps of one call, and the state that their CUDA graph reads."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from nosa_tune.dispatch.kernels import Kernels
from nosa_tune.kernel_templates.decode.step import RECENT_BLOCKS, Pool, Step
from nosa_tune.kernel_templates.layout import blocks_for
from nosa_tune.runtime.decode.attention import Decode, Stepping
from nosa_tune.runtime.engine import Engine
from nosa_tune.runtime.forward import forward
from nosa_tune.runtime.graphs import captured
from nosa_tune.runtime.storage import Storage


def pool_slots(engine: Engine, longest: int, pool_blocks: int | None) -> int:
    """For each layer, sequence and KV head, when the sequences will have at most `longest` tokens."""
    if not (engine.offload and engine.method.selects):
        return 0
    return min(pool_blocks or engine.budget.total, max(blocks_for(longest), RECENT_BLOCKS))


class Decoder:
    """Appends up to `steps` tokens to each sequence in a storage, whose `lengths` are the caller's to update."""

    def __init__(
        self, engine: Engine, kernels: Kernels, storage: Storage, steps: int, pool_blocks: int | None = None
    ) -> None:
        device, final = engine.device, [length + steps for length in storage.lengths]
        storage.reserve(final)
        step = Step.at(storage.lengths, storage.first_blocks[:-1], blocks_for(max(final)), device)
        slots = pool_slots(engine, max(final), pool_blocks)
        self.pools = [Pool.empty(kv, step, slots) for kv in storage.layers] if slots else []
        for pool, kv in zip(self.pools, storage.layers, strict=False):
            pool.load_recent(kv, storage.first_blocks, storage.lengths)

        stepping = Stepping(kernels, engine.budget, storage, step, self.pools)
        self.attention = engine.method.decode(engine.weights, stepping)
        self.logits = torch.empty(len(step), engine.shape.vocab, device=device)  # of the latest step
        self._tokens = torch.zeros(len(step), dtype=torch.int64, device=device)
        self._replay: Callable[[], object] | None = None

    def __call__(self, tokens: Tensor, advance: Tensor | bool = True) -> Tensor:
        """Queues a step, and returns its logits [batch, vocab], which the next step overwrites.

        A sequence that does not `advance` only writes past its end, where nothing has any meaning.
        """
        self._tokens.copy_(tokens)
        if self._replay is None:
            self._replay = captured(partial(_step, self.attention, self._tokens, self.logits), tokens.device)
        else:
            self._replay()
        self.attention.step.positions.add_(advance)
        return self.logits

    def pages_fetched(self) -> int:
        return int(sum(pool.fetched.sum() for pool in self.pools))


def _step(attention: Decode, tokens: Tensor, logits: Tensor) -> None:
    """It needs no word from the host. Nor does it refer to the decoder, which can thus be freed at once."""
    logits.copy_(attention.weights.logits(attention.kernels, forward(attention, tokens)))
