"""`--prompt-file`: one prompt as text, or a batch as JSON or JSON Lines."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from nosa_tune.api.prompts import Prompts
from nosa_tune.checkpoint.vocabulary import Vocabulary
from nosa_tune.errors import InputError

JSON = (".jsonl", ".ndjson", ".json")
MOST_BYTES = 64 << 20
_VALUE = re.compile(r"\S")


def read_prompts(path: Path, vocabulary: Vocabulary, vocab: int) -> list[list[int]]:
    text = read_text(path)
    if path.suffix.lower() not in JSON:
        return [vocabulary.encode_prompt(text)]
    prompts = []
    for line, value in _json_values(text, path):
        try:
            prompts += _prompts_in(value, vocabulary, vocab)
        except InputError as error:
            raise InputError(f"{path}, line {line}: {error}") from None
    return prompts


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            text = read_stream(file, str(path))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if not text.strip():
        raise InputError(f"{path} is empty")
    return text


def read_stream(file: BinaryIO, name: str) -> str:
    data = file.read(MOST_BYTES + 1)
    if len(data) > MOST_BYTES:
        raise InputError(f"{name} is above the limit of {MOST_BYTES >> 20} MiB for a prompt file")
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError:
        raise InputError(f"{name} is not UTF-8 text; save it as UTF-8") from None
    if "\0" in text:
        raise InputError(
            f"{name} is not UTF-8 text: it has NUL bytes, as UTF-16 does; save it as UTF-8"
        )
    return text


def _json_values(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """Yields each value with the line that it starts on. JSON has one, and JSON Lines many."""
    decoder = json.JSONDecoder()
    line = 1
    start = 0
    end = 0
    while found := _VALUE.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{path}, line {error.lineno}: this is not valid JSON ({error.msg})"
            ) from None
        except ValueError:
            raise InputError(
                f"{path}, line {line}: a number is far too large for a token id"
            ) from None
        except RecursionError:
            raise InputError(f"{path}, line {line}: this is nested too deeply") from None
        yield line, value


def _prompts_in(
    value: Any, vocabulary: Vocabulary, vocab: int, *, listed: bool = False
) -> list[list[int]]:
    if (
        isinstance(value, list)
        and value
        and all(isinstance(item, dict) and "role" in item for item in value)
    ):
        value = {"messages": value}
    if isinstance(value, list) and value and not listed and not _is_ids(value):
        return [ids for item in value for ids in _prompts_in(item, vocabulary, vocab, listed=True)]
    record = value
    if not isinstance(value, dict):
        record = {"text": value} if isinstance(value, str) else {"input_ids": value}
    text, ids, mask = map(record.get, ("text", "input_ids", "attention_mask"))
    if "messages" in record and text is None and ids is None:
        return [vocabulary.encode_chat(record["messages"], tools=record.get("tools"))]
    if isinstance(text, str) and text and ids is None and mask is None:
        if re.search("[\ud800-\udfff]", text):
            raise InputError(
                "the text has half of a surrogate pair, as when an emoji is cut in two"
            )
        return [vocabulary.encode_prompt(text)]
    if _is_ids(ids):
        ids = [ids]
        mask = None if mask is None else [mask]
    if text is None and isinstance(ids, list) and ids and all(map(_is_ids, ids)):
        outside = [token for row in ids for token in row if abs(token) >= 2**63]
        if outside:
            raise InputError(f"token id {outside[0]} is outside the vocabulary of {vocab}")
        return [row.tolist() for row in Prompts.parse(ids, mask, vocab).sequences]
    raise InputError(
        'expected either "text", a string, "messages", or "input_ids", a list of integers; '
        "and not empty"
    )


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(token) is int for token in value)
