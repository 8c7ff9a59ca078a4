"""Dates that were typed as text, whose alphabetical order is not that of time."""

from __future__ import annotations

import re
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from milr_stats._support import listing

_TIME_NAME = re.compile(
    r"year|season|quarter|month|week|day|time|period|wk|(\b|_)(date|round|visit|yr|doy)"
)
_ISO = re.compile(r"\d{4}-\d\d-\d\d")
_CLOCK = re.compile(r"[ t](\d\d?:\d\d(?::\d\d)?(?: ?[ap]m)?)$")
_MONTH_NAME = re.compile(
    r"\b(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
    r"(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?\b"
)
# Formats of text whose separators have become spaces. Ids can resemble the short ones.
_FULL = {"": ["%Y %m %d", "%d %b %Y", "%b %d %Y", "%d %b %y", "%b %Y"]}
_FULL |= {"month": ["%m %d %Y"], "day": ["%d %m %Y"]}
_SHORT = {"month": ["%m %d %y"], "day": ["%d %m %y"], "year": ["%y %m %d"]}
_YEARLESS = {"": ["%d %b", "%b"], "month": ["%b %d"], "day": ["%b %d"], "year": ["%b %y"]}
# With hyphens, these are as likely to be ranges, such as ages of 6-11 months.
_TWO_NUMBERS = {"": ["%m %Y"], "month": ["%m %d"], "day": ["%d %m"]}


def names_a_time(name: Any) -> bool:
    """Whether a column's name is one such as "week" or "collection_date"."""
    return bool(_TIME_NAME.search(str(name).lower()))


def in_date_order(values: pd.Series) -> pd.Series:
    """Return dates typed as text as an ordered categorical of that text, and others as they are."""
    if isinstance(values.dtype, pd.CategoricalDtype) and (
        values.cat.ordered or not values.cat.categories.is_monotonic_increasing
    ):
        return values
    texts = _texts(values)
    if all(_ISO.fullmatch(text) for text in texts):
        return values
    readings = _readings(texts, values.name)
    remedy = (
        "Convert the column with pandas.to_datetime(..., format=...), such as '%m/%d/%Y' or "
        "'%d/%m/%Y'. For labels that are no dates, use an ordered pandas.Categorical."
    )
    if not readings:
        return values
    dates = readings[0]
    if dates.hasnans:
        raise ValueError(
            f"{values.name!r} holds dates as text, but {listing(texts[dates.isna()], 3)} cannot be "
            f"read like the others. {remedy}"
        )
    for other in readings[1:]:
        if (differ := dates.argsort() != other.argsort()).any():
            raise ValueError(
                f"{values.name!r} holds dates as text whose day and month are ambiguous, and so is "
                f"their order: {listing(texts[dates.argsort()][differ], 3)}. {remedy}"
            )
    if dates.has_duplicates:
        same = texts[dates == dates[dates.duplicated()][0]]
        raise ValueError(f"{values.name!r} spells one date as {listing(same, 3)}. {remedy}")
    return values.astype(object).astype(pd.CategoricalDtype(texts[dates.argsort()], ordered=True))


def as_dates(labels: pd.Index) -> pd.Index | None:
    """Return the dates that text labels stand for, if there is no doubt of them."""
    known = labels.categories if isinstance(labels, pd.CategoricalIndex) else labels
    texts = _texts(known)
    readings = _readings(texts, labels.name, yearless=False)
    if not readings or readings[0].hasnans or not all(map(readings[0].equals, readings)):
        return None
    places = texts.get_indexer(labels.astype(object))
    return readings[0].take(places, fill_value=pd.NaT).rename(labels.name)


def _texts(values: Any) -> pd.Index:
    """Return the distinct values if all are text, and else none."""
    distinct = np.asarray(values.dropna().unique(), dtype=object)
    return pd.Index(distinct if infer_dtype(distinct) == "string" else [], dtype=object)


def _readings(texts: pd.Index, name: Any, yearless: bool = True) -> list[pd.DatetimeIndex]:
    """Read the texts month first, day first and so on, and keep the ways that read the most.

    None is kept unless most of the texts are dates.
    """
    if not len(texts):
        return []
    groups, slashed = [_FULL], texts[0].count("/") == 2
    if slashed or names_a_time(name):
        groups.append({first: f for first, f in _SHORT.items() if first != "year" or not slashed})
    if yearless and names_a_time(name):
        groups.append(_YEARLESS)
        if "/" in texts[0] or "date" in str(name).lower():
            groups.append(_TWO_NUMBERS)
    lowered = texts.str.strip().str.lower()
    days = lowered.str.replace(_CLOCK, "", regex=True).str.replace(_MONTH_NAME, r"\1", regex=True)
    days = days.str.replace(r"[\s,/.-]+", " ", regex=True).str.strip()
    if days.str.fullmatch(r"(\d{1,4}|[a-z]{3})( (\d{1,4}|[a-z]{3})){0,2}").mean() <= 0.5:
        return []
    clock = pd.to_datetime(
        "2000-01-01 " + lowered.str.extract(_CLOCK, expand=False).fillna("0:00"),
        format="mixed",
        errors="coerce",
    ) - pd.Timestamp("2000-01-01")

    def read(form: str) -> pd.DatetimeIndex:
        # A leap year stands in for a missing one.
        text, form = (days, form) if "y" in form.lower() else (days + " 2000", form + " %Y")
        dates = pd.to_datetime(text, format=form, errors="coerce")
        return dates.where((dates.year >= 1900) & (dates.year < 2200)).as_unit("s")

    readings = []
    for first in ("month", "day", "year"):
        forms = [form for group in groups for key in ("", first) for form in group.get(key, [])]
        dates = reduce(lambda a, b: a.where(a.notna(), b), map(read, forms))
        readings.append(dates + clock)
    is_read = np.array([dates.notna() for dates in readings])
    if is_read.any(axis=0).mean() <= 0.5:
        return []
    counts = is_read.sum(axis=1)
    return [readings[at] for at in np.flatnonzero(counts == counts.max())]
