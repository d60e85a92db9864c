"""Checkpoints whose weights are in FP8: with a scale for each row, as compressed-tensors has, or each tile."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from nosa_tune.errors import CheckpointError
from nosa_tune.kernel_templates.fp8.scaled import E4M3, Scaled

ROW_SCALE, TILE_SCALE = "_scale", "_scale_inv"  # after a weight's name. Both multiply.
TILE = 128


def check_quantization_config(settings: Any) -> None:
    """Raises unless it describes one of the two."""
    if settings is None:
        return
    try:
        rules = _rules(settings)
    except (AttributeError, TypeError):
        raise CheckpointError(f"the config's quantization_config is malformed: {settings!r}") from None
    for name, value, allowed in rules:
        if value not in allowed:
            raise CheckpointError(
                f"this kind of quantised checkpoint is not supported (its {name} is {value!r}); only FP8 is, "
                "with scales for each output or each 128 x 128 tile, and with inputs scaled at run time"
            )


def _rules(settings: dict[str, Any]) -> list[tuple[str, Any, tuple[Any, ...]]]:
    """Each setting's name, its value and the values that are supported."""

    def of(
        part: dict[str, Any], prefix: str = "", **allowed: tuple[Any, ...]
    ) -> list[tuple[str, Any, tuple[Any, ...]]]:
        return [(prefix + name, part.get(name), values) for name, values in allowed.items()]

    if settings.get("quant_method") == "fp8":
        return of(settings, weight_block_size=([TILE, TILE],), activation_scheme=(None, "dynamic"), fmt=(None, "e4m3"))
    unused: dict[str, tuple[Any, ...]] = dict.fromkeys(
        ("kv_cache_scheme", "sparsity_config", "transform_config"), (None, {})
    )
    rules = of(settings, "", quant_method=("compressed-tensors",), **unused)
    for group in (settings.get("config_groups") or {}).values():
        e4m3 = {"type": ("float",), "num_bits": (8,), "symmetric": (None, True)}
        rules += of(group, output_activations=(None,)) + of(
            group["weights"], "weights' ", **e4m3, strategy=("channel",)
        )
        if inputs := group.get("input_activations"):
            rules += of(inputs, "inputs' ", **e4m3, strategy=("token",), dynamic=(True,))
    return rules


class Stored(NamedTuple):
    """A tensor in a file, with its scales if it is in FP8."""

    values: Tensor
    row_scales: Tensor | None = None
    tile_scales: Tensor | None = None

    def fault(self) -> str | None:
        scales = [one for one in self[1:] if one is not None]
        if self.values.dtype != E4M3:
            if self.values.is_floating_point() and self.values.itemsize > 1:
                return f"has a scale, but is {self.values.dtype}" if scales else None
            return f"is {self.values.dtype}, and quantised weights of that kind are not supported"
        if self.values.ndim != 2 or len(scales) != 1 or not scales[0].is_floating_point():
            return "is quantised, and must be a matrix with either a weight_scale or a weight_scale_inv"
        rows, columns = self.values.shape
        sizes = [rows, 1] if self.tile_scales is None else [-(-rows // TILE), -(-columns // TILE)]
        return None if list(scales[0].shape) == sizes else f"has scales of shape {list(scales[0].shape)}, not {sizes}"

    def plain(self, device: torch.device) -> Tensor:
        """What it stands for."""
        if self.row_scales is not None:
            return Scaled(self.values.to(device), self.row_scales.to(device, torch.float32)).float()
        if self.tile_scales is None:
            return self.values
        (rows, columns), scales = self.values.shape, self.tile_scales.to(device, torch.float32)
        return (
            self.values.to(device).float()
            * scales.repeat_interleave(TILE, 0).repeat_interleave(TILE, 1)[:rows, :columns]
        )

    def copy_to(self, target: Tensor | Scaled) -> None:
        """Scales for each row are our own format, so those weights keep their bits."""
        if isinstance(target, Tensor):
            target.copy_(self.plain(target.device))
            return
        device = target.values.device
        source = Scaled.of(self.plain(device).to(device)) if self.row_scales is None else self[:2]
        for part, value in zip(target, source, strict=True):
            assert value is not None
            part.copy_(value)


def with_scales(tensors: dict[str, Tensor]) -> dict[str, Stored]:
    scales = {name + ending for name in tensors if name.endswith(".weight") for ending in (ROW_SCALE, TILE_SCALE)}
    return {
        name: Stored(tensor, tensors.get(name + ROW_SCALE), tensors.get(name + TILE_SCALE))
        for name, tensor in tensors.items()
        if name not in scales
    }
