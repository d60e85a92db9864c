"""A conversation about a document, in which each turn reads only what is new."""

from collections.abc import Generator
from contextlib import closing
from typing import Any

import numpy as np

from nosa_tune.api.model import Model


class Conversation:
    """The document opens the first question, since some chat templates take no system message."""

    def __init__(
        self, model: Model, document: str | None = None, system: str | None = None, **variables: Any
    ) -> None:
        self.model = model
        self.cache = model.new_cache(max_len=1)
        self._variables = variables
        self._messages = [{"role": "system", "content": system}] if system else []
        self._opening = f"{document.strip()}\n\n" if document else ""

    def read_document(self) -> int:
        """Reads the document before any question is known. Returns the tokens that were new."""
        ids = self.model.vocabulary.encode_chat(self._with("?"), **self._variables)
        with self.cache.opened_by(self.model.engine) as contents:
            contents.hold([np.array(ids)])
            [held] = contents.storage.lengths
        if held < len(ids):
            self.cache.truncate(held)
            self.model.prefill([ids[held:]], cache=self.cache)
        return len(ids) - held

    def ask(self, question: str, **options: Any) -> Generator[str, None, None]:
        """Yields the answer piece by piece.

        If it is cut short, the conversation keeps that much.
        """
        messages = self._with(question)
        pieces = []
        try:
            with closing(
                self.model.stream_chat(messages, self.cache, **self._variables, **options)
            ) as tokens:
                for token in tokens:
                    pieces.append(token.text)
                    yield token.text
        finally:
            if pieces:
                self._messages = [*messages, {"role": "assistant", "content": "".join(pieces)}]
                self._opening = ""

    def _with(self, question: str) -> list[dict[str, str]]:
        return [*self._messages, {"role": "user", "content": self._opening + question}]
