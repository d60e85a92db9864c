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


class Drawing(msgspec.Struct, forbid_unknown_fields=True):
    temperature: Annotated[float, Meta(ge=0, le=1e300)] = 0.0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=1)] | None = None
    repetition_penalty: Annotated[float, Meta(gt=1e-6, lt=1e6)] = 1.0
    seed: Annotated[int, Meta(ge=0)] | None = None


class Sampling:
    """One generation's way from logits to tokens."""

    def __init__(self, device: torch.device, **options: Any) -> None:
        self.temperature, self.top_p, self.top_k, self.penalty, seed = msgspec.structs.astuple(
            checked_options(Drawing, options)
        )
        if (self.top_p < 1 or self.top_k) and not self.temperature:
            raise InputError(
                f"top_{'k' if self.top_k else 'p'} is for sampling, "
                "which needs a temperature above 0"
            )
        self.generator = None if seed is None else torch.Generator(device).manual_seed(seed % 2**64)
        self._device = device

    def start(self, prompts: Sequence[np.ndarray], vocab: int) -> None:
        """The penalty falls on the prompt's tokens too, as in transformers."""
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
        # The draw that `multinomial` would make of their softmax, in a third of its time.
        return (
            logits - torch.empty_like(logits).exponential_(generator=self.generator).log_()
        ).argmax(1)


def draw_tokens(
    logits: Tensor, start_decoder: Callable[[], Decoder], sampling: Sampling, limits: Sequence[int]
) -> Iterator[list[tuple[int, float]]]:
    """Round by round, each sequence's token and its log-probability, from the logits for its first.

    A sequence's tokens mean nothing past its limit. The last round's are not fed back, and the
    decoder is started only after the first, which thus comes at once.
    """
    device = logits.device
    decoder = None
    rounds = max(limits)
    steps = upload(np.array(limits) - 1, device)
    for nth in range(rounds):
        with computing_on(device):
            tokens = sampling(logits)
            copied = torch.get_device_module(device).Event()
            logprobs = logits.log_softmax(1).gather(1, tokens[:, None])[:, 0]
            on_host = [part.to("cpu", non_blocking=True) for part in (tokens, logprobs)]
            copied.record()
            # The host then reads the tokens while the GPU is at work on their step.
            if decoder and nth + 1 < rounds:
                logits = decoder(tokens, steps > nth)
            copied.synchronize()
        yield list(zip(on_host[0].tolist(), on_host[1].tolist(), strict=True))
        if not decoder and nth + 1 < rounds:
            with computing_on(device):
                logits = (decoder := start_decoder())(tokens, steps > nth)
