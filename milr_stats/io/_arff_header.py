"""The syntax of ARFF: rows of quoted values, and the attributes that a header declares.

scipy.io.arff is not used. It drops surplus values without a word, guesses the quote character
from the first row, and fails on string ids, on accents and on some quoted names.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from milr_stats.io._text import excerpt

_QUOTED = r"""'[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*\""""
_BEFORE_COMMENT = re.compile(rf"""(?:{_QUOTED}|[^%'"]+)*""")
_VALUE = re.compile(rf"""\s*({_QUOTED}|[^,\t'"]*)(?:\s*(,)|\s*$| *(\t))""")
_ATTRIBUTE = re.compile(rf"""@attribute\s+({_QUOTED}|[^\s{{'"]+)\s*(\{{.*\}}$|\w+)""", re.I)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_KINDS = {
    "numeric": "numeric",
    "real": "numeric",
    "integer": "numeric",
    "string": "text",
    "date": "text",
    "relational": "relational",
}


@dataclass
class Attribute:
    """`kind` is "numeric", "text", "nominal" (with `levels`) or "relational" (with `inner`)."""

    name: str
    kind: str
    levels: list[str] = field(default_factory=list)
    inner: list[Attribute] = field(default_factory=list)


def without_comment(line: str) -> str:
    match = _BEFORE_COMMENT.match(line)
    return match[0].rstrip() if match and line.startswith("%", match.end()) else line


def split_values(text: str, line: int) -> list[str]:
    """Split at commas or tabs. Either quote may be used, which is more than csv can do."""
    if not any(mark in text for mark in "'\"\t"):
        return [value.strip() for value in text.split(",")]
    values, at = [], 0
    while match := _VALUE.match(text, at):
        values.append(_unquoted(match[1].strip()))
        if not (match[2] or match[3]):
            return values
        at = match.end()
    raise ValueError(
        f"line {line} has an unclosed or misplaced quote at {excerpt(text[at:])}. The file is "
        "cut off or malformed: fetch it again, or correct the line."
    )


def _unquoted(value: str) -> str:
    if not value.startswith(("'", '"')):
        return value
    return re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[1]), value[1:-1])


def read_header(lines: Iterator[tuple[int, str]]) -> list[Attribute]:
    """Consume the lines up to and including @data."""
    outer: list[Attribute] = []
    current = outer
    for line, text in lines:
        keyword = text.split()[0].lower()
        if keyword == "@attribute":
            current.append(attribute := _attribute(text, line))
            if attribute.kind == "relational":
                if current is not outer:
                    raise ValueError(f"line {line} nests a bag in a bag. Keep one level only.")
                current = attribute.inner
        elif keyword == "@end":
            current = outer
        elif text.lower() == "@data":
            if current is not outer:
                raise ValueError(f"'@end {outer[-1].name}' is missing before line {line}. Add it.")
            return outer
        elif keyword != "@relation":
            raise ValueError(
                f"line {line} has {excerpt(text)} where @relation, @attribute, @end or @data "
                "belongs. Check that the file is whole and is ARFF; a comment starts with %."
            )
    raise ValueError("it ends before @data, so it is cut off or is not ARFF. Fetch it again.")


def _attribute(text: str, line: int) -> Attribute:
    if match := _ATTRIBUTE.match(text):
        name, kind = _unquoted(match[1]), match[2]
        if kind.startswith("{"):
            return Attribute(name, "nominal", list(dict.fromkeys(split_values(kind[1:-1], line))))
        if kind.lower() in _KINDS:
            return Attribute(name, _KINDS[kind.lower()])
    raise ValueError(
        f"line {line}, {excerpt(text)}, is cut off or malformed. An attribute has a name, in "
        f"quotes if it has spaces, and then {{its,values}} or one of {', '.join(_KINDS)}."
    )
