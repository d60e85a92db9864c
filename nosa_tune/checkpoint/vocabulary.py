"""From text to token ids and back, through a checkpoint's `tokenizer.json`."""

import os
import re
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from tokenizers import Tokenizer

from nosa_tune.checkpoint.chat import ChatTemplate, Messages, special_tokens
from nosa_tune.checkpoint.source import Source
from nosa_tune.errors import InputError

MOST_TEXT_BYTES = 16 << 20  # about four million tokens. The tokenizer needs over a hundred times a text's size.
BROKEN = "\ufffd"  # what bytes that are not UTF-8 are decoded to


class Vocabulary:
    """The tokenizer is read when it is first needed."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        if self.tokenizer is None:
            raise InputError(
                f"{self._source.name} has no tokenizer.json, so its prompts must be input_ids in a .jsonl file"
            )
        if re.search("[\ud800-\udfff]", text):
            raise InputError("the prompt is not UTF-8 text")
        if len(text.encode()) > MOST_TEXT_BYTES:
            raise InputError(f"a prompt's text is above the limit of {MOST_TEXT_BYTES >> 20} MiB")
        return self.tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def encode_chat(self, messages: Messages) -> list[int]:
        if self.chat_template is None:
            raise InputError(f"{self._source.name} has no chat template, so it can only continue text, with generate")
        return self.encode(self.chat_template.render(messages), add_special_tokens=False)  # the template has them

    @cached_property
    def chat_template(self) -> ChatTemplate | None:
        return ChatTemplate.of(self._source)

    def special_id(self, name: str) -> int | None:
        text = special_tokens(self._source).get(name)
        return self.tokenizer.token_to_id(text) if self.tokenizer and isinstance(text, str) else None

    def decode(self, token: int) -> str | None:
        return self.tokenizer and self.tokenizer.decode([token], skip_special_tokens=False)

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        if (path := self._source.file("tokenizer.json")) is None:
            return None
        try:
            tokenizer = Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"cannot read {path}: {error}") from error
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer


class TextStream:
    """Piece by piece, what decoding a prompt and its new tokens together adds to the prompt's own text.

    Text is held back while a later token could still change it. The library's `DecodeStream` does not do that for
    byte tokens, a run of which is all broken if any part is. With no tokenizer, the pieces are ids.
    """

    def __init__(self, tokenizer: Tokenizer | None, prompt: Sequence[int] | np.ndarray) -> None:
        self._tokenizer = tokenizer
        if tokenizer:
            self._silent = {index for index, token in tokenizer.get_added_tokens_decoder().items() if token.special}
            start = next((at for at in reversed(range(len(prompt))) if self._stands_alone(int(prompt[at]))), 0)
            self._ids = list(map(int, prompt[start:]))
            self._shown = tokenizer.decode(self._ids)

    def step(self, token: int) -> str:
        if self._tokenizer is None:
            return f"{token} "
        self._ids.append(token)
        if self._may_be_in_a_run(token) or self._tokenizer.decode(self._ids).endswith(BROKEN):
            return ""
        piece, self._shown = self.pending(), self._tokenizer.decode(self._ids)
        if self._stands_alone(token):
            self._ids, self._shown = [token], self._tokenizer.decode([token])
        return piece

    def pending(self) -> str:
        """What has been held back, as it would be if no more tokens came."""
        if self._tokenizer is None:
            return ""
        whole = self._tokenizer.decode(self._ids)
        return whole[len(os.path.commonprefix([self._shown, whole])) :]  # noqa: RUF071 (these are no paths)

    def _may_be_in_a_run(self, token: int) -> bool:
        """Of byte tokens. One that decoding skips does not end it."""
        assert self._tokenizer
        spelling = self._tokenizer.id_to_token(token)
        return spelling is None or token in self._silent or re.fullmatch("<0x..>", spelling) is not None

    def _stands_alone(self, token: int) -> bool:
        """Whether nothing before it has a say in the text that follows it."""
        assert self._tokenizer
        text = self._tokenizer.decode([token])
        return bool(text) and BROKEN not in text and not self._may_be_in_a_run(token)
