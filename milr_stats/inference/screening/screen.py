"""Which of many features matter."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from statsmodels.tools.sm_exceptions import MissingDataError, ValueWarning

from milr_stats._compatibility import Unsupported
from milr_stats._support import Array, check_choice, counted, listing, warn, with_progress
from milr_stats.fitting.covariance import Sandwich, check_one_way
from milr_stats.fitting.setup import Setup, setup_of
from milr_stats.fitting.survey import SurveyDesign
from milr_stats.frames.bags.rows import take_rows
from milr_stats.frames.bags.sample import Sample
from milr_stats.frames.values import comes_from, distinct_values
from milr_stats.inference.screening.features import Features, read_features, rows_of
from milr_stats.inference.screening.null import Errors
from milr_stats.inference.screening.pooled import Members, Pools
from milr_stats.inference.screening.ranks import LEAST_BAGS
from milr_stats.inference.screening.tester import COLUMNS, Tester
from milr_stats.likelihood.engine.blocks import Block
from milr_stats.likelihood.engine.products import dense
from milr_stats.likelihood.engine.threads import serial_blas
from milr_stats.likelihood.pooling import Geometric

_LARGEST_P, _MOST_P = 20, 50
# The bags' sums may take this many bytes, or so many for each of the features' stored values.
_MEMORY, _BYTES_A_VALUE = 2**26, 1.5
_TOO_FEW = f"constant, present in fewer than {LEAST_BAGS} bags, or among the formula's terms"


def screen(
    model: Any,
    features: Any,
    by: Any = None,
    p: Sequence[float] = (-3, -1, 0, 1, 3),
    cov_type: str | None = None,
    cov_kwds: dict[str, Any] | None = None,
    *,
    missing: str | None = None,
    progress: bool | None = None,
) -> pd.DataFrame:
    """Test each of many features against the bags' outcome, in its mean and in both tails.

    Each standardised feature is pooled by the normalised aggregate function at each `p`. The ranks
    of those values over the bags get a score test, and the tests are joined into one. All of them
    allow for log bag size, since larger bags reach further into the tails.

    Parameters
    ----------
    model : model
        Unfitted. It gives the outcome, weights and counts, and the terms to adjust for, which must
        not vary within bags: ``"y ~ age + batch"``, or ``"y ~ 1"``. Its rule plays no part.
    features : list of str, DataFrame, array, sparse matrix or AnnData
        Columns of the model's data, or a row for each row that the model was given. A matrix may
        be memory-mapped, and an AnnData on disk. A factor is tested level by level.
    by : str or array_like, optional
        Screen within each level of this, such as a cell type. A bag's size is then its number of
        such instances, and a bag with none is left out.
    p : sequence of float, default (-3, -1, 0, 1, 3)
        0 is the mean. Higher values look at a bag's highest instances, and lower at its lowest.
    cov_type, cov_kwds : optional
        Robust, clustered or survey errors, as in ``fit``.
    missing : {"drop", "drop_bags", "raise"}, optional
        What a missing value costs, for its own feature only. The default is the model's.
    progress : bool, optional
        Show a bar; by default only in a slow run.

    Returns
    -------
    DataFrame, shape (n_features, 6) or (n_groups × n_features, 6)
        ``best_p``, where the evidence is strongest, and ``z`` there, positive if higher values go
        with a higher predictor; ``pvalue``, which allows for having tried every `p`; ``qvalue``,
        Benjamini and Hochberg's over the whole table; ``pvalue_mean``, the plain score test of
        the bags' means; and ``n_bags``. ``attrs["adjusted_for"]`` lists the terms. What cannot be
        tested gets NaN, with one warning.
    """
    setup = setup_of(model)
    setup.check("screen()")
    sample, grid = setup.sample("screen()"), _grid(p)
    missing = setup.spec.missing if missing is None else missing
    if missing is not None:
        check_choice("missing", missing, ("drop", "drop_bags", "raise"))
    family, errors = setup.family.under(Geometric()), _errors(setup, cov_type, cov_kwds)
    tester = Tester(_bag_rows(setup, sample), family, errors, grid)
    parts = [part for part in read_features(sample, features) if len(part.names)]
    if not parts:
        raise ValueError("There are no features to screen.")
    groups = _groups(sample, _in_obs(by, sample, features, parts[0]), missing)
    if by is None:
        tester.against(groups[None].bags, groups[None].sizes)

    names = parts[0].names.append([part.names for part in parts[1:]]).to_flat_index()
    found, incomplete = np.empty((len(groups), len(names), len(COLUMNS))), set()
    starts = np.cumsum([0, *(len(part.names) for part in parts)])
    members = list(groups.values())
    # One pass for the means, one for the tails, and about as long for the tests.
    work = (2 + bool(grid.any())) * len(names) * sum(len(group.places) for group in members)
    with serial_blas(), _progress(work, progress) as advance:
        pool = partial(Pools, p=grid, whole_bags=missing == "drop_bags", advance=advance)
        check = partial(_check_values, sample.grouping.ids, missing)
        for part, start in zip(parts, starts, strict=False):
            for at, columns, pools in _pooled(part, members, len(grid), pool, check):
                own = slice(start + columns.start, start + columns.stop)
                found[at, own] = tester.run(pools)
                if pools.missing is not None:
                    incomplete |= set(own.start + np.flatnonzero(pools.missing.any(axis=0)))
                advance(len(pools.members.places) * (own.stop - own.start))

    index = names.rename("feature")
    if by is not None:
        levels = pd.Index(list(groups), tupleize_cols=False)
        name = by if isinstance(by, str) else getattr(by, "name", None) or "group"
        index = pd.MultiIndex.from_product([levels, names], names=[name, "feature"])
    table = pd.DataFrame(found.reshape(len(index), -1), index, COLUMNS).astype({"n_bags": int})
    table.insert(3, "qvalue", qvalues(table["pvalue"].to_numpy()))
    _warn(table, names[sorted(incomplete)], missing, tester.obstacles)
    terms = [str(term) for term in setup.spec.term_columns if term not in ("Intercept", "const")]
    table.attrs["adjusted_for"] = [*terms, "log bag size"]
    table.columns.name = "given bag size"
    return table


def qvalues(pvalues: Array) -> Array:
    """Return Benjamini and Hochberg's adjusted p-values. NaN is no test, and stays."""
    found, tested = np.full(len(pvalues), np.nan), ~np.isnan(pvalues)
    found[tested] = stats.false_discovery_control(pvalues[tested])
    return found


def _grid(p: Any) -> Array:
    """Return the values of p from the mean outwards, which is how ties are settled."""
    grid = np.atleast_1d(p)
    numbers = grid.dtype.kind in "iuf" and grid.ndim == 1 and 0 < len(grid) <= _MOST_P
    if not numbers or not (np.abs(grid) <= _LARGEST_P).all():
        raise ValueError(
            f"p must hold 1 to {_MOST_P} numbers between −{_LARGEST_P} and {_LARGEST_P}, not {p!r}."
        )
    return np.array(sorted(set(grid.tolist()), key=lambda one: (abs(one), -one)), dtype=float)


def _errors(setup: Setup, cov_type: str | None, cov_kwds: Any) -> Errors | None:
    sandwich = Sandwich.of(setup, cov_type, cov_kwds)
    if sandwich.kind == "nonrobust":
        return None
    check_one_way(sandwich, "screen()", "Give one column as the groups.")
    design = sandwich.design or SurveyDesign.of(setup, sandwich.groups, None)
    return Errors(design, sandwich.design is not None or sandwich.groups is not None)


def _bag_rows(setup: Setup, sample: Sample) -> Block:
    """Return a row of the design for each bag, which must be that of all its instances."""
    if not setup.has_null_model:
        raise Unsupported("screen() needs a model with an intercept. Add one.")
    whole, spec = Block.of(sample), setup.spec
    layout, rows = whole.layout, whole.rows
    firsts = np.asarray(dense(rows[layout.bounds[:-1]]), dtype=float)

    def varies(at: int) -> bool:
        gaps = dense(rows[:, [at]])[:, 0] - layout.expand(firsts[:, at])
        return bool(np.abs(gaps).max() > 1e-10 * np.abs(firsts[:, at]).max())

    if varying := [term for term, own in spec.term_columns.items() if any(map(varies, own))]:
        raise Unsupported(
            f"screen() adjusts for terms that are the same throughout a bag, but these vary within "
            f"bags: {listing(varying)}. Use their means over each bag, or screen within a factor's "
            "levels with by=."
        )
    means = replace(whole, rows=np.zeros((layout.n_rows, 1))).mean_rows()
    return replace(means, rows=firsts)


def _in_obs(by: Any, sample: Sample, features: Any, part: Features) -> Any:
    """Look among an AnnData's own columns for a name that the model's data lack."""
    rows, kept = rows_of(sample)
    elsewhere = isinstance(by, str) and by not in rows.columns and comes_from(features, "anndata")
    if not (elsewhere and by in getattr(features, "obs", ())):
        return by
    places = np.full(rows.n_rows, -1)
    places[kept] = part.places
    return features.obs[by].array.take(places, allow_fill=True)


def _groups(sample: Sample, by: Any, missing: str | None) -> dict[Any, Members]:
    """Return the instances of each level. Their `places` are still among the sample's rows."""
    grouping, (rows, kept) = sample.grouping, rows_of(sample)
    bags = grouping.layout.expand(np.arange(grouping.layout.n_bags))
    places, counts = grouping.grouped(np.arange(len(bags))), sample.columns.get("counts")
    copies, used = (
        sample.columns.get("freq_weights", np.ones(len(sample.labels))),
        sample.weights > 0,
    )
    codes, levels = np.zeros(len(bags), dtype=np.intp), {None: 0}
    if by is not None:
        values = take_rows(rows.categorical(by, "by"), kept)
        codes, known = values.cat.codes.to_numpy()[places], values.cat.categories
        order = distinct_values(pd.Series(known, dtype=object))
        levels = dict(
            zip(order, known.get_indexer(pd.Index(order, tupleize_cols=False)), strict=True)
        )
        if (lacking := codes < 0).any():
            message = f"by is missing on {counted(lacking.sum(), 'row')}"
            if missing in (None, "raise") or lacking.all():
                raise MissingDataError(f"{message}. Fill it in, or pass missing='drop'.")
            warn(
                f"{message}, which are left out{' with their bags' * (missing != 'drop')}.",
                ValueWarning,
            )
            used = used & ~(grouping.layout.max(lacking) & (missing == "drop_bags"))
    groups: dict[Any, Members] = {}
    for level, code in levels.items():
        if len(own := np.flatnonzero((codes == code) & used[bags])):
            is_first = np.diff(bags[own], prepend=-1) > 0
            present, weights = bags[own][is_first], None if counts is None else 1.0 * counts[own]
            groups[level] = Members(
                present, copies[present], places[own], is_first.cumsum() - 1, weights
            )
    if not groups:
        raise MissingDataError("by is missing somewhere in every bag. Pass missing='drop'.")
    return groups


@contextmanager
def _progress(total: int, progress: bool | None) -> Iterator[Callable[[int], None]]:
    """Yield a function to tell of work done. The bar counts percent."""
    done = 0

    def advance(work: int) -> None:
        nonlocal done
        done += work
        bar.update(int(100 * done // total) - bar.n)

    with with_progress(range(100), "Screening", 100, progress) as bar:
        yield advance


def _pooled(
    features: Features,
    groups: list[Members],
    n_p: int,
    pool: Callable[[Members, int], Pools],
    check: Callable[[Pools, pd.Index], None],
) -> Iterator[tuple[int, slice, Pools]]:
    """Pool as many groups and columns at one time as the memory allows."""
    groups = [replace(members, places=features.places[members.places]) for members in groups]
    column_bytes = 8 * (n_p + 3) * max(len(members.bags) for members in groups)
    room = max(max(_MEMORY, int(_BYTES_A_VALUE * features.n_values)) // column_bytes, 1)
    count = len(features.names)
    width = -(-count // -(-count // min(room, features.widest)))
    for start in range(0, count, width):
        columns = slice(start, min(start + width, count))
        slabs: Any = partial(features.slabs, columns)
        if features.by_columns:
            slabs = list(slabs()).copy
        for first in range(0, len(groups), room // width):
            batch = [
                pool(members, columns.stop - start)
                for members in groups[first : first + room // width]
            ]
            for slab in slabs():
                for pools in batch:
                    pools.measure(*slab)
            for pools in batch:
                check(pools, features.names[columns])
                pools.settle()
            for slab in slabs():
                for pools in batch:
                    pools.tilt(*slab)
            for at in range(first, first + len(batch)):
                yield at, columns, batch.pop(0)


def _check_values(ids: pd.Index, missing: str | None, pools: Pools, names: pd.Index) -> None:
    def first(wrong: Array) -> tuple[str, str]:
        bag, feature = np.argwhere(wrong)[0]
        return listing([names[feature]]), listing([ids[pools.members.bags[bag]]])

    if (infinite := pools.infinite).any():
        raise ValueError(
            "The feature {} is infinite in bag {}. Give finite numbers, or NaN.".format(
                *first(infinite)
            )
        )
    if pools.missing is None or missing not in (None, "raise"):
        return
    # Without a policy, a bag may go whole but not shrink.
    refused = (pools.missing > 0) & (bool(missing) | (pools.missing < pools.members.sizes[:, None]))
    if refused.any():
        raise MissingDataError(
            "The feature {} has missing values, as in bag {}. Fill them in, or pass "
            "missing='drop' or missing='drop_bags'.".format(*first(refused))
        )


def _warn(
    table: pd.DataFrame, incomplete: pd.Index, missing: str | None, obstacles: set[str]
) -> None:
    notes = []
    if len(incomplete):
        notes.append(
            f"Missing values in {counted(len(incomplete), 'feature')} ({listing(incomplete, 3)}): "
            f"each was tested without those {'rows' if missing == 'drop' else 'bags'}."
        )
    if len(untested := table.index[table["pvalue"].isna()]):
        others = "".join(f"; or {obstacle}" for obstacle in sorted(obstacles))
        notes.append(
            f"{len(untested):,} of {len(table):,} features have NaN ({listing(untested, 3)}), as "
            f"they are {_TOO_FEW}{others}."
        )
    if notes:
        warn(" ".join(notes), ValueWarning)
