"""Moving pages between the GPU and pinned host memory, by the copy engine or by a kernel."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from nosa_tune.kernel_templates.cache.batch import upload
from nosa_tune.kernel_templates.cache.pinned import host_empty
from nosa_tune.kernel_templates.cache.view import blocks_for
from nosa_tune.kernel_templates.examples import page_bytes, random_pages
from nosa_tune.kernel_templates.template import Arguments, Config, Cost, Template
from nosa_tune.kernel_templates.workload import Workload
from nosa_tune.utils.gpu import Gpu


@dataclass(frozen=True, eq=False)
class Route:
    """Page `sources[i]` goes to page `targets[i]`."""

    sources: np.ndarray
    targets: np.ndarray
    device: torch.device

    @cached_property
    def table(self) -> Tensor:
        return upload(np.stack([self.sources, self.targets], 1), self.device)

    @cached_property
    def count(self) -> Tensor:
        return upload(np.array([len(self.sources)], np.int32), self.device)

    @cached_property
    def runs(self) -> list[tuple[int, int, int]]:
        """Each stretch of consecutive pages, as (source, target, count)."""
        breaks = np.flatnonzero((np.diff(self.sources) != 1) | (np.diff(self.targets) != 1)) + 1
        starts = np.r_[0, breaks]
        counts = np.diff(np.r_[0, breaks, len(self.sources)])
        return list(
            zip(
                self.sources[starts].tolist(),
                self.targets[starts].tolist(),
                counts.tolist(),
                strict=True,
            )
        )


@dataclass(frozen=True)
class TransferConfig(Config):
    mover: Literal["copy_engine", "kernel"] = "copy_engine"
    programs: Literal[4, 8, 16, 32] = 8
    chunk_kib: Literal[8, 16, 1024, 16384, 262144] = 16384  # per step of a program, or per copy

    def flaw(self, workload: Workload, gpu: Gpu) -> str | None:
        if self.mover == "kernel":
            return "the chunk does not fit the registers" if self.chunk_kib > 16 else None
        if self.chunk_kib < 1024:
            return "the copy engine needs large chunks"
        if self.programs != TransferConfig.programs:
            return "the copy engine has no programs"
        return None


@triton.jit
def move_pages(
    source: tl.tensor,
    target: tl.tensor,
    route: tl.tensor,
    count: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """A few programs take chunks in turn.

    They fill the PCIe link, and leave the rest to compute.
    """
    CHUNKS: tl.constexpr = PAGE_SIZE // CHUNK
    for step in range(tl.program_id(0), tl.load(count) * CHUNKS, tl.num_programs(0)):
        entry = route + step // CHUNKS * 2
        within = step % CHUNKS * CHUNK + tl.arange(0, CHUNK)
        to = target + tl.load(entry + 1) * PAGE_SIZE + within
        tl.store(to, tl.load(source + tl.load(entry) * PAGE_SIZE + within))


def page_and_chunk(pages: Tensor, chunk_kib: int) -> tuple[int, int]:
    """Returns `move_pages`' PAGE_SIZE and CHUNK, in elements.

    A page with K in 8 bits is no power of two, so its chunks may have to be smaller.
    """
    page_size = pages[0].numel()
    return page_size, math.gcd(page_size, chunk_kib * 1024 // pages.itemsize)


class Transfer(Template):
    """Copies a route's pages from `source` to `target`, both [pages, *page_shape]."""

    config = TransferConfig
    depends_on = ("kv_heads", "head_dim", "attention_bits", "keys")
    stream = "background"
    crosses_pcie = True

    def launch(self, config: TransferConfig, source: Tensor, target: Tensor, route: Route) -> None:
        if config.mover == "kernel":
            page_size, chunk = page_and_chunk(source, config.chunk_kib)
            move_pages[(config.programs,)](
                source=source,
                target=target,
                route=route.table,
                count=route.count,
                PAGE_SIZE=page_size,
                CHUNK=chunk,
                num_warps=8,
                enable_fp_fusion=True,
            )
            return
        at_a_time = config.chunk_kib * 1024 // source[0].nbytes
        for source_page, target_page, count in route.runs:
            sources = source[source_page : source_page + count].split(at_a_time)
            targets = target[target_page : target_page + count].split(at_a_time)
            for source_chunk, target_chunk in zip(sources, targets, strict=True):
                target_chunk.copy_(source_chunk, non_blocking=True)

    def reference(self, source: Tensor, target: Tensor, route: Route) -> None:
        pages = source[torch.from_numpy(route.sources)]
        target[torch.from_numpy(route.targets)] = pages.to(target.device)

    def starting_points(self) -> list[Config]:
        return [TransferConfig(), TransferConfig(mover="kernel", chunk_kib=16)]

    def overwrites(self, arguments: Arguments) -> list[Tensor]:
        return [arguments[1]]

    def cost(self, workload: Workload) -> Cost:
        return Cost(flops=0, bytes=_pages(workload) * page_bytes(workload))


class StorePages(Transfer):
    """One sequence's layer goes to the host while the next layer computes."""

    name = "store_pages"

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        on_gpu, on_host, pages = _buffers(workload, device)
        return on_gpu, on_host, Route(pages, pages, device)


class GatherPages(Transfer):
    """Scattered pages come back from the host."""

    name = "gather_pages"

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        on_gpu, on_host, pages = _buffers(workload, device)
        on_host.copy_(on_gpu)
        scattered = np.random.default_rng(0).permutation(pages)
        return on_host, on_gpu, Route(scattered, pages, device)


def _pages(workload: Workload) -> int:
    return blocks_for(workload.keys) * workload.kv_heads


def _buffers(workload: Workload, device: torch.device) -> tuple[Tensor, Tensor, np.ndarray]:
    on_gpu = random_pages(workload, device, _pages(workload))
    on_host = host_empty(tuple(on_gpu.shape), workload.dtype, device)
    return on_gpu, on_host, np.arange(len(on_gpu))
