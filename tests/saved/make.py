"""A fit of every kind that format 1 held, as in `v1/`."""

import numpy as np
import pandas as pd
from scipy import sparse

from milr_stats import Aggregate, Mean, MIGaussianProcess, MILogit, MIMNLogit, NoisyOr, Softmax

FORMULA = "y ~ bs(x1, df=3, degree=2) + center(x2) + C(g)"


def frame(n_bags):
    """Data from a formula rather than a generator, whose stream may change between releases."""
    row = np.arange(3 * n_bags)
    data = pd.DataFrame({"bag": [f"b{at}" for at in row // 3], "site": row // 12})
    data = data.assign(
        x1=np.sin(row**2 / 7), x2=np.cos(row * 1.7), g=np.where(row % 5 < 2, "u", "v")
    )
    drive = data.groupby("bag")["x1"].transform("max") + 2 * np.sin((row // 3) ** 2)
    kind = pd.cut(drive, [-9, 0.3, 1.1, 9], labels=["none", "dent", "crack"])
    return data.assign(y=1 * (drive > 0.7), kind=kind, w=1 + row // 3 % 2, shift=row % 3 / 10)


def design(data):
    return sparse.csr_array(np.column_stack([np.ones(len(data)), data[["x1", "x2"]]]))


def formula(kind, text, **keywords):
    return kind.from_formula(text, frame(100), bags="bag", **keywords)


KINDS = {
    "formula": lambda: formula(MILogit, FORMULA, pooling=Aggregate(2)).fit(),
    "assay": lambda: formula(
        MILogit,
        "y ~ np.exp(x1)",
        pooling=NoisyOr(),
        sensitivity=0.95,
        offset="shift",
        freq_weights="w",
    ).fit(firth=True, cov_type="cluster", cov_kwds={"groups": "site"}),
    "multinomial": lambda: formula(MIMNLogit, "kind ~ standardize(x1) * g", baseline="dent").fit(),
    "lasso": lambda: formula(MIMNLogit, "kind ~ x1 + x2", pooling=Mean()).fit_regularized(
        n_folds=2, n_alphas=4
    ),
    "sparse": lambda: MILogit(
        frame(100)["y"], design(frame(100)), frame(100)["bag"], pooling=Softmax(2)
    ).fit_regularized(0.01, L1_wt=0),
    "kernel": lambda: formula(MIGaussianProcess, "y ~ x1 + g").fit(n_inducing=8),
}


def behaviour(fit):
    """What a fit says of ten bags, as plain numbers and text."""
    data = frame(10)
    new = {"exog": data} if fit.model.formula else {"exog": design(data), "bags": data["bag"]}
    errors = [] if hasattr(fit, "L1_wt") else fit.get_prediction(**new).se
    return {
        "predictions": np.ravel(fit.predict(**new)).tolist(),
        "instances": np.ravel(fit.instances(**new).iloc[:, 1:].astype(float)).tolist(),
        "errors": list(errors),
        "llf": [fit.llf, fit.llnull],
        "summary": str(fit.summary()),
    }
