import numpy as np
import pandas as pd
import pymc as pm
import pytest
from arviz_stats.base import array_stats
from helpers import (
    MAX_Z_SCORE,
    assert_moments_match,
    build_article_model,
    compute_moments,
    read_fixture,
    sample_posterior,
)
from scipy import stats

import pymc_reparam as pr
from pymc_reparam.model.target import create_target


@pytest.mark.parametrize("coordinates", ["raw", "centered", "whitened"])
def test_matches_quadrature(coordinates):
    expected = read_fixture("seed_factorial", "posterior").query("priors_on == 'original'")
    expected = expected.set_index("variable").filter(regex=r"^(beta|lor)\[", axis=0)
    idata = sample_posterior(build_article_model(coordinates), sampler="gibbs", draws=10_000)
    assert_moments_match(compute_moments(idata), expected)


def test_matches_jags_on_a_student_t_regression():
    model = pr.robust_regression("weight ~ height", read_fixture("robust_regression"))
    expected = read_fixture("robust_regression", "posterior").set_index("variable")
    # The sd of nu has too heavy a tail for its standard error to be estimated.
    found = compute_moments(sample_posterior(model, sampler="gibbs", draws=3000))
    assert_moments_match(found, expected.drop("nu"))
    error = np.hypot(found.mcse_mean["nu"], expected.mcse_mean["nu"])
    assert abs(found["mean"]["nu"] - expected["mean"]["nu"]) < MAX_Z_SCORE * error


def test_heavy_tails_skew_and_extreme_scales():
    with pm.Model() as model:
        pm.Cauchy("cauchy", 3, 1)
        pm.Exponential("edge", 1, default_transform=None, initval=2)
        pm.Normal("narrow", 1, 1e-7)
        pm.Normal("wide", 0, 1e9)
    exact = {
        "cauchy": stats.cauchy(3),
        "edge": stats.expon(),
        "narrow": stats.norm(1, 1e-7),
        "wide": stats.norm(0, 1e9),
    }
    posterior = sample_posterior(model, sampler="gibbs", draws=25_000).posterior
    for name, distribution in exact.items():
        for probability in (0.002, 0.1, 0.5, 0.9, 0.998):
            below = (posterior[name].values < distribution.ppf(probability)).astype(float)
            assert abs(below.mean() - probability) < MAX_Z_SCORE * array_stats.mcse(below), (
                name,
                probability,
            )


def test_is_correct_without_any_warm_up():
    with pm.Model() as model:
        pm.MvNormal("x", [0.5, -0.5], [[4, 0.3], [0.3, 0.1]])
    expected = pd.DataFrame({"mean": [0.5, -0.5], "sd": [2, 0.1**0.5]}, ["x[0]", "x[1]"])
    assert_moments_match(
        compute_moments(sample_posterior(model, sampler="gibbs", tune=0, draws=10_000)), expected
    )


def test_compiled_density_is_the_models_own_and_cores_change_nothing():
    model = build_article_model("centered")
    one, two = (sample_posterior(model, sampler="gibbs", cores=cores) for cores in (1, 2))
    assert one.posterior.dataset.equals(two.posterior.dataset)
    points = one.posterior["beta_centered"].values[0]
    np.testing.assert_allclose(
        one.sample_stats["lp"][0], create_target(model).density(points), rtol=1e-12
    )
