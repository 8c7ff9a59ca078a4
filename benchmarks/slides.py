"""Simulated slides: bags of thousands of float32 embeddings, of which one in a hundred tells."""

import numpy as np

N_TILES, WIDTH = 2000, 384


def slides(n_bags, seed=0, shift=6.0, out=None, share=0.01, n_tiles=N_TILES):
    """Return the rows, with a column of ones first, and each bag's label.

    Columns are correlated, with a spectrum that falls as an embedding's does, and each slide has a
    small offset of its own. In a positive slide a `share` of the tiles move `shift` standard
    deviations along one direction. That direction is the same under every `seed`.
    """
    fixed, rng = np.random.default_rng(0), np.random.default_rng([1, seed])
    axes = np.linalg.qr(fixed.standard_normal((WIDTH, WIDTH)))[0]
    mixing = (axes * np.arange(1, WIDTH + 1) ** -0.5 * 8).T.astype(np.float32)
    centre, direction = fixed.standard_normal((2, WIDTH)).astype(np.float32)
    direction /= np.linalg.norm(direction)
    rows = np.empty((n_bags * n_tiles, 1 + WIDTH), np.float32) if out is None else out
    labels = np.arange(n_bags) % 2
    for bag, label in zip(np.split(rows, n_bags), labels, strict=True):
        latent = rng.standard_normal((n_tiles, WIDTH), np.float32)
        latent += 0.1 * rng.standard_normal(WIDTH, np.float32)
        latent[rng.choice(n_tiles, round(label * share * n_tiles), replace=False)] += (
            shift * direction
        )
        bag[:, 0], bag[:, 1:] = 1, latent @ mixing + centre
    return rows, labels


def factor_slides(n_bags, seed=0, n_factors=32, noise=0.3, shift=4.0, share=0.01, n_tiles=N_TILES):
    """Return the like, with columns that are a few factors plus noise, and no offsets.

    The telling tiles move along one direction among the factors.
    """
    fixed, rng = np.random.default_rng(0), np.random.default_rng([2, seed])
    loadings = (fixed.standard_normal((n_factors, WIDTH)) / n_factors**0.5).astype(np.float32)
    rows, labels = np.ones((n_bags * n_tiles, 1 + WIDTH), np.float32), np.arange(n_bags) % 2
    for bag, label in zip(np.split(rows, n_bags), labels, strict=True):
        factors = rng.standard_normal((n_tiles, n_factors), np.float32)
        factors[rng.choice(n_tiles, round(label * share * n_tiles), replace=False), 0] += shift
        bag[:, 1:] = factors @ loadings + noise * rng.standard_normal((n_tiles, WIDTH), np.float32)
    return rows, labels


def survival_times(log_hazards, rng):
    """Return scikit-survival's array of event and time. About a third of the times are censored."""
    times = rng.exponential(np.exp(np.mean(log_hazards) - log_hazards))
    ends = rng.exponential(2.5, len(times))
    return np.rec.fromarrays([times <= ends, np.minimum(times, ends)], names="event,time")
