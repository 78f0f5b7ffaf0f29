import tracemalloc

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from arviz_stats.base import array_stats
from helpers import MAX_Z_SCORE, NO_COMPILE, sample_posterior, stack_chains
from scipy import special, stats

import pymc_reparam as pr
from pymc_reparam.diagnostics.psis import compute_pointwise_loo

pytestmark = pytest.mark.filterwarnings("ignore:DataTree.ds is deprecated")

# Priors in original units do not change when a group is left out.
PRIORS = {
    "Intercept": pr.Prior("Normal", mu=0, sigma=1),
    "x": pr.Prior("Normal", mu=0, sigma=1),
    "sd_g": pr.Prior("Gamma", alpha=8, beta=10),
}


@pytest.fixture(scope="module")
def table():
    rng, g = np.random.default_rng(5), np.repeat(np.arange(12), np.tile([4, 6, 8], 4))
    table = pd.DataFrame({"g": g, "h": np.arange(len(g)) % 2, "x": rng.normal(size=len(g))})
    eta = 0.5 * table.x + rng.normal(0, 0.7, 12)[g]
    table["w"] = np.arange(len(g)) % 3
    return table.assign(y=rng.normal(eta), b=rng.random(len(g)) < special.expit(eta))


def compute_reference_loo(log_likelihood):
    """Apply ArviZ to an array by draw and unit."""
    return array_stats.loo(log_likelihood.T[:, None, :], r_eff=1.0)


@pytest.mark.parametrize("draw_count", [100, 2000])
def test_psis_equals_that_of_arviz(draw_count):
    rng = np.random.default_rng(1)
    log_likelihood = -np.square(rng.normal(1, np.geomspace(0.01, 3, 30), (draw_count, 30))) - 900
    elpd, lpd, pareto_k = compute_pointwise_loo(log_likelihood.T, 1.0)
    np.testing.assert_allclose(
        [elpd, pareto_k, lpd - elpd], compute_reference_loo(log_likelihood), atol=1e-8
    )
    assert pareto_k.max() > 1


@pytest.mark.filterwarnings("ignore:(Estimated shape|Pareto k)")
@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x + (1 | g)", {}),
        ("b ~ h", {"family": "bernoulli"}),
        ("g ~ x", {"family": "negative_binomial", "offset": "h"}),
    ],
)
def test_loo_by_row_equals_that_of_arviz(table, formula, options):
    model = pr.regression(formula, table, **options)
    idata = sample_posterior(model, chains=1)
    actual = pr.loo(model, idata)
    expected = az.loo(pm.compute_log_likelihood(idata, model=model, **NO_COMPILE), pointwise=True)
    assert type(actual) is type(expected)
    for name in ("elpd", "se", "p", "elpd_i", "pareto_k", "good_k", "n_data_points", "warning"):
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), atol=1e-7)


@pytest.mark.filterwarnings("ignore:Pareto k")
def test_a_row_counts_as_often_as_its_weight(table):
    model = pr.regression("y ~ x", table, weights="w")
    idata = sample_posterior(model, chains=1)
    mean, sigma = stack_chains(pr.predict(model, idata, table)), stack_chains(idata.posterior.sigma)
    log_likelihood = stats.norm(mean, sigma[:, None]).logpdf(table.y) * table.w.values
    actual = pr.loo(model, idata).elpd_i.values
    np.testing.assert_allclose(
        actual[table.w > 0], compute_reference_loo(log_likelihood[:, table.w > 0])[0]
    )
    np.testing.assert_allclose(actual[table.w == 0], 0, atol=1e-12)


def integrate_intercept(family, idata, rows):
    """Compute one group's marginal log likelihood at each draw, by Gauss-Hermite quadrature."""
    nodes, weights = special.roots_hermitenorm(60)
    draws = {name: stack_chains(x)[..., None, None] for name, x in idata.posterior.items()}
    eta = draws["beta"][:, 0] + draws["beta"][:, 1] * rows.x.values + draws["sd_g"] * nodes[:, None]
    if family == "gaussian":
        logp = stats.norm.logpdf(rows.y.values, eta, draws["sigma"])
    else:
        logp = special.log_expit(np.where(rows.b, eta, -eta))
    return special.logsumexp(logp.sum(axis=2), axis=1, b=weights / weights.sum())


@pytest.mark.parametrize(("family", "outcome"), [("gaussian", "y"), ("bernoulli", "b")])
def test_loo_by_group_agrees_with_refitting(table, family, outcome):
    def fit_model(rows):
        priors = PRIORS | ({"sigma": pr.Prior("Gamma", alpha=8, beta=8)} if outcome == "y" else {})
        model = pr.regression(f"{outcome} ~ x + (1 | g)", rows, family=family, priors=priors)
        return model, sample_posterior(model)

    def compute_relative_mcse(log_values):
        values = np.exp(log_values - log_values.max()).reshape(4, -1)
        return array_stats.mcse(values) / values.mean()

    model, idata = fit_model(table)
    result = pr.loo(model, idata, unit="g")
    assert result.elpd_i.dims == ("g",) and result.n_data_points == 12
    for group in (0, 4, 8, 11):
        rows = table[table.g == group]
        refitted = integrate_intercept(family, fit_model(table[table.g != group])[1], rows)
        expected = special.logsumexp(refitted) - np.log(len(refitted))
        errors = map(compute_relative_mcse, (refitted, -integrate_intercept(family, idata, rows)))
        assert abs(result.elpd_i.sel(g=group) - expected) < MAX_Z_SCORE * np.hypot(*errors)


@pytest.mark.filterwarnings("ignore:Pareto k", "ignore::pymc_reparam.SamplingWarning")
@pytest.mark.parametrize("family", ["gaussian", "student_t"])
@pytest.mark.parametrize("terms", ["(x | g)", "(1 | g/h)", "(1 | g) + (1 | h)"])
def test_slopes_and_nested_effects_are_integrated_out(table, terms, family):
    # A Student-t with this many degrees of freedom is Gaussian, but takes the general path.
    priors = {"nu": pr.Prior("Gamma", alpha=1e4, beta=1e-3)} if family == "student_t" else {}
    model = pr.regression(f"y ~ x + {terms}", table, family=family, priors=priors)
    idata = sample_posterior(model, chains=1, draws=200, sampler="independence")
    draws = {name: stack_chains(x) for name, x in idata.posterior.items()}
    residuals = table.y.values - stack_chains(pr.predict(model, idata, table, population=True))
    if "u_h" in draws:
        residuals -= draws["u_h"][:, table.h]
    log_likelihood = []
    for _, rows in table.groupby("g"):
        sds = draws["sd_g"].reshape(200, -1, 1)
        design = np.column_stack([np.ones(len(rows)), rows.x])[:, : sds.shape[1]]
        correlation = np.where(
            np.eye(sds.shape[1]), 1, draws.get("corr_g", np.zeros((1, 1)))[..., None]
        )
        covariance = design @ (sds * correlation * sds.mT) @ design.T
        covariance += draws["sigma"][:, None, None] ** 2 * np.eye(len(rows))
        if "sd_g:h" in draws:
            covariance += draws["sd_g:h"][:, None, None] ** 2 * np.equal.outer(*[rows.h.values] * 2)
        pairs = zip(residuals[:, rows.index], covariance)
        log_likelihood.append([stats.multivariate_normal.logpdf(r, cov=c) for r, c in pairs])
    expected = compute_reference_loo(np.transpose(log_likelihood))[0]
    np.testing.assert_allclose(pr.loo(model, idata, unit="g").elpd_i, expected, atol=1e-4)


def test_results_can_be_compared_and_influential_rows_are_named(table):
    models = {name: pr.regression(f"y ~ {name}", table) for name in ("1", "x")}
    results = {name: pr.loo(model, sample_posterior(model)) for name, model in models.items()}
    assert list(az.compare(results).index) == ["x", "1"]
    model = pr.regression("y ~ x", table.assign(y=table.y.mask(table.index == 7, 1e3)))
    idata = sample_posterior(model)
    with pytest.warns(pr.SamplingWarning, match=r"1 of 72 units \(row 7\)"):
        assert pr.loo(model, idata).warning
    with pytest.raises(ValueError, match="unknown grouping or column of the model in unit= 'g'"):
        pr.loo(model, idata, unit="g")


def test_memory_does_not_grow_with_draws_times_rows():
    x = np.random.default_rng(1).normal(size=(2, 6000))
    model = pr.regression("y ~ x", {"x": x[0], "y": x[1]})
    idata = sample_posterior(model)
    tracemalloc.start()
    pr.loo(model, idata)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 8 * 4000 * 6000 / 4
