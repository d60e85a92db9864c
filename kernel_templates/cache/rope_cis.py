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
from nosa_tune.kernel_templates.cache.rounding import multiples, rounded, unit_of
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
    """New tokens' projections, each [tokens, heads, head_dim]. There may be no heads of q, and no
    forecasts.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    forecasts: Tensor
    # Which cis is made of. With tensor parallelism it has the other ranks' heads too.
    all_v: Tensor

    @classmethod
    def of(cls, projected: Tensor, q_heads: int, kv_heads: int) -> "Heads":
        q, k, v, forecasts = projected.tensor_split(
            [q_heads, q_heads + kv_heads, q_heads + 2 * kv_heads], 1
        )
        return cls(q, k, v, forecasts, v)


@triton.jit
def rotate(
    source: tl.tensor,
    target: tl.tensor,
    real: tl.tensor,
    rotation: tl.tensor,
    row: tl.tensor,
    norm: tl.tensor,
    eps: float,
    DIM: tl.constexpr,
    ROUNDED: tl.constexpr = False,
    units: tl.tensor = None,
) -> tuple[tl.tensor, tl.tensor]:
    """Any norm, then any split-half RoPE.

    The pointers are to heads, with a last axis of 1. Returns both halves too.

    ROUNDED heads are stored as integers if there is a place for their `units`.
    """
    low = tl.arange(0, DIM // 2)
    high = low + DIM // 2
    first = tl.load(source + low, real).to(tl.float32)
    second = tl.load(source + high, real).to(tl.float32)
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
        unit = tl.maximum(unit_of(first), unit_of(second))
        first = multiples(first, unit)
        second = multiples(second, unit)
        if units is not None:
            tl.store(units, unit, real)
            tl.store(target + low, first.to(tl.int8), real)
            tl.store(target + high, second.to(tl.int8), real)
        first = first * unit
        second = second * unit
    if units is None:
        tl.store(target + low, first, real)
        tl.store(target + high, second, real)
    return first, second


@triton.jit
def cis_bias(logit: tl.tensor, gain: tl.tensor) -> tl.tensor:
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
    units: Strided,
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
    ROUNDED: tl.constexpr = units is not None
    # Rows past the end repeat the last one, which spares every load and store a mask.
    row = tl.minimum(tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tokens - 1).to(tl.int64)[
        :, None, None
    ]
    slot = tl.load(slots + row)
    channel = tl.arange(0, DIM)[None, None, :]
    home = tl.load(block_table + slot // BLOCK)
    place = slot % BLOCK

    if Q_HEADS > 0:
        head = tl.arange(0, triton.next_power_of_2(Q_HEADS))[None, :, None]
        heads = locate(q_in, row, head)
        out = q + (row * Q_HEADS + head) * DIM
        rotate(heads, out, head < Q_HEADS, rotation, row, q_norm, eps, DIM, ROUNDED)
    if FORECAST_HEADS > 0:
        head = tl.arange(0, triton.next_power_of_2(FORECAST_HEADS))[None, :, None]
        out = forecasts + (row * FORECAST_HEADS + head) * DIM
        rotate(
            locate(forecasts_in, row, head),
            out,
            head < FORECAST_HEADS,
            rotation,
            row,
            None,
            eps,
            DIM,
        )
    head = tl.arange(0, triton.next_power_of_2(KV_HEADS))[None, :, None]
    real = head < KV_HEADS
    unit = locate(units, home, head, place) if ROUNDED else None
    rotate(
        locate(k_in, row, head),
        locate(k, home, head, place),
        real,
        rotation,
        row,
        k_norm,
        eps,
        DIM,
        ROUNDED,
        unit,
    )
    tl.store(
        locate(v, home, head, place) + channel,
        tl.load(locate(v_in, row, head) + channel, real),
        real,
    )

    logit = tl.zeros([TOKENS, head.shape[1], 1], tl.float32)
    for source in tl.static_range(0 if delta is None else ALL_HEADS):
        weights = tl.load(delta + (head * ALL_HEADS + source) * DIM + channel, real, 0.0)
        values = tl.load(locate(all_v, row, tl.full([], source, tl.int32)) + channel).to(tl.float32)
        logit += tl.sum(values * weights, 2, keep_dims=True)
    cis = logit if delta is None else cis_bias(logit, tl.load(gain + head, real, 0.0))
    tl.store(locate(bias, home, head, place), cis, real)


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
        q, forecasts = (one.new_empty(one.shape) for one in (heads.q, heads.forecasts))
        _rope_cis[(triton.cdiv(len(q), config.tokens),)](
            *map(strided, heads),
            rotation,
            *weights,
            q,
            forecasts,
            *map(strided, (kv.k, kv.v, kv.bias)),
            strided_if_any(kv.units),
            kv.block_table,
            batch.slots,
            len(q),
            q.shape[1],
            kv.heads,
            forecasts.shape[1],
            heads.all_v.shape[1],
            kv.head_dim,
            config.tokens,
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
            normed = (
                heads.float()
                if norm is None
                else F.rms_norm(heads.float(), norm.shape, norm.float(), eps)
            )
            first, second = normed.chunk(2, -1)
            turned = torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
            return (rounded(turned) if bits == 8 else turned).to(heads.dtype)

        cis = (
            None
            if delta is None or gain is None
            else gain * F.softplus(F.linear(all_v.flatten(1).float(), delta))
        )
        kv.write(batch.slots, rotated(k, k_norm, kv.bits), v, cis)
        return rotated(q, q_norm, kv.bits), rotated(forecasts, None)

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        batch = Batch((Piece(0, 75, 75 + workload.tokens),), device)
        inputs = random_projections(workload, device, batch.tokens, forecast_heads=0)
        return *inputs, random_cache(workload, batch), batch

    def overwrites(self, arguments: Arguments) -> list[Tensor]:
        kv: KVView = arguments[3]
        return [kv.k, kv.v, kv.bias, *([] if kv.units is None else [kv.units])]

    def written(self, arguments: Arguments) -> list[Tensor]:
        """A key that lies half way between two integers may be rounded to either."""
        kv: KVView = arguments[3]
        return [kv.keys(), kv.v, kv.bias]

    def cost(self, workload: Workload) -> Cost:
        moved = 2 * query_bytes(workload) * (1 + 2 / workload.group)
        return Cost(flops=1.5 * moved / workload.dtype.itemsize, bytes=moved)


def random_projections(
    workload: Workload, device: torch.device, tokens: int, forecast_heads: int
) -> Arguments:
    """`heads`, `rotation` and `weights`."""
    heads = workload.kv_heads
    dim = workload.head_dim
    projected = randn(workload, device, tokens, workload.q_heads + 2 * heads + forecast_heads, dim)
    angles = torch.rand(tokens, dim // 2, device=device) * 7
    delta = torch.randn(heads, heads * dim, device=device) / (heads * dim) ** 0.5
    q_norm, k_norm = randn(workload, device, 2, dim) if workload.qk_norm else (None, None)
    weights = HeadWeights(delta, torch.randn(heads, device=device), q_norm, k_norm, 1e-6)
    return (
        Heads.of(projected, workload.q_heads, heads),
        torch.cat([angles.cos(), angles.sin()], 1),
        weights,
    )
