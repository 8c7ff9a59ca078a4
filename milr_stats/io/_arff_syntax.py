"""The syntax of ARFF: rows of quoted values, and the attributes that a header declares.

scipy.io.arff is not used. It drops surplus values without a word, guesses the quote character
from the first row, and fails on string ids, on accents and on some quoted names.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from milr_stats._support import counted
from milr_stats.io._text import MISSING, excerpt

# Weka splits with Java's StreamTokenizer: commas, spaces and control characters all separate, and
# a run of them counts once. Tokens keep their quotes, since '?' and '{' are text and ? and { not.
_QUOTED = r"""'[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*\""""
_TOKEN = re.compile(rf"""[^\0- ,{{}}%'"]+|{_QUOTED}|%.*|[{{}}'"]""")
_ESCAPE = re.compile(r"\\(?:([0-3][0-7]{2}|[0-7]{1,2})|(.))")
_CONTROLS = dict(zip("abfnrtv", "\a\b\f\n\r\t\v", strict=True))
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


def tokens(text: str) -> list[str]:
    found = _TOKEN.findall(text)
    return found[:-1] if found and found[-1].startswith("%") else found


def _unquoted(token: str) -> str:
    if token[0] not in "'\"":
        return token
    return _ESCAPE.sub(
        lambda m: chr(int(m[1], 8)) if m[1] else _CONTROLS.get(m[2], m[2]), token[1:-1]
    )


def _check_quotes(words: list[str], place: str) -> None:
    if "'" in words or '"' in words:
        raise ValueError(
            f"{place} has an unclosed or misplaced quote. The file is cut off or malformed: "
            "fetch it again, or correct the line."
        )


def read_row(words: list[str], attributes: list[Attribute], place: str) -> list[str | None]:
    """Return a value for each attribute, with None for a missing one."""
    _check_quotes(words, place)
    is_sparse = words[0] == "{" and words[-1] == "}"
    words = words[1:-1] if is_sparse else words
    if "{" in words or "}" in words:
        raise ValueError(
            f"{place} is cut off, or has a weight in braces, which is not supported. Save the "
            "file without weights, and put a value that has braces in quotes."
        )
    values = [None if word == MISSING else _unquoted(word) for word in words]
    if is_sparse:
        return _written_out(values, attributes, place)
    if len(values) != len(attributes):
        raise ValueError(
            f"{place} has {counted(len(values), 'value')} where the header declares "
            f"{len(attributes)}. Put a value that has spaces in quotes and write ? for a missing "
            "one, or fetch the file again if it is cut off."
        )
    return values


def _written_out(
    pairs: list[str | None], attributes: list[Attribute], place: str
) -> list[str | None]:
    """Expand {index value, ...}. What it leaves out is 0, or the first of the declared values."""
    given = dict(zip(pairs[::2], pairs[1::2], strict=False))
    known = {str(at): attribute for at, attribute in enumerate(attributes)}
    if 2 * len(given) != len(pairs) or not given.keys() <= known.keys():
        raise ValueError(
            f"{place} is sparse, and needs pairs of an index and a value, with each index from 0 "
            f"to {len(attributes) - 1} at most once. Correct it."
        )
    for index, attribute in known.items():
        if index not in given and not (attribute.levels or attribute.kind == "numeric"):
            raise ValueError(f"{place} leaves out {attribute.name!r}, which has no zero. Add it.")
        given.setdefault(index, attribute.levels[0] if attribute.levels else "0")
    return [given[index] for index in known]


def read_header(lines: Iterator[tuple[int, list[str]]]) -> list[Attribute]:
    """Consume the lines up to and including @data."""
    outer: list[Attribute] = []
    current = outer
    for line, words in lines:
        keyword = words[0].lower()
        if keyword == "@attribute":
            current.append(attribute := _attribute(words, line))
            if attribute.kind == "relational":
                if current is not outer:
                    raise ValueError(f"line {line} nests a bag in a bag. Keep one level only.")
                current = attribute.inner
        elif keyword == "@end":
            current = outer
        elif keyword == "@data" and len(words) == 1:
            if current is not outer:
                raise ValueError(f"'@end {outer[-1].name}' is missing before line {line}. Add it.")
            return outer
        elif keyword != "@relation":
            raise ValueError(
                f"line {line} has {excerpt(' '.join(words))} where @relation, @attribute, @end or "
                "@data belongs. Check that the file is whole and is ARFF; a comment starts with %."
            )
    raise ValueError("it ends before @data, so it is cut off or is not ARFF. Fetch it again.")


def _attribute(words: list[str], line: int) -> Attribute:
    _check_quotes(words, f"line {line}")
    # Weka writes an attribute's weight after its type, or after its values.
    if "{" in words[3:]:
        raise ValueError(
            f"line {line}, {excerpt(' '.join(words))}, has a weight in braces, which is not "
            "supported. Save the file without weights, and put a name that has spaces, or a "
            "value that has braces, in quotes."
        )
    match words[1:]:
        case [name, "{", *levels, "}"] if levels and "}" not in levels:
            return Attribute(_unquoted(name), "nominal", [*dict.fromkeys(map(_unquoted, levels))])
        case [name, kind, *_] if kind.lower() in _KINDS:
            return Attribute(_unquoted(name), _KINDS[kind.lower()])
    raise ValueError(
        f"line {line}, {excerpt(' '.join(words))}, is cut off or malformed. An attribute has a "
        f"name, in quotes if it has spaces, and then {{its,values}} or one of {', '.join(_KINDS)}."
    )
