"""Generated tokens as text, piece by piece."""

import os
import re
from collections.abc import Sequence

import numpy as np
from tokenizers import Tokenizer

BROKEN = "\ufffd"  # what bytes that are not UTF-8 are decoded to


class TextStream:
    """Gives, piece by piece, the text that new tokens add to their prompt's.

    Text is held back while a later token could still change it. The library's `DecodeStream` does
    not do that for byte tokens, a run of which is all broken if any part is. With no tokenizer, the
    pieces are ids.
    """

    def __init__(self, tokenizer: Tokenizer | None, prompt: Sequence[int] | np.ndarray) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder() if tokenizer else {}
        # Decoding skips these.
        self.special = {index: token.content for index, token in added.items() if token.special}
        if tokenizer:
            start = next(
                (
                    index
                    for index in reversed(range(len(prompt)))
                    if self._stands_alone(int(prompt[index]))
                ),
                0,
            )
            self._ids = list(map(int, prompt[start:]))
            self._shown = tokenizer.decode(self._ids)

    def step(self, token: int) -> str:
        if self._tokenizer is None:
            return f"{token} "
        self._ids.append(token)
        if self._may_be_in_a_run(token) or self._tokenizer.decode(self._ids).endswith(BROKEN):
            return ""
        piece = self.flush()
        if self._stands_alone(token):
            self._ids = [token]
            self._shown = self._tokenizer.decode([token])
        return piece

    def pending(self) -> str:
        """Returns what has been held back, as it would be if no more tokens came."""
        if self._tokenizer is None:
            return ""
        whole = self._tokenizer.decode(self._ids)
        shown = os.path.commonprefix([self._shown, whole])  # noqa: RUF071 (these are no paths)
        return whole[len(shown) :]

    def flush(self) -> str:
        """Gives what has been held back, once and for all."""
        assert self._tokenizer
        piece = self.pending()
        self._shown = self._tokenizer.decode(self._ids)
        return piece

    def _may_be_in_a_run(self, token: int) -> bool:
        """Whether it may lie in a run of byte tokens.

        One that decoding skips does not end a run.
        """
        assert self._tokenizer
        spelling = self._tokenizer.id_to_token(token)
        return (
            spelling is None
            or token in self.special
            or re.fullmatch("<0x..>", spelling) is not None
        )

    def _stands_alone(self, token: int) -> bool:
        """Whether nothing before it has a say in the text that follows it."""
        assert self._tokenizer
        text = self._tokenizer.decode([token])
        return bool(text) and BROKEN not in text and not self._may_be_in_a_run(token)
