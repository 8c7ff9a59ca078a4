"""A scikit-learn classifier of bags."""

from __future__ import annotations

from typing import Any, ClassVar, Self

import numpy as np
from scipy.special import expit, softmax
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils.multiclass import check_classification_targets

from milr_stats._support import Array
from milr_stats.likelihood.families import Binomial, Multinomial, Outcome
from milr_stats.likelihood.pooling import Rule
from milr_stats.sklearn.base import BagEstimator
from milr_stats.sklearn.classes import check_labels_reach_workers, positive_place, weighted_by_class
from milr_stats.sklearn.per_bag import check_same_order
from milr_stats.sklearn.search import Candidates


class MILClassifier(ClassifierMixin, BagEstimator, stored_as="MILClassifier"):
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
        features that are not sparse `Geometric` and `Attention`.
    positive : optional
        Of two classes, the one that an instance causes; 1 if the labels are 0/1, ±1 or bool.
        Otherwise the classes are treated alike, each with key instances of its own.
    class_weight : dict or "balanced", optional
        "balanced" gives each class the same total weight, `sample_weight` included.
    n_inducing : int, default 400
        Instances that the RBF kernel is built on; at most 5,000.
    random_state : int, optional
        Seeds the inner folds, the inducing points and the samples of large bags. None is a fixed
        seed.
    progress : bool, optional
        Show a bar; by default only when the bags are large.

    Attributes
    ----------
    classes_ : ndarray, shape (n_classes,)
    n_features_in_ : int
    members_ : DataFrame
        The blended fits: ``kernel``, ``pooling``, ``alpha``, ``cv_loss`` and ``weight``.
    """

    __metadata_request__predict_proba: ClassVar = {"covariates": True}
    __metadata_request__decision_function: ClassVar = {"covariates": True}

    def __init__(
        self,
        kernel: str = "auto",
        *,
        pooling: Rule | None = None,
        positive: Any = None,
        class_weight: Any = None,
        n_inducing: int = 400,
        random_state: Any = None,
        progress: bool | None = None,
    ) -> None:
        self.kernel = kernel
        self.pooling = pooling
        self.positive = positive
        self.class_weight = class_weight
        self.n_inducing = n_inducing
        self.random_state = random_state
        self.progress = progress

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        covariates: Any = None,
        groups: Any = None,
    ) -> Self:
        """Learn from labelled bags.

        Parameters
        ----------
        X : list of n_bags arrays, each of shape (n_instances, n_features)
            Dense or sparse; or pairs of such an array and the bag's covariates.
        y : array_like, shape (n_bags,)
        sample_weight : array_like, shape (n_bags,), optional
        covariates : array_like or DataFrame, shape (n_bags, n_covariates), optional
            Numbers that describe the whole bag, such as age. They enter linearly, and prediction
            then needs them too.
        groups : array_like, shape (n_bags,), optional
            Bags with the same id, such as a patient's, stay together in the inner folds.
        """
        check_same_order(
            X=X, y=y, sample_weight=sample_weight, covariates=covariates, groups=groups
        )
        bags, covariates, y, weights = self._read(X, covariates, y, sample_weight)
        check_classification_targets(y)
        classes, codes = np.unique(y, return_inverse=True)
        positive_at = positive_place(classes.tolist(), self.positive)
        weights = weighted_by_class(weights, y, codes, self.class_weight)
        # Without a positive class, the baseline is a class that no bag has.
        labels = codes + 1 if positive_at is None else 1 * (codes == positive_at)
        outcome = Outcome(labels, weights / weights.mean())
        family = Multinomial(len(classes) + 1) if positive_at is None else Binomial()
        self._learn(bags, outcome, Candidates(family), positive_at, covariates, groups)
        self.classes_ = classes
        return self

    def _scores(self, logits: Array) -> Array:
        if (positive_at := self._learnt.link) is not None:
            return logits[0] if positive_at else -logits[0]
        return logits[1] - logits[0] if len(logits) == 2 else (logits - logits.mean(axis=0)).T

    def decision_function(self, X: Any, covariates: Any = None) -> Array:
        """Return the logit of ``classes_[1]``, shape (n_bags,), or (n_bags, n_classes) logits."""
        return self._scores(self._predictors(X, covariates, pooled=True)[0])

    def predict_proba(self, X: Any, covariates: Any = None) -> Array:
        """Return the class probabilities, shape (n_bags, n_classes)."""
        scores = self.decision_function(X, covariates)
        return softmax(scores, axis=1) if scores.ndim == 2 else expit(np.outer(scores, [-1, 1]))

    def predict(self, X: Any, covariates: Any = None) -> Array:
        """Return the likeliest class of each bag, shape (n_bags,)."""
        places = self.predict_proba(X, covariates).argmax(axis=1)
        return self.classes_[places]

    def score(self, X: Any, y: Any, sample_weight: Any = None, covariates: Any = None) -> float:
        """Return the accuracy of `predict`."""
        check_same_order(X=X, y=y, sample_weight=sample_weight, covariates=covariates)
        return float(accuracy_score(y, self.predict(X, covariates), sample_weight=sample_weight))

    def instance_scores(self, X: Any, covariates: Any = None) -> list[Array]:
        """Return, for each bag, `decision_function` of each of its instances on its own."""
        logits, ends = self._predictors(X, covariates, pooled=False)
        return np.split(self._scores(logits), ends)

    def __sklearn_clone__(self) -> Self:
        if self.positive is None:
            check_labels_reach_workers()
        return super().__sklearn_clone__()
