"""Cross-validation over whole bags."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from inspect import signature
from typing import Any

import numpy as np
import pandas as pd
from statsmodels.tools.sm_exceptions import ConvergenceWarning

from milr_stats._support import Array, Seed, check_count, generator, run_tasks, warn
from milr_stats.fitting.covariance import Sandwich, check_one_way
from milr_stats.fitting.fit import fit_of
from milr_stats.fitting.setup import Setup, clusters_of, setup_of
from milr_stats.fitting.tuning.folds import patients_of, stratified_folds
from milr_stats.frames.formula.patsy_internals import extrapolating
from milr_stats.inference.checks.out_of_fold import scorer_of
from milr_stats.likelihood.units.stages import has_stages
from milr_stats.prediction.instances import state_of_tests

WEIGHTS = ("freq_weights", "sampling_weights")


@dataclass(frozen=True, eq=False, repr=False)
class CrossValidation:
    """Out-of-fold predictions and their scores.

    Attributes
    ----------
    scores : DataFrame, shape (n_repeats, n_scores)
        ``accuracy``, ``auc``, ``log_loss`` and ``brier`` over all the bags of each repeat. With
        several classes, AUC is the mean of each against the rest, and Brier sums over them.
        With stages, ``log_loss`` is of all the tests, per unit; the rest are of the first stage.
        Ordered classes add ``mae`` (in steps, of the median class), quadratic ``kappa`` and the
        ranked probability score ``rps``. Numbers have ``rmse``, ``mae``, ``r2`` and the mean
        ``deviance``. Survival times have Harrell's ``concordance`` among the pairs within folds,
        and ``log_loss``, the cross-validated partial likelihood for a bag.
    predictions : DataFrame, shape (n_repeats × n_bags, ...)
        Indexed by repeat and bag id: ``fold``, ``label``, ``predicted``, and ``prob`` or a
        ``prob[class]`` for each class. For a survival time ``predicted`` is the log hazard ratio,
        and there is a ``status``. Any ``freq_weights`` and ``sampling_weights`` follow.
    n_unconverged : int
        Folds whose fit separated or did not converge. Their predictions count all the same.
    """

    scores: pd.DataFrame
    predictions: pd.DataFrame
    n_unconverged: int

    def summary(self) -> pd.DataFrame:
        """Return each score's mean and standard deviation over the repeats."""
        return self.scores.agg(["mean", "std"]).T

    def __repr__(self) -> str:
        means = ", ".join(f"{name}={value:.3f}" for name, value in self.scores.mean().items())
        return f"<Cross-validation: {means}>"


def cross_validate(
    model: Any,
    *,
    n_folds: int = 10,
    n_repeats: int = 1,
    folds: Any = None,
    groups: Any = None,
    n_jobs: int | None = None,
    progress: bool | None = None,
    rng: Seed = None,
    **fit_kwargs: Any,
) -> CrossValidation:
    """Score a model on bags that it was not fitted to.

    Scaling, splines, alpha and a length scale are all learnt inside each training fold.

    Parameters
    ----------
    model : model
        Any of the library's.
    n_folds : int, default 10
        Folds of whole bags, stratified by class or by status.
    n_repeats : int, default 1
    folds : str, array_like or DataFrame, optional
        Given folds, in place of the two above: a column name, or a value for each row or bag. A
        DataFrame has a column for each repeat.
    groups : str or array_like, optional
        Clusters, given likewise. Each stays within one fold, also in the inner folds that choose
        alpha or a length scale. By default they are those of ``cov_kwds``; or under
        ``bags=["patient", "image"]`` the patients, if each has one outcome.
    n_jobs : int, optional
        Processes, as in joblib.
    progress : bool, optional
        Show a bar; by default only in a slow run.
    rng : int or Generator, optional
        Seeds the folds. None is a fixed seed.
    **fit_kwargs
        For the model's ``fit``; or for ``fit_regularized``, if they include ``alpha`` or
        ``L1_wt``.

    Returns
    -------
    CrossValidation
    """
    setup = setup_of(model)
    setup.check("cross_validate()")
    sample, spec = setup.sample("cross_validate()"), setup.spec
    if spec.design is not None:
        spec.design.check_usable(sample.frame)
    clusters = None if groups is None else clusters_of(setup, groups)
    if {"cov_type", "cov_kwds"} & set(fit_kwargs):
        # Predictions do not depend on the errors, so only their clusters matter here.
        errors = fit_kwargs.pop("cov_type", None), fit_kwargs.pop("cov_kwds", None)
        sandwich = Sandwich.of(setup, *errors)
        if clusters is None:
            check_one_way(sandwich, "cross_validate()", "Name one of them as groups=.")
            clusters = sandwich.clusters
    repeats = _repeats(setup, n_folds, n_repeats, folds, clusters, generator(rng))
    tests = [(at, codes == fold) for at, codes in enumerate(repeats) for fold in np.unique(codes)]
    # The parts travel rather than the model, whose pickle leaves the caller's functions out.
    light = replace(sample, source=None, kept=None, owner=None)
    task = partial(_run_fold, type(model), replace(setup, rows=light), clusters, fit_kwargs)
    masks = [mask for _, mask in tests]
    outputs = run_tasks(task, masks, n_jobs=n_jobs, progress=progress, title="Folds")
    values = np.empty((len(repeats), len(outputs[0][0]), len(sample.labels)))
    for (at, mask), (found, *_) in zip(tests, outputs, strict=True):
        values[at][:, mask] = found
    if failed := sum(not converged for _, converged, _ in outputs):
        warn(
            f"The fit separated or did not converge in {failed} of {len(tests)} folds. Pass "
            "alpha= to penalise it.",
            ConvergenceWarning,
        )
    reports = list(map(scorer_of(setup).report, values, repeats))
    table = pd.DataFrame([found for found, _ in reports])
    if has_stages(spec):
        loglikes = np.bincount([at for at, _ in tests], [loglike for *_, loglike in outputs])
        table["log_loss"] = -loglikes / setup.nobs
    weights = {name: sample.columns[name] for name in WEIGHTS if name in sample.columns}
    frames = [
        pd.DataFrame({"fold": codes, **columns, **weights}).set_axis(sample.grouping.ids)
        for codes, (_, columns) in zip(repeats, reports, strict=True)
    ]
    predictions = pd.concat(dict(enumerate(frames)), names=["repeat"])
    return CrossValidation(table.rename_axis("repeat"), predictions, failed)


def _repeats(
    setup: Setup,
    n_folds: int,
    n_repeats: int,
    folds: Any,
    clusters: Array | None,
    rng: np.random.Generator,
) -> list[Array]:
    sample = setup.sample("cross_validate()")
    if folds is None:
        check_count("n_repeats", n_repeats)
        if clusters is None and (clusters := patients_of(setup)) is not None:
            check_count("n_folds", n_folds, least=2)
            n_folds = min(n_folds, int(clusters.max()) + 1)
        if clusters is None:
            setup.check("A fold of single bags")
            clusters = setup.unit.codes
        classes = setup.family.class_codes(setup.outcome("cross_validate()"))
        return [stratified_folds(classes, n_folds, rng, clusters) for _ in range(n_repeats)]
    if n_repeats != 1:
        raise ValueError("folds= fixes the folds; leave n_repeats out.")
    columns = [folds[name] for name in folds] if isinstance(folds, pd.DataFrame) else [folds]
    for column in columns:
        codes = clusters_of(setup, column, "folds")
        if (
            clusters is not None
            and np.unique([clusters, codes], axis=1).shape[1] > clusters.max() + 1
        ):
            raise ValueError(
                "folds= puts bags of one group in different folds, so the scores would flatter the "
                "model. Give folds that keep each group whole, or leave folds out."
            )
    repeats = [sample.bag_values(column, "folds").to_numpy() for column in columns]
    if any(len(np.unique(codes)) < 2 for codes in repeats):
        raise ValueError("folds must have at least two different values.")
    return repeats


def _run_fold(
    kind: Any, setup: Setup, clusters: Array | None, fit_kwargs: dict[str, Any], held_out: Array
) -> tuple[Array, bool, float]:
    spec, design, sample = setup.spec, setup.spec.design, setup.sample("cross_validate()")
    train, test = (sample.take(np.flatnonzero(side)) for side in (~held_out, held_out))
    if design is not None and design.learns:
        design = design.relearnt(train.frame, train.columns.get("counts"))
        spec = replace(spec, design=design)
        # Held-out values past a spline's knots are to be expected.
        with extrapolating():
            train, test = (replace(s, exog=design.matrix(s.frame)) for s in (train, test))
    model = kind._restore(setup=setup.with_rows(train, spec))
    model._warns = False
    penalised = hasattr(model, "fit_regularized") and {"alpha", "L1_wt"} & set(fit_kwargs)
    fit = partial(model.fit_regularized, progress=False) if penalised else model.fit
    splits = "groups" in signature(fit).parameters and fit_kwargs.get("alpha") != "bic"
    if clusters is not None and splits:
        on_rows = train.grouping.layout.expand(clusters[~held_out])
        fit = partial(fit, groups=on_rows)
    try:
        results = fit(**fit_kwargs)
    except ValueError as error:
        raise ValueError(f"In a training fold: {error}") from error
    predictor = fit_of(results).predictor
    loglike = state_of_tests(predictor, test).loglike() if has_stages(spec) else np.nan
    return scorer_of(setup).predict(predictor, train, test, held_out), results.converged, loglike
