"""Families, group structures and builders, under the PyMC and ArviZ calls that users make."""

import warnings
from itertools import product

import arviz as az
import numpy as np
import pymc as pm
import pytest
from helpers import NO_COMPILE, sample_posterior
from random_models import FAMILIES, FURTHER_FAMILIES, create_random_table

import pymc_reparam as pr
from pymc_reparam.graph.density import LogDensity

PYTHON_MODE = NO_COMPILE["compile_kwargs"]
GROUPS = {
    "none": "",
    "intercept": " + (1 | g)",
    "slope": " + (x | g)",
    "independent": " + (x || g)",
    "nested": " + (1 | a/h)",
    "crossed": " + (1 | g) + (1 | h)",
}
CLUSTERS = {"none": None, "intercept": "g", "crossed": ["g", "h"]}
OPTIONS = {
    "": {},
    "weights": {"weights": "w"},
    "probit": {"link": "probit"},
    "sigma": {"formulas": {"sigma": "~ z"}},
    "zeros": {"formulas": {"zero_probability": "~ z + (1 | f)"}},
    "status": {"status": "observed"},
    "meta": {"standard_error": "n"},
}
SURVIVAL_FAMILIES = ["cox", "weibull", "exponential", "lognormal"]
QUICK_CASES = [
    ("gaussian", "intercept", "regression", "sigma"),
    ("binomial", "none", "hex_factor", "probit"),
    ("ordinal", "intercept", "factorial", "weights"),
    ("categorical", "none", "factorial", ""),
]
SLOW_CASES = [
    ("hurdle_gamma", "none", "regression", "zeros"),
    ("bernoulli", "intercept", "factorial", "probit"),
    *product(FAMILIES + FURTHER_FAMILIES, GROUPS, ["regression"], [""]),
    *product(FAMILIES + FURTHER_FAMILIES, ["intercept"], ["factorial"], ["weights"]),
    *product(FAMILIES + FURTHER_FAMILIES, ["none", "crossed"], ["hex_factor"], [""]),
    *product(SURVIVAL_FAMILIES, ["none", "intercept"], ["regression", "hex_factor"], ["status"]),
    *product(["student_t"], GROUPS, ["robust_regression"], ["", "sigma"]),
    *product(["gaussian"], ["none", "intercept"], ["regression", "factorial"], ["meta", "sigma"]),
]
CASES = QUICK_CASES + [
    pytest.param(*case, marks=pytest.mark.slow) for case in SLOW_CASES if case not in QUICK_CASES
]


def build_case(family, groups, builder, option, coordinates="whitened"):
    outcome_family = "lognormal" if family in SURVIVAL_FAMILIES else family
    table = create_random_table(np.random.default_rng(2), outcome_family, rows=60)
    table["b"], table["observed"] = table.index % 2, table.index % 9 > 0
    options = OPTIONS[option] | {"coordinates": coordinates}
    options |= {"trials": "n"} if family in ("binomial", "beta_binomial") else {}
    options |= {} if builder == "robust_regression" else {"family": family}
    with warnings.catch_warnings(action="ignore", category=pr.ModelWarning):
        if builder.endswith("regression"):
            return getattr(pr, builder)(f"y ~ x{GROUPS[groups]}", table, **options)
        design = {"outcome": "y", "factors": ["a", "b"], "cluster": CLUSTERS[groups]}
        return getattr(pr, builder)(table, **design, **options)


def compute_point_logp(model, point):
    return model.compile_logp(mode="FAST_COMPILE")(
        {variable.name: point[variable.name] for variable in model.value_vars}
    )


def check_log_likelihood(model, idata):
    pm.compute_log_likelihood(idata, model=model, **NO_COMPILE)
    pointwise = idata.log_likelihood["y"]
    assert pointwise.dims == ("chain", "draw", "row") and np.isfinite(pointwise).all()
    # With so few rows and draws, ArviZ warns of large Pareto shapes.
    with warnings.catch_warnings(action="ignore"):
        loo, comparison = az.loo(idata, pointwise=True), az.compare({"a": idata, "b": idata})
    mean_density = np.log(np.exp(pointwise).mean(["chain", "draw"])).sum()
    assert loo.elpd_i.shape == (60,) and loo.elpd < mean_density
    assert comparison["elpd_diff"].tolist() == [0, 0]


def check_package_results(model, idata, directory):
    """Compare this package's LOO and predictions with ArviZ's and with a file without rows."""
    with warnings.catch_warnings(action="ignore"):
        assert pr.loo(model, idata).elpd == pytest.approx(az.loo(idata).elpd, abs=0.5)
    table = {"x": [0.5, 2.0], "z": [1.0, -1.0], "a": [0, 1], "b": [1, 1], "n": [3, 4]}
    options = {"kind": "probability" if model.encoder.response.categories else "mean"}
    expected = pr.predict(model, idata, table, population=True, **options)
    pr.save(directory / "summary.nc", model, idata, rows=False)
    actual = pr.predict(*pr.load(directory / "summary.nc"), table, population=True, **options)
    np.testing.assert_allclose(actual, expected, rtol=1e-9)


def check_predictive(model, idata):
    family = model.parts.spec.family
    prior = pm.sample_prior_predictive(5, model, random_seed=1, compile_kwargs=PYTHON_MODE)
    assert prior.prior["beta"].shape[2:] == idata.posterior["beta"].shape[2:]
    predictive = pm.sample_posterior_predictive(idata, model, random_seed=1, **NO_COMPILE)
    rows = model.parts.spec.rows
    for draws in (prior.prior_predictive["y"], predictive.posterior_predictive["y"]):
        assert family.compute_support_mask(draws.values, {"trials": rows.trials}).all()
    quantiles = np.quantile(predictive.posterior_predictive["y"], [0.2, 0.8])
    assert quantiles[0] <= np.median(rows.outcome) <= quantiles[1]


def check_graph_operations(model):
    density = LogDensity(model, model.parts.start)
    point = density.unravel_points(density.start + 0.1)
    expected = density(density.start[None] + 0.1)[0]
    assert compute_point_logp(model.copy(), point) == pytest.approx(expected)

    outcome = model.parts.spec.rows.outcome.astype(model["y"].dtype)
    [beta] = density.create_evaluator([model["beta"]]).evaluate_point(*point.values())
    assert compute_point_logp(pm.observe(model, {"y": outcome}), point) == pytest.approx(expected)
    shifted = compute_point_logp(pm.do(model, {"beta": beta + 3}), point)
    assert np.isfinite(shifted) and shifted < expected - 10


def check_storage(model, idata, directory):
    pr.save(directory / "fit.nc", model, idata)
    loaded, loaded_idata = pr.load(directory / "fit.nc")
    assert pr.describe(loaded) == pr.describe(model)
    assert pr.summary(loaded_idata).equals(pr.summary(idata))
    densities = [LogDensity(m, m.parts.start, is_stable=True) for m in (model, loaded)]
    assert densities[1](densities[0].start[None]) == pytest.approx(
        densities[0](densities[0].start[None])
    )


@pytest.mark.parametrize(("family", "groups", "builder", "option"), CASES)
def test_pymc_and_arviz_calls(family, groups, builder, option, tmp_path):
    model = build_case(family, groups, builder, option)
    with warnings.catch_warnings(action="ignore", category=pr.SamplingWarning):
        idata = sample_posterior(model, sampler="independence", draws=30, chains=2)
    check_storage(model, idata, tmp_path)
    check_log_likelihood(model, idata)
    check_package_results(model, idata, tmp_path)
    check_predictive(model, idata)
    check_graph_operations(model)


@pytest.mark.parametrize("coordinates", ["raw", "qr"])
def test_group_intercepts_can_be_copied_in_other_coordinates(coordinates):
    check_graph_operations(build_case("bernoulli", "intercept", "factorial", "", coordinates))
