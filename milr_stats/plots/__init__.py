"""Plots of fits, with matplotlib (the ``plots`` extra).

Each function draws on ``ax``, or on a new figure, and returns the figure. The numbers come from
the results' own methods.
"""

from milr_stats.plots.checks import calibration, influence, roc
from milr_stats.plots.estimates import coefficients, instances, profile_p
from milr_stats.plots.penalty import cv_curve, path
from milr_stats.plots.surveillance import prevalence

__all__ = [
    "calibration",
    "coefficients",
    "cv_curve",
    "influence",
    "instances",
    "path",
    "prevalence",
    "profile_p",
    "roc",
]
