"""The coding of binary outcomes, and outcomes of extreme scale or with ties."""

import numpy as np
import pytest
from formula_helpers import assert_same_posterior, build_count_model, build_factorial, replace_value
from helpers import MAX_Z_SCORE, sample_posterior

import pymc_reparam as pr


@pytest.mark.parametrize(
    "values",
    [(0.0, 1.0), (False, True), ("no", "yes"), ("N", "Y"), ("FALSE", "True"), ("No ", "YES")],
)
def test_the_affirmative_is_the_event(table, values):
    assert_same_posterior(build_factorial, table, table.assign(Y=np.array(values)[table.Y]))


@pytest.mark.parametrize("values", [(1, 2), ("dead", "alive")])
def test_other_outcomes_need_an_event(table, values):
    other = table.assign(Y=np.array(values)[table.Y])
    with pytest.raises(ValueError, match="event="):
        build_factorial(other)
    with pytest.raises(ValueError, match="not among them"):
        build_factorial(other, event="gone")
    assert_same_posterior(build_factorial, table, other, event=values[1])


def test_a_single_row_without_an_event_fits():
    with pytest.warns(pr.ModelWarning, match="only the prior bounds"):
        model = pr.regression("y ~ 1", {"y": [0]}, family="bernoulli")
    assert pr.summary(sample_posterior(model))["mean"].item() < 0


@pytest.mark.parametrize(
    "build", [pr.robust_regression, lambda *a: pr.regression(*a, family="student_t")]
)
def test_ties_are_named_when_sigma_collapses(table, build):
    table["y"] = np.where(np.arange(80) % 5, 3, np.resize([1, 2, 4, 5], 80))
    with pytest.warns(
        pr.ModelWarning, match="ties are the cause: 80% of the outcomes are tied at 3"
    ):
        sample_posterior(build("y ~ x", table))


@pytest.mark.parametrize(
    "build", [pr.robust_regression, lambda *a: pr.regression(*a, family="student_t")]
)
def test_a_gross_outlier_does_not_raise_the_lower_bound_of_sigma(table, build):
    table["y"] = table.x + np.random.default_rng(1).normal(size=80)
    summary = pr.summary(sample_posterior(build("y ~ x", replace_value(table, "y", 1e7, float))))
    assert (
        summary.q95["sigma"] < 1.2
        and abs(summary["mean"]["beta[x]"] - 1) < MAX_Z_SCORE * summary.sd["beta[x]"]
    )


def test_a_very_wide_bounded_prior_gives_the_precise_estimate(table):
    table = table.assign(k=np.random.default_rng(1).poisson(np.exp(8 + table.x)), x=1e3 * table.x)
    summary = pr.summary(
        sample_posterior(build_count_model(table, priors={"x": pr.Prior("HalfNormal", sigma=10)}))
    )
    assert abs(summary["mean"]["beta[x]"] - 1e-3) < MAX_Z_SCORE * summary.sd["beta[x]"]
    assert summary.sd["beta[x]"] < 1e-7


def test_a_very_small_sigma_is_above_its_lower_bound(table):
    noise = 1e-7 * np.random.default_rng(1).normal(size=80)
    summary = pr.summary(
        sample_posterior(pr.robust_regression("y ~ x", table.assign(y=table.x + noise)))
    )
    assert summary.q5["sigma"] < noise.std() * 1.05 and summary.q95["sigma"] > noise.std() * 0.8
