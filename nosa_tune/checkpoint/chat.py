"""A checkpoint's chat template, which turns messages into the text that the model was trained on."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from nosa_tune.checkpoint.files import read_json, read_text
from nosa_tune.checkpoint.source import Source
from nosa_tune.errors import CheckpointError, InputError

Messages = Sequence[Mapping[str, Any]]


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012 (as its base class has it)

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _settings(source: Source) -> dict[str, Any]:
    files = filter(None, map(source.file, ("special_tokens_map.json", "tokenizer_config.json")))
    return {name: value for file in files for name, value in read_json(file).items()}


def special_tokens(source: Source) -> dict[str, Any]:
    """Such as `bos_token`, as text."""
    tokens = {name: value for name, value in _settings(source).items() if name.endswith("_token") and value}
    return {name: value.get("content") if isinstance(value, dict) else value for name, value in tokens.items()}


class ChatTemplate:
    """It runs in Jinja's sandbox, with the names that transformers gives a template."""

    def __init__(self, text: str, special_tokens: dict[str, Any]) -> None:
        extensions = [_Generation, jinja2.ext.loopcontrols]
        environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        helpers = {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        try:
            self._template = environment.from_string(
                text, special_tokens | helpers | {"tools": None, "documents": None}
            )
        except jinja2.TemplateError as error:
            raise CheckpointError(f"the chat template is malformed: {error}") from error

    @classmethod
    def of(cls, source: Source) -> "ChatTemplate | None":
        settings = _settings(source)
        text = read_text(path) if (path := source.file("chat_template.jinja")) else settings.get("chat_template")
        if isinstance(text, list):  # several, by name
            text = next(
                (one.get("template") for one in text if isinstance(one, dict) and one.get("name") == "default"), None
            )
        return cls(text, special_tokens(source)) if isinstance(text, str) else None

    def render(self, messages: Messages) -> str:
        """Up to where the assistant's answer starts."""
        if not isinstance(messages, list | tuple) or not messages or not all(map(_is_message, messages)):
            raise InputError('messages must be a list of objects, each with a "role" and a "content" that are strings')
        try:
            return self._template.render(messages=messages, add_generation_prompt=True)
        except Exception as error:  # a template can raise anything
            raise InputError(f"the chat template refuses these messages: {error}") from error


def _is_message(message: object) -> bool:
    return isinstance(message, Mapping) and all(isinstance(message.get(key), str) for key in ("role", "content"))
