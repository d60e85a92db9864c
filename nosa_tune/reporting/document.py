"""A report's parts, and their Markdown and HTML. Every string is plain text, whoever wrote it."""

import base64
import html
import re
from collections.abc import Sequence
from dataclasses import dataclass

STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem; color: #1b1f24 }
h2 { margin-top: 2.2rem } img { max-width: 100% } div { overflow-x: auto }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums }
th, td { padding: 0.25rem 0.8rem; border-bottom: 1px solid #d8dee4; text-align: left }
"""


@dataclass(frozen=True)
class Heading:
    text: str
    level: int = 2


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]


@dataclass(frozen=True)
class Plot:
    file: str  # beside the Markdown; the HTML page holds the image itself
    description: str
    svg: bytes


Part = Heading | Table | Plot | str


def to_markdown(parts: Sequence[Part]) -> str:
    def text(value: str) -> str:
        return re.sub(r"[\\`*\[\]<>|~$&]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(value.split()))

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
                return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
        return text(part)

    return "\n\n".join(map(render, parts)) + "\n"


def to_html(parts: Sequence[Part], title: str) -> str:
    def element(tag: str, text: str) -> str:
        return f"<{tag}>{html.escape(text)}</{tag}>"

    def render(part: Part) -> str:
        match part:
            case Heading():
                return element(f"h{part.level}", part.text)
            case Plot():
                data = base64.b64encode(part.svg).decode()
                return f'<img alt="{html.escape(part.description)}" src="data:image/svg+xml;base64,{data}">'
            case Table():
                lines = [("th", part.header), *(("td", row) for row in part.rows)]
                rows = ("<tr>" + "".join(element(tag, cell) for cell in line) + "</tr>\n" for tag, line in lines)
                return f"<div><table>\n{''.join(rows)}</table></div>"
        return element("p", part)

    head = (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n<meta name="viewport" content="width=device-width">'
    )
    return "\n".join([head, element("title", title), f"<style>{STYLE}</style>", *map(render, parts), "</html>\n"])
