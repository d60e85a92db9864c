"""Measures how fast running vLLM servers are, and how well they answer.

    python -m nosa_tune.benchmarks.served MODEL TEXT URL [URL ...]

Name a server with vLLM's own attention and one with ours. They are asked in turns, since the
host's speed drifts. The questions are those of `nosa-tune quality`. To preempt requests or empty
the cache, a server needs VLLM_SERVER_DEV_MODE=1.
"""

import argparse
import statistics
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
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
OFFLOAD_SECONDS = 1  # for a KV connector to copy a document to the host
Figures = Iterator[tuple[str, list[str]]]  # each one's name, and its value for each server


class Client:
    def __init__(self, url: str, served_name: str | None) -> None:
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

    def empty_the_gpus_cache(self, *, preempt: bool) -> None:
        """A KV connector keeps what it has offloaded."""
        url = f"{self._url}/reset_prefix_cache?reset_running_requests={preempt}"
        self._api.post(url, cast_to=object)


def new_salt() -> str:
    return uuid.uuid4().hex


def passages(text: list[int], count: int, length: int, first: int = 0) -> list[list[int]]:
    return [text[start : start + length] for start in range(first, first + count * 500, 500)]


def in_turns(
    clients: list[Client], rounds: list[list[list[int]]], tokens: int = 1, salt: str | None = None
) -> list[float]:
    """Sends each round's prompts to each server, and returns each server's median time."""
    times = [[client.seconds(prompts, tokens, salt) for client in clients] for prompts in rounds]
    return [statistics.median(of_one_server) for of_one_server in zip(*times, strict=True)]


def in_seconds(times: list[float]) -> list[str]:
    return [f"{seconds:.4f} s" for seconds in times]


def first_tokens(clients: list[Client], text: list[int]) -> Figures:
    in_turns(clients, [passages(text, 1, 16 * K)])  # to warm up
    for length, rounds in {2: 41, 12: 3, 16: 3, 32: 3, 62: 3}.items():
        times = in_turns(clients, [passages(text, 1, length * K)] * rounds)
        yield f"first token, {length}K", in_seconds(times)


def continuations(clients: list[Client], text: list[int]) -> Figures:
    """Times new tokens after a cached prefix, on both sides of the least chunk that is ours."""
    document = text[:DOCUMENT_TOKENS]
    salt = new_salt()
    in_turns(clients, [[document]], salt=salt)
    for cached, new in (12, 3), (12, 8), (32, 2), (32, 4), (56, 1), (56, 2):
        # No two cases' endings start alike, or one would find the other's in the cache.
        endings = passages(text, 5, new * K, first=new)
        rounds = [[document[: cached * K] + ending] for ending in endings]
        times = in_turns(clients, rounds, salt=salt)
        yield f"first token, {new}K after {cached}K", in_seconds(times)


def decode(clients: list[Client], text: list[int]) -> Figures:
    for batch, length in (1, 2), (64, 2), (3, 62):
        prompts = passages(text, batch, length * K)
        salt = new_salt()
        in_turns(clients, [prompts], 8, salt)
        few_steps = in_turns(clients, [prompts] * 3, 8, salt)
        many_steps = in_turns(clients, [prompts] * 3, 8 + STEPS, salt)
        speeds = [
            f"{batch * STEPS / (many - few):,.0f} tok/s"
            for few, many in zip(few_steps, many_steps, strict=True)
        ]
        yield f"decode, {batch} x {length}K", speeds


def short_questions(clients: list[Client], text: list[int]) -> Figures:
    document = text[:DOCUMENT_TOKENS]
    salt = new_salt()
    in_turns(clients, [[document]], salt=salt)
    prompts = [document + text[32 * nth : 32 * (nth + 1)] for nth in range(2 * SHORT_QUESTIONS)]
    rounds = [prompts[:SHORT_QUESTIONS], prompts[SHORT_QUESTIONS:]]
    times = in_turns(clients, rounds, salt=salt)
    yield f"{SHORT_QUESTIONS} questions on a cached document", in_seconds(times)


def count_right(client: Client, document: Document, markers: list[list[int]], case: str) -> int:
    """Asks the document's questions, and counts the right answers.

    Each question's marker goes in near the document's end. What follows it is no prefix hit, and is
    read again.
    """
    salt = new_salt()
    client.complete([document.ids], 1, salt)
    if case == "offloaded":
        time.sleep(OFFLOAD_SECONDS)
        client.empty_the_gpus_cache(preempt=False)
    preemptions = PREEMPTIONS if case == "preempted" else 0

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
                client.empty_the_gpus_cache(preempt=True)
    return sum(outcome.result() for outcome in asked)


def answers(clients: list[Client], text: list[int], vocabulary: Vocabulary, case: str) -> Figures:
    author = Author(vocabulary)
    documents = [
        document for seed in (0, 1) for document in author.documents(text, DOCUMENT_TOKENS, seed)
    ]
    counts = [len(document.questions) for document in documents]
    texts = ["" if case == "cached" else f"\n({nth})\n" for nth in range(max(counts))]
    markers = [vocabulary.encode(marker, add_special_tokens=False) for marker in texts]
    scores = []
    for client in clients:
        right = sum(count_right(client, document, markers, case) for document in documents)
        scores.append(f"{right} of {sum(counts)}")
    yield f"right answers, {case}", scores


def main() -> None:
    speeds = {
        "first": first_tokens,
        "continued": continuations,
        "decode": decode,
        "short": short_questions,
    }
    cases = [*speeds, "cached", "reread", "preempted", "offloaded"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="A folder or a name on the hub, for its tokenizer.")
    parser.add_argument("text", type=Path, help="Prose of at least 100K tokens.")
    parser.add_argument("urls", nargs="+", help="Such as http://localhost:8000.")
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument(
        "--served-name", help="Such as a LoRA adapter's. By default, the server's first."
    )
    arguments = parser.parse_args()

    vocabulary = Vocabulary(Source(arguments.model))
    text = vocabulary.encode_document(arguments.text.read_text(encoding="utf-8"))
    clients = [Client(url, arguments.served_name) for url in arguments.urls]
    for case in arguments.cases:
        if case in speeds:
            figures = speeds[case](clients, text)
        else:
            figures = answers(clients, text, vocabulary, case)
        for name, values in figures:
            print(f"{name:<40}", *(f"{value:>14}" for value in values), flush=True)


if __name__ == "__main__":
    main()
