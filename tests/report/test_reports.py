import csv
import io
import re
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

from milr_stats import MIGaussianProcess, MILogit, MIMNLogit, datasets
from milr_stats.report.latex import latex

NAMES = ["<b>", "a_b & 5%", "=1+1", 'say "x", \\y']


@pytest.fixture(scope="module")
def summaries():
    data = datasets.make_bags(200, [[-1, -1], [1, 0], [0, 1], [0.5, 0], [0, 0.5]])
    exog = data.filter(like="x").set_axis(NAMES, axis=1).assign(const=1)
    labels = pd.Series(np.array(["-2+3", "<i>", "@$x^2"])[data["label"]], name="=y & <u>")
    several = MIMNLogit(labels, exog, data["bag"], baseline="-2+3")
    two = MILogit(labels.replace("<i>", "-2+3"), exog, data["bag"], positive="@$x^2")
    fits = [several.fit(n_starts=1), two.fit(n_starts=1), several.fit_regularized(0.1, L1_wt=0)]
    found = [style() for fit in fits for style in (fit.summary, fit.summary2)]
    kernel = MIGaussianProcess(labels, exog, data["bag"], baseline="-2+3").fit(1, 0.1, n_inducing=5)
    return [*found, fits[0].get_margeff().summary(), kernel.summary()]


def test_names_stay_text_in_html(summaries):
    for at, summary in enumerate(summaries):
        assert summary._repr_html_() == summary.as_html()
        page = ElementTree.fromstring(f"<div>{summary.as_html()}</div>")
        assert not {"b", "i", "u"} & {node.tag for node in page.iter()}
        assert {"=y & <u>", *NAMES * (at < 7)} <= set(page.itertext())


def test_names_stay_text_in_latex(summaries):
    for at, summary in enumerate(summaries):
        text = summary.as_latex()
        assert summary._repr_latex_() == text
        assert not re.search(r"(?<!\\)[%$#_^<>]", text)
        assert (r"a\_b \& 5\%" in text) == (at < 7)
        for columns, body in re.findall(r"{tabular}{(\w+)}(.*?)\\end", text, re.DOTALL):
            rows = [line for line in body.splitlines() if line.endswith(r"\\")]
            assert {len(re.split(r"(?<!\\)&", row)) for row in rows} == {len(columns)}


def test_names_stay_text_in_csv(summaries):
    for at, summary in enumerate(summaries):
        cells = {cell for row in csv.reader(io.StringIO(summary.as_csv())) for cell in row}
        assert {"'=y & <u>", *["'=1+1", NAMES[3]] * (at < 7)} <= cells
        for cell in cells:
            assert not cell.startswith(("=", "+", "-", "@")) or np.isfinite(float(cell))


def test_tidy_is_the_coefficient_table(multi_fit):
    table = multi_fit.tidy(alpha=0.1).set_index(["term", "class"])
    assert table.loc[("x1", "dent"), "coef"] == multi_fit.params.loc["x1", "dent"]
    assert table.loc[("x2", "crack"), "std_err"] == multi_fit.bse.loc["x2", "crack"]
    np.testing.assert_allclose(table["ci_upper"] - table["coef"], 1.644853627 * table["std_err"])


def test_signs_and_greek_letters_become_latex_commands():
    title = "≥65, IFN-γ ≤ 5 µg/m³, CD4⁺, a\u0302ge"
    fit = MILogit.from_formula("label ~ x1", datasets.make_bags(60), bags="bag").fit()
    text = fit.summary(title=title, method="wald").as_latex()
    assert r"$\geq$65, IFN-$\gamma$ $\leq$ 5 $\mu$g/m$^3$, CD4$^+$, âge" in text
    assert latex("".join(map(chr, [*range(0x391, 0x3A2), *range(0x3B1, 0x3CA)]))).isascii()
