"""`pm.do` on a named result changes the outcome, and an initial value is used or refused."""

import numpy as np
import pymc as pm
import pytest
from helpers import COORDINATES, MAX_Z_SCORE, NO_COMPILE, stack_chains
from pymc.initial_point import make_initial_point_fn
from random_models import create_random_table

import pymc_reparam as pr

TABLE = create_random_table(np.random.default_rng(0), "gaussian")


def simulate_intervention(model, interventions, draws=20):
    with pm.do(model, interventions):
        idata = pm.sample_prior_predictive(
            draws, random_seed=1, compile_kwargs=NO_COMPILE["compile_kwargs"]
        )
    return idata.prior, stack_chains(idata.prior_predictive["y"])


@pytest.mark.parametrize("coordinates", COORDINATES)
def test_do_sets_coefficients_and_sigma(coordinates):
    model = pr.regression("y ~ x * z", TABLE, coordinates=coordinates)
    _, outcomes = simulate_intervention(
        model, {"beta": np.array([1000, 2, -3, 0.5]), "sigma": 0.01}
    )
    residuals = (outcomes - TABLE.eval("1000 + 2 * x - 3 * z + 0.5 * x * z").to_numpy()) / 0.01
    assert abs(residuals.mean()) < MAX_Z_SCORE / np.sqrt(residuals.size)
    assert abs(residuals.std() - 1) < MAX_Z_SCORE / np.sqrt(2 * residuals.size)


@pytest.mark.parametrize("coordinates", ["raw", pytest.param("whitened", marks=pytest.mark.slow)])
def test_do_sets_group_effects(coordinates):
    model = pr.regression("y ~ 1 + (x | g) + (1 | h)", TABLE, coordinates=coordinates)
    effects = np.arange(12.0).reshape(6, 2)
    interventions = {"beta": np.zeros(1), "sigma": 1e-9, "u_g": effects, "u_h": np.ones(4)}
    expected = 1 + effects[TABLE.g, 0] + effects[TABLE.g, 1] * TABLE.x.to_numpy()
    np.testing.assert_allclose(
        simulate_intervention(model, interventions, 2)[1], [expected] * 2, atol=1e-6
    )


@pytest.mark.parametrize("coordinates", ["raw", "whitened"])
def test_do_sets_group_sds_and_correlations(coordinates):
    model = pr.regression("y ~ 1 + (x | many)", TABLE, coordinates=coordinates)
    interventions = {"sd_many": np.array([50.0, 0.2]), "corr_many": np.array([0.6])}
    prior, _ = simulate_intervention(model, interventions)
    effects = prior["u_many"].values.reshape(-1, 2) / [50, 0.2]
    tolerance = MAX_Z_SCORE * np.sqrt(2 / len(effects))
    np.testing.assert_allclose(np.cov(effects.T), [[1, 0.6], [0.6, 1]], atol=tolerance)


def test_do_sets_the_coefficients_of_a_parameter():
    model = pr.regression("y ~ 1", TABLE, formulas={"sigma": "~ x"})
    _, outcomes = simulate_intervention(
        model, {"beta": np.zeros(1), "sigma_beta": np.array([-5.0, 3.0])}
    )
    residuals = outcomes / np.exp(3 * TABLE.x.to_numpy() - 5)
    assert abs(residuals.std() - 1) < MAX_Z_SCORE / np.sqrt(2 * residuals.size)


def test_do_sets_cutpoints_in_the_units_of_the_table():
    model = pr.regression("y ~ x", TABLE.assign(y=TABLE.g % 3), family="ordinal")
    interventions = {"beta": np.array([1000.0]), "cutpoints": np.array([1050.0, 2050.0])}
    _, outcomes = simulate_intervention(model, interventions, 2)
    assert (outcomes == np.digitize(TABLE.x, [1.05, 2.05])).all()


def test_do_sets_a_pooled_mean_and_the_contrasts_follow():
    table = TABLE.assign(b=TABLE.z > 0)
    model = pr.hex_factor(table, outcome="y", factors=["a", "b"], family="gaussian")
    prior, _ = simulate_intervention(model, {"main_mu": 500.0, "main_sigma": 1e-6})
    np.testing.assert_allclose(prior["beta"].sel(term=["a", "b"]), 500, atol=1e-4)
    np.testing.assert_allclose(prior["mean_difference"].sel(arm="a"), 500, atol=1e-4)


@pytest.mark.parametrize("name", ["beta", "sigma"])
def test_initial_value_of_a_computed_result_is_refused(name):
    model = pr.regression("y ~ x", TABLE)
    value = np.ones(2) if name == "beta" else 1.0
    with pytest.raises(ValueError, match=f"initvals has a value for '{name}'"):
        make_initial_point_fn(model=model, overrides={name: value})
    model.set_initval(model[name], value)
    with pytest.raises(ValueError, match=f"initvals has a value for '{name}'"):
        model.initial_point()


@pytest.mark.parametrize("nuts_sampler", ["nutpie", "pymc"])
def test_pymc_sample_refuses_an_initial_beta(nuts_sampler):
    options = NO_COMPILE if nuts_sampler == "pymc" else {}
    with pr.regression("y ~ x", TABLE), pytest.raises(ValueError, match="initvals has a value"):
        pm.sample(initvals={"beta": [1.0, 0.0]}, nuts_sampler=nuts_sampler, **options)


def test_initial_values_that_include_the_free_variables_are_used():
    model = pr.regression("y ~ x", TABLE, coordinates="raw")
    values = {"beta_raw": np.array([3.0, 4.0]), "beta": np.array([3.0, 4.0])}
    assert make_initial_point_fn(model=model, overrides=values)(0)["beta_raw"].tolist() == [3, 4]


@pytest.mark.parametrize(
    ("family", "impossible"), [("bernoulli", [2, -1]), ("binomial", [9, -1]), ("poisson", [-1, -2])]
)
def test_impossible_outcome_has_no_density(family, impossible):
    table = {"y": [0, 1, 1], "n": [3, 3, 3]}
    model = pr.regression(
        "y ~ 1", table, family=family, trials="n" if family == "binomial" else None
    )
    logp = pm.logp(model["y"], np.array([*impossible, 1]), warn_rvs=False)
    values = logp.eval({model["beta_whitened"]: [0.0]}, mode="FAST_COMPILE")
    assert np.isneginf(values).tolist() == [True, True, False]
