"""A report's parts, and their Markdown and HTML. Every string is plain text, whoever wrote it."""

import base64
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import jinja2


@dataclass(frozen=True)
class Heading:
    text: str
    level: int = 2


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]

    def numeric_columns(self) -> list[bool]:
        return [
            not re.search(r"[^-+\d,. /()%×]", "".join(column))
            for column in zip(*self.rows, strict=True)
        ]

    def without_empty_columns(self) -> "Table":
        filled = [any(column) for column in zip(*self.rows, strict=True)]
        header, *rows = (list(compress(line, filled)) for line in (self.header, *self.rows))
        return Table(header, rows)


@dataclass(frozen=True)
class Plot:
    file: str  # beside the Markdown; the HTML page holds the image itself
    description: str
    svg: bytes


Part = Heading | Table | Plot | str


def to_markdown(parts: Sequence[Part]) -> str:
    def text(value: str) -> str:
        return re.sub(
            r"[\\`*\[\]<>|~$&]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(value.split())
        )

    def render(part: Part) -> str:
        match part:
            case Heading():
                return f"{'#' * part.level} {text(part.text)}"
            case Plot():
                return f"![{text(part.description)}]({part.file})"
            case Table():
                lines = [list(map(text, line)) for line in (part.header, *part.rows)]
                widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
                lines.insert(1, ["-" * width for width in widths])
                return "\n".join(
                    "| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines
                )
        return text(part)

    return "\n\n".join(map(render, parts)) + "\n"


def to_html(parts: Sequence[Part], title: str) -> str:
    """Renders one page. A long cell is a list, which may wrap between its items."""
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""), autoescape=True, trim_blocks=True
    )
    items = re.compile(r"(?<=,) (?![^(]*\))| (?=\S+=)").split
    return pages.get_template("page.html").render(
        parts=parts, title=title, base64=base64.b64encode, items=items
    )
