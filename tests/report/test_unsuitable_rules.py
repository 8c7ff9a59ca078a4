"""What is said when no instance decides, and the table that shows the means beside a fit."""

import pickle

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from statsmodels.genmod import families
from statsmodels.tools.sm_exceptions import ValueWarning

from milr_stats import (
    MIGLM,
    Aggregate,
    Geometric,
    MILogit,
    MIMNLogit,
    MIOrderedModel,
    MIPHReg,
    datasets,
    plots,
    table,
)


def model_of(data, rule):
    return MILogit.from_formula("label ~ x1", data, bags="bag", pooling=rule)


@pytest.fixture(scope="module")
def of_means():
    return datasets.make_bags(400, [0, 4], bag_size=8, pooling=Geometric())


def test_no_instance_is_a_key_where_p_may_be_zero(of_means):
    found = model_of(of_means, Aggregate("estimate")).fit()
    with pytest.warns(ValueWarning, match="No instance decides"):
        assert not found.instances()["key"].any()
    for figure in (plots.instances(found), plots.instance_map(found, 0, "x1", "x1")):
        ax = figure.axes[0]
        assert any("No instance decides" in text.get_text() for text in ax.texts)
        assert "key instance" not in ax.get_legend_handles_labels()[1]
        plt.close(figure)
    sharp = model_of(datasets.make_bags(400, [-3, 3]), Aggregate("estimate")).fit()
    assert sharp.instances()["key"].sum() == 400


def test_labels_rename_terms_levels_and_products(binary):
    found = MILogit.from_formula("y ~ C(g) + I(x1 / 10) * x2", binary, bags="bag").fit()
    labels = {"I(x1/10)": "Dose", "C(g)": "Arm", "C(g)[T.v]": "Low", "u": "None", "other": "?"}
    text = str(table(found, labels=labels))
    figure = plots.coefficients(found)
    plots.coefficients(found, labels=labels, ax=figure.axes[0])
    ticks = [tick.get_text() for tick in figure.axes[0].get_yticklabels()]
    plt.close(figure)
    assert ticks == ["Arm", "None", "Low", "w", "Dose", "x2", "Dose × x2"]
    assert all(tick in text for tick in ticks)
    with pytest.raises(ValueError, match="two rows the name 'x2'"):
        table(found, labels={"I(x1 / 10)": "x2"})
    with pytest.raises(TypeError, match="must map"):
        table(found, labels=["Dose"])


@pytest.mark.parametrize(
    ("kind", "response", "options"),
    [
        (MILogit, "y", {}),
        (MIMNLogit, "grade", {}),
        (MIOrderedModel, "grade", {}),
        (MIGLM, "grade", {"family": families.Poisson()}),
        (MIPHReg, "time", {"status": "y"}),
    ],
)
def test_a_reference_fit_is_tabulated_as_the_same_model_is(binary, kind, response, options):
    rng, bags = np.random.default_rng(0), pd.factorize(binary["bag"])[0]
    data = binary.assign(grade=rng.integers(3, size=400)[bags], time=rng.random(400)[bags])
    model = kind.from_formula(
        f"{response} ~ C(g) + x1", data, bags="bag", pooling=Geometric(), **options
    )
    reference = pickle.loads(pickle.dumps(model.fit_reference()))
    own = model.fit(information="observed")
    ours, theirs = (str(table(one, alpha=0.1).tables[0]) for one in (own, reference))
    assert ours == theirs
    assert "mean rows" in str(table(own, reference))
