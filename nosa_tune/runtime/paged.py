"""One layer's sparse attention on its own, for keys and values that come from outside the runtime."""

import itertools
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from nosa_tune.basics.buckets import bucket
from nosa_tune.basics.gpu import Gpu, parse_device
from nosa_tune.dispatch.dispatcher import Dispatcher
from nosa_tune.dispatch.kernels import Kernels
from nosa_tune.kernel_templates.attention.softmax import new_tally
from nosa_tune.kernel_templates.batch import Batch, Piece
from nosa_tune.kernel_templates.budget import Budget
from nosa_tune.kernel_templates.compress import Compress
from nosa_tune.kernel_templates.layout import LayerKV, blocks_for, logit_scale
from nosa_tune.kernel_templates.workload import Workload
from nosa_tune.runtime.attention import attend_sparse
from nosa_tune.runtime.methods import sparse
from nosa_tune.runtime.options import check_length, parse_dtype
from nosa_tune.runtime.storage import with_room


class PagedKeys:
    """Sequences that can be added to. `like` is any tensor of keys [..., kv_heads, head_dim]."""

    def __init__(self, batch: int, like: Tensor) -> None:
        self._device = parse_device(like.device)
        self._layout = like.shape[-2], like.shape[-1], parse_dtype(like.dtype, self._device), self._device
        self._kv, self._firsts = LayerKV.empty(0, *self._layout), [0] * (batch + 1)
        self._lengths, self._compressed = [0] * batch, [0] * batch

    def append(self, k: Tensor, v: Tensor, cis: Tensor | None, counts: Sequence[int]) -> None:
        """Takes packed tokens: so many for each sequence."""
        held, lengths = self._lengths, [check_length(a + b) for a, b in zip(self._lengths, counts, strict=True)]
        if any(
            blocks_for(n) > stop - first
            for n, (first, stop) in zip(lengths, itertools.pairwise(self._firsts), strict=True)
        ):
            firsts = list(itertools.accumulate((blocks_for(with_room(n)) for n in lengths), initial=0))
            kv = LayerKV.empty(firsts[-1], *self._layout)
            for old, new, count in zip(self._firsts, firsts, map(blocks_for, held), strict=False):
                kv.blocks(new, new + count).copy_(self._kv.blocks(old, old + count))
            self._kv, self._firsts = kv, firsts
        self._lengths = lengths
        if len(k):
            self._kv.write(self._batch_from(held).slots, k, v, cis)

    def attend(self, q: Tensor, counts: Sequence[int], budget: Budget, scale: float | None) -> Tensor:
        """For the packed queries of each sequence's last so many tokens."""
        if not len(q):
            return torch.empty_like(q)
        (kv_heads, head_dim, dtype, device), width = self._layout, q[0].numel()
        workload = Workload(
            hidden=width,  # only to find the schedule of a similar model
            mlp=4 * width,
            q_heads=q.shape[1],
            kv_heads=kv_heads,
            head_dim=head_dim,
            dtype=dtype,
            budget=budget,
            batch=bucket(len(counts)),
            queries=bucket(max(counts)),
            keys=bucket(max(self._lengths)),
        )
        kernels = Kernels.on(_dispatcher(Gpu.of(device)).plan(workload, sparse.METHOD, False), device)
        kernels[Compress](self._kv, self._batch_from(self._compressed))
        self._compressed = self._lengths
        if not q.is_contiguous() or q.data_ptr() % 16:
            q = q.clone(memory_format=torch.contiguous_format)
        batch = self._batch_from([length - count for length, count in zip(self._lengths, counts, strict=True)])
        return attend_sparse(kernels, q, self._kv, batch, logit_scale(head_dim, scale), new_tally(device))

    def _batch_from(self, starts: Sequence[int]) -> Batch:
        return Batch(
            tuple(piece for piece in map(Piece, self._firsts, starts, self._lengths) if piece.tokens), self._device
        )


@cache
def _dispatcher(gpu: Gpu) -> Dispatcher:
    return Dispatcher.open(gpu)
