"""Everything that one new token adds to a layer: RoPE, cis, its K and V, and any window that it
completes.
"""

from dataclasses import dataclass, replace
from typing import Literal

import torch
import triton
import triton.language as tl
from torch import Tensor

from nosa_tune.kernel_templates.cache.address import (
    BLOCK,
    CHANNELS,
    STRIDE,
    WINDOW,
    Strided,
    locate,
    strided,
    strided_if_any,
)
from nosa_tune.kernel_templates.cache.batch import Batch, Piece
from nosa_tune.kernel_templates.cache.compress import Compress, mean_bias, sum_keys, window_tokens
from nosa_tune.kernel_templates.cache.rope_cis import (
    Heads,
    HeadWeights,
    RopeCis,
    cis_bias,
    random_projections,
    rotate,
)
from nosa_tune.kernel_templates.cache.rounding import as_integers, integers_and_units
from nosa_tune.kernel_templates.cache.view import BLOCK_TOKENS, KVView, keys_and_values
from nosa_tune.kernel_templates.decode.examples import StepTemplate, typical_step, with_partial_keys
from nosa_tune.kernel_templates.decode.step import RECENT, RECENT_BLOCKS, Pool, Step, locate_head
from nosa_tune.kernel_templates.examples import ATTENTION_SHAPE
from nosa_tune.kernel_templates.overlap import await_previous, can_overlap
from nosa_tune.kernel_templates.template import Arguments, Config, Cost
from nosa_tune.kernel_templates.workload import Workload


@dataclass(frozen=True)
class AppendConfig(Config):
    warps: Literal[1, 2, 4, 8] = 4


@triton.jit
def _append(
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
    windows: Strided,
    importance: Strided,
    units: Strided,
    pool_k: Strided,
    pool_v: Strided,
    partial_keys: Strided,
    channels: tl.tensor,
    step: tl.tuple,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    FORECASTS: tl.constexpr,
    ALL_HEADS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """One program: one sequence and KV head.

    With a pool, K and V are on the host, and are written but never read.
    """
    ROUNDED: tl.constexpr = units is not None
    await_previous()
    row, head, position, homes = locate_head(step, KV_HEADS)
    program = tl.program_id(0)
    own = position // BLOCK
    place = position % BLOCK
    channel = tl.arange(0, DIM)[None, :]
    home = tl.load(homes + own)

    if GROUP > 0:
        member = tl.arange(0, triton.next_power_of_2(GROUP))[:, None]
        q_out = q + (program * GROUP + member) * DIM
        heads = locate(q_in, row, head * GROUP + member)
        rotate(heads, q_out, member < GROUP, rotation, row, q_norm, eps, DIM, ROUNDED)
    for nth in tl.static_range(FORECASTS):
        out = forecasts + (nth * tl.num_programs(0) + program) * DIM
        rotate(
            locate(forecasts_in, row, nth * KV_HEADS + head),
            out,
            None,
            rotation,
            row,
            None,
            eps,
            DIM,
        )

    unit = locate(units, home, head, place) + tl.arange(0, 1) if ROUNDED else None
    first, second = rotate(
        locate(k_in, row, head),
        locate(k, home, head, place),
        None,
        rotation,
        row,
        k_norm,
        eps,
        DIM,
        ROUNDED,
        unit,
    )
    key = tl.join(first, second).T.reshape(1, DIM).to(v.data.dtype.element_ty)
    value = tl.load(locate(v_in, row, head) + channel)
    tl.store(locate(v, home, head, place) + channel, value)
    if pool_k is not None:
        tl.store(
            locate(pool_k, own % RECENT, program, place) + channel,
            as_integers(key)[0] if ROUNDED else key,
        )
        tl.store(locate(pool_v, own % RECENT, program, place) + channel, value)
    if delta is None:
        tl.store(locate(bias, home, head, place), 0.0)
    else:
        source = tl.arange(0, triton.next_power_of_2(ALL_HEADS))[:, None]
        values = tl.load(locate(all_v, row, source) + channel, source < ALL_HEADS, 0.0).to(
            tl.float32
        )
        logit = tl.sum(
            values
            * tl.load(delta + (head * ALL_HEADS + source) * DIM + channel, source < ALL_HEADS, 0.0)
        )
        tl.store(locate(bias, home, head, place), cis_bias(logit, tl.load(gain + head)))
    if channels is not None:
        kept = tl.arange(0, CHANNELS)
        basis = tl.load(channels + (program * DIM + channel) * CHANNELS + kept[:, None]).to(
            tl.float32
        )
        tl.store(
            locate(partial_keys, home, head, place) + kept, tl.sum(basis * key.to(tl.float32), 1)
        )

    if position % STRIDE == STRIDE - 1:
        tl.debug_barrier()  # other threads stored the newest key and bias
        window = place // STRIDE + tl.zeros([1, 1], tl.int32)
        token_home, token_place, exists = window_tokens(homes, own, window)
        if pool_k is None:
            keys = locate(k, token_home, head, token_place)
        else:
            keys = locate(pool_k, (own + (token_place > place)) % RECENT, program, token_place)
        keys = tl.load(keys[:, :, None] + channel[None, :, :], exists[:, :, None], 0.0)
        total = sum_keys(
            keys, locate(units, token_home, head, token_place) if ROUNDED else None, exists
        )
        tl.store(locate(windows, home, head, window) + channel, total / WINDOW)
        tl.store(
            locate(importance, home, head, window),
            mean_bias(locate(bias, token_home, head, token_place), exists),
        )


class Append(StepTemplate):
    """Takes what `RopeCis` does, and returns q and the forecasts, which are [0 to 2, batch,
    kv_heads, head_dim].

    With InfiniGen's `channels`, it also adds the key along those to the view's summaries.
    """

    name = "append"
    config = AppendConfig
    depends_on = (*ATTENTION_SHAPE, "qk_norm", "batch")

    def launch(
        self,
        config: AppendConfig,
        heads: Heads,
        rotation: Tensor | None,
        weights: HeadWeights,
        kv: KVView,
        step: Step,
        pool: Pool | None = None,
        channels: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        q = heads.q.new_empty(heads.q.shape)
        forecasts = q.new_empty(heads.forecasts.shape[1] // kv.heads, len(q), kv.heads, kv.head_dim)
        _append[(len(q) * kv.heads,)](
            *map(strided, heads),
            rotation,
            *weights,
            q,
            forecasts,
            *map(strided, (kv.k, kv.v, kv.bias, kv.windows, kv.importance)),
            strided_if_any(kv.units),
            *map(strided, pool.parts()) if pool else (None, None),
            None if channels is None else strided(kv.kept()),
            channels,
            step.over(kv),
            kv.heads,
            q.shape[1] // kv.heads,
            len(forecasts),
            heads.all_v.shape[1],
            kv.head_dim,
            num_warps=config.warps,
            launch_pdl=can_overlap(),
            enable_fp_fusion=True,
        )
        return q, forecasts

    def reference(
        self,
        heads: Heads,
        rotation: Tensor | None,
        weights: HeadWeights,
        kv: KVView,
        step: Step,
        pool: Pool | None = None,
        channels: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        batch = Batch(
            tuple(Piece(first, position, position + 1) for first, position in step), heads.k.device
        )
        q, forecasts = RopeCis().reference(heads, rotation, weights, kv, batch)
        Compress().reference(kv, batch)
        for index, (first, position) in enumerate(step):
            own, place = divmod(position, BLOCK_TOKENS)
            new = int(kv.block_table[first + own]), slice(None), place
            if pool:
                k, v = keys_and_values(pool.pages[index, :, own % RECENT_BLOCKS])
                k[:, place] = kv.k[new]
                v[:, place] = kv.v[new]
            if channels is not None:
                kv.kept()[new] = torch.einsum(
                    "gd,gdc->gc", kv.keys(*new).float(), channels[index].float()
                )
        return q, forecasts.unflatten(1, (-1, kv.heads)).transpose(0, 1).contiguous()

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        kv, step = typical_step(replace(workload, keys=512), device)
        kv, channels = with_partial_keys(workload, kv)
        inputs = random_projections(workload, device, len(step), forecast_heads=workload.kv_heads)
        return *inputs, kv, step, None, channels

    def overwrites(self, arguments: Arguments) -> list[Tensor]:
        kv: KVView = arguments[3]
        return [kv.k, kv.v, kv.bias, kv.windows, kv.importance, kv.kept()]

    def written(self, arguments: Arguments) -> list[Tensor]:
        return [arguments[3].keys(), *self.overwrites(arguments)[1:]]

    def restore(self, arguments: Arguments) -> None:
        """The windows need the earlier keys.

        Small ones leave the new token most of the say in the error.
        """
        kv: KVView = arguments[3]
        k = _small(kv.k)
        kv.bias.copy_(_small(kv.bias))
        if kv.units is not None:
            k, kv.units[:] = integers_and_units(k)
        kv.k.copy_(k)

    def cost(self, workload: Workload) -> Cost:
        elements = workload.batch * (workload.q_heads + 3 * workload.kv_heads) * workload.head_dim
        return Cost(flops=3 * elements, bytes=2 * elements * workload.dtype.itemsize)


def _small(like: Tensor) -> Tensor:
    return torch.arange(like.numel(), device=like.device).view(like.shape) % 251 / 2**14
