"""A model's weights, laid out for the kernels, and their names in a checkpoint."""

import hashlib
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional as F

from nosa_tune.checkpoint.architecture import Architecture
from nosa_tune.checkpoint.files import FORECAST_NAMES
from nosa_tune.dispatch.kernels import Kernels
from nosa_tune.errors import NotFiniteError
from nosa_tune.kernel_templates.cache.rope_cis import HeadWeights
from nosa_tune.kernel_templates.linear.scaled import Scaled, values_of
from nosa_tune.kernel_templates.workload import dtype_name
from nosa_tune.models.linear import OUTPUT, Linear, Norm

SKETCHED_COLUMNS = 64


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    projections: Linear  # to q, k, v, then SparDA's forecast for the next layer and for this
    heads: HeadWeights
    output: Linear
    mlp_norm: Norm
    gate_up: Linear  # to gate and up in turn
    down: Linear


@dataclass(frozen=True)
class Weights:
    architecture: Architecture
    embedding: Tensor
    layers: tuple[Layer, ...]
    norm: Norm
    lm_head: Linear

    @classmethod
    def empty(
        cls, shape: Architecture, dtype: torch.dtype, device: torch.device, *, forecasts: bool
    ) -> "Weights":
        def new(*sizes: int, dtype: torch.dtype = dtype) -> Tensor:
            return torch.empty(sizes, dtype=dtype, device=device)

        def matrix(rows: int, columns: int) -> Tensor | Scaled:
            return Scaled.empty(rows, columns, device) if shape.quantization else new(rows, columns)

        def norm() -> Norm:
            return Norm(new(shape.hidden), shape.eps)

        def layer(index: int) -> Layer:
            forecast_count = 0
            if forecasts:
                forecast_count = 2 if index == 0 else 1  # layer 0 also forecasts for itself
            heads = shape.q_heads + shape.kv_heads * (2 + forecast_count)
            # The forecasts have no bias, so theirs stays 0.
            bias = new(heads * shape.head_dim).zero_() if shape.qkv_bias else None
            head_weights = HeadWeights(eps=shape.eps)
            if shape.has_cis:
                delta = new(shape.kv_heads, shape.kv_heads * shape.head_dim, dtype=torch.float32)
                gain = new(shape.kv_heads, dtype=torch.float32)
                head_weights = head_weights._replace(delta=delta, gain=gain)
            if shape.qk_norm:
                head_weights = head_weights._replace(
                    q_norm=new(shape.head_dim), k_norm=new(shape.head_dim)
                )
            return Layer(
                attention_norm=norm(),
                projections=Linear(matrix(heads * shape.head_dim, shape.hidden), bias),
                heads=head_weights,
                output=Linear(
                    matrix(shape.hidden, shape.q_heads * shape.head_dim),
                    None,
                    shape.residual_scale,
                    OUTPUT,
                ),
                mlp_norm=norm(),
                gate_up=Linear(matrix(2 * shape.mlp, shape.hidden)),
                down=Linear(matrix(shape.hidden, shape.mlp), scale=shape.residual_scale),
            )

        embedding = new(shape.vocab, shape.hidden)
        lm_head = Linear(
            embedding if shape.tied else torch.empty_like(embedding), scale=shape.logit_scale
        )
        return cls(shape, embedding, tuple(map(layer, range(shape.layers))), norm(), lm_head)

    def embed(self, ids: Tensor) -> Tensor:
        x = F.embedding(ids, self.embedding)
        scale = self.architecture.embedding_scale
        return x if scale == 1 else x.mul_(scale)

    def logits(self, kernels: Kernels, states: Tensor) -> Tensor:
        return self.lm_head(kernels, states, self.norm)

    def named(self) -> dict[str, Tensor | Scaled]:
        """Gives views of the weights, under their names in a checkpoint."""
        shape = self.architecture
        kv_width = shape.kv_heads * shape.head_dim
        named: dict[str, Tensor | Scaled] = {
            "model.embed_tokens.weight": self.embedding,
            "model.norm.weight": self.norm.weight,
        }
        if not shape.tied:
            named["lm_head.weight"] = self.lm_head.weight
        for index, layer in enumerate(self.layers):
            # q is followed by k, v and any forecasts, which are all as wide as one another.
            q_width = shape.q_heads * shape.head_dim
            edges = [0, *range(q_width, len(layer.projections) + 1, kv_width)]
            parts = (layer.projections[start:stop] for start, stop in pairwise(edges))
            part_names = ("q_proj.weight", "k_proj.weight", "v_proj.weight", *FORECAST_NAMES)
            attention = dict(zip(part_names, parts, strict=False))
            tensors = {
                "input_layernorm.weight": layer.attention_norm.weight,
                **{f"self_attn.{name}": part.weight for name, part in attention.items()},
                **{
                    f"self_attn.{name}_proj.bias": attention[f"{name}_proj.weight"].bias
                    for name in "qkv"
                },
                "self_attn.delta.weight": layer.heads.delta,
                "self_attn.A": layer.heads.gain,
                "self_attn.q_norm.weight": layer.heads.q_norm,
                "self_attn.k_norm.weight": layer.heads.k_norm,
                "self_attn.o_proj.weight": layer.output.weight,
                "post_attention_layernorm.weight": layer.mlp_norm.weight,
                "mlp.gate_proj.weight": layer.gate_up[0::2].weight,
                "mlp.up_proj.weight": layer.gate_up[1::2].weight,
                "mlp.down_proj.weight": layer.down.weight,
            }
            named |= {
                f"model.layers.{index}.{name}": tensor
                for name, tensor in tensors.items()
                if tensor is not None
            }
        return named

    def not_finite(self) -> NotFiniteError:
        """Makes the error for logits that are not finite, with its cause."""
        dtype = dtype_name(self.embedding.dtype)
        remedy = ""
        if self.embedding.dtype == torch.float16:
            remedy = "; try dtype=bfloat16, which has more range"
        faulty = (
            f"the weight {name}"
            for name, tensor in self.named().items()
            if not tensor.float().isfinite().all()
        )
        return NotFiniteError(
            f"the logits are not finite: {next(faulty, 'an activation')} is NaN or infinite in "
            f"{dtype}{remedy}"
        )

    def digest(self, *, forecasts: bool) -> str:
        """Digests the sums of each matrix's bits by row and by column, which are quick to find."""
        hasher = hashlib.sha256()
        named = self.named()
        for name, weight in sorted(named.items()):
            if name.endswith(FORECAST_NAMES) and not forecasts:
                continue
            for tensor in weight if isinstance(weight, Scaled) else [weight]:
                bits = torch.atleast_2d(tensor).view(torch.int32)
                sums = torch.cat([bits.sum(axis, dtype=torch.int32) for axis in (0, 1)])
                hasher.update(sums.cpu().numpy().tobytes())
        return hasher.hexdigest()[:32]

    def sketch(self) -> Tensor:
        """Takes a few weights of each head of q, k and v, which tell one model from another.

        The result is [layers, values], on the host.
        """
        shape = self.architecture
        first_rows = slice(0, shape.qkv_width, shape.head_dim)
        by_layer = [
            layer.projections[first_rows].weight.float()[:, :SKETCHED_COLUMNS]
            for layer in self.layers
        ]
        return torch.stack(by_layer).flatten(1).cpu()

    def first_layers(self, count: int) -> "Weights":
        return replace(self, layers=self.layers[:count])

    @property
    def nbytes(self) -> int:
        return sum(values_of(tensor).nbytes for tensor in self.named().values())
