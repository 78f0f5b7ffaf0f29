"""Mixed models and banded precisions are found in a graph, however it is written."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from helpers import MAX_Z_SCORE, assert_moments_match, compute_moments, sample_posterior
from scipy import linalg, stats

from pymc_reparam.graph.density import LogDensity
from pymc_reparam.laplace.banded import find_banded_model
from pymc_reparam.laplace.basis import find_basis_model
from pymc_reparam.laplace.mixed_from_graph import describe_mixed_model, is_log_concave
from pymc_reparam.laplace.working import WorkingCoordinates
from pymc_reparam.linalg.banded import factor_banded, solve_banded_factor

RNG = np.random.default_rng(0)
GROUP, ITEM, X = np.repeat(np.arange(12), 10), np.tile(np.arange(10), 12), RNG.normal(5, 1, 120)
Y = RNG.normal(RNG.normal(size=12)[GROUP] + RNG.normal(1, 0.5, 12)[GROUP] * X)
BINARY = (np.median(Y) < Y) * 1
SERIES = RNG.normal(RNG.normal(0, 0.5, 90).cumsum())


def add_intercepts(name="u", size=12):
    return pm.Normal(name, pm.Normal(f"mean_{name}"), pm.HalfNormal(f"sd_{name}"), shape=size)


def add_independent_slopes():
    slopes = pm.Normal("slope") + pm.Normal("z", shape=12)[GROUP] * pm.HalfNormal("sd_slope")
    pm.Normal("y", add_intercepts()[GROUP] + slopes * X, pm.HalfNormal("sigma"), observed=Y)


def add_correlated_slopes():
    factor = pm.LKJCholeskyCov("chol", n=2, eta=2, sd_dist=pm.Exponential.dist(1))[0]
    effects = pm.MvNormal("u", pm.Normal("mean", 0, 5, shape=2), chol=factor, shape=(12, 2))
    pm.StudentT("y", 4, mu=effects[GROUP, 0] + effects[GROUP, 1] * X, observed=Y)


def add_nested():
    inner = pm.Normal("v", add_intercepts(size=3)[np.arange(12) // 4], pm.HalfNormal("sd"))
    pm.Poisson("y", X * pt.exp(inner[GROUP]), observed=BINARY)


def add_crossed_matrix():
    eta = add_intercepts()[:, None] - add_intercepts("v", 10)
    pm.Bernoulli("y", logit_p=eta, observed=BINARY.reshape(12, 10))


def add_ordinal():
    cutpoints = pm.Normal("c", [-1, 1], transform=pm.distributions.transforms.ordered)
    pm.OrderedLogistic("y", add_intercepts()[GROUP], cutpoints, observed=ITEM % 3)


def describe_model(add_variables):
    with pm.Model() as model:
        add_variables()
    with np.errstate(all="ignore"):
        return describe_mixed_model(WorkingCoordinates(LogDensity(model), model.free_RVs))


@pytest.mark.parametrize(
    ("add_variables", "shapes", "row_count", "is_concave"),
    [
        (add_independent_slopes, [(2, 12)], 120, True),
        (add_correlated_slopes, [(2, 12)], 120, False),
        (add_nested, [(1, 12), (1, 3)], 120, True),
        (add_crossed_matrix, [(1, 12), (1, 10)], 120, True),
        (add_ordinal, [(1, 12)], 36, True),
    ],
)
def test_mixed_model_is_described(add_variables, shapes, row_count, is_concave):
    mixed = describe_model(add_variables)
    assert [(x.effect_count, x.level_count) for x in mixed.groupings] == shapes
    assert (len(mixed.weights), mixed.weights.sum()) == (row_count, 120)
    with np.errstate(all="ignore"):
        assert is_log_concave(mixed) == is_concave


@pytest.mark.parametrize(
    "add_variables",
    [
        lambda: pm.Normal("y", (u := add_intercepts()[GROUP]), pt.exp(u * X) + u[0], observed=Y),
        lambda: pm.Normal("y", (u := add_intercepts())[GROUP] + u[ITEM], observed=Y),
        lambda: pm.Normal("y", add_intercepts()[GROUP] * add_intercepts("v", 10)[ITEM], observed=Y),
        lambda: pm.Potential(
            "p", pm.Normal("y", (u := add_intercepts())[GROUP], observed=Y)[0] * u
        ),
    ],
)
def test_other_structures_are_not_mixed_models(add_variables):
    assert describe_model(add_variables) is None


@pytest.mark.parametrize("add_variables", [add_independent_slopes, add_nested])
def test_blockwise_and_independence_samplers_agree(add_variables):
    with pm.Model() as model:
        add_variables()
    results = [sample_posterior(model, sampler=name) for name in ("blockwise", "independence")]
    assert_moments_match(*map(compute_moments, results))


def add_walk():
    first = pm.Normal.dist(0, 3)
    return pm.GaussianRandomWalk("level", sigma=pm.HalfNormal("sd"), init_dist=first, shape=90)


def add_autoregression():
    first = pm.Normal.dist(shape=2)
    return pm.AR("level", pm.Normal("rho", shape=2), ar_order=2, init_dist=first, shape=90)


@pytest.mark.parametrize(
    ("add_level", "expected"),
    [
        (add_walk, (1, 0)),
        (add_autoregression, (2, 0)),
        (lambda: pt.cumsum(pm.HalfNormal("sd") * pm.Normal("z", shape=90)), (1, 1)),
        (lambda: pm.HalfNormal("sd") * pm.Normal("z", shape=90).cumsum().cumsum(), (2, 2)),
        (lambda: np.cos(np.outer(SERIES, SERIES)) @ pm.Normal("z", shape=90), None),
    ],
)
def test_bandwidth_is_found(add_level, expected):
    with pm.Model() as model:
        pm.Normal("y", add_level(), pm.HalfNormal("sigma"), observed=SERIES)
    banded = find_banded_model(LogDensity(model), np.random.default_rng(0))
    assert (banded and (banded.bandwidth, banded.summation_count)) == expected


def test_random_walk_matches_quadrature():
    with pm.Model() as model:
        pm.Normal("y", add_walk(), observed=SERIES)
    idata = sample_posterior(model)
    assert idata.posterior.attrs["sampler"] == "independence"
    sds, steps = np.linspace(0.01, 1.5, 150), np.minimum.outer(np.arange(90), np.arange(90))
    covariances = 9 + sds[:, None, None] ** 2 * steps
    log_weights = [
        stats.multivariate_normal(cov=x + np.eye(90)).logpdf(SERIES) for x in covariances
    ]
    weights = np.exp(log_weights - np.max(log_weights)) * stats.halfnorm.pdf(sds)
    levels = np.matvec(covariances, np.linalg.solve(covariances + np.eye(90), SERIES))
    expected = np.average(np.column_stack([sds, levels]), axis=0, weights=weights)
    actual = compute_moments(idata, ["sd", "level"])
    assert (abs(actual["mean"] - expected) < MAX_Z_SCORE * actual["mcse_mean"]).all()


def test_batch_of_banded_factors_matches_scipy():
    rng = np.random.default_rng(1)
    bands = rng.normal([6, 0, 0], 1, (4, 7, 3))
    bands[:, -1, 1:] = bands[:, -2, 2] = 0
    bands[1, 3, 0] = -5
    vectors = rng.normal(size=(4, 7))
    vectors[1] = np.inf
    factors = factor_banded(bands)
    solutions = solve_banded_factor(factors, solve_banded_factor(factors, vectors), transpose=True)
    assert (factors[1, :, 0] > 0).all()
    for i in (0, 2, 3):
        expected = linalg.solveh_banded(bands[i].T, vectors[i], lower=True)
        np.testing.assert_allclose(solutions[i], expected)


def test_latent_gaussian_process_matches_its_marginal_form():
    inputs, observed = np.arange(15.0)[:, None], SERIES[:15]
    results = []
    for is_latent in (True, False):
        with pm.Model() as model:
            kernel = pm.HalfNormal("sd", 2) ** 2 * pm.gp.cov.Matern32(1, pm.Gamma("length", 4, 1))
            if is_latent:
                pm.Normal("y", pm.gp.Latent(cov_func=kernel).prior("f", inputs), observed=observed)
            else:
                pm.gp.Marginal(cov_func=kernel).marginal_likelihood("y", inputs, observed, 1.0)
        assert bool(find_basis_model(LogDensity(model), np.random.default_rng(0))) == is_latent
        results.append(compute_moments(sample_posterior(model), ["sd", "length"]))
    assert_moments_match(*results)
