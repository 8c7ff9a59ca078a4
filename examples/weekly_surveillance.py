"""From a row for each pool of mosquitoes to the weekly report, its figures and next year's plan.

The two seasons are simulated. The figures are written to files when this runs as a script.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from milr_stats import (
    MILogit,
    NoisyOr,
    plan_pools,
    plots,
    pooled_prevalence,
    prevalence_contrast,
    vector_index,
)

# Thirty traps are set one night a week, and each catch is tested in two pools. Traps differ.
rng = np.random.default_rng(0)
sheet = pd.MultiIndex.from_product(
    [[2024, 2025], range(26, 40), ["pipiens", "tarsalis"], range(30), range(2)],
    names=["year", "week", "species", "trap", "pool"],
).to_frame(index=False)
peak = np.where(sheet["year"] == 2025, 0.012, 0.004) * rng.lognormal(-0.32, 0.8, 30)[sheet["trap"]]
risk = peak * np.exp(-(((sheet["week"] - 34) / 4) ** 2))
sheet["mosquitoes"] = rng.integers(5, np.where(sheet["species"] == "pipiens", 51, 26))
sheet["pcr"] = np.where(rng.binomial(sheet["mosquitoes"], risk) > 0, "pos", "neg")

pools = {"result": "pcr", "size": "mosquitoes", "positive": "pos", "cluster": "trap"}
weekly = pooled_prevalence(sheet, by=["year", "week"], **pools)
by_species = pooled_prevalence(sheet, by=["year", "week", "species"], **pools)
# Trap-nights with an empty net count too, so in real data take their number from the field log.
abundance = sheet.groupby(["year", "week", "species"])["mosquitoes"].sum() / 30

report = {
    "tested": weekly[["pools", "positives"]],
    "per 1,000": 1000 * weekly[["prevalence", "ci_lower", "ci_upper"]],
    "against 2024": prevalence_contrast(weekly, "year", reference=2024, kind="ratio"),
    "per trap-night": vector_index(by_species, abundance, over="species"),
}
print(pd.concat(report, axis=1).loc[2025].round(2).to_string())

# A regression borrows strength across the weeks.
res = MILogit.from_formula(
    "pcr ~ C(year) + I(week - 34) + I((week - 34) ** 2) + (1 | trap)",
    sheet,
    bags=None,
    counts="mosquitoes",
    pooling=NoisyOr(),
    positive="pos",
).fit()
print("\nThe regression:")
print(res.tidy().set_index("term")[["coef", "ci_lower", "ci_upper"]].round(2))

figures = {
    "weekly_prevalence.png": plots.prevalence(weekly, per=1000),
    "seasonal_curve.png": plots.effect(res, "week", "year", which="instance", per=1000),
}
for name, figure in figures.items():
    if __name__ == "__main__":
        figure.savefig(name, dpi=300)
    plt.close(figure)

print("\nPools a week to show, 4 times in 5, that a rate of 12 per 1,000 is above 5:")
plan = plan_pools(0.012, 25, power=0.8, null=0.005, clusters=30, sd=res.params["sd(trap)"])
print(plan.round(3).to_string())
