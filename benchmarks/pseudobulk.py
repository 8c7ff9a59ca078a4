"""The screen beside edgeR on summed counts, on five public single-cell data sets.

Usage: python benchmarks/pseudobulk.py [--repeats N] [--files NAME...]

It needs MILR_STATS_DATA, and Rscript with edgeR (Debian's r-bioc-edger). edgeR runs as its guide
advises: filterByExpr, TMM factors, estimateDisp and the quasi-likelihood F test. Findings are at a
false discovery rate of 5%. A mock study takes one cell type and labels its donors at random; in
the paired files it splits each donor's control cells into two samples.
"""

import argparse
import os
import subprocess
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
from scipy import sparse

from milr_stats import MILogit, screen

#: Each file's donors, the cells of its mock studies, and any treatment within donors.
FILES = {
    "kang_8_donors": ("sample_id", "cluster_id == 'CD4 T cells'", None),
    "onek1k_40_donors": ("indiv", "cell_type == 'cd4nc'", None),
    "velmeshev_23_donors": ("donor", "cell_type == 'Microglia'", None),
    "kang_3_pairs": ("ind", "stim == 'ctrl'", "stim"),
    "glioblastoma_5_pairs": ("patient_id", "condition == 'ctrl'", "condition"),
}
EDGER = """
suppressMessages(library(edgeR))
for (stem in commandArgs(TRUE)) {
  samples <- read.csv(paste0(stem, ".samples"))
  counts <- matrix(readBin(paste0(stem, ".counts"), "double", 1e8), ncol = nrow(samples))
  rownames(counts) <- seq_len(nrow(counts)) - 1
  terms <- if (anyDuplicated(samples$donor)) ~ factor(donor) + case else ~ case
  design <- model.matrix(terms, samples)
  y <- DGEList(counts)
  y <- calcNormFactors(y[filterByExpr(y, design), , keep.lib.sizes = FALSE])
  fit <- glmQLFit(estimateDisp(y, design, tagwise = FALSE), design)
  write.csv(topTags(glmQLFTest(fit), Inf)$table, paste0(stem, ".found"))
}
"""


@dataclass(frozen=True)
class Trial:
    """Counts, each cell's donor and whether it is a case's, and the genes that were changed."""

    counts: sparse.csr_array
    cells: pd.DataFrame
    planted: np.ndarray = field(default_factory=lambda: np.arange(0))
    logged: bool = False

    @property
    def is_case(self):
        return self.cells["case"].to_numpy() == 1

    def take(self, kept):
        return replace(self, counts=self.counts[kept], cells=self.cells[kept])


def read(name):
    folder = Path(os.environ["MILR_STATS_DATA"]) / "cells"
    return anndata.read_h5ad(folder / f"{name}.h5ad")


def mock(adata, name, rng):
    donor, query, treatment = FILES[name]
    kept = adata.obs.eval(query).to_numpy()
    donors = pd.factorize(adata.obs[donor][kept])[0]
    case = rng.permutation(donors.max() + 1)[donors] % 2
    case = rng.integers(2, size=len(donors)) if treatment else case
    return Trial(sparse.csr_array(adata.X[kept]), pd.DataFrame({"donor": donors, "case": case}))


def real(adata, name):
    donor, _, treatment = FILES[name]
    cells = {"donor": adata.obs[donor], "case": 1 * (adata.obs[treatment] != "ctrl")}
    return Trial(sparse.csr_array(adata.X), pd.DataFrame(cells))


def thinned(trial, rng, cells, genes, share):
    """Keep each count of these cells and genes with this probability."""
    counts = trial.counts.tocoo(copy=True)
    hit = cells[counts.row] & np.isin(counts.col, genes)
    counts.data[hit] = rng.binomial(counts.data[hit].astype(int), share)
    counts.eliminate_zeros()
    return replace(trial, counts=counts.tocsr())


def shallow(trial, rng):
    return thinned(trial, rng, trial.is_case, np.arange(trial.counts.shape[1]), 0.6)


def fewer_cells(trial, rng):
    return trial.take(~trial.is_case | (rng.random(len(trial.cells)) < 1 / 3))


def four_against_four(trial, rng):
    donors = trial.cells.drop_duplicates().sample(frac=1, random_state=rng)
    if donors["donor"].duplicated().any():
        return trial
    return trial.take(trial.cells["donor"].isin(donors.groupby("case").head(4)["donor"]).to_numpy())


def targets(trial, rng):
    """Choose 5% of the genes, at most 100, among those with 20 counts in the average sample."""
    means = trial.counts.sum(axis=0) / len(trial.cells.drop_duplicates())
    ample = np.flatnonzero(means >= 20)
    return rng.choice(ample, min(len(means) // 20, len(ample) // 5, 100), replace=False)


def changed(fold):
    """Half the planted genes rise in the cases, and half fall."""

    def plant(trial, rng):
        genes = targets(trial, rng)
        trial = thinned(trial, rng, trial.is_case, genes[::2], 1 / fold)
        return replace(thinned(trial, rng, ~trial.is_case, genes[1::2], 1 / fold), planted=genes)

    return plant


def rare_cells(trial, rng):
    """In 3% of a case's cells, a planted gene gains about five of its standard deviations."""
    genes = targets(trial, rng)
    spreads = trial.counts[:, genes].toarray().std(axis=0)
    rows, at = np.nonzero(
        (rng.random((len(trial.cells), len(genes))) < 0.03) & trial.is_case[:, None]
    )
    gains = 1.0 * rng.poisson(np.maximum(5 * spreads[at], 5))
    added = sparse.csr_array((gains, (rows, genes[at])), trial.counts.shape)
    return replace(trial, counts=trial.counts + added, planted=genes)


DESIGNS = {
    "no change": (),
    "cases at 60% depth": (shallow,),
    "the same, log-normalised": (shallow, lambda trial, rng: replace(trial, logged=True)),
    "cases with a third of the cells": (fewer_cells,),
    "twofold changes": (changed(2),),
    "twofold, a third of the cells": (changed(2), fewer_cells),
    "fourfold, at most 4 against 4": (four_against_four, changed(4)),
    "3% of cells high": (rare_cells,),
}


def log_normalised(counts):
    scaled = sparse.diags_array(1e4 / np.maximum(counts.sum(axis=1), 1)) @ counts
    return scaled.log1p().astype(np.float32)


def screened(trial):
    cells = trial.cells.assign(
        sample=trial.cells.groupby(["donor", "case"], observed=True).ngroup()
    )
    paired = cells["sample"].nunique() > cells["donor"].nunique()
    model = MILogit.from_formula("case ~ C(donor)" if paired else "case ~ 1", cells, bags="sample")
    values = log_normalised(trial.counts) if trial.logged else trial.counts
    return screen(model, values, progress=False)


def write_sums(trial, stem):
    samples = trial.cells.groupby(["donor", "case"], observed=True)
    codes = samples.ngroup().to_numpy()
    adder = sparse.csr_array((np.ones(len(codes)), (codes, np.arange(len(codes)))))
    (adder @ trial.counts).toarray().tofile(f"{stem}.counts")
    samples.size().to_csv(f"{stem}.samples")


def run_edger(folder, stems):
    script = Path(folder) / "run.R"
    script.write_text(EDGER)

    def run(some):
        subprocess.run(["Rscript", script, *some], check=True)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, filter(None, [stems[::2], stems[1::2]])))
    return [pd.read_csv(f"{stem}.found", index_col=0) for stem in stems]


def trials(options):
    for name in options.files:
        adata = read(name)
        if FILES[name][2]:
            yield "real", name, real(adata, name)
        for number, (design, steps) in enumerate(DESIGNS.items()):
            for seed in range(options.repeats):
                rng = np.random.default_rng([seed, number])
                trial = mock(adata, name, rng)
                for step in steps:
                    trial = step(trial, rng)
                yield design, name, trial


def scores(findings, planted):
    true = np.isin(findings, planted).sum()
    return len(findings) - true, 100 * true / len(planted) if len(planted) else np.nan


def print_table(title, values, digits):
    pairs = values.groupby(level=[0, 1], sort=False).mean().dropna()
    cells = pairs.apply(lambda pair: "/".join(f"{one:.{digits}f}" for one in pair), axis=1)
    table = cells.unstack(sort=False)
    print(f"\n| {title} | " + " | ".join(f"`{name}`" for name in table) + " |")
    print("|---" * (table.shape[1] + 1) + "|")
    for design, row in table.iterrows():
        print(f"| {design} | " + " | ".join(row) + " |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--repeats", type=int, default=5, help="mock studies for each entry")
    parser.add_argument("--files", nargs="+", default=list(FILES), choices=FILES)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", ".*features have NaN")
    runs = []
    with tempfile.TemporaryDirectory() as folder:
        for design, name, trial in trials(options):
            write_sums(trial, f"{folder}/{len(runs)}")
            runs.append((design, name, trial.planted, screened(trial)))
        peers = run_edger(folder, [f"{folder}/{at}" for at in range(len(runs))])
    keys, rows = [], []
    for (design, name, planted, table), peer in zip(runs, peers, strict=True):
        ours, theirs = table.index[table["qvalue"] < 0.05], peer.index[peer["FDR"] < 0.05]
        if design == "real":
            print(
                f"On `{name}` the screen finds {len(ours)} genes and edgeR {len(theirs)}, with "
                f"{len(ours.intersection(theirs))} in common; their log fold changes correlate "
                f"{table['effect'].corr(peer['logFC']):.3f}."
            )
        else:
            keys.append((design, name))
            rows.append([*scores(ours, planted), *scores(theirs, planted)])
    found = pd.DataFrame(rows, pd.MultiIndex.from_tuples(keys))
    print_table("False findings", found[[0, 2]], 1)
    print_table("Percent of planted genes found", found[[1, 3]], 0)


if __name__ == "__main__":
    main()
