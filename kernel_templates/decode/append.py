"""All that one new token adds to a layer: RoPE, cis, its K and V, and any window that it ends."""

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
from nosa_tune.kernel_templates.cache.rounding import as_integers, integers_and_scales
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
    key_scales: Strided,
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
    ROUNDED: tl.constexpr = key_scales is not None
    await_previous()
    row, head, position, physical_blocks = locate_head(step, KV_HEADS)
    program = tl.program_id(0)
    own_block = position // BLOCK
    place = position % BLOCK
    channel = tl.arange(0, DIM)[None, :]
    physical_block = tl.load(physical_blocks + own_block)

    if GROUP > 0:
        head_in_group = tl.arange(0, triton.next_power_of_2(GROUP))[:, None]
        q_out = q + (program * GROUP + head_in_group) * DIM
        heads = locate(q_in, row, head * GROUP + head_in_group)
        rotate(
            heads,
            q_out,
            is_real=head_in_group < GROUP,
            rotation=rotation,
            row=row,
            norm=q_norm,
            eps=eps,
            DIM=DIM,
            ROUNDED=ROUNDED,
        )
    for nth in tl.static_range(FORECASTS):
        target = forecasts + (nth * tl.num_programs(0) + program) * DIM
        source = locate(forecasts_in, row, nth * KV_HEADS + head)
        rotate(
            source, target, is_real=None, rotation=rotation, row=row, norm=None, eps=eps, DIM=DIM
        )

    # The key and the value.
    head_scale = (
        locate(key_scales, physical_block, head, place) + tl.arange(0, 1) if ROUNDED else None
    )
    first, second = rotate(
        source=locate(k_in, row, head),
        target=locate(k, physical_block, head, place),
        is_real=None,
        rotation=rotation,
        row=row,
        norm=k_norm,
        eps=eps,
        DIM=DIM,
        ROUNDED=ROUNDED,
        key_scales=head_scale,
    )
    key = tl.join(first, second).T.reshape(1, DIM).to(v.data.dtype.element_ty)
    value = tl.load(locate(v_in, row, head) + channel)
    tl.store(locate(v, physical_block, head, place) + channel, value)
    if pool_k is not None:
        tl.store(
            locate(pool_k, own_block % RECENT, program, place) + channel,
            as_integers(key)[0] if ROUNDED else key,
        )
        tl.store(locate(pool_v, own_block % RECENT, program, place) + channel, value)
    # The bias.
    if delta is None:
        tl.store(locate(bias, physical_block, head, place), 0.0)
    else:
        v_head = tl.arange(0, triton.next_power_of_2(ALL_HEADS))[:, None]
        values = tl.load(locate(all_v, row, v_head) + channel, v_head < ALL_HEADS, 0.0).to(
            tl.float32
        )
        weights = tl.load(
            delta + (head * ALL_HEADS + v_head) * DIM + channel, v_head < ALL_HEADS, 0.0
        )
        logit = tl.sum(values * weights)
        tl.store(locate(bias, physical_block, head, place), cis_bias(logit, tl.load(gain + head)))
    # InfiniGen's partial key.
    if channels is not None:
        partial_channel = tl.arange(0, CHANNELS)
        basis = tl.load(
            channels + (program * DIM + channel) * CHANNELS + partial_channel[:, None]
        ).to(tl.float32)
        tl.store(
            locate(partial_keys, physical_block, head, place) + partial_channel,
            tl.sum(basis * key.to(tl.float32), 1),
        )

    # The window that this token ends, if it ends one.
    if position % STRIDE == STRIDE - 1:
        tl.debug_barrier()  # other threads stored the newest key and bias
        window = place // STRIDE + tl.zeros([1, 1], tl.int32)
        token_physical, token_place, exists = window_tokens(physical_blocks, own_block, window)
        if pool_k is None:
            keys = locate(k, token_physical, head, token_place)
        else:
            keys = locate(
                pool_k, (own_block + (token_place > place)) % RECENT, program, token_place
            )
        keys = tl.load(keys[:, :, None] + channel[None, :, :], exists[:, :, None], 0.0)
        total = sum_keys(
            keys, locate(key_scales, token_physical, head, token_place) if ROUNDED else None, exists
        )
        tl.store(locate(windows, physical_block, head, window) + channel, total / WINDOW)
        tl.store(
            locate(importance, physical_block, head, window),
            mean_bias(locate(bias, token_physical, head, token_place), exists),
        )


class Append(StepTemplate):
    """Takes what `RopeCis` does, and returns q and forecasts [0 to 2, batch, kv_heads, head_dim].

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
        pool_k, pool_v = pool.parts() if pool else (None, None)
        _append[(len(q) * kv.heads,)](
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
            windows=strided(kv.windows),
            importance=strided(kv.importance),
            key_scales=strided_if_any(kv.key_scales),
            step=step.over(kv),
            # With offload, and with InfiniGen.
            pool_k=strided_if_any(pool_k),
            pool_v=strided_if_any(pool_v),
            partial_keys=None if channels is None else strided(kv.required_summaries()),
            channels=channels,
            # The sizes and the config.
            KV_HEADS=kv.heads,
            GROUP=q.shape[1] // kv.heads,
            FORECASTS=len(forecasts),
            ALL_HEADS=heads.all_v.shape[1],
            DIM=kv.head_dim,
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
        pieces = tuple(Piece(first_entry, position, position + 1) for first_entry, position in step)
        batch = Batch(pieces, heads.k.device)
        q, forecasts = RopeCis().reference(heads, rotation, weights, kv, batch)
        Compress().reference(kv, batch)
        for index, (first_entry, position) in enumerate(step):
            own_block, place = divmod(position, BLOCK_TOKENS)
            slot = int(kv.block_table[first_entry + own_block]), slice(None), place
            if pool:
                k, v = keys_and_values(pool.pages[index, :, own_block % RECENT_BLOCKS])
                k[:, place] = kv.k[slot]
                v[:, place] = kv.v[slot]
            if channels is not None:
                kv.required_summaries()[slot] = torch.einsum(
                    "gd,gdc->gc", kv.keys(*slot).float(), channels[index].float()
                )
        return q, forecasts.unflatten(1, (-1, kv.heads)).transpose(0, 1).contiguous()

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        kv, step = typical_step(replace(workload, keys=512), device)
        kv, channels = with_partial_keys(workload, kv)
        inputs = random_projections(workload, device, len(step), forecast_heads=workload.kv_heads)
        return *inputs, kv, step, None, channels

    def overwrites(self, arguments: Arguments) -> list[Tensor]:
        kv: KVView = arguments[3]
        return [kv.k, kv.v, kv.bias, kv.windows, kv.importance, kv.required_summaries()]

    def written(self, arguments: Arguments) -> list[Tensor]:
        return [arguments[3].keys(), *self.overwrites(arguments)[1:]]

    def restore(self, arguments: Arguments) -> None:
        """Refills the earlier keys, which the windows need.

        They are small, so that most of any error comes from the new token.
        """
        kv: KVView = arguments[3]
        k = _small(kv.k)
        kv.bias.copy_(_small(kv.bias))
        if kv.key_scales is not None:
            k, kv.key_scales[:] = integers_and_scales(k)
        kv.k.copy_(k)

    def cost(self, workload: Workload) -> Cost:
        elements = workload.batch * (workload.q_heads + 3 * workload.kv_heads) * workload.head_dim
        return Cost(flops=3 * elements, bytes=2 * elements * workload.dtype.itemsize)


def _small(like: Tensor) -> Tensor:
    return torch.arange(like.numel(), device=like.device).view(like.shape) % 251 / 2**14
