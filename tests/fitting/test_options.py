"""Seeds, workers and counts, which every repeated fit takes alike."""

import joblib
import numpy as np
import pytest

from milr_stats import cross_validate


def test_absurd_counts_are_refused_at_once(fit):
    model, many = fit.model, 10**9
    for task in (
        lambda: fit.bootstrap(many),
        lambda: model.fit(n_starts=many),
        lambda: model.fit_regularized(n_alphas=many),
        lambda: cross_validate(model, n_repeats=many),
    ):
        with pytest.raises(ValueError, match="1,000,000,000 is past the limit"):
            task()


def test_a_random_state_seeds_like_any_other(fit):
    first, again, other = (fit.resid_quantile(np.random.RandomState(seed)) for seed in (1, 1, 2))
    assert first.equals(again)
    assert not first.equals(other)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_the_multiprocessing_backend_gives_the_same_numbers(fit):
    def numbers(n_jobs):
        lasso = fit.model.fit_regularized(n_alphas=3, n_folds=2, n_jobs=n_jobs)
        folds = cross_validate(fit.model, n_folds=2, n_jobs=n_jobs)
        return [*fit.bootstrap(4, n_jobs=n_jobs).bse, *lasso.params, *folds.summary()["mean"]]

    with joblib.parallel_config("multiprocessing"):
        found = numbers(2)
    np.testing.assert_allclose(found, numbers(1))
