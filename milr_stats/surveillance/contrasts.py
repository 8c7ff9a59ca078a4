"""Differences, ratios and weighted sums of a table's prevalences.

Their intervals are recovered from the strata's own (Zou and Donner 2008), so a row needs nothing
from outside itself, and a table may be sliced, sorted or stored on the way here.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from statsmodels.tools.sm_exceptions import ValueWarning

from milr_stats._support import Array, check_choice, counted, listing, warn
from milr_stats.frames.values import column, distinct_values, numeric
from milr_stats.surveillance.dates import in_date_order
from milr_stats.surveillance.table import ESTIMATES, OVER_CLUSTERS, strata_of

_ENDS = ESTIMATES[1:]
INDEX_ESTIMATES, UNTESTED = ["vector_index", *_ENDS], "untested_share"


def prevalence_contrast(
    rates: pd.DataFrame, level: Any, reference: Any = None, kind: str = "difference"
) -> pd.DataFrame:
    """Compare each stratum with its reference, such as each week with that week of last year.

    Parameters
    ----------
    rates : DataFrame
        From `pooled_prevalence` or `vector_index`, or some of its rows. The intervals keep its
        level.
    level : str
        The one of its ``by`` columns to compare along. Strata are matched on the others.
    reference : optional
        The value of `level` to compare with; by default the lowest, or the earliest.
    kind : {"difference", "ratio"}
        The stratum's prevalence less the reference's, or over it.

    Returns
    -------
    DataFrame
        A row for each stratum but the references: ``difference`` or ``ratio``, ``ci_lower`` and
        ``ci_upper``. Strata that have no reference are left out, with a warning. A contrast of
        vector indices also has the larger ``untested_share`` of the two.

    Notes
    -----
    Strata are taken as independent. Where they share clusters, and a cluster that is bad in one
    tends to be bad in the other, the interval is conservative.

    A ratio to a reference with no positive pool is infinite, and has a finite lower bound. If
    neither side has one, the ratio is NaN and its interval runs from 0 to infinity.

    Examples
    --------
    >>> from milr_stats import pooled_prevalence
    >>> tally = {"year": [2023, 2024], "positives": [2, 12]}
    >>> rates = pooled_prevalence(tally, "positives", 25, n_pools=60, by="year")
    >>> prevalence_contrast(rates, "year", kind="ratio").loc[2024].round(1).tolist()
    [6.6, 1.7, 38.5]
    """
    check_choice("kind", kind, ("difference", "ratio"))
    of_index = (
        isinstance(rates, pd.DataFrame) and "vector_index" in rates and "prevalence" not in rates
    )
    values = _estimates(rates, level, INDEX_ESTIMATES if of_index else ESTIMATES)
    labels = pd.Series(rates.index.get_level_values(level))
    known = distinct_values(in_date_order(labels) if reference is None else labels)
    reference = known[0] if reference is None and known else reference
    is_reference = (labels == reference).fillna(False).to_numpy(dtype=bool)
    if not is_reference.any():
        raise ValueError(
            f"reference={reference!r} is not among the table's values of {level!r}: "
            f"{listing(known)}."
        )
    group, _ = _groups(rates.index, level)
    partner = pd.Index(group[is_reference]).get_indexer(group)
    compared = ~is_reference & (partner >= 0)
    if not compared.any():
        raise ValueError(
            f"No stratum differs from one of {level} = {reference!r} in {level!r} alone, so there "
            "is nothing to compare. To match weeks across years, use their numbers, not dates."
        )
    if len(alone := rates.index[partner < 0]):
        warn(
            f"Left out {counted(len(alone), 'row')} with no counterpart at {level} = "
            f"{reference!r}: {listing(alone, 5)}.",
            ValueWarning,
        )
    contrast = _difference if kind == "difference" else _ratio
    found = contrast(values[compared].T, values[is_reference][partner[compared]].T)
    table = pd.DataFrame(np.column_stack(found), rates.index[compared], [kind, *_ENDS])
    if UNTESTED in rates:
        shares = numeric(rates[UNTESTED], UNTESTED)
        table[UNTESTED] = np.maximum(shares[compared], shares[is_reference][partner[compared]])
    table.attrs = _stated_level(rates) | {"reference": str(reference)}
    if _is_clustered(rates):
        table.attrs["note"] = "The intervals are conservative where the strata share clusters."
    return table


def _difference(own: Array, other: Array) -> list[Array]:
    (p, lower, upper), (q, floor, ceiling) = own, other
    return [p - q, p - q - np.hypot(p - lower, ceiling - q), p - q + np.hypot(upper - p, q - floor)]


def _ratio(own: Array, other: Array) -> list[Array]:
    def least(top: Array, bottom: Array) -> Array:
        """Solve for the r at which the interval of top − r × bottom starts at zero."""
        (p, lower, _), (q, _, upper) = top, bottom
        constant = lower * (2 * p - lower)
        root = np.sqrt((p * q) ** 2 - constant * upper * (2 * q - upper))
        return np.where(lower > 0, constant / (p * q + root), 0)

    with np.errstate(divide="ignore", invalid="ignore"):
        return [own[0] / other[0], least(own, other), 1 / least(other, own)]


def vector_index(rates: pd.DataFrame, abundance: Any, over: Any = "species") -> pd.DataFrame:
    """Add abundance × prevalence over species: the infected vectors caught per unit of effort.

    Parameters
    ----------
    rates : DataFrame
        From `pooled_prevalence`, or some of its rows. The intervals keep its level.
    abundance : Series, dict or str
        The mean catch, as per trap-night, taken as known. It is indexed by `over` and any other
        levels of `rates`, or is a column of `rates`.
    over : str, default "species"
        The one of the table's ``by`` columns to add over.

    Returns
    -------
    DataFrame
        A row for each combination of the table's other levels: ``vector_index``, ``ci_lower``,
        ``ci_upper`` and ``untested_share``. The last is the share of the abundance that the index
        leaves out, in species that were caught there and not tested. A warning names them.

    Notes
    -----
    If `rates` has clusters, the interval allows for the same clusters being bad for all species.

    Examples
    --------
    >>> from milr_stats import pooled_prevalence
    >>> tally = {"species": ["pipiens", "tarsalis"], "pools": [6, 5], "positives": [1, 1]}
    >>> rates = pooled_prevalence(tally, "positives", 50, n_pools="pools", by="species")
    >>> index = vector_index(rates, {"pipiens": 442 / 6, "tarsalis": 233 / 6})
    >>> index.loc["all"].round(3).tolist()
    [0.402, 0.128, 1.592, 0.0]
    """
    values = _estimates(rates, over, ESTIMATES)
    group, index = _groups(rates.index, over)
    tested, untested = _catches(rates, abundance, over, group)
    terms = values * tested[:, None]

    def total(parts: Array) -> Array:
        return np.bincount(group, parts)

    # What clusters add to the species' errors may be common to them all, so it adds up in full.
    independent = _width_ratios(rates) ** -2
    below, above = (
        np.sqrt(total(independent * arm**2) + total(np.sqrt(1 - independent) * arm) ** 2)
        for arm in np.abs(terms[:, 1:] - terms[:, :1]).T
    )
    centre = total(terms[:, 0])
    found = np.column_stack([centre, np.maximum(centre - below, 0), centre + above])
    table = pd.DataFrame(found, index, INDEX_ESTIMATES)
    table[UNTESTED] = untested / np.where(untested > 0, untested + total(tested), 1)
    table.attrs = _stated_level(rates)
    table.attrs["method"] = OVER_CLUSTERS if _is_clustered(rates) else "from the species' intervals"
    return table


def _catches(rates: pd.DataFrame, abundance: Any, over: Any, group: Array) -> tuple[Array, Array]:
    """Return the abundance for each row of `rates`, and the untested abundance for each group."""
    caught = _abundances(rates, abundance, over)
    tested, offered = _labels(rates.index), _labels(caught.index)
    rows = tested.merge(offered.assign(_catch=caught.to_numpy()), how="left")
    if len(lacking := rates.index[rows["_catch"].isna()]):
        raise ValueError(
            f"abundance has no value for {listing(lacking, 3)}, where pools were tested. Add it, "
            "with labels of the table's type, or drop those rows of the table."
        )
    # The constant lets a catch that is given by species alone meet every row of the index.
    places = tested.drop(columns=over).assign(_all=0, _group=group).drop_duplicates("_group")
    due = places.merge(offered.assign(_all=0, _due=caught.to_numpy())).merge(rows, how="left")
    due = due[due["_catch"].isna() & (due["_due"] > 0)]
    if len(untested := due[list(tested)]):
        where = f" See {listing(untested.itertuples(index=False, name=None), 3)}."
        warn(
            f"Caught but not tested: {listing(untested[over].unique(), 20)}. The index leaves them "
            f"out; {UNTESTED!r} gives their share of the catch."
            + where
            * (rates.index.nlevels > 1),
            ValueWarning,
        )
    return rows["_catch"].to_numpy(), np.bincount(due["_group"], due["_due"], group.max() + 1)


def _abundances(rates: pd.DataFrame, given: Any, over: Any) -> pd.Series:
    """Return valid abundances, on an index whose levels are named as the table's."""
    if isinstance(given, str):
        given = column(rates, given, "abundance")
    elif isinstance(given, Mapping):
        given = pd.Series(given)
        given = given.rename_axis(over) if given.index.nlevels == 1 else given
    elif isinstance(given, pd.DataFrame):
        given = given.squeeze(axis="columns")
    if not isinstance(given, pd.Series) or _numbers_rows(given.index, rates.index.unique(over)):
        raise TypeError(
            f"abundance must be a Series or dict that is indexed by {over!r}, such as "
            f"catches.groupby({rates.index.names})['count'].mean(), or a column of the table."
        )
    index, levels = given.index, rates.index.names
    if not any(index.names) and index.nlevels in (1, len(levels)):
        index = index.set_names([over] if index.nlevels == 1 else levels)
    if not {over} <= set(index.names) <= set(levels):
        raise ValueError(
            f"abundance is indexed by {listing(index.names)}. It needs {over!r}, and no levels but "
            f"the table's: {listing(levels)}. Rename them, or select the same part of both."
        )
    values = numeric(given, "abundance")
    if len(repeated := index[index.duplicated()]):
        raise ValueError(f"abundance has several values for {listing(repeated, 3)}. Give one each.")
    if len(wrong := index[(values < 0) | np.isinf(values)]):
        raise ValueError(f"abundance is negative or infinite for {listing(wrong, 3)}. Correct it.")
    return pd.Series(values, index)


def _numbers_rows(index: pd.Index, species: pd.Index) -> bool:
    """Whether an index is pandas' default, and not species codes that happen to be consecutive."""
    is_default = isinstance(index, pd.RangeIndex) and not index.name and index.start == 0
    return is_default and 0 not in species.tolist()


def _labels(index: pd.Index) -> pd.DataFrame:
    return index.to_frame(index=False).astype(object)


def _estimates(rates: Any, level: Any, columns: list[str]) -> Array:
    """Check a table, and return its estimates and their intervals."""
    if not isinstance(rates, pd.DataFrame) or not set(columns) <= set(rates) or rates.empty:
        raise ValueError(
            f"rates needs rows with the columns {listing(columns)}, as from pooled_prevalence()."
        )
    if "se" in rates:
        raise ValueError(
            "A regression's prevalences share its coefficients, so their intervals cannot be "
            "combined. Use pooled_prevalence(), or the fit's contrast() or get_margeff()."
        )
    if level is None or level not in rates.index.names:
        raise ValueError(
            f"{level!r} is not a level of the table's index, which has "
            f"{listing(rates.index.names)}. Give it in by=, or restore the index with set_index()."
        )
    if len(repeated := rates.index[rates.index.duplicated()]):
        raise ValueError(
            f"The table has several rows for {listing(repeated.unique(), 3)}. Keep every column "
            "of by= in its index."
        )
    values = np.column_stack([numeric(rates[name], name) for name in columns])
    centre, lower, upper = values.T
    if len(wrong := rates.index[~((lower >= 0) & (lower <= centre) & (centre <= upper))]):
        raise ValueError(
            f"The estimate for {listing(wrong, 3)} is missing, or outside its interval. Drop "
            "those rows, or if you have rescaled it, rescale ci_lower and ci_upper too."
        )
    return values


def _groups(index: pd.Index, level: Any) -> tuple[Array, pd.Index]:
    """Number the rows by their other levels, and list those."""
    if index.nlevels == 1:
        return np.zeros(len(index), dtype=np.intp), pd.Index(["all"])
    others = index.droplevel(level)
    return strata_of([pd.Series(others.get_level_values(at)) for at in range(others.nlevels)])


def _is_clustered(rates: pd.DataFrame) -> bool:
    marked = bool({"clusters", "width_ratio"} & set(rates))
    return marked or rates.attrs.get("method") == OVER_CLUSTERS


def _width_ratios(rates: pd.DataFrame) -> Array:
    if not _is_clustered(rates):
        return np.ones(len(rates))
    if "width_ratio" not in rates:
        raise ValueError(
            "The table was made with cluster=, and the index needs its column 'width_ratio' to "
            "allow for species that share clusters. Keep that column."
        )
    return np.fmax(numeric(rates["width_ratio"], "width_ratio"), 1)


def _stated_level(rates: pd.DataFrame) -> dict[Any, Any]:
    return {key: value for key, value in rates.attrs.items() if key == "alpha"}
