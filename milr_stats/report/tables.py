"""Summaries as text, HTML, LaTeX and CSV. Users' names stay text in each."""

from __future__ import annotations

import csv
import html
import io
import re
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

import pandas as pd
from statsmodels.iolib import summary, summary2
from statsmodels.iolib.table import SimpleTable

_WIDTH = 78
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*(e[-+]?\d+)?|inf)")
_LATEX = str.maketrans(
    {sign: "\\" + sign for sign in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    # After a row's closing \\, a bracket or a star would be read as its option.
    | {"[": "{[}", "]": "{]}", "*": "{*}", "\n": " "}
)


@dataclass(frozen=True, eq=False)
class Content:
    """Two columns of facts, notes, and `tables` by heading, indexed by position in `names`."""

    title: str
    left: dict[str, str]
    right: dict[str, str]
    notes: list[str]
    names: Sequence[str]
    tables: dict[str, pd.DataFrame]

    def renamed(self, yname: str | None, xname: Any, title: str | None) -> Content:
        if xname is not None and len(xname) != len(self.names):
            raise ValueError(f"xname must have {len(self.names)} names, not {len(xname)}.")
        left = self.left if yname is None else self.left | {"Dep. Variable": str(yname)}
        names = self.names if xname is None else [str(name) for name in xname]
        return replace(self, title=self.title if title is None else title, left=left, names=names)

    def facts(self) -> list[list[str]]:
        columns = ([(f"{k}:", v) for k, v in side.items()] for side in (self.left, self.right))
        return [[*a, *b] for a, b in zip_longest(*columns, fillvalue=("", ""))]

    def frames(self) -> list[pd.DataFrame]:
        return [
            table.set_axis(pd.Index([self.names[at] for at in table.index], name=heading or None))
            for heading, table in self.tables.items()
        ]


def _latex(text: str) -> str:
    return re.sub("-(?=-)", "-{}", text.translate(_LATEX))


def _csv(rows: Iterable[Sequence[str]]) -> str:
    def inert(text: str) -> str:
        # A spreadsheet would run such a cell as a formula.
        risky = text.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(text)
        return "'" + text if risky else text

    out = io.StringIO()
    csv.writer(out, lineterminator="\n").writerows([inert(cell) for cell in row] for row in rows)
    return out.getvalue()


class Table(SimpleTable):
    """statsmodels' table of text cells, with exports that escape them."""

    def __init__(self, rows: list[list[str]], aligns: str, title: str = "", header: bool = False):
        super().__init__(rows, title=title)
        self._aligns, self._header = aligns, header

    @classmethod
    def of(cls, frame: pd.DataFrame, float_format: str | None = None) -> Table:
        def text(value: float, column: str) -> str:
            if float_format is not None:
                return float_format % value
            if "P>" in column or value == 0 or 1e-3 <= abs(value) < 1e4:
                return f"{value:.{4 if column in ('coef', 'dy/dx') else 3}f}"
            return f"{value:.3g}"

        rows = [[str(frame.index.name or ""), *frame.columns]]
        rows += [[str(name), *map(text, row, frame.columns)] for name, *row in frame.itertuples()]
        return cls(rows, "l" + "r" * frame.shape[1], header=True)

    def natural_widths(self) -> list[int]:
        return [max(map(len, column)) + 2 for column in zip(*self.data, strict=True)]

    def as_text(self, width: int = _WIDTH, **_: Any) -> str:
        widths = self.natural_widths()
        spare = max(width - sum(widths), 0)
        stretched = [at for at, align in enumerate(self._aligns) if align == "r"]
        for turn, at in enumerate(stretched):
            widths[at] += (spare + turn) // len(stretched)
        lines = [
            "".join(
                cell.rjust(size) if align == "r" else (("  " if at else "") + cell).ljust(size)
                for at, (cell, size, align) in enumerate(
                    zip(row, widths, self._aligns, strict=True)
                )
            ).rstrip()
            for row in self.data
        ]
        if self._header:
            lines.insert(1, "-" * sum(widths))
        title = [self.title.center(sum(widths)).rstrip()] if self.title else []
        return "\n".join([*title, "=" * sum(widths), *lines, "=" * sum(widths)])

    def as_html(self, **_: Any) -> str:
        lines = [f"<caption>{html.escape(self.title)}</caption>"] if self.title else []
        for at, row in enumerate(self.data):
            tags = ["th" if a == "l" or (self._header and at == 0) else "td" for a in self._aligns]
            cells = (f"<{t}>{html.escape(cell)}</{t}>" for t, cell in zip(tags, row, strict=True))
            lines.append(f"<tr>{''.join(cells)}</tr>")
        return "\n".join(['<table class="simpletable">', *lines, "</table>"])

    def as_latex_tabular(self, center: bool = True, **_: Any) -> str:
        lines = [" & ".join(map(_latex, row)) + r" \\" for row in self.data]
        if self._header:
            lines.insert(1, r"\hline")
        lines = [
            rf"\begin{{tabular}}{{{self._aligns}}}",
            r"\hline",
            *lines,
            r"\hline",
            r"\end{tabular}",
        ]
        lines = [_latex(self.title), "", *lines] if self.title else lines
        return "\n".join([r"\begin{center}", *lines, r"\end{center}"] if center else lines)

    def as_csv(self, **_: Any) -> str:
        return _csv([[self.title], *self.data] if self.title else self.data)


class _Exports:
    """HTML, LaTeX and CSV for both styles of summary."""

    def _sections(self) -> tuple[list[Table], list[str]]:
        raise NotImplementedError

    def as_html(self) -> str:
        """Return HTML tables, followed by the notes."""
        tables, notes = self._sections()
        return "\n".join(
            [*(t.as_html() for t in tables), *(f"<p>{html.escape(n)}</p>" for n in notes)]
        )

    def as_latex(self) -> str:
        """Return LaTeX that needs no packages."""
        tables, notes = self._sections()
        return "\n\n".join([*(table.as_latex_tabular() for table in tables), *map(_latex, notes)])

    def as_csv(self) -> str:
        """Return CSV. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
        tables, notes = self._sections()
        return "".join(table.as_csv() for table in tables) + _csv([note] for note in notes)


class Summary(_Exports, summary.Summary):
    """A fit's summary. It prints, renders in Jupyter, and exports as HTML, LaTeX and CSV."""

    def __init__(self, content: Content) -> None:
        super().__init__()
        self.tables = [
            Table(content.facts(), "lrlr", content.title),
            *map(Table.of, content.frames()),
        ]
        self.extra_txt = "\n".join(content.notes) or None

    def _sections(self) -> tuple[list[Table], list[str]]:
        return self.tables, (self.extra_txt or "").splitlines()

    def as_text(self) -> str:
        """Return plain text."""
        tables, notes = self._sections()
        width = max(_WIDTH, *(sum(table.natural_widths()) for table in tables))
        first, *others = (table.as_text(width) for table in tables)
        joined = [first, *(text.partition("\n")[2] for text in others)]
        return "\n".join([*joined, *(textwrap.fill(note, width) for note in notes)])


class Summary2(_Exports, summary2.Summary):
    """A fit's summary whose ``tables`` are DataFrames."""

    def __init__(self, content: Content, float_format: str) -> None:
        super().__init__()
        self.add_title(content.title)
        self.add_array(content.facts(), align="l")
        for frame in content.frames():
            names = {"coef": "Coef.", "std err": "Std.Err."}
            self.add_df(frame.rename(columns=names), float_format=float_format)
        self.extra_txt = list(content.notes)
        self._float_format = float_format

    def _sections(self) -> tuple[list[Table], list[str]]:
        facts = Table(self.tables[0].to_numpy().tolist(), "lrlr", self.title)
        return [facts, *(Table.of(t, self._float_format) for t in self.tables[1:])], self.extra_txt

    as_text = Summary.as_text
