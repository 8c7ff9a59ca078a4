"""Which of many features matter."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from statsmodels.tools.sm_exceptions import ValueWarning

from milr_stats._support import (
    Array,
    check_choice,
    check_count,
    counted,
    listing,
    warn,
    with_progress,
)
from milr_stats.fitting.setup import setup_of
from milr_stats.frames.bags.rows import take_rows
from milr_stats.frames.values import numeric
from milr_stats.inference.screening.counts import FEWEST_GENES
from milr_stats.inference.screening.depth import Sequenced, detected, mostly_zero, sequenced
from milr_stats.inference.screening.design import Study
from milr_stats.inference.screening.features import Factor, Features, read_features
from milr_stats.inference.screening.groups import groups_of
from milr_stats.inference.screening.matching import Matcher, is_anndata
from milr_stats.inference.screening.passes import Passes
from milr_stats.inference.screening.regression import Regression
from milr_stats.inference.screening.tester import COLUMNS, Tester
from milr_stats.likelihood.engine.threads import serial_blas

_LARGEST_P, _MOST_P = 20, 50
# Where scanpy keeps each cell's total count.
_TOTALS = ("total_counts", "n_counts")
# Depth differs with the outcome if its test is below this level, and its logarithm by this much.
_DEPTH_LEVEL = _DEPTH_GAP = 0.05


def screen(
    model: Any,
    features: Any,
    by: Any = None,
    p: Sequence[float] = (-3, -1, 0, 1, 3),
    cov_type: str | None = None,
    cov_kwds: dict[str, Any] | None = None,
    *,
    layer: str | None = None,
    depth: Any = "auto",
    min_cells: int = 1,
    missing: str | None = None,
    progress: bool | None = None,
) -> pd.DataFrame:
    """Test each of many features against the bags' outcome, in its mean and in both tails.

    Each bag's mean is regressed on the formula's terms and the outcome; for counts that is a
    pseudobulk analysis. So are the ranks of the normalised aggregate function at each `p`, which
    also allow for bag size. The tests are joined into one.

    Parameters
    ----------
    model : model
        Unfitted. It gives the outcome, weights and counts, and the terms to adjust for, which must
        not vary within bags: ``"y ~ age + batch"``, or ``"stim ~ C(donor)"`` for pairs. Its rule
        plays no part.
    features : list of str, DataFrame, array, sparse matrix or AnnData
        Columns of the model's data, or a row for each row that the model was given. A matrix may
        be memory-mapped, and an AnnData on disk. A factor is tested level by level.
    by : str or array_like, optional
        Screen within each level of this, such as a cell type. A bag is then its instances of that
        level, and the terms may differ between levels.
    p : sequence of float, default (-3, -1, 0, 1, 3)
        0 is the mean. Higher values look at a bag's highest instances, and lower at its lowest.
    cov_type, cov_kwds : optional
        Clusters or a survey's design, as in ``fit``. Unequal variances are allowed for, unless
        ``cov_type="nonrobust"``.
    layer : str, optional
        The layer of an AnnData to read in place of its ``X``.
    depth : "auto", str, array_like or None, default "auto"
        Each cell's sequencing depth, as a column of the data or of ``obs``, or as values. "auto"
        takes it from the features if they are at least 30 columns of counts, raw or
        log-normalised. None takes the features as they are.
    min_cells : int, default 1
        Leave out a bag with fewer instances; with `by`, from that level only.
    missing : {"drop", "drop_bags", "raise"}, optional
        What a missing value costs, for its own feature only. The default is the model's.
    progress : bool, optional
        Show a bar; by default only in a slow run.

    Returns
    -------
    DataFrame, shape (n_features, 9) or (n_groups × n_features, 9)
        ``best_p``, where the evidence is strongest, and ``z`` there, positive if higher values go
        with a higher outcome or hazard; ``pvalue``, which allows for having tried every `p`;
        ``qvalue``, Benjamini and Hochberg's over the whole table; ``pvalue_mean``, of the means
        alone; ``n_bags``; and ``effect`` with its 95% interval, ``ci_lower`` to ``ci_upper``.
        ``attrs["effect"]`` says if that is a log2 fold change or a difference in means, and
        ``attrs["adjusted_for"]`` lists the terms. What cannot be tested gets NaN, with one warning.
    """
    setup = setup_of(model)
    setup.check("screen()")
    sample, grid = setup.sample("screen()"), _grid(p)
    check_count("min_cells", min_cells)
    if missing is not None:
        check_choice("missing", missing, ("drop", "drop_bags", "raise"))
    missing = missing or setup.spec.missing
    study, matcher = Study.of(setup, cov_type, cov_kwds), Matcher(setup.spec, sample)
    numbers, factors = read_features(matcher, features, layer, by)
    parts: list[Features | Factor] = [*([numbers] if numbers else []), *factors]
    if not parts:
        raise ValueError("There are no features to screen.")
    obs, places = features.obs if is_anndata(features) else None, getattr(numbers, "places", None)

    levels = None
    if by is not None:
        levels = matcher.rows.categorical(matcher.values(by, "by", obs, places), "by")
        levels = take_rows(levels, matcher.kept)
    groups = groups_of(setup.spec, sample, levels, missing, min_cells)
    testers = [Tester(study, members) for members in groups.values()]
    if by is None:
        Regression(testers[0].design())

    with serial_blas(), _progress(sum(len(part.names) for part in parts), progress) as advance:
        passes = Passes(testers, sample.grouping.ids, grid, missing, advance)
        cells, depths, found = None, None, []
        if numbers:
            cells, depths = _depths(matcher, numbers, depth, obs, testers)
            found.append(passes.over_numbers(numbers, cells, depths))
        found += map(passes.over_factor, factors)

    order = np.argsort(np.concatenate([part.positions for part in parts]), kind="stable")
    names = parts[0].names.append([part.names for part in parts[1:]]).to_flat_index()[order]
    index = names.rename("feature")
    if by is not None:
        name = by if isinstance(by, str) else getattr(by, "name", None) or "group"
        keys = pd.Index(list(groups), tupleize_cols=False)
        index = pd.MultiIndex.from_product([keys, names], names=[name, "feature"])
    values = np.concatenate(found, axis=1)[:, order].reshape(len(index), -1)
    table = pd.DataFrame(values, index, COLUMNS).astype({"n_bags": int})
    table.insert(3, "qvalue", qvalues(table["pvalue"].to_numpy()))
    _warn(table, list(passes.incomplete), missing, set().union(*(t.obstacles for t in testers)))

    terms = [str(term) for term in setup.spec.term_columns if term not in ("Intercept", "const")]
    further = {
        "sequencing depth": depths is not None,
        "the typical change in shares": bool(factors),
        "log bag size": passes.tested_tails,
    }
    table.attrs["adjusted_for"] = terms + [name for name, used in further.items() if used]
    kinds = ["log2 fold change"] * bool(cells or factors)
    table.attrs["effect"] = " or ".join(
        kinds + ["difference in means"] * bool(numbers and not cells)
    )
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


def _depths(
    matcher: Matcher, features: Features, depth: Any, obs: Any, testers: list[Tester]
) -> tuple[Sequenced | None, Array | None]:
    """Return the counts behind the features, and the depth of each of the sample's rows."""
    if depth is None:
        return None, None
    is_auto = isinstance(depth, str) and depth == "auto"
    if is_auto and len(features.names) >= FEWEST_GENES:
        if cells := sequenced(features):
            return cells, cells.depths[features.places]
        if obs is not None or mostly_zero(features):
            _refuse_unequal_depth(detected(features)[features.places], testers)
        return None, None
    if is_auto:
        depth = next((name for name in _TOTALS if obs is not None and name in obs.columns), None)
        if depth is None:
            return None, None
    given = matcher.rows.match(matcher.values(depth, "depth", obs, features.places), "depth")
    depths = take_rows(numeric(given, "depth"), matcher.kept)
    if (wrong := ~(np.isfinite(depths) & (depths >= 0))).any():
        label = listing(matcher.rows.labels[matcher.kept][wrong][:1])
        raise ValueError(
            f"depth is {depths[wrong][0]:g} at index {label}. Give each cell's total count, which "
            "is finite and not negative, or pass depth=None."
        )
    if cells := sequenced(features):
        return replace(cells, given=True), depths
    if is_auto:
        _refuse_unequal_depth(depths, testers)
    return None, None if is_auto else depths


def _refuse_unequal_depth(depths: Array, testers: list[Tester]) -> None:
    """No adjustment of values that are not counts holds the level where depth differs."""
    for tester in testers:
        members = tester.members
        means = members.totals(depths[members.places]) / members.sizes
        for *_, design in tester.cases(members.sizes[:, None], np.arange(1)):
            pvalue, effect, *_ = Regression(design).fit(np.log1p(means)[None]).table(design)[:, 0]
            gap = abs(effect) * np.ptp(design.outcome, axis=0).max()
            if pvalue < _DEPTH_LEVEL / len(testers) and gap > _DEPTH_GAP:
                raise ValueError(
                    "The cells' depth, by their totals or their values above zero, differs with "
                    f"the outcome (p = {pvalue:.1g}), and counts cannot be recovered from these "
                    "features. Pass raw counts, which an AnnData's layer= can name, or pass "
                    "depth=None if the values do not come from sequencing."
                )


@contextmanager
def _progress(total: int, progress: bool | None) -> Iterator[Callable[[float], None]]:
    """Yield a function to tell of work done. The bar counts percent."""
    done = 0.0

    def advance(work: float) -> None:
        nonlocal done
        done += work
        bar.update(round(100 * done / total) - bar.n)

    with with_progress(range(100), "Screening", 100, progress) as bar:
        yield advance


def _warn(
    table: pd.DataFrame, incomplete: list[Any], missing: str | None, obstacles: set[str]
) -> None:
    notes = []
    if incomplete:
        notes.append(
            f"Missing values in {counted(len(incomplete), 'feature')} ({listing(incomplete, 3)}): "
            f"each was tested without those {'rows' if missing == 'drop' else 'bags'}."
        )
    if len(untested := table.index[table["pvalue"].isna()]):
        others = "".join(f"; or {obstacle}" for obstacle in sorted(obstacles))
        notes.append(
            f"{len(untested):,} of {len(table):,} features have NaN ({listing(untested, 3)}), as "
            f"they are constant, too rare, or among the formula's terms{others}."
        )
    if notes:
        warn(" ".join(notes), ValueWarning)
