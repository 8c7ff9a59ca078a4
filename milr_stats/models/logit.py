"""The binary and the multinomial model."""

from __future__ import annotations

from typing import Any

from milr_stats.frames.bags.labels import Response
from milr_stats.frames.bags.request import Request
from milr_stats.likelihood.families import Binomial, Trials
from milr_stats.likelihood.pooling import Rule
from milr_stats.likelihood.units.stages import stage_columns
from milr_stats.models.base import DEFAULT_RULE, family_of_classes
from milr_stats.models.linear import LinearModel


class MILogit(LinearModel, stored_as="MILogit"):
    """Multiple-instance logistic regression: each bag of instances has one binary label.

    Parameters
    ----------
    endog : array_like, shape (n_instances,)
        Each row's bag label, or a Series with one label for each bag, indexed by bag id.
    exog : array_like or sparse matrix, shape (n_instances, n_columns)
        No constant is added.
    bags : array_like, shape (n_instances,)
        Each row's bag id. A bag's rows need not be adjacent. Several columns make one id,
        as in ``bags=["site", "pool"]`` with a formula. None makes each row a bag.
    pooling : rule, optional
        How instance logits become a bag logit. If none is named, tested pools get `NoisyOr`. Other
        bags get ``Aggregate(p=5)``, unless the fit finds that the data reject it.
    positive : optional
        The label that an instance causes. Needed unless the labels are 0/1, ±1 or bool.
    offset : array_like, shape (n_instances,), optional
        Added to the instance logits.
    counts : array_like, shape (n_instances,), optional
        How many identical instances each row stands for, such as the size of a pool.
    trials : int or array_like, optional
        How many times each bag was tried; given as `endog` is, which then counts the successes.
    freq_weights : array_like, optional
        How many times each bag occurs; given as `endog` is.
    sampling_weights : array_like, optional
        Each bag's weight in a survey; given as `endog` is. Errors are then design-based.
    sensitivity, specificity : float, array_like or "estimate", optional
        The accuracy of the assay that gave the labels: one number, or given as `endog` is. Where
        `stages` test people again, "estimate" makes it a parameter.
    stages : list of Stage, optional
        Further tests of the same people, under `NoisyOr`. An observation is then a unit: a group
        of bags that tests connect.
    missing : {"drop", "drop_bags", "raise"}, optional
        Drop incomplete rows, or the bags that have any, with a warning; or refuse them. By default
        a bag is dropped if all its rows are incomplete, and refused if only some are.

    See Also
    --------
    from_formula : The usual way to make a model.
    """

    def __init__(
        self,
        endog: Any,
        exog: Any,
        bags: Any,
        *,
        pooling: Rule = DEFAULT_RULE,
        positive: Any = None,
        offset: Any = None,
        counts: Any = None,
        trials: Any = None,
        freq_weights: Any = None,
        sampling_weights: Any = None,
        sensitivity: Any = None,
        specificity: Any = None,
        stages: Any = None,
        missing: str | None = None,
    ) -> None:
        response = Response("binary", positive=positive)
        request = Request.to_fit(
            response,
            bags,
            missing,
            stage_columns(stages),
            offset=offset,
            counts=counts,
            freq_weights=freq_weights,
            sampling_weights=sampling_weights,
            sensitivity=sensitivity,
            specificity=specificity,
            trials=trials,
        )
        self._enter(endog, exog, request, pooling, Binomial() if trials is None else Trials())


class MIMNLogit(LinearModel, stored_as="MIMNLogit"):
    """Multiple-instance baseline-category logit: each bag is of one of several classes.

    Parameters
    ----------
    endog : array_like, shape (n_instances,)
        Each row's bag label, or a Series with one label for each bag, indexed by bag id.
    exog : array_like or sparse matrix, shape (n_instances, n_columns)
        No constant is added.
    bags : array_like, shape (n_instances,), optional
        Each row's bag id. None makes each row a bag: the ordinary multinomial logit.
    pooling : Aggregate, Mean or Geometric, optional
        If none is named it is ``Aggregate(p=5)``, unless the fit finds that the data reject it.
    baseline : optional
        The class that has no coefficients; by default the first, in category or sorted order.
        Under `Aggregate` it is the class that needs no key instance, so it changes the model, and
        must be given for text in no declared order.
    offset : array_like, shape (n_instances,) or (n_instances, n_classes − 1), optional
        Added to the logits of the non-baseline classes.
    counts : array_like, shape (n_instances,), optional
        How many identical instances each row stands for, such as the size of a pool.
    freq_weights : array_like, optional
        How many times each bag occurs; given as `endog` is.
    sampling_weights : array_like, optional
        Each bag's weight in a survey; given as `endog` is. Errors are then design-based.
    missing : {"drop", "drop_bags", "raise"}, optional
        Drop incomplete rows, or the bags that have any, with a warning; or refuse them. By default
        a bag is dropped if all its rows are incomplete, and refused if only some are.

    Notes
    -----
    Flat parameter vectors go class by class, and a constraint names a coefficient as
    ``x1[crack]``.
    """

    def __init__(
        self,
        endog: Any,
        exog: Any,
        bags: Any = None,
        *,
        pooling: Rule = DEFAULT_RULE,
        baseline: Any = None,
        offset: Any = None,
        counts: Any = None,
        freq_weights: Any = None,
        sampling_weights: Any = None,
        missing: str | None = None,
    ) -> None:
        response = Response("multinomial", baseline=baseline)
        request = Request.to_fit(
            response,
            bags,
            missing,
            offset=offset,
            counts=counts,
            freq_weights=freq_weights,
            sampling_weights=sampling_weights,
        )
        self._enter(endog, exog, request, pooling, family_of_classes)
