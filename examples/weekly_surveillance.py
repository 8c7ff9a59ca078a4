"""From a row for each pool of mosquitoes to a weekly plot of the infection rate.

The season is simulated. The plot is written to weekly_prevalence.png when this runs as a script.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from milr_stats import MILogit, NoisyOr, plots, pooled_prevalence

rng, n_pools = np.random.default_rng(0), 2400
days, site = rng.integers(0, 140, n_pools), rng.choice(["marsh", "town"], n_pools)
risk = np.where(site == "marsh", 0.016, 0.005) * np.exp(-(((days - 80) / 30) ** 2))
size = rng.integers(5, 51, n_pools)
sheet = pd.DataFrame(
    {
        "collected": pd.Timestamp("2025-05-19") + pd.to_timedelta(days, "D"),
        "site": site,
        "mosquitoes": size,
        "pcr": np.where(rng.binomial(size, risk) > 0, "pos", "neg"),
    }
)

sheet["week"] = sheet["collected"].dt.to_period("W")
table = pooled_prevalence(sheet, "pcr", "mosquitoes", positive="pos", by=["site", "week"])
print(table.loc["marsh"].iloc[::4].round(4).to_string())
figure = plots.prevalence(table, per=1000)
if __name__ == "__main__":
    figure.savefig("weekly_prevalence.png", dpi=300)
plt.close(figure)

# A regression borrows strength across the weeks, and compares the sites.
sheet["day"] = sheet["collected"].dt.day_of_year
res = MILogit.from_formula(
    "pcr ~ site + bs(day, df=4)",
    sheet,
    bags=None,
    counts="mosquitoes",
    pooling=NoisyOr(),
    positive="pos",
).fit()
print(res.odds_ratios().iloc[:2].round(3))
print((1000 * res.prevalence(by="site")).round(2))
