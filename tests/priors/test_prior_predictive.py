"""Prior draws follow the stated priors, whatever the coordinates."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from helpers import COORDINATES, read_fixture
from random_models import PRIORS, SCALES, create_random_case, create_random_table
from scipy import stats

import pymc_reparam as pr
from pymc_reparam.graph.density import LogDensity

FALSE_POSITIVE_RATE = 1e-5


def draw_from_prior(model, names, draws=600):
    options = {"random_seed": 1, "compile_kwargs": {"mode": "FAST_COMPILE"}}
    prior = pm.sample_prior_predictive(draws, model=model, var_names=names, **options).prior
    return [prior[name].values[0] for name in names]


def has_distribution(draws, distribution):
    return stats.kstest(draws, distribution.cdf).pvalue > FALSE_POSITIVE_RATE


@pytest.mark.parametrize("coordinates", COORDINATES)
@pytest.mark.parametrize("seed", range(4))
def test_coefficients_follow_priors_on_mixed_scales(seed, coordinates):
    rng = np.random.default_rng(seed)
    table = create_random_table(rng, "gaussian")
    selected = [(PRIORS[rng.integers(len(PRIORS))], str(rng.choice(SCALES))) for _ in range(4)]
    terms = ["Intercept", "x", "z", "x:z"]
    priors = {
        t: pr.Prior(name, on, **parameters)
        for t, ((name, parameters, _), on) in zip(terms, selected)
    }
    [beta] = draw_from_prior(
        pr.regression("y ~ x * z", table, priors=priors, coordinates=coordinates), ["beta"]
    )

    x, z, y = table.x, table.z, table.y
    centred = beta @ np.kron([[1, 0], [z.mean(), 1]], [[1, 0], [x.mean(), 1]])
    standardized = (
        (centred - [y.mean(), 0, 0, 0]) * [1, x.std(), z.std(), x.std() * z.std()] / y.std()
    )
    on = {"original": beta, "centered": centred, "standardized": standardized}
    for j, ((_, _, distribution), scale) in enumerate(selected):
        assert has_distribution(on[scale][:, j], distribution), (terms[j], scale)


@pytest.mark.parametrize("coordinates", ["raw", "whitened"])
def test_default_is_normal_on_each_orthonormal_direction(coordinates):
    table = create_random_table(np.random.default_rng(0), "gaussian")
    model = pr.regression("y ~ x + I(x**2)", table, coordinates=coordinates)
    beta, sigma = draw_from_prior(model, ["beta", "sigma"])
    design = np.column_stack([table.x, table.x**2])
    triangle = np.linalg.qr((design - design.mean(axis=0)) / np.sqrt(len(table)), mode="r")
    for direction in (beta[:, 1:] @ triangle.T).T:
        assert has_distribution(direction, stats.norm(0, 2.5 * table.y.std()))
    at_means = beta[:, 0] + beta[:, 1:] @ design.mean(axis=0)
    assert has_distribution(at_means, stats.norm(table.y.mean(), 2.5 * table.y.std()))
    assert has_distribution(sigma, stats.expon(0, table.y.std()))


def test_terms_without_a_prior_keep_their_marginal():
    table = create_random_table(np.random.default_rng(0), "poisson")
    model = pr.regression(
        "y ~ x + I(x**2)", table, family="poisson", priors={"x": pr.Prior("Normal")}
    )
    [beta] = draw_from_prior(model, ["beta"])
    variance = np.linalg.inv(np.cov([table.x, table.x**2], ddof=0))[1, 1]
    assert has_distribution(beta[:, 2], stats.norm(0, np.sqrt(variance)))


@pytest.mark.parametrize("coordinates", ["raw", "standardized", "whitened"])
def test_hex_priors(coordinates):
    design = {"outcome": "events", "trials": "n", "factors": list("ABC"), "cluster": "site"}
    design["priors"] = {"Intercept": pr.Prior("Normal", mu=0, sigma=1)}
    model = pr.hex_factor(read_fixture("hex_trial"), coordinates=coordinates, **design)
    names = ["beta", "main_mu", "main_sigma", "two_way_mu", "two_way_sigma", "sd_site", "u_site"]
    beta, main_mu, main_sigma, two_mu, two_sigma, sd, effects = draw_from_prior(model, names)
    for standard in [
        beta[:, 0],
        (beta[:, 2] - main_mu) / main_sigma,
        (beta[:, 5] - two_mu) / two_sigma,
        beta[:, 7] / 0.3,
        main_mu / 0.4,
        two_mu / 0.4,
        effects[:, 17] / sd,
    ]:
        assert has_distribution(standard, stats.norm)
    signs = np.random.default_rng(0).choice([-1, 1], len(sd))
    for scale in (main_sigma / 0.3, two_sigma / 0.3, sd / 0.5):
        assert has_distribution(signs * scale, stats.t(3))


@pytest.mark.parametrize("coordinates", ["raw", "centered", "whitened"])
def test_correlated_effects_follow_lkj(coordinates):
    priors = {
        "sd_h": pr.Prior("HalfNormal", sigma=[1, 2, 3]),
        "corr_h": pr.Prior("LKJCorr", eta=1.5),
    }
    table = create_random_table(np.random.default_rng(0), "gaussian")
    model = pr.regression(
        "y ~ x + (x + z | h) + (1 | g)", table, priors=priors, coordinates=coordinates
    )
    sd, corr, effects = draw_from_prior(model, ["sd_h", "corr_h", "u_h"], draws=1500)
    for k in range(3):
        assert has_distribution(sd[:, k], stats.halfnorm(0, k + 1))
        assert has_distribution(corr[:, k], stats.beta(2, 2, -1, 2))
    first, _, last = (effects[:, 1] / sd).T
    assert has_distribution((last - corr[:, 1] * first) / np.sqrt(1 - corr[:, 1] ** 2), stats.norm)


@pytest.mark.parametrize("on", ["original", "centered"])
def test_double_bar_makes_the_reported_effects_independent(on):
    table = create_random_table(np.random.default_rng(0), "gaussian")
    priors = {"sd_g": pr.Prior("Uniform", on, lower=0.999, upper=1.001)}
    [effects] = draw_from_prior(pr.regression("y ~ x + (x || g)", table, priors=priors), ["u_g"])
    intercept, slope = effects.reshape(-1, 2).T
    assert stats.pearsonr(intercept, slope).pvalue > FALSE_POSITIVE_RATE
    assert stats.pearsonr(intercept + table.x.mean() * slope, slope).pvalue < FALSE_POSITIVE_RATE


@pytest.mark.parametrize("seed", range(18))
def test_forward_transform_inverts_the_backward_transform(seed):
    model = pr.regression(**create_random_case(seed, hierarchical=True))
    parts, density = model.parts, LogDensity(model, model.parts.start)
    points = density.unravel_points(
        density.start + np.random.default_rng(seed).normal(size=(3, density.size))
    )
    [z] = density.create_evaluator(
        [parts.coordinates.create_transform(parts.hyperparameters).forward(parts.parameters)]
    )(*points.values())
    np.testing.assert_allclose(z, points["beta_whitened"], atol=1e-7)


def test_default_cutpoints_have_lognormal_gaps():
    table = create_random_table(np.random.default_rng(0), "ordinal")
    [cutpoints] = draw_from_prior(pr.regression("y ~ x", table, family="ordinal"), ["cutpoints"])
    for gaps in np.diff(cutpoints).T:
        assert has_distribution(np.log(gaps), stats.norm(np.log(8 / 3), 2))


def test_priors_of_a_parameter_formula_follow_their_keys():
    table = create_random_table(np.random.default_rng(0), "gaussian")
    priors = {
        "sigma_beta[Intercept]": pr.Prior("Normal", "standardized", mu=0, sigma=0.1),
        "sigma_beta[x]": pr.Prior("Laplace", mu=0.1, b=0.01),
        "sigma_beta": pr.Prior("Normal", mu=-0.3, sigma=0.02),
    }
    model = pr.regression("y ~ x", table, formulas={"sigma": "~ x + z"}, priors=priors)
    [beta] = draw_from_prior(model, ["sigma_beta"])
    at_means = beta @ [1, table.x.mean(), table.z.mean()]
    assert has_distribution(at_means, stats.norm(np.log(table.y.std()), 0.1))
    assert has_distribution(beta[:, 1], stats.laplace(0.1, 0.01))
    assert has_distribution(beta[:, 2], stats.norm(-0.3, 0.02))


def test_poisson_defaults_do_not_overflow():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(200, 4)) * [1, 1e3, 1e-3, 50] + 100, columns=list("abcd"))
    table = table.assign(y=rng.poisson(20, 200), g=np.arange(200) % 10)
    model = pr.regression("y ~ a + b + c + d + (1 | g)", table, family="poisson")
    draws = pm.sample_prior_predictive(500, model=model, random_seed=1)
    assert draws.prior_predictive["y"].shape == (1, 500, 200)
    assert draws.prior_predictive["y"].min() >= 0
