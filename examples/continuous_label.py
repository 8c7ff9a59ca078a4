"""A continuous label: does a molecule's best conformer set its affinity, or do they all?"""

import numpy as np
import pandas as pd
from scipy.special import logsumexp

from milr_stats import MIGLM, Aggregate, Geometric, compare, cross_validate

# Simulated molecules of eight conformers each. The one that fits best sets most of the affinity.
rng = np.random.default_rng(0)
shape, strain = rng.standard_normal((2, 200, 8))
binding = 5 + 0.9 * shape - 0.5 * strain
affinity = logsumexp(4 * binding, axis=1, b=1 / 8) / 4 + rng.normal(0, 0.4, 200)
conformers = pd.DataFrame(
    {
        "molecule": np.arange(200).repeat(8),
        "pKi": affinity.repeat(8),
        "shape": shape.ravel(),
        "strain": strain.ravel(),
    }
)

options = {"formula": "pKi ~ shape + strain", "data": conformers, "bags": "molecule"}
model = MIGLM.from_formula(**options, pooling=Aggregate(p="estimate"))
res = model.fit()
print(res.summary())

print("\nAgainst a regression on each molecule's mean conformer:")
print(compare(res, model.fit_reference(), names=["estimated p", "GLM on means"]).round(1))
print("Estimated p:", cross_validate(model, n_folds=5, n_starts=1))
print("Means:      ", cross_validate(MIGLM.from_formula(**options, pooling=Geometric()), n_folds=5))

print("\nFitted affinities, with intervals for the mean and for a new measurement:")
print(res.get_prediction(conformers.head(24)).summary_frame().round(2))

found = res.instances()
hits = found.loc[found["key"]].index % 8 == binding.argmax(axis=1)
print(f"\nThe key conformer is the one that truly binds best in {hits.mean():.0%} of molecules.")
