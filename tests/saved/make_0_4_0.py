"""What release 0.4.0 added to what users save. Run on that release, it wrote `0.4.0/`."""

import json
import pickle
import warnings
from pathlib import Path

import numpy as np
from saved import make_0_3_0
from saved.make_0_1_0 import listed
from saved.make_0_2_0 import flat, frame, numbers
from saved.make_0_3_0 import recorded, scores
from statsmodels.genmod import families

import milr_stats
from milr_stats import MIGLM, Geometric, MILogit, MIPHReg
from milr_stats.sklearn import MILSurvival


def by_size():
    data = frame(200)
    data = data[(data.index % 3 == 0) | (data.index // 3 % 2 == 0)]
    size = data.groupby("bag")["bag"].transform("size")
    return data.assign(y=1 * ((size == 3) ^ (data.index // 3 % 7 == 0)))


FITS = {
    "general": lambda: MILogit.from_formula("y ~ x1", by_size(), bags="bag").fit(),
    "overdispersed": lambda: recorded(MIGLM, "bursts ~ x1", family=families.Poisson()).fit(),
    "two-way": lambda: recorded(MILogit, "y ~ x1").fit(
        cov_type="cluster", cov_kwds={"groups": ["site", "w"]}
    ),
    "efron": lambda: recorded(MIPHReg, "time ~ x1", status="y").fit(),
    "crossed": lambda: recorded(MIGLM, "size ~ x1 + (1|site) + (1|w)", pooling=Geometric()).fit(),
} | {name: make_0_3_0.FITS[name] for name in ("widened", "attention", "attention-ridge")}
ESTIMATORS = {
    "survival": lambda: MILSurvival("linear").fit(
        listed(40)[0], np.rec.fromarrays([listed(40)[1] > 0, 1.0 + np.arange(40) * 7 % 11])
    )
}
OBJECTS = {name: make_0_3_0.OBJECTS[name] for name in ("prediction-widened", "effects-widened")}

if __name__ == "__main__":
    assert milr_stats.__version__ == "0.4.0"
    warnings.simplefilter("ignore")
    (folder := Path(__file__).parent / "0.4.0").mkdir()
    fits, expected = {name: make() for name, make in FITS.items()}, {}
    for name, fit in fits.items():
        fit.save(folder / f"{name}-whole.pkl")
        fit.save(folder / f"{name}-light.pkl", remove_data=True)
        expected[name] = numbers(fit)
    for name, make in ESTIMATORS.items():
        (folder / f"estimator-{name}.pkl").write_bytes(pickle.dumps(estimator := make(), 4))
        expected[f"estimator-{name}"] = scores(estimator)
    for name, (make, read) in OBJECTS.items():
        (folder / f"object-{name}.pkl").write_bytes(pickle.dumps(made := make(fits), 4))
        expected[f"object-{name}"] = flat(read(made))
    (folder / "expected.json").write_text(json.dumps(expected))
