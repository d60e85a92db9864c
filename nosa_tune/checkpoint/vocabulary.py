"""From text and messages to token ids. transformers is imported when text is first needed."""

import re
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from nosa_tune.checkpoint.files import read_text
from nosa_tune.checkpoint.markers import Markers
from nosa_tune.checkpoint.source import Source
from nosa_tune.errors import CheckpointError, InputError

# This is about four million tokens. The tokenizer needs over a hundred times a text's size.
MOST_TEXT_BYTES = 16 << 20
FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
)
TOOL_ROLES = ("tool", "ipython", "function")
_PROBE = "probe-of-parts"
Messages = Sequence[Mapping[str, Any]]


class Vocabulary:
    def __init__(self, source: Source) -> None:
        self.source = source

    @cached_property
    def pretrained(self) -> Any:
        """transformers' tokenizer, or None.

        `AutoTokenizer` would put a class's own rules in place of the file's.
        """
        if self.source.file("tokenizer.json") is None:
            return None
        from transformers import PreTrainedTokenizerFast

        # The copies are of one commit, and have no byte-order marks.
        with tempfile.TemporaryDirectory() as folder:
            for name in FILES:
                path = self.source.file(name)
                if path:
                    Path(folder, name).parent.mkdir(exist_ok=True)
                    Path(folder, name).write_text(read_text(path), encoding="utf-8")
            try:
                pretrained = PreTrainedTokenizerFast.from_pretrained(folder)
            except Exception as error:  # the libraries raise nothing narrower
                raise CheckpointError(
                    f"cannot read the tokenizer's files in {self.source.name}: {error}"
                ) from error
        pretrained.backend_tokenizer.no_truncation()
        pretrained.backend_tokenizer.no_padding()
        pretrained.backend_tokenizer.encode_special_tokens = False
        return pretrained

    @property
    def tokenizer(self) -> Tokenizer | None:
        return None if self.pretrained is None else self.pretrained.backend_tokenizer

    @cached_property
    def template(self) -> str:
        """The text of its chat templates, which is empty if it has none."""
        found = getattr(self.pretrained, "chat_template", None) or ""
        return "\n".join(found.values()) if isinstance(found, dict) else found

    @cached_property
    def markers(self) -> Markers:
        if self.tokenizer is None:
            raise InputError(
                f"{self.source.name} has no tokenizer.json, "
                "so its prompts must be input_ids in a .jsonl file"
            )
        return Markers(self.tokenizer, self.template)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Encodes what `render` gives. Its markers count, and its escapes stay text."""
        markers = self.markers
        if re.search("[\ud800-\udfff]", text):
            raise InputError("the prompt is not UTF-8 text")
        if len(text.encode()) > MOST_TEXT_BYTES:
            raise InputError(f"a prompt's text is above the limit of {MOST_TEXT_BYTES >> 20} MiB")
        return markers.encode(text, add_special_tokens=add_special_tokens)

    def encode_prompt(self, text: str) -> list[int]:
        """Encodes a prompt as it stands: its markers count, and nothing in it is an escape."""
        return self.encode(text.replace("~^", f"~^{ord('~')}^~^"))

    def encode_document(self, text: str) -> list[int]:
        """Encodes a document, all of which stays text."""
        return self.encode(self.markers.escaped(text))

    def encode_chat(self, messages: Messages, **variables: Any) -> list[int]:
        # The template adds the special tokens itself.
        return self.encode(self.render(messages, **variables), add_special_tokens=False)

    def render(self, messages: Messages, **variables: Any) -> str:
        """Lays the messages out, up to the assistant's answer, with their markers escaped."""
        if not self.template:
            raise InputError(
                f"{self.source.name} has no chat template, so it can only continue text, "
                "with generate"
            )
        if not isinstance(messages, list | tuple) or not messages:
            raise InputError(
                'messages must be a list of objects, each with a "role" and a "content"'
            )
        for name in variables.keys() - {"continue_final_message", "enable_thinking"}:
            if variables[name] is not None and not re.search(rf"\b{name}\b", self.template):
                if name not in ("tools", "documents"):
                    raise InputError(
                        f"{name} is neither an option of chat nor a variable of the chat template"
                    )
                warnings.warn(
                    f"the chat template of {self.source.name} has no place for {name}", stacklevel=4
                )
        for message in messages:
            _check_message(message)
        text = self._applied(self._as_the_template_takes(messages, variables), variables)
        return self.markers.tidied(text)

    @cached_property
    def ends_of_turn(self) -> list[int]:
        """The tokenizer's end tokens, and the marker with which the template ends an answer."""
        named = (getattr(self.pretrained, f"{name}_token", None) for name in ("eos", "eot"))
        try:
            turns = [
                {"role": "user", "content": "?"},
                {"role": "assistant", "content": "(the answer)"},
            ]
            rendered = self.render(turns, add_generation_prompt=False)
            after = rendered.partition("(the answer)")[2].lstrip()
        except InputError:  # it takes no such conversation
            after = ""
        first_marker = self.markers.spelt_in(after)[:1]
        ends = [token for token in first_marker if after.startswith(self.decode(token) or "")]
        end_tokens = "".join(str(token) for token in named if token)
        return ends + self.markers.spelt_in(end_tokens)

    def decode(self, token: int) -> str | None:
        return self.tokenizer and self.tokenizer.decode([token], skip_special_tokens=False)

    def _as_the_template_takes(self, messages: Messages, variables: Mapping[str, Any]) -> Messages:
        """Joins content that is in parts, unless the template walks the parts of that role.

        Otherwise the template would print the list.
        """
        roles = {message["role"] for message in messages if _is_in_parts(message)}
        walked = {role for role in roles if self._walks_parts(role, messages, variables)}
        return [message if message["role"] in walked else _joined(message) for message in messages]

    def _walks_parts(self, role: str, messages: Messages, variables: Mapping[str, Any]) -> bool:
        """Whether the template reads a role's parts one by one. It is tried on a probe."""
        parts = [{"type": "text", "text": _PROBE}]
        probes = [
            {**message, "content": parts}
            if message["role"] == role and _is_in_parts(message)
            else _joined(message)
            for message in messages
        ]
        try:
            text = self._applied(probes, variables)
        except InputError:
            return False
        return _PROBE in text and not re.search(rf"""text["']: ["']{_PROBE}""", text)

    def _applied(self, messages: Messages, variables: Mapping[str, Any]) -> str:
        answers = not variables.get("continue_final_message")
        given = self.markers.escaped(
            {"add_generation_prompt": answers, "conversation": messages, **variables}
        )
        try:
            return self.pretrained.apply_chat_template(**given, tokenize=False)
        except Exception as error:  # a template can raise anything
            raise InputError(f"the chat template refuses these messages: {error}") from error


def _check_message(message: Any) -> None:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InputError('messages must be a list of objects, each with a "role" and a "content"')
    content = message.get("content")
    is_call = content is None and message.get("tool_calls")
    is_result = message["role"] in TOOL_ROLES and "content" in message  # which may be any value
    if not (isinstance(content, str) or _is_in_parts(message) or is_call or is_result):
        raise InputError(
            'a message\'s "content" must be a string, or a list of parts that each have a "text"'
        )


def _is_in_parts(message: Mapping[str, Any]) -> bool:
    content = message.get("content")
    if not isinstance(content, list):
        return False
    if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content):
        return False
    # A result may be a list of records that happen to have a "text".
    if message["role"] in TOOL_ROLES:
        return bool(content) and all(part.get("type") == "text" for part in content)
    return True


def _joined(message: Mapping[str, Any]) -> Mapping[str, Any]:
    if not _is_in_parts(message):
        return message
    return {**message, "content": "".join(part["text"] for part in message["content"])}
