"""The forward pass of one step, and the state that its CUDA graph reads."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from nosa_tune.dispatch.plan import Kernels
from nosa_tune.kernel_templates.decode.step import RECENT_BLOCKS, Pool, Step
from nosa_tune.kernel_templates.layout import blocks_for
from nosa_tune.runtime.decode.methods import STEP_METHODS, StepMethod
from nosa_tune.runtime.engine import Engine
from nosa_tune.runtime.graphs import captured
from nosa_tune.runtime.storage import Storage


def pool_slots(engine: Engine, longest: int, pool_blocks: int | None) -> int:
    """For each layer, sequence and KV head, when the sequences will have at most `longest` tokens."""
    if not engine.offload or engine.method == "dense":
        return 0
    return min(pool_blocks or engine.budget.total, max(blocks_for(longest), RECENT_BLOCKS))


class Decoder:
    """Appends up to `steps` tokens to each sequence in a storage, whose `lengths` are the caller's to update."""

    def __init__(
        self, engine: Engine, kernels: Kernels, storage: Storage, steps: int, pool_blocks: int | None = None
    ) -> None:
        device, final = engine.device, [length + steps for length in storage.lengths]
        storage.reserve(final, partial_keys=engine.method == "infinigen")
        step = Step.at(storage.lengths, storage.first_blocks[:-1], blocks_for(max(final)), device)
        slots = pool_slots(engine, max(final), pool_blocks)
        self.pools = [Pool.empty(kv, step, slots) for kv in storage.layers] if slots else []
        for pool, kv in zip(self.pools, storage.layers, strict=False):
            pool.load_recent(kv, storage.first_blocks, storage.lengths)

        self._forward = _Forward(STEP_METHODS[engine.method](engine, kernels, storage, step, self.pools))
        self._replay: Callable[[], object] | None = None
        self.logits = self._forward.logits  # of the latest step

    def __call__(self, tokens: Tensor, advance: Tensor | bool = True) -> Tensor:
        """Queues a step, and returns its logits [batch, vocab], which the next step overwrites.

        A sequence that does not `advance` only writes past its end, where nothing has any meaning.
        """
        forward = self._forward
        forward.tokens.copy_(tokens)
        if self._replay is None:
            self._replay = captured(forward, tokens.device)
        else:
            self._replay()
        forward.method.step.positions.add_(advance)
        return self.logits

    def pages_fetched(self) -> int:
        return int(sum(pool.fetched.sum() for pool in self.pools))


class _Forward:
    """From `tokens` to `logits`, with no word from the host."""

    def __init__(self, method: StepMethod) -> None:
        self.method, batch, device = method, len(method.step), method.storage.device
        self.tokens = torch.zeros(batch, dtype=torch.int64, device=device)
        self.logits = torch.empty(batch, method.shape.vocab, device=device)
        self._rotation = method.shape.rope.on(device)

    def __call__(self) -> None:
        method = self.method
        weights, kernels, shape, step = method.weights, method.kernels, method.shape, method.step
        x, rotation = F.embedding(self.tokens, weights.embedding), self._rotation(step.positions)
        for index, (layer, kv) in enumerate(zip(weights.layers, method.storage.layers, strict=False)):
            normed = kernels.rms_norm(x, layer.attention_norm, shape.eps)
            heads = method.project(index, normed).unflatten(1, (-1, shape.head_dim))
            held = method.pool(index), method.partial_keys(index)
            q, forecasts = kernels.append(heads, rotation, layer.delta, layer.gain, kv, step, shape.q_heads, *held)
            x.addmm_(method.attend(index, q, forecasts).flatten(1), layer.output.T)
            normed = kernels.rms_norm(x, layer.mlp_norm, shape.eps)
            x.addmm_(kernels.gate_up(normed, layer.gate_up), layer.down.T)
        self.logits.copy_(F.linear(kernels.rms_norm(x, weights.norm, shape.eps), weights.lm_head))
