"""What an old file must still say. Widened intervals were a hull, and now come from its draws."""

import numpy as np
from numpy.testing import assert_allclose


def assert_alike_intervals(found, stored, width, ends, most=1.6):
    """Rows of `width` numbers keep their estimates, and about the length of their intervals."""
    found, stored = (np.reshape(np.asarray(one, float), (-1, width)) for one in (found, stored))
    assert_allclose(found[:, 0], stored[:, 0], 1e-6, 1e-9)
    new, old = (np.diff(one[:, ends]).ravel() for one in (found, stored))
    assert not np.isnan(new[~np.isnan(old)]).any()
    if (finite := np.isfinite(new) & np.isfinite(old) & (old > 0)).any():
        assert 0.4 < np.median(new[finite] / old[finite]) < most


def assert_same_but_for_ties(found, stored, key):
    """Format 1 marked only the first of the instances that tie as their bag's key."""
    found, stored = np.atleast_1d(found, stored)
    tied = (key == "instances") & (found == 1) & (stored == 0)
    assert_allclose(found[~tied], stored[~tied], 1e-9, 1e-12, err_msg=key)


def assert_kept(results, found, stored, n_predicted, exact=False):
    """Compare the `numbers` of a loaded fit with those that were stored with it."""
    anew = hasattr(results, "llr") and (results.inference == "widened" or "p" in results.params)
    anew = anew and not exact
    for key, values in found.items():
        if anew and key == "table":
            assert_alike_intervals(values, stored[key], 6, [4, 5])
            table = results.tidy()
            plain = table[~results.cov_params().index.isin(table.attrs["profiled"])].dropna()
            assert_allclose(plain["z"], plain["coef"] / plain["std_err"])
        elif anew and key == "errors":
            width = 6 if len(values) == 6 * n_predicted else 4
            # The delta method is conservative for a bag's predictor, which is convex.
            assert_alike_intervals(values, stored[key], width, [2, 3], most=4)
        elif anew and key == "llr":
            assert_allclose(values[0], stored[key][0], 1e-6)
            assert 0 <= values[1] <= 1
        else:
            assert_allclose(values, stored[key], 1e-6, 1e-9, err_msg=key)
