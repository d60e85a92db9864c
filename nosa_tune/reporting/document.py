"""A report's parts, and their Markdown and HTML. Every string is plain text, whoever wrote it."""

import base64
import html
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 80rem; margin: 2rem auto; padding: 0 1rem; color: #1b1f24 }
h1 { margin-top: 3rem } h2 { margin-top: 2.2rem } h3 { margin-bottom: 0 }
p { max-width: 60rem } img { max-width: 100% } div { overflow-x: auto }
table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums }
th, td { padding: 0.25rem 0.6rem; border-bottom: 1px solid #d8dee4; text-align: left }
td, span { white-space: nowrap } td.list { white-space: normal; min-width: 16rem }
.number { text-align: right }
"""
LONG_CELL = 48  # characters. A longer cell is a list, and may wrap between its items.


@dataclass(frozen=True)
class Heading:
    text: str
    level: int = 2


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]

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
    def render(part: Part) -> str:
        match part:
            case Heading():
                return _element(f"h{part.level}", part.text)
            case Plot():
                data = base64.b64encode(part.svg).decode()
                return f'<img alt="{html.escape(part.description)}" src="data:image/svg+xml;base64,{data}">'
            case Table():
                return _html_table(part)
        return _element("p", part)

    head = (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n<meta name="viewport" content="width=device-width">'
    )
    return "\n".join([head, _element("title", title), f"<style>{STYLE}</style>", *map(render, parts), "</html>\n"])


def _element(tag: str, text: str, kind: str = "") -> str:
    return f"<{tag}{f' class={kind}' * bool(kind)}>{html.escape(text)}</{tag}>"


def _html_table(table: Table) -> str:
    columns = zip(table.header, *table.rows, strict=True)
    kinds = [
        "number" * all(re.fullmatch(r"[-+\d,. /()%×]*", cell) is not None for cell in column[1:]) for column in columns
    ]

    def cell(text: str, kind: str) -> str:
        if len(text) <= LONG_CELL:
            return _element("td", text, kind)
        items = (_element("span", item) for item in re.split(r"(?<=,) (?![^(]*\))| (?=\S+=)", text))
        return f"<td class=list>{' '.join(items)}</td>"

    header = (_element("th", text, kind) for text, kind in zip(table.header, kinds, strict=True))
    lines = [header, *(map(cell, row, kinds) for row in table.rows)]
    return "<div><table>\n" + "".join(f"<tr>{''.join(line)}</tr>\n" for line in lines) + "</table></div>"
