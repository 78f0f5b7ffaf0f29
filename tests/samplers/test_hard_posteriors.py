"""`auto` where an independence sampler is easily wrong, against quadrature written with SciPy."""

import warnings

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from helpers import MAX_Z_SCORE, assert_moments_match, compute_moments, sample_posterior
from scipy import stats
from scipy.special import log_expit, logsumexp

import pymc_reparam as pr
from pymc_reparam.diagnostics.convergence import flatten_variables


def create_grid(*axes):
    return [axis.ravel() for axis in np.meshgrid(*axes, indexing="ij")]


def assert_matches_quadrature(idata, log_density, values):
    """Means, sds, and the mass in each 1% tail."""
    weights = np.exp(log_density - logsumexp(log_density))
    means = {label: weights @ x for label, x in values.items()}
    sds = {label: np.sqrt(weights @ (x - means[label]) ** 2) for label, x in values.items()}
    assert_moments_match(compute_moments(idata), pd.DataFrame({"mean": means, "sd": sds}))
    labels, draws = flatten_variables(idata.posterior.dataset, list(idata.posterior.data_vars))
    ess = pr.summary(idata).ess_tail
    for label, x in values.items():
        nodes, cell = np.unique(x, return_inverse=True)
        below = np.bincount(cell, weights).cumsum()
        for i in np.searchsorted(below, [0.01, 0.99]):
            found = (draws[labels.index(label)] < (nodes[i] + nodes[i + 1]) / 2).mean()
            assert abs(found - below[i]) < MAX_Z_SCORE * np.sqrt(
                below[i] * (1 - below[i]) / ess[label]
            )


def sample_logistic(x, y, priors):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", pr.ModelWarning)
        model = pr.regression("y ~ x", {"x": x, "y": y}, family="bernoulli", priors=priors)
    return sample_posterior(model, draws=5000)


def compute_bernoulli_logp(x, y, a, b):
    cells, counts = np.unique(np.column_stack([x, y]), axis=0, return_counts=True)
    return sum(n * log_expit((2 * yi - 1) * (a + b * xi)) for (xi, yi), n in zip(cells, counts))


@pytest.mark.parametrize(
    ("prior", "distribution"),
    [
        (pr.Prior("Normal", mu=0, sigma=20), stats.norm(0, 20)),
        (pr.Prior("StudentT", nu=7, mu=0, sigma=2.5), stats.t(7, 0, 2.5)),
    ],
)
def test_complete_separation(prior, distribution):
    x = np.linspace(-2, 2, 20) + 0.5
    idata = sample_logistic(
        x, x > 0.5, {"Intercept": pr.Prior("Normal", mu=0, sigma=5), "x": prior}
    )
    a, b = create_grid(np.linspace(-30, 15, 400), np.linspace(-2, 120, 1500))
    log_density = (
        compute_bernoulli_logp(x, x > 0.5, a, b)
        + stats.norm.logpdf(a, 0, 5)
        + distribution.logpdf(b)
    )
    assert_matches_quadrature(idata, log_density, {"beta[Intercept]": a, "beta[x]": b})


@pytest.mark.parametrize("events", [[0, 2, 4], [0, 1, 2]])
def test_three_events_in_500_rows(events):
    x, y = np.arange(500) % 2, np.isin(np.arange(500), events)
    idata = sample_logistic(
        x, y, dict.fromkeys(["Intercept", "x"], pr.Prior("Normal", mu=0, sigma=10))
    )
    a, b = create_grid(np.linspace(-16, 0, 600), np.linspace(-60, 12, 1000))
    log_density = (
        compute_bernoulli_logp(x, y, a, b)
        + stats.norm.logpdf(a, 0, 10)
        + stats.norm.logpdf(b, 0, 10)
    )
    assert_matches_quadrature(idata, log_density, {"beta[Intercept]": a, "beta[x]": b})


def test_five_rows_with_three_predictors():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(5, 4)), columns=list("abcy"))
    idata = sample_posterior(pr.regression("y ~ a + b + c", table), draws=5000)
    # Under the default priors the coefficients integrate out in closed form.
    design, y, unit = (
        (table - table.mean())[list("abc")].to_numpy(),
        table.y - table.y.mean(),
        table.y.std(),
    )
    prior = (2.5 * unit) ** 2 * 5 * np.linalg.inv(design.T @ design)
    sigma = np.linspace(0.0005, 15, 15_000) * unit
    covariance = (
        design @ prior @ design.T + (2.5 * unit) ** 2 + sigma[:, None, None] ** 2 * np.eye(5)
    )
    solved = np.linalg.solve(covariance, y.to_numpy())
    log_density = -(np.linalg.slogdet(covariance)[1] + solved @ y.to_numpy()) / 2 - sigma / unit
    assert_matches_quadrature(idata, log_density, {"sigma": sigma})

    weights, gain = np.exp(log_density - logsumexp(log_density)), prior @ design.T
    means = solved @ gain.T
    variances = np.einsum("nii->ni", prior - gain @ np.linalg.solve(covariance, gain.T))
    sd = np.sqrt(weights @ (variances + means**2) - (weights @ means) ** 2)
    expected = pd.DataFrame({"mean": weights @ means, "sd": sd}, [f"beta[{t}]" for t in "abc"])
    assert_moments_match(compute_moments(idata), expected)


def build_two_line_model(coordinates):
    """Half of the rows lie near y = 2x, and half near y = -x."""
    rng = np.random.default_rng(0)
    x = np.tile(np.linspace(1, 2, 12), 2)
    y = x * np.repeat([2, -1], 12) + 0.05 * rng.normal(size=24)
    priors = {
        "x": pr.Prior("Normal", mu=0, sigma=5),
        "sigma": pr.Prior("LogNormal", mu=-3, sigma=0.3),
        "nu": pr.Prior("Uniform", lower=0.999, upper=1.001),
    }
    options = {"family": "student_t", "priors": priors, "coordinates": coordinates}
    return x, y, pr.regression("y ~ 0 + x", {"x": x, "y": y}, **options)


@pytest.mark.parametrize("coordinates", ["raw", "whitened"])
def test_student_t_with_two_modes(coordinates):
    x, y, model = build_two_line_model(coordinates)
    b, log_sigma = create_grid(np.linspace(-2.5, 3.5, 2400), np.linspace(-4.5, 1, 120))
    log_density = stats.norm.logpdf(b, 0, 5) + stats.norm.logpdf(log_sigma, -3, 0.3)
    log_density += sum(stats.cauchy.logpdf(yi, b * xi, np.exp(log_sigma)) for xi, yi in zip(x, y))
    assert 0.1 < np.exp(logsumexp(log_density[b > 0.5]) - logsumexp(log_density)) < 0.9
    assert_matches_quadrature(
        sample_posterior(model, draws=5000), log_density, {"beta[x]": b, "sigma": np.exp(log_sigma)}
    )


def test_robust_defaults_with_two_modes():
    rng = np.random.default_rng(0)
    y = np.repeat([0, 10], 15) + 0.05 * rng.normal(size=30)
    idata = sample_posterior(pr.robust_regression("y ~ 1", {"y": y}), draws=5000)
    near = np.sinh(np.linspace(-6.2, 6.2, 250)) * 0.04
    edges = np.unique(np.concatenate([near, 10 + near]))
    axes = (
        (edges[1:] + edges[:-1]) / 2,
        np.linspace(np.log(1e-3), 1.5, 90),
        np.linspace(-3, 5.5, 45),
    )
    (a, log_sigma, log_nu), [widths, _, _] = (
        create_grid(*axes),
        create_grid(np.diff(edges), *axes[1:]),
    )
    sigma, nu, unit = np.exp(log_sigma) * y.std(ddof=1), np.exp(log_nu), y.std(ddof=1)
    log_density = (
        stats.norm.logpdf(a, y.mean(), 10 * unit) + log_sigma + log_nu - nu / 30 + np.log(widths)
    )
    log_density += 30 * stats.t.logpdf(0, nu, 0, sigma)
    log_density -= (nu + 1) / 2 * sum(np.log1p(((yi - a) / sigma) ** 2 / nu) for yi in y)
    weights = np.exp(log_density - logsumexp(log_density))
    draws = idata.posterior["beta"].values[..., 0]
    for centre in (0, 10):
        probability = weights @ (abs(a - centre) < 1)
        assert probability > 0.05
        error = np.sqrt(probability * (1 - probability) / pr.summary(idata).ess_bulk.min())
        assert abs((abs(draws - centre) < 1).mean() - probability) < MAX_Z_SCORE * error


def test_a_heavy_tailed_prior_in_conflict_with_the_data():
    x, y = (
        np.arange(400) % 2,
        np.arange(400) % 8 < 2 + 2 * (np.arange(400) % 2) * (np.arange(400) < 330),
    )
    priors = {"Intercept": pr.Prior("Flat"), "x": pr.Prior("Cauchy", alpha=0, beta=0.002)}
    idata = sample_logistic(x, y, priors)
    a, u = create_grid(np.linspace(-2.2, 0.2, 300), np.linspace(-7, 8, 2000))
    b = 0.002 * np.sinh(u)
    log_density = compute_bernoulli_logp(x, y, a, b) - np.log(np.cosh(u))
    assert 0.1 < np.exp(logsumexp(log_density[b > 0.2]) - logsumexp(log_density)) < 0.9
    assert_matches_quadrature(idata, log_density, {"beta[Intercept]": a, "beta[x]": b})


def test_modes_made_by_a_users_potential():
    x, y = np.arange(40) % 2, np.arange(40) % 4 < 2
    priors = dict.fromkeys(["Intercept", "x"], pr.Prior("Flat"))
    with pr.regression("y ~ x", {"x": x, "y": y}, family="bernoulli", priors=priors) as model:
        pm.Potential("either_sign", -(((abs(model["beta"][1] - 0.1) - 2) / 0.1) ** 2) / 2)
    a, b = create_grid(np.linspace(-4, 4, 300), np.linspace(-3, 3, 1200))
    log_density = compute_bernoulli_logp(x, y, a, b) - ((abs(b - 0.1) - 2) / 0.1) ** 2 / 2
    assert_matches_quadrature(
        sample_posterior(model, draws=5000), log_density, {"beta[Intercept]": a, "beta[x]": b}
    )


def test_a_bounded_slope_near_zero():
    x, y = np.arange(60) % 3, np.arange(60) % 4 == 0
    idata = sample_logistic(
        x, y, {"Intercept": pr.Prior("Flat"), "x": pr.Prior("HalfNormal", sigma=1)}
    )
    a, b = create_grid(np.linspace(-5, 1.5, 400), np.arange(0.0005, 3, 0.001))
    assert_matches_quadrature(
        idata, compute_bernoulli_logp(x, y, a, b) - b**2 / 2, {"beta[Intercept]": a, "beta[x]": b}
    )


def test_a_local_sampler_warns_of_several_modes():
    with pytest.warns(pr.SamplingWarning, match="2 modes"):
        sample_posterior(build_two_line_model("whitened")[2], sampler="gibbs", draws=100, tune=100)


def test_many_sparse_binary_groups():
    """Pairs of rows: the likelihood of a pair depends only on its number of events."""
    pairs = {0: 330, 1: 90, 2: 80}
    y = np.concatenate([np.tile([k > 0, k > 1], count) for k, count in pairs.items()])
    priors = {
        "Intercept": pr.Prior("Normal", mu=0, sigma=3),
        "sd_g": pr.Prior("HalfNormal", sigma=3),
    }
    model = pr.regression(
        "y ~ (1 | g)", {"y": y, "g": np.arange(1000) // 2}, family="bernoulli", priors=priors
    )
    idata = sample_posterior(model)
    assert "quadrature_nodes" in idata.posterior.attrs
    a, sd = create_grid(np.linspace(-4.5, -0.8, 120), np.linspace(0.8, 5.5, 120))
    nodes = np.linspace(-7, 7, 141)
    eta = a[:, None] + sd[:, None] * nodes
    terms = {k: k * log_expit(eta) + (2 - k) * log_expit(-eta) - nodes**2 / 2 for k in pairs}
    log_density = (
        sum(n * logsumexp(terms[k], axis=1) for k, n in pairs.items()) - (a**2 + sd**2) / 18
    )
    assert_matches_quadrature(idata, log_density, {"beta[Intercept]": a, "sd_g": sd})

    weights, expected = np.exp(log_density - logsumexp(log_density)), {}
    for k, level in zip(pairs, (0, 330, 499)):
        probabilities = weights[:, None] * np.exp(
            terms[k] - logsumexp(terms[k], axis=1, keepdims=True)
        )
        first, second = ((probabilities * (eta - a[:, None]) ** power).sum() for power in (1, 2))
        expected[f"u_g[{level}]"] = {"mean": first, "sd": np.sqrt(second - first**2)}
    assert_moments_match(compute_moments(idata, ["u_g"]), pd.DataFrame(expected).T)


def test_two_rows_under_cauchy_priors_need_no_compilation():
    y, scales = np.array([1.2, 2.9]), {"Intercept": 10, "x": 2.5}
    priors = {key: pr.Prior("Cauchy", alpha=0, beta=scale) for key, scale in scales.items()}
    priors["sigma"] = pr.Prior("HalfCauchy", beta=2.5)
    idata = sample_posterior(pr.regression("y ~ x", {"x": [0.0, 1.0], "y": y}, priors=priors))
    assert idata.posterior.attrs["sampler"] != "nuts"
    # Given sigma and the residuals, two rows determine the coefficients; their prior is the weight.
    rng = np.random.default_rng(0)
    sigma = np.abs(2.5 * rng.standard_cauchy(400_000))
    first, second = y[:, None] - sigma * rng.standard_normal((2, len(sigma)))
    weights = stats.cauchy.pdf(first, 0, 10) * stats.cauchy.pdf(second - first, 0, 2.5)
    draws = [idata.posterior["beta"].values[..., 1], idata.posterior["sigma"].values]
    for reference, values in zip([second - first, sigma], draws):
        for probability in (0.025, 0.5, 0.975):
            quantile = np.quantile(reference, probability, weights=weights, method="inverted_cdf")
            fractions = (values < quantile).reshape(40, -1).mean(axis=1)
            assert abs(fractions.mean() - probability) < MAX_Z_SCORE * stats.sem(fractions)
