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
    physical_blocks: tl.tensor, own_block: tl.tensor, nth: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Finds the tokens of the nth windows that end in a block, as [windows, 32].

    Returns their physical blocks, their places in those, and whether they exist.
    """
    token = (nth - 1) * STRIDE + tl.arange(0, WINDOW)[None, :]
    physical_block = tl.where(
        token < 0,
        tl.load(physical_blocks + tl.maximum(own_block - 1, 0)),
        tl.load(physical_blocks + own_block),
    )
    place = token & (BLOCK - 1)
    exists = own_block * PER_BLOCK + nth + 0 * token > 0  # no window ends in the first 16 tokens
    return physical_block, place, exists


@triton.jit
def mean_bias(biases: tl.tensor, exists: tl.tensor) -> tl.tensor:
    return tl.sum(tl.load(biases, exists, -float("inf")), 1, keep_dims=True) / WINDOW


@triton.jit
def sum_keys(keys: tl.tensor, key_scales: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """Sums keys [windows, 32, channels] over each window.

    With pointers to `key_scales`, the sums are rounded to 8 bits, which needs every channel.
    """
    if key_scales is None:
        total = tl.sum(keys.to(tl.float32), 1)
    else:
        total = round_heads(tl.sum(keys * tl.load(key_scales, exists, 0.0)[:, :, None], 1))
    return total


@triton.jit
def _compress(
    k: Strided,
    bias: Strided,
    windows: Strided,
    importance: Strided,
    key_scales: Strided,
    block_table: tl.tensor,
    query_table: tl.tensor,
    CHANNELS: tl.constexpr,
) -> None:
    """One program: CHANNELS channels of a query block's four windows, for one KV head."""
    _, position, count, first_entry = load_query_block(query_table, tl.program_id(0))
    head = tl.program_id(1)
    own_block = position // BLOCK
    nth = tl.arange(0, PER_BLOCK)[:, None]
    complete = own_block * BLOCK + (nth + 1) * STRIDE <= position + count
    own_physical = tl.load(block_table + first_entry + own_block)
    physical_block, place, exists = window_tokens(block_table + first_entry, own_block, nth)
    channel = tl.program_id(2) * CHANNELS + tl.arange(0, CHANNELS)
    keys = tl.load(
        locate(k, physical_block, head, place)[:, :, None] + channel,
        (complete & exists)[:, :, None],
        0.0,
    )
    target = locate(windows, own_physical, head, nth) + channel[None, :]
    total = sum_keys(
        keys,
        None if key_scales is None else locate(key_scales, physical_block, head, place),
        exists,
    )
    tl.store(target, total / WINDOW, complete)
    if tl.program_id(2) == 0:
        tl.store(
            locate(importance, own_physical, head, nth),
            mean_bias(locate(bias, physical_block, head, place), exists),
            complete,
        )


class Compress(Template):
    """Brings `kv.windows` and `kv.importance` up to date with the batch's stored keys."""

    name = "compress"
    config = CompressConfig
    depends_on = ("kv_heads", "head_dim", "attention_bits", "tokens")

    def launch(self, config: CompressConfig, kv: KVView, batch: Batch) -> None:
        channels = config.channels if kv.key_scales is None else kv.head_dim
        _compress[(len(batch.query_table), kv.heads, kv.head_dim // channels)](
            k=strided(kv.k),
            bias=strided(kv.bias),
            windows=strided(kv.windows),
            importance=strided(kv.importance),
            key_scales=strided_if_any(kv.key_scales),
            block_table=kv.block_table,
            query_table=batch.query_table,
            CHANNELS=channels,
            num_warps=min(config.warps * channels // config.channels, 8),
            enable_fp_fusion=True,
        )

    def reference(self, kv: KVView, batch: Batch) -> None:
        for first_entry, start, stop in batch.pieces:
            if start // STRIDE_TOKENS == stop // STRIDE_TOKENS:
                continue
            new_windows = torch.arange(
                start // STRIDE_TOKENS, stop // STRIDE_TOKENS, device=batch.device
            )
            skipped = max(start // BLOCK_TOKENS - 1, 0)
            physical_block = kv.block_table[first_entry + new_windows // WINDOWS_PER_BLOCK]
            nth = new_windows % WINDOWS_PER_BLOCK
            for source, target, first_value in (
                (kv.k, kv.windows, 0.0),
                (kv.bias, kv.importance, -torch.inf),
            ):
                rows = kv.read(source, first_entry + skipped, stop - skipped * BLOCK_TOKENS).float()
                padded = torch.cat([rows[:STRIDE_TOKENS], rows])
                means = padded.unfold(0, WINDOW_TOKENS, STRIDE_TOKENS).mean(-1)
                means[0] = first_value
                if source is kv.k and kv.bits == 8:
                    means = rounded(means)
                target[physical_block, :, nth] = means[
                    new_windows - skipped * WINDOWS_PER_BLOCK
                ].to(target.dtype)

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
