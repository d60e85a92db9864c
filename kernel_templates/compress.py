"""Compression: the mean key of each window, and the importance of each block."""

from dataclasses import dataclass
from typing import Literal

import torch
import triton
import triton.language as tl
from torch import Tensor

from nosa_tune.kernel_templates.batch import Batch, Piece, load_query_block
from nosa_tune.kernel_templates.examples import random_cache
from nosa_tune.kernel_templates.layout import (
    BLOCK,
    PER_BLOCK,
    STRIDE,
    STRIDE_TOKENS,
    WINDOW,
    WINDOW_TOKENS,
    WINDOWS_PER_BLOCK,
    LayerKV,
    windows_seen,
)
from nosa_tune.kernel_templates.scoring.pooling import pool
from nosa_tune.kernel_templates.template import Arguments, Config, Cost, Template
from nosa_tune.kernel_templates.workload import Workload


@dataclass(frozen=True)
class CompressConfig(Config):
    channels: Literal[16, 32, 64] = 32
    warps: Literal[1, 2, 4, 8] = 1


@triton.jit
def block_importance(
    bias: tl.tensor, first_block: tl.tensor, block: tl.tensor, head: tl.tensor, KV_HEADS: tl.constexpr
) -> tl.tensor:
    """The largest mean bias among the five windows that touch a block."""
    nth = tl.minimum(tl.arange(0, 2 * PER_BLOCK), PER_BLOCK)[:, None]
    token = tl.maximum(block * PER_BLOCK - 1 + nth, 0) * STRIDE + tl.arange(0, WINDOW)[None, :]
    biases = tl.load(bias + ((first_block + token // BLOCK) * KV_HEADS + head) * BLOCK + token % BLOCK)
    return tl.max(tl.sum(biases, 1)) / WINDOW


@triton.jit(do_not_specialize_on_alignment=["importance"])
def _compress(
    pages: tl.tensor, bias: tl.tensor, windows: tl.tensor, importance: tl.tensor, table: tl.tensor,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """One program: CHANNELS channels of the four windows that end in one query block, for one KV head."""
    _, position, count, first_block = load_query_block(table, tl.program_id(0))
    head, own, length = tl.program_id(1), position // BLOCK, position + count
    window = own * PER_BLOCK - 1 + tl.arange(0, PER_BLOCK)[:, None]
    complete = (window >= 0) & (window * STRIDE + WINDOW <= length)
    token = window * STRIDE + tl.arange(0, WINDOW)[None, :]
    page = (first_block + token // BLOCK).to(tl.int64) * KV_HEADS + head
    channel = tl.program_id(2) * CHANNELS + tl.arange(0, CHANNELS)
    keys = tl.load(pages + ((page * 2 * BLOCK + token % BLOCK) * DIM)[:, :, None] + channel, complete[:, :, None], 0.0)
    at = ((first_block * PER_BLOCK + window).to(tl.int64) * KV_HEADS + head) * DIM + channel[None, :]
    tl.store(windows + at, tl.sum(keys.to(tl.float32), 1) / WINDOW, complete)

    # The last of a block's five windows ends in the next block, so this program finishes the previous block's.
    if (tl.program_id(2) == 0) & (own > 0) & (length >= own * BLOCK + STRIDE):
        finished = block_importance(bias, first_block, own - 1, head, KV_HEADS)
        tl.store(importance + (first_block + own - 1) * KV_HEADS + head, finished)


class Compress(Template):
    """Brings `kv.windows` and `kv.importance` up to date with the batch's tokens, whose keys are in `kv` already."""

    name = "compress"
    config = CompressConfig
    depends_on = ("kv_heads", "head_dim", "tokens")

    def launch(self, config: CompressConfig, kv: LayerKV, batch: Batch) -> None:
        _compress[(len(batch.table), kv.heads, kv.head_dim // config.channels)](
            kv.pages, kv.bias, kv.windows, kv.importance, batch.table,
            kv.heads, kv.head_dim, config.channels, num_warps=config.warps, enable_fp_fusion=True,
        )  # fmt: skip

    def reference(self, kv: LayerKV, batch: Batch) -> None:
        for first_block, start, stop in batch.pieces:
            if windows_seen(stop) == windows_seen(start):
                continue
            k, _, bias = kv.read(first_block, stop)
            mean_keys, mean_bias = (x.float().unfold(0, WINDOW_TOKENS, STRIDE_TOKENS).mean(-1) for x in (k, bias))
            new = slice(windows_seen(start), windows_seen(stop))
            kv.windows[first_block * WINDOWS_PER_BLOCK :][new] = mean_keys[new]
            finished = slice(new.start // WINDOWS_PER_BLOCK, new.stop // WINDOWS_PER_BLOCK)
            kv.importance[first_block:][finished] = pool(mean_bias.T, finished.stop).T[finished]

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        batch = Batch((Piece(0, 75, 75 + workload.tokens),), device)
        return random_cache(workload, batch), batch

    def overwrites(self, arguments: Arguments) -> list[Tensor]:
        kv: LayerKV = arguments[0]
        return [kv.windows, kv.importance]

    def cost(self, workload: Workload) -> Cost:
        elements = workload.tokens * workload.kv_heads * workload.head_dim
        return Cost(flops=2 * elements, bytes=elements * workload.dtype.itemsize * (1 + 1 / STRIDE_TOKENS))
