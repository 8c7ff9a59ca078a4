"""A classifier's classes: which one is positive, and how much each weighs."""

from __future__ import annotations

import sys
import traceback
from typing import Any

import numpy as np
from joblib import effective_n_jobs
from sklearn.preprocessing import LabelEncoder
from sklearn.utils.class_weight import compute_sample_weight

from milr_stats._support import Array, listing
from milr_stats.frames.bags.labels import MOST_CLASSES

_RECODING_METHODS = ("predict_proba", "predict_log_proba", "decision_function")
# Labels that say by themselves which class is positive.
_SIGNED = ([0, 1], [-1, 1])


def positive_place(classes: list[Any], positive: Any) -> int | None:
    """Return the position of the class that instances cause, or None if all are alike."""
    if not 2 <= len(classes) <= MOST_CLASSES:
        raise ValueError(f"y needs from 2 to {MOST_CLASSES} classes, but has {listing(classes)}.")
    classes = _before_recoding(classes, positive)
    if positive is None:
        return 1 if classes in _SIGNED else None
    if len(classes) > 2 or positive not in classes:
        raise ValueError(f"positive must be one of two classes, but y has {listing(classes)}.")
    return classes.index(positive)


def _before_recoding(classes: list[Any], positive: Any) -> list[Any]:
    """Return the classes as the user wrote them.

    `cross_val_predict` recodes them to 0 and 1 for scores, which would make the second one
    positive. It tells the estimator nothing, so only the stack shows it. Without this it would
    silently score another model than `fit` gives: one in which the alphabet decides which class
    has key instances, or in which ``positive=1`` means the 2 of labels 1 and 2.
    """
    if classes != [0, 1] or _locals_of("_fit_and_predict").get("method") not in _RECODING_METHODS:
        return classes
    if outer := _locals_of("cross_val_predict"):
        return _two_recoded(outer) or classes
    if positive is None:
        return classes
    raise ValueError(
        f"cross_val_predict has recoded the labels, and its workers cannot tell which was "
        f"positive={positive!r}. Pass y == {positive!r} and leave positive out, or use n_jobs=1."
    )


def check_labels_reach_workers() -> None:
    """Refuse while `cross_val_predict` clones for its workers, which have no stack to read."""
    outer = _locals_of("cross_val_predict")
    classes = _two_recoded(outer)
    if classes and classes not in _SIGNED and effective_n_jobs(outer["n_jobs"]) > 1:
        raise ValueError(
            f"cross_val_predict has recoded the labels, so its workers would take {classes[1]!r} "
            "for the positive class, where fit treats both alike. Use n_jobs=1, or pass boolean "
            "labels, with True for the class that an instance causes."
        )


def _locals_of(function: str) -> dict[str, Any]:
    """Return the variables of the nearest caller of this name in `sklearn.model_selection`."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        ours = frame.f_globals.get("__name__", "").startswith("sklearn.model_selection")
        if ours and frame.f_code.co_name == function:
            return frame.f_locals
    return {}


def _two_recoded(variables: dict[str, Any]) -> list[Any] | None:
    """Of more than two classes, a wrapper such as one-vs-rest has made the 0 and 1."""
    found = (value.classes_ for value in variables.values() if isinstance(value, LabelEncoder))
    return next((classes.tolist() for classes in found if len(classes) == 2), None)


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
