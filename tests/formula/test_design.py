"""Standardization preserves least squares for columns of any location and scale."""

import numpy as np
import pandas as pd
import pytest
from formula_helpers import FLAT_PRIORS
from helpers import COORDINATES, MAX_Z_SCORE, compute_moments, sample_posterior

import pymc_reparam as pr


def assert_least_squares(model, design, y):
    """Under flat priors the mean is least squares; default priors may shift it by 0.01 sd."""
    actual = compute_moments(sample_posterior(model), ["beta"])
    lengths = np.linalg.norm(design, axis=0)
    expected = np.linalg.lstsq(design / lengths, y)[0] / lengths
    prior_shift = 0 if model.parts.spec.request.priors else 0.01 * actual.sd
    assert (abs(actual["mean"] - expected) < MAX_Z_SCORE * actual.mcse_mean + prior_shift).all()


@pytest.mark.parametrize("coordinates", COORDINATES)
@pytest.mark.parametrize(
    ("formula", "columns"),
    [
        ("x + I(x**2)", lambda x, z: [x**0, x, x**2]),
        ("x * z", lambda x, z: [x**0, x, z, x * z]),
        ("x:z", lambda x, z: [x**0, x * z]),
        ("0 + I(x + 90)", lambda x, z: [x + 90]),
    ],
)
def test_flat_priors_give_least_squares(table, formula, columns, coordinates):
    priors = {"coefficients": pr.Prior("Flat")} if formula[0] == "0" else FLAT_PRIORS
    model = pr.regression(f"y ~ {formula}", table, priors=priors, coordinates=coordinates)
    assert_least_squares(model, np.column_stack(columns(table.x, table.z)), table.y)


def test_default_priors_do_not_shrink_precise_estimates(table):
    rng, year = np.random.default_rng(1), np.arange(1945.0, 2025)
    table = table.assign(year=year, y=0.019 * (year - 1980) ** 2 + rng.normal(size=80))
    model = pr.regression("y ~ year + I(year**2)", table)
    assert_least_squares(model, np.column_stack([year**0, year, year**2]), table.y)
    table["temp"] = 37 + 0.3 * rng.normal(size=80)
    assert_least_squares(
        pr.regression("temp ~ 0 + f", table), pd.get_dummies(table.f) * 1.0, table.temp
    )


@pytest.mark.parametrize("coordinates", COORDINATES)
@pytest.mark.parametrize("priors", [None, FLAT_PRIORS])
def test_slopes_do_not_depend_on_the_origin_of_timestamps(table, coordinates, priors):
    table["t"] = (table.x * 1000).round()
    unshifted, shifted = (
        compute_moments(
            sample_posterior(
                pr.regression("y ~ t * A", data, priors=priors, coordinates=coordinates)
            ),
            ["beta", "sigma"],
        )
        for data in (table, table.assign(t=table.t + 1.7e9))
    )
    rows = ["beta[t]", "beta[t:A]", "sigma"]
    error = np.hypot(unshifted.mcse_mean, shifted.mcse_mean)
    assert (abs(unshifted["mean"] - shifted["mean"]) < MAX_Z_SCORE * error)[rows].all()


@pytest.mark.parametrize("base", [0, 1])
def test_variation_above_rounding_error_is_estimated(table, base):
    table["x"] = table.x.round()
    unscaled = compute_moments(sample_posterior(pr.regression("y ~ x", table)), ["beta"]).iloc[1]
    scaled = compute_moments(
        sample_posterior(pr.regression("y ~ x", table.assign(x=base + table.x * 2.0**-40))),
        ["beta"],
    ).iloc[1]
    assert (
        abs(scaled["mean"] * 2.0**-40 - unscaled["mean"])
        < MAX_Z_SCORE * np.sqrt(2) * unscaled.mcse_mean
    )


def test_collinear_columns_fit_and_are_named(table):
    with pytest.warns(pr.ModelWarning, match="cannot separate the terms 'x', 'z', 's';"):
        model = pr.regression("y ~ x + z + A + s", table.assign(s=table.x + table.z + 1e6 - 1e6))
    with pytest.warns(pr.ModelWarning, match="cannot separate"):
        wide_model = pr.regression("y ~ x * z * k", table[:5])
    for fitted in (model, wide_model):
        assert pr.summary(sample_posterior(fitted)).r_hat.max() < 1.01
