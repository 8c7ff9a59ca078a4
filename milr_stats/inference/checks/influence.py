"""How much each bag moves the fit, by one Fisher-scoring step without it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from milr_stats._support import Array
from milr_stats.fitting.fit import Fit
from milr_stats.likelihood.engine.derivatives import BlockState, Level
from milr_stats.likelihood.engine.identification import invert_information
from milr_stats.likelihood.engine.products import dense


@dataclass(frozen=True, eq=False, repr=False)
class Influence:
    """The influence of each bag, indexed by bag id. A weighted bag counts as one copy.

    Attributes
    ----------
    hat_matrix_diag : Series, shape (n_bags,)
        Leverage. It sums to the number of parameters, in a Cox model roughly.
    cooks_distance : Series, shape (n_bags,)
    d_params : DataFrame, shape (n_bags, n_params)
        The estimates less those without the bag, by a one-step approximation.
    dfbetas : DataFrame, shape (n_bags, n_params)
        `d_params` in model-based standard errors.
    """

    hat_matrix_diag: pd.Series
    cooks_distance: pd.Series
    d_params: pd.DataFrame
    dfbetas: pd.DataFrame

    def summary_frame(self) -> pd.DataFrame:
        """Return a row for each bag: ``dfb_<parameter>``, ``cooks_d`` and ``hat_diag``."""
        return self.dfbetas.add_prefix("dfb_").assign(
            cooks_d=self.cooks_distance.to_numpy(), hat_diag=self.hat_matrix_diag.to_numpy()
        )


def influence(fit: Fit) -> Influence:
    fit.check("get_influence()")
    ids = fit.setup.sample("get_influence()").grouping.ids
    likelihood, parameters, theta = fit.likelihood, fit.parameters, fit.theta
    cov = invert_information(likelihood.evaluate(theta, Level.EXPECTED).expected)
    scale = parameters.scale
    table = likelihood.per_bag(theta, partial(_deletions, cov=cov / np.outer(scale, scale)))
    leverage, scores = table[:, 0], table[:, 1:] / scale
    moves = scores @ cov
    cooks = (moves * scores).sum(axis=1) / max(len(theta), 1)
    changes = parameters.to_linear(moves) * parameters.rates(theta)
    d_params = pd.DataFrame(changes, ids, fit.setup.param_names)
    errors = np.sqrt(np.diag(parameters.covariance(cov, theta)))
    return Influence(pd.Series(leverage, ids), pd.Series(cooks, ids), d_params, d_params / errors)


def _deletions(state: BlockState, cov: Array) -> Array:
    """Return each bag's leverage, then its score, inflated for the information that it takes."""
    terms, spreads = state.terms, state.covariances(cov)
    if terms.coupling is not None:
        # A bag's own share of the information is the spread of its influence on the score.
        scores = dense(state.scores())
        leverage = np.einsum("ik,ik->i", scores @ cov, scores)
        return np.column_stack([leverage, scores])
    if terms.extra is not None:
        leverage = terms.weight[0] * spreads[:, 0, 0] + terms.extra.leverage(spreads[0, 1:, 1:])
        leverage += 2 * np.einsum("ei,ie->i", terms.extra.cross, spreads[:, 0, 1:])
        inflation = 1 / np.maximum(1 - leverage, 1e-8)
        return np.column_stack([leverage, dense(state.combined(terms.residual * inflation))])
    weight, identity = terms.weight.T, np.eye(state.n_logits)
    information = weight[:, :, None] * identity
    if state.n_logits > 1:
        information -= weight[:, :, None] * weight[:, None, :]
    hat = information @ spreads
    inflated = (np.linalg.pinv(identity - hat) @ terms.residual.T[:, :, None])[:, :, 0]
    return np.column_stack([np.trace(hat, axis1=1, axis2=2), dense(state.combined(inflated.T))])
