"""Summaries as text, HTML, LaTeX and CSV. Users' names stay text in each."""

from __future__ import annotations

import csv
import html
import io
import numbers
import re
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any

import pandas as pd
from statsmodels.iolib import summary, summary2
from statsmodels.iolib.table import SimpleTable

from milr_stats.report.latex import latex

#: What follows the name of a row whose test and interval are from its profile likelihood.
MARK = "†"
_WIDTH = 78
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*(e[-+]?\d+)?|inf)")


@dataclass(frozen=True, eq=False)
class Content:
    """Two columns of facts, notes, and `tables` by heading, indexed by position in `names`.

    `marked` has, under the same headings, the rows that a note explains.
    """

    title: str
    left: dict[str, str]
    right: dict[str, str]
    notes: list[str]
    names: Sequence[str]
    tables: dict[str, pd.DataFrame]
    marked: dict[str, Any] = field(default_factory=dict)

    def renamed(self, yname: str | None, xname: Any, title: str | None) -> Content:
        if xname is not None and len(xname) != len(self.names):
            raise ValueError(f"xname must have {len(self.names)} names, not {len(xname)}.")
        left = self.left if yname is None else self.left | {"Dep. Variable": str(yname)}
        names = self.names if xname is None else [str(name) for name in xname]
        return replace(self, title=self.title if title is None else title, left=left, names=names)

    def facts(self) -> list[list[str]]:
        columns = ([(f"{k}:", v) for k, v in side.items()] for side in (self.left, self.right))
        return [[*a, *b] for a, b in zip_longest(*columns, fillvalue=("", ""))]

    def frames(self, mark: str = "") -> list[pd.DataFrame]:
        def named(heading: str, table: pd.DataFrame) -> pd.DataFrame:
            marked = self.marked.get(heading, [False] * len(table))
            names = (self.names[at] for at in table.index)
            pairs = zip(names, marked, strict=True)
            index = [f"{name} {mark}" if own and mark else name for name, own in pairs]
            return table.set_axis(pd.Index(index, name=heading or None))

        return [named(heading, table) for heading, table in self.tables.items()]


def inert(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    risky = text.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(text)
    return "'" + text if risky else text


def _csv(rows: Iterable[Sequence[str]]) -> str:
    out = io.StringIO()
    csv.writer(out, lineterminator="\n").writerows([inert(cell) for cell in row] for row in rows)
    return out.getvalue()


class Table(SimpleTable):
    """statsmodels' table of text cells, with exports that escape them."""

    def __init__(self, rows: list[list[str]], aligns: str, title: str = "", header: int = 0):
        """The first `header` rows are headings."""
        super().__init__(rows, title=title)
        self._aligns, self._header = aligns, header

    @classmethod
    def of(
        cls,
        frame: pd.DataFrame,
        float_format: str | None = None,
        index: bool = True,
        header: bool = True,
        align: str = "r",
    ) -> Table:
        """Format a frame. The options are those of statsmodels' ``add_df``."""

        def text(value: Any, column: str) -> str:
            if isinstance(value, numbers.Integral) or not isinstance(value, numbers.Real):
                return str(value)
            if float_format is not None:
                return float_format % value
            if "P>" in column or value == 0 or 1e-3 <= abs(float(value)) < 1e4:
                return f"{value:.{4 if column in ('coef', 'dy/dx') else 3}f}"
            return f"{value:.3g}"

        columns = list(map(str, frame.columns))
        rows = [[str(frame.index.name or ""), *columns]] if header else []
        rows += [[str(name), *map(text, row, columns)] for name, *row in frame.itertuples()]
        if index:
            return cls(rows, "l" + align * len(columns), header=header)
        # Pairs of a name and its value, as ``add_dict`` writes them.
        paired = align == "l" and len(columns) % 2 == 0
        aligns = "lr" * (len(columns) // 2) if paired else align * len(columns)
        return cls([row[1:] for row in rows], aligns, header=header)

    @classmethod
    def like(cls, table: SimpleTable) -> Table:
        """Return a table that statsmodels or the user has added, as one of these."""
        if isinstance(table, Table):
            return table
        width = max(map(len, table))
        rows = [
            [str(cell).strip() for cell in row] + [""] * (width - len(row)) for row in table.data
        ]
        aligns = "".join("l" if cell.datatype == "stub" else "r" for cell in table[-1])
        return cls(rows, aligns.ljust(width, "r"), table.title or "", table[0].datatype == "header")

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
            lines.insert(self._header, "-" * sum(widths))
        title = [self.title.center(sum(widths)).rstrip()] if self.title else []
        return "\n".join([*title, "=" * sum(widths), *lines, "=" * sum(widths)])

    def as_html(self, **_: Any) -> str:
        lines = [f"<caption>{html.escape(self.title)}</caption>"] if self.title else []
        for at, row in enumerate(self.data):
            tags = ["th" if a == "l" or at < self._header else "td" for a in self._aligns]
            cells = (f"<{t}>{html.escape(cell)}</{t}>" for t, cell in zip(tags, row, strict=True))
            lines.append(f"<tr>{''.join(cells)}</tr>")
        return "\n".join(['<table class="simpletable">', *lines, "</table>"])

    def as_latex_tabular(self, center: bool = True, **_: Any) -> str:
        lines = [" & ".join(map(latex, row)) + r" \\" for row in self.data]
        if self._header:
            lines.insert(self._header, r"\hline")
        lines = [
            rf"\begin{{tabular}}{{{self._aligns}}}",
            r"\hline",
            *lines,
            r"\hline",
            r"\end{tabular}",
        ]
        lines = [latex(self.title), "", *lines] if self.title else lines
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

    def as_latex(self, label: str = "") -> str:
        """Return LaTeX that needs no packages. With a `label` it is a numbered, floating table."""
        tables, notes = self._sections()
        parts = [table.as_latex_tabular() for table in tables]
        if not label:
            return "\n\n".join([*parts, *map(latex, notes)])
        if re.search(r"[\\{}%#~\n]", label):
            raise ValueError(f"label={label!r} is no LaTeX label; use one such as 'tab:fit'.")
        title = latex(tables[0].title)
        parts[0] = parts[0].replace(f"\n{title}\n\n", "\n", 1)
        head = rf"\begin{{table}}\caption{{{title}}}\label{{{label}}}"
        return "\n\n".join([head, *parts, *map(latex, notes), r"\end{table}"])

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
            *map(Table.of, content.frames(MARK)),
        ]
        self.extra_txt = "\n".join(content.notes) or None

    def _sections(self) -> tuple[list[Table], list[str]]:
        return list(map(Table.like, self.tables)), (self.extra_txt or "").splitlines()

    def as_text(self) -> str:
        """Return plain text."""
        tables, notes = self._sections()
        width = max(_WIDTH, *(sum(table.natural_widths()) for table in tables))
        first, *others = (table.as_text(width) for table in tables)
        # A table shares its top line with the one above, unless a title comes between.
        joined = [first, *(text.removeprefix("=" * width + "\n") for text in others)]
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

    def _sections(self) -> tuple[list[Table], list[str]]:
        tables = [Table.of(t, **how) for t, how in zip(self.tables, self.settings, strict=True)]
        tables[0].title = self.title or ""
        return tables, self.extra_txt

    as_text = Summary.as_text
