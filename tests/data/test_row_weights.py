"""Trials, weights and exposures are equivalent to the rows that they represent."""

import numpy as np
import pytest
from formula_helpers import (
    assert_same_posterior,
    build_count_model,
    build_factorial,
    evaluate_posterior,
)
from helpers import MAX_Z_SCORE, compute_moments, sample_posterior

import pymc_reparam as pr


def test_trials_equal_individual_rows(table):
    cells = table.groupby(["A", "B", "k"]).Y.agg(Y="sum", n="size").reset_index()
    assert_same_posterior(
        lambda t, **o: build_factorial(t, covariates=["k"], **o), table, cells, trials="n"
    )


@pytest.mark.parametrize("formula", ["y ~ x * A + (z | g)", "y ~ bs(x, df=4) + scale(z)", "Y ~ f"])
def test_weights_equal_repeated_rows(table, formula):
    def build_regression(data, **options):
        return pr.regression(
            formula, data, family="gaussian" if "y" in formula else "bernoulli", **options
        )

    table.loc[[table.x.idxmin(), table.x.idxmax()], "k"] = 2
    assert (table.k == 0).any()
    assert_same_posterior(
        build_regression, table.loc[table.index.repeat(table.k)], table, weights="k"
    )


def test_exposure_is_a_log_offset_in_any_unit(table):
    logged = table.assign(o=np.log(table.x))
    expected = evaluate_posterior(build_count_model(logged, offset="o", coordinates="raw"))
    np.testing.assert_allclose(
        evaluate_posterior(build_count_model(table, exposure="x", coordinates="raw")), expected
    )
    for formula in ("k ~ f", "k ~ 0 + f"):
        years, seconds = (
            compute_moments(
                sample_posterior(
                    pr.regression(formula, table.assign(t=t), family="poisson", exposure="t")
                ),
                ["beta"],
            )
            for t in (table.x, table.x * 3e7)
        )
        shift = years["mean"].iloc[0] - seconds["mean"].iloc[0]
        assert abs(shift - np.log(3e7)) < MAX_Z_SCORE * np.sqrt(2) * years.mcse_mean.iloc[0]
