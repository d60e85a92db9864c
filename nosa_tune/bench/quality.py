"""What a method, a budget or FP8 costs against dense attention, on one model and one text."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from nosa_tune.api.model import Model

DEPTHS = (0.1, 0.5, 0.9)  # how far into the text a needle lies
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
    needles: list[Needle]


def label_of(model: Model) -> str:
    """No two budgets share one."""
    budget, parts = model.budget, [model.method]
    if model.engine.method.selects:
        first = f", {budget.init} first" * (budget.init != 1)
        by_query = f", {budget.tail} by query" * model.engine.shape.has_cis
        parts.append(f"{budget.total} blocks ({budget.local} local{first}{by_query})")
    return ", ".join(filter(None, [*parts, model.quantization]))


class Examiner:
    """The first model that it examines is the baseline for the rest. The text's last `scored` tokens are judged."""

    def __init__(self, ids: list[int], scored: int, needle_lengths: Sequence[int]) -> None:
        self.ids, self.scored, self.needle_lengths = ids, min(scored, len(ids) - 1), needle_lengths
        self._baseline: Tensor | None = None

    def examine(self, model: Model) -> Quality:
        logprobs = model.prefill([self.ids[:-1]], logits_to_keep=self.scored).logits[0].log_softmax(1)
        baseline = self._baseline = logprobs if self._baseline is None else self._baseline
        loss = F.nll_loss(logprobs, torch.tensor(self.ids[-self.scored :], device=logprobs.device))
        return Quality(
            label=label_of(model),
            perplexity=round(loss.clamp(max=80).exp().item(), 4),
            kl_divergence=round(F.kl_div(logprobs, baseline, reduction="batchmean", log_target=True).item(), 6),
            top_agreement=round((logprobs.argmax(1) == baseline.argmax(1)).float().mean().item(), 4),
            needles=[self._needle(model, length, depth) for length in self.needle_lengths for depth in DEPTHS],
        )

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
