"""Posteriors with no accurate Gaussian approximation: each result is correct or has a warning."""

import warnings

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from arviz_stats.base import array_stats
from helpers import MAX_Z_SCORE, sample_posterior
from scipy import integrate, special, stats

import pymc_reparam as pr

NOISE = stats.norm.ppf((np.arange(50) + 0.5) / 50)
CASES = {}


def register_case(function):
    """`function` adds variables to a model, and returns events with their exact probabilities."""
    CASES[function.__name__.removeprefix("add_")] = function
    return function


def describe_funnel():
    return [(lambda p, z=z: p.v < 3 * z, stats.norm.cdf(z)) for z in (-2, -1, 1, 2)]


@register_case
def add_funnel():
    pm.Normal("x", 0, pt.exp(pm.Normal("v", 0, 3) / 2), shape=9)
    return describe_funnel()


@register_case
def add_funnel_in_potential():
    scale = pt.exp(pm.Normal("v", 0, 3) / 2)
    pm.Potential("levels", pm.logp(pm.Normal.dist(0, scale), pm.Flat("x", shape=2)))
    return describe_funnel()


@register_case
def add_curved_ridge():
    pm.Normal("y", pm.Normal("x") ** 2, 0.1)
    return [(lambda p, z=z: p.x > z, stats.norm.sf(z)) for z in (-2, 1, 2)]


@register_case
def add_curved_ridge_among_others():
    pm.Normal("others", shape=8)
    pm.Normal("y", pm.Normal("x") ** 2, 0.3)
    return [(lambda p, z=z: abs(p.x) > z, 2 * stats.norm.sf(z)) for z in (1, 2, 2.5)]


@register_case
def add_product_ridge():
    pm.Normal("y", pm.Normal("a", 0, 3) * pm.Normal("b", 0, 3), observed=2 + NOISE)

    def compute_mass(upper):
        def compute_density(a):
            return stats.norm.pdf(a, 0, 3) * stats.norm.pdf(2, 0, np.sqrt(9 * a**2 + 1 / 50))

        return integrate.quad(compute_density, 0, upper)[0]

    return [
        (lambda p: p.a > 0, 0.5),
        *((lambda p, x=x: abs(p.a) < x, compute_mass(x) / compute_mass(30)) for x in (0.4, 5)),
    ]


@register_case
def add_unidentified_sum():
    pm.Normal("y", pm.Normal("a", 0, 100) + pm.Normal("b", 0, 100), observed=NOISE)
    return [(lambda p: p.a > 100, stats.norm.sf(np.sqrt(2)))]


@register_case
def add_improper_sum():
    pm.Normal("y", pm.Flat("a") + pm.Flat("b"), observed=NOISE)
    return


def add_mixture(count):
    observed = (NOISE + 8 * np.arange(count)[:, None]).ravel()
    means = pm.Normal("means", 5, 10, shape=count)
    pm.NormalMixture("y", pm.Dirichlet("w", np.ones(count)), means, 1, observed=observed)
    return [
        (lambda p: p.means[..., 0] < 4, 1 / count),
        (lambda p: p.means[..., 0] < p.means[..., 1], 0.5),
    ]


CASES |= {f"label_switching_{count}": lambda count=count: add_mixture(count) for count in (2, 3, 4)}


@register_case
def add_mirrored_modes():
    pm.Normal("y", pm.Normal("x", 1, 3) ** 2, observed=9 + NOISE)
    return [(lambda p: p.x > 0, special.expit(2 * 3 / 9))]


@register_case
def add_remote_modes():
    components = [pm.Normal.dist(0, 0.5), pm.Normal.dist(40, 3)]
    pm.Normal("y", pm.Mixture("x", [0.3, 0.7], components, initval=0.0), shape=3)
    return [(lambda p: p.x > 10, 0.7)]


@register_case
def add_mirrored_loadings():
    factor = pm.Normal("factor", shape=50)
    loadings = pm.Normal("loadings", shape=3)
    observed = np.outer(NOISE, [1, 2, -1]) + 0.3 * np.sin(np.arange(150)).reshape(50, 3)
    pm.Normal("y", pt.outer(factor, loadings), 0.3, observed=observed)
    return [(lambda p: p.loadings[..., 1] > 0, 0.5)]


@register_case
def add_cauchy_tail():
    pm.Cauchy("x", 0, 1)
    return [(lambda p, x=x: abs(p.x) > x, 2 * stats.cauchy.sf(x)) for x in (1, 10, 50)]


@register_case
def add_cauchy_tails():
    pm.Cauchy("x", 0, 1, shape=4)
    return [
        (lambda p, x=x: abs(p.x).max("x_dim_0") < x, (1 - 2 * stats.cauchy.sf(x)) ** 4)
        for x in (3, 30, 200)
    ]


@register_case
def add_multivariate_cauchy():
    pm.MvStudentT("x", nu=1, scale=[[1, 0.9], [0.9, 1]])
    return [(lambda p, x=x: abs(p.x[..., 0]) > x, 2 * stats.cauchy.sf(x)) for x in (1, 10, 50)]


@register_case
def add_separation():
    slope = pm.Cauchy("slope", 0, 1)
    pm.Bernoulli("y", logit_p=slope, observed=np.ones(10))

    def compute_mass(lower):
        return integrate.quad(
            lambda x: stats.cauchy.pdf(x) * special.expit(x) ** 10, lower, np.inf
        )[0]

    return [(lambda p, x=x: p.slope > x, compute_mass(x) / compute_mass(-5)) for x in (3, 20, 300)]


@register_case
def add_hard_boundary():
    x = pm.Normal("x", shape=2, initval=[1, 1])
    pm.Potential("boundary", pt.switch(x.sum() > 1, 0, -np.inf))
    tail = stats.norm(0, np.sqrt(2)).sf
    return [
        (lambda p: p.x[..., 0] > p.x[..., 1] + 1, tail(1)),
        *((lambda p, s=s: p.x.sum("x_dim_0") > s, tail(s) / tail(1)) for s in (1.2, 3)),
    ]


@register_case
def add_excluded_interval():
    x = pm.Normal("x", initval=1.5)
    pm.Potential("gap", pt.switch((x > -1) & (x < 0.5), -np.inf, 0))
    return [(lambda p: p.x < 0, stats.norm.cdf(-1) / (stats.norm.cdf(-1) + stats.norm.sf(0.5)))]


def compute_z_scores(posterior, events):
    scores = []
    for event, probability in events:
        indicators = np.asarray(event(posterior), float)
        ess = array_stats.ess(indicators, method="mean") if indicators.std() else indicators.size
        error = np.sqrt(probability * (1 - probability) / min(ess, indicators.size))
        scores.append((indicators.mean() - probability) / error)
    return np.array(scores)


# The other cases reach NUTS, which has to compile.
FAST_CASES = [
    "cauchy_tail",
    "cauchy_tails",
    "mirrored_loadings",
    "funnel",
    "unidentified_sum",
    "label_switching_2",
    "mirrored_modes",
    "remote_modes",
]


@pytest.mark.parametrize(
    ("name", "seed"),
    [
        pytest.param(name, seed, marks=[] if seed == 0 and name in FAST_CASES else pytest.mark.slow)
        for name in CASES
        for seed in range(10)
    ],
)
def test_result_is_correct_or_has_a_warning(name, seed):
    with pm.Model() as model:
        events = CASES[name]()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", pr.SamplingWarning)
        posterior = sample_posterior(model, random_seed=seed).posterior
    if caught:
        assert name not in FAST_CASES, caught[0].message
    else:
        assert events is not None
        assert np.abs(compute_z_scores(posterior, events)).max() < MAX_Z_SCORE
