"""Musk1: a molecule smells of musk if one of its conformations has the right shape."""

from statsmodels.multivariate.pca import PCA

from milr_stats import MILogit, cross_validate, datasets

musk = datasets.load_musk1()

# 166 features are too many to test on 92 molecules. The components never see the labels.
components = PCA(musk.filter(like="x"), ncomp=4, normalize=False).factors
data = musk[["bag", "label"]].join(components.set_axis(["pc1", "pc2", "pc3", "pc4"], axis=1))

# Molecules have from 2 to 40 conformations. Without a term for that, the slopes would imitate it.
formula = "label ~ pc1 + pc2 + pc3 + pc4 + np.log(bag_size())"
res = MILogit.from_formula(formula, data, bags="bag").fit()
print(res.summary())

print("\nDoes shape tell anything beyond the number of conformations?")
print(res.lr_test("pc1 = 0, pc2 = 0, pc3 = 0, pc4 = 0"))

print("\nThe key conformation (a row of the data) of the five likeliest musks:")
instances = res.instances().join(res.predict().rename("p_musk"), on="bag")
print(instances[instances["key"]].nlargest(5, "p_musk")[["bag", "p_musk", "weight"]].round(3))

# The penalty is chosen inside each training fold.
wide = MILogit.from_formula("label ~ .", musk, bags="bag")
held_out = cross_validate(wide, alpha="cv", L1_wt=0, n_alphas=10, n_folds=10)
print("\nRidge on all 166 features, 10-fold cross-validation:")
print(held_out.scores.round(3).to_string(index=False))
