"""Plots of fits, with matplotlib (the ``plots`` extra).

Each function draws on ``ax``, or on a new figure, and returns the figure. The numbers come from
the results' own methods.
"""

from milr_stats.plots.bags import instance_map, instances
from milr_stats.plots.checks import calibration, influence, roc
from milr_stats.plots.clusters import random_effects
from milr_stats.plots.effects import effect
from milr_stats.plots.forest import coefficients
from milr_stats.plots.penalty import cv_curve, path, profile_p
from milr_stats.plots.screen import screen, volcano
from milr_stats.plots.surveillance import prevalence, vector_index

__all__ = [
    "calibration",
    "coefficients",
    "cv_curve",
    "effect",
    "influence",
    "instance_map",
    "instances",
    "path",
    "prevalence",
    "profile_p",
    "random_effects",
    "roc",
    "screen",
    "vector_index",
    "volcano",
]
