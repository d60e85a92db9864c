"""Everything that one new token adds to a layer: RoPE, cis, its K and V, and any window or block that it completes."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
import triton
import triton.language as tl
from torch import Tensor

from nosa_tune.kernel_templates.batch import Batch, Piece
from nosa_tune.kernel_templates.compress import Compress, block_importance
from nosa_tune.kernel_templates.decode.examples import StepTemplate, random_partial_keys, typical_step
from nosa_tune.kernel_templates.decode.step import (
    RECENT,
    RECENT_BLOCKS,
    PartialKeys,
    Pool,
    Step,
    locate_head,
    page_start,
)
from nosa_tune.kernel_templates.examples import HEAD_SHAPE
from nosa_tune.kernel_templates.layout import BLOCK, BLOCK_TOKENS, CHANNELS, PER_BLOCK, STRIDE, WINDOW, LayerKV
from nosa_tune.kernel_templates.overlap import await_previous, can_overlap
from nosa_tune.kernel_templates.rope_cis import HeadWeights, RopeCis, cis_bias, random_projections, rotate
from nosa_tune.kernel_templates.template import Arguments, Config, Cost
from nosa_tune.kernel_templates.workload import Workload


@dataclass(frozen=True)
class AppendConfig(Config):
    warps: Literal[1, 2, 4, 8] = 4


@triton.jit(do_not_specialize=["slots"], do_not_specialize_on_alignment=["importance"])
def _append(
    projected: tl.tensor, rotation: tl.tensor, delta: tl.tensor, gain: tl.tensor,
    q_norm: tl.tensor, k_norm: tl.tensor, eps: float, q: tl.tensor, forecasts: tl.tensor,
    pages: tl.tensor, bias: tl.tensor, windows: tl.tensor, importance: tl.tensor, pool: tl.tensor,
    partial_keys: tl.tensor, channels: tl.tensor, positions: tl.tensor, first_blocks: tl.tensor, slots: int,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, FORECASTS: tl.constexpr, DIM: tl.constexpr,
) -> None:  # fmt: skip
    """One program: one sequence and KV head. With a `pool`, `pages` is on the host, and is written but never read."""
    await_previous()
    sequence, head, position, first_block = locate_head(positions, first_blocks, KV_HEADS)
    own, offset, channel = position // BLOCK, position % BLOCK, tl.arange(0, DIM)[None, :]
    angles = rotation + sequence * DIM
    q_in = projected + sequence * (GROUP + 2 + FORECASTS) * KV_HEADS * DIM
    k_in = q_in + GROUP * KV_HEADS * DIM
    v_in = k_in + KV_HEADS * DIM

    member = tl.arange(0, triton.next_power_of_2(GROUP))[:, None]
    q_out = q + (tl.program_id(0) * GROUP + member) * DIM
    rotate(q_in + (head * GROUP + member) * DIM, q_out, member < GROUP, angles, q_norm, eps, DIM)
    for nth in tl.static_range(FORECASTS):
        out = forecasts + (nth * tl.num_programs(0) + tl.program_id(0)) * DIM
        rotate(v_in + ((nth + 1) * KV_HEADS + head) * DIM, out, None, angles, None, eps, DIM)

    page = (first_block + own) * KV_HEADS + head
    first, second = rotate(
        k_in + head * DIM, pages + page_start(page, DIM) + offset * DIM, None, angles, k_norm, eps, DIM
    )
    k, v = tl.join(first, second).T.reshape(1, DIM).to(pages.dtype.element_ty), tl.load(v_in + head * DIM + channel)
    tl.store(pages + page_start(page, DIM) + (offset + BLOCK) * DIM + channel, v)
    if pool is not None:
        recent = pool + page_start(tl.program_id(0) * slots + own % RECENT, DIM)
        tl.store(recent + offset * DIM + channel, k)
        tl.store(recent + (offset + BLOCK) * DIM + channel, v)
    if delta is None:
        tl.store(bias + page * BLOCK + offset, 0.0)
    else:
        column = tl.arange(0, triton.next_power_of_2(KV_HEADS) * DIM)
        every_v = tl.load(v_in + column, column < KV_HEADS * DIM, 0.0).to(tl.float32)
        logit = tl.sum(every_v * tl.load(delta + head * KV_HEADS * DIM + column, column < KV_HEADS * DIM, 0.0))
        tl.store(bias + page * BLOCK + offset, cis_bias(logit, tl.load(gain + head)))
    if channels is not None:
        kept = tl.arange(0, CHANNELS)
        basis = tl.load(channels + (tl.program_id(0) * DIM + channel) * CHANNELS + kept[:, None]).to(tl.float32)
        tl.store(partial_keys + (page * BLOCK + offset) * CHANNELS + kept, tl.sum(basis * k.to(tl.float32), 1))

    if (position % STRIDE == STRIDE - 1) & (position >= WINDOW - 1):
        tl.debug_barrier()  # other threads stored the newest key and bias
        token = position - tl.arange(0, WINDOW)[:, None]
        if pool is None:
            rows = pages + page_start((first_block + token // BLOCK) * KV_HEADS + head, DIM)
        else:
            rows = pool + page_start(tl.program_id(0) * slots + token // BLOCK % RECENT, DIM)
        mean = tl.sum(tl.load(rows + token % BLOCK * DIM + channel).to(tl.float32), 0, keep_dims=True) / WINDOW
        window = first_block * PER_BLOCK + position // STRIDE - 1
        tl.store(windows + (window * KV_HEADS + head) * DIM + channel, mean)
        if offset == STRIDE - 1:
            finished = block_importance(bias, first_block, own - 1, head, KV_HEADS)
            tl.store(importance + (first_block + own - 1) * KV_HEADS + head, finished)


class Append(StepTemplate):
    """Takes what `RopeCis` does, and returns q and the forecasts, which are [0 to 2, batch, kv_heads, head_dim]."""

    name = "append"
    config = AppendConfig
    depends_on = (*HEAD_SHAPE, "qk_norm", "batch")

    def launch(
        self, config: AppendConfig, projected: Tensor, rotation: Tensor, weights: HeadWeights,
        kv: LayerKV, step: Step, q_heads: int, pool: Pool | None, partial: PartialKeys | None,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        batch, heads, dim = projected.shape
        q = projected.new_empty(batch, q_heads, dim)
        forecasts = projected.new_empty((heads - q_heads) // kv.heads - 2, batch, kv.heads, dim)
        _append[(batch * kv.heads,)](
            projected, rotation, *weights, q, forecasts, kv.pages, kv.bias, kv.windows, kv.importance,
            pool and pool.pages, *(partial or (None, None)), step.positions, step.first_blocks,
            pool.slots if pool else 0, kv.heads, q_heads // kv.heads, len(forecasts), dim,
            num_warps=config.warps, launch_pdl=can_overlap(), enable_fp_fusion=True,
        )  # fmt: skip
        return q, forecasts

    def reference(
        self, projected: Tensor, rotation: Tensor, weights: HeadWeights,
        kv: LayerKV, step: Step, q_heads: int, pool: Pool | None, partial: PartialKeys | None,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        batch = Batch(tuple(Piece(first, position, position + 1) for first, position in step), projected.device)
        q, forecasts = RopeCis().reference(projected, rotation, weights, kv, batch, q_heads)
        Compress().reference(kv, batch)
        for index, (first, position) in enumerate(step):
            own, offset = divmod(position, BLOCK_TOKENS)
            new = kv.pages[first + own, :, :, offset]
            if pool:
                pool.pages[index, :, own % RECENT_BLOCKS, :, offset] = new
            if partial:
                kept = torch.einsum("gd,gdc->gc", new[:, 0].float(), partial.channels[index].float())
                partial.keys[first + own, :, offset] = kept
        return q, forecasts.unflatten(1, (-1, kv.heads)).transpose(0, 1).contiguous()

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        kv, step = typical_step(replace(workload, keys=512), device)
        inputs = random_projections(workload, device, len(step), forecast_heads=workload.kv_heads)
        return *inputs, kv, step, workload.q_heads, None, random_partial_keys(workload, kv)

    def overwrites(self, arguments: Arguments) -> list[Tensor]:
        kv, partial = arguments[3], arguments[-1]
        return [kv.pages, kv.bias, kv.windows, kv.importance, partial.keys]

    def restore(self, arguments: Arguments) -> None:
        """The windows need the earlier keys. Small ones leave the new token most of the say in the error."""
        kv: LayerKV = arguments[3]
        for tensor in (kv.pages, kv.bias):
            tensor.copy_(torch.arange(tensor.numel(), device=tensor.device).view_as(tensor) % 251 / 2**14)

    def cost(self, workload: Workload) -> Cost:
        elements = workload.batch * (workload.q_heads + 3 * workload.kv_heads) * workload.head_dim
        return Cost(flops=3 * elements, bytes=2 * elements * workload.dtype.itemsize)
