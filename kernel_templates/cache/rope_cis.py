"""Everything between the QKV product and attention: RoPE, cis and the cache write."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F

from nosa_tune.kernel_templates.cache.address import BLOCK, Strided, locate, strided, strided_if_any
from nosa_tune.kernel_templates.cache.batch import Batch, Piece
from nosa_tune.kernel_templates.cache.rounding import multiples, rounded, scale_of
from nosa_tune.kernel_templates.cache.view import LOG2_E, KVView
from nosa_tune.kernel_templates.examples import ATTENTION_SHAPE, query_bytes, randn, random_cache
from nosa_tune.kernel_templates.template import Arguments, Config, Cost, Template
from nosa_tune.kernel_templates.workload import Workload
from nosa_tune.utils.gpu import Gpu

TO_BASE_2 = tl.constexpr(LOG2_E)


@dataclass(frozen=True)
class RopeCisConfig(Config):
    tokens: Literal[1, 2, 4, 16] = 2
    warps: Literal[1, 2, 4, 8] = 4

    def flaw(self, workload: Workload, gpu: Gpu) -> str | None:
        spills = (
            self.tokens > 2
            and self.tokens * workload.q_heads * workload.head_dim > 128 * 32 * self.warps
        )
        return "the rows do not fit the registers" if spills else None


class HeadWeights(NamedTuple):
    """A layer's weights between the QKV product and attention.

    A model may have either pair, or neither.
    """

    delta: Tensor | None = None  # [kv_heads, all KV heads * head_dim] float32
    gain: Tensor | None = None  # [kv_heads] float32: NOSA's A
    q_norm: Tensor | None = None  # [head_dim]: the weight of an RMSNorm over each head, before RoPE
    k_norm: Tensor | None = None
    eps: float = 0.0  # of both norms


class Heads(NamedTuple):
    """New tokens' projections, each [tokens, heads, head_dim]. `q` and `forecasts` may be empty."""

    q: Tensor
    k: Tensor
    v: Tensor
    forecasts: Tensor
    # The values that cis is made of. With tensor parallelism, it has the other ranks' heads too.
    all_v: Tensor

    @classmethod
    def of(cls, projected: Tensor, q_heads: int, kv_heads: int) -> "Heads":
        ends = [q_heads, q_heads + kv_heads, q_heads + 2 * kv_heads]
        q, k, v, forecasts = projected.tensor_split(ends, 1)
        return cls(q, k, v, forecasts, all_v=v)


@triton.jit
def rotate(
    source: tl.tensor,
    target: tl.tensor,
    is_real: tl.tensor,
    rotation: tl.tensor,
    row: tl.tensor,
    norm: tl.tensor,
    eps: float,
    DIM: tl.constexpr,
    ROUNDED: tl.constexpr = False,
    key_scales: tl.tensor = None,
) -> tuple[tl.tensor, tl.tensor]:
    """Applies any norm and then any split-half RoPE, stores the heads, and returns both halves.

    `source` and `target` point to heads, and have a last axis of 1. ROUNDED heads are stored as
    integers if there is a place for their `key_scales`.
    """
    low = tl.arange(0, DIM // 2)
    high = low + DIM // 2
    first = tl.load(source + low, is_real).to(tl.float32)
    second = tl.load(source + high, is_real).to(tl.float32)
    if norm is not None:
        inverse_rms = tl.rsqrt(
            tl.sum(first * first + second * second, -1, keep_dims=True) / DIM + eps
        )
        first = first * inverse_rms * tl.load(norm + low)
        second = second * inverse_rms * tl.load(norm + high)
    if rotation is not None:
        cos = tl.load(rotation + row * DIM + low)
        sin = tl.load(rotation + row * DIM + high)
        first, second = first * cos - second * sin, second * cos + first * sin
    if ROUNDED:
        head_scale = tl.maximum(scale_of(first), scale_of(second))
        first = multiples(first, head_scale)
        second = multiples(second, head_scale)
        if key_scales is not None:
            tl.store(key_scales, head_scale, is_real)
            tl.store(target + low, first.to(tl.int8), is_real)
            tl.store(target + high, second.to(tl.int8), is_real)
        first = first * head_scale
        second = second * head_scale
    if key_scales is None:
        tl.store(target + low, first, is_real)
        tl.store(target + high, second, is_real)
    return first, second


@triton.jit
def cis_bias(logit: tl.tensor, gain: tl.tensor) -> tl.tensor:
    """Computes NOSA's cis, in base 2."""
    softplus = tl.maximum(logit, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(logit)))
    return gain * softplus * TO_BASE_2


@triton.jit(do_not_specialize=["tokens"])
def _rope_cis(
    q_in: Strided,
    k_in: Strided,
    v_in: Strided,
    forecasts_in: Strided,
    all_v: Strided,
    rotation: tl.tensor,
    delta: tl.tensor,
    gain: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    eps: float,
    q: tl.tensor,
    forecasts: tl.tensor,
    k: Strided,
    v: Strided,
    bias: Strided,
    key_scales: Strided,
    block_table: tl.tensor,
    slots: tl.tensor,
    tokens: int,
    Q_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    FORECAST_HEADS: tl.constexpr,
    ALL_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """One program: every head of TOKENS tokens."""
    ROUNDED: tl.constexpr = key_scales is not None
    # Rows past the end repeat the last one, which spares every load and store a mask.
    row = tl.minimum(tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tokens - 1).to(tl.int64)[
        :, None, None
    ]
    slot = tl.load(slots + row)
    channel = tl.arange(0, DIM)[None, None, :]
    physical_block = tl.load(block_table + slot // BLOCK)
    place = slot % BLOCK

    if Q_HEADS > 0:
        head = tl.arange(0, triton.next_power_of_2(Q_HEADS))[None, :, None]
        source = locate(q_in, row, head)
        target = q + (row * Q_HEADS + head) * DIM
        rotate(
            source,
            target,
            is_real=head < Q_HEADS,
            rotation=rotation,
            row=row,
            norm=q_norm,
            eps=eps,
            DIM=DIM,
            ROUNDED=ROUNDED,
        )
    if FORECAST_HEADS > 0:
        head = tl.arange(0, triton.next_power_of_2(FORECAST_HEADS))[None, :, None]
        target = forecasts + (row * FORECAST_HEADS + head) * DIM
        source = locate(forecasts_in, row, head)
        rotate(
            source,
            target,
            is_real=head < FORECAST_HEADS,
            rotation=rotation,
            row=row,
            norm=None,
            eps=eps,
            DIM=DIM,
        )
    head = tl.arange(0, triton.next_power_of_2(KV_HEADS))[None, :, None]
    is_real = head < KV_HEADS
    head_scale = locate(key_scales, physical_block, head, place) if ROUNDED else None
    rotate(
        source=locate(k_in, row, head),
        target=locate(k, physical_block, head, place),
        is_real=is_real,
        rotation=rotation,
        row=row,
        norm=k_norm,
        eps=eps,
        DIM=DIM,
        ROUNDED=ROUNDED,
        key_scales=head_scale,
    )
    value_target = locate(v, physical_block, head, place) + channel
    tl.store(value_target, tl.load(locate(v_in, row, head) + channel, is_real), is_real)

    logit = tl.zeros([TOKENS, head.shape[1], 1], tl.float32)
    for v_head in tl.static_range(0 if delta is None else ALL_HEADS):
        weights = tl.load(delta + (head * ALL_HEADS + v_head) * DIM + channel, is_real, 0.0)
        values = tl.load(locate(all_v, row, tl.full([], v_head, tl.int32)) + channel)
        logit += tl.sum(values.to(tl.float32) * weights, 2, keep_dims=True)
    cis = logit if delta is None else cis_bias(logit, tl.load(gain + head, is_real, 0.0))
    tl.store(locate(bias, physical_block, head, place), cis, is_real)


class RopeCis(Template):
    """Writes K, V and the bias into `kv`, and returns q and the forecasts, both rotated.

    In 8 bits, q is rounded.

    `rotation` is [tokens, head_dim] in float32, cosines and then sines, or None for heads that have
    had their RoPE.
    """

    name = "rope_cis"
    config = RopeCisConfig
    depends_on = (*ATTENTION_SHAPE, "qk_norm", "tokens")

    def launch(
        self,
        config: RopeCisConfig,
        heads: Heads,
        rotation: Tensor | None,
        weights: HeadWeights,
        kv: KVView,
        batch: Batch,
    ) -> tuple[Tensor, Tensor]:
        q = heads.q.new_empty(heads.q.shape)
        forecasts = heads.forecasts.new_empty(heads.forecasts.shape)
        _rope_cis[(triton.cdiv(len(q), config.tokens),)](
            # The projections, and what is applied to them.
            q_in=strided(heads.q),
            k_in=strided(heads.k),
            v_in=strided(heads.v),
            forecasts_in=strided(heads.forecasts),
            all_v=strided(heads.all_v),
            rotation=rotation,
            delta=weights.delta,
            gain=weights.gain,
            q_norm=weights.q_norm,
            k_norm=weights.k_norm,
            eps=weights.eps,
            # The outputs, and the cache.
            q=q,
            forecasts=forecasts,
            k=strided(kv.k),
            v=strided(kv.v),
            bias=strided(kv.bias),
            key_scales=strided_if_any(kv.key_scales),
            block_table=kv.block_table,
            slots=batch.slots,
            # The sizes.
            tokens=len(q),
            Q_HEADS=q.shape[1],
            KV_HEADS=kv.heads,
            FORECAST_HEADS=forecasts.shape[1],
            ALL_HEADS=heads.all_v.shape[1],
            DIM=kv.head_dim,
            # The config.
            TOKENS=config.tokens,
            num_warps=config.warps,
            enable_fp_fusion=True,
        )
        return q, forecasts

    def reference(
        self, heads: Heads, rotation: Tensor | None, weights: HeadWeights, kv: KVView, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        (q, k, v, forecasts, all_v) = heads
        (delta, gain, q_norm, k_norm, eps) = weights
        cos, sin = (1.0, 0.0) if rotation is None else rotation[:, None].chunk(2, -1)

        def rotated(heads: Tensor, norm: Tensor | None, bits: int = 16) -> Tensor:
            normed = heads.float()
            if norm is not None:
                normed = F.rms_norm(normed, norm.shape, norm.float(), eps)
            first, second = normed.chunk(2, -1)
            turned = torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
            return (rounded(turned) if bits == 8 else turned).to(heads.dtype)

        cis = None
        if delta is not None and gain is not None:
            cis = gain * F.softplus(F.linear(all_v.flatten(1).float(), delta))
        kv.write(batch.slots, rotated(k, k_norm, kv.bits), v, cis)
        return rotated(q, q_norm, kv.bits), rotated(forecasts, None)

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        batch = Batch((Piece(0, 75, 75 + workload.tokens),), device)
        inputs = random_projections(workload, device, batch.tokens, forecast_heads=0)
        return *inputs, random_cache(workload, batch), batch

    def overwrites(self, arguments: Arguments) -> list[Tensor]:
        kv: KVView = arguments[3]
        outputs = [kv.k, kv.v, kv.bias]
        return outputs if kv.key_scales is None else [*outputs, kv.key_scales]

    def written(self, arguments: Arguments) -> list[Tensor]:
        """Gives the keys with their scales applied, since a tie may round to either integer."""
        kv: KVView = arguments[3]
        return [kv.keys(), kv.v, kv.bias]

    def cost(self, workload: Workload) -> Cost:
        moved = 2 * query_bytes(workload) * (1 + 2 / workload.group)
        return Cost(flops=1.5 * moved / workload.dtype.itemsize, bytes=moved)


def random_projections(
    workload: Workload, device: torch.device, tokens: int, forecast_heads: int
) -> Arguments:
    """Makes the arguments `heads`, `rotation` and `weights`."""
    heads = workload.kv_heads
    dim = workload.head_dim
    projected = randn(workload, device, tokens, workload.q_heads + 2 * heads + forecast_heads, dim)
    angles = torch.rand(tokens, dim // 2, device=device) * 7
    delta = torch.randn(heads, heads * dim, device=device) / (heads * dim) ** 0.5
    q_norm, k_norm = randn(workload, device, 2, dim) if workload.qk_norm else (None, None)
    weights = HeadWeights(delta, torch.randn(heads, device=device), q_norm, k_norm, 1e-6)
    rotation = torch.cat([angles.cos(), angles.sin()], 1)
    return Heads.of(projected, workload.q_heads, heads), rotation, weights
