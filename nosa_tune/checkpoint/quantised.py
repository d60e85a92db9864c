"""Checkpoints whose weights are in FP8, with a scale for each matrix, each row or each tile."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nosa_tune.errors import CheckpointError
from nosa_tune.kernel_templates.linear.scaled import E4M3, Scaled

SCALES = ("weight_scale", "weight_scale_inv")  # beside a weight. Either one multiplies.
# Inputs are scaled at run time, which is no less exact than by a stored scale. Zero points are 0
# where it is symmetric.
UNUSED = ("input_scale", "activation_scale", "input_zero_point", "weight_zero_point")
TILE = 128


def check_quantization_config(settings: Any) -> None:
    """Raises unless a `quantization_config` describes such a checkpoint."""
    if settings is None:
        return
    try:
        rules = _rules(settings)
    except (AttributeError, TypeError):
        raise CheckpointError(
            f"the config's quantization_config is malformed: {settings!r}"
        ) from None
    for name, value, allowed in rules:
        if value not in allowed:
            raise CheckpointError(
                f"this kind of quantised checkpoint is not supported (its {name} is {value!r}); "
                "only FP8 is, "
                "with scales for each matrix, each output or each 128 x 128 tile"
            )


def _rules(settings: dict[str, Any]) -> list[tuple[str, Any, tuple[Any, ...]]]:
    """Lists each setting's name, its value and the values that are supported."""

    def rules_for(
        part: dict[str, Any], prefix: str = "", **allowed: tuple[Any, ...]
    ) -> list[tuple[str, Any, tuple[Any, ...]]]:
        return [(prefix + name, part.get(name), values) for name, values in allowed.items()]

    tiles = None, [TILE, TILE]
    if settings.get("quant_method") == "fp8":
        return rules_for(
            settings,
            weight_block_size=tiles,
            activation_scheme=(None, "dynamic", "static"),
            fmt=(None, "e4m3"),
        )
    rules = rules_for(
        settings,
        quant_method=("compressed-tensors",),
        kv_cache_scheme=(None, {}),
        transform_config=(None, {}),
    )
    sparsity = settings.get("sparsity_config")
    if sparsity:
        # The zeros are then stored as any other value.
        rules += rules_for(sparsity, "sparsity_config's ", format=("dense",))
    for group in (settings.get("config_groups") or {}).values():
        e4m3 = {"type": ("float",), "num_bits": (8,), "symmetric": (None, True)}
        rules += rules_for(group, output_activations=(None,))
        rules += rules_for(
            group["weights"],
            "weights' ",
            **e4m3,
            strategy=("tensor", "channel", "block"),
            block_structure=tiles,
        )
        inputs = group.get("input_activations")
        if inputs:
            rules += rules_for(inputs, "inputs' ", **e4m3)
    return rules


class StoredTensor(NamedTuple):
    """A tensor in a file, with its scales if it is in FP8."""

    values: Tensor
    scales: Tensor | None = None

    def fault(self) -> str | None:
        """Says why it cannot be loaded, or returns None if it can."""
        if self.values.dtype != E4M3:
            if self.values.is_floating_point() and self.values.itemsize > 1:
                return None if self.scales is None else f"has a scale, but is {self.values.dtype}"
            return f"is {self.values.dtype}, and quantised weights of that kind are not supported"
        if self.values.ndim != 2 or self.scales is None or not self.scales.is_floating_point():
            return "is quantised, and must be a matrix with a weight_scale or a weight_scale_inv"
        tiles = [math.ceil(size / TILE) for size in self.values.shape]
        if self._by_row or list(self.scales.shape) == tiles:
            return None
        return (
            f"has scales of shape {list(self.scales.shape)}, not [1], "
            f"{[len(self.values), 1]} or {tiles}"
        )

    @property
    def _by_row(self) -> bool:
        return self.scales is not None and (
            self.scales.numel() == 1 or self.scales.shape == (len(self.values), 1)
        )

    def dequantised(self, device: torch.device) -> Tensor:
        """Computes the tensor that it stands for."""
        if self.scales is None:
            return self.values
        (rows, columns) = self.values.shape
        scales = self.scales.to(device, torch.float32)
        if not self._by_row:
            scales = scales.repeat_interleave(TILE, 0).repeat_interleave(TILE, 1)[:rows, :columns]
        return self.values.to(device).float() * scales

    def copy_to(self, target: Tensor | Scaled) -> None:
        """Copies it in. Scales for each row are our own format, so such weights keep their bits."""
        if isinstance(target, Tensor):
            target.copy_(self.dequantised(target.device))
            return
        device = target.values.device
        source = self if self._by_row else Scaled.of(self.dequantised(device).to(device))
        for part, value in zip(target, source, strict=True):
            assert value is not None
            part.copy_(value)


def with_scales(tensors: dict[str, Tensor]) -> dict[str, StoredTensor]:
    """Pairs each weight with its scales, and leaves out the tensors that only quantising needs."""
    stored = {}
    taken: set[str] = set()
    for name, tensor in tensors.items():
        stored[name] = StoredTensor(tensor)
        if not name.endswith(".weight"):
            continue
        layer = name.removesuffix("weight")
        scale_names = [layer + ending for ending in SCALES if layer + ending in tensors]
        if scale_names:
            stored[name] = StoredTensor(tensor, tensors[scale_names[0]])
            taken.add(scale_names[0])
            taken.update(layer + ending for ending in UNUSED)
    return {name: tensor for name, tensor in stored.items() if name not in taken}
