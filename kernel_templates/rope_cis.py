"""Everything between the QKV product and attention: RoPE, cis and the cache write."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F

from nosa_tune.basics.gpu import Gpu
from nosa_tune.kernel_templates.batch import Batch, Piece
from nosa_tune.kernel_templates.examples import HEAD_SHAPE, query_bytes, randn, random_cache
from nosa_tune.kernel_templates.layout import BLOCK, LOG2_E, LayerKV
from nosa_tune.kernel_templates.template import Arguments, Config, Cost, Template
from nosa_tune.kernel_templates.workload import Workload

TO_BASE_2 = tl.constexpr(LOG2_E)


@dataclass(frozen=True)
class RopeCisConfig(Config):
    tokens: Literal[1, 2, 4, 16] = 2
    warps: Literal[1, 2, 4, 8] = 4

    def flaw(self, workload: Workload, gpu: Gpu) -> str | None:
        spills = self.tokens > 2 and self.tokens * workload.q_heads * workload.head_dim > 128 * 32 * self.warps
        return "the rows do not fit the registers" if spills else None


class HeadWeights(NamedTuple):
    """A layer's weights between the QKV product and attention. A model may have either pair, or neither."""

    delta: Tensor | None = None  # [kv_heads, kv_heads * head_dim] float32
    gain: Tensor | None = None  # [kv_heads] float32: NOSA's A
    q_norm: Tensor | None = None  # [head_dim]: the weight of an RMSNorm over each head, before RoPE
    k_norm: Tensor | None = None
    eps: float = 0.0  # of both norms


@triton.jit
def rotate(
    source: tl.tensor, target: tl.tensor, real: tl.tensor, angles: tl.tensor, norm: tl.tensor, eps: float,
    DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Split-half RoPE, after any norm. The pointers are to heads, with a last axis of 1. Returns both halves too."""
    low = tl.arange(0, DIM // 2)
    high = low + DIM // 2
    cos, sin = tl.load(angles + low), tl.load(angles + high)
    first, second = tl.load(source + low, real).to(tl.float32), tl.load(source + high, real).to(tl.float32)
    if norm is not None:
        inverse_rms = tl.rsqrt(tl.sum(first * first + second * second, -1, keep_dims=True) / DIM + eps)
        first, second = first * inverse_rms * tl.load(norm + low), second * inverse_rms * tl.load(norm + high)
    first, second = first * cos - second * sin, second * cos + first * sin
    tl.store(target + low, first, real)
    tl.store(target + high, second, real)
    return first, second


@triton.jit
def cis_bias(logit: tl.tensor, gain: tl.tensor) -> tl.tensor:
    softplus = tl.maximum(logit, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(logit)))
    return gain * softplus * TO_BASE_2


@triton.jit(do_not_specialize=["tokens"])
def _rope_cis(
    projected: tl.tensor, rotation: tl.tensor, slots: tl.tensor, delta: tl.tensor, gain: tl.tensor,
    q_norm: tl.tensor, k_norm: tl.tensor, eps: float,
    q: tl.tensor, forecasts: tl.tensor, pages: tl.tensor, bias: tl.tensor, tokens: int,
    Q_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, FORECAST_HEADS: tl.constexpr, DIM: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    """One program: every head of TOKENS rows of `projected`, whose columns are q, k, v and the forecasts."""
    # Rows past the end repeat the last one, which spares every load and store a mask.
    row = tl.minimum(tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tokens - 1).to(tl.int64)[:, None, None]
    q_in = projected + row * (Q_HEADS + 2 * KV_HEADS + FORECAST_HEADS) * DIM
    k_in = q_in + Q_HEADS * DIM
    v_in = k_in + KV_HEADS * DIM
    angles = rotation + row * DIM
    slot = tl.load(slots + row)
    page, offset = slot // BLOCK * KV_HEADS, slot % BLOCK
    PAGE_SIZE: tl.constexpr = 2 * BLOCK * DIM
    k_out = pages + page * PAGE_SIZE + offset * DIM

    head = tl.arange(0, triton.next_power_of_2(Q_HEADS))[None, :, None]
    rotate(q_in + head * DIM, q + (row * Q_HEADS + head) * DIM, head < Q_HEADS, angles, q_norm, eps, DIM)
    if FORECAST_HEADS > 0:
        head = tl.arange(0, triton.next_power_of_2(FORECAST_HEADS))[None, :, None]
        out = forecasts + (row * FORECAST_HEADS + head) * DIM
        rotate(v_in + (KV_HEADS + head) * DIM, out, head < FORECAST_HEADS, angles, None, eps, DIM)
    head = tl.arange(0, triton.next_power_of_2(KV_HEADS))[None, :, None]
    rotate(k_in + head * DIM, k_out + head * PAGE_SIZE, head < KV_HEADS, angles, k_norm, eps, DIM)

    channel = tl.arange(0, DIM)[None, None, :]
    v = tl.load(v_in + head * DIM + channel, head < KV_HEADS, 0.0)
    tl.store(k_out + head * PAGE_SIZE + BLOCK * DIM + channel, v, head < KV_HEADS)
    if delta is None:
        tl.store(bias + (page + head) * BLOCK + offset, 0.0, head < KV_HEADS)
    for target in tl.static_range(0 if delta is None else KV_HEADS):
        weights = tl.load(delta + (target * KV_HEADS + head) * DIM + channel, head < KV_HEADS, 0.0)
        logit = tl.sum(tl.sum(v.to(tl.float32) * weights, 2, keep_dims=True), 1, keep_dims=True)
        tl.store(bias + (page + target) * BLOCK + offset, cis_bias(logit, tl.load(gain + target)))


class RopeCis(Template):
    """Takes `projected` [tokens, heads, head_dim], and `rotation` [tokens, head_dim] in float32: cosines, then sines.

    Writes K, V and the bias into `kv`, and returns q and whatever heads follow V, both rotated.
    """

    name = "rope_cis"
    config = RopeCisConfig
    depends_on = (*HEAD_SHAPE, "qk_norm", "tokens")

    def launch(
        self, config: RopeCisConfig,
        projected: Tensor, rotation: Tensor, weights: HeadWeights,
        kv: LayerKV, batch: Batch, q_heads: int,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        tokens, heads, dim = projected.shape
        forecast_heads = heads - q_heads - 2 * kv.heads
        q, forecasts = projected.new_empty(tokens, q_heads, dim), projected.new_empty(tokens, forecast_heads, dim)
        _rope_cis[(triton.cdiv(tokens, config.tokens),)](
            projected, rotation, batch.slots, *weights, q, forecasts, kv.pages, kv.bias, tokens,
            q_heads, kv.heads, forecast_heads, dim, config.tokens, num_warps=config.warps, enable_fp_fusion=True,
        )  # fmt: skip
        return q, forecasts

    def reference(
        self, projected: Tensor, rotation: Tensor, weights: HeadWeights,
        kv: LayerKV, batch: Batch, q_heads: int,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        cos, sin = rotation[:, None].chunk(2, -1)
        delta, gain, q_norm, k_norm, eps = weights

        def rotated(heads: Tensor, norm: Tensor | None) -> Tensor:
            normed = heads.float() if norm is None else F.rms_norm(heads.float(), norm.shape, norm.float(), eps)
            first, second = normed.chunk(2, -1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(heads.dtype)

        q, k, v, forecasts = projected.tensor_split([q_heads, q_heads + kv.heads, q_heads + 2 * kv.heads], 1)
        cis = None if delta is None or gain is None else gain * F.softplus(F.linear(v.flatten(1).float(), delta))
        kv.write(batch.slots, rotated(k, k_norm), v, cis)
        return rotated(q, q_norm), rotated(forecasts, None)

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        batch = Batch((Piece(0, 75, 75 + workload.tokens),), device)
        inputs = random_projections(workload, device, batch.tokens, forecast_heads=0)
        return *inputs, random_cache(workload, batch), batch, workload.q_heads

    def overwrites(self, arguments: Arguments) -> list[Tensor]:
        kv: LayerKV = arguments[3]
        return [kv.pages, kv.bias]

    def cost(self, workload: Workload) -> Cost:
        moved = 2 * query_bytes(workload) * (1 + 2 / workload.group)
        return Cost(flops=1.5 * moved / workload.dtype.itemsize, bytes=moved)


def random_projections(workload: Workload, device: torch.device, tokens: int, forecast_heads: int) -> Arguments:
    """`projected`, `rotation` and `weights`."""
    heads, dim = workload.kv_heads, workload.head_dim
    projected = randn(workload, device, tokens, workload.q_heads + 2 * heads + forecast_heads, dim)
    angles = torch.rand(tokens, dim // 2, device=device) * 7
    delta = torch.randn(heads, heads * dim, device=device) / (heads * dim) ** 0.5
    q_norm, k_norm = randn(workload, device, 2, dim) if workload.qk_norm else (None, None)
    weights = HeadWeights(delta, torch.randn(heads, device=device), q_norm, k_norm, 1e-6)
    return projected, torch.cat([angles.cos(), angles.sin()], 1), weights
