"""Simulated testing protocols, for the speed and coverage studies.

Each protocol takes the number of people, the true coefficients and a seed. It returns a frame with
``label`` and ``x1``, ``x2``, …, and the keywords of its model.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import expit

from milr_stats import MILogit, NoisyOr, Stage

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


@dataclass(frozen=True)
class Retested:
    """A cell of the coverage study. Slopes past those given are zero, and about 5% are positive."""

    protocol: Callable
    people: int
    slopes: tuple[float, ...] = ()
    k: int = 4
    estimate_assay: bool = False
    developed: bool = False

    def __str__(self) -> str:
        slopes = f"slopes {', '.join(f'{w:g}' for w in self.slopes)}" if self.slopes else "noise"
        assay = "; assay estimated" if self.estimate_assay else ""
        return (
            f"{self.people} people × {self.k}; {slopes}; retests, {self.protocol.__name__}{assay}"
        )

    @property
    def rows(self) -> float:
        """About as many plain rows as would cost the same."""
        return self.people * (50 if self.protocol is plates else 1)

    def fit(self, rng: np.random.Generator):
        truth = np.pad(self.slopes, (0, self.k - len(self.slopes)))
        data, options = self.protocol(self.people, [-2.9 - 0.4 * truth @ truth, *truth], rng)
        if self.estimate_assay:
            options |= {"sensitivity": "estimate", "specificity": "estimate"}
        formula = "label ~ " + " + ".join(f"x{at + 1}" for at in range(self.k))
        return MILogit.from_formula(formula, data, **options).fit(), truth
