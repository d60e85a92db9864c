"""Rotary position embeddings, for each RoPE type that a config can name."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nosa_tune.errors import CheckpointError
from nosa_tune.kernel_templates.cache.batch import upload


@dataclass(frozen=True)
class Rope:
    """A model's RoPE. Under longrope, a sequence of up to `short_length` has other frequencies."""

    frequencies: tuple[float, ...]
    attention_factor: float = 1.0
    short_frequencies: tuple[float, ...] = ()
    short_length: int = 0

    def on(self, device: torch.device) -> Callable[[Tensor, Callable[[], Tensor]], Tensor]:
        """Makes the function that gives tokens' rotations on the device.

        It takes their positions, and a function for the length of each one's sequence. It returns
        [tokens, head_dim] in float32: each token's cosines, and then its sines.
        """
        long = upload(np.array(self.frequencies, np.float32), device)
        short = upload(np.array(self.short_frequencies, np.float32), device)

        def rotation(positions: Tensor, lengths: Callable[[], Tensor]) -> Tensor:
            frequencies = long
            if self.short_length:
                frequencies = long.where(lengths()[:, None] > self.short_length, short)
            angles = positions[:, None] * frequencies
            return torch.cat([angles.cos(), angles.sin()], 1) * self.attention_factor

        return rotation


def rope_settings(config: dict[str, Any], usual_theta: float) -> dict[str, Any]:
    """Gathers the RoPE keys. As in transformers, `rope_scaling` replaces `rope_parameters`."""

    def given(source: dict[str, Any], *names: str) -> dict[str, Any]:
        return {name: source[name] for name in names or source if source.get(name) is not None}

    newer = config.get("rope_parameters") or {}
    longest = config.get("max_position_embeddings", 2048)
    inner = config.get("rope_scaling") or newer
    if any(isinstance(value, dict) for value in inner.values()):
        raise CheckpointError("RoPE settings for each type of layer are not supported")
    settings = {"rope_theta": usual_theta, "original_max_position_embeddings": longest}
    settings |= given(config, "rope_theta", "partial_rotary_factor") | given(inner)
    if newer.get("rope_theta") not in (None, settings["rope_theta"]) and "rope_theta" not in inner:
        raise CheckpointError(
            "rope_scaling replaces rope_parameters, and so loses its rope_theta of "
            f"{newer['rope_theta']}; "
            "put all the RoPE settings into one of them"
        )
    settings |= {"max_position_embeddings": longest, "truncate": inner.get("truncate", True)}
    return settings | given(config, "original_max_position_embeddings")


def _type(settings: dict[str, Any]) -> Any:
    return settings.get("rope_type", settings.get("type", "default"))


def longest_sequence(settings: dict[str, Any]) -> int:
    """The length that the model was trained on, or that its RoPE is stretched to."""
    factor = settings.get("factor", 1) if _type(settings) in ("linear", "yarn", "longrope") else 1
    return int(
        max(
            settings["max_position_embeddings"],
            settings["original_max_position_embeddings"] * factor,
        )
    )


def make_rope(settings: dict[str, Any], head_dim: int) -> Rope:
    if settings.get("partial_rotary_factor", 1) != 1:
        raise CheckpointError(
            "partial_rotary_factor is not supported: RoPE must cover the whole head"
        )
    unscaled = 1 / settings["rope_theta"] ** (torch.arange(0, head_dim, 2) / head_dim)
    original = settings["original_max_position_embeddings"]
    stretch = settings.get("factor", settings["max_position_embeddings"] / original)
    turns = original * unscaled / (2 * math.pi)  # of each channel, over the original length

    match _type(settings):
        case "default":
            return Rope(tuple(unscaled.tolist()))
        case "linear":
            return Rope(tuple((unscaled / settings["factor"]).tolist()))
        case "llama3":
            low = settings["low_freq_factor"]
            high = settings["high_freq_factor"]
            kept = ((turns - low) / (high - low)).clamp(0, 1)
            return Rope(tuple(torch.lerp(unscaled / settings["factor"], unscaled, kept).tolist()))
        case "yarn":
            frequencies = torch.lerp(unscaled, unscaled / stretch, _yarn_ramp(settings, head_dim))
            return Rope(
                tuple(frequencies.tolist()),
                settings.get("attention_factor", _yarn_gain(settings, stretch)),
            )
        case "longrope":
            both = settings["long_factor"], settings["short_factor"]
            for factors in both:
                if len(factors) != len(unscaled):
                    raise CheckpointError(
                        f"longrope needs {len(unscaled)} factors, but the config has {len(factors)}"
                    )
            long, short = (tuple((unscaled / torch.tensor(factors)).tolist()) for factors in both)
            gain = settings.get(
                "attention_factor", math.sqrt(1 + math.log(max(stretch, 1)) / math.log(original))
            )
            return Rope(long, gain) if long == short else Rope(long, gain, short, original)
        case other:
            raise CheckpointError(f"the RoPE type {other!r} is not supported")


def _yarn_ramp(settings: dict[str, Any], head_dim: int) -> Tensor:
    """Says how far each channel is interpolated.

    That is 0 for those with `beta_fast` turns or more, and 1 from `beta_slow` down.
    """

    def channel(turns: float) -> float:
        wavelength = settings["original_max_position_embeddings"] / turns
        return head_dim / 2 * math.log(wavelength / (2 * math.pi), settings["rope_theta"])

    low = channel(settings.get("beta_fast") or 32)
    high = channel(settings.get("beta_slow") or 1)
    if settings["truncate"]:
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, head_dim - 1)
    return ((torch.arange(head_dim // 2) - low) / (high - low or 1e-3)).clamp(0, 1)


def _yarn_gain(settings: dict[str, Any], stretch: float) -> float:
    growth = 0.1 * math.log(max(stretch, 1))
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        return (1 + growth * settings["mscale"]) / (1 + growth * settings["mscale_all_dim"])
    return 1 + growth
