"""Choosing tokens, and the loop that feeds them back."""

from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any

import msgspec
import numpy as np
import torch
from msgspec import Meta
from torch import Tensor

from nosa_tune.engine.decoder import Decoder
from nosa_tune.errors import InputError
from nosa_tune.kernel_templates.cache.batch import upload
from nosa_tune.utils.arguments import checked_options
from nosa_tune.utils.gpu import computing_on


class SamplingOptions(msgspec.Struct, forbid_unknown_fields=True):
    temperature: Annotated[float, Meta(ge=0, le=1e300)] = 0.0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=1)] | None = None
    repetition_penalty: Annotated[float, Meta(gt=1e-6, lt=1e6)] = 1.0
    seed: Annotated[int, Meta(ge=0)] | None = None


class Sampling:
    """One generation's way from logits to tokens."""

    def __init__(self, device: torch.device, **options: Any) -> None:
        checked = checked_options(SamplingOptions, options)
        self.temperature = checked.temperature
        self.top_p = checked.top_p
        self.top_k = checked.top_k
        self.penalty = checked.repetition_penalty
        if (self.top_p < 1 or self.top_k) and not self.temperature:
            raise InputError(
                f"top_{'k' if self.top_k else 'p'} is for sampling, "
                "which needs a temperature above 0"
            )
        self.generator = None
        if checked.seed is not None:
            self.generator = torch.Generator(device).manual_seed(checked.seed % 2**64)
        self._device = device

    def start(self, prompts: Sequence[np.ndarray], vocab: int) -> None:
        """Notes the prompts' tokens, since the penalty falls on them too, as in transformers."""
        if self.penalty != 1:
            with computing_on(self._device):
                self._seen = upload(
                    np.stack([np.bincount(ids, minlength=vocab) > 0 for ids in prompts]),
                    self._device,
                )

    def __call__(self, logits: Tensor) -> Tensor:
        if self.penalty == 1:
            return self._draw(logits)
        lowered = torch.where(logits < 0, logits * self.penalty, logits / self.penalty)
        tokens = self._draw(lowered.where(self._seen, logits))
        self._seen.scatter_(1, tokens[:, None], True)
        return tokens

    def _draw(self, logits: Tensor) -> Tensor:
        if not self.temperature:
            return logits.argmax(1)
        if self.top_k and self.top_k < logits.shape[1]:
            logits = logits.masked_fill(logits < logits.topk(self.top_k).values[:, -1:], -torch.inf)
        # Shifted first, so that no temperature is so low that they overflow.
        logits = (logits - logits.amax(1, keepdim=True)).double() / self.temperature
        if self.top_p < 1:
            falling, order = logits.softmax(1).sort(1, descending=True)
            surplus = falling.cumsum(1) - falling >= self.top_p
            logits.masked_fill_(surplus.scatter(1, order, surplus), -torch.inf)
        # This is the draw that `multinomial` would make of their softmax, in a third of its time.
        noise = torch.empty_like(logits).exponential_(generator=self.generator).log_()
        return (logits - noise).argmax(1)


def draw_tokens(
    logits: Tensor, start_decoder: Callable[[], Decoder], sampling: Sampling, limits: Sequence[int]
) -> Iterator[list[tuple[int, float]]]:
    """Yields, round by round, each sequence's token and its log-probability.

    `logits` are for the first round. A sequence's tokens mean nothing past its limit. The last
    round's are not fed back. The decoder is started only after the first round, which thus comes at
    once.
    """
    device = logits.device
    decoder = None
    rounds = max(limits)
    steps = upload(np.array(limits) - 1, device)
    for round_index in range(rounds):
        with computing_on(device):
            tokens = sampling(logits)
            copied = torch.get_device_module(device).Event()
            logprobs = logits.log_softmax(1).gather(1, tokens[:, None])[:, 0]
            host_tokens = tokens.to("cpu", non_blocking=True)
            host_logprobs = logprobs.to("cpu", non_blocking=True)
            copied.record()
            # The host then reads the tokens while the GPU is at work on their step.
            if decoder and round_index + 1 < rounds:
                logits = decoder(tokens, steps > round_index)
            copied.synchronize()
        yield list(zip(host_tokens.tolist(), host_logprobs.tolist(), strict=True))
        if not decoder and round_index + 1 < rounds:
            with computing_on(device):
                decoder = start_decoder()
                logits = decoder(tokens, steps > round_index)
