"""A conversation about a document, in which each turn reads only what is new."""

from collections.abc import Iterator
from typing import Any

from nosa_tune.runtime.model import Model


class Conversation:
    """The document opens the first question, since not every chat template takes a system message."""

    def __init__(self, model: Model, document: str | None = None, system: str | None = None) -> None:
        self.model, self.cache = model, model.new_cache(max_len=1)
        self._messages = [{"role": "system", "content": system}] if system else []
        self._opening = f"{document.strip()}\n\n" if document else ""

    def read_document(self) -> int:
        """Before any question is known. Returns its tokens."""
        ids = self.model.vocabulary.encode_chat(self._with("?"))
        self.model.prefill([ids], cache=self.cache)
        return len(ids)

    def ask(self, question: str, **options: Any) -> Iterator[str]:
        """The answer, piece by piece."""
        messages, pieces = self._with(question), []
        for token in self.model.stream_chat(messages, self.cache, **options):
            pieces.append(token.text)
            yield token.text
        self._messages, self._opening = [*messages, {"role": "assistant", "content": "".join(pieces)}], ""

    def _with(self, question: str) -> list[dict[str, str]]:
        return [*self._messages, {"role": "user", "content": self._opening + question}]
