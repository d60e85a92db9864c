"""Choosing tokens, and the loop that feeds them back."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nosa_tune.errors import InputError
from nosa_tune.kernel_templates.batch import upload
from nosa_tune.runtime.decode.decoder import Decoder
from nosa_tune.runtime.memory import computing_on
from nosa_tune.runtime.options import check_count, plain


class Sampling:
    """One generation's way from logits to tokens."""

    def __init__(
        self, device: torch.device, *, temperature: float = 0.0, top_p: float = 1.0, top_k: int | None = None,
        repetition_penalty: float = 1.0, seed: int | None = None,
    ) -> None:  # fmt: skip
        temperature, top_p, penalty = plain(temperature), plain(top_p), plain(repetition_penalty)
        if not isinstance(temperature, int | float) or not 0 <= temperature < math.inf:
            raise InputError(f"temperature must be 0, for greedy, or a positive number, not {temperature!r}")
        if not isinstance(top_p, int | float) or not 0 < top_p <= 1:
            raise InputError(f"top_p must be above 0 and at most 1, not {top_p!r}")
        if not isinstance(penalty, int | float) or not 1e-6 < penalty < 1e6:
            raise InputError(f"repetition_penalty must be a positive number, such as 1.1, not {penalty!r}")
        self.top_k = None if top_k is None else check_count("top_k", top_k)
        if (top_p < 1 or self.top_k) and not temperature:
            raise InputError(f"top_{'p' if top_p < 1 else 'k'} is for sampling, which needs a temperature above 0")
        self.temperature, self.top_p, self.penalty, self.generator = temperature, top_p, penalty, None
        self._device = device
        if seed is not None:
            self.generator = torch.Generator(device).manual_seed(check_count("seed", seed, least=0) % 2**64)

    def start(self, prompts: Sequence[np.ndarray], vocab: int) -> None:
        """The penalty falls on the prompt's tokens too, as in transformers."""
        if self.penalty != 1:
            with computing_on(self._device):
                self._seen = upload(np.stack([np.bincount(ids, minlength=vocab) > 0 for ids in prompts]), self._device)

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
        return (logits - torch.empty_like(logits).exponential_(generator=self.generator).log_()).argmax(1)


def with_checkpoints_sampling(generation_config: Mapping[str, Any], options: Mapping[str, Any]) -> Any:
    """The options, and for any that they leave out, what `generation_config.json` says."""
    theirs = {name: value for name, value in generation_config.items() if value is not None}
    chosen = {"temperature": theirs.get("temperature", 1.0) if theirs.get("do_sample") else 0.0}
    chosen |= {"repetition_penalty": theirs.get("repetition_penalty", 1.0)}
    if options.get("temperature", chosen["temperature"]):
        chosen |= {name: theirs[name] for name in ("top_p", "top_k") if theirs.get(name, 0) not in (0, -1)}
    return chosen | dict(options)


def draw_tokens(
    logits: Tensor, start_decoder: Callable[[], Decoder], sampling: Sampling, limits: Sequence[int]
) -> Iterator[list[tuple[int, float]]]:
    """Round by round, each sequence's token and its log-probability, from the logits for its first.

    A sequence's tokens mean nothing past its limit. The last round's are not fed back, and the decoder is started
    only after the first, which thus comes at once.
    """
    device, decoder, rounds = logits.device, None, max(limits)
    steps = upload(np.array(limits) - 1, device)
    for nth in range(rounds):
        with computing_on(device):
            tokens, copied = sampling(logits), torch.get_device_module(device).Event()
            logprobs = logits.log_softmax(1).gather(1, tokens[:, None])[:, 0]
            on_host = [part.to("cpu", non_blocking=True) for part in (tokens, logprobs)]
            copied.record()
            if decoder and nth + 1 < rounds:  # the host then reads the tokens while the GPU is at work on their step
                logits = decoder(tokens, steps > nth)
            copied.synchronize()
        yield list(zip(on_host[0].tolist(), on_host[1].tolist(), strict=True))
        if not decoder and nth + 1 < rounds:
            with computing_on(device):
                logits = (decoder := start_decoder())(tokens, steps > nth)
