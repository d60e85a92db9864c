"""`--prompt-file`: one prompt as text, or a batch as JSON Lines."""

import json
import re
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from nosa_tune.checkpoint.source import Source
from nosa_tune.errors import InputError

JSON_LINES = (".jsonl", ".ndjson", ".json")


class Vocabulary:
    """A checkpoint's `tokenizer.json`, read when it is first needed."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def encode(self, text: str) -> list[int]:
        if self._tokenizer is None:
            raise InputError(
                f"{self._source.name} has no tokenizer.json, so its prompts must be input_ids in a .jsonl file"
            )
        if re.search("[\ud800-\udfff]", text):
            raise InputError("the prompt is not UTF-8 text")
        return self._tokenizer.encode(text).ids

    def decode(self, token: int) -> str | None:
        return self._tokenizer and self._tokenizer.decode([token], skip_special_tokens=False)

    def stream(self, prompt: list[int]) -> Callable[[int], str]:
        """The function from each next token to the text that it completes or, with no tokenizer, to its id."""
        if (tokenizer := self._tokenizer) is None:
            return lambda token: f"{token} "
        stream = DecodeStream(prompt[-8:], skip_special_tokens=True)  # a token's leading space depends on those before
        return lambda token: stream.step(tokenizer, token) or ""

    @cached_property
    def _tokenizer(self) -> Tokenizer | None:
        if self._source.is_preset or not (path := self._source.file("tokenizer.json")).exists():
            return None
        try:
            tokenizer = Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"cannot read {path}: {error}") from error
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer


def read_prompts(path: Path, vocabulary: Vocabulary) -> list[list[int]]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if not text.strip():
        raise InputError(f"{path} is empty")
    if path.suffix.lower() not in JSON_LINES:
        return [vocabulary.encode(text)]
    lines = enumerate(text.split("\n"), 1)
    return [_parse_line(line, f"{path}, line {number}", vocabulary) for number, line in lines if line.strip()]


def _parse_line(line: str, where: str, vocabulary: Vocabulary) -> list[int]:
    try:
        record = json.loads(line)
        json.dumps(record, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise InputError(f"{where}: the text has half of a surrogate pair, as when an emoji is cut in two") from None
    except json.JSONDecodeError as error:
        raise InputError(f"{where}: expected one JSON object on each line ({error.msg})") from None
    text, ids = (record.get(name) if isinstance(record, dict) else None for name in ("text", "input_ids"))
    if isinstance(text, str) and text and ids is None:
        return vocabulary.encode(text)
    if isinstance(ids, list) and ids and text is None and all(type(token) is int for token in ids):
        return ids
    raise InputError(f'{where}: expected either "text", a string, or "input_ids", a list of integers, and not empty')
