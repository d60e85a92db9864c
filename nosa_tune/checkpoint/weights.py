"""A model's weights, laid out for the kernels, and their names in a checkpoint."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nosa_tune.checkpoint.architecture import Architecture

FORECAST_NAMES = ("q_future_proj.weight", "q_curr_proj.weight")


@dataclass(frozen=True)
class LayerWeights:
    attention_norm: Tensor
    projections: Tensor  # [heads * head_dim, hidden]: q, k, v, then SparDA's forecast for the next layer and for this
    delta: Tensor | None
    gain: Tensor | None
    output: Tensor
    mlp_norm: Tensor
    gate_up: Tensor  # [2 * mlp, hidden], rows alternating
    down: Tensor


@dataclass(frozen=True)
class Weights:
    architecture: Architecture
    embedding: Tensor
    layers: tuple[LayerWeights, ...]
    norm: Tensor
    lm_head: Tensor

    @classmethod
    def empty(cls, shape: Architecture, dtype: torch.dtype, device: torch.device, *, forecasts: bool) -> "Weights":
        def new(*sizes: int, dtype: torch.dtype = dtype) -> Tensor:
            return torch.empty(sizes, dtype=dtype, device=device)

        def layer(index: int) -> LayerWeights:
            heads = shape.q_heads + shape.kv_heads * (2 + forecasts * (2 if index == 0 else 1))
            cis_inputs = shape.kv_heads * shape.head_dim
            return LayerWeights(
                attention_norm=new(shape.hidden),
                projections=new(heads * shape.head_dim, shape.hidden),
                delta=new(shape.kv_heads, cis_inputs, dtype=torch.float32) if shape.has_cis else None,
                gain=new(shape.kv_heads, dtype=torch.float32) if shape.has_cis else None,
                output=new(shape.hidden, shape.q_heads * shape.head_dim),
                mlp_norm=new(shape.hidden),
                gate_up=new(2 * shape.mlp, shape.hidden),
                down=new(shape.hidden, shape.mlp),
            )

        embedding = new(shape.vocab, shape.hidden)
        lm_head = embedding if shape.tied else torch.empty_like(embedding)
        return cls(shape, embedding, tuple(map(layer, range(shape.layers))), new(shape.hidden), lm_head)

    @classmethod
    def random(cls, shape: Architecture, dtype: torch.dtype, device: torch.device) -> "Weights":
        """Seeded weights that keep activations of ordinary size and tokens distinct, made on the device."""
        weights = cls.empty(shape, dtype, device, forecasts=True)
        generator = torch.Generator(device).manual_seed(0)
        for name, tensor in weights.named().items():
            if name.endswith(".A"):
                tensor.uniform_(0.5, 1.0, generator=generator)[1::2].neg_()
            elif tensor.ndim == 1:
                tensor.uniform_(0.8, 1.2, generator=generator)
            else:
                unit_rows = "embed" in name and not shape.tied
                tensor.normal_(std=1.0 if unit_rows else tensor.shape[1] ** -0.5, generator=generator)
        return weights

    def named(self) -> dict[str, Tensor]:
        """Views of the weights under their names in a checkpoint."""
        shape = self.architecture
        named = {"model.embed_tokens.weight": self.embedding, "model.norm.weight": self.norm}
        if not shape.tied:
            named["lm_head.weight"] = self.lm_head
        for index, layer in enumerate(self.layers):
            q, rest = layer.projections.tensor_split([shape.q_heads * shape.head_dim])
            names = ("k_proj.weight", "v_proj.weight", *FORECAST_NAMES)
            attention = dict(zip(names, rest.split(shape.kv_heads * shape.head_dim), strict=False))
            tensors = {
                "input_layernorm.weight": layer.attention_norm,
                "self_attn.q_proj.weight": q,
                **{f"self_attn.{name}": tensor for name, tensor in attention.items()},
                "self_attn.delta.weight": layer.delta,
                "self_attn.A": layer.gain,
                "self_attn.o_proj.weight": layer.output,
                "post_attention_layernorm.weight": layer.mlp_norm,
                "mlp.gate_proj.weight": layer.gate_up[0::2],
                "mlp.up_proj.weight": layer.gate_up[1::2],
                "mlp.down_proj.weight": layer.down,
            }
            named |= {f"model.layers.{index}.{name}": tensor for name, tensor in tensors.items() if tensor is not None}
        return named

    def first_layers(self, count: int) -> "Weights":
        return replace(self, layers=self.layers[:count])

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.named().values())
