import copy
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from helpers import CELL_COUNTS, sample_posterior
from pytensor.graph import Apply

import pymc_reparam as pr
from pymc_reparam.model.glm_target import GlmTarget
from pymc_reparam.model.latent import fit_whitening
from pymc_reparam.model.reparam_model import get_small_glm
from pymc_reparam.model.target import create_target
from pymc_reparam.samplers.output import create_data_groups, create_dataset


def simulate_table(seed, family, rows, **parameters):
    coefficients = {"Intercept": 0.3 * seed, "A": 0.5, "B": -0.3}
    table = pr.simulate_factorial(
        coefficients, rows=rows, family=family, random_seed=seed, **parameters
    )
    rng = np.random.default_rng(seed)
    columns = {"x": rng.normal(50, 9 * seed, rows), "w": rng.integers(1, 4, rows)}
    return table.assign(**columns, t=rng.uniform(1, 2, rows))


def build_factorial(**options):
    return pr.factorial(CELL_COUNTS, outcome="y", trials="n", factors=["A", "B"], **options)


@pytest.mark.parametrize(
    ("family", "parameters", "options"),
    [
        ("bernoulli", {}, {}),
        ("bernoulli", {}, {"link": "probit", "weights": "w", "covariates": ["x"]}),
        ("bernoulli", {}, {"priors": {"A:B": pr.Prior("Normal", mu=0.1, sigma=0.2)}}),
        ("bernoulli", {}, {"priors": {"A": pr.Prior("Normal", mu=0.1, sigma=0.2)}}),
        ("binomial", {"trials": 5}, {"trials": "trials"}),
        ("poisson", {}, {"exposure": "t"}),
        ("negative_binomial", {"alpha": 2}, {"covariates": ["x"]}),
        ("gamma", {"shape": 2}, {}),
        ("gaussian", {"sigma": 3}, {"covariates": ["x"], "outcome": "sigma"}),
        ("gaussian", {"sigma": 3}, {"offset": "t", "weights": "w", "outcome": "term"}),
        ("gaussian", {"sigma": 3}, {"priors": {"sigma": pr.Prior("Uniform", lower=1, upper=9)}}),
    ],
)
def test_cached_functions_equal_the_models_graph(family, parameters, options):
    options = {"outcome": "Y", "factors": ["A", "B"], "family": family} | options
    for seed, rows in ((1, 60), (2, 90)):
        table = simulate_table(seed, family, rows, **parameters)
        model = pr.factorial(table.rename(columns={"Y": options["outcome"]}), **options)
    glm = get_small_glm(model)
    actual, expected = GlmTarget(model, glm), create_target(model)
    points = expected.density.start + np.random.default_rng(0).normal(
        size=(9, expected.density.size)
    )
    np.testing.assert_array_equal(actual.density.start, expected.density.start)
    np.testing.assert_allclose(actual.density(points), expected.density(points), rtol=1e-11)
    assert set(actual.checked_names) == set(expected.checked_names)
    first, second = (
        {"posterior": create_dataset(t.labels, t.compute_variables(points), ("draw",))}
        | create_data_groups(t)
        for t in (actual, expected)
    )
    assert first.keys() == second.keys()
    for group in second:
        xr.testing.assert_allclose(first[group], second[group], rtol=1e-11)
        assert list(first[group].dtypes.items()) == list(second[group].dtypes.items())
    modes = fit_whitening(glm.spec)[1]
    assert glm.modes == pytest.approx(modes, abs=1e-6)


def test_second_fit_of_a_structure_builds_no_graph(monkeypatch):
    def fit_model(seed):
        return sample_posterior(pr.regression("Y ~ A + x", tables[seed]), draws=100)

    tables = {seed: simulate_table(seed, "gaussian", 50 * seed, sigma=2) for seed in (1, 2)}
    fit_model(1)
    monkeypatch.setattr(Apply, "__init__", lambda *_: pytest.fail("a graph node was created"))
    assert fit_model(2).posterior["beta"].shape == (4, 100, 3)


def test_draws_do_not_depend_on_assembly():
    model = build_factorial()
    before = sample_posterior(model, draws=100).posterior
    assert [rv.name for rv in model.free_RVs] == ["beta_whitened"]
    after = sample_posterior(model, draws=100).posterior
    xr.testing.assert_equal(before, after)
    assert before.attrs["model_fingerprint"] == after.attrs["model_fingerprint"]


def test_changes_to_a_deferred_model_reach_the_sampler():
    with build_factorial() as model:
        pm.Normal("extra", 5, 0.01)
    assert sample_posterior(model).posterior["extra"].mean() == pytest.approx(5, abs=0.01)
    model = build_factorial()
    pr.set_data(model, CELL_COUNTS | {"y": [45, 22, 26, 29]})
    assert sample_posterior(model).posterior["beta"].sel(term="Intercept").mean() > 1


def test_deferred_model_can_be_copied_and_shared_between_threads():
    expected = set(build_factorial().named_vars)
    for duplicate in (copy.copy, copy.deepcopy, lambda x: cloudpickle.loads(cloudpickle.dumps(x))):
        assert set(duplicate(build_factorial()).named_vars) == expected
    model = build_factorial()
    model.check_bounds = False
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: model["beta"], range(4)))) == 1
    assert model.str_repr.__self__ is model and not model.check_bounds
    assert not hasattr(model, "misspelt")


def test_pickled_model_has_the_same_draws():
    model = pr.regression("Y ~ A + x", simulate_table(1, "gaussian", 50, sigma=2))
    restored = cloudpickle.loads(cloudpickle.dumps(model))
    assert restored.encoder.response.family.has_outcome_units
    xr.testing.assert_equal(*(sample_posterior(m, draws=100).posterior for m in (model, restored)))
