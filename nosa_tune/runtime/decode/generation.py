"""Choosing tokens, and the loop that feeds them back."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from nosa_tune.errors import InputError
from nosa_tune.runtime.decode.decoder import Decoder
from nosa_tune.runtime.options import check_count, plain

OnToken = Callable[[int, int], object]  # hears a sequence's index and its new token


class Sampling:
    def __init__(self, temperature: float, top_p: float, seed: int | None, device: torch.device) -> None:
        temperature, top_p = plain(temperature), plain(top_p)
        if not isinstance(temperature, int | float) or not 0 <= temperature < math.inf:
            raise InputError(f"temperature must be 0, for greedy, or a positive number, not {temperature!r}")
        if not isinstance(top_p, int | float) or not 0 < top_p <= 1:
            raise InputError(f"top_p must be above 0 and at most 1, not {top_p!r}")
        if top_p < 1 and not temperature:
            raise InputError("top_p is for sampling, which needs a temperature above 0")
        self.temperature, self.top_p, self.generator = temperature, top_p, None
        if seed is not None:
            self.generator = torch.Generator(device).manual_seed(check_count("seed", seed, least=0) % 2**64)

    def __call__(self, logits: Tensor) -> Tensor:
        if not self.temperature:
            return logits.argmax(1)
        # Shifted first, so that no temperature is so low that they overflow.
        chances = ((logits - logits.amax(1, keepdim=True)).double() / self.temperature).softmax(1)
        if self.top_p < 1:
            falling, order = chances.sort(1, descending=True)
            chances.scatter_(1, order, falling * (falling.cumsum(1) - falling < self.top_p))
        return chances.multinomial(1, generator=self.generator)[:, 0]


def generate_tokens(
    decoder: Decoder, logits: Tensor, sampling: Sampling, most: int, stop_ids: frozenset[int], on_token: OnToken | None
) -> list[list[int]]:
    """Up to `most` tokens for each sequence, from the logits for its first. Each one returned is in the cache too."""
    device, streams = logits.device, torch.get_device_module(logits.device)
    stops = torch.tensor(sorted(stop_ids), dtype=torch.int64, device=device)
    tokens, running = sampling(logits), torch.ones(len(logits), dtype=torch.bool, device=device)
    finite = torch.ones_like(running)
    new_ids: list[list[int]] = [[] for _ in logits]
    unfinished = list(range(len(logits)))
    for _ in range(most):
        # The host reads the tokens while the GPU is already at work on their step.
        on_host, copied = tokens.where(finite, -1).to("cpu", non_blocking=True), streams.Event()
        copied.record()
        logits = decoder(tokens, running)
        running = running & (tokens[:, None] != stops).all(1)
        finite = logits.sum(1).isfinite() | ~running
        tokens = torch.where(running, sampling(logits.nan_to_num(0, 0, 0)), tokens)
        copied.synchronize()
        if min(latest := on_host.tolist()) < 0:
            raise decoder.attention.weights.not_finite()
        for index in unfinished:
            new_ids[index].append(latest[index])
            if on_token:
                on_token(index, latest[index])
        if not (unfinished := [index for index in unfinished if latest[index] not in stop_ids]):
            break
    return new_ids
