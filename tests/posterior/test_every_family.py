"""The functions of the draws, on families with categories, zero parts and several predictors."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from helpers import MAX_Z_SCORE, NO_COMPILE, sample_posterior, stack_chains
from random_models import FURTHER_FAMILIES, create_random_table
from scipy.special import expit, logsumexp, softmax

import pymc_reparam as pr
from pymc_reparam.diagnostics.psis import compute_pointwise_loo

pytestmark = pytest.mark.filterwarnings("ignore::pymc_reparam.SamplingWarning")

FORMULAS = {"gaussian": {"sigma": "~ f"}, "hurdle_gamma": {"zero_probability": "~ a + z"}}


def fit_family(family, terms="a + x"):
    table = create_random_table(np.random.default_rng(1), family)
    options = {
        "trials": "n" if family == "beta_binomial" else None,
        "formulas": FORMULAS.get(family),
    }
    model = pr.regression(f"y ~ {terms}", table, family=family, **options)
    return table, model, sample_posterior(model, draws=100, chains=1, sampler="independence")


@pytest.mark.parametrize("family", ["gaussian", *FURTHER_FAMILIES])
def test_functions_of_the_draws_agree_with_each_other(family, tmp_path):
    table, model, idata = fit_family(family)
    assert f"Family: {family}" in pr.describe(model)
    assert np.isfinite(pr.compute_log_prior(model, idata).log_prior.beta).all()

    has_categories = family in ("ordinal", "categorical")
    kind = "probability" if has_categories else "mean"
    expected = pr.predict(model, idata, table, kind=kind)
    outcomes = pr.predict(model, idata, table, kind="response", random_seed=1)
    residuals = (outcomes == expected.category if has_categories else outcomes) - expected
    dims = ("chain", "draw", "row")
    error = residuals.std(dims) / np.sqrt(outcomes.size)
    assert (abs(residuals.mean(dims)) < MAX_Z_SCORE * error).all()

    result = pr.report(model, idata, "a").table
    treated = pr.predict(model, idata, table.assign(a=1), kind=kind)
    adjusted = treated.sum("row") / (table.n.sum() if family == "beta_binomial" else len(table))
    actual = result.filter(regex=r"^adjusted(\[.*\])?$").loc["a=1"]
    np.testing.assert_allclose(actual, adjusted.median(("chain", "draw")))

    log_likelihood = pm.compute_log_likelihood(idata, model=model, **NO_COMPILE).log_likelihood.y
    elpd = compute_pointwise_loo(stack_chains(log_likelihood).T, 1.0)[0]
    np.testing.assert_allclose(pr.loo(model, idata).elpd_i, elpd)

    pr.save(tmp_path / "fit.nc", model, idata, rows=False)
    loaded = pr.load(tmp_path / "fit.nc")
    xr.testing.assert_allclose(pr.predict(*loaded, table, kind=kind), expected)
    xr.testing.assert_allclose(
        pr.contrasts(*loaded, "a").draws, pr.contrasts(model, idata, "a").draws
    )


def test_ordinal_scales():
    table, model, idata = fit_family("ordinal")
    beta, cutpoints = stack_chains(idata.posterior.beta), stack_chains(idata.posterior.cutpoints)

    def compute_shares(a, x):
        eta = beta[:, :1] * a + beta[:, 1:] * x
        cumulative = expit(cutpoints[:, None] - eta[..., None]).mean(axis=1)
        return np.diff(cumulative, prepend=0, append=1)

    def get_draws(**arguments):
        return stack_chains(pr.contrasts(model, idata, "a", **arguments).draws)

    for marginal, x in ((None, table.x.values), (False, table.x.mean())):
        control, treated = compute_shares(0, x), compute_shares(1, x)
        wins = np.einsum("si,ij,sj->s", treated, np.tri(4) - np.eye(4) / 2, control)
        np.testing.assert_allclose(
            get_draws(scale="win_probability", marginal=marginal)[:, 0], wins
        )
        np.testing.assert_allclose(
            get_draws(scale="risk_ratio", marginal=marginal), treated / control
        )
    np.testing.assert_allclose(get_draws(scale="odds_ratio", marginal=True), np.exp(beta[:, :1]))
    result = pr.contrasts(model, idata, "a", scale="win_probability")
    assert result.table["threshold"].item() == 0.5
    assert (
        result.table["p_above"].item()
        == result.best["p_highest"].iloc[1]
        == (beta[:, 0] > 0).mean()
    )


def test_categorical_contrasts_have_a_row_for_each_category():
    table, model, idata = fit_family("categorical")
    result = pr.contrasts(model, idata, "a")
    assert list(result.table.index) == ["a=1 vs a=0 | y=l", "a=1 vs a=0 | y=m"]
    np.testing.assert_allclose(result.draws, idata.posterior.beta.sel(term="a"))
    linear = pr.predict(model, idata, table, kind="linear")
    probabilities = pr.predict(model, idata, table, kind="probability")
    assert list(probabilities.category) == ["k", "l", "m"]
    np.testing.assert_allclose(
        probabilities, softmax(linear.pad(category=(1, 0), constant_values=0), -1)
    )
    with pytest.raises(ValueError, match="kind='probability'"):
        pr.predict(model, idata, table)


def test_the_mean_of_a_hurdle_includes_its_zeros():
    table, model, idata = fit_family("hurdle_gamma")
    beta, zero = (stack_chains(idata.posterior[x]) for x in ("beta", "zero_probability_beta"))
    means = [
        np.exp(beta @ [1, a, table.x.mean()]) * expit(-zero @ [1, a, table.z.mean()])
        for a in (0, 1)
    ]
    result = pr.contrasts(model, idata, "a", scale="mean_ratio", marginal=False)
    np.testing.assert_allclose(stack_chains(result.draws)[:, 0], means[1] / means[0])


def test_loo_integrates_effects_in_another_predictor():
    table = create_random_table(np.random.default_rng(1), "gaussian", rows=60)
    model = pr.regression("y ~ x", table, formulas={"sigma": "~ (1 | h)"})
    idata = sample_posterior(model, draws=400, chains=1, sampler="independence")
    draws = {name: stack_chains(x) for name, x in idata.posterior.items()}
    residuals = table.y.values - stack_chains(pr.predict(model, idata, table))
    squares, grid = pd.DataFrame(residuals.T**2).groupby(table.h), np.linspace(-7, 7, 300)
    log_sigma = draws["sigma_beta"] + draws["sd_sigma_h"][:, None] * grid
    logp = -squares.sum().values[..., None] / (2 * np.exp(2 * log_sigma))
    logp -= squares.size().values[:, None, None] * (log_sigma + np.log(2 * np.pi) / 2)
    expected = compute_pointwise_loo(logsumexp(logp, 2, softmax(-(grid**2) / 2)), 1.0)[0]
    # The particles' weights have a coefficient of variation below 1, and there are 8 per draw.
    tolerance = MAX_Z_SCORE / np.sqrt(8 * 400)
    np.testing.assert_allclose(pr.loo(model, idata, unit="h").elpd_i, expected, atol=tolerance)


def test_the_rate_of_a_hurdle_is_computed_at_the_exposures_of_the_rows(tmp_path):
    table = create_random_table(np.random.default_rng(1), "hurdle_poisson")
    table = table.assign(days=np.linspace(200, 500, len(table)))
    model = pr.regression("y ~ a", table, family="hurdle_poisson", exposure="days")
    idata = sample_posterior(model, draws=100, chains=1, sampler="independence")
    pr.save(tmp_path / "fit.nc", model, idata, rows=False)
    for fit, days in [
        ((model, idata), table.days),
        (pr.load(tmp_path / "fit.nc"), table.days.mean()),
    ]:
        control, treated = (pr.predict(*fit, table.assign(a=a, days=days)) for a in (0, 1))
        actual = pr.contrasts(*fit, "a", scale="mean_difference").draws[..., 0]
        np.testing.assert_allclose(actual, (treated - control).sum("row") / table.days.sum())


@pytest.mark.parametrize("family", FORMULAS)
def test_a_contrast_that_the_main_formula_fixes_at_zero_is_refused(family):
    _, model, idata = fit_family(family, "x")
    column = {"gaussian": "f", "hurdle_gamma": "a"}[family]
    with pytest.raises(ValueError, match=f"'{column}' is in formulas.* not in the main formula"):
        pr.contrasts(model, idata, column)
    if family == "hurdle_gamma":
        assert pr.contrasts(model, idata, column, scale="mean_ratio").table["sd"].item() > 0
