"""Keeping users' text as text, so that a document cannot end a turn or forge one.

A *marker* is a token with which a chat template gives a conversation its structure, such as
`<|im_end|>`. Any that a message spells out is escaped before the template runs. Those that then
stand in the result are the template's own.
"""

import re
import secrets
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Tokenizer

from nosa_tune.errors import InputError

_ESCAPED = re.compile(r"~\^(\d{1,6})\^~")  # a character, by its number


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


def _escaper(spellings: list[str]) -> re.Pattern[str]:
    """Makes a pattern for the characters to escape.

    They are the first of a marker, of an escape, and of a start that the next string could
    complete.
    """
    starts = {spelling[:size] for spelling in spellings for size in range(1, len(spelling))}
    firsts = re.escape("".join({"~", *(spelling[0] for spelling in spellings)}))
    return re.compile(
        rf"(?=[{firsts}])(?=~\^|{_any_of(spellings)}|(?:{_any_of(starts)})\s*\Z).", re.DOTALL
    )


def unescaped(text: str) -> str:
    return _ESCAPED.sub(lambda found: chr(int(found[1])), text)


class Markers:
    """The special tokens, and any other added token in brackets that the template spells."""

    def __init__(self, tokenizer: Tokenizer, template: str) -> None:
        self._tokenizer = tokenizer
        self._tokens = {
            index: token
            for index, token in tokenizer.get_added_tokens_decoder().items()
            if token.special
            or (token.content in template and re.fullmatch(r"[<\[].+[>\]]", token.content))
        }
        self._ids = {token.content: index for index, token in self._tokens.items()}
        self._spelt = re.compile(_any_of(self._ids))
        self._in_any_text = _escaper(list(self._ids))
        # A model writes markers such as <think> itself, and its template looks for them in its
        # answers.
        self._in_answers = _escaper(
            [token.content for token in self._tokens.values() if token.special]
        )

    def escaped(self, value: Any, *, is_answer: bool = False) -> Any:
        """Copies messages, or any other value for a template, with their markers escaped."""
        if isinstance(value, str):
            escaper = self._in_answers if is_answer else self._in_any_text
            return escaper.sub(lambda found: f"~^{ord(found[0])}^~", value)
        if isinstance(value, Mapping):
            is_answer = is_answer or value.get("role") == "assistant"
            # A template asks for keys by their names, which only a whole marker changes.
            keys = (self.escaped(key) if self._spelt.search(str(key)) else key for key in value)
            return {
                key: self.escaped(item, is_answer=is_answer)
                for key, item in zip(keys, value.values(), strict=True)
            }
        if isinstance(value, list | tuple):
            return [self.escaped(item, is_answer=is_answer) for item in value]
        return value

    def spelt_in(self, text: str) -> list[int]:
        """Lists the tokens of the markers that the text spells out."""
        return [self._ids[spelling] for spelling in self._spelt.findall(text)]

    def tidied(self, text: str) -> str:
        """Removes the text's escapes, if none is needed."""
        bare = unescaped(text)
        if self.spelt_in(bare) == self.spelt_in(text) and not _ESCAPED.search(bare):
            return bare
        return text

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """Encodes the text. Only markers that are spelt out, not escaped, become their tokens."""
        spelt = self.spelt_in(text)
        ids = self._tokenizer.encode_batch_fast([unescaped(text)], add_special_tokens=False)[0].ids
        # A normaliser can make a marker too.
        if self._strays(ids, spelt) or self.tidied(text) != unescaped(text):
            blind, aliases = self._blind
            aliased = unescaped(self._spelt.sub(lambda found: aliases[found[0]], text))
            real_ids = {
                blind.token_to_id(alias): self._ids[spelling] for spelling, alias in aliases.items()
            }
            encoding = blind.encode_batch_fast([aliased], add_special_tokens=False)[0]
            ids = [real_ids.get(token, token) for token in encoding.ids]
            strays = self._strays(ids, spelt)
            if strays:
                raise InputError(
                    f"this tokenizer cannot read {self._tokens[strays[0]].content!r} as plain text"
                )
        return self._framed(ids) if add_special_tokens else ids

    def _strays(self, ids: list[int], spelt: list[int]) -> list[int]:
        """Lists the markers among the ids that the text does not spell out."""
        unknown = self._ids.get(getattr(self._tokenizer.model, "unk_token", None) or "<unk>")
        markers = Counter(token for token in ids if token in self._tokens and token != unknown)
        return list(markers - Counter(spelt))

    def _framed(self, ids: list[int]) -> list[int]:
        """Puts the ids between the tokens that the tokenizer adds around any text."""
        sample = self._tokenizer.encode("a")
        inside = [
            index for index, sequence in enumerate(sample.sequence_ids) if sequence is not None
        ]
        if not inside:
            inside = [len(sample) - 1]
        return [*sample.ids[: inside[0]], *ids, *sample.ids[inside[-1] + 1 :]]

    @cached_property
    def _blind(self) -> tuple[Tokenizer, dict[str, str]]:
        """Copies the tokenizer, with each marker under an alias that no text can guess."""
        blind = Tokenizer.from_str(self._tokenizer.to_str())
        secret = secrets.token_hex()
        aliases = {spelling: f"<{secret}{index}>" for spelling, index in self._ids.items()}
        blind.add_special_tokens(list(aliases))
        blind.encode_special_tokens = True
        blind.add_tokens(
            [
                AddedToken(
                    aliases[token.content],
                    lstrip=token.lstrip,
                    rstrip=token.rstrip,
                    normalized=False,
                )
                for token in self._tokens.values()
            ]
        )
        return blind, aliases
