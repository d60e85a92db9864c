"""A step's block scores from a forecast: one vector per KV head, made a layer early.

They read nothing that the step's own token adds, so they can run before their layer does.
"""

from dataclasses import dataclass
from typing import Literal

import torch
import triton
import triton.language as tl
from torch import Tensor

from nosa_tune.kernel_templates.cache.address import (
    BLOCK,
    CHANNELS,
    PER_BLOCK,
    STRIDE,
    Strided,
    locate,
    strided,
)
from nosa_tune.kernel_templates.cache.view import (
    BLOCK_TOKENS,
    STRIDE_TOKENS,
    WINDOWS_PER_BLOCK,
    KVView,
    pool,
)
from nosa_tune.kernel_templates.decode.examples import (
    StepTemplate,
    cached_keys,
    typical_step,
    with_partial_keys,
)
from nosa_tune.kernel_templates.decode.step import RECENT, Step, locate_head, scored_blocks
from nosa_tune.kernel_templates.examples import randn
from nosa_tune.kernel_templates.overlap import await_previous, can_overlap
from nosa_tune.kernel_templates.template import Arguments, Config, Cost
from nosa_tune.kernel_templates.tiles import load_rows
from nosa_tune.kernel_templates.workload import Workload


@dataclass(frozen=True)
class ForecastConfig(Config):
    windows: Literal[16, 32, 64, 128] = 32
    warps: Literal[2, 4, 8] = 4


@triton.jit
def _tile_of_blocks(position: tl.tensor, BLOCKS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Whether this program has any blocks, and which.

    Padding repeats the last, which spares every mask.
    """
    first = tl.program_id(1) * BLOCKS
    end = position // BLOCK + 1 - RECENT
    return first < end, tl.minimum(first + tl.arange(0, BLOCKS), end - 1)


@triton.jit
def _products(rows: tl.tensor, vector: tl.tensor) -> tl.tensor:
    """Of a vector with the rows that a matrix of pointers leads to."""
    return tl.sum(
        tl.load(rows[:, :, None] + tl.arange(0, vector.shape[0])[None, None, :])
        * vector[None, None, :],
        2,
    )


@triton.jit(do_not_specialize=["width"])
def _step_forecast(
    forecast: tl.tensor,
    windows: Strided,
    scores: tl.tensor,
    step: tl.tuple,
    width: int,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """One program: one forecast against the five windows that touch each of BLOCKS blocks."""
    await_previous()
    _, head, position, homes = locate_head(step, KV_HEADS)
    occupied, block = _tile_of_blocks(position, BLOCKS)
    if occupied:
        vector = tl.load(forecast + tl.program_id(0) * DIM + tl.arange(0, DIM)).to(tl.float32)
        nth = tl.maximum(tl.arange(0, PER_BLOCK)[None, :], (block == 0)[:, None].to(tl.int32))
        inner = _products(locate(windows, tl.load(homes + block)[:, None], head, nth), vector)
        last = _products(locate(windows, tl.load(homes + block + 1)[:, None], head), vector)
        tl.store(
            scores + tl.program_id(0).to(tl.int64) * width + block,
            tl.max(tl.maximum(inner, last), 1),
        )


@triton.jit(do_not_specialize=["width"])
def _step_speculation(
    forecast: tl.tensor,
    partial_keys: Strided,
    channels: tl.tensor,
    scores: tl.tensor,
    step: tl.tuple,
    width: int,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """One program: one forecast against the partial keys of BLOCKS blocks, and of the 16 tokens
    before each.
    """
    await_previous()
    _, head, position, homes = locate_head(step, KV_HEADS)
    occupied, block = _tile_of_blocks(position, BLOCKS)
    if occupied:
        channel = tl.program_id(0) * DIM + tl.arange(0, DIM)
        basis = load_rows(channels, channel, CHANNELS, False)
        vector = tl.sum(basis * tl.load(forecast + channel).to(tl.float32)[:, None], 0)
        own = locate(
            partial_keys, tl.load(homes + block)[:, None], head, tl.arange(0, BLOCK)[None, :]
        )
        earlier = tl.load(homes + tl.maximum(block - 1, 0))[:, None]
        before = locate(partial_keys, earlier, head, tl.arange(BLOCK - STRIDE, BLOCK)[None, :])
        best = tl.maximum(tl.max(_products(own, vector), 1), tl.max(_products(before, vector), 1))
        tl.store(scores + tl.program_id(0).to(tl.int64) * width + block, best)


class StepForecast(StepTemplate):
    """SparDA's. Takes the forecast [batch, kv_heads, head_dim], and returns `Step.new_scores`."""

    name = "step_forecast"
    config = ForecastConfig
    depends_on = ("kv_heads", "head_dim", "batch", "keys")

    def launch(self, config: ForecastConfig, forecast: Tensor, kv: KVView, step: Step) -> Tensor:
        scores = step.new_scores(kv.heads)
        blocks = config.windows // WINDOWS_PER_BLOCK
        _step_forecast[len(step) * kv.heads, triton.cdiv(step.blocks, blocks)](
            forecast,
            strided(kv.windows),
            scores,
            step.over(kv),
            step.blocks,
            kv.heads,
            kv.head_dim,
            blocks,
            num_warps=config.warps,
            launch_pdl=can_overlap(),
            enable_fp_fusion=True,
        )
        return scores

    def reference(self, forecast: Tensor, kv: KVView, step: Step) -> Tensor:
        scores = step.new_scores(kv.heads).fill_(torch.nan)
        for index, (first, position) in enumerate(step):
            if blocks := scored_blocks(position):
                keys = kv.read(kv.windows, first, position + 1)[1:].float()
                scores[index, :, :blocks] = pool(
                    torch.einsum("gd,wgd->gw", forecast[index].float(), keys), blocks
                )
        return scores

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        forecast = randn(workload, device, workload.batch, workload.kv_heads, workload.head_dim)
        return forecast, *typical_step(workload, device)

    def cost(self, workload: Workload) -> Cost:
        elements = cached_keys(workload) / STRIDE_TOKENS * workload.head_dim
        return Cost(flops=2 * elements, bytes=elements * workload.dtype.itemsize)


class StepSpeculation(StepTemplate):
    """InfiniGen's.

    Its forecast is the sum of the group's speculated queries, since their scores are only added.
    """

    name = "step_speculation"
    config = ForecastConfig
    depends_on = StepForecast.depends_on

    def launch(
        self, config: ForecastConfig, forecast: Tensor, kv: KVView, channels: Tensor, step: Step
    ) -> Tensor:
        scores = step.new_scores(kv.heads)
        blocks = config.windows // WINDOWS_PER_BLOCK
        _step_speculation[len(step) * kv.heads, triton.cdiv(step.blocks, blocks)](
            forecast,
            strided(kv.kept()),
            channels,
            scores,
            step.over(kv),
            step.blocks,
            kv.heads,
            kv.head_dim,
            blocks,
            num_warps=config.warps,
            launch_pdl=can_overlap(),
            enable_fp_fusion=True,
        )
        return scores

    def reference(self, forecast: Tensor, kv: KVView, channels: Tensor, step: Step) -> Tensor:
        scores = step.new_scores(kv.heads).fill_(torch.nan)
        vectors = torch.einsum("sgd,sgdc->sgc", forecast.float(), channels.float())
        for index, (first, position) in enumerate(step):
            if blocks := scored_blocks(position):
                keys = kv.read(kv.kept(), first, blocks * BLOCK_TOKENS).float()
                by_token = torch.einsum("gc,tgc->gt", vectors[index], keys).unflatten(
                    1, (-1, STRIDE_TOKENS)
                )
                scores[index, :, :blocks] = pool(by_token.amax(2), blocks)
        return scores

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        forecast, kv, step = StepForecast().example(workload, device)
        return forecast, *with_partial_keys(workload, kv), step

    def cost(self, workload: Workload) -> Cost:
        elements = cached_keys(workload) * CHANNELS.value
        return Cost(flops=2 * elements, bytes=elements * workload.dtype.itemsize)
