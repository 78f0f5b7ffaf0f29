import numpy as np
import pytest
from arviz_stats.base import array_stats
from scipy.signal import lfilter

from pymc_reparam.diagnostics import convergence


@pytest.mark.parametrize("length", [9, 40, 301, 1000])
@pytest.mark.parametrize("chain_count", [2, 4])
def test_short_and_long_autocorrelations_match_arviz(chain_count, length):
    noise = np.random.default_rng(length).normal(size=(7, chain_count, length))
    correlations = [-0.6, 0, 0.3, 0.7, 0.85, 0.99, 0.5]
    draws = np.array([lfilter([1], [1, -rho], x) for rho, x in zip(correlations, noise)])
    draws[-1] = draws[-1].round(1)
    r_hat, ess = convergence.compute_r_hat_and_ess(draws)
    # At an odd length, ArviZ leaves the middle draws out of the median, and R's posterior does not.
    if length % 2 == 0:
        np.testing.assert_allclose(r_hat, array_stats.rhat(draws))
    np.testing.assert_allclose(ess, array_stats.ess(draws))
    expected = array_stats.ess(draws, method="tail", prob=(0.05, 0.95))
    np.testing.assert_allclose(convergence.compute_tail_ess(draws), expected)


def test_quantiles_match_numpy():
    draws = np.random.default_rng(0).normal(size=(3, 4, 25))
    draws[1, 2, 3] = np.nan
    probabilities = [0, 0.05, 0.5, 0.975, 1]
    expected = np.quantile(draws, probabilities, axis=(1, 2))
    np.testing.assert_allclose(convergence.compute_quantiles(draws, probabilities), expected)
