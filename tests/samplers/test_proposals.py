"""The independence sampler is exact only if a proposal's density is that of its draws."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pymc as pm
import pytest
from helpers import MAX_Z_SCORE
from scipy import stats

from pymc_reparam.laplace.mode import Mode, find_mode
from pymc_reparam.laplace.multimodal import ModeCandidates
from pymc_reparam.samplers.adaptation import adapt_proposal
from pymc_reparam.samplers.independence import find_accepted
from pymc_reparam.samplers.marginal_maps import MarginalMaps
from pymc_reparam.samplers.proposal import Proposal
from pymc_reparam.samplers.ridge_maps import find_ridge_directions, fit_ridge_maps
from pymc_reparam.samplers.target import Geometry, Target


def compute_skewed_logp(points):
    """The log of an exponential variable, and a normal one, as a proper density."""
    return stats.gumbel_l.logpdf(points[:, 0]) + stats.norm.logpdf(points[:, 1], 3, 0.1)


@pytest.fixture
def proposal():
    mode, indices = find_mode(compute_skewed_logp, np.array([1.0, 2.0]), np.eye(2)), np.arange(2)
    return Proposal.from_modes(
        [mode], indices, 2, 0.05, MarginalMaps.scan_density(compute_skewed_logp, mode, indices)
    )


def test_marginal_maps_reach_a_long_tail_with_the_right_weight(proposal):
    points, logq = proposal.draw_points(np.random.default_rng(0), 100_000)
    weights = np.exp(compute_skewed_logp(points) - logq) * abs(
        np.linalg.det(proposal.covariance_factor)
    )
    assert weights.max() < 3
    for bound in (-6, -1, 1, np.inf):
        terms = weights * (points[:, 0] < bound)
        assert abs(terms.mean() - stats.gumbel_l.cdf(bound)) < MAX_Z_SCORE * stats.sem(terms)


def test_marginal_maps_have_an_inverse(proposal):
    points = np.random.default_rng(0).normal([0, 3], [20, 2], (100, 2))
    mapped = points.copy()
    log_jac_dets = proposal.marginal_maps.apply_in_place(
        mapped
    ) + proposal.marginal_maps.inverse.apply_in_place(mapped)
    np.testing.assert_allclose(mapped, points, atol=1e-9)
    np.testing.assert_allclose(log_jac_dets, 0, atol=1e-9)


def compute_ridge_logp(points):
    """The mean and the sd of the second coordinate depend on the first. The third is skewed."""
    first, second, third = points.T
    sd = np.exp(np.tanh(first / 2) ** 3)
    logp = stats.gumbel_l.logpdf(first) + stats.gumbel_r.logpdf(third)
    return logp + stats.norm.logpdf(second, np.hypot(2, 2 * first) - 2, sd)


def test_ridge_maps_follow_a_curved_ridge_with_the_right_weight():
    directions, mode = np.eye(3), Mode(np.zeros(3), np.eye(3), 0.0)
    ridges = find_ridge_directions(compute_ridge_logp, directions)
    maps = fit_ridge_maps(compute_ridge_logp, directions, directions[ridges])
    proposal = replace(Proposal.from_modes([mode], np.arange(3), 3, 0.05), ridge_maps=maps)
    points, logq = proposal.draw_points(np.random.default_rng(0), 50_000)
    np.testing.assert_allclose(proposal.compute_logpdf(points), logq, atol=1e-8)
    weights = np.exp(compute_ridge_logp(points) - logq)
    assert weights.mean() ** 2 / (weights**2).mean() > 0.8
    for bound in (-5, -1, 1, np.inf):
        terms = weights * (points[:, 0] < bound)
        assert abs(terms.mean() - stats.gumbel_l.cdf(bound)) < MAX_Z_SCORE * stats.sem(terms)


def test_adaptation_stays_at_a_dominant_mode_that_is_far_from_the_start():
    with pm.Model() as model:
        x = pm.Flat("x", shape=2)
        ridge = -((x[0] - 100) ** 2) / 2 - 2 * (x[1] - (x[0] - 100) ** 2) ** 2
        pm.Potential("modes", pm.math.logaddexp(ridge, -40 - (x**2).sum() / 2))
    candidates = ModeCandidates(np.array([[100.0, 0.0]]), [])
    target = Target(model, geometry=Geometry(is_analysed=True, propose_modes=lambda _: candidates))
    config = SimpleNamespace(rng=np.random.default_rng(0), cores=1, get_tune=lambda size: size)
    config.tune = None
    points, _ = adapt_proposal(target, config).proposal.draw_points(config.rng, 1000)
    assert np.median(points[:, 0]) > 90


@pytest.mark.parametrize("sd", [0.1, 1, 10])
def test_find_accepted_equals_the_sequential_rule(sd):
    rng = np.random.default_rng(0)
    log_weights = np.where(rng.random(2000) < 0.05, -np.inf, rng.normal(0, sd, 2000))
    thresholds, state, expected = log_weights + rng.standard_exponential(2000), sd, []
    for threshold, log_weight in zip(thresholds, log_weights):
        expected.append(threshold > state)
        state = log_weight if expected[-1] else state
    assert find_accepted(thresholds, log_weights, sd).tolist() == expected
