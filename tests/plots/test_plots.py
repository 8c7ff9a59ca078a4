"""What the figures and the paper's table show, read from the artists and the cells."""

import csv
import itertools

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from matplotlib.text import Text
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.metrics import roc_auc_score
from statsmodels.stats.proportion import proportion_confint
from statsmodels.tools.sm_exceptions import (
    ConvergenceWarning,
    PerfectSeparationWarning,
    ValueWarning,
)

import milr_stats
from milr_stats import (
    MIGLM,
    Aggregate,
    MIGaussianProcess,
    MILogit,
    MIMNLogit,
    MIOrderedModel,
    MIPHReg,
    NoisyOr,
    cross_validate,
    datasets,
    plots,
)


@pytest.fixture(autouse=True)
def settings_are_left_alone():
    before = dict(plt.rcParams)
    yield
    assert dict(plt.rcParams) == before


@pytest.fixture(scope="module")
def data():
    rng, frame = np.random.default_rng(1), datasets.make_bags(150, bag_size=(2, 5))
    bag = frame["bag"].to_numpy()
    score = frame.groupby("bag")["x1"].max().to_numpy() + rng.normal(size=150)
    return frame.assign(
        g=rng.choice(["a", "b", "c"], 150)[bag],
        number=score[bag],
        grade=np.digitize(score, [0.3, 1.5])[bag],
        days=np.ceil(100 * np.exp(-score / 2))[bag],
        died=(np.arange(150) % 4 > 0)[bag] * 1,
        w=rng.integers(1, 4, 150)[bag],
    )


def fitted(data, formula, kind=MILogit, inference="wald", **options):
    return kind.from_formula(formula, data, bags="bag", **options).fit(inference=inference)


@pytest.fixture(scope="module")
def fits(data):
    model = MILogit.from_formula("label ~ g + x1 + x2 + x3 + x4", data, bags="bag")
    smooth = MIGaussianProcess.from_formula("label ~ g + x1", data, bags="bag")
    assay = {"pooling": NoisyOr(), "sensitivity": 0.95, "specificity": 0.98}
    return {
        "logit": fitted(data, "label ~ g + x1 + x2"),
        "classes": fitted(data, "grade ~ g + x1", MIMNLogit),
        "ordered": fitted(data, "grade ~ g + x1", MIOrderedModel),
        "gaussian": fitted(data, "number ~ g + x1", MIGLM, family=sm.families.Gaussian()),
        "poisson": fitted(data, "grade ~ g + x1", MIGLM, family=sm.families.Poisson()),
        "cox": fitted(data, "days ~ g + x1", MIPHReg, status="died"),
        "free p": fitted(data, "number ~ g + x1", MIGLM, pooling=Aggregate(p="estimate")),
        "assay": fitted(data, "label ~ g + x1", **assay),
        "lasso": model.fit_regularized("cv", n_folds=3, n_alphas=25),
        "process": smooth.fit(length_scale=2, alpha=0.01),
    }


def having(artists, gid):
    return [artist for artist in artists if artist.get_gid() == gid]


def words(figure):
    return " ".join(text.get_text() for text in figure.findobj(Text)).replace("\n", " ")


def row_at(ax, height):
    return ax.get_yticklabels()[np.abs(ax.get_yticks() - height).argmin()].get_text()


def band(ax, at=0):
    corners = pd.DataFrame(ax.collections[at].get_paths()[0].vertices)
    return corners.groupby(0)[1].agg(["min", "max"]).to_numpy()


def cells(table):
    return list(csv.reader(table.as_csv().splitlines()))


def test_forest_shows_ratios_on_a_log_axis(fits):
    ax = plots.coefficients(fits["logit"], alpha=0.1).axes[0]
    ratios = fits["logit"].odds_ratios(0.1)[1:]
    assert (ax.get_xscale(), ax.get_xlabel()) == ("log", "Odds ratio\n(90% CI, Wald)")
    assert [text.get_text() for text in ax.get_yticklabels()] == ["g", "a", "b", "c", "x1", "x2"]
    assert_allclose(having(ax.lines, "series")[0].get_xdata(), ratios["odds_ratio"])
    bars = ax.collections[0]
    drawn = (bars.get_transform() - ax.transData).transform(np.vstack(bars.get_segments()))
    assert_allclose(drawn[:, 0].reshape(-1, 2), ratios[["ci_lower", "ci_upper"]])
    beside = {row_at(ax, text.xy[1]): text.get_text() for text in having(ax.texts, "beside")}
    assert beside["a"] == "1 (reference)"
    assert beside["x1"] == "{:.2f} ({:.2f}, {:.2f})".format(*ratios.loc["x1"])


@pytest.mark.parametrize(
    ("kind", "scale"),
    [
        ("classes", "Odds ratio"),
        ("ordered", "Odds ratio"),
        ("poisson", "Rate ratio"),
        ("cox", "Hazard ratio"),
        ("free p", "Coefficient"),
        ("lasso", "Odds ratio"),
    ],
)
def test_forest_and_table_show_the_slopes_of_every_model(fits, kind, scale):
    ax, tidy = plots.coefficients(fits[kind]).axes[0], fits[kind].tidy()
    slopes = tidy[tidy["term"].str.match(r"g\[|x\d") & (tidy["coef"] != 0)]["coef"]
    drawn = np.concatenate([line.get_xdata() for line in having(ax.lines, "series")])
    assert_allclose(drawn, slopes if scale == "Coefficient" else np.exp(slopes))
    assert ax.get_xlabel().startswith(scale)
    text = milr_stats.table(fits[kind]).as_text()
    assert scale in text
    assert all(note.get_text().split()[0].replace("−", "-") in text for note in ax.texts)


def test_a_second_fit_finds_its_rows(fits, data):
    other = fitted(data, "label ~ x3 + x2 + C(g, Treatment('c'))")
    ax = plots.coefficients(fits["logit"], name="one").axes[0]
    plots.coefficients(other, name="two", ax=ax)
    orders = ["b", "c", "x1", "x2"], ["a", "b", "x3", "x2"]
    for line, fit, order in zip(
        having(ax.lines, "series"), (fits["logit"], other), orders, strict=True
    ):
        assert [row_at(ax, height) for height in line.get_ydata()] == order
        assert_allclose(line.get_xdata(), np.exp(fit.params[1:]))
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["one", "two"]
    with pytest.raises(ValueError, match="Hazard ratio"):
        plots.coefficients(fits["cox"], ax=ax)


def test_an_infinite_end_has_an_arrow(data):
    rare = data.assign(rare=1.0 * ((data["label"] == 1) & (data["bag"] < 20)))
    with pytest.warns((ConvergenceWarning, PerfectSeparationWarning)):
        fit = fitted(rare, "label ~ x1 + rare", pooling=NoisyOr())
        ax = plots.coefficients(fit, method="profile").axes[0]
    right = [line for line in having(ax.lines, "arrow") if line.get_marker() == ">"][-1]
    assert [row_at(ax, height) for height in right.get_ydata()] == ["rare"]
    assert_allclose(right.get_xdata(), ax.get_xlim()[1])
    assert "∞" in words(ax.figure) and "profile likelihood" in words(ax.figure)


@pytest.mark.parametrize(
    "kind",
    ["logit", "classes", "ordered", "gaussian", "poisson", "free p", "assay", "lasso", "process"],
)
def test_effect_is_the_average_prediction(fits, data, kind):
    lines = having(plots.effect(fits[kind], "x1", by="g", n_points=2).axes[0].lines, "series")
    for line, level in zip(lines, "abc", strict=True):
        x, drawn = line.get_xydata()[-1]
        which = "true" if kind == "assay" else "mean"
        predicted = fits[kind].predict(data.assign(x1=x, g=level), which=which).mean()
        assert (line.get_label(), drawn) == (level, pytest.approx(np.ravel(predicted)[-1]))


@pytest.mark.parametrize("inference", ["wald", "widened"])
def test_effect_of_like_bags_has_the_band_of_one(inference):
    data = datasets.make_bags(80, bag_size=3)
    fit = fitted(data, "label ~ x1", inference=inference)
    ax = plots.effect(fit, "x1", alpha=0.1, n_points=3).axes[0]
    new = pd.DataFrame({"x1": ax.lines[0].get_xdata().repeat(3), "bag": np.arange(9) // 3})
    assert_allclose(band(ax), fit.get_prediction(new).conf_int(0.1), rtol=1e-4)
    assert f"90% ci, {inference}" in words(ax.figure).lower()


def test_effect_on_a_hazard_is_relative_to_the_median(fits, data):
    ax = plots.effect(fits["cox"], "x1").axes[0]
    x, drawn = ax.lines[0].get_data()
    steps = x - data["x1"].quantile(0.5, "nearest")
    assert_allclose(drawn, np.exp(steps * fits["cox"].params["x1"]))
    assert_allclose(band(ax), np.sort(np.exp(np.outer(steps, fits["cox"].conf_int().loc["x1"]))))


def test_effect_of_a_factor_and_of_an_array_fit(fits, data):
    drawn = plots.effect(fits["logit"], "g").axes[0].lines[0].get_ydata()
    assert_allclose(drawn[1:] - drawn[0], fits["logit"].get_margeff().margeff[:2])
    design = sm.add_constant(data[["x1", "x2"]])
    fit = MILogit(data["label"], design, data["bag"]).fit(inference="wald")
    x, drawn = plots.effect(fit, "x2").axes[0].lines[0].get_xydata()[0]
    assert drawn == pytest.approx(fit.predict(design.assign(x2=x), bags=data["bag"]).mean())
    figure = plots.roc(fit, data=design, bags=data["bag"], endog=data["label"])
    assert_allclose(
        figure.axes[0].lines[1].get_xydata(), plots.roc(fit).axes[0].lines[1].get_xydata()
    )


def test_instances_shows_outcomes_and_ties(fits, data):
    new = pd.concat([data, *[data[data["bag"] == 4]] * 2], ignore_index=True)
    ax = plots.instances(fits["cox"], [4, 5], data=new).axes[0]
    days = data.groupby("bag")["days"].first()
    assert [t.get_text() for t in having(ax.texts, "beside")] == [f"{days[4]:g}+", f"{days[5]:g}"]
    assert [(t.get_text(), t.xy[1]) for t in having(ax.texts, "ties")] == [("×3", 0)]
    doubled = plots.instances(fits["logit"], data=pd.concat([data, data])).axes[0]
    assert len({text.get_text() for text in doubled.get_yticklabels()}) == 12


def test_map_follows_shuffled_and_dropped_rows(data):
    rows = data.sample(frac=1, random_state=0).assign(x1=lambda d: d["x1"].mask(d.index % 7 == 0))
    with pytest.warns(ValueWarning, match="Dropped"):
        fit = fitted(rows, "grade ~ x1", MIMNLogit, missing="drop")
    dots, rings = plots.instance_map(fit, 9, "x3", "x4", label=2).axes[0].collections
    own = fit.instances().query("bag == 9").sort_values("logit[2]")
    assert_allclose(dots.get_offsets(), data.loc[own.index, ["x3", "x4"]])
    assert_allclose(dots.get_array(), own["logit[2]"])
    assert_allclose(rings.get_offsets(), data.loc[own.index[own["key[2]"]], ["x3", "x4"]])


def test_map_key_stands_out_in_grey_among_dark_instances(data):
    x, y = np.mgrid[:120, :120].reshape(2, -1)
    slide = pd.DataFrame({"bag": 0, "x": x, "y": y, "x1": -np.hypot(x - 60, y - 60)})
    slide = pd.concat([slide, slide.assign(x=x + 0.5, y=y + 0.5, x1=slide["x1"] - 1)])
    figure = plots.instance_map(fitted(data, "label ~ x1"), 0, "x", "y", data=slide)
    figure.set_dpi(300)
    figure.canvas.draw()
    grey = np.asarray(figure.canvas.buffer_rgba())[::-1, :, :3] @ [0.299, 0.587, 0.114] / 255
    across, up = figure.axes[0].transData.transform((60, 60)).astype(int)
    near = grey[up - 30 : up + 30, across - 30 : across + 30]
    assert np.median(near) < 0.4
    assert np.mean(near > 0.9) > 0.05


def test_roc_says_where_its_predictions_come_from(data):
    named = data.assign(label=data["label"].map({0: "well", 1: "ill"}))
    fit = fitted(named, "label ~ x1", positive="ill", freq_weights="w")
    held_out = cross_validate(fit.model, n_folds=2, n_repeats=2, inference="wald")
    new, bags = named[named["bag"] < 60], data.groupby("bag").first()
    ax = plots.roc(fit, name="A").axes[0]
    plots.roc(fit, data=new, name="B", ax=ax)
    plots.roc(held_out, ax=ax)
    areas = [
        roc_auc_score(bags["label"][:n], fit.predict()[:n], sample_weight=bags["w"][:n])
        for n in (150, 60)
    ]
    assert [text.get_text() for text in ax.get_legend().get_texts()] == [
        f"A, in-sample: AUC {areas[0]:.3f}",
        f"B, new data: AUC {areas[1]:.3f}",
        f"ill, cross-validated: AUC {held_out.scores['auc'].mean():.3f}",
    ]
    assert len({line.get_linestyle() for line in having(ax.lines, "series")}) == 3


def test_roc_of_several_classes_matches_the_cross_validation(fits):
    held_out = cross_validate(fits["ordered"].model, n_folds=2, inference="wald")
    curves = [line.get_data() for line in having(plots.roc(held_out).axes[0].lines, "series")]
    areas = [np.diff(x) @ (y[1:] + y[:-1]) / 2 for x, y in curves]
    assert np.mean(areas) == pytest.approx(held_out.scores["auc"][0])


@pytest.mark.parametrize(("kind", "outcome"), [("logit", "label"), ("gaussian", "number")])
def test_calibration_has_the_groups_own_intervals(fits, data, kind, outcome):
    ax, predicted = plots.calibration(fits[kind], 30).axes[0], fits[kind].predict()
    order = np.argsort(predicted.to_numpy()).reshape(30, 5)
    seen = data.groupby("bag")[outcome].first().to_numpy()[order]
    centres = np.column_stack([predicted.to_numpy()[order].mean(axis=1), seen.mean(axis=1)])
    assert_allclose(ax.lines[0].get_xydata(), centres)
    ends = np.array(ax.collections[0].get_segments())[:, :, 1].T
    if kind == "logit":
        assert_allclose(ends, proportion_confint(seen.sum(axis=1), 5, method="wilson"), atol=1e-12)
        assert ends.min() >= 0 and ends.max() <= 1
    else:
        assert_allclose(ends, stats.ttest_1samp(seen, 0, axis=1).confidence_interval())
    assert "in-sample" in words(ax.figure) and "95% CI" in words(ax.figure)


def test_influence_names_do_not_overprint(data):
    twins = pd.concat(data.assign(bag=data["bag"].map(f"{c} {{}}".format)) for c in "abc")
    fit = fitted(twins.reset_index(), "label ~ x1")
    figure = plots.influence(fit, 9)
    figure.canvas.draw()
    names = having(figure.axes[0].texts, "name")
    assert {n.get_text() for n in names} == set(
        fit.get_influence().cooks_distance.nlargest(9).index
    )
    boxes = [Text.get_window_extent(name) for name in names]
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))


@pytest.mark.parametrize("plot", [plots.path, plots.cv_curve])
def test_the_path_is_shown_where_it_moves_with_its_counts(fits, plot):
    lasso = fits["lasso"]
    ax = plot(lasso).axes[0]
    (low, high), alphas = ax.get_xlim(), lasso.path.index
    assert 3 * alphas.min() < low < lasso.alpha < high
    top = ax.child_axes[0]
    counts = [int(text.get_text()) for text in top.get_xticklabels()]
    assert counts == list((lasso.path_params.iloc[:, 1:] != 0).sum(axis=1)[top.get_xticks()])


def test_non_zero_leaves_out_the_intercept(fits):
    lasso = fits["lasso"].model.fit_regularized(0.04)
    count = np.count_nonzero(lasso.params[1:])
    assert 0 < count < 6 and f" {count} of 6" in lasso.summary().as_text()
    assert f"{count} of 6 slopes" in milr_stats.table(lasso).as_csv()


def test_long_names_stay_inside_the_figure(data):
    long = "fraction_of_$tumour$_infiltrating_lymphocytes_within_the_invasive_margin"
    frame = data.rename(columns={"x1": long}).assign(
        g=data["g"] + " level with a long description of its own",
        bag=data["bag"].map("TCGA-AB-0000-01Z-00-DX1.0A1B2C3D-{}".format),
        grade=data["grade"].map("a poorly differentiated carcinoma {}".format),
    )
    fit = fitted(frame, f"grade ~ g + Q('{long}')", MIMNLogit, baseline=frame["grade"].min())
    figures = [
        plot(fit) for plot in (plots.coefficients, plots.instances, plots.roc, plots.influence)
    ]
    figures += [plots.effect(fit, long, "g", n_points=2), plots.effect(fit, "g")]
    for figure in figures:
        figure.canvas.draw()
        inside, (width, height) = figure.get_tightbbox(), figure.get_size_inches()
        assert min(inside.min) > -0.02 and inside.x1 < width + 0.02 and inside.y1 < height + 0.02
        assert figure.axes[0].get_position().width * width > 1 and width < 5


def test_prevalence_states_its_interval(fits):
    pools = pd.DataFrame({"result": [0, 1] * 4, "size": 5, "site": list("aabbccdd")})
    table = milr_stats.pooled_prevalence(pools, "result", "size", by="site", alpha=0.1)
    assert "90% CI, skew-score" in words(plots.prevalence(table[:3]))
    assert "80% CI" in words(plots.prevalence(fits["assay"].prevalence(0.2)))


@pytest.mark.parametrize(
    ("draw", "kind", "reason"),
    [
        (plots.coefficients, "process", "no coefficients"),
        (milr_stats.table, "process", "no coefficients"),
        (plots.roc, "gaussian", "no classes"),
        (plots.calibration, "cox", "censored"),
        (plots.influence, "lasso", "penalised"),
        (lambda fit: plots.effect(fit, "x9"), "logit", "not a variable"),
        (lambda fit: plots.instance_map(fit, 0), "logit", "no column 'x'"),
        (lambda fit: plots.instances(fit, label=1), "ordered", "single score"),
    ],
)
def test_a_refusal_gives_its_reason_and_leaves_no_figure(fits, draw, kind, reason):
    with pytest.raises((NotImplementedError, ValueError), match=reason):
        draw(fits[kind])
    assert not plt.get_fignums()


def test_table_aligns_several_fits(fits, data):
    other = fitted(data[data["bag"] < 120], "label ~ x1 * C(g, Treatment('b'))", pooling=NoisyOr())
    rows = cells(milr_stats.table(fits["logit"], other, names=["one", "two"], alpha=0.1))
    assert rows[1] == ["Term", "Level", *["Odds ratio", "90% CI", "p"] * 2]
    ratio, lower, upper, p = fits["logit"].odds_ratios(0.1).loc["g[T.b]"]
    own = [f"{ratio:.2f}", f"({lower:.2f}, {upper:.2f})", f"{p:.3f}"]
    assert rows[3] == ["", "b", *own, "1", "(reference)", ""]
    by_term = {row[0]: row for row in rows}
    assert by_term["x1"][4] == "<0.001" and by_term["x2"][5:] == [""] * 3
    assert by_term["x1 × g (c)"][5] == f"{np.exp(other.params.iloc[-1]):.2f}"
    assert "Aggregate(p=5); 150 bags" in rows[-2][0] and "NoisyOr(); 120 bags" in rows[-1][0]


def test_table_keeps_text_as_text(data):
    fit = fitted(data.replace({"g": {"b": "=1+1", "c": "<b>5%_&"}}), "label ~ g + x1 + x2")
    table = milr_stats.table(fit, names=["@me"])
    assert "&lt;b&gt;5%_&amp;" in table.as_html() and "<b>" not in table.as_html()
    assert r"5\%\_\&" in table.as_latex() and r"\textless{}0.001" in table.as_latex()
    assert {"'=1+1", "'@me"} <= set(itertools.chain(*cells(table)))
