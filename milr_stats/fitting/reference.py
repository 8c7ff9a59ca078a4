"""statsmodels' own models on the bags' mean rows."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from statsmodels.discrete.discrete_model import Logit, MNLogit

from milr_stats._support import MOST_CELLS
from milr_stats.engine.blocks import Block
from milr_stats.engine.identification import check_identified
from milr_stats.engine.likelihood import Likelihood
from milr_stats.engine.products import dense
from milr_stats.fitting.setup import Setup
from milr_stats.pooling import Geometric
from milr_stats.units.stages import refuse_stages


def fit_reference(setup: Setup) -> Any:
    refuse_stages(setup.spec, "fit_reference()", "Call it on a model without stages.")
    spec, sample = setup.spec, setup.sample("fit_reference()")
    if spec.classes is None or not setup.family.has_logits:
        setup.family.refuse("fit_reference()", "pooling=Geometric() is its model of the mean rows")
    classes, means = spec.classes, Block.of(sample).mean_rows()
    if (sample.weights % 1).any() or sample.weights.sum() * len(spec.names) > MOST_CELLS / 10:
        raise ValueError(
            "statsmodels' models take no weights, so the reference repeats each bag. That needs "
            f"whole-number freq_weights and at most {MOST_CELLS // 10:,} cells; fit "
            "pooling=Geometric() instead, which is the same model."
        )
    if means.offset is not None and not classes.binary:
        raise ValueError(
            "MNLogit ignores offsets. Fit pooling=Geometric() instead, which is the same model."
        )
    check_identified(Likelihood.in_memory(means, Geometric(), setup.family), spec.names)
    copies = np.arange(len(sample.labels)).repeat(sample.weights.astype(np.intp))
    ids, labels = sample.grouping.ids[copies], sample.labels[copies]
    exog = pd.DataFrame(dense(means.rows)[copies], ids, spec.names)
    if classes.binary:
        offset = None if means.offset is None else means.offset[0, copies]
        model = Logit(pd.Series(labels, ids, name=spec.response), exog, offset=offset)
    else:
        named = pd.Categorical.from_codes(labels, classes.coded)
        model = MNLogit(pd.Series(named, ids, name=spec.response), exog)
    results = model.fit(disp=False, maxiter=100)
    # On the wrapped object, which is what statsmodels pickles.
    vars(results._results).update(
        classes=classes.others, baseline=classes.baseline, _fingerprint=setup.fingerprint
    )
    return results
