"""Simulation-based calibration of censored models, with outcomes drawn by SciPy."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy import interpolate, linalg, stats

import pymc_reparam as pr
from pymc_reparam.families import survival

pytestmark = pytest.mark.slow
ROW_COUNT, REPLICATE_COUNT, FALSE_POSITIVE_RATE = 60, 200, 1e-3
KNOTS = [0.0, 0.7, 2.0]
SHAPE_NAMES = {"weibull": "shape", "lognormal": "sigma"}


def draw_cox_times(rng, eta, entry, truth):
    correlation = linalg.toeplitz(0.8 ** np.arange(len(KNOTS) + 1))
    log_weights = np.append(
        0, rng.multivariate_normal(np.zeros(len(correlation)), correlation).cumsum()
    )
    weights = np.exp(log_weights - log_weights.mean())
    truth |= {f"baseline_hazard[{index + 1}]": x for index, x in enumerate(weights)}
    grid = np.linspace(0, KNOTS[-1], 2001)
    cumulative = interpolate.BSpline(np.pad(KNOTS, 3, "edge"), weights, 3).antiderivative()(grid)
    target = np.interp(entry, grid, cumulative) + rng.exponential(np.exp(-eta))
    return (
        np.interp(target, cumulative, grid) + np.maximum(target - cumulative[-1], 0) / weights[-1]
    )


def draw_parametric_times(family, rng, eta, entry, truth):
    shape = 1.0
    if family in SHAPE_NAMES:
        shape = truth[SHAPE_NAMES[family]] = rng.lognormal(0, 0.5)
    distribution = (stats.lognorm if family == "lognormal" else stats.weibull_min)(
        shape, 0, np.exp(eta)
    )
    return distribution.isf(distribution.sf(entry) * rng.random(len(eta)))


def simulate_table(family, rng):
    """Half of the rows enter late, and half are observed only between two visits."""
    x, (intercept, slope) = rng.normal(size=ROW_COUNT), rng.normal(0, 0.5, 2)
    truth = {"beta[Intercept]": intercept, "beta[x]": slope}
    entry = rng.uniform(0, 0.2, ROW_COUNT) * (rng.random(ROW_COUNT) < 0.5)
    draw_times = draw_cox_times if family == "cox" else partial(draw_parametric_times, family)
    time = draw_times(rng, intercept + slope * x, entry, truth)
    last_visit, has_visits = entry + (time - entry) // 0.5 * 0.5, rng.random(ROW_COUNT) < 0.5
    lower, upper = np.where(has_visits, [last_visit, last_visit + 0.5], time)
    is_censored = time > entry + 2.5
    lower[is_censored], upper[is_censored] = entry[is_censored] + 2.5, np.inf
    table = pd.DataFrame({"x": x, "entry": entry, "lower": lower, "upper": upper})
    table.attrs["truth"] = truth
    return table


@pytest.mark.parametrize("family", ["cox", "weibull", "exponential", "lognormal"])
def test_ranks_of_the_truth_are_uniform(family, monkeypatch):
    # Calibration needs a prior that does not depend on the outcomes, as learned knots do.
    monkeypatch.setattr(survival, "select_knots", lambda *arguments: KNOTS)
    priors = dict.fromkeys(["Intercept", "x"], pr.Prior("Normal", mu=0, sigma=0.5))
    if family in SHAPE_NAMES:
        priors[SHAPE_NAMES[family]] = pr.Prior("LogNormal", mu=0, sigma=0.5)
    build = partial(
        pr.regression, "lower ~ x", family=family, upper="upper", entry="entry", priors=priors
    )
    simulate = partial(simulate_table, family)
    study = pr.run_study(
        simulate, {"m": build}, replicates=REPLICATE_COUNT, draws=250, cores=1, random_seed=1
    )
    assert study["error"].isna().all()
    ranks = study.dropna(subset="truth").groupby("variable")["truth_rank"]
    assert ranks.ngroups == len(simulate(np.random.default_rng(0)).attrs["truth"])
    p_values = ranks.agg(lambda rank: stats.kstest(rank, "uniform").pvalue)
    assert ranks.ngroups * p_values.min() > FALSE_POSITIVE_RATE, p_values
