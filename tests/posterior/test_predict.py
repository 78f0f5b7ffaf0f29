import tracemalloc

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from helpers import (
    COORDINATES,
    MAX_Z_SCORE,
    NO_COMPILE,
    sample_posterior,
    sample_prior,
    stack_chains,
)
from scipy import stats

import pymc_reparam as pr


@pytest.fixture(scope="module")
def table():
    rng, n = np.random.default_rng(2), 120
    table = pd.DataFrame({"x": rng.normal(50, 9, n), "g": np.tile(list("abcdef"), 20)})
    table = table.assign(k=rng.choice(["u", "v"], n), n=rng.integers(5, 9, n))
    return table.assign(y=table.x / 9 + rng.normal(size=n), c=rng.integers(5, size=n))


@pytest.fixture(scope="module")
def linear_fit(table):
    model = pr.regression("y ~ x + k", table)
    return model, sample_posterior(model)


@pytest.mark.parametrize("coordinates", COORDINATES)
def test_known_groups_and_the_population_follow_the_reported_draws(table, coordinates):
    model = pr.regression("y ~ x + (x | g)", table, coordinates=coordinates)
    idata = sample_prior(model)
    beta, u = stack_chains(idata.prior.beta), stack_chains(idata.prior.u_g)
    for rows in (1, 7, 50):
        new = table.tail(rows)
        design = np.column_stack([np.ones(rows), new.x])
        group_terms = np.einsum("srk,rk->sr", u[:, new.index % 6], design)
        actual = pr.predict(model, idata, new)
        assert actual.dims == ("chain", "draw", "row") and list(actual.row) == list(new.index)
        np.testing.assert_allclose(stack_chains(actual), beta @ design.T + group_terms, atol=1e-9)
        actual = pr.predict(model, idata, new[["x"]], population=True)
        np.testing.assert_allclose(stack_chains(actual), beta @ design.T, atol=1e-9)


def test_a_new_group_has_one_independent_effect_for_each_draw(table):
    model = pr.regression("y ~ x + (x | g)", table)
    idata = sample_prior(model, 400)
    new = {"x": [0, 1, 0, 0], "g": ["p", "p", "p", "q"]}
    fixed = pr.predict(model, idata, new, population=True)
    first, shifted, repeated, other = stack_chains(
        pr.predict(model, idata, new, random_seed=1) - fixed
    ).T
    np.testing.assert_allclose(first, repeated, atol=1e-9)
    (sd, slope_sd), [corr] = stack_chains(idata.prior.sd_g).T, stack_chains(idata.prior.corr_g).T
    slope = ((shifted - first) / slope_sd - corr * first / sd) / np.sqrt(1 - corr**2)
    normals = np.array([first / sd, other / sd, slope])
    errors = np.sqrt((1 + np.eye(3)) / 400)
    assert (np.abs(normals @ normals.T / 400 - np.eye(3)) < MAX_Z_SCORE * errors).all()


FAMILIES = {
    "gaussian": ("y", {"offset": "n"}, lambda m, p: stats.norm(m, p["sigma"])),
    "student_t": ("y", {}, lambda m, p: stats.t(p["nu"], m, p["sigma"])),
    "bernoulli": ("I(c > 2)", {}, lambda m, p: stats.bernoulli(m)),
    "binomial": ("c", {"trials": "n"}, lambda m, p: stats.binom(40, m / 40)),
    "poisson": ("c", {"exposure": "n"}, lambda m, p: stats.poisson(m)),
    "negative_binomial": (
        "c",
        {"exposure": "n"},
        lambda m, p: stats.nbinom(p["alpha"], p["alpha"] / (p["alpha"] + m)),
    ),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_responses_follow_the_family_at_new_sizes(table, family):
    outcome, options, distribution = FAMILIES[family]
    model = pr.regression(f"{outcome} ~ x", table, family=family, **options)
    idata, new = sample_prior(model, 20), table[["x"]].assign(n=40)
    mean, linear = (stack_chains(pr.predict(model, idata, new, kind=k)) for k in ("mean", "linear"))
    eta = stack_chains(idata.prior.beta) @ [np.ones(len(new)), new.x]
    shift = 40 * ("offset" in options) + np.log(40) * ("exposure" in options)
    np.testing.assert_allclose(linear, eta + shift, atol=1e-9)
    y = stack_chains(pr.predict(model, idata, new, kind="response", random_seed=1))
    expected = distribution(mean, {name: x.values[0, :, None] for name, x in idata.prior.items()})
    jitter = expected.pmf(y) * np.random.default_rng(1).random(y.shape) if y.dtype == int else 0
    assert stats.kstest((expected.cdf(y) - jitter).ravel(), "uniform").pvalue > 2 * stats.norm.sf(
        MAX_Z_SCORE
    )


def test_many_rows_take_little_more_memory_than_the_result(table):
    model = pr.regression("y ~ x + (1 | g)", table)
    idata, rows = sample_prior(model, 200), 100_000
    new = {"x": np.linspace(30, 70, rows), "g": np.arange(rows) // 2}
    tracemalloc.start()
    actual = pr.predict(model, idata, new, kind="response", random_seed=1)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 1.3 * actual.nbytes
    # Each block of draws has random numbers of its own.
    noise = np.diff(stack_chains(actual)[:, :2000])[:, ::2]
    assert np.abs(np.corrcoef(noise) - np.eye(200)).max() < 0.5


def test_timestamps_keep_their_precision(table):
    actual = []
    for origin in (0, 1.7e9):
        shifted = table.assign(x=table.x.round() + origin, z=table.n + origin)
        model = pr.regression("y ~ x * z", shifted, coordinates="standardized")
        actual.append(pr.predict(model, sample_posterior(model), shifted.head()))
    np.testing.assert_allclose(
        actual[0].mean("draw"), actual[1].mean("draw"), atol=MAX_Z_SCORE * 0.3 / 30
    )


def test_thinned_draws_and_those_of_pymc(table, linear_fit):
    model, idata = linear_fit
    selection = {"chain": [2], "draw": slice(5, None, 7)}
    complete = pr.predict(model, idata, table.head())
    thinned = pr.predict(model, idata.posterior.sel(selection), table.head())
    np.testing.assert_allclose(thinned, complete.sel(selection))
    assert list(thinned.draw[:2]) == [5, 12]
    with model:
        step = pm.Metropolis(compile_kwargs=NO_COMPILE["compile_kwargs"])
        pymc_draws = pm.sample(
            20, tune=0, chains=1, step=step, compute_convergence_checks=False, **NO_COMPILE
        )
    actual = pr.predict(model, pymc_draws, {"x": [0], "k": ["u"]})
    np.testing.assert_allclose(actual[..., 0], pymc_draws.posterior.beta[..., 0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.assign(k="w"), "'k' has levels that the model has not seen: 'w'"),
        (lambda t: t.assign(x=np.nan), "column 'x' is missing"),
        (lambda t: t.drop(columns="x"), "unknown column 'x'"),
    ],
)
def test_invalid_rows_are_named_and_change_nothing(table, linear_fit, change, message):
    model, idata = linear_fit
    before = [shared.get_value() for shared in model.data_vars]
    with pytest.raises(ValueError, match=message):
        pr.predict(model, idata, change(table.head()))
    with pytest.raises(ValueError, match=message):
        pr.set_data(model, change(table.head()))
    assert all(np.array_equal(x.get_value(), old) for x, old in zip(model.data_vars, before))
    assert model.dim_lengths["row"].get_value() == len(table)


@pytest.mark.parametrize("coordinates", ["raw", "whitened"])
def test_draws_of_another_model_are_refused(table, coordinates):
    def build_model(formula="y ~ x", data=table, **options):
        return pr.regression(formula, data, **{"coordinates": coordinates} | options)

    for other in [
        build_model("y ~ n"),
        build_model("c ~ x"),
        build_model("y ~ x + (1 | g)"),
        build_model(family="student_t"),
        build_model(coordinates="qr"),
        build_model(data=table.assign(y=table.y[::-1].values)),
    ]:
        with pytest.raises(ValueError, match="not from this model"):
            pr.predict(build_model(), sample_prior(other, 5), table)


@pytest.mark.parametrize("coordinates", ["centered", "whitened"])
def test_set_data_lets_pymc_predict_rows_without_an_outcome(table, coordinates):
    options = {"family": "binomial", "trials": "n", "weights": "c", "coordinates": coordinates}
    model = pr.regression("c ~ x + (1 | g)", table, **options)
    idata, new = sample_prior(model, 30), table[["x", "g"]].head(7).assign(n=10**8)
    pr.set_data(model, new)
    actual = pm.sample_posterior_predictive(idata.prior.dataset, model, random_seed=1, **NO_COMPILE)
    difference = actual.posterior_predictive.c.values - pr.predict(model, idata, new).values
    assert np.abs(difference).max() < MAX_Z_SCORE * np.sqrt(10**8) / 2
    with pytest.raises(ValueError, match="no outcome"):
        sample_posterior(model)
    assert model.compile_logp(mode="FAST_COMPILE")(model.initial_point()) == -np.inf
    with pytest.raises(ValueError, match="'z'.*predict"):
        pr.set_data(model, new.assign(g="z"))


def test_set_data_with_an_outcome_fits_the_new_rows(table):
    model = pr.regression("y ~ x", table, coordinates="centered")
    new = table.head(60).assign(y=table.y + 1)
    pr.set_data(model, new)
    level = pr.predict(model, sample_posterior(model), new).mean("row")
    # The default prior has the weight of about 1 / 2.5**2 of a row.
    assert abs(level.mean() - new.y.mean()) < MAX_Z_SCORE * level.std() / np.sqrt(1000) + 1 / (
        6.25 * 60
    )


def test_a_result_larger_than_memory_is_refused_at_once(linear_fit):
    model, idata = linear_fit
    draws = idata.posterior.to_dataset().isel(draw=np.arange(250_000) % 1000)
    new = {"x": np.zeros(10**6), "k": pd.Categorical.from_codes(np.zeros(10**6, int), ["u"])}
    with pytest.raises(ValueError, match=r"need 8000.0 GB; the limit is .* rows per call"):
        pr.predict(model, draws, new)
