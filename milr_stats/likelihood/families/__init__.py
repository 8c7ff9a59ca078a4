"""From a bag's pooled predictor to the likelihood of its outcome, a file for each family."""

from milr_stats.likelihood.families.binomial import Binomial
from milr_stats.likelihood.families.cox import Cox
from milr_stats.likelihood.families.family import Family
from milr_stats.likelihood.families.glm import Exponential
from milr_stats.likelihood.families.multinomial import Multinomial
from milr_stats.likelihood.families.ordered import Ordered
from milr_stats.likelihood.families.outcome import Outcome
from milr_stats.likelihood.families.trials import Trials

__all__ = [
    "Binomial",
    "Cox",
    "Exponential",
    "Family",
    "Multinomial",
    "Ordered",
    "Outcome",
    "Trials",
]
