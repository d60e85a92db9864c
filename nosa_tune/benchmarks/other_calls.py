"""Calls of Mamba's, Unsloth's and SageAttention's own functions, at sizes of real models.

Each gives the tensors that it computed.
"""

from collections.abc import Callable
from pkgutil import resolve_name

import torch
from torch import Tensor

from nosa_tune.benchmarks.libraries import DEVICE, DIM, HEADS, TOKENS, block_fp8_product, randn

# Mamba2-2.7B's mixer.
MAMBA_HEADS = 80
MAMBA_CHANNELS = 64
MAMBA_STATE = 128


def mamba_state_update(batch: int = 64) -> list[Tensor]:
    """Takes one decode step. A head's channels share its step size, decay and skip weight."""
    state = randn(batch, MAMBA_HEADS, MAMBA_CHANNELS, MAMBA_STATE)
    x = randn(batch, MAMBA_HEADS, MAMBA_CHANNELS)
    decay = -1 - torch.rand(MAMBA_HEADS, 1, 1, device=DEVICE)
    skip, step_bias = randn(2, MAMBA_HEADS, 1, dtype=torch.float32).expand(-1, -1, MAMBA_CHANNELS)
    update = resolve_name("mamba_ssm.ops.triton.selective_state_update:selective_state_update")
    out = update(
        state,
        x,
        dt=randn(batch, MAMBA_HEADS, 1).expand_as(x),
        A=decay.expand_as(state[0]),
        B=randn(batch, 1, MAMBA_STATE),
        C=randn(batch, 1, MAMBA_STATE),
        D=skip,
        dt_bias=step_bias,
        dt_softplus=True,
    )
    return [out, state]


def unsloth_fp8_product() -> list[Tensor]:
    return block_fp8_product(resolve_name("unsloth.kernels.fp8:w8a8_block_fp8_matmul_triton"))


def sage_attention(batch: int = 2, tokens: int = TOKENS) -> list[Tensor]:
    """Rounds q and k to 8 bits, and then attends causally."""
    q, k, v = randn(3, batch, HEADS, tokens, DIM, dtype=torch.float16)
    quantise = resolve_name("sageattention.quant_per_block:per_block_int8")
    attend = resolve_name("sageattention.attn_qk_int8_per_block_causal:forward")
    q, q_scales, k, k_scales = quantise(q, k)
    return [attend(q, k, v, q_scales, k_scales, output_dtype=torch.float16)]


CALLS: dict[str, Callable[[], list[Tensor]]] = {
    "mamba-state-update": mamba_state_update,
    "unsloth-fp8": unsloth_fp8_product,
    "sage-attention": sage_attention,
}
