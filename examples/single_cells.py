"""Paired donors: from raw counts to a volcano plot, and to the cells that carry a finding."""

import anndata
import numpy as np
import pandas as pd
from scipy import sparse

from milr_stats import Aggregate, MILogit, plots, screen

# A stand-in for anndata.read_h5ad("cells.h5ad"): 30 donors, each with a control sample and a
# stimulated one that was sequenced less deeply.
rng = np.random.default_rng(0)
sample = np.arange(60).repeat(rng.integers(250, 350, 60))
donor, stim = sample // 2, sample % 2
rates = rng.lognormal(0, 0.3, (30, 200))[donor] * rng.lognormal(0, 0.3, (60, 200))[sample]
rates[:, :3] *= 2.0 ** np.outer(stim, [1, 1, -1])  # three genes change in all stimulated cells
responds = (stim == 1) & (donor >= 1) & (rng.random(len(sample)) < 0.012)
rates[responds, 3] += 16  # and one in about 1% of them, in all donors but one
depth = rng.lognormal(0, 0.3, 60)[sample] * rng.lognormal(-0.2 * stim, 0.3)
obs = pd.DataFrame({"sample": sample, "donor": donor, "stim": stim}).rename(index="cell{}".format)
adata = anndata.AnnData(sparse.csr_matrix(rng.poisson(rates * depth[:, None])), obs)
adata.var_names = [f"gene{number}" for number in range(200)]

# A sample is a bag, and C(donor) pairs the samples. The screen allows for depth.
model = MILogit.from_formula("stim ~ C(donor)", adata.obs, bags="sample")
found = screen(model, adata)
findings = found[found["qvalue"] < 0.05].sort_values("pvalue")
print(findings.to_string(float_format="{:.2g}".format))
plots.volcano(found).savefig("volcano.png")

# A finding in the upper tail calls for a rule under which the highest cells decide. Divide by
# each cell's total, or the highest would be merely the most deeply sequenced.
gene = findings.index[findings["best_p"] > 0][0]
counts, totals = adata[:, gene].X.toarray().ravel(), np.ravel(adata.X.sum(axis=1))
cells = adata.obs.assign(level=100 * counts / totals)
model = MILogit.from_formula("stim ~ level", cells, bags="sample", pooling=Aggregate(p=5))
res = model.fit(firth=True)  # a strong finding may separate the samples
print(res.summary())
plots.instances(res).savefig("key_cells.png")

keys = res.instances()["key"].to_numpy() & (stim == 1) & (counts > 0)
print(f"{gene} is high in rare cells. Of {keys.sum()} key cells, {responds[keys].sum()} respond.")
