"""From a row for each pool of mosquitoes to the weekly report, its figures and a seasonal model.

The two seasons are simulated. Run as a script, this writes the table and the figures to files.
"""

import numpy as np
import pandas as pd

from milr_stats import (
    MILogit,
    NoisyOr,
    plots,
    pooled_prevalence,
    prevalence_contrast,
    prevalence_report,
    vector_index,
)

# Thirty traps are set one night a week. They differ in risk, and the second season is worse.
rng = np.random.default_rng(0)
catches = pd.MultiIndex.from_product(
    [[2024, 2025], range(28, 40), ["pipiens", "tarsalis"], [f"T{n:02}" for n in range(30)]],
    names=["year", "week", "species", "trap"],
).to_frame(index=False)
is_pipiens = catches["species"] == "pipiens"
catches["caught"] = rng.negative_binomial(2, 2 / (2 + np.where(is_pipiens, 45, 20)))
catches["risk"] = (
    np.where(catches["year"] == 2025, 0.01, 0.003)
    * np.where(is_pipiens, 1, 0.5)
    * np.exp(-(((catches["week"] - 34) / 4) ** 2))
    * rng.lognormal(-0.32, 0.8, 30)[catches["trap"].factorize()[0]]
)

# The laboratory's sheet has a row for each pool of up to 50.
sheet = catches.loc[catches.index.repeat(-(-catches["caught"] // 50))]
sheet = sheet.assign(size=(sheet["caught"] - 50 * sheet.groupby(level=0).cumcount()).clip(upper=50))
sheet["result"] = np.where(rng.binomial(sheet["size"], sheet["risk"]) > 0, "pos", "neg")
sheet = sheet.drop(columns=["caught", "risk"]).reset_index(drop=True)

pools = {"result": "result", "size": "size", "positive": "pos", "cluster": "trap"}
rates = pooled_prevalence(sheet, by=["year", "week", "species"], **pools)
report = prevalence_report(rates.loc[2025], per=1000)
print(report.to_string())

# The mean catch counts the empty nets too, so it comes from the field log, not from the sheet.
abundance = catches.groupby(["year", "week", "species"])["caught"].mean()
index = vector_index(rates, abundance, over="species")
change = prevalence_contrast(index, "year", reference=2024)
print("\nThe vector index, and its change since last year:")
print(pd.concat([index.loc[2025], change.loc[2025].iloc[:, :3]], axis=1).round(2).to_string())

figures = {
    "prevalence.png": plots.prevalence(rates, x="week", panels="species", per=1000),
    "vector_index.png": plots.vector_index(index, x="week"),
}

# Every trap is set in every week, so their random intercepts are crossed.
res = MILogit.from_formula(
    "result ~ species + (1 | trap) + (1 | week)",
    sheet[sheet["year"] == 2025],
    bags=None,
    counts="size",
    pooling=NoisyOr(),
    positive="pos",
).fit()
print("\nThe season of 2025:")
print(res.tidy().set_index("term")[["coef", "ci_lower", "ci_upper"]].round(2))
between_traps, between_weeks = res.params["sd(trap)"], res.params["sd(week)"]
print(f"The log odds vary by {between_traps:.2f} between traps, {between_weeks:.2f} between weeks.")
figures["traps.png"] = plots.random_effects(res, "trap")

if __name__ == "__main__":
    report.to_csv("report.csv")
    for name, figure in figures.items():
        figure.savefig(name, dpi=300)
