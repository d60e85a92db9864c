"""What a method, a budget or a number format costs against dense attention, on one text."""

import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from nosa_tune.api.cache import Cache
from nosa_tune.api.model import Model
from nosa_tune.engine.scoring import predict
from nosa_tune.evaluation.answers import Answer, Score, ask, verdict
from nosa_tune.evaluation.prefill import label_of, timed
from nosa_tune.evaluation.questions import KINDS, Author, Document
from nosa_tune.utils.arguments import format_length

FILE = "quality.json"  # in the folder of the results
FORMAT = 1
DEPTHS = (0.1, 0.5, 0.9)  # how far into the text a needle lies
DECODED = 256  # tokens
NEEDLE = "\n\nThe secret number is {}. Remember it.\n\n"
QUESTION = "\n\nWhat is the secret number?"
ANSWER = "The secret number is"
Answers = dict[int, list[Answer]]  # by the documents' length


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
    # For a method whose steps compute something else than its prefill.
    decoded_kl_divergence: float | None
    needles: list[Needle]
    seconds: float  # to read the text
    answers: dict[str, Score]  # to each kind of question, and to "all"
    answers_by_length: dict[str, Score]
    verdict: str | None  # the baseline has none


def _divergence(logprobs: Tensor, baseline: Tensor) -> float:
    return round(F.kl_div(logprobs, baseline, reduction="batchmean", log_target=True).item(), 6)


def _scores_by_kind(answers: Answers, baseline: Answers) -> dict[str, Score]:
    if not answers:
        return {}
    our_answers = list(itertools.chain(*answers.values()))
    their_answers = list(itertools.chain(*baseline.values()))
    scores = {"all": Score.of(our_answers, their_answers)}
    for kind in KINDS:
        ours = [answer for answer in our_answers if answer.kind == kind]
        theirs = [answer for answer in their_answers if answer.kind == kind]
        scores[kind] = Score.of(ours, theirs)
    return scores


@dataclass(frozen=True)
class _Baseline:
    logprobs: Tensor
    answers: Answers


class Examiner:
    """The first model that it examines is the baseline for the rest.

    The text's last `scored` tokens are judged. At each of `needle_lengths`, so many `documents` of
    each kind are asked their questions.
    """

    def __init__(
        self, ids: list[int], scored: int, needle_lengths: Sequence[int], documents: int = 1
    ) -> None:
        self.ids = ids
        self.scored = min(scored, len(ids) - 1)
        self.needle_lengths = needle_lengths
        self._seeds = range(documents)
        self._documents: dict[int, list[Document]] = {}
        self._baseline: _Baseline | None = None

    def examine(self, model: Model) -> Quality:
        seconds, density = self._read(model)
        logprobs = self._logprobs(model)
        answers = {length: self._answers_at(model, length) for length in self.needle_lengths}
        is_baseline = self._baseline is None
        baseline = self._baseline or _Baseline(logprobs, answers)
        self._baseline = baseline

        loss = F.nll_loss(logprobs, torch.tensor(self.ids[-self.scored :], device=logprobs.device))
        divergence = _divergence(logprobs, baseline.logprobs)
        decoded = None
        if model.engine.method.for_continuations:
            decoded = _divergence(logprobs[:DECODED], baseline.logprobs[:DECODED])
        scores = _scores_by_kind(answers, baseline.answers)
        baseline_score = _scores_by_kind(baseline.answers, baseline.answers).get("all")
        judged = verdict(
            scores.get("all"), baseline_score, divergence if decoded is None else decoded
        )
        return Quality(
            label=label_of(model),
            perplexity=round(loss.clamp(max=80).exp().item(), 4),
            kl_divergence=divergence,
            top_agreement=round(
                (logprobs.argmax(1) == baseline.logprobs.argmax(1)).float().mean().item(), 4
            ),
            density=round(density, 4),
            decoded_kl_divergence=decoded,
            needles=[
                self._needle(model, length, depth)
                for length in self.needle_lengths
                for depth in DEPTHS
            ],
            seconds=round(seconds, 4),
            answers=scores,
            answers_by_length={
                format_length(length): Score.of(answers[length], baseline.answers[length])
                for length in answers
            },
            verdict=None if is_baseline else judged,
        )

    def _read(self, model: Model) -> tuple[float, float]:
        """Times the whole text once its kernels are compiled, and gives its density."""
        storage = model.engine.new_storage([len(self.ids)])
        if model.device.type == "cuda":
            model.runner.warm_up(storage, [np.array(self.ids)])
        cache = Cache(storage, model.engine)
        densities = []
        seconds = timed(
            lambda: densities.append(model.prefill([self.ids], cache=cache).density), model.device
        )
        return seconds, densities[0]

    def _logprobs(self, model: Model) -> Tensor:
        """Computes [scored, vocab], as if those tokens were generated, so none sees a later one."""
        logits = torch.empty(self.scored + 1, model.engine.shape.vocab, device=model.device)
        predict(model.runner, [np.array(self.ids)], [self.scored], logits.__setitem__)
        if not logits[: self.scored].sum().isfinite():
            raise model.engine.weights.not_finite()
        return logits[: self.scored].log_softmax(1)

    def _answers_at(self, model: Model, length: int) -> list[Answer]:
        if length not in self._documents:
            author = Author(model.vocabulary)
            self._documents[length] = [
                document
                for seed in self._seeds
                for document in author.documents(self.ids, length, seed)
            ]
        return [answer for document in self._documents[length] for answer in ask(model, document)]

    def _needle(self, model: Model, length: int, depth: float) -> Needle:
        """Hides one needle, and asks for it. The answer is generated, so decode has a say too."""
        number = str(random.Random(f"{length} {depth}").randrange(10_000, 100_000))
        vocabulary = model.vocabulary
        assert vocabulary.tokenizer is not None
        # The rest is for the needle, the question and the answer.
        hay = self.ids[: max(length - 96, length // 2)]
        cut = int(depth * len(hay))
        before = vocabulary.tokenizer.decode(hay[:cut])
        after = vocabulary.tokenizer.decode(hay[cut:])
        text = before + NEEDLE.format(number) + after + QUESTION
        if vocabulary.template:
            turn = vocabulary.render([{"role": "user", "content": text}], enable_thinking=False)
            ids = vocabulary.encode(turn + ANSWER, add_special_tokens=False)
        else:
            ids = vocabulary.encode_document(f"{text} {ANSWER}")
        answer = model.stream([ids], max_new_tokens=8, stop_ids=[])
        return Needle(length, depth, number in "".join(token.text for token in answer))
