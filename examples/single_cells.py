"""Cells of patients: from an AnnData to the genes that matter, and to the cells that carry them."""

import anndata
import numpy as np
import pandas as pd
from scipy import sparse

from milr_stats import MILogit, plots, screen

# A stand-in for anndata.read_h5ad("cells.h5ad", backed="r"): 80 patients, 300 cells each.
rng = np.random.default_rng(0)
patients = pd.DataFrame({"ill": np.arange(80) % 2, "age": rng.normal(60, 10, 80)})
obs = patients.rename_axis("patient").reset_index().loc[np.arange(80).repeat(300)]
obs["cell_type"] = pd.Categorical(rng.choice(["B", "T"], len(obs)))
obs.index = [f"cell{number}" for number in range(len(obs))]
rates = 0.4 * rng.lognormal(0, 0.4, (80, 200))[obs["patient"]]
ill = obs["ill"].to_numpy() == 1
rates[ill, :3] *= 1.6  # three genes are up in all of an ill patient's cells
rates[ill & (obs["cell_type"] == "T") & (rng.random(len(obs)) < 0.02), 3:7] += 8  # four in a few
adata = anndata.AnnData(sparse.csr_matrix(rng.poisson(rates), dtype=np.float32), obs)
adata.var_names = [f"gene{number}" for number in range(200)]

# The model holds the outcome and what to adjust for. The screen adds bag size.
model = MILogit.from_formula("ill ~ age", adata.obs, bags="patient")
found = screen(model, adata, by="cell_type")
print(found[found["qvalue"] < 0.05].sort_values("pvalue").to_string(float_format="{:.2g}".format))
plots.screen(found).savefig("screen.png")

# A finding in the upper tail calls for a rule under which the highest cells decide.
cells = adata.obs.assign(gene3=adata.obs_vector("gene3")).query("cell_type == 'T'")
res = MILogit.from_formula("ill ~ gene3 + age", cells, bags="patient").fit()
print(res.summary())
plots.instances(res).savefig("key_cells.png")
