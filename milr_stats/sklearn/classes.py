"""A classifier's classes: which one is positive, and how much each weighs."""

from __future__ import annotations

import sys
import traceback
from typing import Any

import numpy as np
from sklearn.preprocessing import LabelEncoder
from sklearn.utils.class_weight import compute_sample_weight

from milr_stats._support import Array, listing
from milr_stats.frames.bags.labels import MOST_CLASSES

_RECODING_METHODS = ("predict_proba", "predict_log_proba", "decision_function")


def positive_place(classes: list[Any], positive: Any) -> int | None:
    """Return the position of the class that instances cause, or None if all are alike."""
    if not 2 <= len(classes) <= MOST_CLASSES:
        raise ValueError(f"y needs from 2 to {MOST_CLASSES} classes, but has {listing(classes)}.")
    if positive is None:
        return 1 if classes in ([0, 1], [-1, 1]) else None
    classes = _before_recoding(classes, positive)
    if len(classes) > 2 or positive not in classes:
        raise ValueError(f"positive must be one of two classes, but y has {listing(classes)}.")
    return classes.index(positive)


def _before_recoding(classes: list[Any], positive: Any) -> list[Any]:
    """Return the classes as the user wrote them.

    `cross_val_predict` recodes them to 0 and 1 for scores, which would turn ``positive=1`` on the
    labels 1 and 2 into the other class. It tells the estimator nothing, so only the stack shows it.
    """
    callers = {
        frame.f_code.co_name: frame
        for frame, _ in traceback.walk_stack(sys._getframe())
        if frame.f_globals.get("__name__", "").startswith("sklearn.model_selection")
    }
    fold, outer = callers.get("_fit_and_predict"), callers.get("cross_val_predict")
    if classes != [0, 1] or fold is None or fold.f_locals.get("method") not in _RECODING_METHODS:
        return classes
    for value in outer.f_locals.values() if outer else ():
        if isinstance(value, LabelEncoder):
            # Of more classes, a wrapper such as one-vs-rest has made these two.
            return value.classes_.tolist() if len(value.classes_) == 2 else classes
    raise ValueError(
        f"cross_val_predict has recoded the labels, and its workers cannot tell which was "
        f"positive={positive!r}. Pass y == {positive!r} and leave positive out, or use n_jobs=1."
    )


def weighted_by_class(weights: Array, y: Array, codes: Array, class_weight: Any) -> Array:
    """Multiply the bags' weights by their classes'. "balanced" gives each class the same total."""
    if isinstance(class_weight, str) and class_weight == "balanced":
        totals = np.bincount(codes, weights)
        weights = weights / np.where(totals > 0, totals, 1)[codes]
    else:
        weights = weights * compute_sample_weight(class_weight, y)
    if not (np.isfinite(weights) & (weights >= 0)).all() or not np.bincount(codes, weights).all():
        raise ValueError("Weights must be finite and not negative, with some for each class.")
    return weights
