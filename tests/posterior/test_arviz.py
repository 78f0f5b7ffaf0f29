import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from arviz_stats.base import array_stats
from helpers import COORDINATES, MAX_Z_SCORE, NO_COMPILE, sample_posterior, sample_prior
from scipy import stats

import pymc_reparam as pr

# ArviZ still reads an attribute that xarray has deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:DataTree.ds is deprecated")

PRIORS = {
    "Intercept": pr.Prior("Normal", mu=1, sigma=2),
    "x": pr.Prior("StudentT", nu=4, mu=0.5, sigma=0.1),
    "sigma": pr.Prior("HalfNormal", sigma=3),
}
DRAWS = {"draws": 500, "sampler": "independence"}


@pytest.fixture(scope="module")
def table():
    rng, x = np.random.default_rng(4), np.tile([1.0, 2, 3, 4], 10)
    y = np.round(2 + 0.3 * x + rng.normal(size=40))
    return pd.DataFrame({"x": x, "y": y, "g": np.arange(40) % 5})


def sample_with_likelihood(model):
    return pm.compute_log_likelihood(sample_posterior(model, **DRAWS), model=model, **NO_COMPILE)


@pytest.fixture(scope="module")
def handwritten_fit(table):
    with pm.Model() as model:
        mean = pm.Normal("a", 1, 2) + pm.StudentT("b", 4, mu=0.5, sigma=0.1) * table.x.values
        pm.Normal("y", mean, pm.HalfNormal("sigma", 3), observed=table.y.values)
    return sample_with_likelihood(model)


@pytest.fixture(scope="module")
def fits(table):
    models = [pr.regression("y ~ x", table, priors=PRIORS, coordinates=c) for c in COORDINATES]
    return {
        c: pr.compute_log_prior(m, sample_with_likelihood(m)) for c, m in zip(COORDINATES, models)
    }


def compute_elpd_and_mcse(idata):
    """The error by the delta method: each row's elpd is minus the log of a mean of 1 / p."""
    ratios = np.exp(-idata.log_likelihood.y.values)
    influence = (ratios / ratios.mean(axis=(0, 1))).sum(axis=2)
    return az.loo(idata).elpd, array_stats.mcse(influence)


@pytest.mark.parametrize("coordinates", COORDINATES)
def test_loo_equals_that_of_a_model_written_by_hand(table, fits, handwritten_fit, coordinates):
    assert fits[coordinates].log_likelihood.y.shape[2:] == (len(table),)
    (actual, error), (expected, expected_error) = map(
        compute_elpd_and_mcse, (fits[coordinates], handwritten_fit)
    )
    assert abs(actual - expected) < MAX_Z_SCORE * np.hypot(error, expected_error)


def test_compare_prefers_the_model_with_the_right_slope(table, fits):
    wrong = pr.regression("y ~ x", table, priors={"x": pr.Prior("Normal", mu=-1, sigma=0.01)})
    ranking = az.compare({"wrong": sample_with_likelihood(wrong), "right": fits["whitened"]})
    assert list(ranking.index) == ["right", "wrong"]


@pytest.mark.parametrize("coordinates", COORDINATES)
def test_the_log_prior_is_that_of_the_stated_priors(fits, coordinates):
    draws, actual = fits[coordinates].posterior, fits[coordinates].log_prior
    np.testing.assert_allclose(actual.beta[..., 0], stats.norm(1, 2).logpdf(draws.beta[..., 0]))
    np.testing.assert_allclose(actual.beta[..., 1], stats.t(4, 0.5, 0.1).logpdf(draws.beta[..., 1]))
    np.testing.assert_allclose(actual.sigma, stats.halfnorm(0, 3).logpdf(draws.sigma))


def test_prior_sensitivity_agrees_across_coordinates(fits):
    def compute_chain_sensitivities(idata):
        chains = [idata.isel(chain=[c], missing_dims="ignore") for c in range(4)]
        return [az.psense(c, var_names="beta", group="prior").beta.values[1] for c in chains]

    actual = np.array([compute_chain_sensitivities(idata) for idata in fits.values()])
    assert stats.f_oneway(*actual).pvalue > 2 * stats.norm.sf(MAX_Z_SCORE)
    assert actual.min() > 0.05


@pytest.mark.parametrize("coordinates", ["raw", "whitened"])
def test_the_log_prior_of_pooled_priors_groups_and_additions(table, coordinates):
    pooled = pr.Prior("Normal", mu=pr.Prior("Normal", mu=1), sigma=pr.Prior("HalfNormal"))
    priors = PRIORS | {"x": pooled, "sd_g": pr.Prior("Exponential", lam=2)}
    with pr.regression("y ~ x + (1 | g)", table, priors=priors, coordinates=coordinates) as model:
        pm.Normal("extra", model["sigma"], shape=2)
    idata = sample_prior(model, 10)
    idata["posterior"] = draws = idata.prior.to_dataset()
    actual = pr.compute_log_prior(model, idata).log_prior
    assert set(actual) == {"beta", "sigma", "x_mu", "x_sigma", "sd_g", "extra"}
    slope = stats.norm(draws.x_mu, draws.x_sigma).logpdf(draws.beta[..., 1])
    np.testing.assert_allclose(actual.beta[..., 1], slope)
    np.testing.assert_allclose(actual.x_mu, stats.norm(1).logpdf(draws.x_mu))
    np.testing.assert_allclose(actual.sd_g, stats.expon(0, 0.5).logpdf(draws.sd_g))
    np.testing.assert_allclose(actual.extra, stats.norm.logpdf(draws.extra - draws.sigma).sum(2))


def test_posterior_predictive_checks_are_on_the_scale_of_the_outcome(table, fits):
    model, idata = pr.regression("y ~ x", table, priors=PRIORS), fits["whitened"].copy()
    pm.sample_posterior_predictive(
        idata, model, extend_inferencedata=True, random_seed=1, **NO_COMPILE
    )
    noise = (idata.posterior_predictive.y - pr.predict(model, idata, table)) / idata.posterior.sigma
    assert stats.kstest(noise.values.ravel(), "norm").pvalue > 2 * stats.norm.sf(MAX_Z_SCORE)
    assert az.loo_pit(idata).y.shape == (len(table),)
