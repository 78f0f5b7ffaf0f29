"""Simulation-based calibration: a truth drawn from the prior has a uniform posterior rank."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
from helpers import compute_rank_p_value
from scipy import special, stats

import pymc_reparam as pr
from pymc_reparam.transforms.whitening import WhiteningTransform

pytestmark = pytest.mark.slow
SIGNIFICANCE_LEVEL = 1e-3
# Drawn with NumPy, so that the package's families are on one side of the comparison only.
OUTCOMES = {
    "gaussian": (["sigma"], lambda rng, eta, sigma: rng.normal(eta, sigma)),
    "student_t": (["sigma", "nu"], lambda rng, eta, s, nu: eta + s * rng.standard_t(nu, len(eta))),
    "bernoulli": ([], lambda rng, eta: rng.binomial(1, special.expit(eta))),
    "binomial": ([], lambda rng, eta: rng.binomial(5, special.expit(eta))),
    "poisson": ([], lambda rng, eta: rng.poisson(np.exp(eta))),
    "negative_binomial": (
        ["alpha"],
        lambda rng, eta, alpha: rng.negative_binomial(alpha, alpha / (alpha + np.exp(eta))),
    ),
}
LOG_MEANS = {"sigma": 0.0, "nu": 2.0, "alpha": 1.0}
COEFFICIENT_PRIORS = {
    "Intercept": pr.Prior("Normal", mu=0.3, sigma=0.5),
    "x": pr.Prior("Laplace", mu=-0.1, b=0.2),
}


def attach_truth(table, truth):
    table.attrs["truth"] = truth
    return table


def draw_linear_predictor(rng, x):
    a, b = rng.normal(0.3, 0.5), rng.laplace(-0.1, 0.2)
    return a + b * x, {"beta[Intercept]": a, "beta[x]": b}


def create_log_normal_prior(name):
    return pr.Prior("LogNormal", mu=LOG_MEANS[name], sigma=0.5)


def compute_p_value(simulate_table, build_model, replicates):
    """Of the least uniform variable, corrected for their number."""
    study = pr.run_study(
        simulate_table, {"m": build_model}, replicates=replicates, draws=250, cores=1, random_seed=1
    )
    assert study["error"].isna().all()
    ranks = study.dropna(subset="truth").groupby("variable")["truth_rank"]
    assert ranks.ngroups == len(simulate_table(np.random.default_rng(0)).attrs["truth"])
    return ranks.ngroups * ranks.agg(lambda rank: stats.kstest(rank, "uniform").pvalue).min()


def compute_family_p_value(family, rows, replicates=100):
    parameters, draw = OUTCOMES[family]

    def simulate_table(rng):
        x = rng.normal(1, 1, rows)
        eta, truth = draw_linear_predictor(rng, x)
        values = {name: rng.lognormal(LOG_MEANS[name], 0.5) for name in parameters}
        table = pd.DataFrame({"x": x, "n": 5, "y": draw(rng, eta, *values.values())})
        return attach_truth(table, truth | values)

    priors = COEFFICIENT_PRIORS | {name: create_log_normal_prior(name) for name in parameters}
    trials = "n" if family == "binomial" else None
    build_model = partial(pr.regression, "y ~ x", family=family, priors=priors, trials=trials)
    return compute_p_value(simulate_table, build_model, replicates)


@pytest.mark.parametrize("family", OUTCOMES)
def test_families(family):
    assert (
        compute_family_p_value(family, rows=6 if family == "gaussian" else 30) > SIGNIFICANCE_LEVEL
    )


def test_a_missing_jacobian_is_detected(monkeypatch):
    # The Jacobian goes as sigma squared only where the rows outweigh the coefficients' priors,
    # and that moves sigma only where the rows are few.
    monkeypatch.setitem(LOG_MEANS, "sigma", -3.0)
    assert compute_family_p_value("gaussian", rows=4) > SIGNIFICANCE_LEVEL
    backward = WhiteningTransform.backward

    def omit_jacobian(*arguments):
        return replace(backward(*arguments), log_jac_det=0.0)

    monkeypatch.setattr(WhiteningTransform, "backward", omit_jacobian)
    assert compute_family_p_value("gaussian", rows=4) < SIGNIFICANCE_LEVEL


def test_hex_factor():
    def simulate_table(rng):
        truth, beta = {}, {"Intercept": rng.normal(), "A:B:C": rng.normal(0, 0.3)}
        for key, terms in {"main": ["A", "B", "C"], "two_way": ["A:B", "A:C", "B:C"]}.items():
            mu, sigma = rng.normal(0, 0.4), 0.3 * abs(rng.standard_t(3))
            truth |= {f"{key}_mu": mu, f"{key}_sigma": sigma}
            beta |= dict(zip(terms, rng.normal(mu, sigma, 3)))
        variance = (0.5 * rng.standard_t(3)) ** 2
        table = pr.simulate_cluster_trial(
            beta, clusters=24, icc=variance / (variance + np.pi**2 / 3), random_seed=rng
        )
        return attach_truth(table, table.attrs["truth"] | truth)

    build_model = partial(pr.hex_factor, outcome="Y", factors=["A", "B", "C"], cluster="cluster")
    assert compute_p_value(simulate_table, build_model, 80) > SIGNIFICANCE_LEVEL


def test_correlated_slopes():
    def simulate_table(rng):
        g, x = np.repeat(np.arange(10), 6), rng.normal(1, 1, 60)
        eta, truth = draw_linear_predictor(rng, x)
        sds, sigma = rng.lognormal(0, 0.5, 2), rng.lognormal(0, 0.5)
        r, z = 2 * rng.beta(2, 2) - 1, rng.normal(size=(2, 10))
        u = sds[:, None] * [z[0], r * z[0] + np.sqrt(1 - r**2) * z[1]]
        truth |= {"sd_g[Intercept]": sds[0], "sd_g[x]": sds[1], "corr_g[Intercept, x]": r}
        table = pd.DataFrame({"g": g, "x": x, "y": rng.normal(eta + u[0, g] + u[1, g] * x, sigma)})
        return attach_truth(table, truth | {"sigma": sigma})

    scales = {"sigma": create_log_normal_prior("sigma"), "sd_g": create_log_normal_prior("sigma")}
    priors = COEFFICIENT_PRIORS | scales | {"corr_g": pr.Prior("LKJCorr", eta=2)}
    build_model = partial(pr.regression, "y ~ x + (x | g)", priors=priors)
    assert compute_p_value(simulate_table, build_model, 80) > SIGNIFICANCE_LEVEL


@pytest.mark.filterwarnings("ignore::pymc_reparam.ModelWarning")
@pytest.mark.filterwarnings("ignore::pymc_reparam.SamplingWarning")
def test_hmc_with_levels_without_events():
    """Each chain's last draw is one of 31 independent ones, among which the truth is ranked."""
    rng, levels = np.random.default_rng(1), np.arange(16) % 8
    priors = {"coefficients": pr.Prior("Normal", mu=0, sigma=1.2)}
    options = {"sampler": "hmc", "chains": 31, "draws": 8, "cores": 1, "progressbar": False}
    truths, draws = rng.normal(0, 1.2, (1000, 9)), []
    for truth in truths:
        table = {"f": levels, "x": rng.normal(0, 0.5, len(levels))}
        table["y"] = rng.poisson(np.exp(truth[levels] + truth[8] * table["x"]))
        model = pr.regression("y ~ 0 + C(f) + x", table, family="poisson", priors=priors)
        draws.append(pr.sample(model, random_seed=rng, **options).posterior["beta"].values[:, -1])
    draws = np.array(draws)
    assert compute_rank_p_value(truths, draws) > SIGNIFICANCE_LEVEL
    means = draws.mean(axis=1, keepdims=True)
    for factor in (0.9, 1.1):
        assert compute_rank_p_value(truths, means + factor * (draws - means)) < SIGNIFICANCE_LEVEL
