"""What cross-validation predicts for held-out bags, and how that is scored, by kind of outcome."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from milr_stats._support import Array
from milr_stats.fitting.setup import Setup
from milr_stats.fitting.tuning.concordance import concordance
from milr_stats.fitting.tuning.scoring import numeric_scores, ordinal_scores, scores
from milr_stats.frames.bags.sample import Sample
from milr_stats.likelihood.families import Cox, Outcome
from milr_stats.likelihood.families.risk_sets import events
from milr_stats.prediction.predictor import Predictor

#: A repeat's scores, and the columns of its table of predictions.
Report = tuple[dict[str, float], dict[str, Any]]


@dataclass(frozen=True, eq=False)
class Scorer(ABC):
    """`outcome` is that of all the bags."""

    setup: Setup
    outcome: Outcome

    @abstractmethod
    def predict(self, predictor: Predictor, train: Sample, test: Sample, held_out: Array) -> Array:
        """Return values for the `test` bags, on the last axis."""

    @abstractmethod
    def report(self, values: Array, folds: Array) -> Report:
        """Score the values of all the bags."""


class ClassScorer(Scorer):
    """The log probability of each class."""

    def predict(self, predictor: Predictor, train: Sample, test: Sample, held_out: Array) -> Array:
        return predictor.log_probabilities(test)

    def report(self, values: Array, folds: Array) -> Report:
        classes: Any = self.setup.spec.classes
        labels, weights = self.outcome.labels, self.outcome.weights
        # With stages, a bag may have had no test of its own.
        known = labels >= 0
        found = scores(values[:, known], labels[known], weights[known])
        found |= ordinal_scores(values, labels, weights) if classes.ordered else {}
        columns = {
            "label": classes.coded[labels].where(known),
            "predicted": classes.coded[values.argmax(axis=0)],
        }
        if classes.binary:
            return found, columns | {"prob": np.exp(values[1])}
        shown = zip(classes.labels, classes.shown, strict=True)
        return found, columns | {f"prob[{label}]": np.exp(values[code]) for label, code in shown}


class Successes(ClassScorer):
    """The same for one trial. The scores are those of the single trials."""

    def report(self, values: Array, folds: Array) -> Report:
        outcome, chances = self.outcome, np.exp(values[1])
        bags, labels, weights = outcome.single_trials()
        live, trials = weights > 0, outcome.columns["trials"]
        columns = {"label": outcome.labels, "predicted": trials * chances, "prob": chances}
        found = scores(values[:, bags[live]], labels[live], weights[live])
        return found, columns | {"trials": trials}


class Numbers(Scorer):
    """The mean, and its deviance."""

    def predict(self, predictor: Predictor, train: Sample, test: Sample, held_out: Array) -> Array:
        family: Any = predictor.family
        family = family.at(predictor.values.family)
        means, logits = predictor.predict(test, "mean").to_numpy(), predictor.logits(test)
        if predictor.parameters.of_unit:
            # A new cluster's mean is not that at an effect of zero.
            logits = family.glm.link(means)[None] / family.size_of_logit
        return np.array([means, family.deviances(logits, self.outcome.take(held_out))])

    def report(self, values: Array, folds: Array) -> Report:
        (means, deviances), outcome = values, self.outcome
        found = numeric_scores(means, outcome.labels, outcome.weights)
        found["deviance"] = float(outcome.total(deviances) / outcome.weights.sum())
        return found, {"label": outcome.labels, "predicted": means}


class Times(Scorer):
    """The log hazard ratio, and the fold's loss for each of its bags.

    That loss is what they take from the others' partial likelihood (Verweij and van Houwelingen
    1993), since a small fold has too few risk sets of its own.
    """

    def predict(self, predictor: Predictor, train: Sample, test: Sample, held_out: Array) -> Array:
        logits, whole = np.empty((1, len(held_out))), self.outcome
        for sample, bags in ((train, ~held_out), (test, held_out)):
            logits[:, bags] = predictor.logits(sample, centred=False)
        without, with_them = (
            outcome.total(predictor.family.loglike(logits, outcome, np.empty(0)))
            for outcome in (whole.changed(weights=whole.weights * ~held_out), whole)
        )
        loss = (without - with_them) / (test.weights.sum() or 1)
        return np.array([logits[0, held_out], np.full(held_out.sum(), loss)])

    def report(self, values: Array, folds: Array) -> Report:
        (risks, losses), outcome = values, self.outcome
        # Each fold's risks have an origin of their own, so pairs are formed within folds.
        strata = outcome.columns.get("strata", np.zeros(len(folds))).astype(np.int64)
        cells = strata * len(folds) + np.unique(folds, return_inverse=True)[1]
        found = {
            "concordance": concordance(risks, outcome.changed(strata=cells)),
            "log_loss": float(np.average(losses, weights=outcome.weights)),
        }
        return found, {"label": outcome.labels, "status": events(outcome), "predicted": risks}


def scorer_of(setup: Setup) -> Scorer:
    of_classes = ClassScorer if setup.spec.has_codes else Successes
    kind = of_classes if setup.spec.classes else Times if isinstance(setup.family, Cox) else Numbers
    return kind(setup, setup.outcome("cross_validate()"))
