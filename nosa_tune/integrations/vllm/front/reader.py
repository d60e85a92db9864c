"""Our attention for one long chunk, on keys and values that are gathered from vLLM's cache."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from nosa_tune.attention.backend import Backend, Context, aligned
from nosa_tune.dispatch.dispatcher import Dispatcher
from nosa_tune.dispatch.kernels import Kernels
from nosa_tune.engine.warming import compiling
from nosa_tune.integrations.vllm.front.division import Limits
from nosa_tune.integrations.vllm.plans import WithTemplates, key_buckets
from nosa_tune.kernel_templates.attention.softmax import new_tally
from nosa_tune.kernel_templates.cache.batch import Batch, Piece
from nosa_tune.kernel_templates.cache.repage import ForeignCache, Repage, new_target
from nosa_tune.kernel_templates.workload import Workload
from nosa_tune.utils.buckets import bucket


class PagedChunk(NamedTuple):
    """What all layers need to know of one chunk."""

    batch: Batch
    page_table: Tensor  # [pages] int32, into vLLM's cache


class Reader:
    """Attends for all layers that have the same heads.

    They take turns with one buffer, which holds one sequence's keys and values.
    """

    def __init__(
        self,
        backend: Backend,
        heads: Workload,
        limits: Limits,
        most_queries: int,
        dispatcher: Dispatcher,
        device: torch.device,
    ) -> None:
        self.limits = limits
        self.device = device
        self._backend = backend
        self._heads = heads
        self._most_queries = most_queries
        self._dispatcher = dispatcher
        self._kernels = cache(self._plan)
        self._gathered = new_target(replace(heads, keys=limits.most_keys), device)
        self.tally = new_tally(device)

    def attend(
        self, q: Tensor, cache: ForeignCache, request: PagedChunk, scale: float, out: Tensor
    ) -> None:
        keys = request.batch.pieces[0].stop
        kernels = self._kernels(bucket(keys))
        kernels[Repage](cache, request.page_table, keys, self._gathered)
        context = Context(kernels, self._gathered, scale, self.tally)
        self._backend.prefill(context, aligned(q), request.batch, out)

    def scratch_bytes(self) -> int:
        """Returns the most that `attend` allocates."""
        plan = self._kernels(bucket(self.limits.most_keys)).plan
        return self._backend.schedule.attention_bytes(
            plan.schedule, plan.workload, self._most_queries
        )

    def compile_ahead(self, cache_dtype: torch.dtype) -> None:
        """Compiles the kernels for every length.

        vLLM warms up with short prompts, so the first long one would otherwise stall the server.
        """
        heads = self._heads
        pages = torch.empty(
            2, heads.kv_heads, 16, 2 * heads.head_dim, dtype=cache_dtype, device=self.device
        )
        scale = torch.ones(heads.kv_heads, dtype=torch.float32, device=self.device)
        cache = (
            ForeignCache(pages) if cache_dtype == heads.dtype else ForeignCache(pages, scale, scale)
        )
        queries = self.limits.least_queries
        q = torch.empty(
            queries, heads.q_heads, heads.head_dim, dtype=heads.dtype, device=self.device
        )
        with compiling(self.device):
            for keys in key_buckets(self.limits.least_keys, self.limits.most_keys):
                stop = min(keys, self.limits.most_keys)
                batch = Batch((Piece(0, stop - queries, stop),), self.device)
                request = PagedChunk(batch, self._gathered.block_table)
                self.attend(q, cache, request, scale=1.0, out=torch.empty_like(q))

    def _plan(self, keys: int) -> Kernels:
        workload = replace(self._heads, queries=min(bucket(self._most_queries), keys), keys=keys)
        with_gathering = WithTemplates(self._backend, prefill=(Repage,))
        plan = self._dispatcher.plan(workload, with_gathering, offload=False)
        return Kernels.on(plan, self.device)
