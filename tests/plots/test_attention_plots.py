"""What the figures show of `Attention`."""

import numpy as np

from milr_stats import Attention, MILogit, MIMNLogit, plots


def shown(figure):
    """Return the rows' labels, and each series' points."""
    ax = figure.axes[0]
    points = [line.get_xdata() for line in ax.lines if line.get_gid() == "series"]
    return [text.get_text() for text in ax.get_yticklabels()], points


def test_the_forest_and_the_map_show_the_attention(binary):
    res = MILogit.from_formula("y ~ x1", binary, bags="bag", pooling=Attention("~ x2")).fit()
    figure = plots.coefficients(res, labels={"attention[x2]": "Second"})
    labels, (points,) = shown(figure)
    assert labels == ["x1", "Attention (weight ratio)", "Second"]
    np.testing.assert_allclose(points, np.exp(res.params[["x1", "attention[x2]"]]))
    bars = np.array(figure.axes[0].collections[0].get_segments())[..., 0]
    np.testing.assert_allclose(bars, res.conf_int().iloc[1:])

    bag = binary["bag"].value_counts().index[0]
    colours = plots.instance_map(res, bag, "x1", "x2").axes[0].collections[0].get_array()
    weights = np.exp(res.params["attention[x2]"] * binary.query("bag == @bag")["x2"])
    np.testing.assert_allclose(colours, np.sort(weights / weights.sum()))


def test_several_classes_share_one_series_of_weights(multinomial):
    options = {"bags": "bag", "baseline": "none", "pooling": Attention()}
    res = MIMNLogit.from_formula("y ~ x1 + x2", multinomial, **options).fit_regularized(0.01, 0)
    labels, (_, _, points) = shown(plots.coefficients(res, ratios=False))
    assert labels[-2:] == ["x1", "x2"]
    np.testing.assert_allclose(points, res.params[["attention[x1]", "attention[x2]"]])
