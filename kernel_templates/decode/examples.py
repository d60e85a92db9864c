"""Realistic inputs that several decode templates share."""

import torch

from nosa_tune.kernel_templates.batch import Batch, Piece
from nosa_tune.kernel_templates.decode.step import PartialKeys, Step
from nosa_tune.kernel_templates.examples import randn, random_cache
from nosa_tune.kernel_templates.layout import BLOCK_TOKENS, PARTIAL_CHANNELS, LayerKV, blocks_for
from nosa_tune.kernel_templates.template import Template
from nosa_tune.kernel_templates.workload import Workload


class StepTemplate(Template):
    phase = "decode"


def typical_positions(workload: Workload) -> list[int]:
    """Near the end of the cache, and at different places in their blocks."""
    return [max(workload.keys - 1 - 48 * (index % 8), 0) for index in range(workload.batch)]


def typical_step(workload: Workload, device: torch.device) -> tuple[LayerKV, Step]:
    blocks = blocks_for(workload.keys)
    first_blocks = [index * blocks for index in range(workload.batch)]
    kv = random_cache(workload, Batch((Piece(first_blocks[-1], 0, workload.keys),), device))
    return kv, Step.at(typical_positions(workload), first_blocks, blocks, device)


def random_partial_keys(workload: Workload, kv: LayerKV) -> PartialKeys:
    device, heads = kv.bias.device, workload.kv_heads
    channels = randn(workload, device, workload.batch, heads, workload.head_dim, PARTIAL_CHANNELS)
    keys = randn(workload, device, len(kv.pages), heads, BLOCK_TOKENS, PARTIAL_CHANNELS)
    return PartialKeys(keys, channels * workload.head_dim**-0.5)


def cached_keys(workload: Workload) -> int:
    """Over all sequences and KV heads."""
    return workload.batch * workload.kv_heads * workload.keys
