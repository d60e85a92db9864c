"""Fetching the pages that the pool lacks. Only the GPU knows which they are, so the copy engine is of no use."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from nosa_tune.kernel_templates.cache.batch import upload
from nosa_tune.kernel_templates.cache.layout import BLOCK_TOKENS
from nosa_tune.kernel_templates.cache.pinned import host_empty
from nosa_tune.kernel_templates.cache.transfer import move_pages
from nosa_tune.kernel_templates.decode.examples import StepTemplate
from nosa_tune.kernel_templates.examples import randn
from nosa_tune.kernel_templates.template import Arguments, Config, Cost
from nosa_tune.kernel_templates.workload import Workload


@dataclass(frozen=True)
class FetchConfig(Config):
    programs: Literal[8, 16, 32, 64, 128] = 32
    chunk_kib: Literal[4, 8, 16] = 16
    warps: Literal[4, 8] = 8


class FetchPages(StepTemplate):
    """`GatherPages`' kernel, on the first `count` rows of a route that `Admit` wrote."""

    name = "fetch_pages"
    config = FetchConfig
    depends_on = ("kv_heads", "head_dim", "budget", "batch")
    crosses_pcie = True

    def launch(self, config: FetchConfig, source: Tensor, target: Tensor, route: Tensor, count: Tensor) -> None:
        page_size, chunk = source[0].numel(), config.chunk_kib * 1024 // source.itemsize
        move_pages[(config.programs,)](
            source, target, route, count, page_size, chunk, num_warps=config.warps, enable_fp_fusion=True
        )

    def reference(self, source: Tensor, target: Tensor, route: Tensor, count: Tensor) -> None:
        sources, targets = route[: int(count)].unbind(1)
        target[targets] = source[sources.cpu()].to(target.device)

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        pages = 2 * _misses(workload)
        target = randn(workload, device, pages, 2, BLOCK_TOKENS, workload.head_dim)
        source = host_empty(tuple(target.shape), workload.dtype, device).copy_(target)
        route = np.stack([np.random.default_rng(seed).permutation(pages) for seed in (0, 1)], 1)
        return source, target, upload(route, device), upload(np.array([pages // 2], np.int32), device)

    def overwrites(self, arguments: Arguments) -> list[Tensor]:
        return [arguments[1]]

    def cost(self, workload: Workload) -> Cost:
        return Cost(flops=0, bytes=_misses(workload) * 2 * BLOCK_TOKENS * workload.head_dim * workload.dtype.itemsize)


def _misses(workload: Workload) -> int:
    """In a bad step: every pick by query score."""
    return workload.batch * workload.kv_heads * max(workload.budget.tail, 1)
