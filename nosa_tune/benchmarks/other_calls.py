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
MAMBA_CHUNK = 256


def mamba_state_update(batch: int = 64, channels: int = MAMBA_CHANNELS) -> list[Tensor]:
    """Takes one decode step. A head's channels share its step size, decay and skip weight."""
    state = randn(batch, MAMBA_HEADS, channels, MAMBA_STATE)
    x = randn(batch, MAMBA_HEADS, channels)
    decay = -1 - torch.rand(MAMBA_HEADS, 1, 1, device=DEVICE)
    skip, step_bias = randn(2, MAMBA_HEADS, 1, dtype=torch.float32).expand(-1, -1, channels)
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


def mamba_chunk_states(batch: int = 2, tokens: int = 4096) -> list[Tensor]:
    """Computes the state that each chunk of a prompt adds. This kernel has an autotuner."""
    x = randn(batch, tokens, MAMBA_HEADS, MAMBA_CHANNELS)
    inputs_to_state = randn(batch, tokens, 1, MAMBA_STATE)
    steps = torch.rand(batch, MAMBA_HEADS, tokens // MAMBA_CHUNK, MAMBA_CHUNK, device=DEVICE) / 32
    log_decays = -steps.cumsum(3)
    states_of = resolve_name("mamba_ssm.ops.triton.ssd_chunk_state:_chunk_state_fwd")
    return [states_of(inputs_to_state, x, steps, log_decays)]


def unsloth_fp8_product(**sizes: int) -> list[Tensor]:
    multiply = resolve_name("unsloth.kernels.fp8:w8a8_block_fp8_matmul_triton")
    return block_fp8_product(multiply, **sizes)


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
