"""The mean key of each run and of each block. A *run* is 8 consecutive tokens.

They are stored in nine *planes*: every block's first run, then every block's second run, and so on.
The last plane has the whole blocks' means.
"""

from dataclasses import dataclass
from typing import Literal

import torch
import triton
import triton.language as tl
from torch import Tensor

from nosa_tune.kernel_templates.cache.address import Strided, locate, strided, strided_if_any
from nosa_tune.kernel_templates.cache.batch import Batch
from nosa_tune.kernel_templates.cache.view import BLOCK_TOKENS, KVView, blocks_for
from nosa_tune.kernel_templates.examples import random_cache, typical_batch
from nosa_tune.kernel_templates.template import Arguments, Config, Cost, Template
from nosa_tune.kernel_templates.workload import Workload

RUN_TOKENS = 8
RUNS_PER_BLOCK = BLOCK_TOKENS // RUN_TOKENS
PLANES = RUNS_PER_BLOCK + 1
RUN = tl.constexpr(RUN_TOKENS)
BLOCK_RUNS = tl.constexpr(RUNS_PER_BLOCK)


@dataclass(frozen=True)
class RunMeansConfig(Config):
    warps: Literal[1, 2, 4, 8] = 2


@triton.jit(do_not_specialize=["first_entry", "entries"])
def _run_means(
    k: Strided,
    key_scales: Strided,
    block_table: tl.tensor,
    means: tl.tensor,
    first_entry: int,
    entries: tl.int64,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """One program: one page of one head."""
    entry = first_entry + tl.program_id(0)
    head = tl.program_id(1)
    physical_block = tl.load(block_table + entry)
    run = tl.arange(0, BLOCK_RUNS)[:, None]
    token = run * RUN + tl.arange(0, RUN)[None, :]
    channel = tl.arange(0, DIM)

    # [runs, tokens, DIM]
    keys = tl.load(locate(k, physical_block, head, token)[:, :, None] + channel).to(tl.float32)
    if key_scales is not None:
        keys *= tl.load(locate(key_scales, physical_block, head, token))[:, :, None]
    by_run = tl.sum(keys, 1) / RUN
    plane_size = entries * KV_HEADS * DIM
    first_plane = means + (entry.to(tl.int64) * KV_HEADS + head) * DIM + channel
    tl.store(first_plane[None, :] + run * plane_size, by_run)
    tl.store(first_plane + BLOCK_RUNS * plane_size, tl.sum(by_run, 0) / BLOCK_RUNS)


class RunMeans(Template):
    """Returns [planes, entries, kv_heads, head_dim], in the block table's order.

    Only the complete blocks of the batch's sequences are specified.
    """

    name = "run_means"
    config = RunMeansConfig
    depends_on = ("kv_heads", "head_dim", "attention_bits", "keys")

    def launch(self, config: RunMeansConfig, kv: KVView, batch: Batch) -> Tensor:
        means = _new_means(kv, batch)
        first_entry = min(piece.first_entry for piece in batch.pieces)
        entries = means.shape[1]
        _run_means[entries - first_entry, kv.heads](
            k=strided(kv.k),
            key_scales=strided_if_any(kv.key_scales),
            block_table=kv.block_table,
            means=means,
            first_entry=first_entry,
            entries=entries,
            KV_HEADS=kv.heads,
            DIM=kv.head_dim,
            num_warps=config.warps,
            enable_fp_fusion=True,
        )
        return means

    def reference(self, kv: KVView, batch: Batch) -> Tensor:
        means = _new_means(kv, batch).fill_(torch.nan)
        for piece in batch.pieces:
            blocks = piece.stop // BLOCK_TOKENS
            entries = slice(piece.first_entry, piece.first_entry + blocks)
            keys = kv.read(kv.k, piece.first_entry, blocks * BLOCK_TOKENS)
            by_run = keys.float().unflatten(0, (blocks, RUNS_PER_BLOCK, RUN_TOKENS)).mean(2)
            means[:RUNS_PER_BLOCK, entries] = by_run.transpose(0, 1)
            means[RUNS_PER_BLOCK, entries] = by_run.mean(1)
        return means

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        last_token = typical_batch(workload, device).pieces[0]._replace(start=workload.keys - 1)
        batch = Batch((last_token,), device)
        return random_cache(workload, batch), batch

    def cost(self, workload: Workload) -> Cost:
        elements = workload.keys * workload.kv_heads * workload.head_dim
        key_bytes = 1 if workload.attention_bits == 8 else workload.dtype.itemsize
        mean_bytes = workload.dtype.itemsize * PLANES / BLOCK_TOKENS
        return Cost(flops=elements, bytes=elements * (key_bytes + mean_bytes))


def _new_means(kv: KVView, batch: Batch) -> Tensor:
    entries = max(piece.first_entry + blocks_for(piece.stop) for piece in batch.pieces)
    return kv.v.new_empty(PLANES, entries, kv.heads, kv.head_dim, device=batch.device)
