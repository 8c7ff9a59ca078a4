import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist
from scipy.special import expit

from milr_stats import Geometric, Mean, MIGaussianProcess, MILogit, NoisyOr, Softmax


def rings(n_bags, seed, n_classes=2):
    """A bag is of class c if an instance lies near the c-th centre, which no line separates."""
    rng = np.random.default_rng(seed)
    angles, radii = rng.uniform(0, 2 * np.pi, 5 * n_bags), rng.uniform(2, 3, 5 * n_bags)
    data = pd.DataFrame({"x1": radii * np.cos(angles), "x2": radii * np.sin(angles)})
    data["bag"] = np.arange(len(data)) // 5
    data["y"] = data["bag"] % n_classes
    data["witness"] = (data["y"] > 0) & (data.index % 5 == 2)
    centres = np.array([[0, 0], [0, 0], [5, 5]])[data.loc[data["witness"], "y"]]
    data.loc[data["witness"], ["x1", "x2"]] = centres + rng.normal(0, 0.4, centres.shape)
    return data


def accuracy(fit, data):
    return (fit.predict(data, which="class") == data.groupby("bag")["y"].first()).mean()


def test_it_learns_what_a_linear_model_cannot():
    train, test = rings(100, 0), rings(200, 1)
    fit = MIGaussianProcess.from_formula("y ~ x1 + x2", train, bags="bag").fit(n_inducing=40)
    assert accuracy(fit, test) > 0.95
    assert accuracy(MILogit.from_formula("y ~ x1 + x2", train, bags="bag").fit(), test) < 0.7
    assert fit.instances(test).loc[test["witness"], "key"].mean() > 0.95
    assert fit.length_scale == fit.tuning["cv_loss"].idxmin()
    assert "Inducing points" in str(fit.summary())


@pytest.mark.parametrize("rule", [NoisyOr(), Mean(), Geometric(), Softmax(3)], ids=str)
def test_arrays_equal_the_formula_under_every_rule(rule):
    data, options = rings(60, 2), {"length_scale": 1, "alpha": 1e-3, "n_inducing": 30}
    formula = MIGaussianProcess.from_formula("y ~ x1 + x2", data, bags="bag", pooling=rule)
    arrays = MIGaussianProcess(
        data["y"], 1e4 * data[["x1", "x2"]] + 2020, data["bag"], pooling=rule
    )
    fits = [model.fit(**options) for model in (formula, arrays)]
    np.testing.assert_allclose(fits[0].predict(), fits[1].predict(), atol=1e-6)
    assert accuracy(fits[0], data) > 0.8


def test_three_classes():
    model = MIGaussianProcess.from_formula("y ~ x1 + x2", rings(90, 3, 3), bags="bag")
    fit, test = model.fit(n_inducing=30), rings(90, 4, 3)
    assert accuracy(fit, test) > 0.9
    frame = fit.get_prediction(test).summary_frame()
    np.testing.assert_allclose(frame["predicted"].unstack(), fit.predict(test))


def test_with_every_instance_inducing_it_is_the_exact_laplace_approximation():
    rng = np.random.default_rng(5)
    x, new = rng.normal(size=(30, 3)), rng.normal(size=(8, 3)) * 1.5
    y = rng.random(30) < expit(2 * np.sin(2 * x[:, 0]))
    fit = MIGaussianProcess(y, x, None).fit(length_scale=0.8, alpha=0.01)

    def kernel(a, b):
        # The large constant stands for the flat prior of the mean.
        distances = cdist(a / x.std(axis=0), b / x.std(axis=0), "sqeuclidean")
        return np.exp(-distances / (2 * 0.8**2)) / (0.01 * 30) + 1e6

    prior, latent = kernel(x, x), np.zeros(30)
    for _ in range(30):
        noise = 1 / (expit(latent) * expit(-latent))
        dual = np.linalg.solve(prior + np.diag(noise), latent + (y - expit(latent)) * noise)
        latent = prior @ dual
    cross = kernel(new, x)
    cov = kernel(new, new) - cross @ np.linalg.solve(prior + np.diag(noise), cross.T)
    found = fit.get_prediction(new, which="linear")
    np.testing.assert_allclose(found.predicted, cross @ dual, atol=1e-5)
    np.testing.assert_allclose(found.se, np.sqrt(np.diag(cov)), atol=1e-5)


@pytest.mark.parametrize("options", [{"n_inducing": 10**6}, {"alpha": 0}, {"length_scale": "ml"}])
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        MIGaussianProcess.from_formula("y ~ x1", rings(20, 0), bags="bag").fit(**options)
