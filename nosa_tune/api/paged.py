"""One layer's sparse attention on its own, for keys and values from outside the runtime."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from nosa_tune.api.options import parse_dtype
from nosa_tune.attention import SPARSE
from nosa_tune.attention.backend import Backend, Context, aligned
from nosa_tune.dispatch.dispatcher import Dispatcher
from nosa_tune.dispatch.kernels import Kernels
from nosa_tune.engine.methods.method import summary_parts
from nosa_tune.kernel_templates.attention.softmax import new_tally
from nosa_tune.kernel_templates.cache.batch import Batch, Piece
from nosa_tune.kernel_templates.cache.view import logit_scale
from nosa_tune.kernel_templates.selection.budget import Budget
from nosa_tune.kernel_templates.workload import Workload
from nosa_tune.kv_cache.storage import Layout, Storage
from nosa_tune.utils.arguments import check_length
from nosa_tune.utils.buckets import bucket
from nosa_tune.utils.gpu import Gpu, parse_device


class PagedKeys:
    """Sequences that can be added to. `like` is any tensor of keys [..., kv_heads, head_dim]."""

    def __init__(self, batch: int, like: Tensor, backend: Backend = SPARSE) -> None:
        device = parse_device(like.device)
        dtype = parse_dtype(like.dtype, device)
        kv_heads, head_dim = like.shape[-2:]
        extras = summary_parts(backend, kv_heads, head_dim, dtype)
        self._backend = backend
        self._storage = Storage(Layout(1, kv_heads, head_dim, dtype, device, extras=extras), batch)
        self._summarised = [0] * batch

    def append(self, k: Tensor, v: Tensor, cis: Tensor | None, counts: Sequence[int]) -> None:
        """Adds packed tokens, `counts` for each sequence."""
        storage = self._storage
        held = self._storage.lengths
        lengths = [check_length(length + count) for length, count in zip(held, counts, strict=True)]
        storage.reserve(lengths)
        storage.lengths = lengths
        if len(k):
            storage.view(0).write(self._batch_from(held).slots, k, v, cis)

    def attend(
        self, q: Tensor, counts: Sequence[int], budget: Budget, scale: float | None
    ) -> Tensor:
        """Attends with the packed queries of each sequence's last `counts` tokens."""
        if not len(q):
            return torch.empty_like(q)
        backend = self._backend
        layout = self._storage.layout
        lengths = self._storage.lengths
        device = self._storage.device
        workload = Workload(
            q_heads=q.shape[1],
            kv_heads=layout.kv_heads,
            head_dim=layout.head_dim,
            dtype=layout.dtype,
            budget=budget,
            batch=bucket(len(counts)),
            queries=bucket(max(counts)),
            keys=bucket(max(lengths)),
        )
        plan = _dispatcher(Gpu.of(device)).plan(workload, backend, offload=False)
        kernels = Kernels.on(plan, device)
        context = Context(
            kernels, self._storage.view(0), logit_scale(layout.head_dim, scale), new_tally(device)
        )
        backend.summarise(context, self._batch_from(self._summarised))
        self._summarised = lengths
        out = backend.prefill(context, aligned(q), self.last_tokens(counts), q.new_empty(q.shape))
        return out.contiguous()

    def last_tokens(self, counts: Sequence[int]) -> Batch:
        return self._batch_from(
            [length - count for length, count in zip(self._storage.lengths, counts, strict=True)]
        )

    def _batch_from(self, starts: Sequence[int]) -> Batch:
        pieces = map(Piece, self._storage.first_entries, starts, self._storage.lengths)
        return Batch(tuple(piece for piece in pieces if piece.tokens), self._storage.device)


@cache
def _dispatcher(gpu: Gpu) -> Dispatcher:
    return Dispatcher.open(gpu)
