"""A step's window scores from a forecast: one vector per KV head, made a layer early.

They read nothing that the step's own token adds, so they can run before their layer does.
"""

from dataclasses import dataclass
from typing import Literal

import torch
import triton
import triton.language as tl
from torch import Tensor

from nosa_tune.kernel_templates.decode.examples import StepTemplate, cached_keys, random_partial_keys, typical_step
from nosa_tune.kernel_templates.decode.step import PartialKeys, Step, locate_head, scored_windows
from nosa_tune.kernel_templates.examples import randn
from nosa_tune.kernel_templates.layout import (
    BLOCK,
    CHANNELS,
    PARTIAL_CHANNELS,
    PER_BLOCK,
    STRIDE,
    STRIDE_TOKENS,
    WINDOWS_PER_BLOCK,
    LayerKV,
)
from nosa_tune.kernel_templates.overlap import await_previous, can_overlap
from nosa_tune.kernel_templates.template import Arguments, Config, Cost
from nosa_tune.kernel_templates.tiles import load_rows
from nosa_tune.kernel_templates.workload import Workload


@dataclass(frozen=True)
class ForecastConfig(Config):
    windows: Literal[16, 32, 64, 128] = 32
    warps: Literal[2, 4, 8] = 4


@triton.jit
def _tile_of_windows(position: tl.tensor, WINDOWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Whether this program has any windows, and which. Padding repeats the last, which spares every mask."""
    first, end = tl.program_id(1) * WINDOWS, (position // BLOCK - 1) * PER_BLOCK
    return first < end, tl.minimum(first + tl.arange(0, WINDOWS), end - 1)


@triton.jit(do_not_specialize=["width"])
def _step_forecast(
    forecast: tl.tensor, windows: tl.tensor, scores: tl.tensor, positions: tl.tensor, first_blocks: tl.tensor,
    width: int, KV_HEADS: tl.constexpr, DIM: tl.constexpr, WINDOWS: tl.constexpr,
) -> None:  # fmt: skip
    """One program: one forecast against WINDOWS windows' mean keys."""
    await_previous()
    _, head, position, first_block = locate_head(positions, first_blocks, KV_HEADS)
    occupied, window = _tile_of_windows(position, WINDOWS)
    if occupied:
        vector = tl.load(forecast + tl.program_id(0) * DIM + tl.arange(0, DIM)).to(tl.float32)
        keys = load_rows(windows, (first_block * PER_BLOCK + window) * KV_HEADS + head, DIM, False)
        tl.store(scores + tl.program_id(0).to(tl.int64) * width + window, tl.sum(keys * vector[None, :], 1))


@triton.jit(do_not_specialize=["width"])
def _step_speculation(
    forecast: tl.tensor, partial_keys: tl.tensor, channels: tl.tensor, scores: tl.tensor, positions: tl.tensor,
    first_blocks: tl.tensor, width: int, KV_HEADS: tl.constexpr, DIM: tl.constexpr, WINDOWS: tl.constexpr,
) -> None:  # fmt: skip
    """One program: one forecast against the partial keys of the first 16 tokens of WINDOWS windows."""
    await_previous()
    _, head, position, first_block = locate_head(positions, first_blocks, KV_HEADS)
    occupied, window = _tile_of_windows(position, WINDOWS)
    if occupied:
        channel = tl.program_id(0) * DIM + tl.arange(0, DIM)
        basis = load_rows(channels, channel, CHANNELS, False)
        vector = tl.sum(basis * tl.load(forecast + channel).to(tl.float32)[:, None], 0)
        token = window[:, None] * STRIDE + tl.arange(0, STRIDE)[None, :]
        row = ((first_block + token // BLOCK) * KV_HEADS + head) * BLOCK + token % BLOCK
        keys = tl.load(partial_keys + row[:, :, None] * CHANNELS + tl.arange(0, CHANNELS)[None, None, :])
        best = tl.max(tl.sum(keys * vector[None, None, :], 2), 1)
        tl.store(scores + tl.program_id(0).to(tl.int64) * width + window, best)


class StepForecast(StepTemplate):
    """SparDA's. Takes the forecast [batch, kv_heads, head_dim], and returns `Step.new_scores`."""

    name = "step_forecast"
    config = ForecastConfig
    depends_on = ("kv_heads", "head_dim", "batch", "keys")

    def launch(self, config: ForecastConfig, forecast: Tensor, kv: LayerKV, step: Step) -> Tensor:
        scores = step.new_scores(kv.heads)
        _step_forecast[len(step) * kv.heads, triton.cdiv(scores.shape[2], config.windows)](
            forecast, kv.windows, scores, step.positions, step.first_blocks, scores.shape[2],
            kv.heads, kv.head_dim, config.windows,
            num_warps=config.warps, launch_pdl=can_overlap(), enable_fp_fusion=True,
        )  # fmt: skip
        return scores

    def reference(self, forecast: Tensor, kv: LayerKV, step: Step) -> Tensor:
        scores = step.new_scores(kv.heads).fill_(torch.nan)
        for index, (first, position) in enumerate(step):
            keys = kv.windows[first * WINDOWS_PER_BLOCK :][: scored_windows(position)]
            scores[index, :, : len(keys)] = torch.einsum("gd,wgd->gw", forecast[index].float(), keys.float())
        return scores

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        forecast = randn(workload, device, workload.batch, workload.kv_heads, workload.head_dim)
        return forecast, *typical_step(workload, device)

    def cost(self, workload: Workload) -> Cost:
        elements = cached_keys(workload) / STRIDE_TOKENS * workload.head_dim
        return Cost(flops=2 * elements, bytes=elements * workload.dtype.itemsize)


class StepSpeculation(StepTemplate):
    """InfiniGen's. Its forecast is the sum of the group's speculated queries, since their scores are only added."""

    name = "step_speculation"
    config = ForecastConfig
    depends_on = StepForecast.depends_on

    def launch(self, config: ForecastConfig, forecast: Tensor, partial: PartialKeys, step: Step) -> Tensor:
        _, heads, dim = forecast.shape
        scores = step.new_scores(heads)
        _step_speculation[len(step) * heads, triton.cdiv(scores.shape[2], config.windows)](
            forecast, *partial, scores, step.positions, step.first_blocks, scores.shape[2],
            heads, dim, config.windows, num_warps=config.warps, launch_pdl=can_overlap(), enable_fp_fusion=True,
        )  # fmt: skip
        return scores

    def reference(self, forecast: Tensor, partial: PartialKeys, step: Step) -> Tensor:
        scores = step.new_scores(forecast.shape[1]).fill_(torch.nan)
        vectors = torch.einsum("sgd,sgdc->sgc", forecast.float(), partial.channels.float())
        for index, (first, position) in enumerate(step):
            keys = partial.keys[first:][: scored_windows(position) // WINDOWS_PER_BLOCK].float()
            by_token = torch.einsum("gc,bgtc->gbt", vectors[index], keys).unflatten(2, (-1, STRIDE_TOKENS))
            scores[index, :, : scored_windows(position)] = by_token.amax(3).flatten(1)
        return scores

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        forecast, kv, step = StepForecast().example(workload, device)
        return forecast, random_partial_keys(workload, kv), step

    def cost(self, workload: Workload) -> Cost:
        elements = cached_keys(workload) * PARTIAL_CHANNELS
        return Cost(flops=2 * elements, bytes=elements * workload.dtype.itemsize)
