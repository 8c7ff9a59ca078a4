"""Scores of predictions against the bags' labels. Log probabilities have the shape (J, n_bags)."""

from __future__ import annotations

import numpy as np

from milr_stats._support import Array


def roc_curve(scores: Array, positive: Array, weights: Array) -> tuple[Array, Array]:
    """Return false and true positive rates, from the origin; tied scores make one step."""
    _, ranks = np.unique(-scores, return_inverse=True)
    false, true = (
        np.append(0, np.bincount(ranks, weights * side).cumsum()) for side in (~positive, positive)
    )
    return false / false[-1], true / true[-1]


def area_under(false: Array, true: Array) -> float:
    return float(np.diff(false) @ (true[1:] + true[:-1]) / 2)


def scores(log_p: Array, labels: Array, weights: Array) -> dict[str, float]:
    """Return accuracy, AUC, log loss and Brier score.

    With more than two classes, AUC is the mean of each class against the rest, and the Brier
    score sums over the classes.
    """
    binary = len(log_p) == 2
    observed = np.arange(len(log_p))[:, None] == labels
    squared = ((np.exp(log_p) - observed) ** 2).sum(axis=0) / (2 if binary else 1)
    rankings = [(log_p[1] - log_p[0], observed[1])] if binary else zip(log_p, observed, strict=True)
    areas = [area_under(*roc_curve(rank, hit, weights)) for rank, hit in rankings]
    return {
        "accuracy": float(np.average(log_p.argmax(axis=0) == labels, weights=weights)),
        "auc": float(np.mean(areas)),
        "log_loss": float(-np.average(log_p[labels, np.arange(len(labels))], weights=weights)),
        "brier": float(np.average(squared, weights=weights)),
    }


def ordinal_scores(log_p: Array, labels: Array, weights: Array) -> dict[str, float]:
    """Return the scores that count how far off an ordered class is.

    `mae` is in steps between classes, for the median class. `kappa` is Cohen's with quadratic
    weights, for the likeliest. `rps`, the ranked probability score, is the mean Brier score of
    the cuts.
    """
    below, shares = np.exp(log_p).cumsum(axis=0)[:-1], weights / weights.sum()
    guesses, observed = log_p.argmax(axis=0), labels <= np.arange(len(below))[:, None]
    # The mean squared distance between a label and a guess that were drawn independently.
    by_chance = shares @ (labels**2 + guesses**2) - 2 * (shares @ labels) * (shares @ guesses)
    return {
        "mae": float(shares @ np.abs((below < 0.5).sum(axis=0) - labels)),
        "kappa": float(1 - shares @ (labels - guesses) ** 2 / by_chance),
        "rps": float(shares @ ((below - observed) ** 2).mean(axis=0)),
    }


def numeric_scores(means: Array, labels: Array, weights: Array) -> dict[str, float]:
    """Return the root mean squared and the mean absolute error of predicted `means`, and R²."""
    shares = weights / weights.sum()
    squared = shares @ (labels - means) ** 2
    return {
        "rmse": float(np.sqrt(squared)),
        "mae": float(shares @ np.abs(labels - means)),
        "r2": float(1 - squared / (shares @ (labels - shares @ labels) ** 2)),
    }
