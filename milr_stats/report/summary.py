"""What a summary says."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from milr_stats._support import counted
from milr_stats.fitting.covariance import ENOUGH_CLUSTERS
from milr_stats.fitting.fit import Fit, fit_of
from milr_stats.frames.bags.columns import ASSAY
from milr_stats.inference.intervals.coefficients import profiled_marks
from milr_stats.likelihood.pooling import Aggregate
from milr_stats.likelihood.units.stages import assay_in_words, has_stages, stage_notes
from milr_stats.report import outcome_facts
from milr_stats.report.check_notes import check_notes
from milr_stats.report.cluster_notes import cluster_counts, cluster_notes
from milr_stats.report.inference_notes import attention_notes, inference_notes, profile_notes
from milr_stats.report.tables import Content

_MOST_SHOWN = 200
_CHOSEN_BY = {
    "min": "cross-validation",
    "1se": "cross-validation, 1 SE",
    "bic": "BIC",
    None: "given",
}


def _describe(results: Any, method: str) -> tuple[dict[str, str], dict[str, str], list[str]]:
    """Return the left and right columns and the notes that every summary has."""
    fit = fit_of(results)
    model, spec = results.model, fit.setup.spec
    data, classes = fit.setup.data_summary, spec.classes
    left = {"Dep. Variable": spec.response, "Model": type(model).__name__}
    if classes and classes.binary:
        left["Positive label"] = str(classes.others[0])
    elif classes and spec.multinomial:
        left["Baseline"] = str(classes.baseline)
    why = fit.setup.choice.in_words() if fit.setup.choice else ""
    left |= {"Pooling": repr(model.pooling)} | ({"Rule": "chosen from the data"} if why else {})
    left |= {"Method": method, "Converged": str(results.converged)}
    for name in ASSAY:
        if (given := spec.sources.get(name)) is not None:
            left[name.capitalize()] = assay_in_words(given, "by bag")
    right = {"No. Bags": f"{fit.setup.moments.n_bags}"}
    if has_stages(spec):
        right["No. Units"] = f"{model.nobs:.10g}"
    elif model.nobs != fit.setup.moments.n_bags:
        right["Sum of weights"] = f"{model.nobs:.10g}"
    right |= {
        "No. Instances": f"{fit.setup.moments.n_instances}",
        "Bag sizes": f"{data.smallest_bag} to {data.largest_bag}",
        "Log-Likelihood": f"{results.llf:.3f}",
        "LL-Null": f"{results.llnull:.3f}",
        "Pseudo R-squ.": f"{results.prsquared:.4f}",
    }
    own_left, own_right, own_notes = outcome_facts.of(results)
    left |= own_left | {"Rows dropped": f"{data.dropped_rows}"}
    right |= own_right
    notes = ([fit.ending.trouble] if fit.ending.trouble else []) + [why] * bool(why) + own_notes
    if (
        classes
        and spec.multinomial
        and isinstance(model.pooling, Aggregate)
        and data.largest_bag > 1
    ):
        notes.append(
            f"The baseline, {classes.baseline}, is the one class that needs no key instance. "
            "Another baseline= is a different model."
        )
    notes += stage_notes(spec)
    if data.dropped_rows:
        notes.append(
            f"Missing values: {counted(data.dropped_rows, 'row')} dropped, and with them "
            f"{counted(data.dropped_bags, 'whole bag')}."
        )
    return left, right, notes


def _by_class(results: Any, table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Split a table of flat parameters. Each part is indexed by the columns' positions."""
    fit = fit_of(results)
    spec, width = fit.setup.spec, len(fit.setup.spec.names)
    end, attention = fit.parameters.n_coefficients, fit.parameters.is_attention[table.index]
    # After the coefficients, rows are numbered as if there were one class.
    shown = table.set_axis(
        np.where(table.index < end, table.index % max(width, 1), table.index - end + width)
    )
    parts = {"": shown[~attention]}
    if spec.classes and spec.multinomial:
        classes = np.where(table.index < end, table.index // width, -1)
        labels = enumerate(spec.classes.others)
        parts = {f"{spec.response}={label}": shown[classes == at] for at, label in labels}
        parts |= {"": rest} if len(rest := shown[(classes < 0) & ~attention]) else {}
    return parts | ({"Attention": shown[attention]} if attention.any() else {})


def _row_names(fit: Fit) -> list[str]:
    return [*fit.setup.spec.names, *(extra.name for extra in fit.parameters.extras)]


def of_regression(results: Any, alpha: float, inference: str | None) -> Content:
    if (fit := fit_of(results)).is_mle:
        return _of_likelihood(results, alpha, inference)
    if inference is not None:
        fit.check("A choice of method")
    return _of_penalized(results)


def _of_likelihood(results: Any, alpha: float, inference: str | None) -> Content:
    # The table comes first, since its profiles may move the fit to a higher maximum.
    table, fit = results.tidy(alpha, inference), fit_of(results)
    details, method = fit.mle, fit.ending.method
    estimator = "Firth" if details.firth else "MLE"
    left, right, notes = _describe(
        results, estimator if method == "newton" else f"{estimator} ({method})"
    )
    marks, notes = profiled_marks(fit, inference), profile_notes(fit, inference) + notes
    inference = inference or fit.inference
    left |= {"Covariance Type": details.cov_type, "Information": details.information}
    if len(details.ways) > 1:
        left["Covariance Type"] += ", two-way"
    if details.n_clusters is not None and not details.ways:
        left["No. Units" if details.cov_type == "survey" else "No. Clusters"] = (
            f"{details.n_clusters}"
        )
    if details.n_strata > 1:
        left["No. Strata"] = f"{details.n_strata}"
    right |= {
        "LLR p-value": f"{results.llr_pvalue:.4g}",
        "AIC": f"{results.aic:.2f}",
    }
    if fit.setup.is_survey:
        right["Design df"] = f"{results.df_resid_inference:.10g}"
        notes.append("Bags are weighted by sampling_weights. AIC allows for the design.")
    else:
        right["BIC"] = f"{results.bic:.2f}"
    if details.cov_type in ("cluster", "survey") and (details.n_clusters or 0) < ENOUGH_CLUSTERS:
        units = "sampling units" if details.cov_type == "survey" else "clusters"
        notes.append(f"With {details.n_clusters} {units}, these errors tend to be too small.")
    if (at := fit.parameters.position("p")) is not None:
        notes += outcome_facts.notes_on_p(*table.iloc[at, -2:])
    notes += attention_notes(fit, table)
    right |= cluster_counts(fit)
    notes += cluster_notes(fit, inference)
    notes += inference_notes(fit, inference) + check_notes(results)
    right["Inference"] = "Wald" if inference == "wald" else inference
    letter = "t" if results.use_t else "z"
    columns = ["coef", "std err", letter, f"P>|{letter}|", f"[{alpha / 2:g}", f"{1 - alpha / 2:g}]"]
    tables = _by_class(results, table.iloc[:, -6:].set_axis(columns, axis=1))
    parts = _by_class(results, pd.DataFrame({"marked": marks})).items()
    marked = {heading: part["marked"].to_numpy() for heading, part in parts}
    return Content(outcome_facts.title(fit), left, right, notes, _row_names(fit), tables, marked)


def _of_penalized(results: Any) -> Content:
    fit = fit_of(results)
    details = fit.penalty
    left, right, notes = _describe(results, details.name)
    left |= {"alpha": f"{details.alpha:.4g}", "Choice of alpha": _CHOSEN_BY[details.chosen_by]}
    if results.attention_alpha is not None:
        left["Attention's alpha"] = f"{results.attention_alpha:.4g}"
    table = results.tidy()[["coef"]]
    shown = table[table["coef"] != 0]
    slopes = fit.theta[fit.parameters.is_slope]
    right |= {
        "Non-zero": f"{np.count_nonzero(slopes)} of {len(slopes)}",
        "Standardized": str(details.standardize),
    }
    notes.append(
        "No standard errors or p-values: the penalty biases the estimates towards zero, so the "
        "usual ones would be wrong."
    )
    if len(shown) > _MOST_SHOWN:
        sizes = np.abs(table["coef"] * fit.parameters.each(fit.setup.moments.sd, 1))
        shown = table.loc[np.sort(sizes.nlargest(_MOST_SHOWN).index)]
        notes.append(f"Shown are the {_MOST_SHOWN} largest standardised coefficients; see params.")
    elif len(shown) < len(table):
        notes.append("Coefficients that are zero are not shown.")
    if details.table is not None and details.alpha == details.table.index[-1]:
        notes.append(
            "The chosen alpha is the smallest that was tried; a smaller one may do better."
        )
    title = f"Penalised {outcome_facts.title(fit)}"
    return Content(title, left, right, notes, _row_names(fit), _by_class(results, shown))


def of_gaussian_process(results: Any) -> Content:
    fit = fit_of(results)
    left, right, notes = _describe(results, "Laplace")
    left |= {"Length scale": f"{results.length_scale:.4g}", "alpha": f"{results.alpha:.4g}"}
    kernel: Any = fit.predictor.kernel
    right |= {
        "Inducing points": f"{len(kernel.inducing.points)}",
        "Effective Df": f"{fit.smoothing.effective_df:.1f}",
    }
    if results.tuning is not None:
        right["CV log loss"] = f"{results.tuning['cv_loss'].min():.4f}"
    notes.append(
        "The kernel is a squared exponential on standardised columns. There are no coefficients "
        "to test; see get_prediction() and instances()."
    )
    return Content("Multiple-Instance Gaussian Process Results", left, right, notes, [], {})
