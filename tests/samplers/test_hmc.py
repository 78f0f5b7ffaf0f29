"""Split Hamiltonian Monte Carlo, against posteriors that are known exactly."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from helpers import MAX_Z_SCORE, assert_moments_match, compute_moments, sample_posterior
from scipy import stats
from scipy.special import digamma, polygamma

import pymc_reparam as pr
from pymc_reparam.model.target import create_target
from pymc_reparam.samplers import hmc
from pymc_reparam.samplers.selection import select_sampler

FLAT = {"coefficients": pr.Prior("Flat")}


def test_many_skewed_levels_have_their_exact_posterior():
    counts = 6 + np.random.default_rng(0).poisson(4, 120)
    data = {"y": counts, "f": np.arange(120)}
    model = pr.regression("y ~ 0 + C(f)", data, family="poisson", priors=FLAT)
    idata = sample_posterior(model, sampler="hmc")
    actual = compute_moments(idata, ["beta"])
    # Under a flat prior on its logarithm, each rate has a Gamma posterior.
    exact = {"mean": digamma(counts), "sd": polygamma(1, counts) ** 0.5}
    assert_moments_match(actual, pd.DataFrame(exact, actual.index))
    # Pooling the levels detects an error in the tails that no single level would.
    ranks = stats.gamma.cdf(np.exp(idata.posterior["beta"].values), counts)
    for probability in (0.01, 0.5, 0.99):
        fractions = (ranks < probability).reshape(40, -1).mean(axis=1)
        assert abs(fractions.mean() - probability) < MAX_Z_SCORE * stats.sem(fractions)


def test_auto_selects_it_if_no_map_of_single_coordinates_removes_the_skew():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(150, 60))).add_prefix("x").assign(y=rng.poisson(4, 150))
    model = pr.regression("y ~ .", table, family="poisson")
    assert next(select_sampler(create_target(model))).sampler is hmc


def test_an_unwhitened_scale_has_its_exact_posterior():
    rng, levels = np.random.default_rng(0), np.arange(120) % 30
    outcome = rng.normal(levels)
    priors = FLAT | {"sigma": pr.Prior("HalfFlat")}
    model = pr.regression("y ~ 0 + C(f)", {"y": outcome, "f": levels}, priors=priors)
    actual = compute_moments(sample_posterior(model, sampler="hmc"), ["sigma"])
    squares = np.sum((outcome - (np.bincount(levels, outcome) / 4)[levels]) ** 2)
    exact = stats.gengamma((120 - 30 - 1) / 2, -2, scale=np.sqrt(squares / 2))
    assert_moments_match(actual, pd.DataFrame({"mean": exact.mean(), "sd": exact.std()}, ["sigma"]))


def test_levels_without_events_have_their_exact_posterior():
    counts, priors = np.arange(40) % 8, {"coefficients": pr.Prior("Normal", mu=0, sigma=4)}
    with pytest.warns(pr.ModelWarning, match="Separation"):
        model = pr.regression(
            "y ~ 0 + C(f)", {"y": counts, "f": np.arange(40)}, family="poisson", priors=priors
        )
    idata = sample_posterior(model)
    assert idata.posterior.attrs["sampler"] == "hmc"
    grid = np.linspace(-25, 6, 3101)
    weights = stats.poisson.pmf(counts[:, None], np.exp(grid)) * stats.norm.pdf(grid, 0, 4)
    weights /= weights.sum(axis=1, keepdims=True)
    exact = {"mean": weights @ grid, "sd": np.sqrt(weights @ grid**2 - (weights @ grid) ** 2)}
    actual = compute_moments(idata, ["beta"])
    assert_moments_match(actual, pd.DataFrame(exact, actual.index))


def test_other_models_are_refused():
    with pm.Model() as plain:
        pm.Normal("x")
    grouped = pr.regression("y ~ 1 + (1 | g)", {"y": [1, 3, 2, 5, 4, 7], "g": [0, 0, 1, 1, 2, 2]})
    for model in (plain, grouped):
        with pytest.raises(ValueError, match="sampler='hmc' needs a builder's model"):
            sample_posterior(model, sampler="hmc")
