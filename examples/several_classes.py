"""More than two classes: an ordinary multinomial logit, then bags with a background class."""

import statsmodels.api as sm
import statsmodels.formula.api as smf

from milr_stats import MIMNLogit, compare, datasets, plots

# Without bags, each row is a bag, and the model is MNLogit's.
anes = sm.datasets.anes96.load_pandas().data
formula = "PID ~ logpopul + selfLR + age + educ + income"
ours, theirs = MIMNLogit.from_formula(formula, anes).fit(), smf.mnlogit(formula, anes).fit(disp=0)
print("Party identification in 1996, against strong Democrats (0):")
print(ours.params.round(3))
print(f"Log-likelihood: {ours.llf:.6f} here, {theirs.llf:.6f} from MNLogit")
print(f"Largest gap in a coefficient: {abs(ours.params.values - theirs.params.values).max():.1e}")
print("\nStrong Republicans (6) against independents (3):")
print(ours.contrast(6, 3).round(3))

# Simulated wafers. One site is enough for a crack or a dent; "none" needs no such site.
truth = [[-2.5, -2.5], [1.5, -0.5], [0.0, 1.5]]
wafers = datasets.make_bags(600, truth).set_axis(["wafer", "defect", "stress", "dust"], axis=1)
wafers["defect"] = wafers["defect"].map({0: "none", 1: "crack", 2: "dent"})
options = {"formula": "defect ~ stress + dust", "data": wafers, "bags": "wafer", "baseline": "none"}
model = MIMNLogit.from_formula(**options)
res = model.fit()
print(f"\n{res.summary()}")
print("\nDoes stress act alike on both defects?")
print(res.wald_test("stress[crack] = stress[dent]"))

print("\nA key site explains the labels better than a wafer's average does:")
print(compare(res, model.fit_reference(), names=["key site", "MNLogit on means"]).round(1))

print("\nThe site to inspect on the first cracked wafers:")
sites = res.instances()
cracked = sites[sites["key[crack]"] & (wafers["defect"] == "crack")]
print(cracked[["bag", "prob[crack]", "weight[crack]"]].head().round(3))

plots.roc(res).savefig("several_classes.png")
