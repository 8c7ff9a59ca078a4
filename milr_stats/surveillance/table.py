"""From a spreadsheet of pools to a table of prevalences."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np
import pandas as pd
from statsmodels.tools.sm_exceptions import ValueWarning

from milr_stats._support import Array, check_choice, check_level, counted, listing, warn
from milr_stats.frames.bags.layout import Layout
from milr_stats.frames.bags.rows import check_ids, factorize_ids
from milr_stats.frames.values import (
    as_frame,
    column,
    distinct_values,
    numeric,
    plain,
    to_pandas,
    warn_of_lookalikes,
)
from milr_stats.surveillance.clustered import ClusteredStrata
from milr_stats.surveillance.dates import in_date_order
from milr_stats.surveillance.estimates import estimate
from milr_stats.surveillance.tallies import Tallies

ESTIMATES = ["prevalence", "ci_lower", "ci_upper"]
OVER_CLUSTERS = "allowing for clusters"
_KIND = ["size", "sensitivity", "specificity"]
# Beyond this a count is surely an id or a date, and the totals would leave 64 bits.
_LARGEST_COUNT = 10**9


def pooled_prevalence(
    data: Any,
    result: Any,
    size: Any,
    *,
    n_pools: Any = None,
    by: Any = None,
    cluster: Any = None,
    positive: Any = None,
    sensitivity: Any = 1,
    specificity: Any = 1,
    estimator: str = "firth",
    method: str = "skew-score",
    alpha: float = 0.05,
) -> pd.DataFrame:
    """Estimate the prevalence among individuals from tests of pools, stratum by stratum.

    Parameters
    ----------
    data : DataFrame
        A row for each pool, or for each tally of like pools.
    result : str
        The column of results. Rows without one are left out, with a warning. With `n_pools` and
        no `positive`, it holds the number of positive pools.
    size : str or int
        The number of individuals in a pool.
    n_pools : str or int, optional
        The number of pools that a row stands for.
    by : str, Series or list of these, optional
        What defines the strata. Rows that lack a value form a stratum of their own. Dates typed
        as text are put in order of time, or refused if day and month leave that order in doubt.
    cluster : str, Series or list of these, optional
        The trap, village or herd of each pool, where those differ in risk. The estimate is then
        the clusters' own prevalences, averaged by their numbers of individuals, and the interval
        allows for the spread between them.
    positive : optional
        The result that means positive, unless results are 0 and 1, or booleans.
    sensitivity, specificity : float or str, default 1
        Those of the assay on a pool, taken as known.
    estimator : {"firth", "mle"}
        "firth" removes the first-order bias of the maximum likelihood estimate.
    method : {"skew-score", "score", "lr", "exact"}
        The test that the interval inverts. "exact" needs like pools within each stratum.
    alpha : float, default 0.05
        Intervals have level 1 − `alpha`.

    Returns
    -------
    DataFrame
        A row for each stratum that has results: ``pools``, ``individuals``, ``positives``,
        ``prevalence``, ``ci_lower`` and ``ci_upper``. With `cluster`, also the number of
        ``clusters``; ``width_ratio``, the interval's width over that of the plain one; and the
        number of ``saturated`` clusters, which have several pools, all positive.

    Notes
    -----
    With no positive pool, or no negative one, the bound is the prevalence at which that result has
    probability `alpha` / 2. Where the likelihood is highest at 0 or 1, the interval is at least the
    likelihood ratio's, so it has width even if the assay's errors explain every result.

    With `cluster`, the interval is a gamma interval from the spread between clusters, extended to
    hold the plain one, by `method`. Its upper end takes saturated clusters as wholly infected.
    Clusters of two pools count as saturated only if more are all positive than chance explains.
    A stratum's row never depends on the other strata.

    Examples
    --------
    >>> tally = {"positives": [3], "size": [7], "pools": [24]}
    >>> table = pooled_prevalence(tally, "positives", "size", n_pools="pools")
    >>> table.loc["all", ["prevalence", "ci_lower", "ci_upper"]].round(4).tolist()
    [0.0185, 0.0049, 0.0498]
    """
    check_choice("estimator", estimator, ("firth", "mle"))
    check_choice("method", method, ("skew-score", "score", "lr", "exact"))
    check_level(alpha)
    frame = as_frame(data)
    pools = _tested_pools(frame, result, n_pools, positive)
    pools = pools.assign(**_kinds(frame, pools.index, size, sensitivity, specificity))
    stratum, index = _strata(frame, by, pools.index)

    tallies = _tallies(pools, stratum)
    if method == "exact" and (mixed := tallies.strata.sizes > 1).any():
        raise ValueError(
            f"method='exact' needs pools of one size and assay, but they differ within stratum "
            f"{listing(index[mixed], 3)}. Use the default, 'skew-score'."
        )
    pools["individuals"] = pools["pools"] * pools["size"]
    table = pools[["pools", "individuals", "positives"]].groupby(stratum).sum().astype(np.int64)
    table.attrs |= {"alpha": alpha, "method": method}
    table[ESTIMATES] = independent = estimate(tallies, estimator, method, alpha)
    if cluster is not None:
        clusters = _clusters(pools, stratum, _cluster_ids(frame, cluster, pools.index))
        catch = clusters.estimate(independent, estimator, alpha)
        table[ESTIMATES] = catch.estimates
        table["clusters"] = clusters.strata.sizes
        table["width_ratio"] = np.diff(catch.estimates)[:, 1] / np.diff(independent)[:, 1]
        table["saturated"] = catch.saturated
        table.attrs["method"] = OVER_CLUSTERS
    return table.set_axis(index)


def _tallies(pools: pd.DataFrame, stratum: Array) -> Tallies:
    kind = pools.groupby(_KIND).ngroup().to_numpy()
    kinds = np.empty((len(_KIND), n_kinds := kind.max() + 1))
    kinds[:, kind] = [pools[name] for name in _KIND]
    cells, cell = np.unique(stratum * n_kinds + kind, return_inverse=True)
    positives, tested = (np.bincount(cell, pools[name]) for name in ("positives", "pools"))
    strata = Layout(np.bincount(cells // n_kinds))
    return Tallies(strata, positives, tested - positives, cells % n_kinds, kinds)


def _cluster_ids(frame: pd.DataFrame, cluster: Any, rows: pd.Index) -> Array:
    """Number the clusters of these rows."""
    keys = list(cluster) if isinstance(cluster, list | tuple) and cluster else [cluster]
    columns = [_values(frame, key, "cluster").iloc[rows] for key in keys]
    for values in columns:
        what, remedy = f"cluster (column {values.name!r})", "Fill it in, or drop the row."
        blank = values.isna().to_numpy()
        _refuse(blank, np.full(len(rows), np.nan), frame.index[rows], what, remedy)
        role = repr(values.name or "cluster")
        check_ids(factorize_ids(values, role)[1], role)
    return columns[0].groupby(columns, observed=True).ngroup().to_numpy()


def _clusters(pools: pd.DataFrame, stratum: Array, ids: Array) -> ClusteredStrata:
    n_clusters = ids.max() + 1
    pairs, part = np.unique(stratum * n_clusters + ids, return_inverse=True)
    strata = Layout(np.bincount(pairs // n_clusters))
    if strata.singletons:
        raise ValueError(
            "No stratum has pools from more than one cluster, so nothing shows how clusters "
            "differ. Leave the cluster out of by=, or for each one's own prevalence, cluster=."
        )
    return ClusteredStrata(strata, _tallies(pools, part))


def _values(frame: pd.DataFrame, given: Any, role: str) -> pd.Series:
    """Return a column by its name, or values for the rows, numbered by position."""
    given = to_pandas(given)
    if pd.api.types.is_hashable(given):
        return plain(column(frame, given, role))
    if isinstance(given, pd.Series) and not given.index.equals(frame.index):
        if given.index.has_duplicates or not frame.index.isin(given.index).all():
            raise ValueError(f"The index of {role} does not match the data's. Pass a column name.")
        given = given.reindex(frame.index)
    if np.shape(given) != (len(frame),):
        raise ValueError(f"{role} must be a column name, or a value for each of the data's rows.")
    return plain(given)


def _numbers(frame: pd.DataFrame, given: Any, role: str, rows: pd.Index) -> Array:
    if isinstance(given, numbers.Real):
        return np.full(len(rows), float(given))
    return numeric(
        _values(frame, given, role).iloc[rows], given if isinstance(given, str) else role
    )


def _refuse(wrong: Array, values: Array, labels: pd.Index, what: str, remedy: str) -> None:
    if wrong.any():
        value = "missing" if np.isnan(values[wrong][0]) else f"{values[wrong][0]:.10g}"
        others = f", and is wrong in {counted(wrong.sum() - 1, 'other row')}" * int(wrong.sum() > 1)
        raise ValueError(f"{what} is {value} in row {listing(labels[wrong][:1])}{others}. {remedy}")


def _whole_numbers(frame: pd.DataFrame, given: Any, role: str, rows: pd.Index, least: int) -> Array:
    values = _numbers(frame, given, role, rows)
    valid = (values >= least) & (values <= _LARGEST_COUNT) & (values == np.round(values))
    what = f"{role} (column {given!r})" if isinstance(given, str) else role
    remedy = f"Give a whole number from {least} to {_LARGEST_COUNT:,}, or drop the row."
    _refuse(~valid, values, frame.index[rows], what, remedy)
    return values


def _tested_pools(frame: pd.DataFrame, result: Any, n_pools: Any, positive: Any) -> pd.DataFrame:
    """Return the numbers of pools and of positive ones, indexed by the positions of their rows."""
    results = _values(frame, result, "result")
    name = result if isinstance(result, str) else "result"
    untested = frame.index[results.isna().to_numpy()]
    rows = (results := results.dropna()).index
    pools = _whole_numbers(frame, 1 if n_pools is None else n_pools, "n_pools", rows, least=0)
    if not pools.any():
        raise ValueError(f"No pool has a result in {name!r}, so there is nothing to estimate.")
    if n_pools is None or positive is not None:
        positives = pools * _is_positive(results, positive, name)
    elif pd.api.types.infer_dtype(results) in ("boolean", "string", "categorical"):
        raise ValueError(
            f"With n_pools=, {name!r} must count the positive pools, but it holds "
            f"{listing(results.unique(), 3)}. If all of a row's pools had that result, say which "
            "result is positive with positive=."
        )
    else:
        positives = _whole_numbers(frame, result, "result", rows, least=0)
        remedy = "That is more positive pools than n_pools; check the two columns."
        _refuse(positives > pools, positives, frame.index[rows], repr(name), remedy)
    if len(untested):
        warn(
            f"Left out {counted(len(untested), 'row')} with a missing {name!r}: "
            f"{listing(untested, 5)}.",
            ValueWarning,
        )
    return pd.DataFrame({"pools": pools, "positives": positives}, rows)[pools > 0]


def _is_positive(results: pd.Series, positive: Any, name: str) -> Array:
    labels = distinct_values(results)
    if positive is None and (set(labels) <= {0, 1} or set(labels) <= {-1, 1}):
        positive = 1
    elif len(labels) > 2:
        raise ValueError(
            f"{name!r} has {len(labels)} different results ({listing(labels)}), and a test has "
            "two. Correct them, and blank those that are inconclusive. If they count positive "
            "pools, give n_pools=."
        )
    elif positive is None:
        raise ValueError(
            f"{name!r} has the results {listing(labels)}. Say which means positive with positive=, "
            "or give n_pools= if they count positive pools."
        )
    elif positive not in labels:
        # All pools may well be negative, but then their label does not resemble the positive one.
        short, long = sorted((str(v).strip().casefold() for v in (positive, labels[0])), key=len)
        if len(labels) == 2 or long.startswith(short):
            raise ValueError(
                f"positive={positive!r} is not among the results in {name!r}: {listing(labels)}."
            )
    warn_of_lookalikes(labels, f"results in {name!r}")
    return (results.astype(object) == positive).to_numpy()


def _kinds(
    frame: pd.DataFrame, rows: pd.Index, size: Any, sensitivity: Any, specificity: Any
) -> dict[str, Array]:
    """Return the size and assay of the pools in these rows."""
    kinds, labels = {"size": _whole_numbers(frame, size, "size", rows, least=1)}, frame.index[rows]
    for role, given in (("sensitivity", sensitivity), ("specificity", specificity)):
        kinds[role] = values = _numbers(frame, 1 if given is None else given, role, rows)
        remedy = "Give a proportion above 0 and at most 1, such as 0.95."
        _refuse(~((values > 0) & (values <= 1)), values, labels, role, remedy)
    total = kinds["sensitivity"] + kinds["specificity"]
    remedy = "It must exceed 1, or the assay is no better than chance."
    _refuse(total <= 1 + 1e-12, total, labels, "sensitivity + specificity", remedy)
    return kinds


def _strata(frame: pd.DataFrame, by: Any, rows: pd.Index) -> tuple[Array, pd.Index]:
    """Return the stratum of each of these rows, and the strata's labels."""
    keys = [] if by is None else list(by) if isinstance(by, list | tuple) else [by]
    if not keys:
        return np.zeros(len(rows), dtype=np.intp), pd.Index(["all"])
    return strata_of([_values(frame, key, "by").iloc[rows] for key in keys])


def strata_of(columns: list[pd.Series]) -> tuple[Array, pd.Index]:
    """Number the rows by their sorted combinations of values, missing ones too, and list those."""
    for values in columns:
        warn_of_lookalikes(values.dropna().unique(), f"values of {values.name or 'by'!r}")
    columns = [in_date_order(values) for values in columns]
    groups = columns[0].groupby(columns, observed=True, dropna=False)
    return groups.ngroup().to_numpy(), groups.size().index
