"""Each family's density, mean, distribution function and draws, against SciPy."""

from dataclasses import dataclass, replace

import numpy as np
import pytensor.tensor as pt
import pytest
from helpers import MAX_Z_SCORE
from pymc.pytensorf import find_rng_nodes, reseed_rngs
from scipy import special, stats

from pymc_reparam.families.registry import FAMILIES
from pymc_reparam.graph.batched import evaluate_constants
from pymc_reparam.model.response import get_link

NOISE = {"logit": stats.logistic, "probit": stats.norm, "cloglog": stats.gumbel_l}
CUTPOINTS = np.array([-1.5, -0.2, -0.1, 2.0])
COUNTS = [0, 1, 2, 7, 60, 5000]
POSITIVE = [1e-30, 1e-3, 0.7, 40.0, 1e6]


class Finite:
    """A distribution on 0, 1, ... with these log probabilities."""

    def __init__(self, log_probabilities):
        self.log_probabilities = np.array(log_probabilities)

    def logpmf(self, outcome):
        return self.log_probabilities[np.asarray(outcome, int)]

    def mean(self):
        return np.exp(self.log_probabilities) @ np.arange(len(self.log_probabilities))

    def cdf(self, outcome):
        return np.exp(self.log_probabilities[: int(outcome) + 1]).sum()


@dataclass
class ZeroMixture:
    """Zero with `probability`, or else a draw of `base`, which may be truncated at zero."""

    base: object
    probability: float
    is_truncated: bool

    @property
    def base_weight(self):
        return (1 - self.probability) / (self.base.sf(0) if self.is_truncated else 1)

    def logpmf(self, outcome):
        zero = self.probability + (0 if self.is_truncated else self.base_weight * self.base.cdf(0))
        positive = np.log(self.base_weight) + compute_expected_logp(self.base, outcome)
        return np.where(outcome == 0, np.log(zero), positive)

    def mean(self):
        return self.base_weight * self.base.mean()

    def cdf(self, outcome):
        return 1 - self.base_weight * self.base.sf(outcome)


def create_binomial(link, eta, trials):
    events = np.arange(trials + 1)
    log_p, log_q = NOISE[link].logcdf(eta), NOISE[link].logsf(eta)
    return Finite(np.log(special.comb(trials, events)) + events * log_p + (trials - events) * log_q)


def create_ordinal(link, eta):
    edges = np.array([-np.inf, *CUTPOINTS, np.inf]) - eta
    log_cdf, log_sf = NOISE[link].logcdf(edges), NOISE[link].logsf(edges)
    with np.errstate(all="ignore"):
        from_below = log_cdf[1:] + np.log1p(-np.exp(log_cdf[:-1] - log_cdf[1:]))
        from_above = log_sf[:-1] + np.log1p(-np.exp(log_sf[1:] - log_sf[:-1]))
    return Finite(np.where(edges[:-1] < 0, from_below, from_above))


def create_negative_binomial(eta):
    return stats.nbinom(1.7, special.expit(np.log(1.7) - eta))


def create_gamma(eta):
    return stats.gamma(2.5, scale=np.exp(eta) / 2.5)


def create_lognormal(eta):
    return stats.lognorm(0.8, scale=np.exp(eta))


def compute_beta_shapes(link, eta):
    return 6 * NOISE[link].cdf(eta), 6 * NOISE[link].sf(eta)


ARGUMENTS = {
    "sigma": 0.8,
    "nu": 3.5,
    "alpha": 1.7,
    "shape": 2.5,
    "precision": 6.0,
    "zero_probability": 0.3,
    "trials": 9.0,
    "cutpoints": CUTPOINTS,
    "category_2": 0.7,
}
STATES = {
    "ordinal": {"categories": list("abcde"), "anchor": 1},
    "categorical": {"categories": list("abc")},
}
WIDE, MODERATE = [-30, -4, 0.3, 5, 30], [-12, -3, 0.3, 4, 12]
CASES = {
    ("gaussian", "identity"): (lambda eta: stats.norm(eta, 0.8), WIDE, [-1e6, -2, 0, 30]),
    ("gaussian", "log"): (lambda eta: stats.norm(np.exp(eta), 0.8), MODERATE, [-2, 0, 30]),
    ("student_t", "identity"): (lambda eta: stats.t(3.5, eta, 0.8), WIDE, [-1e9, -2, 0, 1e5]),
    ("poisson", "log"): (lambda eta: stats.poisson(np.exp(eta)), WIDE, COUNTS),
    ("negative_binomial", "log"): (create_negative_binomial, MODERATE, COUNTS),
    ("gamma", "log"): (create_gamma, WIDE, POSITIVE),
    ("lognormal", "log"): (create_lognormal, WIDE, POSITIVE),
    ("binomial", "log"): (lambda eta: stats.binom(9, np.exp(eta)), [-30, -1, -1e-6], [0, 4, 9]),
    ("bernoulli", "identity"): (stats.bernoulli, [1e-9, 0.3, 1 - 1e-9], [0, 1]),
    ("categorical", "logit"): (
        lambda eta: Finite(special.log_softmax([0, eta, 0.7])),
        [-800, -4, 0.3, 5, 800],
        [0, 1, 2],
    ),
}
for link_name in NOISE:
    CASES |= {
        ("bernoulli", link_name): (
            lambda eta, k=link_name: create_binomial(k, eta, 1),
            WIDE,
            [0, 1],
        ),
        ("binomial", link_name): (
            lambda eta, k=link_name: create_binomial(k, eta, 9),
            WIDE,
            [0, 4, 9],
        ),
        ("ordinal", link_name): (lambda eta, k=link_name: create_ordinal(k, eta), WIDE, range(5)),
        ("beta", link_name): (
            lambda eta, k=link_name: stats.beta(*compute_beta_shapes(k, eta)),
            [-12, -3, 0.3, 2, 5],
            [1e-30, 0.01, 0.6, 1 - 1e-12],
        ),
        ("beta_binomial", link_name): (
            lambda eta, k=link_name: stats.betabinom(9, *compute_beta_shapes(k, eta)),
            [-12, -3, 0.3, 1, 2.5],
            [0, 4, 9],
        ),
    }
for base_name in ("poisson", "negative_binomial", "gamma", "lognormal"):
    create_base, etas, outcomes = CASES[base_name, "log"]
    for kind in ("hurdle", "zero_inflated"):
        if f"{kind}_{base_name}" in FAMILIES:
            CASES[f"{kind}_{base_name}", "log"] = (
                lambda eta, f=create_base, k=kind: ZeroMixture(f(eta), 0.3, k == "hurdle"),
                etas,
                [0, *outcomes],
            )


def configure_family(name, link):
    family = FAMILIES[name]
    return replace(family, link=get_link(family, link), state=STATES.get(name, {}))


def create_arguments():
    return {name: pt.constant(np.float64(value)) for name, value in ARGUMENTS.items()}


def create_grid(name, link):
    create_expected, etas, outcomes = CASES[name, link]
    eta, outcome = (np.ravel(axis).astype(float) for axis in np.meshgrid(etas, outcomes))
    return [create_expected(value) for value in eta], pt.constant(eta), pt.constant(outcome)


def compute_expected_logp(distribution, outcome):
    is_continuous = isinstance(getattr(distribution, "dist", None), stats.rv_continuous)
    return distribution.logpdf(outcome) if is_continuous else distribution.logpmf(outcome)


@pytest.mark.parametrize(("name", "link"), CASES)
def test_log_density_matches_scipy_in_the_tails(name, link):
    distributions, eta, outcome = create_grid(name, link)
    logp = configure_family(name, link).compute_logp(outcome, eta, create_arguments())
    expected = [compute_expected_logp(*pair) for pair in zip(distributions, outcome.data)]
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(evaluate_constants(logp)[0], expected, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize(("name", "link"), CASES)
def test_gradient_is_finite_in_the_tails(name, link):
    family, arguments = configure_family(name, link), create_arguments()
    _, eta, outcome = create_grid(name, link)
    inputs = [eta, *(arguments[key] for key in (*family.parameters, *family.vector_parameters))]
    gradients = pt.grad(family.compute_logp(outcome, eta, arguments).sum(), inputs)
    assert all(np.isfinite(values).all() for values in evaluate_constants(*gradients))


@pytest.mark.parametrize(("name", "link"), CASES)
def test_mean_and_draws_match_scipy(name, link):
    create_expected, etas, _ = CASES[name, link]
    family, arguments, count = configure_family(name, link), create_arguments(), 40_000
    expected, eta = create_expected(etas[len(etas) // 2]), np.full(count, etas[len(etas) // 2])
    if name != "categorical":
        [mean] = evaluate_constants(family.compute_mean(pt.constant(eta[:1]), arguments))
        assert mean[0] * (9 if family.has_trials else 1) == pytest.approx(expected.mean())
    variable = family.build_distribution(pt.constant(eta), arguments)
    reseed_rngs(find_rng_nodes([variable]), 1)
    [draws] = evaluate_constants(variable)
    assert family.compute_support_mask(draws, ARGUMENTS).all()
    for threshold in np.quantile(draws, [0.1, 0.4, 0.6, 0.8, 0.97], method="lower"):
        probability = min(expected.cdf(threshold), 1)
        error = np.sqrt(probability * (1 - probability) / count)
        assert abs((draws <= threshold).mean() - probability) <= MAX_Z_SCORE * error + 1e-12


@pytest.mark.parametrize(("name", "link"), [case for case in CASES if case[0] in STATES])
def test_category_probabilities_match_the_density(name, link):
    create_expected, etas, _ = CASES[name, link]
    family, eta = configure_family(name, link), pt.constant(np.array(etas, float))
    [actual] = evaluate_constants(family.compute_probabilities(eta, create_arguments()))
    expected = [np.exp(create_expected(value).log_probabilities) for value in etas]
    np.testing.assert_allclose(actual, expected, atol=1e-14)


@pytest.mark.parametrize("name", ["gaussian", "student_t", "lognormal", "gamma", "beta"])
def test_log_cdf_and_log_survival_match_scipy(name):
    link = FAMILIES[name].link.name
    family, (distributions, eta, outcome) = configure_family(name, link), create_grid(name, link)
    for method, scipy_method in (("compute_log_cdf", "logcdf"), ("compute_log_survival", "logsf")):
        [actual] = evaluate_constants(getattr(family, method)(outcome, eta, create_arguments()))
        expected = np.array(
            [getattr(d, scipy_method)(y) for d, y in zip(distributions, outcome.data)]
        )
        is_representable = expected > -700
        np.testing.assert_allclose(
            actual[is_representable], expected[is_representable], rtol=1e-7, atol=1e-9
        )


@pytest.mark.parametrize("name", ["hurdle_poisson", "hurdle_negative_binomial"])
def test_truncated_count_is_one_when_its_rate_vanishes(name):
    outcome, eta = pt.constant(np.array([1.0, 2.0])), pt.constant(np.full(2, -600.0))
    [logp] = evaluate_constants(FAMILIES[name].compute_logp(outcome, eta, create_arguments()))
    assert logp[0] == pytest.approx(np.log(0.7)) and -602 < logp[1] < -600


@pytest.mark.parametrize(("link", "eta"), [("log", 0.1), ("identity", -0.1), ("identity", 1.1)])
def test_risk_outside_the_unit_interval_has_no_density(link, eta):
    outcome, eta = pt.constant(np.array([0.0, 1.0])), pt.constant(np.full(2, eta))
    [logp] = evaluate_constants(configure_family("bernoulli", link).compute_logp(outcome, eta, {}))
    assert np.isneginf(logp).all()
