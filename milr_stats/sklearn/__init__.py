"""scikit-learn estimators of bags (the ``sklearn`` extra)."""

from milr_stats.sklearn.classifier import MILClassifier

__all__ = ["MILClassifier"]
