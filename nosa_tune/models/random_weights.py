"""Seeded random weights, for the presets and the search."""

import torch
from torch import Tensor

from nosa_tune.checkpoint.architecture import Architecture
from nosa_tune.checkpoint.quantised import StoredTensor
from nosa_tune.kernel_templates.linear.scaled import Scaled
from nosa_tune.models.linear import Linear
from nosa_tune.models.weights import Layer, Weights

# The share of RoPE's channel pairs that would turn a fixed query within a few tokens.
FAST_TURNING = 3 / 8


def random_weights(shape: Architecture, dtype: torch.dtype, device: torch.device) -> Weights:
    """Makes weights on the device that keep activations of ordinary size and tokens distinct."""
    weights = Weights.empty(shape, dtype, device, forecasts=True)
    generator = torch.Generator(device).manual_seed(0)
    for name, target in weights.named().items():
        # With the same strides, it gets the numbers that an unquantised model does.
        if isinstance(target, Scaled):
            unquantised = torch.empty_strided(
                target.values.shape, target.values.stride(), dtype=dtype, device=device
            )
            StoredTensor(_fill(name, unquantised, shape, generator)).copy_to(target)
        else:
            _fill(name, target, shape, generator)
    if shape.query_noise:
        for layer in weights.layers:
            _steady_layer(layer, shape, shape.query_noise, generator)
    return weights


def _steady_layer(
    layer: Layer, shape: Architecture, noise: float, generator: torch.Generator
) -> None:
    """Steadies each group's queries, and then each forecast."""
    q_width = shape.q_heads * shape.head_dim
    group_width = q_width // shape.kv_heads
    group_starts = range(0, q_width, group_width)
    forecast_starts = range(shape.qkv_width, len(layer.projections), shape.head_dim)
    parts = [layer.projections[start : start + group_width] for start in group_starts]
    parts += [layer.projections[start : start + shape.head_dim] for start in forecast_starts]
    for heads in parts:
        _steady(heads, noise, shape.head_dim, generator)


def _fill(name: str, tensor: Tensor, shape: Architecture, generator: torch.Generator) -> Tensor:
    if name.endswith(".A"):
        tensor.uniform_(0.5, 1.0, generator=generator)[1::2].neg_()
    elif name.endswith(".bias"):
        tensor.normal_(std=0.0 if shape.query_noise else 0.5, generator=generator)
    elif tensor.ndim == 1:
        tensor.uniform_(0.8, 1.2, generator=generator)
    else:
        unit_rows = "embed" in name and not shape.tied
        tensor.normal_(std=1.0 if unit_rows else tensor.shape[1] ** -0.5, generator=generator)
    return tensor


def _steady(heads: Linear, noise: float, head_dim: int, generator: torch.Generator) -> None:
    """Makes each query a fixed vector plus `noise` of itself, so that neighbours pick alike."""
    assert heads.bias is not None
    factor = heads.weight.scales if isinstance(heads.weight, Scaled) else heads.weight
    factor.mul_(noise)
    fixed = torch.randn(
        len(heads) // head_dim, 2, head_dim // 2, generator=generator, device=generator.device
    )
    fixed[..., : round(FAST_TURNING * head_dim / 2)] = 0
    rescaling = ((1 - noise**2) / fixed.square().mean((1, 2), keepdim=True)).sqrt()
    heads.bias.copy_((fixed * rescaling).flatten())
