"""The simplified log density against PyMC's own graph."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pytensor.graph.traversal import ancestors
from scipy import special, stats

from pymc_reparam.graph.batched import BatchedFunction
from pymc_reparam.graph.density import compute_initial_values
from pymc_reparam.graph.terms import LogpTerms

RNG = np.random.default_rng(0)
ROW_COUNT = 300
X = RNG.normal(size=ROW_COUNT).round(1)
GROUP, COUNT = RNG.integers(4, size=ROW_COUNT), RNG.poisson(1.5, ROW_COUNT)
REAL = RNG.normal(size=ROW_COUNT)
POSITIVE, BINARY = np.exp(REAL), COUNT % 2
ORDERED = pm.distributions.transforms.ordered


def create_cutpoints():
    return pm.Normal("cutpoints", [-1, 0, 1], transform=ORDERED)


def create_covariance_factor():
    sd_prior = pm.Exponential.dist(1)
    return pm.LKJCholeskyCov("chol", n=2, eta=2, sd_dist=sd_prior)[0]


def add_observed(distribution, values, *arguments, **parameters):
    return distribution("y", *arguments, observed=values, **parameters)


# Each takes a linear predictor and a positive scalar.
LIKELIHOODS = {
    "normal": lambda eta, s: add_observed(pm.Normal, REAL, eta, s),
    "normal_data": lambda eta, s: add_observed(pm.Normal, pm.Data("outcome", REAL), eta, tau=s),
    "heteroscedastic": lambda eta, s: add_observed(pm.Normal, REAL, s, pt.exp(eta)),
    "student_t": lambda eta, s: add_observed(pm.StudentT, REAL, 1 + s, mu=eta, sigma=s),
    "skew_normal": lambda eta, s: add_observed(pm.SkewNormal, REAL, s, eta, 2),
    "lognormal": lambda eta, s: add_observed(pm.LogNormal, POSITIVE, eta, s),
    "gamma": lambda eta, s: add_observed(pm.Gamma, POSITIVE, s, s / pt.exp(eta)),
    "beta": lambda eta, s: add_observed(pm.Beta, special.expit(REAL), mu=pt.sigmoid(eta), nu=s),
    "logit": lambda eta, s: add_observed(pm.Bernoulli, BINARY, logit_p=eta),
    "manual_logit": lambda eta, s: add_observed(pm.Bernoulli, BINARY, 1 / (1 + pt.exp(-eta))),
    "probit": lambda eta, s: add_observed(pm.Bernoulli, BINARY, pm.math.invprobit(eta)),
    "cloglog": lambda eta, s: add_observed(pm.Bernoulli, BINARY, 1 - pt.exp(-pt.exp(eta - 1))),
    "unbounded_probability": lambda eta, s: add_observed(pm.Bernoulli, BINARY, 0.5 + eta / 4),
    "binomial": lambda eta, s: add_observed(pm.Binomial, COUNT, COUNT + GROUP, logit_p=eta),
    "beta_binomial": lambda eta, s: add_observed(pm.BetaBinomial, COUNT, pt.exp(eta), s, 9),
    "poisson": lambda eta, s: add_observed(pm.Poisson, COUNT, COUNT * pt.exp(eta)),
    "zero_rate": lambda eta, s: add_observed(pm.Poisson, 0 * COUNT, pt.maximum(eta, 0)),
    "negative_binomial": lambda eta, s: add_observed(pm.NegativeBinomial, COUNT, pt.exp(eta), s),
    "zero_inflated": lambda eta, s: add_observed(pm.ZeroInflatedPoisson, COUNT, pt.sigmoid(eta), s),
    "zero_inflated_scalar": lambda eta, s: add_observed(
        pm.ZeroInflatedNegativeBinomial, COUNT, pm.Beta("psi", 2, 2), pt.exp(eta), s
    ),
    "hurdle": lambda eta, s: add_observed(pm.HurdleGamma, POSITIVE * BINARY, pt.sigmoid(eta), s, 2),
    "hurdle_count": lambda eta, s: add_observed(pm.HurdlePoisson, COUNT, 0.7, pt.exp(eta)),
    "ordered_logit": lambda eta, s: add_observed(
        pm.OrderedLogistic, GROUP, eta, create_cutpoints()
    ),
    "ordered_probit": lambda eta, s: add_observed(pm.OrderedProbit, GROUP, eta, create_cutpoints()),
    "scaled_probit": lambda eta, s: add_observed(pm.OrderedProbit, GROUP, eta, [-1, 0, 1], 1 + s),
    "unsorted_cutpoints": lambda eta, s: add_observed(
        pm.OrderedLogistic, GROUP, eta, pm.Normal("cutpoints", [-0.5, 0, 0.5])
    ),
    "softmax": lambda eta, s: add_observed(
        pm.Categorical, GROUP, logit_p=pt.stack([0 * eta, eta, s * X, -eta], axis=1)
    ),
    "multinomial": lambda eta, s: add_observed(
        pm.Multinomial, np.eye(4)[GROUP] * 2, 2, pm.Dirichlet("p", s * np.ones(4))
    ),
    "mixture": lambda eta, s: add_observed(
        pm.Mixture, REAL, pm.Dirichlet("w", [1, 1]), [pm.Normal.dist(eta), pm.Laplace.dist(0, s)]
    ),
    "normal_mixture": lambda eta, s: add_observed(
        pm.NormalMixture, REAL.round(), pm.Dirichlet("w", [1, 1, 1]), create_cutpoints(), s
    ),
    "tobit": lambda eta, s: add_observed(
        pm.Censored, REAL.clip(0, 1), pm.Normal.dist(eta, s), 0, 1
    ),
    "weibull": lambda eta, s: add_observed(
        pm.Censored, POSITIVE.clip(0, 2), pm.Weibull.dist(s, pt.exp(eta)), None, 2
    ),
    "truncated": lambda eta, s: add_observed(pm.TruncatedNormal, POSITIVE, eta, s, lower=0),
    "uniform": lambda eta, s: add_observed(
        pm.Uniform, REAL / 4, -pm.Uniform("bound", 0, 3 * s), 5 + eta
    ),
    "multivariate": lambda eta, s: add_observed(
        pm.MvNormal, np.c_[REAL, X], eta[:, None] * [1, 2], chol=create_covariance_factor()
    ),
    "autoregression": lambda eta, s: add_observed(
        pm.AR, REAL, pm.Normal("rho", shape=2), s, init_dist=pm.Normal.dist(shape=2)
    ),
    "random_walk": lambda eta, s: pm.GaussianRandomWalk(
        "walk", 0.1, s, init_dist=pm.Normal.dist(), shape=60
    ),
    "custom": lambda eta, s: add_observed(
        pm.CustomDist, POSITIVE, eta, dist=lambda mu, size: pt.exp(pm.Logistic.dist(mu, size=size))
    ),
    "potential": lambda eta, s: pm.Potential(
        "weighted", -COUNT * s * pt.log(pt.exp(eta[:, None] * [1, 2]).sum(axis=1))
    ),
}


def build_model(name):
    with pm.Model() as model:
        effects = pm.ZeroSumNormal("effects", pm.HalfNormal("sd"), shape=4)
        eta = pm.Normal("a") + pm.Normal("b") * pm.Data("x", X)
        LIKELIHOODS[name](eta + effects[GROUP] if len(name) % 2 else eta, pm.HalfNormal("s"))
    return model


def build_simplified(model):
    terms = LogpTerms(model, compute_initial_values(model))
    return terms, pt.add(*terms.sums.values())


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_simplified_density_equals_the_density_of_pymc(name):
    model = build_model(name)
    terms, logp = build_simplified(model)
    rng = np.random.default_rng(1)
    values = [rng.normal(x, 0.4, (30, *x.shape)) for x in compute_initial_values(model).values()]
    actual, expected = BatchedFunction(model.value_vars, [logp, model.logp()])(*values)
    assert np.isfinite(expected).any()
    np.testing.assert_allclose(actual, expected, rtol=1e-9)
    np.testing.assert_allclose(terms.evaluate_original(*values), expected, rtol=1e-9)


@pytest.mark.parametrize(
    ("build_logp", "x", "expected"),
    [
        (lambda x: pm.logp(pm.Bernoulli.dist(pm.math.invlogit(x)), 0), 800, -800),
        (lambda x: pm.logp(pm.Bernoulli.dist(pt.exp(x) / (1 + pt.exp(x))), 0), 800, -800),
        (lambda x: pm.logp(pm.Poisson.dist(pt.exp(x)), 1), -800, -800),
        (lambda x: pm.logp(pm.Categorical.dist(logit_p=x * [0, 1]), 0), 800, -800),
        (lambda x: pt.log(pt.erfc(x)), 40, np.log(2) + stats.norm.logsf(40 * np.sqrt(2))),
        (lambda x: pt.log(1 - pt.exp(x)), -1e-20, np.log(1e-20)),
        (lambda x: pt.log(pt.exp(x) + pt.exp(2 * x)), 800, 1600),
    ],
)
def test_extreme_values_keep_their_precision(build_logp, x, expected):
    with pm.Model() as model:
        pm.Potential("term", build_logp(pm.Flat("x")))
    [actual] = BatchedFunction(model.value_vars, [build_simplified(model)[1]]).evaluate_point(
        1.0 * x
    )
    assert actual == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("name", ["normal", "logit", "negative_binomial", "ordered_logit", "tobit"])
def test_identical_rows_are_evaluated_once(name):
    with pm.Model() as model:
        LIKELIHOODS[name](pm.Normal("a") + pm.Normal("b") * (X > 0), pm.HalfNormal("s"))
    logp = build_simplified(model)[1]
    # Only the uncensored rows of the Tobit model are distinct, and they have sufficient statistics.
    assert max(np.prod(getattr(var.type, "shape", ())) for var in ancestors([logp])) < 48


def test_value_dependent_shapes_are_detected():
    with pm.Model() as model:
        x = pm.Normal("x", shape=3)
        assert LogpTerms(model, compute_initial_values(model)).has_static_shapes
        pm.Potential("count", x[x < 0].shape[0])
        assert not LogpTerms(model, compute_initial_values(model)).has_static_shapes
