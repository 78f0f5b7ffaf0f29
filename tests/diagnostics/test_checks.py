import numpy as np
import pymc as pm
import pytest
import xarray as xr
from arviz_stats.base import array_stats
from helpers import sample_posterior
from scipy.signal import lfilter

import pymc_reparam as pr
from pymc_reparam.diagnostics import convergence
from pymc_reparam.diagnostics.checks import check_convergence
from pymc_reparam.model.target import create_target
from pymc_reparam.samplers.output import create_result


def draw_autoregressive(correlation, shape, axis=-1):
    return lfilter([1], [1, -correlation], np.random.default_rng(0).normal(size=shape), axis)


def create_posterior(**arrays):
    variables = {name: (("chain", "draw", f"{name}_dim"), x) for name, x in arrays.items()}
    return xr.Dataset(variables)


@pytest.mark.parametrize("length", [8, 21, 301, 1000])
@pytest.mark.parametrize("correlation", [-0.6, 0, 0.7, 0.999])
def test_diagnostics_agree_with_arviz(correlation, length):
    draws = draw_autoregressive(correlation, (12, 4, length)).round(1)
    r_hat, ess = convergence.compute_r_hat_and_ess(draws)
    np.testing.assert_allclose(ess, array_stats.ess(draws, method="bulk"))
    # ArviZ folds about the median of the split chains, which omit an odd chain's middle draw.
    if length % 2 == 0:
        np.testing.assert_allclose(r_hat, array_stats.rhat(draws))
    expected = array_stats.ess(draws, method="tail", prob=(0.05, 0.95))
    np.testing.assert_allclose(convergence.compute_tail_ess(draws), expected)


@pytest.mark.parametrize("defect", ["shifted", "narrow", "autocorrelated"])
def test_one_unconverged_group_effect_among_thousands_is_named(defect):
    effects = draw_autoregressive(0.5, (4, 1000, 2000), axis=1)
    posterior = create_posterior(beta=effects[..., :1], u=effects)
    assert not check_convergence(posterior, ["beta"], effects=["u"]).problems
    if defect == "shifted":
        effects[2, :, 1234] += 1
    elif defect == "narrow":
        effects[2, :, 1234] /= 5
    else:
        effects[..., 1234] = draw_autoregressive(0.95, (4, 1000))
    problems = check_convergence(posterior, ["beta"], effects=["u"]).problems
    assert problems and all("u[1234]" in problem for problem in problems)


def test_a_builders_group_effects_are_checked():
    table = {"y": np.sin(np.arange(40)), "g": np.repeat(list("abcdefgh"), 5)}
    target = create_target(pr.regression("y ~ (1 | g)", table, coordinates="raw"))
    points = 0.1 * np.random.default_rng(0).normal(size=(4, 500, target.density.size))
    assert not create_result(target, points, {}, {}).problems
    points[0, :, target.density.slices["u_g_raw"].start + 2] += 1
    assert "for u_g[c]" in create_result(target, points, {}, {}).problems[0]


def test_constant_elements_are_skipped_but_a_constant_variable_is_not():
    draws = draw_autoregressive(0, (4, 500, 3))
    draws[..., 0], draws[..., 1] = 0, 1 + np.finfo(float).eps * (np.arange(4) % 2)[:, None]
    assert not check_convergence(create_posterior(x=draws), ["x"]).problems
    assert "R-hat is nan" in check_convergence(create_posterior(x=0 * draws), ["x"]).problems[0]


def test_a_correlation_matrix_passes_the_checks():
    with pm.Model() as model:
        pm.LKJCorr("correlation", n=3, eta=4)
    values = sample_posterior(model, sampler="independence").posterior["correlation"].values
    assert (np.ptp(values, axis=(0, 1)) == 0).any()
