"""The default sampler on multimodal posteriors, against quadrature or symmetry."""

import numpy as np
import pandas as pd
import pytest
from helpers import MAX_Z_SCORE, sample_posterior
from scipy import stats
from scipy.special import log_expit, logsumexp

import pymc_reparam as pr
from pymc_reparam.diagnostics.convergence import compute_bulk_ess
from pymc_reparam.model.target import create_target

pytestmark = pytest.mark.parametrize("seed", range(3))
FLAT = dict.fromkeys(["Intercept", "coefficients"], pr.Prior("Flat"))
UNIT_T3 = {
    "sigma": pr.Prior("Uniform", lower=0.9999, upper=1.0001),
    "nu": pr.Prior("Uniform", lower=2.9999, upper=3.0001),
}


def assert_probability(indicator, expected):
    [ess] = compute_bulk_ess(indicator[None].astype(float))
    assert ess > 400
    assert abs(indicator.mean() - expected) < MAX_Z_SCORE * np.sqrt(expected * (1 - expected) / ess)


def integrate_region(log_density, is_inside):
    return np.exp(logsumexp(log_density[is_inside]) - logsumexp(log_density))


def create_levels(seed, small_levels):
    """200 rows of t3 noise in the reference level, and one level for each list of outcomes."""
    y = np.concatenate([np.random.default_rng(seed).standard_t(3, 200), *small_levels])
    labels = [f"level {index:02}" for index in range(len(small_levels) + 1)]
    return pd.DataFrame({"y": y, "g": np.repeat(labels, [200, *map(len, small_levels)])})


def sample_level_means(model, seed):
    beta = sample_posterior(model, random_seed=seed).posterior["beta"].values
    return np.moveaxis(beta[..., :1] + beta[..., 1:], -1, 0)


def test_two_conflicting_rows_under_the_default_priors(seed):
    """By symmetry the likelihood gives both modes one mass, so the prior sets their ratio."""
    table = create_levels(seed, [[0, 40]])
    model = pr.regression("y ~ g", table, family="student_t")
    slope = sample_posterior(model, random_seed=seed).posterior["beta"].values[..., 1]
    prior_sd = 2.5 * table.y.std() / (table.g == "level 01").std(ddof=0)
    assert_probability(slope > 20, 1 / (1 + np.exp((40 / prior_sd) ** 2 / 2)))


@pytest.mark.parametrize("coordinates", ["whitened", "standardized"])
def test_many_small_levels_are_symmetric(seed, coordinates):
    levels = [[0, 40], [5, -30], [0, 1, 25, 26], [0, 0, 0, 15, 15, 15], [-300, 300], [2, 14]]
    options = {"family": "student_t", "priors": FLAT, "coordinates": coordinates}
    model = pr.regression("y ~ g", create_levels(seed, levels), **options)
    for means, outcomes in zip(sample_level_means(model, seed), levels):
        assert_probability(means > np.mean(outcomes), 0.5)


@pytest.mark.parametrize("coordinates", ["whitened", "raw"])
def test_distant_modes_beside_covariates(seed, coordinates):
    """In a level of two rows, only their residuals' difference matters, so both modes are equal."""
    levels = [[0, 2000], [-100, 100], [0, 30]]
    table, rng = create_levels(seed, levels), np.random.default_rng(seed + 10)
    table["x"], table["z"] = rng.normal(size=(2, len(table)))
    options = {"family": "student_t", "priors": FLAT, "coordinates": coordinates}
    model = pr.regression("y ~ g + x + z", table, **options)
    for means, outcomes in zip(sample_level_means(model, seed), levels):
        assert_probability(means > np.mean(outcomes), 0.5)


def test_unequal_modes_match_quadrature(seed):
    levels = [[0, 0.5, 20, 23], [0, 3, 6, 12, 12], [0, 30]]
    model = pr.regression(
        "y ~ g", create_levels(seed, levels), family="student_t", priors=FLAT | UNIT_T3
    )
    grid = np.linspace(-40, 70, 11_000)
    for means, outcomes in zip(sample_level_means(model, seed), levels):
        log_density = stats.t.logpdf(np.subtract.outer(grid, outcomes), 3).sum(axis=1)
        threshold = np.mean(outcomes)
        assert_probability(means > threshold, integrate_region(log_density, grid > threshold))


def test_small_cells_of_a_factorial(seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"A": np.repeat([0, 1, 0, 1], [60, 60, 2, 2])})
    table["B"], table["y"] = np.arange(124) >= 120, [*rng.standard_t(3, 120), 0, 30, -20, 10]
    model = pr.factorial(table, outcome="y", factors=["A", "B"], family="student_t", priors=FLAT)
    beta = sample_posterior(model, random_seed=seed).posterior["beta"].values
    is_high = beta[..., 0] + beta[..., 2] > 15, beta.sum(axis=-1) > -5
    assert_probability(is_high[0], 0.5)
    assert_probability(is_high[0] & is_high[1], 0.25)


def test_a_leverage_point_matches_quadrature(seed):
    x = np.append(np.linspace(-1, 1, 40), 400)
    y = np.append(np.random.default_rng(seed).standard_t(3, 40), 0)
    grid = np.linspace(-3, 3, 1201)
    log_density = stats.t.logpdf(y[:-1] - np.outer(grid, x[:-1]), 3).sum(axis=1)
    # At this slope the outlier's narrow mode and the other rows' wide one have similar masses.
    slope = grid[(log_density > log_density.max() - 15).nonzero()[0][-1]]
    y[-1] = 400 * slope
    model = pr.regression(
        "y ~ 0 + x", {"x": x, "y": y}, family="student_t", priors={"x": pr.Prior("Flat")} | UNIT_T3
    )
    grid = np.linspace(-4, 4, 40_001)
    log_density = stats.t.logpdf(y - np.outer(grid, x), 3).sum(axis=1)
    expected = integrate_region(log_density, grid > slope - 0.1)
    draws = sample_posterior(model, random_seed=seed, draws=4000).posterior["beta"].values[..., 0]
    assert 0.01 < expected < 0.999
    assert_probability(draws > slope - 0.1, expected)


def test_a_small_level_beside_a_grouping(seed):
    """The two rows share a site for the first seed, and are in different sites otherwise."""
    table = create_levels(seed, [[0, 40]])
    table["site"] = [*np.arange(200) % 8, 0, seed]
    model = pr.regression("y ~ g + (1 | site)", table, family="student_t", priors=FLAT)
    [means] = sample_level_means(model, seed)
    assert_probability(means > 20, 0.5)


def test_coordinates_without_a_joint_mode_still_detect_several(seed):
    table = create_levels(seed, [[0, 40]]).assign(site=np.arange(202) % 8)
    options = {"family": "student_t", "coordinates": "standardized"}
    assert create_target(pr.regression("y ~ g + (1 | site)", table, **options)).is_multimodal
    assert not create_target(pr.regression("y ~ (1 | site)", table, **options)).is_multimodal


def test_several_heavy_tailed_priors_in_conflict_with_the_data(seed):
    """The levels are independent, so each coefficient's posterior is a one-dimensional integral."""
    events = np.array([131, 133, 135, 67, 100])
    table = {"g": list("abcde"), "y": events, "n": [200] * 5}
    prior = {"coefficients": pr.Prior("Cauchy", alpha=0, beta=1e-4)}
    model = pr.regression("y ~ 0 + g", table, family="binomial", trials="n", priors=prior)
    beta = sample_posterior(model, random_seed=seed).posterior["beta"].values
    transformed = np.linspace(-11, 11, 20_001)
    grid = 1e-4 * np.sinh(transformed)
    for index, count in enumerate(events[:4]):
        log_density = count * log_expit(grid) + (200 - count) * log_expit(-grid)
        expected = integrate_region(log_density - np.log(np.cosh(transformed)), abs(grid) > 0.1)
        assert 0.05 < expected < 0.95
        assert_probability(abs(beta[..., index]) > 0.1, expected)
