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
    block_maxima,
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
    """Says whether this program has any blocks, and which.

    Padding repeats the last block, which spares every mask.
    """
    first = tl.program_id(1) * BLOCKS
    end = position // BLOCK + 1 - RECENT
    return first < end, tl.minimum(first + tl.arange(0, BLOCKS), end - 1)


@triton.jit
def _products(rows: tl.tensor, vector: tl.tensor) -> tl.tensor:
    """Multiplies a vector with the rows that a matrix of pointers leads to."""
    values = tl.load(rows[:, :, None] + tl.arange(0, vector.shape[0])[None, None, :])
    return tl.sum(values * vector[None, None, :], 2)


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
    _, head, position, physical_blocks = locate_head(step, KV_HEADS)
    has_tokens, block = _tile_of_blocks(position, BLOCKS)
    if has_tokens:
        vector = tl.load(forecast + tl.program_id(0) * DIM + tl.arange(0, DIM)).to(tl.float32)
        nth = tl.maximum(tl.arange(0, PER_BLOCK)[None, :], (block == 0)[:, None].to(tl.int32))
        inner = _products(
            locate(windows, tl.load(physical_blocks + block)[:, None], head, nth), vector
        )
        last = _products(
            locate(windows, tl.load(physical_blocks + block + 1)[:, None], head), vector
        )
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
    """One program: one forecast against BLOCKS blocks' partial keys, and the 16 before each."""
    await_previous()
    _, head, position, physical_blocks = locate_head(step, KV_HEADS)
    has_tokens, block = _tile_of_blocks(position, BLOCKS)
    if has_tokens:
        channel = tl.program_id(0) * DIM + tl.arange(0, DIM)
        basis = load_rows(channels, channel, CHANNELS, IN_REGISTERS=False)
        vector = tl.sum(basis * tl.load(forecast + channel).to(tl.float32)[:, None], 0)
        inside = locate(
            partial_keys,
            tl.load(physical_blocks + block)[:, None],
            head,
            tl.arange(0, BLOCK)[None, :],
        )
        earlier = tl.load(physical_blocks + tl.maximum(block - 1, 0))[:, None]
        before = locate(partial_keys, earlier, head, tl.arange(BLOCK - STRIDE, BLOCK)[None, :])
        best = tl.maximum(
            tl.max(_products(inside, vector), 1), tl.max(_products(before, vector), 1)
        )
        tl.store(scores + tl.program_id(0).to(tl.int64) * width + block, best)


class StepForecast(StepTemplate):
    """SparDA's scores, as `Step.new_scores`, from a forecast [batch, kv_heads, head_dim]."""

    name = "step_forecast"
    config = ForecastConfig
    depends_on = ("kv_heads", "head_dim", "batch", "keys")

    def launch(self, config: ForecastConfig, forecast: Tensor, kv: KVView, step: Step) -> Tensor:
        scores = step.new_scores(kv.heads)
        blocks = config.windows // WINDOWS_PER_BLOCK
        _step_forecast[len(step) * kv.heads, triton.cdiv(step.blocks, blocks)](
            forecast=forecast,
            windows=strided(kv.windows),
            scores=scores,
            step=step.over(kv),
            width=step.blocks,
            KV_HEADS=kv.heads,
            DIM=kv.head_dim,
            BLOCKS=blocks,
            num_warps=config.warps,
            launch_pdl=can_overlap(),
            enable_fp_fusion=True,
        )
        return scores

    def reference(self, forecast: Tensor, kv: KVView, step: Step) -> Tensor:
        scores = step.new_scores(kv.heads).fill_(torch.nan)
        for index, (first_entry, position) in enumerate(step):
            blocks = scored_blocks(position)
            if blocks:
                keys = kv.read(kv.windows, first_entry, position + 1)[1:].float()
                by_window = torch.einsum("gd,wgd->gw", forecast[index].float(), keys)
                scores[index, :, :blocks] = block_maxima(by_window, blocks)
        return scores

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        forecast = randn(workload, device, workload.batch, workload.kv_heads, workload.head_dim)
        return forecast, *typical_step(workload, device)

    def cost(self, workload: Workload) -> Cost:
        elements = cached_keys(workload) / STRIDE_TOKENS * workload.head_dim
        return Cost(flops=2 * elements, bytes=elements * workload.dtype.itemsize)


class StepSpeculation(StepTemplate):
    """InfiniGen's scores. The forecast is the sum of the group's speculated queries.

    One vector is enough, since the heads' scores are only added.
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
            forecast=forecast,
            partial_keys=strided(kv.required_summaries()),
            channels=channels,
            scores=scores,
            step=step.over(kv),
            width=step.blocks,
            KV_HEADS=kv.heads,
            DIM=kv.head_dim,
            BLOCKS=blocks,
            num_warps=config.warps,
            launch_pdl=can_overlap(),
            enable_fp_fusion=True,
        )
        return scores

    def reference(self, forecast: Tensor, kv: KVView, channels: Tensor, step: Step) -> Tensor:
        scores = step.new_scores(kv.heads).fill_(torch.nan)
        vectors = torch.einsum("sgd,sgdc->sgc", forecast.float(), channels.float())
        for index, (first_entry, position) in enumerate(step):
            blocks = scored_blocks(position)
            if blocks:
                keys = kv.read(kv.required_summaries(), first_entry, blocks * BLOCK_TOKENS).float()
                by_token = torch.einsum("gc,tgc->gt", vectors[index], keys).unflatten(
                    1, (-1, STRIDE_TOKENS)
                )
                scores[index, :, :blocks] = block_maxima(by_token.amax(2), blocks)
        return scores

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        forecast, kv, step = StepForecast().example(workload, device)
        return forecast, *with_partial_keys(workload, kv), step

    def cost(self, workload: Workload) -> Cost:
        elements = cached_keys(workload) * CHANNELS.value
        return Cost(flops=2 * elements, bytes=elements * workload.dtype.itemsize)
