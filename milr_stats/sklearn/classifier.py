"""A scikit-learn classifier of bags (the ``sklearn`` extra)."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import expit, softmax

from milr_stats._support import Array, check_choice, generator, listing, require
from milr_stats.bags.arrays import as_matrix
from milr_stats.bags.labels import MOST_CLASSES
from milr_stats.bags.layout import Layout
from milr_stats.engine.blocks import Block
from milr_stats.engine.kernel import check_inducing
from milr_stats.engine.products import Matrix, dense
from milr_stats.families.outcome import Outcome
from milr_stats.models.base import check_rule
from milr_stats.pooling import Rule
from milr_stats.sklearn.blend import RULES, SPARSE_RULES, fit_blend
from milr_stats.sklearn.views import learn_views

require("sklearn", "sklearn")

from sklearn.base import BaseEstimator, ClassifierMixin  # noqa: E402
from sklearn.utils.class_weight import compute_sample_weight  # noqa: E402
from sklearn.utils.multiclass import check_classification_targets  # noqa: E402
from sklearn.utils.validation import check_is_fitted, column_or_1d  # noqa: E402

# Features with a smaller share of non-zeros are treated as text is.
_SPARSE = 0.1


class MILClassifier(ClassifierMixin, BaseEstimator):
    """A multiple-instance classifier that tunes itself by inner cross-validation.

    It fits ridge-penalised models over kernels, pooling rules and penalties, and averages their
    logits with weights from the held-out likelihood. Features need no scaling.

    Parameters
    ----------
    kernel : {"auto", "linear", "rbf"}
        "auto" tries both, and a linear model on features with compressed tails. When nine in ten
        values are zero, as in text, it uses the last alone.
    pooling : rule, optional
        Use this rule alone. By default a normalised `Aggregate` at p = 1 and 5, and for
        features that are not sparse `Geometric`.
    positive : optional
        Of two classes, the one that an instance causes; 1 if the labels are 0/1, ±1 or bool.
        Otherwise the classes are treated alike, each with key instances of its own.
    class_weight : dict or "balanced", optional
    n_inducing : int, default 400
        Instances that the RBF kernel is built on; at most 5,000.
    random_state : int, optional
        Seeds the inner folds and the inducing points. None is a fixed seed.

    Attributes
    ----------
    classes_ : ndarray, shape (n_classes,)
    n_features_in_ : int
    members_ : DataFrame
        The blended fits: ``kernel``, ``pooling``, ``alpha``, ``cv_loss`` and ``weight``.
    """

    def __init__(
        self,
        kernel: str = "auto",
        *,
        pooling: Rule | None = None,
        positive: Any = None,
        class_weight: Any = None,
        n_inducing: int = 400,
        random_state: Any = None,
    ) -> None:
        self.kernel = kernel
        self.pooling = pooling
        self.positive = positive
        self.class_weight = class_weight
        self.n_inducing = n_inducing
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn from labelled bags.

        Parameters
        ----------
        X : list of n_bags arrays, each of shape (n_instances, n_features)
            Dense or sparse.
        y : array_like, shape (n_bags,)
        sample_weight : array_like, shape (n_bags,), optional
        """
        check_choice("kernel", self.kernel, ("auto", "linear", "rbf"))
        rows, layout = _stack(X)
        check_inducing(self.n_inducing, 0 if self.kernel == "linear" else layout.n_rows)
        y = column_or_1d(y)
        if len(y) != layout.n_bags:
            raise ValueError(f"y has {len(y)} labels for {layout.n_bags} bags; give one a bag.")
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        self._positive_at = self._find_positive()
        if self.pooling is not None:
            check_rule(self.pooling, binary=self._positive_at is not None)
        weights = compute_sample_weight(self.class_weight, y)
        weights = weights * (1 if sample_weight is None else column_or_1d(sample_weight))
        if (
            not (np.isfinite(weights) & (weights >= 0)).all()
            or not np.bincount(codes, weights).all()
        ):
            raise ValueError("Weights must be finite and not negative, with some for each class.")

        # Without a positive class, the baseline is a class that no bag has.
        labels = codes + 1 if self._positive_at is None else 1 * (codes == self._positive_at)
        self.n_features_in_ = rows.shape[1]
        self._columns = getattr(next(iter(X)), "columns", None)
        self._sparse = (rows != 0).sum() < _SPARSE * rows.shape[0] * rows.shape[1]
        rows, rng = self._stored(rows), generator(self.random_state)
        whole = Block(rows, layout, Outcome(labels, weights / weights.mean()))
        views = learn_views(rows, layout, self.kernel, self.n_inducing, rng)
        rules = [self.pooling] if self.pooling else SPARSE_RULES if self._sparse else RULES
        self._blend = fit_blend(whole, int(labels.max()), views, rules, rng)
        table = [(m.view.name, m.rule, m.alpha, m.loss, m.weight) for m in self._blend.members]
        names = ["kernel", "pooling", "alpha", "cv_loss", "weight"]
        self.members_ = pd.DataFrame(table, columns=names).sort_values("cv_loss", ignore_index=True)
        return self

    def _find_positive(self) -> int | None:
        classes = self.classes_.tolist()
        if not 2 <= len(classes) <= MOST_CLASSES:
            raise ValueError(
                f"y needs from 2 to {MOST_CLASSES} classes, but has {listing(classes)}."
            )
        if self.positive is None:
            return 1 if classes in ([0, 1], [-1, 1]) else None
        if len(classes) > 2 or self.positive not in classes:
            raise ValueError(f"positive must be one of two classes, but y has {listing(classes)}.")
        return classes.index(self.positive)

    def _stored(self, rows: Matrix) -> Matrix:
        return sparse.csr_array(rows) if self._sparse else dense(rows)

    def _scores(self, X: Any, pooled: bool) -> tuple[Array, Layout]:
        check_is_fitted(self, "members_")
        rows, layout = _stack(X, self._columns)
        if rows.shape[1] != self.n_features_in_:
            raise ValueError(
                f"X has {rows.shape[1]} features, but the fit had {self.n_features_in_}."
            )
        logits = self._blend.logits(self._stored(rows), layout if pooled else None)
        if self._positive_at is not None:
            return logits[0] if self._positive_at else -logits[0], layout
        if len(logits) == 2:
            return logits[1] - logits[0], layout
        return (logits - logits.mean(axis=0)).T, layout

    def decision_function(self, X: Any) -> Array:
        """Return the logit of ``classes_[1]``, shape (n_bags,), or (n_bags, n_classes) logits."""
        return self._scores(X, pooled=True)[0]

    def predict_proba(self, X: Any) -> Array:
        """Return the class probabilities, shape (n_bags, n_classes)."""
        scores = self.decision_function(X)
        return softmax(scores, axis=1) if scores.ndim == 2 else expit(np.outer(scores, [-1, 1]))

    def predict(self, X: Any) -> Array:
        """Return the likeliest class of each bag, shape (n_bags,)."""
        places = self.predict_proba(X).argmax(axis=1)
        return self.classes_[places]

    def instance_scores(self, X: Any) -> list[Array]:
        """Return, for each bag, `decision_function` of each of its instances on its own."""
        scores, layout = self._scores(X, pooled=False)
        return np.split(scores, layout.bounds[1:-1])


def _stack(bags: Any, columns: Any = None) -> tuple[Matrix, Layout]:
    """Join the bags' rows. Frames are matched by their column names."""
    if isinstance(bags, pd.DataFrame) or sparse.issparse(bags) or not len(bags):
        raise ValueError("X must be a list of 2-D arrays, one a bag; see milr_stats.io.to_bags.")
    parts: list[Matrix] = []
    for at, bag in enumerate(bags):
        if isinstance(bag, pd.DataFrame):
            columns = bag.columns if columns is None else columns
            if set(bag.columns) != set(columns):
                raise ValueError(
                    f"Bag {at} has the columns {listing(bag)}, not {listing(columns)}."
                )
            bag = bag[columns]
        shape = np.shape(bag)
        if len(shape) != 2 or 0 in shape or (parts and shape[1] != parts[0].shape[1]):
            raise ValueError(
                f"Bag {at} has the shape {shape}. Each bag must be a 2-D array with at least one "
                "row, and the same columns as the others."
            )
        parts.append(as_matrix(bag)[0])
        if not np.isfinite(parts[-1].sum()):
            raise ValueError(
                f"Bag {at} has a missing or infinite value; fill it in or drop its row."
            )
    layout = Layout(np.array([part.shape[0] for part in parts]))
    if any(map(sparse.issparse, parts)):
        return sparse.vstack([sparse.csr_array(part) for part in parts], format="csr"), layout
    return np.vstack(parts), layout
