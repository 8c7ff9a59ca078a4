"""How much each bag moves the fit, by one Fisher-scoring step without it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from milr_stats._support import Array
from milr_stats.engine.derivatives import BlockState
from milr_stats.engine.likelihood import Likelihood
from milr_stats.engine.products import dense


@dataclass(frozen=True, eq=False, repr=False)
class Influence:
    """The influence of each bag, indexed by bag id. A weighted bag counts as one copy.

    Attributes
    ----------
    hat_matrix_diag : Series, shape (n_bags,)
        Leverage. It sums to the number of parameters.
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


def influence(
    likelihood: Likelihood, theta: Array, cov: Array, ids: pd.Index, names: list[str]
) -> Influence:
    """`cov` is the inverse of the expected information."""
    scale, basis = likelihood.scale, likelihood.basis
    table = likelihood.per_bag(theta, partial(_deletions, cov=cov / np.outer(scale, scale)))
    leverage, scores = table[:, 0], table[:, 1:] / scale
    moves = scores @ cov
    cooks = (moves * scores).sum(axis=1) / len(theta)
    d_params = pd.DataFrame(basis.to_params(moves), ids, names)
    errors = np.sqrt(np.diag(basis.covariance(cov)))
    return Influence(pd.Series(leverage, ids), pd.Series(cooks, ids), d_params, d_params / errors)


def _deletions(state: BlockState, cov: Array) -> Array:
    """Return each bag's leverage, then its score, inflated for the information that it takes."""
    weight, identity = state.terms.weight.T, np.eye(state.n_logits)
    information = weight[:, :, None] * identity
    if state.n_logits > 1:
        information -= weight[:, :, None] * weight[:, None, :]
    hat = information @ state.covariances(cov)
    inflated = (np.linalg.pinv(identity - hat) @ state.terms.residual.T[:, :, None])[:, :, 0]
    return np.column_stack([np.trace(hat, axis1=1, axis2=2), dense(state.combined(inflated.T))])
