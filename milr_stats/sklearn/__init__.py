"""scikit-learn estimators of bags (the ``sklearn`` extra)."""

from milr_stats._support import require

require("sklearn", "sklearn")

from milr_stats.sklearn.classifier import MILClassifier  # noqa: E402
from milr_stats.sklearn.regressor import MILRegressor  # noqa: E402
from milr_stats.sklearn.survival import MILSurvival  # noqa: E402

__all__ = ["MILClassifier", "MILRegressor", "MILSurvival"]
