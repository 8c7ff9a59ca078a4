"""Pool a real survey at random, and recover the individuals' coefficients from the pools.

The RAND Health Insurance Experiment records whether each person rates their health as poor.
"""

import numpy as np
import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf

from milr_stats import MILogit, NoisyOr, plots

people = sm.datasets.randhie.load_pandas().data
people["pool"] = np.random.default_rng(0).permutation(len(people)) // 8
people["any_poor"] = people.groupby("pool")["hlthp"].transform("max")

terms = "physlm + disea + np.log1p(mdvis)"
single = smf.logit(f"hlthp ~ {terms}", people).fit(disp=False)
res = MILogit.from_formula(f"any_poor ~ {terms}", people, bags="pool", pooling=NoisyOr()).fit()

fits = {f"Logit, {len(people)} people": single, f"NoisyOr, {res.nobs} pools": res}
tables = {name: pd.DataFrame({"coef": fit.params, "se": fit.bse}) for name, fit in fits.items()}
print(pd.concat(tables, axis=1).round(3))

print(f"\nPrevalence from the pools (among the people it is {people['hlthp'].mean():.4f}):")
print(res.prevalence().round(4).to_string())

people["posterior"] = res.instances()["posterior"]
first = people[people["any_poor"] == 1].groupby("pool")["posterior"].idxmax()
found = people.loc[first, "hlthp"].mean()
print(f"\nThe likeliest of a positive pool's 8 people is a case in {found:.0%} of those pools.")

plots.coefficients(res).savefig("pooled_survey.png")
