"""Survival models through the builders: inputs, errors, invariances and the calls after a fit."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from helpers import (
    COORDINATES,
    MAX_Z_SCORE,
    NO_COMPILE,
    assert_moments_match,
    compute_moments,
    sample_posterior,
    sample_prior,
)

import pymc_reparam as pr

FAMILIES = ["cox", "weibull", "exponential", "lognormal"]


@pytest.fixture(scope="module")
def trial():
    rng, size = np.random.default_rng(3), 160
    table = pd.DataFrame({"A": np.tile([0, 1], 80), "B": np.tile([0, 0, 1, 1], 40)})
    table["x"], table["site"] = rng.normal(size=size), rng.choice(list("abcdef"), size)
    table["sex"], table["copies"] = rng.choice(["f", "m"], size), rng.integers(1, 3, size)
    time = 300 * rng.weibull(1.4, size) * np.exp(0.5 * table.A - 0.3 * table.x)
    follow_up = rng.uniform(200, 900, size)
    table["time"], table["died"] = np.minimum(time, follow_up), (time < follow_up).astype(int)
    table["entry"] = table.time * rng.uniform(0, 0.5, size) * (rng.random(size) < 0.5)
    table["upper"] = np.where(table.died, table.time, np.inf)
    return table


def build_model(table, family="weibull", formula="time ~ A + x", **options):
    return pr.regression(formula, table, family=family, **{"status": "died"} | options)


def sample_briefly(model, **options):
    return sample_posterior(model, sampler="independence", draws=500, **options)


def compute_log_likelihood(model, idata):
    return pm.compute_log_likelihood(idata, model=model, extend_inferencedata=False, **NO_COMPILE)


@pytest.mark.parametrize(
    ("changes", "options"),
    [
        ({"died": lambda t: t.died == 1}, {}),
        ({"died": lambda t: t.died.map({0: "No", 1: "Yes"})}, {}),
        ({"died": lambda t: t.died + 1}, {"event": 2}),
        ({"died": lambda t: t.died.map({0: "alive", 1: "dead"})}, {"event": "dead"}),
        ({"died": lambda t: np.where(t.died, 2, t.B)}, {"event": 2}),
        ({}, {"status": None, "upper": "upper"}),
        ({"upper": lambda t: t.time}, {"upper": "upper"}),
        ({"upper": np.nan}, {"upper": "upper", "missing": "drop"}),
        ({"entry": 0}, {"entry": "entry"}),
    ],
)
def test_every_coding_of_right_censoring_gives_the_same_density(trial, changes, options):
    models = [build_model(trial), build_model(trial.assign(**changes), **options)]
    point = models[0].initial_point()
    expected, actual = (m.compile_logp(mode="FAST_COMPILE")(point) for m in models)
    assert actual == pytest.approx(expected, abs=1e-6)


def replace_first(column, value):
    return {column: lambda t: t[column].astype(float).mask(t.index == 0, value)}


INTERVALS = {"status": None, "upper": "upper"}


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        (replace_first("time", 0), {}, "'time' must be positive.*1 row.*half a day"),
        (replace_first("time", -1), {"family": "cox"}, "'time' must be positive"),
        ({"died": lambda t: t.died + 1}, {}, "status 'died' has the values 1, 2.*event=2"),
        (replace_first("died", 2), {}, "values 0, 1, 2; say which is the event"),
        ({}, {"event": "dead"}, "event='dead' is not among them"),
        ({"died": ["dead", "Dead"] * 80}, {"event": "dead"}, "'died'.*case"),
        (replace_first("died", np.nan), {}, "'died' is missing"),
        (replace_first("upper", 0.001), INTERVALS, "upper 'upper' is below the outcome 'time'"),
        (replace_first("upper", np.nan), INTERVALS | {"missing": "drop"}, "missing.*np.inf"),
        (replace_first("time", np.nan), INTERVALS, "'time' is missing.*Write 0"),
        ({"upper": 1e4}, {"upper": "upper"}, "contradicts status 'died'"),
        (
            {},
            INTERVALS | {"formula": "log(time) ~ A", "family": "gaussian"},
            "scale of the outcome",
        ),
        ({"entry": lambda t: t.time}, {"entry": "entry"}, "entry 'entry' is not before"),
        (replace_first("entry", -1), {"entry": "entry"}, "entry 'entry' is negative"),
        ({"time": lambda t: pd.to_timedelta(t.time, "D")}, {}, "'time'.*column / pd.Timedelta"),
        ({}, {"status": None, "event": "died"}, "marks the events as status="),
        ({}, {"family": "poisson"}, "status= needs family=.*'cox'"),
        ({}, {"family": "gaussian", "entry": "entry"}, "entry= needs family="),
        ({}, {"family": "cox", "formula": "time ~ 0 + x"}, "level of the baseline hazard"),
        ({"pair": np.arange(160) // 4}, {"strata": "pair"}, r"40 levels.*\(1 \| pair\)"),
        ({}, {"formula": "Surv(time, died) ~ A"}, "status="),
        ({}, {"formula": "censored(time, died) ~ A"}, "status="),
        ({}, {"formula": "time | cens(died) ~ A"}, "status="),
        ({}, {"formula": "time | se(x) ~ A"}, "standard_error="),
        ({}, {"formula": "time ~ x + frailty(A)"}, r"\(1 \| g\)"),
        ({}, {"family": "loglogistic"}, "The choices are.*'weibull'"),
    ],
)
def test_invalid_input_names_the_column_and_the_remedy(trial, changes, options, message):
    with pytest.raises(ValueError, match=message):
        build_model(trial.assign(**changes), **options)


@pytest.mark.parametrize("family", FAMILIES)
def test_posterior_does_not_depend_on_the_unit_of_time_or_on_aggregation(trial, family):
    days = sample_briefly(build_model(trial, family, entry="entry", weights="copies"))
    repeated = trial.loc[trial.index.repeat(trial.copies)]
    in_years = repeated.assign(time=repeated.time / 365, entry=repeated.entry / 365)
    years = sample_briefly(build_model(in_years, family, entry="entry"))
    expected, actual = compute_moments(days), compute_moments(years)
    expected.loc["beta[Intercept]", "mean"] += np.log(365) * (1 if family == "cox" else -1)
    assert_moments_match(actual, expected.loc[pr.summary(days).index])


@pytest.mark.parametrize("family", ["cox", "weibull"])
def test_coordinates_do_not_change_the_posterior(trial, family):
    moments = [
        compute_moments(idata).loc[pr.summary(idata).index]
        for coordinates in COORDINATES
        for idata in [sample_briefly(build_model(trial, family, coordinates=coordinates))]
    ]
    for actual in moments[:-1]:
        assert_moments_match(actual, moments[-1])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("builder", [pr.factorial, pr.hex_factor])
def test_factorial_builders_name_the_contrast(trial, family, builder):
    design = {"outcome": "time", "factors": ["A", "B"], "cluster": "site", "strata": "sex"}
    model = builder(trial, family=family, status="died", **design)
    prior = sample_prior(model, 5).prior
    contrast = prior["log_hazard_ratio" if family == "cox" else "log_time_ratio"]
    np.testing.assert_allclose(contrast.sel(arm="A"), prior.beta.sel(term="A"))


@pytest.mark.parametrize("family", ["cox", "weibull"])
def test_an_arm_without_events_rests_on_the_prior(trial, family):
    table = trial.assign(died=trial.died * (1 - trial.A))
    with pytest.warns(pr.ModelWarning) as caught:
        model = pr.factorial(table, outcome="time", factors=["A"], family=family, status="died")
    assert "only the prior bounds" in str(caught[0].message)
    [row] = pr.contrasts(model, sample_posterior(model)).table.itertuples()
    assert row.rests_on_prior and (row.upper < -2 if family == "cox" else row.lower > 1)


@pytest.mark.parametrize("family", FAMILIES)
def test_calls_after_the_fit_with_strata_frailties_and_delayed_entry(trial, family, tmp_path):
    model = build_model(trial, family, "time ~ A + x + (1 | site)", entry="entry", strata="sex")
    idata = sample_posterior(model)
    few = idata.isel(draw=slice(10), missing_dims="ignore")
    predictive = pm.sample_posterior_predictive(few, model, random_seed=1, **NO_COMPILE)
    assert (predictive.posterior_predictive.time > trial.entry.values).all()
    prior = pm.sample_prior_predictive(20, model, compile_kwargs={"mode": "FAST_COMPILE"})
    assert np.isfinite(prior.prior_predictive.time).all()
    assert compute_log_likelihood(model, few).time.shape == (4, 10, len(trial))

    rows, horizon = trial.head(3), 300.0
    curves = pr.predict(model, idata, rows, kind="survival", times=[0, horizon])
    assert (curves.sel(time=0) == 1).all()
    survived = pr.predict(model, idata, rows, kind="response", random_seed=1) > horizon
    errors = (survived - curves.sel(time=horizon)).mean(("chain", "draw"))
    assert (abs(errors) < MAX_Z_SCORE * 0.5 / np.sqrt(4000)).all()

    for with_rows in (True, False):
        pr.save(tmp_path / "fit.nc", model, idata, rows=with_rows)
        options = {"kind": "survival", "times": [horizon], "population": not with_rows}
        actual = pr.predict(*pr.load(tmp_path / "fit.nc"), rows, **options)
        xr.testing.assert_allclose(actual, pr.predict(model, idata, rows, **options))


def test_heavy_ties_are_noted_in_a_parametric_family(trial):
    rounded = trial.assign(time=np.ceil(3 * trial.time / trial.time.max()))
    with pytest.warns(pr.ModelWarning, match="Heavy ties.*'weibull'.*upper="):
        build_model(rounded, family="weibull")


def test_description_counts_the_events(trial):
    lines = pr.describe(build_model(trial.assign(died=trial.died + 1), event=2)).splitlines()
    assert lines[3:5] == ["Event: died = 2", "Outcomes: 114 observed exactly, 46 right-censored"]


def test_set_data_reads_the_censoring_of_the_new_table(trial):
    model = build_model(trial, "cox", entry="entry", strata="sex", **INTERVALS)
    idata = sample_briefly(model).isel(draw=slice(5), missing_dims="ignore")
    expected = compute_log_likelihood(model, idata).time.values
    pr.set_data(model, trial.tail(50))
    np.testing.assert_allclose(compute_log_likelihood(model, idata).time, expected[..., -50:])
    pr.set_data(model, trial[["A", "x", "sex"]].head(3))
    predictive = pm.sample_posterior_predictive(idata, model, predictions=True, **NO_COMPILE)
    assert (predictive.predictions.time > 0).all()


def test_loo_compares_survival_families_on_one_scale(trial):
    models = {family: build_model(trial, family) for family in FAMILIES}
    elpd = {name: pr.loo(model, sample_briefly(model)).elpd for name, model in models.items()}
    assert elpd["weibull"] > elpd["exponential"] + 2 and abs(elpd["cox"] - elpd["weibull"]) < 4


@pytest.mark.slow
@pytest.mark.parametrize("family", [*FAMILIES, "gaussian", "student_t"])
def test_blockwise_sampler_agrees_on_frailties(trial, family):
    model = build_model(trial, family, "time ~ A + x + (1 | site)")
    actual, expected = (
        compute_moments(sample_posterior(model, sampler=sampler), ["beta", "sd_site"])
        for sampler in ("blockwise", "independence")
    )
    assert_moments_match(actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["nuts", "gibbs", "metropolis", "slice", "pm.sample"])
@pytest.mark.parametrize("family", ["cox", "weibull", "lognormal"])
def test_samplers_agree(trial, family, sampler):
    table = trial.assign(upper=trial.upper * (1 + trial.B))
    model = build_model(table, family, entry="entry", **INTERVALS)
    if sampler == "pm.sample":
        idata = pm.sample(model=model, chains=4, cores=1, random_seed=1, progressbar=False)
    else:
        idata = sample_posterior(
            model, sampler=sampler, draws=1000 + 3000 * (sampler == "metropolis")
        )
    expected = compute_moments(sample_posterior(model, sampler="independence"), ["beta"])
    assert_moments_match(compute_moments(idata), expected)
