"""Measures how fast a running vLLM server is, and how well it answers.

    python -m nosa_tune.benchmarks.served URL MODEL TEXT

Run it against a server with vLLM's own attention and against one with ours, and compare. The
questions are those of `nosa-tune quality`. To preempt requests, the server needs
VLLM_SERVER_DEV_MODE=1.
"""

import argparse
import statistics
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path
from typing import Any

from nosa_tune.checkpoint.source import Source
from nosa_tune.checkpoint.vocabulary import Vocabulary
from nosa_tune.evaluation.questions import Author, Document, Question

K = 1024
STEPS = 128
SHORT_QUESTIONS = 256
DOCUMENT_TOKENS = 60 * K
# Before each question, so that it comes at the end of a chunk that is long enough to be ours.
REREAD_TOKENS = 2048
PREEMPTIONS = 2  # for each document
Figures = Iterator[tuple[str, str]]


class Client:
    def __init__(self, url: str, served_name: str | None, text: list[int]) -> None:
        from openai import OpenAI

        self._url = url
        # A connection that is kept open can be closed by the server just as a request is sent.
        self._api = OpenAI(
            base_url=f"{url}/v1",
            api_key="none",
            max_retries=0,
            default_headers={"Connection": "close"},
        )
        self._model = served_name or self._api.models.list().data[0].id
        self.text = text

    def complete(
        self, prompts: list[list[int]], tokens: int, salt: str, *, wants_ids: bool = False
    ) -> list[list[int]]:
        """Completes the prompts greedily.

        Only requests with the same salt share the prefix cache.
        """
        extra = {"ignore_eos": True, "cache_salt": salt, "return_token_ids": wants_ids}
        options: dict[str, Any] = {"model": self._model, "max_tokens": tokens, "temperature": 0}
        # In `extra_body` the prompts are spared the client's checks, which take longer than a
        # prefill.
        reply: Any = self._api.completions.create(
            prompt="", extra_body=extra | {"prompt": prompts}, **options
        )
        return [getattr(choice, "token_ids", None) or [] for choice in reply.choices]

    def seconds(self, prompts: list[list[int]], tokens: int = 1, salt: str | None = None) -> float:
        """Times a completion. Without a salt, it finds nothing in the cache."""
        started = time.perf_counter()
        self.complete(prompts, tokens, salt or new_salt())
        return time.perf_counter() - started

    def passages(self, count: int, length: int, first: int = 0) -> list[list[int]]:
        return [
            self.text[start : start + length] for start in range(first, first + count * 500, 500)
        ]

    def preempt_all(self) -> None:
        self._api.post(
            f"{self._url}/reset_prefix_cache?reset_running_requests=true", cast_to=object
        )


def new_salt() -> str:
    return uuid.uuid4().hex


def median(measure: Callable[[], float], times: int) -> float:
    return statistics.median(measure() for _ in range(times))


def first_tokens(client: Client) -> Figures:
    client.seconds(client.passages(1, 16 * K))
    for length, times in {2: 21, 12: 3, 16: 3, 32: 3, 62: 3}.items():
        prompts = client.passages(1, length * K)
        yield f"first token, {length}K", f"{median(partial(client.seconds, prompts), times):.4f} s"


def continuations(client: Client) -> Figures:
    """Times new tokens after a cached prefix, on both sides of the least chunk that is ours."""
    [document] = client.passages(1, DOCUMENT_TOKENS)
    salt = new_salt()
    client.seconds([document], 1, salt)
    for cached, new in (12, 3), (12, 8), (32, 2), (32, 4), (56, 1), (56, 2):
        prompts = [
            document[: cached * K] + passage
            for passage in client.passages(3, new * K, first=100 * new)
        ]
        seconds = min(client.seconds([prompt], 1, salt) for prompt in prompts)
        yield f"first token, {new}K after {cached}K", f"{seconds:.4f} s"


def decode(client: Client) -> Figures:
    for batch, length in (1, 2), (64, 2), (3, 62):
        prompts = client.passages(batch, length * K)
        salt = new_salt()
        client.seconds(prompts, 8, salt)
        few_steps = min(client.seconds(prompts, 8, salt) for _ in range(3))
        many_steps = min(client.seconds(prompts, 8 + STEPS, salt) for _ in range(2))
        yield (
            f"decode, {batch} x {length}K",
            f"{batch * STEPS / (many_steps - few_steps):,.0f} tok/s",
        )


def short_questions(client: Client) -> Figures:
    [document] = client.passages(1, DOCUMENT_TOKENS)
    salt = new_salt()
    client.seconds([document], 1, salt)
    times = []
    for first in range(0, 2 * SHORT_QUESTIONS, SHORT_QUESTIONS):
        questions = [
            client.text[32 * nth : 32 * (nth + 1)] for nth in range(first, first + SHORT_QUESTIONS)
        ]
        times.append(client.seconds([document + question for question in questions], 1, salt))
    yield f"{SHORT_QUESTIONS} questions on a cached document", f"{min(times):.3f} s"


def count_right(
    client: Client, document: Document, markers: list[list[int]], preemptions: int
) -> int:
    """Asks the document's questions, and counts the right answers.

    Each question's marker goes in near the document's end. What follows it is no prefix hit, and is
    read again.
    """
    salt = new_salt()
    client.complete([document.ids], 1, salt)

    def is_right(question: Question, marker: list[int]) -> bool:
        prompt = (
            document.ids[:-REREAD_TOKENS] + marker + document.ids[-REREAD_TOKENS:] + question.ids
        )
        return client.complete([prompt], len(question.answer), salt, wants_ids=True) == [
            question.answer
        ]

    with ThreadPoolExecutor(len(document.questions)) as threads:
        asked = [
            threads.submit(is_right, *pair)
            for pair in zip(document.questions, markers, strict=False)
        ]
        preempt_after = {len(asked) * nth // (preemptions + 1) for nth in range(1, preemptions + 1)}
        for answered, _ in enumerate(as_completed(asked), 1):
            if answered in preempt_after:
                client.preempt_all()
    return sum(outcome.result() for outcome in asked)


def answers(client: Client, vocabulary: Vocabulary, case: str) -> Figures:
    author = Author(vocabulary)
    documents = [
        document
        for seed in (0, 1)
        for document in author.documents(client.text, DOCUMENT_TOKENS, seed)
    ]
    most = max(len(document.questions) for document in documents)
    texts = ["" if case == "cached" else f"\n({nth})\n" for nth in range(most)]
    markers = [vocabulary.encode(text, add_special_tokens=False) for text in texts]
    preemptions = PREEMPTIONS if case == "preempted" else 0
    right = sum(count_right(client, document, markers, preemptions) for document in documents)
    yield (
        f"right answers, {case}",
        f"{right} of {sum(len(document.questions) for document in documents)}",
    )


def main() -> None:
    speeds = {
        "first": first_tokens,
        "continued": continuations,
        "decode": decode,
        "short": short_questions,
    }
    cases = [*speeds, "cached", "reread", "preempted"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="Such as http://localhost:8000.")
    parser.add_argument("model", help="A folder or a name on the hub, for its tokenizer.")
    parser.add_argument("text", type=Path, help="Prose of at least 100K tokens.")
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument(
        "--served-name", help="Such as a LoRA adapter's. By default, the server's first."
    )
    arguments = parser.parse_args()

    vocabulary = Vocabulary(Source(arguments.model))
    text = vocabulary.encode_document(arguments.text.read_text(encoding="utf-8"))
    client = Client(arguments.url, arguments.served_name, text)
    for case in arguments.cases:
        figures = speeds[case](client) if case in speeds else answers(client, vocabulary, case)
        for name, figure in figures:
            print(f"{name:<40} {figure}", flush=True)


if __name__ == "__main__":
    main()
