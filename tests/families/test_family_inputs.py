"""Invalid and degenerate inputs of the families, and the independence of their priors of units."""

import numpy as np
import pandas as pd
import pytest
from helpers import assert_moments_match, compute_moments, sample_posterior
from random_models import create_random_table

import pymc_reparam as pr
from pymc_reparam.graph.density import LogDensity

X = [0.3, 1.2, 2.0, 2.4, 3.3, 4.1]
NUMBERS = [1.0, 3.0, 2.0, 5.0, 4.0, 4.0]
NORMAL = pr.Prior("Normal", mu=0, sigma=1)
GRADES = ["none", "mild", "moderate", "severe"]


@pytest.mark.parametrize(
    ("outcome", "options", "message"),
    [
        (list("abcabc"), {"family": "ordinal"}, "'y' holds unordered text.*ordered=True"),
        (pd.Categorical(list("abcabc")), {"family": "ordinal"}, "'y' holds unordered text"),
        ([2] * 6, {"family": "ordinal"}, "'y' is constant"),
        (["a", "A", "b"] * 2, {"family": "categorical"}, "differ only in case"),
        (["a", "NA", "b"] * 2, {"family": "categorical"}, "'NA'"),
        (list("abcabc"), {"family": "categorical", "offset": "x"}, "offset= needs family="),
        ([0, 0.2, 0.5] * 2, {"family": "beta"}, "'y' must be strictly between.*beta_binomial"),
        ([1, 0.2, 0.5] * 2, {"family": "beta"}, "'y' must be strictly between 0 and 1"),
        ([0, 1, 2] * 2, {"family": "gamma"}, "'y' must be positive.*hurdle_gamma"),
        ([0.1] * 6, {"family": "gamma"}, "'y' is constant"),
        ([-1, 0, 2] * 2, {"family": "hurdle_gamma"}, "'y' must be 0 or more"),
        ([0, 3, 3] * 2, {"family": "hurdle_lognormal"}, "fit outcome 'y' exactly"),
        ([0, 1.5, 2] * 2, {"family": "hurdle_poisson"}, "'y' must hold whole numbers"),
        (NUMBERS, {"family": "beta_binomial"}, "needs trials="),
        (NUMBERS, {"family": "gamma", "exposure": "x"}, "exposure= needs family='poisson'"),
        (NUMBERS, {"family": "ordnal"}, "Did you mean 'ordinal'"),
        (NUMBERS, {"family": "zip"}, "Did you mean 'zero_inflated_poisson'"),
        (NUMBERS, {"family": "multinomial"}, "Did you mean 'categorical'"),
        (NUMBERS, {"family": "normal"}, "Did you mean 'gaussian'"),
        (NUMBERS, {"family": "poisson", "link": "probit"}, "link of family='poisson'.*'log'"),
        ([-1, -2, -4] * 2, {"link": "log"}, "positive mean"),
        (NUMBERS, {"formulas": {"sigam": "~ x"}}, "Did you mean 'sigma'"),
        (NUMBERS, {"formulas": {"sigma": "y ~ x"}}, "must have the form '~ arm'"),
        (NUMBERS, {"formulas": {"sigma": "~ y"}}, "'y' is both the outcome and a predictor"),
        (NUMBERS, {"formulas": {"sigma": "~ x"}, "standard_error": "x"}, "unknown parameter"),
        (NUMBERS, {"formulas": {"sigma": "~ x"}, "priors": {"sigma": NORMAL}}, "'sigma_beta'"),
        (NUMBERS, {"standard_error": "zero"}, "standard_error 'zero' must be positive"),
        (NUMBERS, {"family": "poisson", "standard_error": "x"}, "needs family='gaussian'"),
        (NUMBERS, {"family": "ordinal", "priors": {"cutpoints": NORMAL}}, "cutpoint_log_gaps"),
        (
            NUMBERS,
            {"family": "hurdle_poisson", "priors": {"zero_probability": pr.Prior("HalfNormal")}},
            "zero_probability is at most 1",
        ),
    ],
)
def test_invalid_input_names_its_cause(outcome, options, message):
    with pytest.raises(ValueError, match=message):
        pr.regression("y ~ x", {"x": X, "y": outcome, "zero": np.zeros(6)}, **options)


def test_ordinal_formula_cannot_remove_the_intercept():
    with pytest.raises(ValueError, match="cutpoints in place of an intercept"):
        pr.regression("y ~ 0 + x", {"x": X, "y": NUMBERS}, family="ordinal")


@pytest.mark.parametrize("family", ["ordinal", "categorical"])
def test_too_many_categories_are_refused(family):
    with pytest.raises(ValueError, match="300 categories, and the limit"):
        pr.regression("y ~ 1", {"y": np.arange(300)}, family=family)


def test_argument_of_another_package_gets_its_name_here():
    with pytest.raises(TypeError, match="Did you mean 'standard_error'"):
        pr.regression("y ~ x", {"x": X, "y": NUMBERS}, se="x")


@pytest.mark.parametrize("empty", ["none", "moderate"])
def test_empty_ordinal_category_is_kept_and_leaves_the_effect_alone(empty):
    table = create_random_table(np.random.default_rng(0), "ordinal", rows=400)
    used = [grade for grade in GRADES if grade != empty]
    grades = np.array(used)[np.minimum(table.y, 2)]
    with pytest.warns(pr.ModelWarning, match=f"No rows are in the categories '{empty}'"):
        model = pr.regression(
            "y ~ x", table.assign(y=pd.Categorical(grades, GRADES, True)), family="ordinal"
        )
    assert model.coords["cutpoint"] == ("none|mild", "mild|moderate", "moderate|severe")
    reduced = pr.regression("y ~ x", table.assign(y=np.minimum(table.y, 2)), family="ordinal")
    actual, expected = (compute_moments(sample_posterior(m), ["beta"]) for m in (model, reduced))
    assert_moments_match(actual, expected)


def test_ordinal_with_two_categories_is_a_logistic_regression():
    table = create_random_table(np.random.default_rng(0), "bernoulli", rows=400)
    ordinal, logistic = (
        sample_posterior(pr.regression("y ~ x", table, family=family))
        for family in ("ordinal", "bernoulli")
    )
    assert ordinal.posterior["term"].values.tolist() == ["x"]
    ordinal.posterior["beta[Intercept]"] = -ordinal.posterior["cutpoints"].sum("cutpoint")
    assert_moments_match(compute_moments(ordinal), compute_moments(logistic, ["beta"]))


def test_hurdle_without_zeros_has_the_conjugate_posterior():
    table = create_random_table(np.random.default_rng(0), "gamma", rows=98)
    with pytest.warns(pr.ModelWarning, match="no zeros.*rests on the prior"):
        model = pr.regression("y ~ x", table, family="hurdle_gamma")
    expected = pd.DataFrame({"mean": 0.01, "sd": np.sqrt(0.0099 / 101)}, ["zero_probability"])
    assert_moments_match(compute_moments(sample_posterior(model)), expected)


@pytest.mark.parametrize(
    ("family", "value", "options", "message"),
    [
        ("ordinal", 3, {}, "Separation: the terms .*'a'"),
        ("categorical", "k", {}, "Separation: the terms .*'a'"),
        ("zero_inflated_poisson", 0, {}, "Separation: the terms .*'a'"),
        ("hurdle_poisson", 1, {}, "Separation: the terms .*'a'"),
        ("hurdle_gamma", 0, {}, "cannot separate the terms 'a'"),
        ("hurdle_gamma", 1.5, {"formulas": {"zero_probability": "~ a"}}, "of zero_probability"),
    ],
)
def test_arm_with_one_outcome_rests_on_the_prior(family, value, options, message):
    table = create_random_table(np.random.default_rng(0), family)
    table.loc[table.a == 1, "y"] = value
    with pytest.warns(pr.ModelWarning, match=message):
        pr.regression("y ~ a", table, family=family, **options)
    keys = ["zero_probability_beta", "zero_probability_beta[Intercept]"] if options else []
    flat = dict.fromkeys(["Intercept", "a", *keys], pr.Prior("Flat"))
    with pytest.raises(ValueError, match="no proper posterior"):
        pr.regression("y ~ a", table, family=family, priors=flat, **options)


@pytest.mark.parametrize(
    ("family", "formula", "options"),
    [
        ("gamma", "y ~ x", {"formulas": {"shape": "~ x"}}),
        ("gamma", "y ~ 0 + f", {}),
        ("hurdle_lognormal", "y ~ x", {}),
        ("gaussian", "y ~ x", {"link": "log"}),
        ("gaussian", "y ~ x", {"formulas": {"sigma": "~ x + (1 | g)"}}),
        ("gaussian", "y ~ x", {"formulas": {"sigma": "~ 0 + f"}}),
        ("student_t", "y ~ x + (1 | g)", {"standard_error": "n"}),
    ],
)
def test_whitened_posterior_does_not_depend_on_units(family, formula, options):
    table, differences = create_random_table(np.random.default_rng(0), family), []
    for unit in (1, 1e7, 1e-7):
        scaled = table.assign(y=table.y * unit, n=table.n * unit, x=table.x / unit)
        model = pr.regression(formula, scaled, family=family, **options)
        density = LogDensity(model, model.parts.start, is_stable=True)
        # Distances from the origin of a standard normal do not depend on the rotation.
        steps = np.vstack([np.zeros(density.size), 0.1 * np.eye(density.size)])
        logp = density(density.start + steps) + density(density.start - steps)
        differences.append((logp[0] - logp[1:]).sum() / 0.01)
    np.testing.assert_allclose(differences[1:], differences[0], rtol=0.01)


@pytest.mark.parametrize("link", ["identity", "log"])
def test_risk_on_the_boundary_of_its_link_has_the_exact_posterior(link):
    events = {"identity": 0, "log": 50}[link]
    table = {"arm": ["a", "b"], "y": [20, events], "n": [50, 50]}
    priors = {"coefficients": pr.Prior("Flat")}
    model = pr.regression(
        "y ~ 0 + arm", table, family="binomial", trials="n", link=link, priors=priors
    )
    # The boundary arm's risk is Beta(1, 51), or the exponential of -Exponential(50).
    mean, sd = {"identity": (1 / 52, np.sqrt(51 / 53) / 52), "log": (-1 / 50, 1 / 50)}[link]
    expected = pd.DataFrame({"mean": mean, "sd": sd}, ["beta[arm[b]]"])
    assert_moments_match(compute_moments(sample_posterior(model)), expected)


def test_predictor_that_orders_all_categories_rests_on_the_prior():
    table = pd.DataFrame({"x": np.arange(30), "y": np.arange(30) // 10})
    with pytest.warns(pr.ModelWarning, match="Separation: the terms .*'x'"):
        pr.regression("y ~ x", table, family="ordinal")
    table.loc[12, "y"] = 2
    assert pr.regression("y ~ x", table, family="ordinal").parts.spec.notes == ()
