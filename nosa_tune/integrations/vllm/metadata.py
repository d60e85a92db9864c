"""From vLLM's description of a batch to ours, once for all layers.

Nothing here waits for the GPU.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)

from nosa_tune.attention.backend import Backend, Context
from nosa_tune.dispatch.dispatcher import Dispatcher
from nosa_tune.dispatch.kernels import Kernels
from nosa_tune.engine.warming import compiling
from nosa_tune.integrations.vllm.graphs import HOST_BOUND_TOKENS
from nosa_tune.integrations.vllm.pages import values_per_token, view_of
from nosa_tune.integrations.vllm.plans import WithTemplates, key_buckets, with_fewest_launches
from nosa_tune.integrations.vllm.settings import Settings
from nosa_tune.kernel_templates.attention.softmax import new_tally
from nosa_tune.kernel_templates.cache.batch import Batch, Piece
from nosa_tune.kernel_templates.cache.rope_cis import RopeCis
from nosa_tune.kernel_templates.cache.view import BLOCK_TOKENS, blocks_for
from nosa_tune.kernel_templates.decode.append import Append
from nosa_tune.kernel_templates.decode.step import Step
from nosa_tune.utils.buckets import bucket
from nosa_tune.utils.gpu import Gpu

Tokens = TypeVar("Tokens", Batch, Step)
SHORTEST_PLAN = 4096  # keys. Shorter prompts share its plan, so that there is less to compile.


@dataclass(frozen=True)
class Phase(Generic[Tokens]):
    """The requests that have one new token each, or those that have more."""

    rows: slice  # of q
    tokens: Tokens
    block_table: Tensor
    rotation: Tensor | None
    kernels: Kernels


@dataclass(frozen=True)
class Metadata:
    backend: Backend
    decode: Phase[Step] | None
    prefills: list[Phase[Batch]]
    tally: Tensor


class Builder(AttentionMetadataBuilder):
    """Describes each batch for our layers.

    A graph replays the addresses that it captured, so a step's description is copied into buffers
    that stay.
    """

    _cudagraph_support = AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE
    reorder_batch_threshold = 1  # requests with one new token come first

    def __init__(
        self,
        kv_cache_spec: Any,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self.settings = Settings.of(vllm_config)
        scheduler = vllm_config.scheduler_config
        self.longest = vllm_config.model_config.max_model_len
        self.chunk = scheduler.max_num_batched_tokens
        self._dispatcher = Dispatcher.open(Gpu.of(device), self.settings.db)
        self._kernels = cache(self._plan)
        shortest_plan = self._kernels("prefill", SHORTEST_PLAN).plan
        self._short_kernels = Kernels.on(with_fewest_launches(shortest_plan), device)
        self._rotation_at = self.settings.rope and self.settings.rope.on(device)
        self._tally = new_tally(device)

        self._most_entries = self.settings.most_entries
        most_requests = max(
            scheduler.max_num_seqs, vllm_config.compilation_config.max_cudagraph_capture_size or 0
        )
        self._table = torch.zeros(
            most_requests, blocks_for(self.longest), dtype=torch.int32, device=device
        )
        self._first_entries = (
            torch.arange(most_requests, dtype=torch.int32, device=device) * self._table.shape[1]
        )
        self._positions = torch.zeros_like(self._first_entries)
        self._rotation = torch.zeros(
            most_requests, self.settings.workload.head_dim, dtype=torch.float32, device=device
        )
        if device.type == "cuda":
            self._compile_ahead()

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Metadata:
        common = common_attn_metadata
        counts = np.diff(common.query_start_loc_cpu[: common.num_reqs + 1].numpy())
        is_prefill = np.append(counts > 1, True)  # with a stop at the end
        steps = min(int(is_prefill.argmax()), common.num_actual_tokens)
        decode = self._decode(common, steps) if steps else None
        prefills = list(self._prefills(common, steps, counts))
        return Metadata(self.settings.backend, decode, prefills, self._tally)

    def _decode(self, common: CommonAttentionMetadata, count: int) -> Phase[Step]:
        """Describes the first `count` requests, which have one new token each.

        A request that only pads the batch has no tokens. It goes to vLLM's null block, which holds
        no one's.
        """
        lengths = common.seq_lens[:count]
        table = self._table[:count]
        positions = self._positions[:count]
        has_tokens = lengths[:, None] > 0
        torch.mul(common.block_table_tensor[:count, : table.shape[1]], has_tokens, out=table)
        torch.clamp(lengths - 1, min=0, out=positions)
        rotation = self._rotate(positions)
        if rotation is not None:
            rotation = self._rotation[:count].copy_(rotation)
        step = Step(positions, self._first_entries[:count], table.shape[1])
        return Phase(
            rows=slice(count),
            tokens=step,
            block_table=self._table.view(-1),
            rotation=rotation,
            kernels=self._kernels("decode", bucket(count)),
        )

    def _prefills(
        self, common: CommonAttentionMetadata, first: int, counts: np.ndarray
    ) -> Iterator[Phase[Batch]]:
        """Describes the requests from the `first` on.

        They come in as few parts as keep each part's block table within its scratch.
        """
        if not counts[first:].any():
            return
        lengths = common.seq_lens_cpu_upper_bound.tolist()
        pieces: list[Piece] = []
        block_tables: list[Tensor] = []
        first_row = first
        entries = 0
        for request in first + np.flatnonzero(counts[first:]):
            blocks = blocks_for(lengths[request])
            if entries + blocks > self._most_entries:
                yield self._prefill(first_row, pieces, block_tables)
                first_row += sum(piece.tokens for piece in pieces)
                pieces = []
                block_tables = []
                entries = 0
            pieces.append(Piece(entries, lengths[request] - int(counts[request]), lengths[request]))
            block_tables.append(common.block_table_tensor[request, :blocks])
            entries += blocks
        yield self._prefill(first_row, pieces, block_tables)

    def _prefill(
        self, first_row: int, pieces: list[Piece], block_tables: list[Tensor]
    ) -> Phase[Batch]:
        batch = Batch(tuple(pieces), self.device)
        keys = max(piece.stop for piece in pieces)
        if max(keys, batch.tokens) <= HOST_BOUND_TOKENS:
            kernels = self._short_kernels
        else:
            kernels = self._kernels("prefill", bucket(max(keys, SHORTEST_PLAN)))
        return Phase(
            rows=slice(first_row, first_row + batch.tokens),
            tokens=batch,
            block_table=torch.cat(block_tables),
            rotation=self._rotate(batch.positions),
            kernels=kernels,
        )

    def _rotate(self, positions: Tensor) -> Tensor | None:
        return self._rotation_at(positions, lambda: positions + 1) if self._rotation_at else None

    def _plan(self, phase: str, size: int) -> Kernels:
        """Returns the kernels for a step of `size` requests, or for a prefill of `size` keys."""
        if phase == "decode":
            workload = replace(
                self.settings.workload, phase="decode", batch=size, keys=bucket(self.longest)
            )
        else:
            workload = replace(
                self.settings.workload, queries=min(bucket(self.chunk), size), keys=size
            )
        with_writes = WithTemplates(self.settings.backend, prefill=(RopeCis,), decode=(Append,))
        plan = self._dispatcher.plan(workload, with_writes, offload=False)
        return Kernels.on(plan, self.device)

    def _compile_ahead(self) -> None:
        """Compiles the kernels for every length.

        vLLM warms up with short prompts, so the first long one would otherwise stall the server.
        """
        sizes = self.settings.workload
        backend = self.settings.backend
        summary = self.settings.summary
        page_shape = sizes.kv_heads, BLOCK_TOKENS, values_per_token(sizes.head_dim, summary)
        distinct_plans = {str(self._short_kernels.plan.choices): self._short_kernels}
        for keys in key_buckets(SHORTEST_PLAN, self.longest):
            kernels = self._kernels("prefill", keys)
            distinct_plans[str(kernels.plan.choices)] = kernels
        rehearsals = [
            (kernels, tokens)
            for kernels in distinct_plans.values()
            for tokens in backend.rehearsed_tokens(kernels)
        ]
        with compiling(self.device):
            for kernels, (held, count) in rehearsals:
                batch = Batch((Piece(0, held, held + count),), self.device)
                pages = self._rotation.new_empty(2, *page_shape, dtype=sizes.dtype)
                kv = view_of(pages, sizes.head_dim, self._table.new_zeros(batch.blocks), summary)
                q = kv.k.new_empty(count, sizes.q_heads, sizes.head_dim)
                context = Context(kernels, kv, 1.0, self._tally)
                backend.summarise(context, batch)
                backend.prefill(context, q, batch, torch.empty_like(q))
