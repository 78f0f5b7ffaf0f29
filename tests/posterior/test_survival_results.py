import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import sample_posterior, stack_chains
from scipy import stats
from statsmodels.duration.survfunc import SurvfuncRight

import pymc_reparam as pr
from pymc_reparam.data.rows import Rows
from pymc_reparam.posterior.observed import compute_kaplan_meier

FAMILIES = ["cox", "weibull", "exponential", "lognormal"]


@pytest.fixture(scope="module")
def table():
    rng, n = np.random.default_rng(1), 400
    table = pd.DataFrame({"t": np.arange(n) % 2, "x": rng.integers(-2, 3, n)})
    table["centre"] = rng.choice(["north", "south"], n)
    event = 10 * rng.weibull(1.4, n) * np.exp(0.5 * table.t + 0.2 * table.x)
    censoring = rng.uniform(4, 30, n)
    return table.assign(time=np.minimum(event, censoring), died=event < censoring)


@pytest.fixture(scope="module")
def fits(table):
    models = [pr.regression("time ~ t + x", table, family=x, status="died") for x in FAMILIES]
    return {x: (model, sample_posterior(model, draws=200)) for x, model in zip(FAMILIES, models)}


def get_draws(fit, scale, **arguments):
    return stack_chains(pr.contrasts(*fit, "t", scale=scale, **arguments).draws)[:, 0]


def test_parametric_survival_equals_scipy(table, fits):
    new, times = table.head(5), np.array([0, 1.5, 20])
    for family, create_distribution in {
        "weibull": lambda draws, scale: stats.weibull_min(draws["shape"], scale=scale),
        "exponential": lambda draws, scale: stats.expon(scale=scale),
        "lognormal": lambda draws, scale: stats.lognorm(draws["sigma"], scale=scale),
    }.items():
        actual = pr.predict(*fits[family], new, kind="survival", times=times)
        assert actual.dims == ("chain", "draw", "row", "time")
        draws = {name: x.values[..., None, None] for name, x in fits[family][1].posterior.items()}
        scale = np.exp(pr.predict(*fits[family], new, kind="linear").values[..., None])
        np.testing.assert_allclose(actual, create_distribution(draws, scale).sf(times))


@pytest.mark.parametrize("family", FAMILIES)
def test_differences_at_a_horizon_follow_the_survival_curves(table, fits, family):
    fit, times = fits[family], np.linspace(0, 12, 241)
    rows = pd.DataFrame({"x": range(-2, 3)})
    control, treated = (
        pr.predict(*fit, rows.assign(t=t), kind="survival", times=times) for t in (0, 1)
    )
    difference = np.average(stack_chains(treated - control), 1, table.groupby("x").size())
    np.testing.assert_allclose(get_draws(fit, "survival_difference", horizon=12), difference[:, -1])
    area = np.trapezoid(difference, times)
    np.testing.assert_allclose(get_draws(fit, "rmst_difference", horizon=12), area, atol=1e-4)


def test_ratios(fits):
    slopes = {x: stack_chains(fit[1].posterior.beta.sel(term="t")) for x, fit in fits.items()}
    shape = stack_chains(fits["weibull"][1].posterior["shape"])
    for family, scale, expected in [
        ("cox", "hazard_ratio", slopes["cox"]),
        ("weibull", "hazard_ratio", -shape * slopes["weibull"]),
        ("exponential", "hazard_ratio", -slopes["exponential"]),
        ("lognormal", "time_ratio", slopes["lognormal"]),
    ]:
        for options in ({}, {"subgroups": "x"}):
            np.testing.assert_allclose(get_draws(fits[family], scale, **options), np.exp(expected))
        assert pr.contrasts(*fits[family], "t", scale=scale).best["p_highest"].iloc[1] > 0.99


def test_the_report_agrees_with_kaplan_meier(table, fits):
    result = pr.report(*fits["cox"], "t", horizon=12).table
    assert result["events"].tolist() == table.groupby("t").died.sum().tolist()
    areas = []
    for arm, rows in table.groupby("t"):
        estimate = SurvfuncRight(rows.time, rows.died)
        is_before = estimate.surv_times <= 12
        assert result["observed"].iloc[arm] == pytest.approx(estimate.surv_prob[is_before][-1])
        widths = np.diff([0, *estimate.surv_times[is_before], 12])
        areas.append(widths @ [1, *estimate.surv_prob[is_before]])
    treated = result.iloc[1]
    # Two consistent estimates from one sample differ by less than the standard error of either.
    error = (treated["rmst_difference_upper"] - treated["rmst_difference_lower"]) / 3.92
    assert abs(treated["rmst_difference"] - (areas[1] - areas[0])) < error
    assert treated["p_benefit"] > 0.99 and treated["nnt"] == 1 / treated["survival_difference"]
    assert "Adjusted survival at time 1" in repr(pr.report(*fits["weibull"], "t"))


def test_kaplan_meier_with_weights_ties_and_delayed_entry():
    auxiliary = {"censoring": np.array([0, 1, 0, 0, 0]), "entry": np.array([0, 0, 0, 2, 2.5])}
    rows = Rows(
        np.empty((5, 0)),
        np.array([2.0, 2, 3, 3, 4]),
        weights=np.array([2.0, 1, 1, 1, 3]),
        auxiliary=auxiliary,
    )
    times, survival = compute_kaplan_meier(rows)
    assert times.tolist() == [0, 2, 3, 4]
    np.testing.assert_allclose(survival, [1, 2 / 4, 2 / 4 * 3 / 5, 0])


@pytest.mark.parametrize("family", ["cox", "weibull"])
def test_strata_have_their_own_curves(table, family, tmp_path):
    model = pr.regression("time ~ t", table, family=family, status="died", strata="centre")
    fit = model, sample_posterior(model, draws=200)
    rows = pd.DataFrame({"t": [0, 1, 0, 1], "centre": ["north", "north", "south", "south"]})
    curves = pr.predict(*fit, rows, kind="survival", times=8)
    differences = np.diff(stack_chains(curves).reshape(-1, 2, 2))[..., 0]
    for options, weights in [
        ({}, table.groupby("centre").size()),
        ({"marginal": False}, [1, 1]),
        ({"marginal": False, "at": {"centre": "south"}}, [0, 1]),
    ]:
        actual = get_draws(fit, "survival_difference", horizon=8, **options)
        np.testing.assert_allclose(actual, np.average(differences, 1, weights))
    with pytest.raises(ValueError, match="its own baseline hazard"):
        pr.contrasts(*fit, "centre")
    pr.save(tmp_path / "fit.nc", *fit, rows=False)
    loaded = pr.load(tmp_path / "fit.nc")
    xr.testing.assert_allclose(pr.predict(*loaded, rows, kind="survival", times=8), curves)


@pytest.mark.parametrize("family", FAMILIES)
def test_simulated_times_follow_the_survival_curve(table, fits, family):
    rows = table.head(20)
    times = pr.predict(*fits[family], rows, kind="response", random_seed=1)
    survival = pr.predict(*fits[family], rows, kind="survival", times=9).squeeze("time")
    assert abs(((times > 9) - survival).mean()) < 4.5 * 0.5 / np.sqrt(times.size)
    assert pr.loo(*fits[family]).pareto_k.max() < 0.7


def test_invalid_survival_arguments_are_named(table, fits, binomial_fit):
    for family, arguments, message in [
        ("cox", {"scale": "rmst_difference"}, "needs horizon="),
        ("cox", {"scale": "survival_difference", "horizon": -1}, "positive time"),
        ("cox", {"horizon": 5}, "horizon= is for"),
        ("cox", {"scale": "time_ratio"}, "unknown scale"),
        ("lognormal", {"scale": "hazard_ratio"}, "not proportional"),
    ]:
        with pytest.raises(ValueError, match=message):
            pr.contrasts(*fits[family], "t", **arguments)
    with pytest.warns(pr.ModelWarning, match="extrapolated"):
        get_draws(fits["cox"], "survival_difference", horizon=365)
    for times in (None, [-1], ["1"]):
        with pytest.raises(ValueError, match="needs times="):
            pr.predict(*fits["cox"], table, kind="survival", times=times)
    with pytest.raises(ValueError, match="needs a time to event"):
        pr.predict(*binomial_fit, {"A": [0], "B": [0], "n": [1]}, kind="survival", times=1)


@pytest.mark.parametrize("options", [{"formulas": {"shape": "~ t"}}, {"strata": "t"}])
def test_arms_with_different_shapes_have_no_time_ratio(table, options):
    model = pr.regression("time ~ t", table, family="weibull", status="died", **options)
    fit = model, sample_posterior(model, draws=200)
    with pytest.raises(ValueError, match="rmst_difference"):
        pr.contrasts(*fit, "t", scale="time_ratio")
    result = pr.report(*fit, "t").table
    assert "time_ratio" not in result
    assert result["p_benefit"].iloc[1] > 0.99
