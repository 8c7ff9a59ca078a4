"""Simulated testing protocols, for the speed and coverage studies.

Each function takes the number of people, the true coefficients and a seed. It returns a frame with
``label`` and ``x1``, ``x2``, …, and the keywords of its model.
"""

import numpy as np
import pandas as pd
from scipy.special import expit

from milr_stats import NoisyOr, Stage

SENSITIVITY, SPECIFICITY = 0.95, 0.98
MODEL = {
    "bags": "bag",
    "pooling": NoisyOr(),
    "sensitivity": SENSITIVITY,
    "specificity": SPECIFICITY,
}


def _people(n_people, truth, seed):
    """Return the covariates, and a function that tests pools given by each person's pool number."""
    rng = np.random.default_rng(seed)
    exog = rng.standard_normal((n_people, len(truth) - 1))
    cases = rng.random(n_people) < expit(truth[0] + exog @ np.asarray(truth[1:]))

    def test(pools):
        chances = np.where(np.bincount(pools, cases) > 0, SENSITIVITY, 1 - SPECIFICITY)
        return (rng.random(len(chances)) < chances)[pools].astype(float)

    return pd.DataFrame(exog).rename(columns=lambda at: f"x{at + 1}"), test


def dorfman(n_people, truth, seed=0):
    """Pools of five. The people of a positive pool are retested singly."""
    (data, test), person = _people(n_people, truth, seed), np.arange(n_people)
    data = data.assign(bag=person // 5, label=test(person // 5))
    data["retest"] = np.where(data["label"] == 1, test(person), np.nan)
    return data, MODEL | {"stages": [Stage("retest")]}


def plates(n_people, truth, seed=0):
    """Plates of 8 × 12. Where a positive row meets a positive column, the well is retested."""
    (data, test), well = _people(n_people, truth, seed), np.arange(n_people)
    column, row = well // 8, well // 96 * 8 + well % 8
    data = data.assign(bag=column, label=test(column), row=row, row_result=test(row))
    data["retest"] = np.where(data["label"] * data["row_result"] == 1, test(well), np.nan)
    return data, MODEL | {"stages": [Stage("row_result", bags="row"), Stage("retest")]}
