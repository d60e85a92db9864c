"""Compression: the mean key and the mean bias of each window."""

from dataclasses import dataclass
from typing import Literal

import torch
import triton
import triton.language as tl
from torch import Tensor

from nosa_tune.kernel_templates.cache.address import (
    BLOCK,
    PER_BLOCK,
    STRIDE,
    WINDOW,
    Strided,
    locate,
    strided,
    strided_if_any,
)
from nosa_tune.kernel_templates.cache.batch import Batch, Piece, load_query_block
from nosa_tune.kernel_templates.cache.rounding import round_heads, rounded
from nosa_tune.kernel_templates.cache.view import (
    BLOCK_TOKENS,
    STRIDE_TOKENS,
    WINDOW_TOKENS,
    WINDOWS_PER_BLOCK,
    KVView,
)
from nosa_tune.kernel_templates.examples import random_cache
from nosa_tune.kernel_templates.template import Arguments, Config, Cost, Template
from nosa_tune.kernel_templates.workload import Workload


@dataclass(frozen=True)
class CompressConfig(Config):
    channels: Literal[16, 32, 64] = 32
    warps: Literal[1, 2, 4, 8] = 1


@triton.jit
def window_tokens(
    homes: tl.tensor, own: tl.tensor, nth: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The tokens of the nth windows that end in a block: their homes, their places there, and
    whether they exist.
    """
    token = (nth - 1) * STRIDE + tl.arange(0, WINDOW)[None, :]
    home = tl.where(token < 0, tl.load(homes + tl.maximum(own - 1, 0)), tl.load(homes + own))
    return home, token & (BLOCK - 1), own * PER_BLOCK + nth + 0 * token > 0


@triton.jit
def mean_bias(biases: tl.tensor, exists: tl.tensor) -> tl.tensor:
    return tl.sum(tl.load(biases, exists, -float("inf")), 1, keep_dims=True) / WINDOW


@triton.jit
def sum_keys(keys: tl.tensor, units: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """Of [windows, 32, channels]. With pointers to their `units` the sums are rounded, which takes
    every channel.
    """
    if units is None:
        total = tl.sum(keys.to(tl.float32), 1)
    else:
        total = round_heads(tl.sum(keys * tl.load(units, exists, 0.0)[:, :, None], 1))
    return total


@triton.jit
def _compress(
    k: Strided,
    bias: Strided,
    windows: Strided,
    importance: Strided,
    units: Strided,
    block_table: tl.tensor,
    table: tl.tensor,
    CHANNELS: tl.constexpr,
) -> None:
    """One program: CHANNELS channels of the four windows that end in one query block, for one KV
    head.
    """
    _, position, count, first_entry = load_query_block(table, tl.program_id(0))
    head = tl.program_id(1)
    own = position // BLOCK
    nth = tl.arange(0, PER_BLOCK)[:, None]
    complete = own * BLOCK + (nth + 1) * STRIDE <= position + count
    own_home = tl.load(block_table + first_entry + own)
    home, place, exists = window_tokens(block_table + first_entry, own, nth)
    channel = tl.program_id(2) * CHANNELS + tl.arange(0, CHANNELS)
    keys = tl.load(
        locate(k, home, head, place)[:, :, None] + channel, (complete & exists)[:, :, None], 0.0
    )
    target = locate(windows, own_home, head, nth) + channel[None, :]
    total = sum_keys(keys, None if units is None else locate(units, home, head, place), exists)
    tl.store(target, total / WINDOW, complete)
    if tl.program_id(2) == 0:
        tl.store(
            locate(importance, own_home, head, nth),
            mean_bias(locate(bias, home, head, place), exists),
            complete,
        )


class Compress(Template):
    """Brings `kv.windows` and `kv.importance` up to date with the batch's tokens, whose keys are in
    `kv` already.
    """

    name = "compress"
    config = CompressConfig
    depends_on = ("kv_heads", "head_dim", "attention_bits", "tokens")

    def launch(self, config: CompressConfig, kv: KVView, batch: Batch) -> None:
        channels = config.channels if kv.units is None else kv.head_dim
        _compress[(len(batch.table), kv.heads, kv.head_dim // channels)](
            *map(strided, (kv.k, kv.bias, kv.windows, kv.importance)),
            strided_if_any(kv.units),
            kv.block_table,
            batch.table,
            channels,
            num_warps=min(config.warps * channels // config.channels, 8),
            enable_fp_fusion=True,
        )

    def reference(self, kv: KVView, batch: Batch) -> None:
        for first_entry, start, stop in batch.pieces:
            if start // STRIDE_TOKENS == stop // STRIDE_TOKENS:
                continue
            new = torch.arange(start // STRIDE_TOKENS, stop // STRIDE_TOKENS, device=batch.device)
            skipped = max(start // BLOCK_TOKENS - 1, 0)
            home = kv.block_table[first_entry + new // WINDOWS_PER_BLOCK]
            nth = new % WINDOWS_PER_BLOCK
            for source, target, none in (
                (kv.k, kv.windows, 0.0),
                (kv.bias, kv.importance, -torch.inf),
            ):
                rows = kv.read(source, first_entry + skipped, stop - skipped * BLOCK_TOKENS).float()
                means = (
                    torch.cat([rows[:STRIDE_TOKENS], rows])
                    .unfold(0, WINDOW_TOKENS, STRIDE_TOKENS)
                    .mean(-1)
                )
                means[0] = none
                means = rounded(means) if source is kv.k and kv.bits == 8 else means
                target[home, :, nth] = means[new - skipped * WINDOWS_PER_BLOCK].to(target.dtype)

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        batch = Batch((Piece(0, 75, 75 + max(workload.tokens, 5)),), device)
        return random_cache(workload, batch), batch

    def overwrites(self, arguments: Arguments) -> list[Tensor]:
        kv: KVView = arguments[0]
        return [kv.windows, kv.importance]

    def cost(self, workload: Workload) -> Cost:
        elements = workload.tokens * workload.kv_heads * workload.head_dim
        return Cost(
            flops=2 * elements, bytes=elements * workload.dtype.itemsize * (1 + 1 / STRIDE_TOKENS)
        )
