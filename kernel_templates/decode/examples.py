"""Realistic inputs that several decode templates share."""

from dataclasses import replace

import torch
from torch import Tensor

from nosa_tune.kernel_templates.cache.batch import Batch, Piece
from nosa_tune.kernel_templates.cache.view import BLOCK_TOKENS, PARTIAL_CHANNELS, KVView, blocks_for
from nosa_tune.kernel_templates.decode.step import Step
from nosa_tune.kernel_templates.examples import randn, random_cache
from nosa_tune.kernel_templates.template import Template
from nosa_tune.kernel_templates.workload import Workload


class StepTemplate(Template):
    phase = "decode"


def typical_positions(workload: Workload) -> list[int]:
    """Places the sequences near the end of the cache, and at different places in their blocks."""
    return [max(workload.keys - 1 - 48 * (index % 8), 0) for index in range(workload.batch)]


def typical_step(workload: Workload, device: torch.device) -> tuple[KVView, Step]:
    blocks = blocks_for(workload.keys)
    first_entries = [index * blocks for index in range(workload.batch)]
    kv = random_cache(workload, Batch((Piece(first_entries[-1], 0, workload.keys),), device))
    return kv, Step.at(typical_positions(workload), first_entries, blocks, device)


def with_partial_keys(workload: Workload, kv: KVView) -> tuple[KVView, Tensor]:
    """Gives the view InfiniGen's summaries, and makes channels [batch, kv_heads, head_dim, 32]."""
    device = kv.bias.device
    heads = workload.kv_heads
    channels = randn(workload, device, workload.batch, heads, workload.head_dim, PARTIAL_CHANNELS)
    keys = randn(workload, device, len(kv.k), heads, BLOCK_TOKENS, PARTIAL_CHANNELS)
    return replace(kv, summaries=keys), channels * workload.head_dim**-0.5


def cached_keys(workload: Workload) -> int:
    """Counts the keys of all sequences and KV heads."""
    return workload.batch * workload.kv_heads * workload.keys
