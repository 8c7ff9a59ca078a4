"""Multiple-instance regression on statsmodels: only bags of instances have labels."""

from milr_stats import _support, datasets, io, plots
from milr_stats.inference.checks.cross_validation import cross_validate
from milr_stats.inference.screening.screen import screen
from milr_stats.likelihood.pooling import Aggregate, Attention, Geometric, Mean, NoisyOr, Softmax
from milr_stats.likelihood.units.stages import Stage
from milr_stats.models.gaussian_process import MIGaussianProcess
from milr_stats.models.glm import MIGLM
from milr_stats.models.logit import MILogit, MIMNLogit
from milr_stats.models.ordered import MIOrderedModel
from milr_stats.models.survival import MIPHReg
from milr_stats.report.comparison import compare
from milr_stats.report.paper import table
from milr_stats.report.prevalence import prevalence_report
from milr_stats.saving import objects as _objects
from milr_stats.saving import plain_data as _plain_data
from milr_stats.saving.files import _rebuild as _rebuild
from milr_stats.saving.loading import load
from milr_stats.saving.upgrades import old_names as _old_names
from milr_stats.surveillance.contrasts import prevalence_contrast, vector_index
from milr_stats.surveillance.planning import plan_pools
from milr_stats.surveillance.table import pooled_prevalence

_plain_data.OPTIONAL["sklearn"] = "milr_stats.sklearn"
_objects.install()
_old_names.install()

__version__ = _support.VERSION

__all__ = [
    "MIGLM",
    "Aggregate",
    "Attention",
    "Geometric",
    "MIGaussianProcess",
    "MILogit",
    "MIMNLogit",
    "MIOrderedModel",
    "MIPHReg",
    "Mean",
    "NoisyOr",
    "Softmax",
    "Stage",
    "compare",
    "cross_validate",
    "datasets",
    "io",
    "load",
    "plan_pools",
    "plots",
    "pooled_prevalence",
    "prevalence_contrast",
    "prevalence_report",
    "screen",
    "table",
    "vector_index",
]
