"""What a method, a budget or a number format costs against dense attention, on one model and one text."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from nosa_tune.api.model import Model
from nosa_tune.engine.scoring import predict

DEPTHS = (0.1, 0.5, 0.9)  # how far into the text a needle lies
DECODED = 256  # tokens
NEEDLE = "\n\nThe secret number is {}. Remember it.\n\n"
QUESTION, ANSWER = "\n\nWhat is the secret number?", "The secret number is"


@dataclass(frozen=True)
class Needle:
    length: int
    depth: float
    found: bool


@dataclass(frozen=True)
class Quality:
    label: str
    perplexity: float
    kl_divergence: float  # from the baseline's distribution, in nats per token
    top_agreement: float  # the share of positions whose likeliest token is the baseline's
    density: float
    decoded_kl_divergence: float | None  # for a method whose steps compute something else than its prefill
    needles: list[Needle]


def label_of(model: Model) -> str:
    """No two budgets or thresholds share one."""
    budget, parts = model.budget, [model.method]
    if model.engine.method.selects:
        first = f", {budget.init} first" * (budget.init != 1)
        by_query = f", {budget.tail} by query" * model.engine.shape.has_cis
        parts.append(f"{budget.total} blocks ({budget.local} local{first}{by_query})")
    if model.threshold is not None:
        parts.append(f"threshold {model.threshold:g}")
    return ", ".join(filter(None, [*parts, model.engine.shape.lossy]))


def _divergence(logprobs: Tensor, baseline: Tensor) -> float:
    return round(F.kl_div(logprobs, baseline, reduction="batchmean", log_target=True).item(), 6)


class Examiner:
    """The first model that it examines is the baseline for the rest. The text's last `scored` tokens are judged."""

    def __init__(self, ids: list[int], scored: int, needle_lengths: Sequence[int]) -> None:
        self.ids, self.scored, self.needle_lengths = ids, min(scored, len(ids) - 1), needle_lengths
        self._baseline: Tensor | None = None

    def examine(self, model: Model) -> Quality:
        logits, density = attrgetter("logits", "density")(model.prefill([self.ids[:-1]], logits_to_keep=self.scored))
        logprobs = logits[0].log_softmax(1)
        baseline = self._baseline = logprobs if self._baseline is None else self._baseline
        loss = F.nll_loss(logprobs, torch.tensor(self.ids[-self.scored :], device=logprobs.device))
        return Quality(
            label=label_of(model),
            perplexity=round(loss.clamp(max=80).exp().item(), 4),
            kl_divergence=_divergence(logprobs, baseline),
            top_agreement=round((logprobs.argmax(1) == baseline.argmax(1)).float().mean().item(), 4),
            density=round(density, 4),
            decoded_kl_divergence=self._decoded(model, baseline) if model.engine.method.for_continuations else None,
            needles=[self._needle(model, length, depth) for length in self.needle_lengths for depth in DEPTHS],
        )

    def _decoded(self, model: Model, baseline: Tensor) -> float:
        """The text's last tokens, as if they were generated after the rest."""
        count = min(DECODED, self.scored)
        logits = baseline.new_empty(count + 1, baseline.shape[1])
        predict(model.runner, [np.array(self.ids)], [count], logits.__setitem__)
        return _divergence(logits[:count].log_softmax(1), baseline[-count:])

    def _needle(self, model: Model, length: int, depth: float) -> Needle:
        """The answer is generated, so that decode has a say too."""
        number, vocabulary = str(random.Random(f"{length} {depth}").randrange(10_000, 100_000)), model.vocabulary
        assert vocabulary.tokenizer is not None
        hay = self.ids[: max(length - 96, length // 2)]  # the rest is for the needle, the question and the answer
        before, after = map(vocabulary.tokenizer.decode, (hay[: (cut := int(depth * len(hay)))], hay[cut:]))
        text = before + NEEDLE.format(number) + after + QUESTION
        if vocabulary.template:
            ids = vocabulary.encode(
                vocabulary.render([{"role": "user", "content": text}]) + ANSWER, add_special_tokens=False
            )
        else:
            ids = vocabulary.encode_document(f"{text} {ANSWER}")
        answer = model.stream([ids], max_new_tokens=8, stop_ids=[])
        return Needle(length, depth, number in "".join(token.text for token in answer))
