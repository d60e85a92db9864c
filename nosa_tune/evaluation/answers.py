"""Asking a model a document's questions, and judging its answers against a baseline's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import NamedTuple

import torch

from nosa_tune.api.model import Model
from nosa_tune.evaluation.questions import Document

LEAST_SHARE = 0.95  # of the baseline's right answers
MOST_PROBABILITY_LOST = 0.04
MOST_DIVERGENCE = 0.015  # nats per token
LEAST_RIGHT = 20  # answers of the baseline, for any verdict on the rest
NOISE = 2  # standard errors


class Answer(NamedTuple):
    kind: str
    is_right: bool  # each of its tokens is the likeliest, so a greedy reply would give it
    probability: float


@dataclass(frozen=True)
class Score:
    """How well some questions were answered.

    The noise is that of the difference from the baseline, which had the same questions.
    """

    asked: int
    right: int
    right_noise: float
    probability: float  # the right answer's, on average
    probability_noise: float

    @classmethod
    def of(cls, answers: Sequence[Answer], baseline: Sequence[Answer]) -> "Score":
        pairs = list(zip(answers, baseline, strict=True))
        gained = [ours.is_right - theirs.is_right for ours, theirs in pairs]
        probability_gained = [ours.probability - theirs.probability for ours, theirs in pairs]
        return cls(
            asked=len(answers),
            right=sum(answer.is_right for answer in answers),
            right_noise=round(len(answers) * _noise_of_mean(gained), 1),
            probability=round(fmean(answer.probability for answer in answers), 4),
            probability_noise=round(_noise_of_mean(probability_gained), 4),
        )


def _noise_of_mean(values: Sequence[float]) -> float:
    return NOISE * stdev(values) / math.sqrt(len(values)) if len(values) > 1 else 0.0


def ask(model: Model, document: Document) -> list[Answer]:
    """Reads the document once, and asks each question, which is forgotten before the next."""
    longest = max(len(question.ids) + len(question.answer) for question in document.questions)
    cache = model.new_cache(max_len=len(document.ids) + longest)
    model.prefill([document.ids], cache=cache)
    answers = []
    for question in document.questions:
        # An answer is shorter than the end of a call that `adaptive` reads densely, so it has no
        # say in its own logits.
        read = model.prefill(
            [question.ids + question.answer[:-1]], cache=cache, logits_to_keep=len(question.answer)
        )
        cache.truncate(len(document.ids))
        logprobs = read.logits[0].log_softmax(1)
        wanted = torch.tensor(question.answer, device=logprobs.device)
        probability = logprobs.gather(1, wanted[:, None]).sum().exp().item()
        answers.append(Answer(question.kind, torch.equal(logprobs.argmax(1), wanted), probability))
    return answers


def verdict(score: Score | None, baseline: Score | None, divergence: float) -> str:
    """Judges a method, in a sentence that starts with "Passes", "Fails" or "Unclear"."""
    failures = []
    doubts = []
    if divergence > MOST_DIVERGENCE:
        failures.append(f"its KL divergence is {divergence:.3f}, above {MOST_DIVERGENCE}")

    if score is None or baseline is None:
        doubts.append("no questions were asked")
    elif baseline.right < LEAST_RIGHT:
        doubts.append(f"dense attention itself answers only {baseline.right} questions")
    else:
        too_few = LEAST_SHARE * baseline.right - score.right
        if too_few > 0:
            findings = failures if too_few > score.right_noise else doubts
            findings.append(
                f"it answers {score.right} questions, where dense answers {baseline.right}"
            )
        too_unlikely = baseline.probability - MOST_PROBABILITY_LOST - score.probability
        if too_unlikely > 0:
            findings = failures if too_unlikely > score.probability_noise else doubts
            findings.append(
                f"the right answer's probability is {score.probability:.2f}, "
                f"and dense's {baseline.probability:.2f}"
            )
        if doubts and not failures:
            doubts.append("that is within the noise of passing, so ask for more --documents")

    if failures:
        return f"Fails: {'; '.join(failures + doubts)}."
    if doubts:
        return f"Unclear: {'; '.join(doubts)}."
    return "Passes: it keeps dense attention's answers."
