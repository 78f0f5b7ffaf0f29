"""Pareto-smoothed importance sampling for many leave-one-out units at once.

The method is that of Vehtari, Simpson, Gelman, Yao and Gabry (2024), with the generalized Pareto
fit of Zhang and Stephens (2009). ArviZ implements it one unit at a time, at ten times the cost.
"""

import numpy as np
from scipy.special import exprel, softmax

from pymc_reparam._typing import Array

MIN_DRAW_COUNT = 25


def compute_pointwise_loo(log_likelihood: Array, relative_ess: float) -> tuple[Array, Array, Array]:
    """Return the elpd, the in-sample lpd and the Pareto k of each row of a (unit, draw) array."""
    count = log_likelihood.shape[1]
    is_long = count * relative_ess > 225
    tail_size = min(int(3 * np.sqrt(count / relative_ess) if is_long else count / 5), count - 1)
    partitioned = np.partition(log_likelihood, tail_size, axis=1)
    # The largest importance ratios belong to the smallest likelihoods.
    partitioned[:, :tail_size].sort(axis=1)
    lowest, highest = partitioned[:, :1], partitioned.max(axis=1, keepdims=True)
    with np.errstate(all="ignore"):
        lpd = np.log(np.exp(partitioned - highest).mean(axis=1)) + highest[:, 0]
        ratios = np.exp(lowest - partitioned)
        tail, cutoff = ratios[:, tail_size - 1 :: -1], ratios[:, tail_size, None]
        shape, scale = _fit_generalized_pareto(tail - cutoff)
        exponential = -np.log1p(-(np.arange(tail_size) + 0.5) / tail_size)
        quantiles = cutoff + scale[:, None] * exponential * exprel(shape[:, None] * exponential)
        smoothed = np.where(np.isfinite(quantiles), np.minimum(quantiles, 1), tail)
        # Outside the tail, each weight times its likelihood is the same constant.
        tail_terms = np.log(smoothed) + partitioned[:, tail_size - 1 :: -1] - lowest
        log_numerator = np.logaddexp(np.log(count - tail_size), np.logaddexp.reduce(tail_terms, 1))
        denominator = ratios[:, tail_size:].sum(axis=1) + smoothed.sum(axis=1)
        elpd = lowest[:, 0] + log_numerator - np.log(denominator)
    # A fit fails on ties, which are harmless unless they are ratios that underflowed.
    fallback = np.where(tail[:, 0] > 0.5, 0.0, np.inf)
    return elpd, lpd, np.where(np.isfinite(shape), shape, fallback)


def _fit_generalized_pareto(exceedances: Array) -> tuple[Array, Array]:
    """Estimate the shape and scale from ascending `exceedances`, by the profile posterior mean."""
    size = exceedances.shape[1]
    grid_size = 30 + int(np.sqrt(size))
    quartile = exceedances[:, int(size / 4 + 0.5) - 1, None]
    offsets = 1 - np.sqrt(grid_size / (np.arange(grid_size) + 0.5))
    grid = 1 / exceedances[:, -1:] + offsets / (3 * quartile)
    shapes = np.column_stack(
        [np.log1p(-theta[:, None] * exceedances).mean(axis=1) for theta in grid.T]
    )
    profile = size * (np.log(-grid / shapes) - shapes - 1)
    theta = (grid * softmax(profile, axis=1)).sum(axis=1)
    shape = np.log1p(-theta[:, None] * exceedances).mean(axis=1)
    shape[quartile[:, 0] <= exceedances[:, 0]] = np.nan
    # The reported shape is shrunk towards 0.5 by a prior with the weight of ten observations.
    return (size * shape + 5) / (size + 10), -shape / theta
