"""What a worker does for us once it has loaded its model, and before it sizes the cache."""

from typing import Any

import torch
from vllm.config import VllmConfig

from nosa_tune.integrations.vllm.backend import NosaTuneImpl, make_room_for_summaries
from nosa_tune.integrations.vllm.front.install import stand_in_front
from nosa_tune.integrations.vllm.options import PluginOptions


def adapt_layers(config: VllmConfig, device: torch.device, runner: Any) -> None:
    layers = config.compilation_config.static_forward_context.values()
    with_our_pages = [
        layer for layer in layers if isinstance(getattr(layer, "impl", None), NosaTuneImpl)
    ]
    for layer in with_our_pages:
        make_room_for_summaries(layer)
    options = PluginOptions.of(config)
    if options.stands_in_front and not with_our_pages:  # NOSA's layers have them with any method
        stand_in_front(config, options, device, runner)
